//! Decoding one record batch of an Arrow file or stream.

use std::{
    ops::Range,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use arrow_schema::DataType;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    GAP, guarded,
    ipc_message::{self, Columns, Dictionaries, children},
    rows, unsigned,
};
use crate::{
    Result,
    format::shard::{Block, Reading, ShardBytes, cut_short, input, limits, stale_index},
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
    columns: OnceLock<Columns>,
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
    pub(super) fn new(detail: Detail) -> Self {
        Self { detail, columns: OnceLock::new(), latest: Mutex::default() }
    }

    fn columns(&self, reading: &Reading, shard: &dyn ShardBytes) -> Result<&Columns> {
        if let Some(columns) = self.columns.get() {
            return Ok(columns);
        }
        let Range { start, end } = self.detail.schema;
        limits::FOOTER.check(end.saturating_sub(start), start)?;
        let bytes = input::read(shard, start..end)?;
        let columns = if self.detail.is_file {
            Columns::new(
                guarded(start, || arrow_ipc::root_as_footer(&bytes))?.schema(),
                reading,
                start,
            )?
        } else {
            let (metadata, _) = ipc_message::split(bytes, start)?;
            Columns::new(ipc_message::parse(&metadata, start)?.header_as_schema(), reading, start)?
        };
        Ok(self.columns.get_or_init(|| columns))
    }

    /// The dictionary messages in force for the batch at `at`, in order.
    fn in_force(&self, columns: &Columns, at: u64) -> Vec<Range<u64>> {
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
        columns: &Columns,
        at: u64,
        shard: &dyn ShardBytes,
    ) -> Result<Arc<Dictionaries>> {
        let lock = || self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let needed = self.in_force(columns, at);
        // The lock is not held while reading, so that one slow read delays no other batch.
        let (have, loaded) =
            Some(lock().clone()).filter(|(have, _)| needed.starts_with(have)).unwrap_or_default();
        let missing = &needed[have.len()..];
        if missing.is_empty() {
            return Ok(loaded);
        }
        let sizes = missing.iter().map(|message| message.end.saturating_sub(message.start));
        limits::BLOCK.check(sizes.fold(0, u64::saturating_add), at)?;
        let mut loaded = Arc::unwrap_or_clone(loaded);
        for (place, bytes) in missing.iter().zip(input::gather(shard, missing, GAP)?) {
            let (metadata, body) = ipc_message::split(bytes, place.start)?;
            let message = ipc_message::parse(&metadata, place.start)?;
            columns.read_dictionary(&message, body, &mut loaded, place.start)?;
        }
        let loaded = Arc::new(loaded);
        *lock() = (needed, loaded.clone());
        Ok(loaded)
    }

    pub(super) fn decode(
        &self,
        reading: &Reading,
        block: &Block,
        shard: &dyn ShardBytes,
        next: &mut dyn FnMut(Bytes) -> bool,
    ) -> Result<()> {
        let [at, head_len] = block.locator;
        let columns = self.columns(reading, shard)?;
        let dictionaries = self.dictionaries(columns, at, shard)?;
        let len = if columns.are_all() { block.stored_bytes } else { head_len };
        limits::BLOCK.check(len, at)?;
        let bytes = input::read(shard, at..at.saturating_add(len))?;
        let head = usize::try_from(head_len).ok().filter(|&len| len <= bytes.len());
        let head = head.ok_or_else(stale_index)?;
        let (metadata, _) = ipc_message::split(bytes.slice(..head), at)?;
        let message = ipc_message::parse(&metadata, at)?;
        let body = if columns.are_all() {
            bytes.slice(head..)
        } else {
            let start = at + head_len;
            let end = start.saturating_add(unsigned(message.bodyLength(), at)?);
            sparse_body(shard, start..end, &columns.buffers(&message, at)?)?
        };
        let batch = columns.read_batch(&message, body, &dictionaries, at)?;
        rows::each(&batch, &columns.order, at, next).map(drop)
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
