//! Arrow files and streams: finding their record batches, and decoding one.

use std::{
    ops::Range,
    sync::{Arc, Mutex, OnceLock},
};

use arrow_ipc::MessageHeader;
use arrow_schema::DataType;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    GAP, children, guarded,
    ipc_message::{self, Dictionaries, Message, project},
    projection::Projection,
    read_metadata, rows, unsigned,
};
use crate::{
    Error, Result,
    format::{
        shard::{
            Block, Emit, Keep, Layout, Reading, ShardBytes, ShardIndex,
            compression::Compression,
            cut_short, damaged, get_or_load,
            input::{self, Input},
            limits, stale_index,
        },
        stored::codec,
    },
    sys::Lock,
};

const MAGIC: &[u8] = b"ARROW1";
/// A stream's headers can only be found one after another. In the time of one request about this
/// much streams in, so smaller batches are read through, which also fills the cache.
const WORTH_A_HOP: u64 = 4 << 20;
/// How many of a file's headers to fetch at once, which bounds the memory for them.
const HEADERS_AT_ONCE: usize = 4096;
/// A compressed batch does not say how large it is without its body.
const USUAL_RATIO: u64 = 3;

/// Where the parts lie that every batch needs, which is a shard's detail, and those parts once read.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct IpcBatches {
    is_file: bool,
    /// A file's footer, or a stream's first message.
    schema: Range<u64>,
    dictionaries: Vec<Dictionary>,
    #[serde(skip)]
    columns: OnceLock<Projection>,
    /// The dictionaries that were loaded last, with the messages that they were made of.
    #[serde(skip)]
    latest: Mutex<(Vec<Range<u64>>, Arc<Dictionaries>)>,
}

#[derive(Serialize, Deserialize)]
struct Dictionary {
    message: Range<u64>,
    /// In a stream, its id and whether it starts that dictionary anew rather than adds to it.
    role: Option<(i64, bool)>,
}

pub(crate) fn index(reading: &Reading, shard: &dyn ShardBytes, keep: Keep) -> Result<ShardIndex> {
    let mut input = Input::hop(shard);
    let head = input.peek(8)?;
    if head.starts_with(MAGIC) {
        file(reading, shard)
    } else if Compression::of(head)?.is_some() || matches!(head.get(..4), Some(b"PAR1" | b"FEA1")) {
        Err(Compression::or_not_a("an Arrow IPC file", head))
    } else {
        stream(reading, input, keep)
    }
}

fn finish(blocks: Vec<Block>, detail: &IpcBatches, columns: &Projection) -> Result<ShardIndex> {
    let detail = codec::encode(detail);
    if detail.len() > codec::LIMIT / 8 {
        return Err(Error::invalid(
            "replaces its dictionaries too often; write it as an Arrow file",
        ));
    }
    Ok(columns.describe(ShardIndex::new(Layout::Blocks(blocks), detail)))
}

/// The block for a record batch whose length and FlatBuffer lie at `head`, unless it has no rows.
fn block(columns: &Projection, message: &Message, head: Range<u64>) -> Result<Option<Block>> {
    let (at, head_len) = (head.start, head.end - head.start);
    let batch = message.batch()?;
    let rows = unsigned(batch.length(), at)?;
    limits::BLOCK_ROWS.check(rows, at)?;
    // The first column's own length is the only check on the batch's that a header offers.
    if batch.nodes().iter().flatten().take(1).any(|node| node.length() != batch.length()) {
        return Err(damaged(at, "a batch and its first column differ in length"));
    }
    let body = message.body_len()?;
    limits::BLOCK.check(body, at)?;
    let buffers = message.chosen_buffers(columns)?;
    let chosen = buffers.iter().map(|buffer| buffer.end - buffer.start).sum::<u64>().min(body);
    let ratio = if batch.compression().is_some() { USUAL_RATIO } else { 1 };
    Ok((rows > 0).then(|| Block {
        rows,
        stored_bytes: head_len + if columns.is_all() { body } else { chosen },
        decoded_bytes: chosen * ratio + rows * columns.row_overhead,
        locator: [at, head_len],
    }))
}

fn file(reading: &Reading, shard: &dyn ShardBytes) -> Result<ShardIndex> {
    let (place, bytes) = super::footer(shard, MAGIC)?;
    let at = place.start;
    let footer = guarded(at, || arrow_ipc::root_as_footer(&bytes))?;
    let columns = project(footer.schema(), reading, at)?;
    // A message's length and FlatBuffer, and where its body ends.
    let locate = |entry: &arrow_ipc::Block| {
        let (start, len) = (unsigned(entry.offset(), at)?, unsigned(entry.metaDataLength(), at)?);
        limits::FOOTER.check(len, at)?;
        match (start + len).checked_add(unsigned(entry.bodyLength(), at)?) {
            Some(end) if end <= at => Ok((start..start + len, end)),
            _ => Err(damaged(at, "its footer points outside its data")),
        }
    };
    let dictionaries = footer.dictionaries().into_iter().flatten().map(|entry| {
        locate(entry).map(|(head, end)| Dictionary { message: head.start..end, role: None })
    });
    let dictionaries: Vec<_> = dictionaries.collect::<Result<_>>()?;
    let unlisted = || damaged(at, "its footer lists no batches");
    let batches = footer.recordBatches().ok_or_else(unlisted)?;
    let batches: Vec<_> = batches.iter().map(locate).collect::<Result<_>>()?;

    // A file is a stream with a footer, so at most the end mark follows the last message listed.
    let ends =
        batches.iter().map(|(_, end)| *end).chain(dictionaries.iter().map(|it| it.message.end));
    let mut blocks = Vec::new();
    match ends.max() {
        Some(end) if at - end > 64 => {
            return Err(damaged(end, "its footer leaves out what is there"));
        }
        None if at > 2 * bytes.len() as u64 + 128 => return Err(unlisted()),
        _ => {}
    }
    for some in batches.chunks(HEADERS_AT_ONCE) {
        let heads: Vec<_> = some.iter().map(|(head, _)| head.clone()).collect();
        for ((head, end), bytes) in some.iter().zip(input::gather(shard, &heads, GAP)?) {
            let (message, _) = Message::split(&bytes, head.start)?;
            if message.body_len()? != end - head.end {
                return Err(damaged(head.start, "a batch is not the size that the footer says"));
            }
            blocks.extend(block(&columns, &message, head.clone())?);
        }
    }
    let detail = IpcBatches { is_file: true, schema: place, dictionaries, ..Default::default() };
    finish(blocks, &detail, &columns)
}

fn stream(reading: &Reading, mut input: Input, keep: Keep) -> Result<ShardIndex> {
    let first = ipc_message::metadata(&mut input)?;
    let first = first.ok_or_else(|| damaged(0, "there is no Arrow schema"))?;
    let schema = Message::parse(&first, 0)?;
    schema.check_no_slack(&first)?;
    let columns = project(schema.header.header_as_schema(), reading, 0)?;
    let mut detail = IpcBatches { schema: 0..input.at(), ..Default::default() };
    let (mut blocks, mut dictionaries) = (Vec::new(), Dictionaries::new());
    let (mut row, mut reading_through) = (0, false);
    loop {
        let at = input.at();
        // The end mark is optional in the specification, but every writer adds it, and without it
        // a stream that was cut between two batches would pass for whole.
        let Some(metadata) = ipc_message::metadata(&mut input)? else { break };
        let message = Message::parse(&metadata, at)?;
        let body = message.body_len()?;
        limits::BLOCK.check(body, at)?;
        message.check_no_slack(&metadata)?;
        if let Some(dictionary) = message.header.header_as_dictionary_batch() {
            message.read_dictionary(&columns.schema, input.take(body)?, &mut dictionaries)?;
            let role = Some((dictionary.id(), !dictionary.isDelta()));
            detail.dictionaries.push(Dictionary { message: at..input.at(), role });
            continue;
        }
        if message.header.header_type() != MessageHeader::RecordBatch {
            return Err(damaged(at, "a message is neither a record batch nor a dictionary"));
        }
        let Some(block) = block(&columns, &message, at..input.at())? else {
            input.skip(body)?;
            continue;
        };
        if body < WORTH_A_HOP {
            input.read_through();
            reading_through = true;
        }
        if reading_through {
            limits::LISTED.check(row + block.rows, at)?;
            let batch = message.read_batch(&columns, input.take(body)?, &dictionaries)?;
            rows::each(&batch, &columns.order, at, &mut |payload| {
                keep(row, payload);
                row += 1;
                Ok(())
            })?;
        } else {
            input.skip(body)?;
            row += block.rows;
        }
        blocks.push(block);
    }
    if !input.is_done()? {
        return Err(damaged(input.at(), "data follows the stream's end mark"));
    }
    finish(blocks, &detail, &columns)
}

/// Whether a dictionary's values refer to another dictionary.
fn nests_dictionaries(data_type: &DataType, within_one: bool) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => within_one || nests_dictionaries(values, true),
        other => children(other).any(|child| nests_dictionaries(child, within_one)),
    }
}

impl IpcBatches {
    fn read_columns(&self, reading: &Reading, shard: &dyn ShardBytes) -> Result<Projection> {
        let (at, bytes) = (self.schema.start, read_metadata(shard, &self.schema)?);
        let schema = match self.is_file {
            true => guarded(at, || arrow_ipc::root_as_footer(&bytes))?.schema(),
            false => Message::split(&bytes, at)?.0.header.header_as_schema(),
        };
        project(schema, reading, at)
    }

    /// The dictionary messages in force for the batch at `at`, in order.
    fn in_force(&self, columns: &Projection, at: u64) -> Vec<Range<u64>> {
        let nested =
            columns.schema.fields().iter().any(|it| nests_dictionaries(it.data_type(), false));
        let (mut needed, mut complete) = (Vec::new(), Vec::new());
        for Dictionary { message, role } in self.dictionaries.iter().rev() {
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
        let columns = get_or_load(&self.columns, || self.read_columns(reading, shard))?;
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
        rows::each(&batch, &columns.order, at, emit)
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
