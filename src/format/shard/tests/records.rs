//! TFRecord, FFRecord, `.npy` and MDS.

use crc_fast::crc32_iso_hdlc;

use super::{super::tfrecord::masked_crc, *};

pub(super) const RECORDS: [&[u8]; 3] = [b"first", b"", b"the third"];

pub(super) fn tfrecord(records: &[&[u8]]) -> Vec<u8> {
    let checked = |bytes: &[u8]| [bytes, &masked_crc(bytes).to_le_bytes()].concat();
    let record =
        |data: &&[u8]| [checked(&(data.len() as u64).to_le_bytes()), checked(data)].concat();
    records.iter().flat_map(record).collect()
}

pub(super) fn ffrecord(records: &[&[u8]]) -> Vec<u8> {
    let mut table = (records.len() as u64).to_le_bytes().to_vec();
    table.extend(records.iter().flat_map(|data| crc32_iso_hdlc(data).to_le_bytes()));
    let mut offset = 12 + 12 * records.len() as u64;
    for data in records {
        table.extend(offset.to_le_bytes());
        offset += data.len() as u64;
    }
    [&crc32_iso_hdlc(&table).to_le_bytes()[..], &table, &records.concat()].concat()
}

pub(super) fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

/// `rows` equal samples, with columns named after their encodings. Only `int` has a fixed size.
pub(super) fn mds(columns: &[(&str, &[u8])], rows: usize) -> Vec<u8> {
    let names: Vec<_> = columns.iter().map(|(name, _)| *name).collect();
    let sizes: Vec<_> = names.iter().map(|&name| (name == "int").then_some(8)).collect();
    let config = serde_json::json!({"column_encodings": names, "column_names": names, "column_sizes": sizes});
    let config = config.to_string().into_bytes();
    let word = |number: usize| (number as u32).to_le_bytes();
    let varying = columns.iter().filter(|(name, _)| *name != "int");
    let mut sample: Vec<_> = varying.flat_map(|(_, data)| word(data.len())).collect();
    sample.extend(columns.iter().flat_map(|(_, data)| *data));
    let offsets = (0..=rows).flat_map(|row| word(8 + 4 * rows + config.len() + row * sample.len()));
    [word(rows).to_vec(), offsets.collect(), config, sample.repeat(rows)].concat()
}

#[test]
fn an_empty_tfrecord_record_has_the_known_checksums() {
    assert_eq!(tfrecord(&[b""]), b"\0\0\0\0\0\0\0\0\x29\x03\x98\x07\xd8\xea\x82\xa2");
}

#[test]
fn tfrecord_compression_is_told_by_content() {
    let shard = tfrecord(&RECORDS);
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    zlib.write_all(&shard).unwrap();
    for shard in [gzip(&shard), zlib.finish().unwrap(), shard] {
        assert_eq!(data(Format::TfRecord, &shard), RECORDS);
        assert_flips_change_nothing(Format::TfRecord, &shard);
    }
}

#[test]
fn a_record_whose_length_looks_like_gzip_is_read_plain() {
    let record = vec![7; 0x08_8b1f];
    assert_eq!(data(Format::TfRecord, &tfrecord(&[&record])), [record]);
}

#[test]
fn a_tfrecord_cut_within_a_record_is_noticed() {
    let shard = tfrecord(&RECORDS);
    let unnoticed = (1..shard.len()).filter(|&len| read(Format::TfRecord, &shard[..len]).is_ok());
    assert_eq!(Vec::from_iter(unnoticed), [21, 37]);
    assert_cuts_are_noticed(Format::TfRecord, &gzip(&shard));
}

#[test]
fn a_huge_record_is_refused_by_its_length() {
    let len = (1u64 << 40).to_le_bytes();
    let shard = [&len[..], &masked_crc(&len).to_le_bytes()].concat();
    assert_refused(read(Format::TfRecord, &gzip(&shard)), "bytes in one sample");
}

#[test]
fn ffrecord_notices_every_cut_and_flip() {
    let shard = ffrecord(&RECORDS);
    assert_eq!(data(Format::FfRecord, &shard), RECORDS);
    assert_cuts_are_noticed(Format::FfRecord, &shard);
    assert_eq!(flips(Format::FfRecord, &shard).count(), 0);
    assert_eq!(read(Format::FfRecord, &ffrecord(&[])).unwrap().len(), 0);
    assert_refused(read(Format::FfRecord, &gzip(&shard)), "gzip");
}

#[test]
fn formats_with_a_table_are_indexed_without_reading_their_samples() {
    let sample = noise(10_000);
    for (format, shard, requests) in [
        (Format::FfRecord, ffrecord(&[&sample[..]; 100]), 2),
        (Format::Mds, mds(&[("bytes", &sample)], 100), 1),
        (Format::Npy, npy("'|u1'", "False", "(100, 10000)", &sample.repeat(100)), 1),
    ] {
        let cost = cost_of_indexing(&Reading::new(format), &shard);
        assert!(cost.0 == requests && cost.1 < 80_000, "{format}: {cost:?}");
    }
}

#[test]
fn ffrecord_of_the_first_layout_has_no_checksum_of_its_table() {
    let mut shard = ffrecord(&RECORDS);
    shard[..4].fill(0);
    assert_eq!(data(Format::FfRecord, &shard), RECORDS);
}

#[test]
fn an_npy_sample_is_a_row_of_the_first_axis() {
    let shard = npy("'>i2'", "False", "(2, 1, 2)", b"\0\x01\0\x02\0\x03\xff\xff");
    assert_eq!(
        json(read(Format::Npy, &shard).unwrap()),
        [r#"{"data":[[1,2]]}"#, r#"{"data":[[3,-1]]}"#]
    );
    assert_cuts_are_noticed(Format::Npy, &shard);
    assert_flips_lose_no_rows(Format::Npy, &shard);
    assert_eq!(
        data(Format::Npy, &npy("'<U1'", "True", "(2L,)", b"a\0\0\0b\0\0\0")),
        ["a\0\0\0", "b\0\0\0"]
    );
}

#[test]
fn arrays_without_plain_rows_are_refused_by_name() {
    for (descr, fortran, shape, words) in [
        ("'|u1'", "True", "(2, 2)", "Fortran"),
        ("'|O'", "False", "(4,)", "objects"),
        ("[('a', '|u1')]", "False", "(4,)", "structured"),
        ("'<u4'", "False", "()", "single value"),
        ("'|u1'", "False", "(3,)", "bytes follow"),
        ("'<u8'", "False", "(18446744073709551615, 2)", "cut short"),
    ] {
        assert_refused(read(Format::Npy, &npy(descr, fortran, shape, b"abcd")), words);
    }
}

/// Each encoding's name, with bytes in it and their value.
pub(super) fn mds_encodings() -> [(&'static str, &'static [u8], Value); 14] {
    let array = |dtype: &str, shape: &[u64], data: &'static [u8]| Value::Array {
        dtype: dtype.into(),
        shape: shape.into(),
        data: data.into(),
    };
    [
        ("str", b"hi", Value::Text("hi".into())),
        ("int", &[0xff; 8], Value::Int(-1)),
        ("json", b"[1]", Value::Json("[1]".into())),
        ("pkl", b"\x80.", Value::Bytes(b"\x80."[..].into())),
        ("str_int", b"18446744073709551616", Value::BigInt("18446744073709551616".into())),
        ("str_float", b"-inf", Value::Float(f64::NEG_INFINITY)),
        ("str_decimal", b"1.10", Value::Decimal("1.10".into())),
        ("uint16", b"ab", array("<u2", &[], b"ab")),
        ("ndarray", b"\x12\x08\x01\x01ab", array("<f2", &[1, 1], b"ab")),
        ("ndarray:int8", b"\x05\x02\0ab", array("|i1", &[2], b"ab")),
        ("ndarray:uint8:2,1", b"ab", array("|u1", &[2, 1], b"ab")),
        ("pil", b"\x02\0\0\0\x01\0\0\0\x03\0\0\0RGBabcdef", array("|u1", &[1, 2, 3], b"abcdef")),
        (
            "pil",
            b"\x02\0\0\0\x02\0\0\0\x01\0\0\x001\x80\x40",
            array("|b1", &[2, 2], b"\x01\0\0\x01"),
        ),
        (
            "list[png]",
            b"\0\0\0\0\x01\0\0\0\x01\0\0\0a",
            Value::List(vec![Value::Bytes("a".into())]),
        ),
    ]
}

#[test]
fn each_mds_encoding_becomes_its_value() {
    let cases = mds_encodings();
    let shard = mds(&Vec::from_iter(cases.iter().map(|(name, data, _)| (*name, *data))), 2);
    let row: Fields = cases.into_iter().map(|(name, _, value)| (name.into(), value)).collect();
    for shard in [zstd(&shard), shard] {
        assert_eq!(read(Format::Mds, &shard).unwrap(), [row.clone(), row.clone()]);
        assert_cuts_are_noticed(Format::Mds, &shard);
        assert_flips_lose_no_rows(Format::Mds, &shard);
    }
}

#[test]
fn mds_columns_come_in_the_order_asked_for() {
    let shard = mds(&[("bytes", b"x"), ("int", &[0; 8]), ("str", b"y")], 1);
    for shard in [zstd(&shard), shard] {
        let rows = read_as(&with_columns(Format::Mds, &["str", "int"]), &shard);
        assert_eq!(json(rows.unwrap()), [r#"{"str":"y","int":0}"#]);
        assert_refused(
            read_as(&with_columns(Format::Mds, &["x"]), &shard),
            "it has bytes, int, str",
        );
    }
}
