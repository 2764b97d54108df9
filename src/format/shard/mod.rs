//! Shards: where their samples lie, and what the samples hold. `docs/formats.md` is the manual.
//!
//! Everything here is handed its bytes through [`ShardBytes`], and may block on them. An error's
//! message is written to follow the shard's name.
//!
//! A *payload* is what the cache stores for a sample: the `data` bytes of a format with one field,
//! and otherwise the fields as [`value_codec`](super::stored::value_codec) writes them.

#[cfg(feature = "arrow")]
mod columnar;
mod compression;
mod csv;
mod csv_records;
mod dispatch;
mod dtype;
mod ffrecord;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod hint;
mod input;
mod limits;
mod lines;
pub(crate) mod magic;
mod mds;
mod mds_encoding;
mod mds_hashes;
mod megatron;
mod npy;
mod pieces;
mod reading;
mod sequential;
mod tar;
#[cfg(test)]
mod tests;
mod tfrecord;
mod tokens;
mod webdataset;
pub(crate) mod zip;

use std::{fmt, ops::Range, sync::OnceLock};

use bytes::Bytes;
use serde::de::DeserializeOwned;

pub use self::reading::Format;
pub(crate) use self::{
    compression::explained,
    dispatch::{Decoder, fields, index_shard},
    hint::Hint,
    mds_hashes::ShardHash,
    npy::columns_in,
    reading::Reading,
};
use super::stored::codec;
use crate::{Error, Result, message::spelling::option};

/// One version of one shard. Each read is a request to a slow store. No range asked for is empty
/// or reaches past the end.
pub(crate) trait ShardBytes {
    fn len(&self) -> u64;

    /// Fetches these ranges in parallel. Parsers call [`input::gather`], which merges near ones.
    fn read_all(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;

    /// The range in large chunks, in order, read ahead.
    fn stream(&self, range: Range<u64>) -> Box<dyn Iterator<Item = Result<Bytes>> + '_>;
}

impl ShardBytes for Bytes {
    fn len(&self) -> u64 {
        Bytes::len(self) as u64
    }

    fn read_all(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        Ok(ranges.iter().map(|it| self.slice(it.start as usize..it.end as usize)).collect())
    }

    fn stream(&self, range: Range<u64>) -> Box<dyn Iterator<Item = Result<Bytes>> + '_> {
        Box::new(std::iter::once(Ok(self.slice(range.start as usize..range.end as usize))))
    }
}

/// Takes a row that indexing had to read, with its number.
type Keep<'a> = &'a mut dyn FnMut(u64, Bytes);
/// Takes a block's next row. An error ends the decoding.
type Emit<'a> = &'a mut dyn FnMut(Bytes) -> Result<()>;
/// The same for a shard that is read from end to end, with where the row lies.
type Visit<'a> = &'a mut dyn FnMut(Range<u64>, Bytes) -> Result<()>;

/// Where a shard's samples lie.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Layout {
    /// `count` samples of `stride` bytes each, end to end.
    Fixed { start: u64, stride: u64, count: u64 },
    /// `count` samples of `len` bytes each, which start `stride` bytes apart.
    Strided { start: u64, stride: u64, len: u64, count: u64 },
    /// A file of `len` bytes in chunks of `stride`, of which the last may be short.
    Chunks { stride: u64, len: u64 },
    /// One range a sample, rising and not overlapping. FFRecord's and MDS's may be empty.
    Ranges(Vec<Range<u64>>),
    /// Samples that can only be decoded together.
    Blocks(Vec<Block>),
}

impl Layout {
    pub(crate) fn rows(&self) -> u64 {
        match self {
            Self::Fixed { count, .. } | Self::Strided { count, .. } => *count,
            Self::Chunks { stride, len } => len.div_ceil(*stride),
            Self::Ranges(ranges) => ranges.len() as u64,
            Self::Blocks(blocks) => blocks.iter().map(|block| block.rows).sum(),
        }
    }
}

/// A record batch, a row group, or a shard that is compressed whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Block {
    /// Never 0.
    pub(crate) rows: u64,
    /// What must be fetched for the chosen columns.
    pub(crate) stored_bytes: u64,
    /// An estimate of all its payloads together.
    pub(crate) decoded_bytes: u64,
    /// How the format finds it again.
    pub(crate) locator: [u64; 2],
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ShardIndex {
    pub(crate) layout: Layout,
    /// Each sample's name in an archive. In WebDataset two may be the same.
    pub(crate) names: Option<Vec<String>>,
    /// The detail starts with the rows in the order of their names, in four bytes each.
    pub(crate) by_name: bool,
    /// A CRC-32 of each sample of an FFRecord file, a zip archive or a hashed MDS shard, which [`Decoder::unpack`] wants back.
    pub(crate) checks: Option<Vec<u32>>,
    /// What [`Decoder::open`] and [`fields`] need to know of this shard.
    pub(crate) detail: Vec<u8>,
    /// The chosen columns of a table.
    pub(crate) columns: Option<Vec<Column>>,
    /// Its payloads may differ from those that were cached of the same bytes: by an earlier
    /// release, under another file beside it, or on the way. So they get another identity.
    pub(crate) revised: bool,
    /// It is an archive without its end mark.
    pub(crate) unended: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub(crate) struct Column {
    pub(crate) name: String,
    /// What sort of values it has, in words. `None` goes with any.
    pub(crate) kind: Option<String>,
}

impl ShardIndex {
    pub(crate) fn new(layout: Layout, detail: Vec<u8>) -> Self {
        let (names, by_name, checks, columns, revised, unended) = Default::default();
        Self { layout, names, by_name, checks, detail, columns, revised, unended }
    }

    /// Of a shard with no samples.
    fn empty(format: Format) -> Self {
        let names = (format == Format::WebDataset).then(Vec::new);
        Self { names, ..Self::new(Layout::Ranges(Vec::new()), Vec::new()) }
    }
}

/// No lock is held while `load` reads, so that one slow read delays no other.
fn get_or_load<T>(cell: &OnceLock<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| load().map(|loaded| cell.get_or_init(|| loaded)), Ok)
}

fn decode_detail<T: DeserializeOwned>(detail: &[u8]) -> Result<T> {
    codec::decode(detail).ok_or_else(stale_index)
}

fn stale_index() -> Error {
    Error::corrupt("does not match its entry in the manifest; run \"tailcut index\" again")
}

fn cut_short(at: impl fmt::Display) -> Error {
    Error::corrupt(format_args!("is cut short at byte {at}; copy or write it again"))
}

/// Refuses a shard of `len` bytes unless it ends where its `last` part does.
fn check_end(end: u64, len: u64, last: impl fmt::Display) -> Result<()> {
    match end {
        end if end > len => Err(cut_short(len)),
        end if end < len => Err(damaged(end, format_args!("bytes follow {last}"))),
        _ => Ok(()),
    }
}

fn damaged(at: impl fmt::Display, why: impl fmt::Display) -> Error {
    Error::corrupt(format_args!(
        "is damaged at byte {at}: {why}; check {}, or copy or write it again",
        option("format")
    ))
}
