//! Parquet: the footer lists the row groups, and each column of a group is one range.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use arrow_schema::{DataType, FieldRef, Fields, Schema};
use parquet::{
    DecodeResult,
    arrow::{
        ProjectionMask,
        arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions},
        push_decoder::ParquetPushDecoderBuilder,
    },
    basic::Type,
    file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader},
};

use super::{GAP, guarded, projection::Projection, read_metadata, rows, thrift, times, unsigned};
use crate::{
    Error, Result,
    format::{
        shard::{
            Block, Emit, Layout, Reading, ShardBytes, ShardIndex, compression::Compression,
            damaged, get_or_load, input, limits, stale_index,
        },
        stored::codec,
    },
};

const MAGIC: &[u8] = b"PAR1";
/// About how much of a row group is held decoded at a time.
const BATCH_BYTES: u64 = 1 << 20;
/// How much further than a compressor a dictionary may expand.
const REPEATS: u64 = 32;
/// The most that one column of a batch may take, where a footer understates its size.
const MOST_BATCH_BYTES: u64 = 128 << 20;

/// A parsed footer, and which columns to read.
struct Footer {
    at: u64,
    metadata: ArrowReaderMetadata,
    mask: ProjectionMask,
    columns: Projection,
}

impl Footer {
    fn parse(bytes: &[u8], reading: &Reading, at: u64) -> Result<Self> {
        if !thrift::is_sound_footer(bytes) {
            return Err(damaged(at, "its footer is malformed, or its schema nested too deep"));
        }
        let metadata = guarded(at, || {
            let metadata = ParquetMetaDataReader::decode_metadata(bytes)?;
            ArrowReaderMetadata::try_new(Arc::new(metadata), ArrowReaderOptions::new())
                .map(|metadata| times::restored(&metadata).unwrap_or(metadata))
        })?;
        let columns = Projection::new(metadata.schema().clone(), reading)?;
        let mask = ProjectionMask::roots(metadata.parquet_schema(), columns.stored.clone());
        let fields = with_views(metadata.schema().fields());
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        let viewed =
            guarded(at, || ArrowReaderMetadata::try_new(metadata.metadata().clone(), options));
        Ok(Self { at, metadata: viewed.unwrap_or(metadata), mask, columns })
    }

    /// The chosen columns of a row group, with where each lies.
    fn chunks<'a>(&'a self, group: usize) -> Result<Vec<(Range<u64>, &'a ColumnChunkMetaData)>> {
        let group = self.metadata.metadata().row_groups().get(group).ok_or_else(stale_index)?;
        let chosen =
            group.columns().iter().enumerate().filter(|(leaf, _)| self.mask.leaf_included(*leaf));
        let locate = |(_, chunk): (_, &'a ColumnChunkMetaData)| {
            if let Some(path) = chunk.file_path().filter(|path| !path.is_empty()) {
                return Err(Error::invalid(format_args!(
                    "keeps its rows in {path}; read that instead"
                )));
            }
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
            let start = unsigned(start, self.at)?;
            match start + unsigned(chunk.compressed_size(), self.at)? {
                end if end <= self.at => Ok((start..end, chunk)),
                _ => Err(damaged(self.at, "its footer points outside its data")),
            }
        };
        chosen.map(locate).collect()
    }

    fn block(&self, group: usize, rows: u64) -> Result<Block> {
        limits::BLOCK_ROWS.check(rows, self.at)?;
        let chunks = self.chunks(group)?;
        let at = chunks.first().map_or(self.at, |(range, _)| range.start);
        let (mut stored_bytes, mut unpacked, mut decoded_bytes) = (0u64, 0u64, 0u64);
        for (range, chunk) in chunks {
            // Dictionary encoding hides the size of repeated text, which newer writers record.
            let text = chunk.unencoded_byte_array_data_bytes().unwrap_or_default();
            let bytes =
                chunk.uncompressed_size().max(text).max(chunk.num_values().saturating_mul(3));
            limits::VALUES.check(chunk.num_values().unsigned_abs() / rows.max(1), at)?;
            unpacked = unpacked.saturating_add(chunk.uncompressed_size().unsigned_abs());
            stored_bytes = stored_bytes.saturating_add(range.end - range.start);
            decoded_bytes = decoded_bytes.saturating_add(unsigned(bytes, self.at)?);
        }
        limits::BLOCK.check(stored_bytes, at)?;
        limits::expansion(stored_bytes).check(unpacked, at)?;
        // A column may well repeat one long text, but not beside next to nothing else.
        let whole = self.metadata.metadata().row_group(group).columns().iter();
        let whole =
            whole.fold(0u64, |sum, it| sum.saturating_add(it.compressed_size().unsigned_abs()));
        limits::expansion(whole.saturating_mul(REPEATS)).check(decoded_bytes, at)?;
        let decoded_bytes = decoded_bytes.saturating_add(rows * self.columns.row_overhead);
        Ok(Block { rows, stored_bytes, decoded_bytes, locator: [at, group as u64] })
    }
}

/// The same columns, with bytes left in their pages. That saves two copies of a picture.
fn with_views(fields: &Fields) -> Fields {
    let viewed = |field: &FieldRef| {
        let kind = match field.data_type() {
            DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
            DataType::Struct(fields) => DataType::Struct(with_views(fields)),
            _ => return field.clone(),
        };
        Arc::new(field.as_ref().clone().with_data_type(kind))
    };
    fields.iter().map(viewed).collect()
}

pub(crate) fn index(reading: &Reading, shard: &dyn ShardBytes) -> Result<ShardIndex> {
    let (place, bytes) = match super::footer(shard, MAGIC) {
        // The start is only worth a request when it can explain a missing footer.
        Err(error) if error.kind() == crate::ErrorKind::Corrupt => {
            let head = input::read(shard, 0..shard.len().min(16))?;
            return Err(match &head[..] {
                [b'P', b'A', b'R', b'E', ..] => Error::invalid("is encrypted; decrypt it first"),
                head if head.starts_with(MAGIC) || MAGIC.starts_with(head) => error,
                head => Compression::or_not_a("a Parquet file", head),
            });
        }
        footer => footer?,
    };
    let footer = Footer::parse(&bytes, reading, place.start)?;
    let metadata = footer.metadata.metadata();
    let mut blocks = Vec::new();
    for (group, about) in metadata.row_groups().iter().enumerate() {
        match unsigned(about.num_rows(), place.start)? {
            0 => {}
            rows => blocks.push(footer.block(group, rows)?),
        }
    }
    let layout = Layout::Blocks(blocks);
    if layout.rows() != unsigned(metadata.file_metadata().num_rows(), place.start)? {
        return Err(damaged(place.start, "its row groups do not add up to its number of rows"));
    }
    let mut leaves = footer.metadata.parquet_schema().columns().iter().enumerate();
    let revised = leaves
        .any(|(nth, leaf)| leaf.physical_type() == Type::INT96 && footer.mask.leaf_included(nth));
    let index = ShardIndex { revised, ..ShardIndex::new(layout, codec::encode(&place)) };
    Ok(footer.columns.describe(index))
}

#[derive(serde::Deserialize)]
pub(crate) struct RowGroups {
    /// Where the footer lies.
    place: Range<u64>,
    #[serde(skip)]
    footer: OnceLock<Footer>,
}

impl RowGroups {
    pub(crate) fn decode(
        &self,
        reading: &Reading,
        block: &Block,
        shard: &dyn ShardBytes,
        emit: Emit,
    ) -> Result<()> {
        let Self { place, footer } = self;
        let parse = || Footer::parse(&read_metadata(shard, place)?, reading, place.start);
        let footer = get_or_load(footer, parse)?;
        let (at, group) = (block.locator[0], block.locator[1] as usize);
        let block = footer.block(group, block.rows)?;
        let chunks = footer.chunks(group)?;
        let ranges: Vec<_> = chunks.iter().map(|(range, _)| range.clone()).collect();
        let fetched = input::gather(shard, &ranges, GAP)?;
        let (mut total, mut largest_row) = (0u64, 0u64);
        for ((range, chunk), bytes) in chunks.iter().zip(&fetched) {
            let claimed = thrift::claimed_bytes(bytes);
            let (claimed, dictionary) =
                claimed.ok_or_else(|| damaged(range.start, "a page's header is malformed"))?;
            // Some writers leave the dictionary out of a chunk's size, so this cannot be exact.
            let listed = chunk.uncompressed_size().unsigned_abs();
            if claimed > listed.saturating_add(64 << 20) {
                return Err(damaged(range.start, "its pages are larger than its footer says"));
            }
            total = total.saturating_add(claimed);
            // Any row may stand for the longest text in the dictionary.
            if chunk.column_type() == Type::BYTE_ARRAY {
                largest_row = largest_row.max(dictionary);
            }
        }
        limits::expansion(block.stored_bytes).check(total, at)?;
        limits::BLOCK.check(total, at)?;

        let batch_rows = BATCH_BYTES / (block.decoded_bytes / block.rows.max(1)).max(1);
        let batch_rows = batch_rows.min(MOST_BATCH_BYTES / largest_row.max(1));
        let mut decoder = guarded(at, || {
            ParquetPushDecoderBuilder::new_with_metadata(footer.metadata.clone())
                .with_row_groups(vec![group])
                .with_projection(footer.mask.clone())
                .with_batch_size(batch_rows.clamp(1, 1024) as usize)
                .build()
        })?;
        guarded(at, || decoder.push_ranges(ranges, fetched))?;
        while let DecodeResult::Data(batch) = guarded(at, || decoder.try_decode())?
            && batch.num_rows() > 0
        {
            rows::each(&batch, &footer.columns.order, at, emit)?;
        }
        Ok(())
    }
}
