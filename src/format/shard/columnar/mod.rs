//! Arrow and Parquet, whose rows are stored by column and decoded a block at a time.

mod ipc;
mod ipc_index;
mod ipc_message;
mod parquet;
mod rows;
mod tensors;
mod thrift;
mod times;

use std::{collections::HashMap, fmt, ops::Range};

use arrow_schema::{DataType, Field, Schema};
use bytes::Bytes;

use super::{
    Block, Column, Format, Reading, ShardBytes, ShardIndex, cut_short, damaged, decode_detail,
    input, limits,
};
use crate::{Error, Result, message::spelling::option, sys::panics::catch_quietly};

/// Columns closer than this share a request: the bytes between cost less than another one.
const GAP: u64 = 16 << 10;

pub(super) fn index(
    reading: &Reading,
    shard: &dyn ShardBytes,
    keep: &mut dyn FnMut(u64, Bytes),
) -> Result<ShardIndex> {
    match reading.format {
        Format::Parquet => parquet::index(reading, shard),
        _ => ipc_index::index(reading, shard, keep),
    }
}

/// One shard, with what has been read of its metadata.
pub(super) enum Table {
    Arrow(ipc::Batches),
    Parquet(parquet::RowGroups),
}

impl Table {
    pub(super) fn open(format: Format, detail: &[u8]) -> Result<Self> {
        Ok(match format {
            Format::Parquet => Self::Parquet(parquet::RowGroups::new(decode_detail(detail)?)),
            _ => Self::Arrow(ipc::Batches::new(decode_detail(detail)?)),
        })
    }

    pub(super) fn decode(
        &self,
        reading: &Reading,
        block: &Block,
        shard: &dyn ShardBytes,
        next: &mut dyn FnMut(Bytes) -> bool,
    ) -> Result<()> {
        match self {
            Self::Arrow(batches) => batches.decode(reading, block, shard, next),
            Self::Parquet(groups) => groups.decode(reading, block, shard, next),
        }
    }
}

/// Calls into `arrow` or `parquet`, which panic on some damage that they could report.
fn guarded<T, E: fmt::Display>(at: u64, call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let result = catch_quietly(call).map_err(|panic| damaged(at, panic))?;
    result.map_err(|error| damaged(at, error.to_string().trim_end()))
}

/// A size or offset from a file's metadata, where it is signed.
fn unsigned(number: impl Into<i64>, at: u64) -> Result<u64> {
    u64::try_from(number.into()).map_err(|_| damaged(at, "a size or an offset is negative"))
}

/// The chosen columns' positions in the schema, rising; then, in the order to give them, their
/// positions among those.
fn project(schema: &Schema, reading: &Reading) -> Result<(Vec<usize>, Vec<usize>)> {
    let names: Vec<_> = schema.fields().iter().map(|field| field.name()).collect();
    let chosen = reading.choose(&names)?;
    let mut counts: HashMap<&String, u32> = HashMap::new();
    names.iter().for_each(|name| *counts.entry(name).or_default() += 1);
    if let Some(name) = chosen.iter().map(|&column| names[column]).find(|name| counts[name] > 1) {
        return Err(Error::invalid(format_args!(
            "has several columns named {name:?}; rename them, or pick the others with {}",
            option("columns")
        )));
    }
    let mut stored = chosen.clone();
    stored.sort_unstable();
    let order =
        chosen.iter().map(|column| stored.partition_point(|other| other < column)).collect();
    Ok((stored, order))
}

/// `index` with what these columns of the schema say of it.
fn described(index: ShardIndex, schema: &Schema, columns: &[usize]) -> ShardIndex {
    let fields = || columns.iter().map(|&column| schema.field(column));
    let column = |field: &Field| Column {
        name: field.name().clone(),
        kind: kind(field.data_type()).map(Into::into),
    };
    ShardIndex {
        columns: Some(fields().map(column).collect()),
        revised: index.revised || fields().any(|field| tensors::are_in(field, false)),
        ..index
    }
}

/// Types of one kind give values that a program takes alike.
fn kind(data_type: &DataType) -> Option<&'static str> {
    use DataType::*;
    Some(match data_type {
        Null | Union(..) => return None,
        Dictionary(_, values) => return kind(values),
        RunEndEncoded(_, values) => return kind(values.data_type()),
        Utf8 | LargeUtf8 | Utf8View => "text",
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "bytes",
        Struct(_) => "structs",
        other if other.is_nested() => "lists",
        other if other.is_temporal() => "times",
        _ => "numbers",
    })
}

/// What the names and tags of these columns add to each payload, roughly.
fn row_overhead(schema: &Schema, columns: &[usize]) -> u64 {
    columns.iter().map(|&column| schema.field(column).name().len() as u64 + 3).sum()
}

/// Both formats end with a footer, its length and their magic. Gives the footer and its place.
fn footer(shard: &dyn ShardBytes, magic: &[u8]) -> Result<(Range<u64>, Bytes)> {
    let from = shard.len().saturating_sub(input::WINDOW);
    let tail = input::read(shard, from..shard.len())?;
    let Some((before, len)) = tail.strip_suffix(magic).and_then(<[u8]>::split_last_chunk) else {
        return Err(cut_short(format_args!("{}, where its footer should end", shard.len())));
    };
    let (end, len) = (from + before.len() as u64, u64::from(u32::from_le_bytes(*len)));
    limits::FOOTER.check(len, end)?;
    let start =
        end.checked_sub(len).ok_or_else(|| damaged(end, "its footer is longer than it is"))?;
    let bytes = match start.checked_sub(from) {
        Some(within) => tail.slice(within as usize..before.len()),
        None => [&input::read(shard, start..from)?, before].concat().into(),
    };
    Ok((start..end, bytes))
}
