//! `--format auto`: telling a dataset's format from its names, sizes and first bytes.

use bytes::Bytes;
use serde::de::IgnoredAny;

pub(crate) use super::braces::expand_braces;
use super::{
    Format, array, compression::Compression, ffrecord, input::Input, jsonl, mds, tar, tfrecord,
};
use crate::{
    Error, Result,
    format::{keys::is_litter, u32_at},
    spelling::option,
};

/// How much of an object to show [`by_magic`]. 4 KiB do for plain and gzip files, but zstd gives
/// nothing until it has a whole block, which may take 128 KiB.
pub(crate) const MAGIC_BYTES: u64 = 132 << 10;

/// What an object's name says that it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Named {
    Shard(Format),
    /// Travels with shards and holds no samples.
    Passenger,
    /// An ordinary file, such as an image.
    Sample,
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Choice {
    Files,
    /// The shards are the objects that [`by_name`] gives this format.
    Shards(Format),
    /// Ask [`by_magic`] about this key. If it gives a format, the shards are the objects that
    /// [`by_name`] does not know; if not, they are all files.
    Magic(String),
}

fn is_passenger(key: &str, name: &str) -> bool {
    let hidden = |part: &str| part.starts_with('.') && !matches!(part, "." | "..");
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    // What Hugging Face's `map` and `filter` leave beside a saved dataset.
    let derived = extension == "arrow"
        && stem.strip_prefix("cache-").is_some_and(|rest| {
            rest.len() >= 16 && rest.bytes().take(16).all(|byte| byte.is_ascii_hexdigit())
        });
    derived
        || is_litter(key)
        || key.split('/').any(|part| hidden(part) || matches!(part, "_delta_log" | "_temporary"))
        || matches!(extension, "" | "txt" | "rst" | "html" | "pdf")
            && ["readme", "license", "licence", "notice", "citation", "copying", "changelog"]
                .iter()
                .any(|word| stem.starts_with(word))
        || matches!(
            extension,
            "crc" | "idx" | "index" | "tfindex" | "md5" | "sha1" | "sha256" | "lock" | "md" | "cff"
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
        )
        || name.ends_with("_stats.json")
        || name.ends_with(".labels.txt")
        || name.starts_with("_started_")
        || name.starts_with("_committed_")
}

pub(crate) fn by_name(key: &str) -> Named {
    let name = key.rsplit('/').next().unwrap_or(key).to_ascii_lowercase();
    if is_passenger(key, &name) {
        return Named::Passenger;
    }
    // Compressors that cannot be read are here too, so that the error names them.
    let inner = [".gz", ".gzip", ".zst", ".zstd", ".zlib", ".bz2", ".xz", ".lz4", ".br", ".snappy"]
        .iter()
        .find_map(|ending| name.strip_suffix(ending));
    let Some((_, extension)) = inner.unwrap_or(&name).rsplit_once('.') else {
        return Named::Unknown;
    };
    // TensorFlow numbers its shards after the extension: `train.tfrecord-00000-of-00128`.
    Named::Shard(match extension.split('-').next().unwrap_or(extension) {
        "tar" | "tgz" | "tzst" => Format::WebDataset,
        "tfrecord" | "tfrecords" | "tfrec" | "tfr" => Format::TfRecord,
        "ffr" | "ffrecord" => Format::FfRecord,
        "arrow" | "arrows" | "arrow_file" | "feather" | "ipc" => Format::Arrow,
        "parquet" | "parq" | "pq" => Format::Parquet,
        "mds" => Format::Mds,
        "jsonl" | "ndjson" | "jsonlines" => Format::JsonLines,
        // The usual name for the shards of a text corpus.
        "json" if inner.is_some() => Format::JsonLines,
        "npy" if inner.is_none() => Format::Npy,
        "bin" if inner.is_none() => Format::Tokens,
        "jpg" | "jpeg" | "png" | "gif" | "bmp" | "webp" | "tif" | "tiff" | "avif" | "heic"
        | "jxl" | "ppm" | "pgm" | "exr" | "svg" | "dcm" | "nii" | "wav" | "flac" | "mp3"
        | "ogg" | "opus" | "m4a" | "mp4" | "mkv" | "avi" | "mov" | "webm" | "txt" | "json"
        | "xml" | "html" | "csv" | "tsv" | "yaml" | "yml" | "cls" | "pdf" | "py" | "npy"
        | "npz" | "pt" | "pth" | "pkl" | "safetensors" | "h5" | "hdf5" | "nc" | "mat" | "ply"
        | "obj" | "zip" => {
            return Named::Sample;
        }
        _ => return Named::Unknown,
    })
}

/// Whether an object is to be read, when the user named the format.
pub(crate) fn is_shard(format: Format, key: &str) -> bool {
    if format == Format::Files {
        return !is_litter(key);
    }
    match by_name(key) {
        Named::Passenger => false,
        // Record files have no settled extension, and `.bin` says little.
        Named::Shard(Format::Tokens) if matches!(format, Format::TfRecord | Format::FfRecord) => {
            true
        }
        Named::Shard(named) => named == format,
        Named::Sample | Named::Unknown => true,
    }
}

/// The format that an object's first bytes show; see [`MAGIC_BYTES`].
pub(crate) fn by_magic(head: &[u8]) -> Option<Format> {
    plain_magic(head).or_else(|| {
        let stored = Input::fetched(0, Bytes::copy_from_slice(head));
        let mut content = Compression::of(head).ok()??.open(stored).ok()?;
        plain_magic(content.peek(1).ok()?)
    })
}

fn plain_magic(head: &[u8]) -> Option<Format> {
    Some(match head {
        _ if tar::is_header(head) => Format::WebDataset,
        _ if tfrecord::length(head).is_some() => Format::TfRecord,
        _ if head.starts_with(b"PAR1") => Format::Parquet,
        _ if head.starts_with(b"ARROW1") || starts_arrow_stream(head) => Format::Arrow,
        _ if head.starts_with(array::NPY_MAGIC) => Format::Npy,
        _ if ffrecord::starts(head) => Format::FfRecord,
        _ if starts_mds(head) => Format::Mds,
        _ if starts_json_lines(head) => Format::JsonLines,
        _ => return None,
    })
}

/// A stream has no magic, but starts with a marker, an aligned length and a small offset.
fn starts_arrow_stream(head: &[u8]) -> bool {
    let [Some(u32::MAX), Some(len), Some(root)] = [0, 4, 8].map(|at| u32_at(head, at)) else {
        return false;
    };
    len.is_multiple_of(8) && len < 1 << 26 && (4..len.min(64)).contains(&root)
}

fn starts_mds(head: &[u8]) -> bool {
    let config = u32_at(head, 0).and_then(|count| head.get(8 + 4 * count as usize..));
    mds::could_start(head, u64::MAX) && config.is_some_and(|json| json.starts_with(b"{\"column_"))
}

/// One object on a line and the start of another. One alone is just a JSON file.
fn starts_json_lines(head: &[u8]) -> bool {
    let text = head.strip_prefix(jsonl::BYTE_ORDER_MARK).unwrap_or(head);
    let mut lines =
        text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    lines
        .next()
        .is_some_and(|line| line[0] == b'{' && serde_json::from_slice::<IgnoredAny>(line).is_ok())
        && lines.next().is_some_and(|line| line[0] == b'{')
}

/// The objects of one kind in a listing.
#[derive(Default)]
struct Tally {
    count: u64,
    bytes: u64,
    largest: (u64, String),
    several_folders: bool,
}

impl Tally {
    fn add(&mut self, key: &str, size: u64) {
        let folder = |key| str::rsplit_once(key, '/').map(|(folder, _)| folder);
        self.several_folders |= self.count > 0 && folder(key) != folder(&self.largest.1);
        if self.count == 0 || size > self.largest.0 {
            self.largest = (size, key.to_owned());
        }
        self.count += 1;
        self.bytes = self.bytes.saturating_add(size);
    }

    fn mean(&self) -> u64 {
        self.bytes / self.count.max(1)
    }
}

/// More files than lie beside shards by chance, such as previews and label lists.
const STRAYS: u64 = 16;
/// More arrays than this in one folder, all small, are samples and not shards.
const FEW_ARRAYS: u64 = 64;
const SMALL_ARRAY: u64 = 1 << 20;
const LARGE_ARRAY: u64 = 32 << 20;

const CORPUS_WORDS: [&str; 7] = ["train", "val", "test", "token", "shard", "document", "corpus"];

/// Decides on a listing of keys and sizes, in one pass. `tokens` says that `--dtype` was given.
/// An error is written to follow the dataset's name.
pub(crate) fn choose<K: AsRef<str>>(
    objects: impl IntoIterator<Item = (K, u64)>,
    tokens: bool,
) -> Result<Choice> {
    let mut shards = Format::ALL.map(|format| (format, Tally::default()));
    let (mut samples, mut unknown, mut labels) = (Tally::default(), Tally::default(), None);
    let mut mds_kinds = [false; 2];
    for (key, size) in objects {
        let key = key.as_ref();
        match by_name(key) {
            Named::Passenger => {}
            Named::Sample => samples.add(key, size),
            Named::Unknown => unknown.add(key, size),
            // Hugging Face keeps the labels of a folder of files under this name.
            Named::Shard(format)
                if key.rsplit('/').next().is_some_and(|name| name.starts_with("metadata.")) =>
            {
                labels = Some(format);
            }
            Named::Shard(format) => {
                mds_kinds[usize::from(key.ends_with(".mds"))] |= format == Format::Mds;
                shards[format as usize].1.add(key, size);
            }
        }
    }
    if tokens && shards[Format::Tokens as usize].1.count > 0 {
        return Ok(Choice::Shards(Format::Tokens));
    }
    let found: Vec<_> = shards.iter().filter(|(_, tally)| tally.count > 0).collect();
    let count: u64 = found.iter().map(|(_, tally)| tally.count).sum();
    let bytes = found.iter().fold(0u64, |bytes, (_, tally)| bytes.saturating_add(tally.bytes));
    let ask = |what: String| {
        Err(Error::invalid(format_args!(
            "holds {what}; say which to read with {}",
            option("format")
        )))
    };

    if unknown.count > count && unknown.bytes > bytes.max(samples.bytes) {
        return Ok(Choice::Magic(unknown.largest.1));
    }
    let loose = samples.count + unknown.count;
    let Some((format, tally)) = found.first() else {
        return Ok(labels.filter(|_| loose == 0).map_or(Choice::Files, Choice::Shards));
    };
    // These are as often a sample's features or a folder's labels as they are shards.
    let doubtful = found
        .iter()
        .all(|(format, _)| matches!(format, Format::Npy | Format::Tokens | Format::JsonLines));
    let outweighed = samples.bytes.saturating_add(unknown.bytes) >= bytes;
    if loose >= count && (outweighed || loose > STRAYS + 4 * count) {
        return match doubtful || loose > 2 * count {
            true => Ok(Choice::Files),
            false => ask(format!("both ordinary files and {format} shards ({})", tally.largest.1)),
        };
    }
    let arrays = |format| matches!(format, Format::Npy | Format::Tokens);
    let scattered = |tally: &Tally| tally.several_folders || tally.count > FEW_ARRAYS;
    if found
        .iter()
        .all(|(format, tally)| arrays(*format) && scattered(tally) && tally.mean() < SMALL_ARRAY)
    {
        return Ok(Choice::Files);
    }
    let example = &tally.largest.1;
    match format {
        _ if found.len() > 1 => {
            let kinds =
                found.iter().map(|(format, tally)| format!("{format} ({})", tally.largest.1));
            ask(format!("shards of several formats: {}", Vec::from_iter(kinds).join(", ")))
        }
        // `.bin` is also what people call any file of bytes.
        Format::Tokens if !CORPUS_WORDS.iter().any(|word| example.contains(word)) => {
            Ok(Choice::Files)
        }
        Format::Tokens => Err(Error::invalid(format_args!(
            "holds .bin files such as {example}, which have no header; give {} and {} to read \
             them as tokens, or {}",
            option("dtype"),
            option("sequence_length"),
            option("format").choice("files")
        ))),
        Format::Npy if scattered(tally) && tally.mean() < LARGE_ARRAY => {
            ask(format!("arrays such as {example}, each either a sample (files) or a shard (npy)"))
        }
        Format::Mds if mds_kinds == [true; 2] => Err(Error::invalid(format_args!(
            "holds both plain and compressed MDS shards, which may be the same samples twice; \
             select one kind with {}, or give {} to read them all",
            option("include"),
            option("format").choice("mds")
        ))),
        _ => Ok(Choice::Shards(*format)),
    }
}
