//! Mosaic's MDS: a count, the samples' offsets, the columns as JSON, the samples.
//!
//! A sample is the sizes of its columns of varying size, then every column's bytes. Each shard
//! describes itself, so the `index.json` beside them is needed only for its hashes.

use std::{fmt, ops::Range};

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::{
    Layout, Reading, ShardIndex, Visit, check_end, damaged, input::Input, limits, mds_encoding,
    stale_index,
};
use crate::{
    Result,
    format::stored::{codec, value_codec::PayloadWriter},
};

#[derive(Serialize, Deserialize)]
pub(super) struct Config {
    column_names: Vec<String>,
    column_encodings: Vec<String>,
    column_sizes: Vec<Option<u32>>,
}

impl Config {
    fn is_whole(&self) -> bool {
        [self.column_encodings.len(), self.column_sizes.len()] == [self.column_names.len(); 2]
    }
}

/// How to take a sample apart.
pub(super) struct Columns {
    config: Config,
    /// The positions of the columns to read.
    chosen: Vec<usize>,
}

impl Columns {
    pub(super) fn new(config: Config, reading: &Reading) -> Result<Self> {
        if !config.is_whole() {
            return Err(stale_index());
        }
        Ok(Self { chosen: reading.choose(&config.column_names)?, config })
    }

    fn split(&self, mut sample: Bytes) -> Option<Vec<Bytes>> {
        let size = |fixed: &Option<u32>| fixed.or_else(|| sample.try_get_u32_le().ok());
        let sizes: Vec<_> = self.config.column_sizes.iter().map(size).collect::<Option<_>>()?;
        let total: u64 = sizes.iter().copied().map(u64::from).sum();
        (total == sample.len() as u64)
            .then(|| sizes.iter().map(|&size| sample.split_to(size as usize)).collect())
    }

    pub(super) fn payload(&self, row: u64, at: impl fmt::Display, sample: Bytes) -> Result<Bytes> {
        let bad_row = |why: &str| damaged(&at, format_args!("row {row} {why}"));
        let parts =
            self.split(sample).ok_or_else(|| bad_row("is not as long as its columns together"))?;
        let Config { column_names: names, column_encodings: encodings, .. } = &self.config;
        let room = self.chosen.iter().map(|&at| parts[at].len() + names[at].len() + 32);
        let mut payload = PayloadWriter::with_capacity(room.sum());
        for &at in &self.chosen {
            let (name, value) =
                (&names[at], mds_encoding::decode(&encodings[at], parts[at].clone()));
            let malformed = || bad_row(&format!("has a malformed column {name:?}"));
            payload.field(name, &value.ok_or_else(malformed)?);
        }
        Ok(payload.finish())
    }
}

/// Whether the count and the offsets within `head` would suit a plain shard of `len` bytes.
pub(super) fn could_start(head: &[u8], len: u64) -> bool {
    let mut words = head.as_chunks().0.iter().map(|&word| u64::from(u32::from_le_bytes(word)));
    let Some(count) = words.next() else { return false };
    let offsets: Vec<_> = words.take(count as usize + 1).collect();
    let config = offsets.first().and_then(|first| first.checked_sub(8 + 4 * count));
    config.is_some_and(|config| (2..=limits::HEADER.most).contains(&config))
        && offsets.is_sorted()
        && offsets.last().is_some_and(|&last| last <= len)
}

fn header(input: &mut Input) -> Result<(Config, Vec<Range<u64>>)> {
    let start = input.place();
    let count = u64::from(input.take_u32()?);
    limits::LISTED.check(count, start)?;
    let table_at = input.place();
    let disorder = || damaged(table_at, "its offsets are out of order");
    // The first offset tells a wrong count before a table of that size is fetched.
    let first = u64::from(input.take_u32()?);
    let config_len = first.checked_sub(8 + 4 * count).ok_or_else(disorder)?;
    limits::HEADER.check(config_len, table_at)?;
    let table = input.take(4 * count)?;

    let at = input.place();
    let config = serde_json::from_slice(&input.take(config_len)?).ok().filter(Config::is_whole);
    let config = config.ok_or_else(|| damaged(at, "it does not describe its columns"))?;
    let mut ranges = Vec::with_capacity(table.len() / 4);
    let mut start = first;
    for end in table.as_chunks().0.iter().map(|&end| u64::from(u32::from_le_bytes(end))) {
        limits::SAMPLE.check(end.checked_sub(start).ok_or_else(disorder)?, table_at)?;
        ranges.push(std::mem::replace(&mut start, end)..end);
    }
    Ok((config, ranges))
}

/// Of a plain shard.
pub(super) fn index(reading: &Reading, mut input: Input) -> Result<ShardIndex> {
    let (config, ranges) = header(&mut input)?;
    reading.choose(&config.column_names)?;
    let end = ranges.last().map_or(input.at(), |last| last.end);
    check_end(end, input.end().unwrap_or_default(), "its last sample")?;
    Ok(ShardIndex::new(Layout::Ranges(ranges), codec::encode(&config)))
}

/// For a shard that is compressed, or has a hash. A plain one gets a checksum for each sample, by
/// which that can later be fetched alone.
pub(super) fn walk(reading: &Reading, input: &mut Input, visit: Visit) -> Result<ShardIndex> {
    let (config, ranges) = header(input)?;
    let (columns, mut checks) = (Columns::new(config, reading)?, input.end().map(|_| Vec::new()));
    for (row, range) in (0..).zip(ranges) {
        let (at, stored) = (input.place(), input.take(range.end - range.start)?);
        checks.iter_mut().for_each(|checks| checks.push(crc_fast::crc32_iso_hdlc(&stored)));
        visit(range, columns.payload(row, at, stored)?)?;
    }
    if !input.is_done()? {
        return Err(damaged(input.place(), "bytes follow its last sample"));
    }
    let detail = codec::encode(&columns.config);
    Ok(ShardIndex { checks, detail, ..ShardIndex::empty(reading.format) })
}
