//! Reading a shard from end to end, for formats with no table and for compressed shards.

use std::sync::OnceLock;

use super::{
    Block, Emit, Format, Keep, Layout, Reading, ShardBytes, ShardIndex, Visit,
    compression::Compression,
    csv::{self, Dialect},
    get_or_load,
    input::Input,
    limits, lines, mds, pieces, stale_index, tar, tfrecord, webdataset,
};
use crate::Result;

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

/// Gives what it has learned of the whole shard, but for the layout.
fn walk(reading: &Reading, mut input: Input, dialect: Dialect, visit: Visit) -> Result<ShardIndex> {
    if let Some(compression) = compression(reading.format, &mut input)? {
        input = compression.open(input)?;
    }
    if reading.format.is_text() && lines::is_wide(&mut input)? {
        input = lines::as_utf8(input);
    }
    if input.is_done()? {
        return Ok(ShardIndex::empty(reading.format));
    }
    match reading.format {
        Format::WebDataset => webdataset::walk(reading, &mut input, visit),
        Format::TfRecord => tfrecord::walk(&mut input, visit),
        Format::JsonLines => lines::walk_json(&mut input, visit),
        Format::Text => lines::walk(&mut input, visit),
        Format::Csv => csv::walk(reading, &mut input, dialect, visit),
        Format::Mds => mds::walk(reading, &mut input, visit),
        _ => Err(stale_index()),
    }
}

/// `input` is at the start of `shard`.
pub(super) fn index(
    reading: &Reading,
    shard: &dyn ShardBytes,
    mut input: Input,
    dialect: Dialect,
    keep: Keep,
) -> Result<ShardIndex> {
    let stored_bytes = shard.len();
    let plain = compression(reading.format, &mut input)?.is_none()
        && !(reading.format.is_text() && lines::is_wide(&mut input)?);
    let (mut ranges, mut detail, mut rows, mut decoded_bytes) = (Vec::new(), Vec::new(), 0, 0);
    let input = if plain { input } else { pieces::listing(input, &mut detail) };
    let walked = walk(reading, input, dialect, &mut |range, payload| {
        limits::LISTED.check(rows + 1, range.start)?;
        decoded_bytes += payload.len() as u64;
        ranges.extend(plain.then_some(range));
        keep(rows, payload);
        rows += 1;
        Ok(())
    })?;
    if walked.revised && dialect == Dialect::Tabs {
        let again = index(reading, shard, Input::stream(shard), Dialect::Unquoted, &mut |_, _| {})?;
        return Ok(ShardIndex { revised: true, ..again });
    }
    let locator = [0, dialect as u64];
    let layout = match plain || rows == 0 {
        true => Layout::Ranges(ranges),
        false => Layout::Blocks(vec![Block { rows, stored_bytes, decoded_bytes, locator }]),
    };
    let detail = if plain { walked.detail } else { detail };
    Ok(ShardIndex { layout, detail, ..walked })
}

/// Decodes a compressed shard. `sums` is the detail that [`index`] has made of it.
pub(super) fn decode(
    reading: &Reading,
    sums: &OnceLock<Vec<u8>>,
    block: &Block,
    shard: &dyn ShardBytes,
    emit: Emit,
) -> Result<()> {
    // With an index that lists none, the shard is first read to its checksum.
    let sums = get_or_load(sums, || {
        let index = index(reading, shard, Input::stream(shard), Dialect::Open, &mut |_, _| {})?;
        if index.revised { Err(stale_index()) } else { Ok(index.detail) }
    })?;
    let input = pieces::checking(Input::stream(shard), sums);
    let dialect = Dialect::numbered(block.locator[1]);
    walk(reading, input, dialect, &mut |_, payload| emit(payload)).map(drop)
}
