//! Reading all of a shard, for the fuzzer and the tests.

use bytes::Bytes;

use super::{
    Decoder, Format, Layout, Reading, ShardBytes, ShardIndex, detect, fields, index_shard, input,
};
use crate::Result;

/// A few bytes can stand for billions of equal rows.
const MOST_ROWS: usize = 100_000;

/// Indexes a shard and makes each row's payload from the index. Panics if the index breaks its own
/// rules, or if a payload differs from the one kept on the way.
pub(super) fn read_all(
    reading: &Reading,
    shard: &dyn ShardBytes,
) -> Result<(ShardIndex, Vec<Bytes>)> {
    let mut kept = Vec::new();
    let index = index_shard(reading, shard, &mut |row, payload| {
        kept.extend((row < MOST_ROWS as u64).then_some((row, payload)));
    })?;
    let rows = index.layout.rows();
    assert!(index.names.as_ref().is_none_or(|names| names.len() as u64 == rows));
    assert!(index.checks.as_ref().is_none_or(|checks| checks.len() as u64 == rows));

    let decoder = Decoder::open(reading, &index.detail)?;
    let mut payloads = Vec::new();
    let ranges = match &index.layout {
        &Layout::Fixed { start, stride, count } => (0..count.min(MOST_ROWS as u64))
            .map(|row| start + row * stride..start + (row + 1) * stride)
            .collect(),
        Layout::Ranges(ranges) => ranges.clone(),
        Layout::Blocks(blocks) => {
            for block in blocks {
                assert!(block.rows > 0);
                decoder.decode_block(block, shard, &mut |_, payload| {
                    payloads.push(payload);
                    payloads.len() < MOST_ROWS
                })?;
            }
            Vec::new()
        }
    };
    assert!(
        ranges.iter().flat_map(|range| [range.start, range.end]).chain([shard.len()]).is_sorted()
    );
    for (row, range) in ranges.into_iter().enumerate() {
        let check = index.checks.as_ref().map(|checks| checks[row]);
        payloads.push(decoder.unpack(
            row as u64,
            range.start,
            input::read(shard, range)?,
            check,
        )?);
    }
    for (row, payload) in kept {
        assert_eq!(payloads[row as usize], payload, "row {row}");
    }
    Ok((index, payloads))
}

/// Reads `bytes` as a shard of every format, as a payload and as a manifest's detail.
pub(crate) fn shard(bytes: &[u8]) {
    detect::by_magic(bytes);
    let bytes = Bytes::copy_from_slice(bytes);
    for format in Format::ALL {
        let mut reading = Reading::new(format);
        if format == Format::Tokens {
            (reading.dtype, reading.sequence_length) = (Some("uint16".into()), Some(8));
        }
        for (_, value) in fields(format, &bytes, bytes.clone()).unwrap_or_default() {
            value.to_json();
        }
        let _ = Decoder::open(&reading, &bytes).and_then(|it| it.unpack(0, 0, bytes.clone(), None));

        let Ok((index, payloads)) = read_all(&reading, &bytes) else { continue };
        let mut last = None;
        for payload in payloads {
            last = fields(format, &index.detail, payload).expect("a payload decodes").pop();
            last.as_ref().map(|(_, value)| value.to_json());
        }
        reading.columns = last.map(|(name, _)| vec![name]);
        let _ = read_all(&reading, &bytes);
    }
}
