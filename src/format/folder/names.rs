//! What a key says of its object.

use crate::Format;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Arrays, tokens, CSV and text may as well be a sample each.
    Shard(Format),
    /// One document, or one on each line.
    Json,
    /// `metadata.*`, under which name Hugging Face keeps the labels of a folder of files.
    Labels(Format),
    /// Travels with shards and holds no samples.
    Side,
    /// An ordinary file, such as an image.
    Sample,
    Unknown,
}

impl Role {
    pub(super) fn is_media(self) -> bool {
        matches!(self, Self::Sample | Self::Unknown)
    }
}

/// Compressors that cannot be read are here too, so that the error names them.
const COMPRESSORS: [&str; 11] =
    ["gz", "gzip", "zst", "zstd", "zlib", "deflate", "bz2", "xz", "lz4", "br", "snappy"];

/// The names of splits, each with its synonyms, as Hugging Face's `datasets` has them.
const SPLITS: [&[&str]; 3] = [
    &["train", "training"],
    &["validation", "valid", "val", "dev"],
    &["test", "testing", "eval", "evaluation"],
];

/// The folder with its last slash, and the name.
pub(super) fn split(key: &str) -> (&str, &str) {
    key.split_at(key.rfind('/').map_or(0, |slash| slash + 1))
}

pub(super) fn uncompressed(key: &str) -> &str {
    let is_compressor = |ending: &str| COMPRESSORS.iter().any(|it| it.eq_ignore_ascii_case(ending));
    key.rsplit_once('.').filter(|(_, ending)| is_compressor(ending)).map_or(key, |(inner, _)| inner)
}

/// A name up to its ending, and the ending, without that of a compressor.
pub(crate) fn stem_and_ending(key: &str) -> (&str, &str) {
    let name = uncompressed(split(key).1);
    let (stem, ending) = name.rsplit_once('.').unwrap_or((name, ""));
    // TensorFlow numbers its shards after the ending: `train.tfrecord-00000-of-00128`.
    (stem, ending.split('-').next().unwrap_or(ending))
}

/// The `.idx` that Megatron would keep beside this file.
pub(crate) fn megatron_index(key: &str) -> Option<String> {
    Some(format!("{}.idx", key.strip_suffix(".bin")?))
}

/// The runs of letters.
pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty())
}

/// Which split a word names, and how it is spelled in lower case.
pub(super) fn split_word(word: &str) -> Option<(usize, &'static str)> {
    SPLITS.iter().enumerate().find_map(|(nth, names)| {
        Some((nth, *names.iter().find(|name| name.eq_ignore_ascii_case(word))?))
    })
}

/// The one among `splits` that is meant: by its name, or else by a synonym or a word of it.
pub(super) fn find_split<'a>(asked: &str, splits: &'a [String]) -> Option<&'a String> {
    let group = |word: &str| split_word(word).map(|(group, _)| group);
    let is_alike = |split: &&String| {
        group(asked).is_some() && words(split).any(|word| group(word) == group(asked))
    };
    let exact = splits.iter().find(|split| *split == asked);
    exact.or_else(|| splits.iter().find(|split| split.eq_ignore_ascii_case(asked))).or_else(|| {
        let mut alike = splits.iter().filter(is_alike);
        alike.next().filter(|_| alike.next().is_none())
    })
}

pub(super) fn has_word(text: &str, among: &[&str]) -> bool {
    words(text).any(|word| among.iter().any(|it| it.eq_ignore_ascii_case(word)))
}

pub(super) fn has_digits(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_digit())
}

/// What the names of one series have in common.
pub(crate) fn shape(key: &str) -> String {
    split(key).1.replace(|digit: char| digit.is_ascii_digit(), "")
}

/// Hidden files and folders, and what tools and file systems keep for themselves.
pub(crate) fn is_hidden(key: &str) -> bool {
    key.split('/').any(|part| match part.as_bytes() {
        b"." | b".." => false,
        [b'.', ..] | [b'~', b'$', ..] => true,
        b"__MACOSX" | b"__pycache__" | b"_temporary" | b"@eaDir" | b"#recycle" => true,
        b"$RECYCLE.BIN" | b"System Volume Information" | b"desktop.ini" | b"Desktop.ini" => true,
        _ => false,
    })
}

/// `shouts` says that the name starts with two capitals.
fn is_side(shouts: bool, name: &str, stem: &str, ending: &str) -> bool {
    // What Hugging Face's `map` and `filter` leave beside a saved dataset.
    let derived = ending == "arrow"
        && stem.strip_prefix("cache-").is_some_and(|rest| {
            rest.len() >= 16 && rest.bytes().take(16).all(|byte| byte.is_ascii_hexdigit())
        });
    // What Megatron keeps of a run's order.
    let is_an_order = name.contains("_indexmap_")
        || name.contains("dataset-")
            && (name.ends_with("_index.npy") || name.ends_with("-description.txt"));
    derived
        || is_an_order
        || matches!(ending, "" | "txt" | "rst" | "html" | "pdf")
            && ["readme", "license", "licence", "notice", "citation", "copying", "changelog"]
                .iter()
                .any(|word| stem == *word || shouts && stem.starts_with(word))
        || matches!(
            ending,
            "crc"
                | "idx"
                | "index"
                | "tfindex"
                | "meta"
                | "metadata"
                | "md5"
                | "sha1"
                | "sha256"
                | "lock"
                | "md"
                | "cff"
                | "dvc"
        )
        || matches!(
            name,
            "index.json"
                | "dataset_info.json"
                | "dataset_infos.json"
                | "dataset_dict.json"
                | "state.json"
                | "features.json"
                | "metadata.json"
                | "meta.json"
                | "meta.pkl"
                | "sizes.json"
                | "_info.json"
                | "_metadata"
                | "_common_metadata"
                | "__len__"
                | "md5sums"
                | "sha256sums"
                | "md5sums.txt"
                | "sha256sums.txt"
                | "checksums.txt"
                | "checksums.tsv"
                | "requirements.txt"
                | "vocab.txt"
                | "merges.txt"
                | "vocab.json"
                | "tokenizer.bin"
                | "tokenizer.json"
                | "tokenizer_config.json"
                | "_success"
        )
        || name.ends_with("_stats.json")
        || name.ends_with(".labels.txt")
        || name.starts_with("_started_")
        || name.starts_with("_committed_")
}

pub(crate) fn role(key: &str) -> Role {
    let name = split(key).1.to_ascii_lowercase();
    let (stem, ending) = stem_and_ending(&name);
    let shouts = split(key).1.bytes().take(2).all(|byte| byte.is_ascii_uppercase());
    if is_side(shouts, &name, stem, ending) {
        return Role::Side;
    }
    let is_compressed = uncompressed(&name).len() < name.len();
    let format = match ending {
        "tar" | "tgz" | "tzst" | "txz" | "tbz2" => Format::WebDataset,
        "tfrecord" | "tfrecords" | "tfrec" | "tfr" => Format::TfRecord,
        "ffr" | "ffrecord" => Format::FfRecord,
        "arrow" | "arrows" | "arrow_file" | "feather" | "ipc" => Format::Arrow,
        "parquet" | "parq" | "pq" => Format::Parquet,
        "mds" => Format::Mds,
        "jsonl" | "ndjson" | "jsonlines" => Format::JsonLines,
        // The usual name for the shards of a text corpus.
        "json" if is_compressed => Format::JsonLines,
        "json" => return Role::Json,
        "npy" if !is_compressed => Format::Npy,
        "bin" | "ds" if !is_compressed => Format::Tokens,
        "csv" | "tsv" => Format::Csv,
        "txt" | "text" => Format::Text,
        "jpg" | "jpeg" | "png" | "gif" | "bmp" | "webp" | "tif" | "tiff" | "avif" | "heic"
        | "jxl" | "ppm" | "pgm" | "exr" | "svg" | "dcm" | "nii" | "wav" | "flac" | "mp3"
        | "ogg" | "opus" | "m4a" | "mp4" | "mkv" | "avi" | "mov" | "webm" | "xml" | "html"
        | "yaml" | "yml" | "cls" | "pdf" | "py" | "ipynb" | "sh" | "npy" | "npz" | "pt" | "pth"
        | "pkl" | "safetensors" | "h5" | "hdf5" | "nc" | "mat" | "ply" | "obj" | "zip" => {
            return Role::Sample;
        }
        _ => return Role::Unknown,
    };
    if name.starts_with("metadata.") { Role::Labels(format) } else { Role::Shard(format) }
}

/// The format of a file that is opened by its own name. Text may be a key list, given by mistake.
pub(crate) fn format_of(key: &str) -> Option<Format> {
    match role(key) {
        Role::Shard(format) | Role::Labels(format) if format != Format::Text => Some(format),
        _ => is_an_archive(key).then_some(Format::Zip),
    }
}

/// Whether it is named as a zip archive of files is, and not as one zipped table: `train.csv.zip`.
pub(super) fn is_an_archive(key: &str) -> bool {
    key.rsplit_once('.').is_some_and(|(inner, ending)| {
        ending.eq_ignore_ascii_case("zip") && !matches!(role(inner), Role::Shard(_) | Role::Json)
    })
}

/// Whether a decoder takes all of such a file, however large it is.
pub(crate) fn is_decoded_whole(key: &str) -> bool {
    let name = split(key).1.to_ascii_lowercase();
    uncompressed(&name).len() < name.len()
        || matches!(
            stem_and_ending(&name).1,
            "jpg"
                | "jpeg"
                | "png"
                | "bmp"
                | "webp"
                | "avif"
                | "heic"
                | "jxl"
                | "ppm"
                | "pgm"
                | "exr"
                | "dcm"
                | "nii"
                | "npy"
                | "pt"
                | "pth"
                | "pkl"
                | "mat"
                | "ply"
                | "obj"
                | "json"
                | "xml"
        )
}
