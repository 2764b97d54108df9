//! What an object's first bytes say that it is.

use bytes::Bytes;
use serde::de::IgnoredAny;

use super::{
    Format, compression::Compression, ffrecord, input::Input, lines, mds, npy, tar, tfrecord,
};
use crate::format::u32_at;

/// How much of an object to show these functions. 4 KiB do for plain and gzip files, but zstd
/// gives nothing until it has a whole block, which may take 128 KiB.
pub(crate) const MAGIC_BYTES: u64 = 132 << 10;
/// bzip2's blocks are larger still.
pub(crate) const BZIP2_MAGIC_BYTES: u64 = 1 << 20;

/// The start of what `head` holds, decompressed, and in UTF-8 if it is text.
fn content(head: &[u8]) -> Option<Input<'static>> {
    let mut input = Input::fetched(0, Bytes::copy_from_slice(head));
    if let Some(compression) = Compression::of(head).ok()? {
        input = Input::fetched(0, compression.open(input).ok()?.ahead(usize::MAX).ok()?);
    }
    Some(if lines::is_wide(&mut input).ok()? { lines::as_utf8(input) } else { input })
}

/// The format that an object's first bytes show.
pub(crate) fn by_magic(head: &[u8]) -> Option<Format> {
    plain_magic(head).or_else(|| plain_magic(content(head)?.peek(1).ok()?))
}

/// Whether it is text with a second line that is not blank.
pub(crate) fn has_lines(head: &[u8]) -> bool {
    content(head).is_some_and(|input| filled_lines(input).nth(1).is_some())
}

fn filled_lines(mut input: Input<'_>) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || Some(lines::next(&mut input, true).ok()??.text))
        .filter(|line| !line.trim_ascii().is_empty())
}

fn plain_magic(head: &[u8]) -> Option<Format> {
    Some(match head {
        _ if tar::is_header(head) => Format::WebDataset,
        _ if tfrecord::length(head).is_some() => Format::TfRecord,
        _ if head.starts_with(b"PAR1") => Format::Parquet,
        _ if head.starts_with(b"ARROW1") || starts_arrow_stream(head) => Format::Arrow,
        _ if head.starts_with(npy::MAGIC) => Format::Npy,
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
    let mut lines = filled_lines(Input::fetched(0, Bytes::copy_from_slice(head)));
    let opens = |line: &Bytes| line.trim_ascii_start().starts_with(b"{");
    lines
        .next()
        .is_some_and(|line| opens(&line) && serde_json::from_slice::<IgnoredAny>(&line).is_ok())
        && lines.next().is_some_and(|line| opens(&line))
}
