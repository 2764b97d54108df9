//! FFRecord: a checksum of the table, a count, each sample's CRC-32, each one's offset, the samples.

use crc_fast::{CrcAlgorithm, Digest, crc32_iso_hdlc};

use super::{
    Layout, ShardBytes, ShardIndex,
    compression::Compression,
    cut_short, damaged,
    input::{self, Input},
    limits,
};
use crate::{
    Error, Result,
    format::{u32_at, u64_at},
};

const START: u64 = 12;
/// A checksum and an offset.
const ENTRY: u64 = 12;

/// Whether the first offset is within `head` and points just past the table. There is no magic.
pub(super) fn starts(head: &[u8]) -> bool {
    let count = u64_at(head, 4).filter(|count| (1..=limits::LISTED.most).contains(count));
    count.is_some_and(|count| {
        u64_at(head, (START + 4 * count) as usize) == Some(START + ENTRY * count)
    })
}

pub(super) fn index(shard: &dyn ShardBytes) -> Result<ShardIndex> {
    let mut input = Input::hop(shard);
    let head = input.take(START)?;
    let count = u64_at(&head, 4).unwrap_or_default();
    if count > limits::LISTED.most && Compression::of(&head)?.is_some() {
        return Err(Compression::or_not_a("an FFRecord file", &head));
    }
    limits::LISTED.check(count, 4)?;
    let table = input.take(ENTRY * count)?;
    let mut digest = Digest::new(CrcAlgorithm::Crc32IsoHdlc);
    digest.update(&head[4..]);
    digest.update(&table);
    // The first writers left the checksum at 0, and FFRecord's own reader takes that.
    if !matches!(u32_at(&head, 0), Some(sum) if sum == 0 || sum == digest.finalize() as u32) {
        return Err(damaged(0, "its table of samples does not match its checksum"));
    }

    let (checks, offsets) = table.split_at(4 * count as usize);
    let checks: Vec<_> = checks.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let starts = offsets.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let ends = starts.clone().skip(1).chain([shard.len()]);
    let ranges: Vec<_> = starts.zip(ends).map(|(start, end)| start..end).collect();
    for (row, range) in (0..).zip(&ranges) {
        if range.start > shard.len() {
            return Err(cut_short(shard.len()));
        }
        if range.start < input.at() || range.end < range.start {
            return Err(damaged(START + 4 * count + 8 * row, "its offsets are out of order"));
        }
        limits::SAMPLE.check(range.end - range.start, range.start)?;
    }
    // The last sample runs to the end of the file, so only its checksum shows a cut within it.
    match ranges.last().zip(checks.last()) {
        Some((last, &check)) if crc32_iso_hdlc(&input::read(shard, last.clone())?) != check => {
            Err(Error::corrupt(format_args!(
                "is cut short at byte {}, or damaged after byte {}: its last sample does not \
                 match its checksum; copy or write it again",
                last.end, last.start
            )))
        }
        None if shard.len() > START => Err(damaged(START, "bytes follow a table of no samples")),
        _ => Ok(ShardIndex {
            checks: Some(checks),
            ..ShardIndex::new(Layout::Ranges(ranges), Vec::new())
        }),
    }
}

pub(super) fn verify(row: u64, offset: u64, sample: &[u8], check: u32) -> Result<()> {
    if crc32_iso_hdlc(sample) == check {
        return Ok(());
    }
    Err(damaged(offset, format_args!("row {row} does not match its checksum")))
}
