//! One message of Arrow's IPC format: a length, a FlatBuffer, and a body of buffers.

use std::{collections::HashMap, ops::Range, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::{Message, MetadataVersion, reader};
use arrow_schema::{DataType, FieldRef, Schema, SchemaRef, UnionMode};
use bytes::Bytes;

use super::{guarded, unsigned};
use crate::{
    Result,
    format::{
        shard::{Reading, ShardIndex, damaged, input::Input, limits},
        u32_at, u64_at,
    },
};

/// Above what zstd or lz4 can do, so only a wrong length is refused.
const BEST_RATIO: u64 = 1 << 16;

pub(super) type Dictionaries = HashMap<i64, ArrayRef>;

/// Reads a message's length and FlatBuffer. `None` is the end mark.
pub(super) fn metadata(input: &mut Input) -> Result<Option<Bytes>> {
    let at = input.at();
    let mut word = || Ok(u32_at(&input.take(4)?, 0).unwrap_or_default());
    // Before Arrow 0.15 the length came without this marker.
    let len = word().and_then(|first| if first == u32::MAX { word() } else { Ok(first) })?;
    limits::FOOTER.check(len.into(), at)?;
    (len > 0).then(|| input.take(len.into())).transpose()
}

pub(super) fn parse(metadata: &[u8], at: u64) -> Result<Message<'_>> {
    guarded(at, || arrow_ipc::root_as_message(metadata))
}

/// The FlatBuffer and the body of a message that was fetched from `at`.
pub(super) fn split(bytes: Bytes, at: u64) -> Result<(Bytes, Bytes)> {
    let mut input = Input::fetched(at, bytes.clone());
    let metadata = metadata(&mut input)?.ok_or_else(|| damaged(at, "a message is empty"))?;
    Ok((metadata, bytes.slice((input.at() - at) as usize..)))
}

pub(super) fn batch_of<'a>(message: &Message<'a>, at: u64) -> Result<arrow_ipc::RecordBatch<'a>> {
    message.header_as_record_batch().ok_or_else(|| damaged(at, "there is no record batch"))
}

/// The fields directly within a type.
pub(super) fn child_fields(data_type: &DataType) -> Vec<&FieldRef> {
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

pub(super) fn children(data_type: &DataType) -> impl Iterator<Item = &DataType> {
    child_fields(data_type).into_iter().map(|field| field.data_type())
}

/// How many of a batch's buffers belong to a column. Each view type's count is in `variadic`.
fn buffer_count(
    data_type: &DataType,
    version: MetadataVersion,
    variadic: &mut dyn Iterator<Item = i64>,
) -> Option<usize> {
    use DataType::*;
    let own = match data_type {
        Null | RunEndEncoded(..) => 0,
        Struct(_) | FixedSizeList(..) => 1,
        Utf8 | LargeUtf8 | Binary | LargeBinary | ListView(_) | LargeListView(_) => 3,
        Utf8View | BinaryView => usize::try_from(variadic.next()?).ok()?.checked_add(2)?,
        Union(_, mode) => {
            1 + usize::from(*mode == UnionMode::Dense) + usize::from(version < MetadataVersion::V5)
        }
        _ => 2,
    };
    children(data_type)
        .try_fold(own, |sum, child| sum.checked_add(buffer_count(child, version, variadic)?))
}

/// Where each buffer lies in a body of this length.
fn buffers(batch: &arrow_ipc::RecordBatch, body_len: u64, at: u64) -> Result<Vec<Range<u64>>> {
    let range = |buffer: &arrow_ipc::Buffer| {
        let start = unsigned(buffer.offset(), at)?;
        let end = start + unsigned(buffer.length(), at)?;
        if end <= body_len {
            Ok(start..end)
        } else {
            Err(damaged(at, "a buffer lies outside its batch"))
        }
    };
    batch.buffers().iter().flatten().map(range).collect()
}

/// Only two lengths lead from one message of a stream to the next. If damage makes one larger,
/// it can swallow a whole batch, which shows as more than padding that nothing refers to.
pub(super) fn check_snug(metadata: &[u8], message: &Message, at: u64) -> Result<()> {
    const PADDING: usize = 64;
    let body = unsigned(message.bodyLength(), at)?;
    let values = message.header_as_dictionary_batch().and_then(|dictionary| dictionary.data());
    let used = match values.or(message.header_as_record_batch()) {
        Some(batch) => buffers(&batch, body, at)?.iter().map(|buffer| buffer.end).max(),
        None => None,
    };
    let written = metadata.iter().rposition(|&byte| byte != 0).unwrap_or_default();
    let shorter = &metadata[..written.saturating_sub(PADDING)];
    if body - used.unwrap_or_default() > PADDING as u64
        || arrow_ipc::root_as_message(shorter).is_ok()
    {
        return Err(damaged(at, "a message is longer than what it holds"));
    }
    Ok(())
}

/// A compressed buffer starts with its full length, which `arrow` allocates on trust.
fn check_expansion(
    batch: &arrow_ipc::RecordBatch,
    buffers: &[Range<u64>],
    body: &[u8],
    at: u64,
) -> Result<()> {
    let mut total = 0u64;
    for buffer in buffers {
        let stored = buffer.end - buffer.start;
        let claimed = u64_at(body, buffer.start as usize)
            .filter(|&len| batch.compression().is_some() && stored >= 8 && len != u64::MAX)
            .unwrap_or(stored);
        if claimed > stored.saturating_mul(BEST_RATIO) {
            return Err(damaged(at, "a compressed buffer claims more than it can hold"));
        }
        total = total.saturating_add(claimed);
    }
    limits::expansion(body.len() as u64).check(total, at)?;
    limits::BLOCK.check(total, at)
}

/// A shard's schema, and which of its columns to read.
#[derive(Clone)]
pub(super) struct Columns {
    pub(super) schema: SchemaRef,
    /// Their positions in the schema, rising.
    stored: Vec<usize>,
    /// Their positions in a decoded batch, in the order to give them.
    pub(super) order: Vec<usize>,
}

impl Columns {
    pub(super) fn new(
        schema: Option<arrow_ipc::Schema>,
        reading: &Reading,
        at: u64,
    ) -> Result<Self> {
        let schema = schema.ok_or_else(|| damaged(at, "there is no Arrow schema"))?;
        if !schema.endianness().equals_to_target_endianness() {
            return Err(damaged(at, "it was written in another byte order"));
        }
        let schema: Schema = guarded(at, || arrow_ipc::convert::try_fb_to_schema(schema))?;
        let (stored, order) = super::project(&schema, reading)?;
        Ok(Self { schema: Arc::new(schema), stored, order })
    }

    pub(super) fn are_all(&self) -> bool {
        self.stored.len() == self.schema.fields().len()
    }

    pub(super) fn describe(&self, index: ShardIndex) -> ShardIndex {
        super::described(index, &self.schema, &self.stored)
    }

    pub(super) fn row_overhead(&self) -> u64 {
        super::row_overhead(&self.schema, &self.stored)
    }

    /// Where the chosen columns' buffers lie in the body of a record batch.
    pub(super) fn buffers(&self, message: &Message, at: u64) -> Result<Vec<Range<u64>>> {
        let batch = batch_of(message, at)?;
        let all = buffers(&batch, unsigned(message.bodyLength(), at)?, at)?;
        let mut variadic = batch.variadicBufferCounts().into_iter().flatten();
        let (mut rest, mut chosen) = (&all[..], Vec::new());
        for (column, field) in self.schema.fields().iter().enumerate() {
            let own = buffer_count(field.data_type(), message.version(), &mut variadic)
                .and_then(|count| rest.split_off(..count))
                .ok_or_else(|| damaged(at, "a batch has fewer buffers than its schema needs"))?;
            if self.stored.binary_search(&column).is_ok() {
                chosen.extend_from_slice(own);
            }
        }
        Ok(chosen)
    }

    /// Only the chosen columns' buffers need be in `body`.
    pub(super) fn read_batch(
        &self,
        message: &Message,
        body: Bytes,
        dictionaries: &Dictionaries,
        at: u64,
    ) -> Result<RecordBatch> {
        let batch = batch_of(message, at)?;
        check_expansion(&batch, &self.buffers(message, at)?, &body, at)?;
        let (body, schema) = (Buffer::from(body), self.schema.clone());
        let columns = (!self.are_all()).then_some(&self.stored[..]);
        guarded(at, || {
            reader::read_record_batch(
                &body,
                batch,
                schema,
                dictionaries,
                columns,
                &message.version(),
            )
        })
    }

    pub(super) fn read_dictionary(
        &self,
        message: &Message,
        body: Bytes,
        dictionaries: &mut Dictionaries,
        at: u64,
    ) -> Result<()> {
        let missing = || damaged(at, "there is no dictionary");
        let dictionary = message.header_as_dictionary_batch().ok_or_else(missing)?;
        let values = dictionary.data().ok_or_else(missing)?;
        check_expansion(&values, &buffers(&values, body.len() as u64, at)?, &body, at)?;
        let body = Buffer::from(body);
        guarded(at, || {
            reader::read_dictionary(
                &body,
                dictionary,
                &self.schema,
                dictionaries,
                &message.version(),
            )
        })
    }
}
