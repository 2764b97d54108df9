use ::tar::{Builder, EntryType, Header};

use super::*;

const FORMAT: Format = Format::WebDataset;

/// One member with exactly this name, which the `tar` crate's setters would tidy.
pub(super) fn member(kind: EntryType, name: &str, content: &[u8]) -> Vec<u8> {
    let mut header = Header::new_ustar();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(content.len() as u64);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), content].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

pub(super) fn pax(kind: EntryType, key: &str, value: &str) -> Vec<u8> {
    let record = format!("{:04} {key}={value}\n", key.len() + value.len() + 7);
    member(kind, "PaxHeaders/0.x", record.as_bytes())
}

pub(super) fn ended(members: &[Vec<u8>]) -> Vec<u8> {
    [members.concat(), vec![0; 1024]].concat()
}

/// An archive in which each file holds its own name.
pub(super) fn archive(names: &[&str]) -> Vec<u8> {
    ended(&Vec::from_iter(
        names.iter().map(|name| member(EntryType::Regular, name, name.as_bytes())),
    ))
}

/// Each sample as `NAME: field=content ...`.
fn listed(reading: &Reading, shard: &[u8]) -> Vec<String> {
    let names = index_of(reading, shard).names.unwrap();
    let line = |(name, fields): (String, Fields)| {
        fields.iter().fold(name + ":", |line, (field, value)| {
            format!("{line} {field}={}", value.to_bytes().escape_ascii())
        })
    };
    names.into_iter().zip(read_as(reading, shard).unwrap()).map(line).collect()
}

#[test]
fn a_name_ends_at_the_first_dot_of_the_file_name() {
    let shard = archive(&["./v1.0/1.jpg", "./v1.0/1.seg.png", "./v1.0/2.JPG"]);
    for shard in [gzip(&shard), zstd(&shard), shard] {
        assert_eq!(
            listed(&Reading::new(FORMAT), &shard),
            ["./v1.0/1: jpg=./v1.0/1.jpg seg.png=./v1.0/1.seg.png", "./v1.0/2: jpg=./v1.0/2.JPG"]
        );
    }
}

#[test]
fn companions_neither_become_samples_nor_split_one() {
    let names = ["._1.jpg", "1.jpg", "._1.cls", "LICENSE", "__meta__/a.b", "1.cls", ".DS_Store"];
    assert_eq!(listed(&Reading::new(FORMAT), &archive(&names)), ["1: jpg=1.jpg cls=1.cls"]);
}

#[test]
fn long_names_folders_and_global_headers_are_understood() {
    let long = "n".repeat(200);
    let mut gnu = Builder::new(Vec::new());
    let mut header = Header::new_gnu();
    header.set_size(1);
    gnu.append_data(&mut header, format!("{long}.b"), &b"B"[..]).unwrap();
    let shard = [
        pax(EntryType::XGlobalHeader, "comment", "two\nlines"),
        member(EntryType::Directory, "v1.0/", b""),
        pax(EntryType::XHeader, "path", &format!("{long}.a")),
        member(EntryType::Regular, "short.x", b"A"),
        gnu.into_inner().unwrap(),
    ];
    assert_eq!(listed(&Reading::new(FORMAT), &shard.concat()), [format!("{long}: a=A b=B")]);
}

#[test]
fn an_empty_archive_has_no_samples() {
    for shard in [vec![0; 1024], vec![0; 10240], gzip(&[0; 10240])] {
        assert_eq!(read(FORMAT, &shard).unwrap().len(), 0);
    }
}

#[test]
fn columns_choose_members_and_narrow_the_range() {
    let shard = archive(&["1.a", "1.b", "1.c", "2.b", "3.a"]);
    assert_eq!(
        listed(&with_columns(FORMAT, &["c", "a"]), &shard),
        ["1: c=1.c a=1.a", "2:", "3: a=3.a"]
    );
    let index = index_of(&with_columns(FORMAT, &["b"]), &shard);
    assert_eq!(index.layout, Layout::Ranges(vec![1024..1539, 3072..3587, 4096..4611]));
    assert_refused(read_as(&with_columns(FORMAT, &["x"]), &shard), "it has a, b, c");
}

#[test]
fn what_would_lose_a_member_silently_is_refused() {
    let file = member(EntryType::Regular, "1.jpg", b"x");
    for (shard, words) in [
        (
            ended(&[file.clone(), member(EntryType::Link, "2.jpg", b"")]),
            "a link at byte 1024, 2.jpg",
        ),
        (ended(&[member(EntryType::GNUSparse, "1.npy", b"")]), "sparse"),
        (ended(&[pax(EntryType::XHeader, "GNU.sparse.major", "1"), file.clone()]), "sparse"),
        (ended(&[file.clone(), file.clone()]), "second member"),
        (archive(&["1.jpg"]).repeat(2), "joined with cat"),
        (ended(&[pax(EntryType::XHeader, "size", &u64::MAX.to_string()), file]), "too large"),
        (archive(&["1.jpg", "2.jpg", "1.cls", "2.cls"]), "sample 1 apart"),
        (archive(&["1.jpg", "1.cls", "2.jpg", "1.json"]), "--sort=name"),
        (archive(&["1.jpg", "1.cls", "2.jpg"])[..3072].to_vec(), "cut short at byte 3072"),
    ] {
        assert_refused(read(FORMAT, &shard), words);
    }
}

#[test]
fn an_archive_that_was_never_closed_is_read_and_marked() {
    let shard = archive(&["1.jpg", "1.cls", "2.jpg", "2.cls", "1.jpg", "1.cls"]);
    let open = &shard[..shard.len() - 1024];
    assert_eq!(read(FORMAT, open).unwrap(), read(FORMAT, &shard).unwrap());
    let is_marked = |shard| index_of(&Reading::new(FORMAT), shard).unended;
    assert_eq!([open, &gzip(open), &shard].map(is_marked), [true, true, false]);
}

#[test]
fn damage_never_shortens_an_archive() {
    let shard = archive(&["1.jpg", "1.cls", "2.jpg"]);
    assert_cuts_are_noticed(FORMAT, &shard);
    assert_flips_lose_no_rows(FORMAT, &shard);
    assert_cuts_are_noticed(FORMAT, &gzip(&shard));
    assert_flips_change_nothing(FORMAT, &gzip(&shard));
}

#[test]
fn indexing_reads_an_archive_once_and_keeps_its_samples() {
    let shard = archive(&["1.jpg", "1.cls", "2.jpg"]);
    for shard in [gzip(&shard), shard] {
        assert_eq!(cost_of_indexing(&Reading::new(FORMAT), &shard), (1, shard.len() as u64, 2));
    }
}
