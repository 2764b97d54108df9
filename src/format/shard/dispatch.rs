//! Hands a shard to the module of its format, to be indexed or decoded.

use std::sync::OnceLock;

use bytes::Bytes;

#[cfg(feature = "arrow")]
use super::columnar::{ipc, parquet};
use super::{
    Block, Format, Hint, Keep, Layout, Reading, ShardBytes, ShardIndex,
    csv::{self, Dialect},
    damaged, decode_detail, ffrecord,
    input::{self, Input},
    mds, npy, pieces, sequential, stale_index, tfrecord, tokens, webdataset, zip,
};
use crate::{
    Error, Result,
    format::{stored::value_codec, stub, value::Value},
};

/// Finds a shard's samples. Rows that had to be read for that go to `keep`, in rising order; they
/// are sound only if the whole call succeeds, since gzip's checksum comes last.
pub(crate) fn index_shard(
    reading: &Reading,
    shard: &dyn ShardBytes,
    hint: Hint,
    keep: Keep,
) -> Result<ShardIndex> {
    reading.check()?;
    let is_described = matches!(hint, Hint::Megatron(_) | Hint::Datatrove(_));
    if shard.len() == 0 && reading.format != Format::Files && !is_described {
        return Ok(ShardIndex::empty(reading.format));
    }
    let small;
    let shard = match stub::SIZES.contains(&shard.len()) && !matches!(hint, Hint::Bare) {
        true => {
            small = input::read(shard, 0..shard.len())?;
            stub::check(&small)?;
            &small
        }
        false => shard,
    };
    let is_tsv = reading.format == Format::Csv && matches!(hint, Hint::Tabs);
    let dialect = if is_tsv { Dialect::Tabs } else { Dialect::Open };
    match reading.format {
        Format::Files => {
            let whole = Layout::Fixed { start: 0, stride: shard.len(), count: 1 };
            Ok(ShardIndex::new(whole, Vec::new()))
        }
        Format::WebDataset | Format::TfRecord | Format::JsonLines | Format::Text | Format::Csv => {
            sequential::index(reading, shard, Input::stream(shard), dialect, keep)
        }
        Format::Mds => {
            let mut input = Input::hop(shard);
            if let Hint::Hash(hash) = hint {
                input = hash.checking(input);
            } else if sequential::compression(Format::Mds, &mut input)?.is_none() {
                return mds::index(reading, input);
            }
            sequential::index(reading, shard, input, dialect, keep)
        }
        Format::FfRecord => ffrecord::index(shard),
        Format::Zip => zip::index(shard),
        Format::Npy => npy::index(shard),
        Format::Tokens => tokens::index(reading, shard, hint),
        #[cfg(feature = "arrow")]
        Format::Arrow => ipc::index(reading, shard, keep),
        #[cfg(feature = "arrow")]
        Format::Parquet => parquet::index(reading, shard),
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
    Csv(csv::CsvHeader),
    /// Tokens that were taken to be bare.
    Unseen,
    /// The detail.
    Zip(Vec<u8>),
    #[cfg(feature = "arrow")]
    Arrow(ipc::IpcBatches),
    #[cfg(feature = "arrow")]
    Parquet(parquet::RowGroups),
}

impl Decoder {
    /// Reads nothing.
    pub(crate) fn open(reading: &Reading, detail: &[u8]) -> Result<Self> {
        if reading.format != Format::Files {
            reading.check()?;
        }
        let known = match reading.format {
            Format::Zip => Known::Zip(detail.to_vec()),
            _ if pieces::are_listed(detail) => Known::Pieces(detail.to_vec().into()),
            _ if detail.is_empty() => Known::Pieces(OnceLock::new()),
            Format::Mds => Known::Mds(mds::Columns::new(decode_detail(detail)?, reading)?),
            Format::Tokens if detail.starts_with(tokens::UNSEEN) => Known::Unseen,
            Format::Csv => Known::Csv(decode_detail(detail)?),
            #[cfg(feature = "arrow")]
            Format::Arrow => Known::Arrow(decode_detail(detail)?),
            #[cfg(feature = "arrow")]
            Format::Parquet => Known::Parquet(decode_detail(detail)?),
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
            (_, Known::Zip(detail)) => {
                zip::unpack(detail, row, offset, raw, check.ok_or_else(stale_index)?)
            }
            (_, Known::Csv(header)) => header.unpack(offset, raw),
            (Format::WebDataset, _) => webdataset::unpack(&self.reading, offset, raw),
            (Format::TfRecord, _) => tfrecord::unpack(offset, raw),
            (Format::FfRecord, _) => {
                ffrecord::verify(row, offset, &raw, check.ok_or_else(stale_index)?).map(|()| raw)
            }
            (_, Known::Mds(columns)) => {
                check.map_or(Ok(()), |check| ffrecord::verify(row, offset, &raw, check))?;
                columns.payload(row, offset, raw)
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
        let miscounted = |than: &str| {
            let why = format!("the block there has {than} rows than the {} indexed", block.rows);
            Err(damaged(block.locator[0], why))
        };
        let (mut rows, mut stopped) = (0, false);
        let mut next = |payload| {
            stopped = rows < block.rows && !emit(rows, payload);
            rows += 1;
            // A stop ends the decoding as an error does, and is told apart below.
            if stopped || rows > block.rows { miscounted("more") } else { Ok(()) }
        };
        let decoded = match &self.known {
            #[cfg(feature = "arrow")]
            Known::Arrow(batches) => batches.decode(&self.reading, block, shard, &mut next),
            #[cfg(feature = "arrow")]
            Known::Parquet(groups) => groups.decode(&self.reading, block, shard, &mut next),
            Known::Pieces(sums) => sequential::decode(&self.reading, sums, block, shard, &mut next),
            Known::Mds(_) | Known::Csv(_) | Known::Unseen | Known::Zip(_) => Err(stale_index()),
        };
        match decoded {
            _ if stopped => Ok(()),
            Ok(()) if rows < block.rows => miscounted("fewer"),
            decoded => decoded,
        }
    }
}

/// The named fields of a payload. Binary ones are slices of it.
pub(crate) fn fields(
    format: Format,
    detail: &[u8],
    payload: Bytes,
) -> Result<Vec<(String, Value)>> {
    let data = match format {
        _ if format.is_plain() => Value::Bytes(payload),
        Format::Npy => npy::row(detail, payload)?,
        Format::Tokens => tokens::row(detail, payload)?,
        _ => {
            return value_codec::decode(&payload).ok_or_else(|| {
                Error::corrupt("has a cached sample that cannot be decoded; evict the dataset")
            });
        }
    };
    Ok(vec![("data".to_owned(), data)])
}
