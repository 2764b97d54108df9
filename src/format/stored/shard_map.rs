//! Where one shard's samples lie, as a manifest holds it. A map is read where it lies, and can be
//! copied as it is into the next manifest.

use std::ops::Range;

use bytes::BufMut;
use xxhash_rust::xxh3::xxh3_64;

use super::codec;
use crate::format::{
    first_where,
    shard::{Block, Column, Layout, ShardIndex},
    short, u32_at, u64_at,
};

/// The kind, the count of rows, two numbers that depend on the kind, the bytes of all samples, and
/// the length of the detail.
const HEADER: usize = 48;
const FIXED: u64 = 0;
const RANGES: u64 = 1;
const BLOCKS: u64 = 2;
/// Like `FIXED`, but a sample's length is its part of the bytes of all.
const STRIDED: u64 = 3;
/// Like `FIXED`, but the last sample ends with the bytes of all. No saved manifest has it.
const CHUNKS: u64 = 4;
const NAMED: u64 = 1 << 8;
const CHECKED: u64 = 1 << 9;
const REVISED: u64 = 1 << 10;
const UNENDED: u64 = 1 << 11;
const BY_NAME: u64 = 1 << 12;
const RANGE_ROW: usize = 16;
const BLOCK_ROW: usize = 40;

/// What must be read to get a sample.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Extent {
    Bytes {
        range: Range<u64>,
        check: Option<u32>,
    },
    /// With the row that it starts at.
    Block {
        first: u64,
        block: Block,
    },
}

/// Of these columns in any order. It is never 0.
pub(crate) fn digest(columns: &[Column]) -> u64 {
    let mut columns = columns.to_vec();
    columns.sort_unstable();
    short(&blake3::hash(&codec::encode(&columns))) | 1
}

pub(crate) fn encode(index: &ShardIndex) -> Vec<u8> {
    let mut table = Vec::new();
    let columns = index.columns.as_deref().map_or(0, digest);
    let (kind, numbers, bytes) = match &index.layout {
        Layout::Fixed { start, stride, count } => (FIXED, [*start, *stride], stride * count),
        Layout::Strided { start, stride, len, count } => (STRIDED, [*start, *stride], len * count),
        Layout::Chunks { stride, len } => (CHUNKS, [0, *stride], *len),
        Layout::Ranges(ranges) => {
            let checks = index.checks.as_deref().unwrap_or_default();
            for (row, range) in ranges.iter().enumerate() {
                table.put_u64_le(range.start);
                table.put_u32_le((range.end - range.start).try_into().unwrap_or(u32::MAX));
                table.put_u32_le(checks.get(row).copied().unwrap_or(0));
            }
            let revision = if index.revised { xxh3_64(&table) } else { 0 };
            (RANGES, [revision, columns], ranges.iter().map(|range| range.end - range.start).sum())
        }
        Layout::Blocks(blocks) => {
            let (mut end, mut bytes) = (0, 0u64);
            for &Block { rows, stored_bytes, decoded_bytes, locator } in blocks {
                (end, bytes) = (end + rows, bytes.saturating_add(decoded_bytes));
                let row = [end, stored_bytes, decoded_bytes].into_iter().chain(locator);
                table.extend(row.flat_map(u64::to_le_bytes));
            }
            (BLOCKS, [blocks.len() as u64, columns], bytes)
        }
    };
    let names = index.names.as_deref().unwrap_or_default();
    let mut end = 0;
    for name in names {
        end += name.len() as u64;
        table.put_u64_le(end);
    }
    table.extend(names.iter().flat_map(|name| name.bytes()));
    let kind = kind
        | if index.names.is_some() { NAMED } else { 0 }
        | if index.checks.is_some() { CHECKED } else { 0 }
        | if index.revised { REVISED } else { 0 }
        | if index.by_name { BY_NAME } else { 0 }
        | if index.unended { UNENDED } else { 0 };
    let header =
        [kind, index.layout.rows(), numbers[0], numbers[1], bytes, index.detail.len() as u64];
    [header.map(u64::to_le_bytes).as_flattened(), &index.detail, &table].concat()
}

/// Every method answers `None` where the bytes make no sense.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ShardMap<'a> {
    pub encoded: &'a [u8],
    pub rows: u64,
    /// Of all its samples: exact in a plain shard, and an estimate in blocks.
    pub bytes: u64,
    pub detail: &'a [u8],
    kind: u64,
    numbers: [u64; 2],
    table: &'a [u8],
    /// Empty where rows go by their numbers.
    pub names: &'a [u8],
}

impl<'a> ShardMap<'a> {
    pub fn parse(encoded: &'a [u8]) -> Option<Self> {
        let word = |nth: usize| u64_at(encoded, nth * 8);
        let (kind, rows, numbers) = (word(0)?, word(1)?, [word(2)?, word(3)?]);
        let (detail, rest) = encoded.get(HEADER..)?.split_at_checked(word(5)? as usize)?;
        let (table, names) = rest.split_at_checked(match kind & 0xff {
            FIXED | STRIDED | CHUNKS => 0,
            RANGES => (rows as usize).checked_mul(RANGE_ROW)?,
            BLOCKS => (numbers[0] as usize).checked_mul(BLOCK_ROW)?,
            _ => return None,
        })?;
        Some(Self { encoded, rows, bytes: word(4)?, detail, kind, numbers, table, names })
    }

    pub fn has_blocks(&self) -> bool {
        self.kind & 0xff == BLOCKS
    }

    /// Whether neighbouring samples share bytes.
    pub fn overlaps(&self) -> bool {
        self.kind & 0xff == STRIDED && self.numbers[1] < self.bytes / self.rows.max(1)
    }

    /// What sets its rows apart from others of the same bytes, or 0. See [`ShardIndex::revised`].
    pub fn revision(&self) -> u64 {
        match self.kind & REVISED {
            0 => 0,
            _ => xxh3_64(self.numbers.map(u64::to_le_bytes).as_flattened()) | 1,
        }
    }

    pub fn is_unended(&self) -> bool {
        self.kind & UNENDED != 0
    }

    /// The [`digest`] of a table's columns.
    pub fn columns(&self) -> Option<u64> {
        Some(self.numbers[1])
            .filter(|&digest| digest != 0 && matches!(self.kind & 0xff, RANGES | BLOCKS))
    }

    pub fn extent(&self, row: u64) -> Option<Extent> {
        let at = (row < self.rows).then_some(row as usize)?;
        let (start, len, check) = match self.kind & 0xff {
            kind @ (FIXED | STRIDED) => {
                let [start, stride] = self.numbers;
                let len = if kind == FIXED { stride } else { self.bytes / self.rows };
                (start.checked_add(row.checked_mul(stride)?)?, len, None)
            }
            CHUNKS => {
                let start = row.checked_mul(self.numbers[1])?;
                (start, self.bytes.checked_sub(start)?.min(self.numbers[1]), None)
            }
            RANGES => {
                let entry = &self.table[at * RANGE_ROW..];
                let check = u32_at(entry, 12).filter(|_| self.kind & CHECKED != 0);
                (u64_at(entry, 0)?, u32_at(entry, 8)?.into(), check)
            }
            _ => {
                let word =
                    |nth: u64, at: usize| u64_at(self.table, nth as usize * BLOCK_ROW + at * 8);
                let nth =
                    first_where(self.numbers[0], |nth| word(nth, 0).is_none_or(|end| end > row));
                let (first, end) = (if nth == 0 { 0 } else { word(nth - 1, 0)? }, word(nth, 0)?);
                let block = Block {
                    rows: ((first..end).contains(&row) && end <= self.rows).then(|| end - first)?,
                    stored_bytes: word(nth, 1)?,
                    decoded_bytes: word(nth, 2)?,
                    locator: [word(nth, 3)?, word(nth, 4)?],
                };
                return Some(Extent::Block { first, block });
            }
        };
        Some(Extent::Bytes { range: start..start.checked_add(len)?, check })
    }

    /// What follows the `#` in a row's key, where that is not its number.
    pub fn name(&self, row: u64) -> Option<&'a str> {
        let at = (self.kind & NAMED != 0 && row < self.rows).then_some(row as usize)?;
        let (ends, text) = self.names.split_at_checked((self.rows as usize).checked_mul(8)?)?;
        let start = if at == 0 { 0 } else { u64_at(ends, at * 8 - 8)? };
        str::from_utf8(text.get(start as usize..u64_at(ends, at * 8)? as usize)?).ok()
    }

    /// The first row whose key ends in `name`.
    pub fn find(&self, name: &str) -> Option<u64> {
        if self.kind & NAMED == 0 {
            return name
                .parse()
                .ok()
                .filter(|&row: &u64| row < self.rows && row.to_string() == name);
        }
        if self.kind & BY_NAME != 0 {
            let row = |nth: u64| u32_at(self.detail, nth as usize * 4).map(u64::from);
            let is_past = |nth| row(nth).and_then(|it| self.name(it)).is_none_or(|it| it >= name);
            return row(first_where(self.rows, is_past)).filter(|&it| self.name(it) == Some(name));
        }
        (0..self.rows.min(self.names.len() as u64)).find(|&row| self.name(row) == Some(name))
    }
}
