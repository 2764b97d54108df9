//! Reading a shard from end to end, for formats with no table and for compressed shards.

use std::ops::Range;

use bytes::Bytes;

use super::{
    Block, Column, Format, Layout, Reading, ShardBytes, ShardIndex,
    compression::Compression,
    csv::{self, Dialect},
    input::Input,
    jsonl, limits, lines, mds, pieces, stale_index, tar, tfrecord, webdataset,
};
use crate::Result;

/// A sample met on the way.
pub(super) struct Found {
    pub(super) range: Range<u64>,
    pub(super) name: Option<String>,
    pub(super) payload: Bytes,
}

/// What a walk learned of the whole shard. [`ShardIndex`] says what each means.
#[derive(Default)]
pub(super) struct Walked {
    pub(super) detail: Vec<u8>,
    pub(super) columns: Option<Vec<Column>>,
    pub(super) revised: bool,
    pub(super) unended: bool,
}

/// Takes a sample, and answers whether to go on.
pub(super) type Visit<'a> = &'a mut dyn FnMut(Found) -> Result<bool>;

/// How the shard is compressed. Its own format is tried first, since a record's length or a
/// member's name can look like a compressor's magic number.
pub(super) fn compression(format: Format, input: &mut Input) -> Result<Option<Compression>> {
    let len = input.end().unwrap_or_default();
    let head = input.peek(tar::BLOCK)?;
    let plain = match format {
        Format::WebDataset => tar::is_header(head),
        Format::TfRecord => tfrecord::length(head).is_some(),
        Format::Mds => mds::could_start(head, len),
        // zlib's magic can be the letters `x^`, and nobody compresses a corpus with it.
        Format::Csv | Format::Text => head.starts_with(b"x^") || head == b"(",
        _ => false,
    };
    if plain { Ok(None) } else { Compression::of(head) }
}

fn walk(reading: &Reading, mut input: Input, dialect: Dialect, visit: Visit) -> Result<Walked> {
    if let Some(compression) = compression(reading.format, &mut input)? {
        input = compression.open(input)?;
    }
    if reading.format.is_text() && lines::is_wide(&mut input)? {
        input = lines::as_utf8(input);
    }
    if input.is_done()? {
        return Ok(Walked::default());
    }
    match reading.format {
        Format::WebDataset => webdataset::walk(reading, &mut input, visit),
        Format::TfRecord => tfrecord::walk(&mut input, visit).map(|()| Walked::default()),
        Format::JsonLines => jsonl::walk(&mut input, visit),
        Format::Text => lines::walk(&mut input, visit),
        Format::Csv => csv::walk(reading, &mut input, dialect, visit),
        Format::Mds => mds::walk(reading, &mut input, visit).map(|()| Walked::default()),
        _ => Err(stale_index()),
    }
}

pub(super) fn index(
    reading: &Reading,
    input: Input,
    keep: &mut dyn FnMut(u64, Bytes),
) -> Result<ShardIndex> {
    index_as(reading, input, Dialect::default(), keep)
}

pub(super) fn index_as(
    reading: &Reading,
    mut input: Input,
    dialect: Dialect,
    keep: &mut dyn FnMut(u64, Bytes),
) -> Result<ShardIndex> {
    let stored_bytes = input.end().unwrap_or_default();
    let plain = compression(reading.format, &mut input)?.is_none()
        && !(reading.format.is_text() && lines::is_wide(&mut input)?);
    let (mut ranges, mut names, mut rows, mut decoded_bytes) = (Vec::new(), Vec::new(), 0, 0);
    let mut detail = Vec::new();
    let input = if plain { input } else { pieces::listing(input, &mut detail) };
    let walked = walk(reading, input, dialect, &mut |found| {
        limits::LISTED.check(rows + 1, found.range.start)?;
        decoded_bytes += found.payload.len() as u64;
        ranges.extend(plain.then_some(found.range));
        names.extend(found.name);
        keep(rows, found.payload);
        rows += 1;
        Ok(true)
    })?;
    let locator = [0, dialect as u64];
    let layout = match plain || rows == 0 {
        true => Layout::Ranges(ranges),
        false => Layout::Blocks(vec![Block { rows, stored_bytes, decoded_bytes, locator }]),
    };
    let names = (reading.format == Format::WebDataset).then_some(names);
    let Walked { columns, revised, unended, .. } = walked;
    let detail = if plain { walked.detail } else { detail };
    Ok(ShardIndex { layout, names, checks: None, detail, columns, revised, unended })
}

/// Decodes a compressed shard, whose `detail` [`index`] has made.
pub(super) fn decode(
    reading: &Reading,
    detail: &[u8],
    block: &Block,
    shard: &dyn ShardBytes,
    next: &mut dyn FnMut(Bytes) -> bool,
) -> Result<()> {
    let (input, dialect) =
        (pieces::checking(Input::stream(shard), detail), Dialect::numbered(block.locator[1]));
    walk(reading, input, dialect, &mut |found| Ok(next(found.payload))).map(drop)
}
