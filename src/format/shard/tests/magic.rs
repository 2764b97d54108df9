use super::{
    super::magic::{MAGIC_BYTES, by_magic},
    records::{ffrecord, mds, npy, tfrecord},
    webdataset::archive,
    *,
};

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
        for shard in [gzip(&shard), zstd(&shard), xz(&shard), shard] {
            assert_eq!(by_magic(&shard[..shard.len().min(MAGIC_BYTES as usize)]), format);
            Format::ALL.into_iter().for_each(|(format, _)| _ = fuzz::shard(format, &shard));
        }
    }
}
