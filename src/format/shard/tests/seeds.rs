//! Where the fuzzing of each format starts.

use super::{records::*, webdataset::*, *};

pub(super) fn try_seeds(format: Format, seeds: impl IntoIterator<Item = Vec<u8>>) {
    crate::seeds::try_seeds(&format.to_string(), seeds, |seed| {
        assert!(fuzz::shard(format, seed) > 0, "a seed of {format} has no samples")
    });
}

fn and_compressed(shard: Vec<u8>) -> [Vec<u8>; 3] {
    [gzip(&shard), zstd(&shard), shard]
}

#[test]
fn the_seeds_of_the_row_formats_pass() {
    use ::tar::EntryType;
    let with_long_names = ended(&[
        pax(EntryType::XHeader, "path", "deep/a.cls"),
        member(EntryType::Regular, "x", b"7"),
        member(EntryType::GNULongName, "././@LongLink", b"deep/b.txt\0"),
        member(EntryType::Regular, "y", b"text"),
    ]);
    let archives = and_compressed(archive(&["a.jpg", "a.cls", "b.jpg"]));
    try_seeds(Format::WebDataset, archives.into_iter().chain([with_long_names]));
    try_seeds(Format::TfRecord, and_compressed(tfrecord(&RECORDS)));
    try_seeds(Format::FfRecord, [ffrecord(&RECORDS)]);
    try_seeds(Format::JsonLines, and_compressed("\u{feff}{\"a\":1}\r\n\n[2]\n\"3\"".into()));
    try_seeds(
        Format::Npy,
        [
            npy("'>i2'", "False", "(2, 1, 2)", b"abcdefgh"),
            npy("'<U1'", "True", "(1L,)", b"a\0\0\0"),
        ],
    );
    try_seeds(Format::Tokens, [b"uint16\n2\nabcdefgh".to_vec(), b"int32\n1\nabcd".to_vec()]);
    let mixed = and_compressed(mds(&[("bytes", b"x"), ("int", &[0; 8]), ("str", b"y")], 2));
    try_seeds(
        Format::Mds,
        mixed.into_iter().chain(mds_encodings().map(|(name, data, _)| mds(&[(name, data)], 2))),
    );
}
