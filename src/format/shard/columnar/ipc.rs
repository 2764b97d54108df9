//! Decoding one record batch of an Arrow file or stream.

use std::{
    ops::Range,
    sync::{Arc, Mutex, OnceLock},
};

use arrow_schema::DataType;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    GAP, children, guarded,
    ipc_message::{Dictionaries, Message, project},
    projection::Projection,
    read_metadata, rows,
};
use crate::{
    Result,
    format::shard::{
        Block, Emit, Reading, ShardBytes, cut_short, decode_detail, input, limits, stale_index,
    },
    sys::Lock,
};

/// Where the parts lie that every batch needs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Detail {
    pub(super) is_file: bool,
    /// A file's footer, or a stream's first message.
    pub(super) schema: Range<u64>,
    pub(super) dictionaries: Vec<Dictionary>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Dictionary {
    pub(super) message: Range<u64>,
    /// In a stream, its id and whether it starts that dictionary anew rather than adds to it.
    pub(super) role: Option<(i64, bool)>,
}

/// Dictionaries, with the messages that they were made of.
type Loaded = (Vec<Range<u64>>, Arc<Dictionaries>);

pub(crate) struct Batches {
    detail: Detail,
    columns: OnceLock<Projection>,
    latest: Mutex<Loaded>,
}

/// Whether a dictionary's values refer to another dictionary.
fn nests_dictionaries(data_type: &DataType, within_one: bool) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => within_one || nests_dictionaries(values, true),
        other => children(other).any(|child| nests_dictionaries(child, within_one)),
    }
}

impl Batches {
    pub(crate) fn open(detail: &[u8]) -> Result<Self> {
        let detail = decode_detail(detail)?;
        Ok(Self { detail, columns: OnceLock::new(), latest: Mutex::default() })
    }

    fn columns(&self, reading: &Reading, shard: &dyn ShardBytes) -> Result<&Projection> {
        if let Some(columns) = self.columns.get() {
            return Ok(columns);
        }
        let (at, bytes) = (self.detail.schema.start, read_metadata(shard, &self.detail.schema)?);
        let schema = match self.detail.is_file {
            true => guarded(at, || arrow_ipc::root_as_footer(&bytes))?.schema(),
            false => Message::split(&bytes, at)?.0.header.header_as_schema(),
        };
        let columns = project(schema, reading, at)?;
        Ok(self.columns.get_or_init(|| columns))
    }

    /// The dictionary messages in force for the batch at `at`, in order.
    fn in_force(&self, columns: &Projection, at: u64) -> Vec<Range<u64>> {
        let nested =
            columns.schema.fields().iter().any(|it| nests_dictionaries(it.data_type(), false));
        let (mut needed, mut complete) = (Vec::new(), Vec::new());
        for Dictionary { message, role } in self.detail.dictionaries.iter().rev() {
            if let Some((id, anew)) = *role {
                if message.start > at || complete.contains(&id) {
                    continue;
                }
                // An outer dictionary may still refer to an inner one that was since replaced.
                complete.extend((anew && !nested).then_some(id));
            }
            needed.push(message.clone());
        }
        needed.reverse();
        needed
    }

    fn dictionaries(
        &self,
        columns: &Projection,
        at: u64,
        shard: &dyn ShardBytes,
    ) -> Result<Arc<Dictionaries>> {
        let needed = self.in_force(columns, at);
        // The lock is not held while reading, so that one slow read delays no other batch.
        let (have, loaded) = Some(self.latest.locked().clone())
            .filter(|(have, _)| needed.starts_with(have))
            .unwrap_or_default();
        let missing = &needed[have.len()..];
        if missing.is_empty() {
            return Ok(loaded);
        }
        let sizes = missing.iter().map(|message| message.end.saturating_sub(message.start));
        limits::BLOCK.check(sizes.fold(0, u64::saturating_add), at)?;
        let mut loaded = Arc::unwrap_or_clone(loaded);
        for (place, bytes) in missing.iter().zip(input::gather(shard, missing, GAP)?) {
            let (message, body) = Message::split(&bytes, place.start)?;
            message.read_dictionary(&columns.schema, body, &mut loaded)?;
        }
        let loaded = Arc::new(loaded);
        *self.latest.locked() = (needed, loaded.clone());
        Ok(loaded)
    }

    pub(crate) fn decode(
        &self,
        reading: &Reading,
        block: &Block,
        shard: &dyn ShardBytes,
        emit: Emit,
    ) -> Result<()> {
        let [at, head_len] = block.locator;
        let columns = self.columns(reading, shard)?;
        let dictionaries = self.dictionaries(columns, at, shard)?;
        let len = if columns.is_all() { block.stored_bytes } else { head_len };
        limits::BLOCK.check(len, at)?;
        let bytes = input::read(shard, at..at.saturating_add(len))?;
        let head = usize::try_from(head_len).ok().filter(|&len| len <= bytes.len());
        let head = bytes.slice(..head.ok_or_else(stale_index)?);
        let (message, _) = Message::split(&head, at)?;
        let body = if columns.is_all() {
            bytes.slice(head.len()..)
        } else {
            let start = at + head_len;
            let end = start.saturating_add(message.body_len()?);
            sparse_body(shard, start..end, &message.chosen_buffers(columns)?)?
        };
        let batch = message.read_batch(columns, body, &dictionaries)?;
        rows::each(&batch, &columns.order, at, emit).map(drop)
    }
}

/// A body with only these buffers filled in. The pages between are never touched, so they take
/// no memory.
fn sparse_body(shard: &dyn ShardBytes, place: Range<u64>, buffers: &[Range<u64>]) -> Result<Bytes> {
    if place.end > shard.len() {
        return Err(cut_short(shard.len()));
    }
    limits::BLOCK.check(place.end - place.start, place.start)?;
    let ranges: Vec<_> =
        buffers.iter().map(|it| place.start + it.start..place.start + it.end).collect();
    let mut body = vec![0; (place.end - place.start) as usize];
    for (buffer, bytes) in buffers.iter().zip(input::gather(shard, &ranges, GAP)?) {
        body[buffer.start as usize..buffer.end as usize].copy_from_slice(&bytes);
    }
    Ok(body.into())
}
