//! A shard in a store, for a parser that reads it from a thread of its own.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::StreamExt;

use super::{
    ranges::{RangeReader, ReadFrom},
    through_group::{GroupRead, Received, Via},
};
use crate::{
    Error, ErrorKind, Request, Result,
    format::{shard::ShardBytes, stored::manifest::Entry},
    policy::request::{
        group::Cut,
        merging::{REQUEST_BYTES, split},
    },
    store::{StoreClient, Watch},
    sys::{Buffers, block_on},
};

const READ_AHEAD: usize = 8;
/// Covers the headers between blocks, which their sizes leave out.
const SLACK: u64 = 64 << 10;

pub(crate) struct ShardReader<'a> {
    store: &'a Arc<StoreClient>,
    request: Request,
    len: u64,
    needed_at: Duration,
    abandoned: &'a AtomicBool,
    /// Bytes that will be asked for, block by block, and are better read at once.
    pub(super) to_come: u64,
    /// Requests that it has in flight.
    pub read_ahead: usize,
    /// The most that one of them asks for.
    pub(super) part_bytes: u64,
    pub(super) watch: Option<Arc<Watch>>,
    /// What was last read for that, and where it starts.
    buffer: RefCell<(u64, Bytes)>,
    failure: RefCell<Option<Error>>,
    via: Cell<Via>,
    from_group: Cell<bool>,
}

impl<'a> ShardReader<'a> {
    pub fn new(
        store: &'a Arc<StoreClient>,
        shard: &Entry<'_>,
        needed_at: Duration,
        abandoned: &'a AtomicBool,
    ) -> Self {
        let (request, len) = (Request::of(shard), shard.size.unwrap_or(0));
        Self {
            store,
            request,
            len,
            needed_at,
            abandoned,
            to_come: 0,
            read_ahead: READ_AHEAD,
            part_bytes: REQUEST_BYTES,
            watch: None,
            buffer: RefCell::default(),
            failure: RefCell::default(),
            via: Cell::new(Via::Group),
            from_group: Cell::new(store.group.is_some()),
        }
    }

    /// Whether nothing that was read so far came from the store.
    pub(super) fn all_came_from_group(&self) -> bool {
        self.from_group.get()
    }

    /// Runs a parser of the shard, and again on the primary's bytes if it refused what may have
    /// come from elsewhere. An error is the store's own, or else the parser's under the shard's name.
    pub fn parse<T>(&self, mut parser: impl FnMut() -> Result<T>) -> Result<T> {
        let key = &self.request.key;
        let parsed = parser().or_else(|error| {
            if self.failure.borrow().is_some() || !self.store.doubt(key) {
                return Err(error);
            }
            self.buffer.take();
            self.via.set(Via::StoreAlone);
            parser()
        });
        parsed.map_err(|error| self.failure.take().unwrap_or_else(|| self.store.about(key, &error)))
    }

    /// The ranges' bytes in order, each read in parts, several parts at a time.
    fn parts(&self, ranges: Vec<Range<u64>>) -> impl Iterator<Item = Result<Bytes>> {
        let reader = RangeReader {
            store: self.store.clone(),
            request: self.request.clone(),
            needed_at: self.needed_at,
            watch: self.watch.clone(),
            copies: ReadFrom::WithGroup(GroupRead::new(Cut::Pages(self.len), self.via.get())),
        };
        let most = self.part_bytes;
        let parts = ranges.into_iter().flat_map(move |range| split(range, most)).map(Some);
        let mut parts = Box::pin(reader.read_all(parts, self.read_ahead));
        std::iter::from_fn(move || {
            let part = match self.abandoned.load(Ordering::Relaxed) {
                false => block_on(parts.next())?,
                true => Err(Error::new(
                    ErrorKind::Io,
                    format_args!("the read of {} was given up", self.request.key),
                )),
            };
            let part = part.map(|Received { content, from_group }| {
                self.from_group.set(self.from_group.get() && from_group);
                content.bytes
            });
            Some(part.inspect_err(|error| *self.failure.borrow_mut() = Some(error.clone())))
        })
    }

    fn buffered(&self, range: &Range<u64>) -> Option<Bytes> {
        let (start, bytes) = &*self.buffer.borrow();
        let (from, to) = (range.start.checked_sub(*start)?, range.end.checked_sub(*start)?);
        (from <= to && to <= bytes.len() as u64).then(|| bytes.slice(from as usize..to as usize))
    }
}

impl ShardBytes for ShardReader<'_> {
    fn len(&self) -> u64 {
        self.len
    }

    fn read_all(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if let Some(all) = ranges.iter().map(|range| self.buffered(range)).collect() {
            return Ok(all);
        }
        let mut requests = ranges.to_vec();
        let reads_ahead = ranges.len() == 1 && self.to_come > 0;
        if reads_ahead {
            let Range { start, end } = ranges[0];
            requests[0].end = end.max((start + self.to_come + SLACK).min(self.len));
        }
        let mut parts = self.parts(requests.clone());
        let mut read = Vec::new();
        for range in requests {
            let count = (range.end - range.start).div_ceil(self.part_bytes) as usize;
            let mut pieces = parts.by_ref().take(count).collect::<Result<Vec<_>>>()?;
            read.push(if count == 1 { pieces.remove(0) } else { joined(pieces) });
        }
        if reads_ahead {
            *self.buffer.borrow_mut() = (ranges[0].start, read[0].clone());
            read[0].truncate((ranges[0].end - ranges[0].start) as usize);
        }
        Ok(read)
    }

    fn stream(&self, range: Range<u64>) -> Box<dyn Iterator<Item = Result<Bytes>> + '_> {
        Box::new(self.parts(vec![range]))
    }
}

fn joined(pieces: Vec<Bytes>) -> Bytes {
    let buffers = Buffers::shared();
    let mut whole = buffers.take(pieces.iter().map(Bytes::len).sum()).unwrap_or_default();
    pieces.into_iter().for_each(|piece| whole.extend_from_slice(&piece));
    buffers.lend(whole)
}
