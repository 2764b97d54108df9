use bytes::BufMut;

use super::*;

/// A member's name, content, method and flags.
type Entry = (&'static str, &'static str, u16, u16);

pub(super) const PETS: [Entry; 3] =
    [("pets/b.txt", "woof woof woof woof", 8, 0), ("pets/a.txt", "meow", 0, 0), ("none", "", 0, 0)];

pub(super) fn zip(entries: &[Entry], zip64: bool) -> Vec<u8> {
    let (mut archive, mut directory) = (Vec::new(), Vec::new());
    let short = |number: usize| if zip64 { u32::MAX } else { number as u32 };
    for &(name, content, method, flags) in entries {
        let (gzipped, start) = (gzip(content.as_bytes()), archive.len());
        let (deflated, trailer) = gzipped[10..].split_at(gzipped.len() - 18);
        let stored = if method == 8 { deflated } else { content.as_bytes() };
        let mut common = [45, flags, method, 0, 33].map(u16::to_le_bytes).concat();
        common.put(&trailer[..4]);
        common.put(&[stored.len(), content.len()].map(|it| short(it).to_le_bytes()).concat()[..]);
        let long =
            [content.len(), stored.len(), start].map(|it| (it as u64).to_le_bytes()).concat();
        let extra = if zip64 { [&[1, 0, 24, 0], &long[..]].concat() } else { Vec::new() };
        common.put(&[name.len(), extra.len()].map(|it| (it as u16).to_le_bytes()).concat()[..]);
        let texts = [name.as_bytes(), &extra].concat();
        archive.extend([b"PK\x03\x04", &common[..], &texts, stored].concat());
        let place = short(start).to_le_bytes();
        directory.extend([b"PK\x01\x02\x2d\x03", &common[..], &[0; 10], &place, &texts].concat());
    }
    let (count, start, len) = (entries.len() as u64, archive.len(), directory.len());
    archive.extend(directory);
    if zip64 {
        let numbers = [count, count, len as u64, start as u64].map(u64::to_le_bytes).concat();
        archive
            .extend([b"PK\x06\x06\x2c\0\0\0\0\0\0\0\x2d\0\x2d\0", &[0; 8][..], &numbers].concat());
        let place = ((start + len) as u64).to_le_bytes();
        archive.extend([b"PK\x06\x07\0\0\0\0", &place[..], &[1, 0, 0, 0]].concat());
    }
    let counts = [if zip64 { u16::MAX } else { count as u16 }; 2].map(u16::to_le_bytes).concat();
    let places = [len, start].map(|it| short(it).to_le_bytes()).concat();
    [&archive[..], b"PK\x05\x06\0\0\0\0", &counts, &places, &[0, 0]].concat()
}

#[test]
fn stored_and_deflated_members_are_read_after_one_request_for_the_directory() {
    for zip64 in [false, true] {
        let archive = zip(&PETS, zip64);
        assert_eq!(data(Format::Zip, &archive), PETS.map(|it| it.1));
        assert_eq!(cost_of_indexing(&Reading::new(Format::Zip), &archive).0, 1);
    }
}

#[test]
fn names_are_those_of_the_unpacked_files() {
    let names = ["a/", "a\\1", "./a/2", "__MACOSX/a/._1", "a/.DS_Store", "é"];
    let index = index_of(&Reading::new(Format::Zip), &zip(&names.map(|it| (it, "", 0, 0)), false));
    assert_eq!(index.names.unwrap(), ["a/1", "a/2", "é"]);
    let twice = zip(&[("a", "old", 0, 0), ("a", "new", 0, 0)], false);
    assert_eq!(data(Format::Zip, &twice), ["new"]);
}

#[test]
fn what_cannot_be_read_is_refused_with_the_way_out() {
    assert_refused(read(Format::Zip, &zip(&[("a", "x", 0, 1)], false)), "without a password");
    assert_refused(read(Format::Zip, &zip(&[("a", "x", 14, 0)], false)), "nor deflated");
    let whole = zip(&PETS, true);
    for len in 1..whole.len() {
        assert_refused(read(Format::Zip, &whole[..len]), "copy or write it again");
    }
}

#[test]
fn no_flipped_bit_changes_a_member() {
    for zip64 in [false, true] {
        for (at, rows) in flips(Format::Zip, &zip(&PETS, zip64)) {
            let is_a_pet = |row: &Fields| PETS.iter().any(|it| row[0].1.to_bytes() == it.1);
            assert!(rows.iter().all(is_a_pet), "flip at {at}");
        }
    }
}
