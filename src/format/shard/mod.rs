//! Shards: where their samples lie, and what the samples hold. `docs/formats.md` is the manual.
//!
//! Everything here is handed its bytes through [`ShardBytes`], and may block on them. An error's
//! message is written to follow the shard's name.
//!
//! A *payload* is what the cache stores for a sample: the `data` bytes of a format with one field,
//! and otherwise the fields as [`value_codec`] writes them.

mod array;
#[cfg(feature = "arrow")]
mod columnar;
mod compression;
mod csv;
mod csv_records;
mod ffrecord;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod input;
mod jsonl;
mod limits;
mod lines;
pub(crate) mod magic;
mod mds;
mod mds_encoding;
mod mds_hashes;
mod megatron;
mod pieces;
mod reading;
mod sequential;
mod tar;
#[cfg(test)]
mod tests;
mod tfrecord;
mod tokens;
mod webdataset;

use std::{fmt, ops::Range, sync::OnceLock};

use bytes::Bytes;
use serde::de::DeserializeOwned;

pub use self::reading::Format;
pub(crate) use self::{compression::explained, mds_hashes::ShardHash, reading::Reading};
use super::{
    stored::{codec, value_codec},
    stub,
    value::Value,
};
use crate::{Error, Result, message::spelling::option};

/// Rises whenever a payload would come out differently, or an earlier index can no longer be used.
pub(crate) const DECODER_VERSION: u32 = 1;

/// One version of one shard. Each read is a request to a slow store. No range asked for is empty
/// or reaches past the end.
pub(crate) trait ShardBytes {
    fn len(&self) -> u64;

    /// Fetches these ranges in parallel.
    fn read_all(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read_all(&[range])?.pop().unwrap_or_default())
    }

    /// The range in large chunks, in order, read ahead.
    fn stream(&self, range: Range<u64>) -> Box<dyn Iterator<Item = Result<Bytes>> + '_>;
}

impl ShardBytes for Bytes {
    fn len(&self) -> u64 {
        Bytes::len(self) as u64
    }

    fn read_all(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let len = ShardBytes::len(self);
        let slice = |range: &Range<u64>| match range.start <= range.end && range.end <= len {
            true => Ok(self.slice(range.start as usize..range.end as usize)),
            false => Err(cut_short(len)),
        };
        ranges.iter().map(slice).collect()
    }

    fn stream(&self, range: Range<u64>) -> Box<dyn Iterator<Item = Result<Bytes>> + '_> {
        Box::new(std::iter::once(self.read(range)))
    }
}

/// Where a shard's samples lie.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Layout {
    /// `count` samples of `stride` bytes each, end to end.
    Fixed { start: u64, stride: u64, count: u64 },
    /// One range a sample, rising and not overlapping. FFRecord's and MDS's may be empty.
    Ranges(Vec<Range<u64>>),
    /// Samples that can only be decoded together.
    Blocks(Vec<Block>),
}

impl Layout {
    pub(crate) fn rows(&self) -> u64 {
        match self {
            Self::Fixed { count, .. } => *count,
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
    /// WebDataset's name for each sample. Two may be the same.
    pub(crate) names: Option<Vec<String>>,
    /// A CRC-32 of each sample of an FFRecord file or a hashed MDS shard, which [`Decoder::unpack`] wants back.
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

/// What a shard's name or a file beside it says of it.
#[derive(Clone, Copy)]
pub(crate) enum Aside<'a> {
    Nothing,
    /// From MDS's `index.json`.
    Hash(&'a ShardHash),
    /// It is named as TSV is.
    Tabs,
    /// Tokens whose neighbours have no header, so that it need not be looked at.
    Bare,
    /// Its `.idx`.
    Megatron(&'a dyn ShardBytes),
    /// Its `.metadata`.
    Datatrove(&'a dyn ShardBytes),
}

/// The columns of a shard whose detail tells them.
pub(crate) fn columns_in(format: Format, detail: &[u8]) -> Option<Vec<Column>> {
    if format == Format::Npy { array::columns(detail) } else { None }
}

impl ShardIndex {
    fn new(layout: Layout, detail: Vec<u8>) -> Self {
        let (names, checks, columns) = (None, None, None);
        Self { layout, names, checks, detail, columns, revised: false, unended: false }
    }
}

/// Finds a shard's samples. Rows that had to be read for that go to `keep`, in rising order; they
/// are sound only if the whole call succeeds, since gzip's checksum comes last.
pub(crate) fn index_shard(
    reading: &Reading,
    shard: &dyn ShardBytes,
    aside: Aside<'_>,
    keep: &mut dyn FnMut(u64, Bytes),
) -> Result<ShardIndex> {
    reading.check()?;
    let is_described = matches!(aside, Aside::Megatron(_) | Aside::Datatrove(_));
    if shard.len() == 0 && reading.format != Format::Files && !is_described {
        let names = (reading.format == Format::WebDataset).then(Vec::new);
        return Ok(ShardIndex { names, ..ShardIndex::new(Layout::Ranges(Vec::new()), Vec::new()) });
    }
    let small;
    let shard = match stub::SIZES.contains(&shard.len()) && !matches!(aside, Aside::Bare) {
        true => {
            small = shard.read(0..shard.len())?;
            stub::check(&small)?;
            &small
        }
        false => shard,
    };
    match reading.format {
        Format::Files => {
            let whole = Layout::Fixed { start: 0, stride: shard.len(), count: 1 };
            Ok(ShardIndex::new(whole, Vec::new()))
        }
        Format::WebDataset | Format::TfRecord | Format::JsonLines | Format::Text => {
            sequential::index(reading, input::Input::stream(shard), keep)
        }
        Format::Csv => match aside {
            Aside::Tabs => csv::index(reading, shard, csv::Dialect::Tabs, keep),
            _ => csv::index(reading, shard, csv::Dialect::Open, keep),
        },
        Format::Mds => match aside {
            Aside::Hash(hash) => mds::index_hashed(reading, shard, hash, keep),
            _ => mds::index(reading, shard, keep),
        },
        Format::FfRecord => ffrecord::index(shard),
        Format::Npy => array::index_npy(shard),
        Format::Tokens => tokens::index(reading, shard, aside),
        #[cfg(feature = "arrow")]
        Format::Arrow | Format::Parquet => columnar::index(reading, shard, keep),
        #[cfg(not(feature = "arrow"))]
        Format::Arrow | Format::Parquet => Err(reading.format.not_built()),
    }
}

/// Makes payloads of one shard's bytes.
pub(crate) struct Decoder {
    reading: Reading,
    known: Known,
}

/// What a decoder knows of its shard beyond the format.
enum Known {
    /// The detail with the checksums of its [`pieces`], if it is compressed whole.
    Pieces(OnceLock<Vec<u8>>),
    Mds(mds::Columns),
    Csv(csv::Header),
    /// Tokens that were taken to be bare.
    Unseen,
    #[cfg(feature = "arrow")]
    Columnar(columnar::Table),
}

impl Decoder {
    /// Reads nothing.
    pub(crate) fn open(reading: &Reading, detail: &[u8]) -> Result<Self> {
        reading.check()?;
        let known = match reading.format {
            _ if pieces::are_listed(detail) => Known::Pieces(detail.to_vec().into()),
            Format::Mds if !detail.is_empty() => {
                Known::Mds(mds::Columns::new(&decode_detail(detail)?, reading)?)
            }
            Format::Tokens if detail.starts_with(tokens::UNSEEN) => Known::Unseen,
            Format::Csv if !detail.is_empty() => Known::Csv(decode_detail(detail)?),
            #[cfg(feature = "arrow")]
            Format::Arrow | Format::Parquet if !detail.is_empty() => {
                Known::Columnar(columnar::Table::open(reading.format, detail)?)
            }
            _ => Known::Pieces(OnceLock::new()),
        };
        Ok(Self { reading: reading.clone(), known })
    }

    /// The payload of a sample of a `Fixed` or `Ranges` layout, whose bytes `raw` lie at `offset`.
    pub(crate) fn unpack(
        &self,
        row: u64,
        offset: u64,
        raw: Bytes,
        check: Option<u32>,
    ) -> Result<Bytes> {
        match (self.reading.format, &self.known) {
            (Format::Files | Format::JsonLines | Format::Text, _) => Ok(raw),
            (_, Known::Unseen) if row == 0 => tokens::check_start(&raw).map(|()| raw),
            (Format::Npy | Format::Tokens, _) => Ok(raw),
            (_, Known::Csv(header)) => header.unpack(offset, raw),
            (Format::WebDataset, _) => webdataset::unpack(&self.reading, offset, raw),
            (Format::TfRecord, _) => tfrecord::unpack(offset, raw),
            (Format::FfRecord, _) => {
                ffrecord::verify(row, offset, &raw, check.ok_or_else(stale_index)?).map(|()| raw)
            }
            (_, Known::Mds(columns)) => {
                check.map_or(Ok(()), |check| ffrecord::verify(row, offset, &raw, check))?;
                columns.payload(raw).map_err(|why| damaged(offset, format_args!("row {row} {why}")))
            }
            _ => Err(stale_index()),
        }
    }

    /// Hands `emit` each row of the block, numbered within it, until it answers false. An error
    /// may follow, but every row that was handed over has passed the checksums that cover it.
    pub(crate) fn decode_block(
        &self,
        block: &Block,
        shard: &dyn ShardBytes,
        emit: &mut dyn FnMut(u64, Bytes) -> bool,
    ) -> Result<()> {
        let (mut rows, mut stopped) = (0, false);
        let mut next = |payload| {
            rows += 1;
            stopped = rows <= block.rows && !emit(rows - 1, payload);
            rows <= block.rows && !stopped
        };
        match &self.known {
            #[cfg(feature = "arrow")]
            Known::Columnar(table) => table.decode(&self.reading, block, shard, &mut next)?,
            Known::Pieces(known) => {
                let detail = match known.get() {
                    Some(detail) => detail,
                    // With an index that lists none, the shard is first read to its checksum.
                    None => {
                        let input = input::Input::stream(shard);
                        let index = sequential::index(&self.reading, input, &mut |_, _| {})?;
                        if index.revised {
                            return Err(stale_index());
                        }
                        known.get_or_init(|| index.detail)
                    }
                };
                sequential::decode(&self.reading, detail, block, shard, &mut next)?
            }
            Known::Mds(_) | Known::Csv(_) | Known::Unseen => return Err(stale_index()),
        }
        if stopped || rows == block.rows {
            return Ok(());
        }
        let (than, indexed) = (if rows < block.rows { "fewer" } else { "more" }, block.rows);
        let why = format_args!("the block there has {than} rows than the {indexed} indexed");
        Err(damaged(block.locator[0], why))
    }
}

/// The named fields of a payload. Binary ones are slices of it.
pub(crate) fn fields(
    format: Format,
    detail: &[u8],
    payload: Bytes,
) -> Result<Vec<(String, Value)>> {
    let data = match format {
        Format::Files | Format::TfRecord | Format::FfRecord | Format::JsonLines | Format::Text => {
            Value::Bytes(payload)
        }
        Format::Npy => array::row(detail, payload)?,
        Format::Tokens => tokens::row(detail, payload)?,
        Format::WebDataset | Format::Arrow | Format::Parquet | Format::Mds | Format::Csv => {
            return value_codec::decode(&payload).ok_or_else(|| {
                Error::corrupt("has a cached sample that cannot be decoded; evict the dataset")
            });
        }
    };
    Ok(vec![("data".to_owned(), data)])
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

fn damaged(at: impl fmt::Display, why: impl fmt::Display) -> Error {
    Error::corrupt(format_args!(
        "is damaged at byte {at}: {why}; check {}, or copy or write it again",
        option("format")
    ))
}
