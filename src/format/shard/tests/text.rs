//! JSON Lines, text and CSV.

use super::*;

type Saver = fn(&[u8]) -> Vec<u8>;

fn utf16(bytes: &[u8]) -> Vec<u8> {
    let text = format!("\u{feff}{}", str::from_utf8(bytes).unwrap());
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

const SAVERS: [Saver; 7] =
    [<[u8]>::to_vec, gzip, zstd, xz, bzip2, utf16, |bytes| gzip(&utf16(bytes))];

fn table(hint: Hint<'_>, text: &[u8]) -> Result<String> {
    let (index, payloads) = fuzz::read_all(&Reading::new(Format::Csv), &Store::new(text), hint)?;
    let rows = payloads.into_iter().map(|it| fields(Format::Csv, &index.detail, it).unwrap());
    Ok(json(rows.collect()).concat())
}

#[test]
fn line_endings_marks_and_blank_lines_are_left_out_of_json_lines() {
    let (first, second) = ("\u{feff}{\"a\": 1}\r\n\n \t\r\n[N".as_bytes(), b"aN]\r {}");
    for compress in &SAVERS[..5] {
        let shard = [compress(first), compress(second)].concat();
        assert_eq!(data(Format::JsonLines, &shard), ["{\"a\": 1}", "[NaN]", " {}"]);
    }
    let is_revised = |shard: &[u8]| index_of(&Reading::new(Format::JsonLines), shard).revised;
    assert!(is_revised(b"{}\r{}\r") && !is_revised(b"{}\r\n{}\n"));
}

#[test]
fn what_is_not_whole_json_lines_is_refused() {
    assert_refused(read(Format::JsonLines, b"{}\n{\"a\": \"b"), "cut short at byte 11");
    assert_refused(read(Format::JsonLines, b"{}\n{\0\0}\n"), "at byte 4");
    assert_refused(read(Format::JsonLines, b"[\n{}\n]\n"), "first JSON value");
    assert_refused(read(Format::JsonLines, b"[ {}, {}]\n"), "one JSON array");
    assert_refused(read(Format::JsonLines, b"\x04\x22\x4d\x18\0"), "lz4");
    assert_cuts_are_noticed(Format::JsonLines, &zstd(b"{}\n{}\n"));
}

#[test]
fn xz_and_bzip2_notice_cuts_and_flips() {
    for shard in [xz(b"{}\n[]\n"), bzip2(b"{}\n[]\n")] {
        (8..shard.len())
            .for_each(|len| assert_refused(read(Format::JsonLines, &shard[..len]), "at byte"));
        assert!(flips(Format::JsonLines, &shard).all(|(at, rows)| at < 8 || rows.len() == 2));
    }
}

#[test]
fn a_line_that_never_ends_is_refused_at_the_limit() {
    let frame =
        zstd(&[&vec![b'a'; 1 << 20], &noise(1000).escape_ascii().collect::<Vec<_>>()[..]].concat());
    assert_refused(read(Format::JsonLines, &frame.repeat(1000)), "bytes in one line");
}

#[test]
fn what_expands_past_the_limit_is_refused_before_its_rows_are_made() {
    let (bomb, mut kept) = (Bytes::from(zstd(&vec![b'\n'; 1 << 22]).repeat(2000)), 0);
    let indexed =
        index_shard(&Reading::new(Format::Text), &bomb, Hint::Nothing, &mut |_, _| kept += 1);
    assert_refused(indexed, "bytes once decompressed");
    assert!(kept <= 2 << 20, "{kept}");
}

#[test]
fn a_line_of_text_ends_only_where_python_ends_one() {
    for save in SAVERS {
        let shard = save("x^é\r\n\ntwo\u{2029}\u{85}\x0c\0 \r\u{feff}last".as_bytes());
        assert_eq!(data(Format::Text, &shard), ["x^é", "", "two\u{2029}\u{85}\x0c\0 ", "last"]);
    }
    assert_refused(read(Format::Text, b"a\0b\0\n\0"), "NUL");
}

#[test]
fn a_table_is_the_same_however_it_was_saved() {
    let expected = r#"{"a":"x,;\t\"é\"\r\ny","b":""}{"a":" null ","b":"5\" nail"}"#;
    for (start, delimiter, end) in [
        ("", ",", "\n"),
        ("\u{feff}", ";", "\r\n"),
        ("\n", "\t", "\r"),
        ("sep=:\r\n", ":", "\n\n"),
        ("", "|", "\n \n"),
    ] {
        let rows = [["a", "\"b\""], ["\"x,;\t\"\"é\"\"\r\ny\"", ""], [" null ", "5\" nail"]];
        let text = start.to_owned() + &rows.map(|row| row.join(delimiter)).join(end);
        for save in SAVERS {
            for text in [text.clone(), text.clone() + end] {
                assert_eq!(
                    table(Hint::Nothing, &save(text.as_bytes())).unwrap(),
                    expected,
                    "{text:?}"
                );
            }
        }
    }
}

#[test]
fn what_spreadsheets_and_typists_add_is_no_data() {
    let expected = r#"{"a":"1","b":"x, y"}{"a":"","b":""}{"a":"2","b":" z"}"#;
    for text in [
        "a,b,\n1,\"x, y\",\n,,\n2, z,\n,,\n,,",
        "a, b\n1, \"x, y\"\n,\n2,  z\n",
        "a;b\n1;x, y\n;\n2; z\n;\n",
    ] {
        for hint in [Hint::Nothing, Hint::Tabs] {
            assert_eq!(table(hint, text.as_bytes()).unwrap(), expected, "{text:?}");
        }
    }
    assert_refused(table(Hint::Nothing, b"Report,,\n,,\na,b,c\n1,2,3\n"), "in its header");
    assert_refused(table(Hint::Nothing, b"Report,,\na,b,c\n1,2,3\n"), "a title");
}

#[test]
fn every_column_of_a_table_has_a_name_of_its_own() {
    assert_eq!(
        table(Hint::Nothing, b",a,a,a.1,a\n1,2,3,4,5,\n").unwrap(),
        r#"{"Unnamed: 0":"1","a":"2","a.2":"3","a.1":"4","a.3":"5"}"#
    );
    let rows = read_as(&with_columns(Format::Csv, &["c", "a"]), b"a,b,c\n1,2,3\n");
    assert_eq!(json(rows.unwrap()), [r#"{"c":"3","a":"1"}"#]);
}

#[test]
fn tsv_may_be_written_without_quoting() {
    for save in SAVERS {
        let raw = save(b"a, b\tc\n\"1\"\t2\n\"Go,\" I said\t\"\n");
        let expected = r#"{"a, b":"\"1\"","c":"2"}{"a, b":"\"Go,\" I said","c":"\""}"#;
        assert_eq!(table(Hint::Tabs, &raw).unwrap(), expected);
    }
    assert_eq!(table(Hint::Tabs, b"a\n\"1\t2\"\nx,y\n").unwrap(), r#"{"a":"1\t2"}{"a":"x,y"}"#);
}

#[test]
fn a_table_whose_rows_are_in_doubt_is_refused() {
    for (text, words) in [
        (&b"a,b\n1,2,3\n"[..], "3 fields in the row at byte 4, and 2"),
        (b"a,b\n1\n2,3\n", "1 fields in the row at byte 4"),
        (b"a,b;c\n1,2;3\n", "sep=;"),
        (b"a,b\n1,2\n3", "cut short at byte 9"),
        (b"a,b\n1,\"2", "within a quoted field"),
        (b"a,b\n1,\"2\n3,4\n", "at byte 4: a quotation mark"),
        (b"a,b\n\"1\"x,2\n", "at byte 4: a quotation mark"),
        (b"a,b\n1,\xe9\n", "not UTF-8 in the row at byte 4"),
        (b"a\0,\0b\0\n\0", "NUL"),
    ] {
        assert_refused(table(Hint::Nothing, text), words);
    }
}
