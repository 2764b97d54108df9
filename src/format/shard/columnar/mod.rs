//! Arrow and Parquet, whose rows are stored by column and decoded a block at a time.

pub(super) mod ipc;
mod ipc_message;
pub(super) mod parquet;
mod projection;
mod rows;
mod tensors;
mod thrift;
mod times;

use std::{fmt, ops::Range};

use arrow_schema::{DataType, FieldRef};
use bytes::Bytes;

use super::{ShardBytes, cut_short, damaged, input, limits};
use crate::{Result, sys::panics::catch_quietly};

/// Columns closer than this share a request: the bytes between cost less than another one.
const GAP: u64 = 16 << 10;

/// Calls into `arrow` or `parquet`, which panic on some damage that they could report.
fn guarded<T, E: fmt::Display>(at: u64, call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let result = catch_quietly(call).map_err(|panic| damaged(at, panic))?;
    result.map_err(|error| damaged(at, error.to_string().trim_end()))
}

/// A size or offset from a file's metadata, where it is signed.
fn unsigned(number: impl Into<i64>, at: u64) -> Result<u64> {
    u64::try_from(number.into()).map_err(|_| damaged(at, "a size or an offset is negative"))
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

/// Reads a footer or a schema again, from where indexing found it.
fn read_metadata(shard: &dyn ShardBytes, place: &Range<u64>) -> Result<Bytes> {
    limits::FOOTER.check(place.end.saturating_sub(place.start), place.start)?;
    input::read(shard, place.clone())
}

/// The fields directly within a type.
fn child_fields(data_type: &DataType) -> Vec<&FieldRef> {
    use DataType::*;
    match data_type {
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _)
        | Map(item, _) => vec![item],
        Struct(fields) => fields.iter().collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field).collect(),
        RunEndEncoded(ends, values) => vec![ends, values],
        _ => Vec::new(),
    }
}

fn children(data_type: &DataType) -> impl Iterator<Item = &DataType> {
    child_fields(data_type).into_iter().map(|field| field.data_type())
}
