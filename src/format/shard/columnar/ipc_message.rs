//! One message of Arrow's IPC format: a length, a FlatBuffer, and a body of buffers.

use std::{collections::HashMap, ops::Range};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::{MetadataVersion, reader};
use arrow_schema::{DataType, Schema, UnionMode};
use bytes::Bytes;

use super::{children, guarded, projection::Projection, unsigned};
use crate::{
    Result,
    format::{
        shard::{Reading, damaged, input::Input, limits},
        u64_at,
    },
};

/// Above what zstd or lz4 can do, so only a wrong length is refused.
const BEST_RATIO: u64 = 1 << 16;

pub(super) type Dictionaries = HashMap<i64, ArrayRef>;

/// Reads a message's length and FlatBuffer. `None` is the end mark.
pub(super) fn metadata(input: &mut Input) -> Result<Option<Bytes>> {
    let (at, first) = (input.at(), input.take_u32()?);
    // Before Arrow 0.15 the length came without this marker.
    let len = if first == u32::MAX { input.take_u32()? } else { first };
    limits::FOOTER.check(len.into(), at)?;
    (len > 0).then(|| input.take(len.into())).transpose()
}

/// The columns to read of a schema that lies at `at`.
pub(super) fn project(
    schema: Option<arrow_ipc::Schema>,
    reading: &Reading,
    at: u64,
) -> Result<Projection> {
    let schema = schema.ok_or_else(|| damaged(at, "there is no Arrow schema"))?;
    if !schema.endianness().equals_to_target_endianness() {
        return Err(damaged(at, "it was written in another byte order"));
    }
    Projection::new(guarded(at, || arrow_ipc::convert::try_fb_to_schema(schema))?.into(), reading)
}

pub(super) struct Message<'a> {
    pub(super) header: arrow_ipc::Message<'a>,
    /// Where it lies in the shard.
    at: u64,
}

impl<'a> Message<'a> {
    pub(super) fn parse(metadata: &'a [u8], at: u64) -> Result<Self> {
        Ok(Self { header: guarded(at, || arrow_ipc::root_as_message(metadata))?, at })
    }

    /// A message that was fetched from `at`, and as much of its body as was.
    pub(super) fn split(bytes: &'a Bytes, at: u64) -> Result<(Self, Bytes)> {
        let mut input = Input::fetched(at, bytes.clone());
        let len = metadata(&mut input)?.ok_or_else(|| damaged(at, "a message is empty"))?.len();
        let end = (input.at() - at) as usize;
        Ok((Self::parse(&bytes[end - len..end], at)?, bytes.slice(end..)))
    }

    pub(super) fn body_len(&self) -> Result<u64> {
        unsigned(self.header.bodyLength(), self.at)
    }

    pub(super) fn batch(&self) -> Result<arrow_ipc::RecordBatch<'a>> {
        let batch = self.header.header_as_record_batch();
        batch.ok_or_else(|| damaged(self.at, "there is no record batch"))
    }

    /// Where each buffer lies in a body of this length.
    fn buffers(&self, batch: &arrow_ipc::RecordBatch, body_len: u64) -> Result<Vec<Range<u64>>> {
        let range = |buffer: &arrow_ipc::Buffer| {
            let start = unsigned(buffer.offset(), self.at)?;
            match start + unsigned(buffer.length(), self.at)? {
                end if end <= body_len => Ok(start..end),
                _ => Err(damaged(self.at, "a buffer lies outside its batch")),
            }
        };
        batch.buffers().iter().flatten().map(range).collect()
    }

    /// Where the chosen columns' buffers lie in the body of a record batch.
    pub(super) fn chosen_buffers(&self, columns: &Projection) -> Result<Vec<Range<u64>>> {
        let batch = self.batch()?;
        let all = self.buffers(&batch, self.body_len()?)?;
        let mut variadic = batch.variadicBufferCounts().into_iter().flatten();
        let (mut rest, mut chosen) = (&all[..], Vec::new());
        for (column, field) in columns.schema.fields().iter().enumerate() {
            let own = buffer_count(field.data_type(), self.header.version(), &mut variadic)
                .and_then(|count| rest.split_off(..count))
                .ok_or_else(|| {
                    damaged(self.at, "a batch has fewer buffers than its schema needs")
                })?;
            if columns.stored.binary_search(&column).is_ok() {
                chosen.extend_from_slice(own);
            }
        }
        Ok(chosen)
    }

    /// Only two lengths lead from one message of a stream to the next. If damage makes one larger,
    /// it can swallow a whole batch, which shows as more than padding that nothing refers to.
    pub(super) fn check_no_slack(&self, metadata: &[u8]) -> Result<()> {
        const PADDING: usize = 64;
        let body = self.body_len()?;
        let values = self.header.header_as_dictionary_batch().and_then(|it| it.data());
        let used = match values.or(self.header.header_as_record_batch()) {
            Some(batch) => self.buffers(&batch, body)?.iter().map(|buffer| buffer.end).max(),
            None => None,
        };
        let written = metadata.iter().rposition(|&byte| byte != 0).unwrap_or_default();
        let shorter = &metadata[..written.saturating_sub(PADDING)];
        if body - used.unwrap_or_default() > PADDING as u64
            || arrow_ipc::root_as_message(shorter).is_ok()
        {
            return Err(damaged(self.at, "a message is longer than what it holds"));
        }
        Ok(())
    }

    /// Only the chosen columns' buffers need be in `body`.
    pub(super) fn read_batch(
        &self,
        columns: &Projection,
        body: Bytes,
        known: &Dictionaries,
    ) -> Result<RecordBatch> {
        let (batch, version) = (self.batch()?, self.header.version());
        check_expansion(&batch, &self.chosen_buffers(columns)?, &body, self.at)?;
        let (body, schema) = (Buffer::from(body), columns.schema.clone());
        let some = (!columns.is_all()).then_some(&columns.stored[..]);
        guarded(self.at, || reader::read_record_batch(&body, batch, schema, known, some, &version))
    }

    pub(super) fn read_dictionary(
        &self,
        schema: &Schema,
        body: Bytes,
        known: &mut Dictionaries,
    ) -> Result<()> {
        let missing = || damaged(self.at, "there is no dictionary");
        let dictionary = self.header.header_as_dictionary_batch().ok_or_else(missing)?;
        let values = dictionary.data().ok_or_else(missing)?;
        check_expansion(&values, &self.buffers(&values, body.len() as u64)?, &body, self.at)?;
        let (body, version) = (Buffer::from(body), self.header.version());
        guarded(self.at, || reader::read_dictionary(&body, dictionary, schema, known, &version))
    }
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
