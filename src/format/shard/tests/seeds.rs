//! Where the fuzzing of each format starts.

use super::{records::*, tokens::*, webdataset::*, *};

pub(super) fn try_seeds(format: Format, seeds: impl IntoIterator<Item = Vec<u8>>) {
    crate::fuzz::seeds::try_seeds(&format.to_string(), seeds, |seed| {
        assert!(fuzz::shard(format, seed) > 0, "a seed of {format} has no samples")
    });
}

fn and_compressed(shard: Vec<u8>) -> [Vec<u8>; 5] {
    [gzip(&shard), zstd(&shard), xz(&shard), bzip2(&shard), shard]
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
    try_seeds(Format::Zip, [false, true].map(|zip64| super::zip::zip(&super::zip::PETS, zip64)));
    try_seeds(Format::FfRecord, [ffrecord(&RECORDS)]);
    try_seeds(Format::JsonLines, and_compressed("\u{feff}{\"a\":1}\r\n\n[2]\n\"3\"".into()));
    try_seeds(
        Format::Npy,
        [
            npy("'>i2'", "False", "(2, 1, 2)", b"abcdefgh"),
            npy("'<U1'", "True", "(1L,)", b"a\0\0\0"),
        ],
    );
    try_seeds(
        Format::Csv,
        and_compressed("\u{feff}a,b\r\n\"1\n\"\"\",2\n\n3,".into())
            .into_iter()
            .chain([b"a\tb\n\"1\t2\n".to_vec()]),
    );
    try_seeds(
        Format::Text,
        and_compressed("one\r\n\ntwo\r".into()).into_iter().chain([b"\xff\xfea\0\n\0".to_vec()]),
    );
    let beside =
        |file: &[u8]| [format!("\n\n{}\n", file.len()).as_bytes(), file, &[7; 20]].concat();
    let headed = [llm_c(20240520, 1, &[7; 10]), packed(), npy("'<u2'", "False", "(2,)", b"abcd")];
    let others =
        [b"uint16\n2\n\nabcdefgh".to_vec(), b"\n1\n6\na|2\n1\nab".to_vec(), beside(&megatron())];
    try_seeds(
        Format::Tokens,
        headed.map(|shard| [b"\n2\n\n", &shard[..]].concat()).into_iter().chain(others),
    );
    let mixed = and_compressed(mds(&[("bytes", b"x"), ("int", &[0; 8]), ("str", b"y")], 2));
    try_seeds(
        Format::Mds,
        mixed.into_iter().chain(mds_encodings().map(|(name, data, _)| mds(&[(name, data)], 2))),
    );
}
