//! Reading a shard from end to end, for formats with no table and for compressed shards.

use std::ops::Range;

use bytes::Bytes;

use super::{
    Block, Format, Layout, Reading, ShardBytes, ShardIndex, compression::Compression, input::Input,
    jsonl, limits, mds, pieces, stale_index, tar, tfrecord, webdataset,
};
use crate::Result;

/// A sample met on the way.
pub(super) struct Found {
    pub(super) range: Range<u64>,
    pub(super) name: Option<String>,
    pub(super) payload: Bytes,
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
        _ => false,
    };
    if plain { Ok(None) } else { Compression::of(head) }
}

fn walk(reading: &Reading, mut input: Input, visit: Visit) -> Result<()> {
    if let Some(compression) = compression(reading.format, &mut input)? {
        input = compression.open(input)?;
    }
    if input.is_done()? {
        return Ok(());
    }
    match reading.format {
        Format::WebDataset => webdataset::walk(reading, &mut input, visit),
        Format::TfRecord => tfrecord::walk(&mut input, visit),
        Format::JsonLines => jsonl::walk(&mut input, visit),
        Format::Mds => mds::walk(reading, &mut input, visit),
        _ => Err(stale_index()),
    }
}

pub(super) fn index(
    reading: &Reading,
    mut input: Input,
    keep: &mut dyn FnMut(u64, Bytes),
) -> Result<ShardIndex> {
    let stored_bytes = input.end().unwrap_or_default();
    let plain = compression(reading.format, &mut input)?.is_none();
    let (mut ranges, mut names, mut rows, mut decoded_bytes) = (Vec::new(), Vec::new(), 0, 0);
    let mut detail = Vec::new();
    let input = if plain { input } else { pieces::listing(input, &mut detail) };
    walk(reading, input, &mut |found| {
        limits::LISTED.check(rows + 1, found.range.start)?;
        decoded_bytes += found.payload.len() as u64;
        ranges.extend(plain.then_some(found.range));
        names.extend(found.name);
        keep(rows, found.payload);
        rows += 1;
        Ok(true)
    })?;
    let layout = match plain || rows == 0 {
        true => Layout::Ranges(ranges),
        false => Layout::Blocks(vec![Block { rows, stored_bytes, decoded_bytes, locator: [0; 2] }]),
    };
    let names = (reading.format == Format::WebDataset).then_some(names);
    Ok(ShardIndex { names, ..ShardIndex::new(layout, detail) })
}

/// Decodes a compressed shard, whose `detail` [`index`] has made.
pub(super) fn decode(
    reading: &Reading,
    detail: &[u8],
    shard: &dyn ShardBytes,
    next: &mut dyn FnMut(Bytes) -> bool,
) -> Result<()> {
    walk(reading, pieces::checking(Input::stream(shard), detail), &mut |found| {
        Ok(next(found.payload))
    })
}
