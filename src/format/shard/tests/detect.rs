use super::{
    super::detect::{
        Choice, MAGIC_BYTES, Named, by_magic, by_name, choose, expand_braces, is_shard,
    },
    records::{ffrecord, mds, npy, tfrecord},
    webdataset::archive,
    *,
};

const MIB: u64 = 1 << 20;

/// Decides on a listing given as brace patterns, each with its objects' size.
fn chosen(patterns: &[(&str, u64)]) -> Result<Choice> {
    let objects = patterns.iter().flat_map(|&(pattern, size)| {
        expand_braces(pattern).unwrap().into_iter().map(move |key| (key, size))
    });
    choose(objects, false)
}

#[test]
fn a_name_is_told_through_its_compression_and_its_shard_number() {
    for (key, named) in [
        ("a/00.TAR.gz", Named::Shard(Format::WebDataset)),
        ("t.tfrecord-00000-of-00008", Named::Shard(Format::TfRecord)),
        ("shard.00000.mds.zstd", Named::Shard(Format::Mds)),
        ("c4.00000-of-01024.json.gz", Named::Shard(Format::JsonLines)),
        ("licenses-00.parquet", Named::Shard(Format::Parquet)),
        ("README", Named::Passenger),
        ("t/cache-0123456789abcdef.arrow", Named::Passenger),
        (".cache/a.parquet", Named::Passenger),
        ("00.tar.idx", Named::Passenger),
        ("scan.nii.gz", Named::Sample),
        ("v1.0/train-00000-of-01024", Named::Unknown),
    ] {
        assert_eq!(by_name(key), named, "{key}");
    }
}

#[test]
fn shards_are_chosen_over_what_lies_beside_them() {
    for (listing, format) in [
        (&[("{0..3}.tar", MIB), ("{README.md,{0..3}.json}", 900)][..], Format::WebDataset),
        (&[("data-0.arrow", 900), ("{state,dataset_info}.json", 9000)], Format::Arrow),
        (&[("train.jsonl", MIB), ("{a,b}.png", 900)], Format::JsonLines),
        (&[("{a,b}.npy", 900)], Format::Npy),
        (&[("{a,b}/{0..99}.npy", 500 * MIB)], Format::Npy),
        (&[("metadata.parquet", 900)], Format::Parquet),
    ] {
        assert_eq!(chosen(listing).unwrap(), Choice::Shards(format), "{listing:?}");
    }
    assert_eq!(choose([("a.bin", 8), ("b.npy", 8)], true).unwrap(), Choice::Shards(Format::Tokens));
}

#[test]
fn folders_of_small_files_are_files_whatever_strays_among_them() {
    for listing in [
        &[("{cat,dog}/{0..2}.npy", 900)][..],
        &[("{cat,dog}/{0..2}.json", 900)],
        &[("scans/{0..999}.bin", 900)],
        &[("{0..2}.jpg", 10), ("metadata.jsonl", 900)],
        &[("{0..99}.jpg", 900), ("original.tar", MIB)],
        &[("{0..9}.{jpg,npy}", 900)],
        &[("README.md", 900)],
        &[],
    ] {
        assert_eq!(chosen(listing).unwrap(), Choice::Files, "{listing:?}");
    }
}

#[test]
fn names_that_say_nothing_lead_to_a_look_inside() {
    let listing = [("train-0-of-2", 0), ("train-1-of-2", MIB), ("labels.txt", 900)];
    assert_eq!(chosen(&listing).unwrap(), Choice::Magic("train-1-of-2".into()));
}

#[test]
fn doubt_asks_for_the_format() {
    assert_refused(chosen(&[("0.{tar,parquet}", MIB)]), "webdataset (0.tar), parquet (0.parquet)");
    assert_refused(chosen(&[("train.bin", MIB)]), ".dtype()");
    assert_refused(chosen(&[("{0..999}.npy", 4 * MIB)]), ".format()");
    assert_refused(chosen(&[("shard.0.mds{,.zstd}", MIB)]), ".include()");
}

#[test]
fn a_named_format_takes_all_but_passengers_and_other_formats() {
    let keys = ["a.jsonl", "a.json", "a", "a.tar", "index.json", ".DS_Store"];
    assert_eq!(
        keys.map(|key| is_shard(Format::JsonLines, key)),
        [true, true, true, false, false, false]
    );
    assert_eq!(keys.map(|key| is_shard(Format::Files, key)), [true, true, true, true, true, false]);
}

#[test]
fn first_bytes_show_the_format_through_compression() {
    let noise = noise(300_000);
    for (shard, format) in [
        (archive(&["1.jpg"]), Some(Format::WebDataset)),
        (tfrecord(&[&noise]), Some(Format::TfRecord)),
        (ffrecord(&[b"a"]), Some(Format::FfRecord)),
        (mds(&[("str", b"a")], 3), Some(Format::Mds)),
        (npy("'|u1'", "False", "(1,)", b"a"), Some(Format::Npy)),
        (b"{}\n{}\n".to_vec(), Some(Format::JsonLines)),
        (b"{\"a\": 1}\n".to_vec(), None),
        (vec![0; 4096], None),
        (noise.clone(), None),
    ] {
        for shard in [gzip(&shard), zstd(&shard), shard] {
            assert_eq!(by_magic(&shard[..shard.len().min(MAGIC_BYTES as usize)]), format);
            Format::ALL.into_iter().for_each(|format| _ = fuzz::shard(format, &shard));
        }
    }
}
