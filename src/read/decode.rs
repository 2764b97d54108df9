//! The part of a task that decodes blocks.

use std::{
    sync::{Arc, Mutex, Weak, atomic::Ordering},
    time::Duration,
};

use bytes::Bytes;

use super::{shard_reader::ShardReader, task::ReadTask};
use crate::{
    Error, ErrorKind, Result,
    disk::Stored,
    format::stored::shard_map::Extent,
    store::limiter::Permit,
    sys::{self, Claim, Lock},
};

/// How long a decoder waits for a loader to catch up with it, and how often it looks.
const MAX_PAUSE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(5);
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// When the cache is being filled, many blocks are read at once and nobody waits for one. Up to this
/// size each is then one request, whose parts need not be copied together.
const WHOLE_BYTES: u64 = 16 << 20;

impl ReadTask {
    /// Decoders block on their reads, so each has a thread. The permit bounds their number.
    pub(super) fn decode_apart(self, permit: Permit, claim: Option<Claim>) {
        self.waiters.list.locked().detached = true;
        let read_task = Arc::new(self);
        let (decoding, permit) = (read_task.clone(), Arc::new(Mutex::new(Some(permit))));
        if !read_task.asker.fills_cache {
            tokio::spawn(leave_if_stuck(Arc::downgrade(&read_task), Arc::downgrade(&permit)));
        }
        let spawned = std::thread::Builder::new().name("tailcut-decode".into()).spawn(move || {
            if let Err(error) = decoding.decode(claim) {
                decoding.fail_anew(&error);
            }
            drop(permit);
        });
        if let Err(error) = spawned {
            read_task.fail_anew(&Error::io("cannot start a thread to decode a block", &error));
        }
    }

    fn decode(&self, mut claim: Option<Claim>) -> Result<()> {
        let (fetcher, spot) = (&self.fetcher, self.fetcher.spot(self.span.samples.start)?);
        let stored = self.span.kind.stored_bytes().unwrap_or(0);
        let _memory = fetcher.decoding.force(stored);
        let decoder = fetcher.decoder(&spot)?;
        let all_columns =
            fetcher.manifest.reading().is_some_and(|reading| reading.columns.is_none());
        let mut remote =
            ShardReader::new(&fetcher.store, &spot.entry, self.needed_at, &fetcher.abandoned);
        remote.watch = Some(self.waiters.watch.clone());
        if all_columns && self.joinable.len() > 1 {
            remote.to_come = stored;
        }
        if self.asker.fills_cache && stored <= WHOLE_BYTES {
            remote.part_bytes = 2 * WHOLE_BYTES;
        }
        let mut going = true;
        for &first in &self.joinable {
            let row = spot.row + (first - self.span.samples.start);
            let Some(Extent::Block { block, .. }) = spot.map.and_then(|map| map.extent(row)) else {
                return Err(fetcher.no_sample(first));
            };
            let mut placed = 0;
            let mut take = |row, payload| {
                // A second try at the block passes the rows of the first.
                if row < placed {
                    return true;
                }
                placed = row + 1;
                let useful =
                    self.place(first + row, payload, remote.all_came_from_group(), &mut claim);
                self.waiters.watch.moved();
                going = !fetcher.abandoned.load(Ordering::Relaxed)
                    && (useful || !self.close_if_empty());
                going
            };
            match remote.parse(|| decoder.decode_block(&block, &remote, &mut take)) {
                // The blocks that only shared its read may be sound.
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    self.fail_below(first + block.rows, &error)
                }
                other => other?,
            }
            if !going {
                break;
            }
        }
        Ok(())
    }

    /// Puts a row where it will be found, and says whether that pushed out nothing as useful.
    fn place(
        &self,
        index: u64,
        payload: Bytes,
        from_group: bool,
        claim: &mut Option<Claim>,
    ) -> bool {
        let stored = {
            let _writing = self.fetcher.writing.blocking_read();
            self.writing(|| self.keep(index, "", &payload, from_group))
        };
        // The node's own rows may lie behind another's.
        let useful = matches!(stored, Stored::Kept)
            || self.fetcher.shares.is_foreign(index)
            || self.is_taken(index, &payload, claim)
            || self.writing(|| self.fetcher.set_aside(index, &payload));
        self.writing(|| self.pass(index, payload, stored, sys::now()));
        useful
    }

    fn writing<T>(&self, write: impl FnOnce() -> T) -> T {
        self.is_writing.store(true, Ordering::Relaxed);
        let written = write();
        self.is_writing.store(false, Ordering::Relaxed);
        written
    }

    /// Whether a pending read takes this row. A decoder that has run out of room ahead of a loader waits
    /// for it: going on would push out the rows that it needs next, and it would read them again.
    fn is_taken(&self, index: u64, payload: &Bytes, claim: &mut Option<Claim>) -> bool {
        let (fetcher, began) = (&self.fetcher, sys::now());
        loop {
            let list = self.waiters.list.locked();
            if let Some((&wanted, _)) =
                list.waiting.range(index..).find(|(_, pending)| pending.strong_count() > 0)
            {
                return wanted == index;
            }
            drop(list);
            let worth_waiting = fetcher.feeds_a_loader()
                && !fetcher.decoders.update(|limiter| limiter.has_queued_reads())
                && sys::now() - began < MAX_PAUSE;
            if !worth_waiting || fetcher.memory.locked().has_room(payload.len() as u64) {
                return false;
            }
            // Other processes would wait in vain, since the rest does not reach the cache.
            *claim = None;
            std::thread::sleep(POLL);
        }
    }
}

/// A decoder that hangs in a write is left behind. Its samples time out, and so are asked of another.
async fn leave_if_stuck(task: Weak<ReadTask>, permit: Weak<Mutex<Option<Permit>>>) {
    let mut stuck_at = None;
    loop {
        tokio::time::sleep(LOOK_AGAIN).await;
        let Some(task) = task.upgrade() else { return };
        let refusal =
            task.fetcher.disk.write_refusal().filter(|_| task.is_writing.load(Ordering::Relaxed));
        let at = refusal.as_ref().map(|_| task.waiters.list.locked().next);
        if let Some(why) = refusal.filter(|_| stuck_at == at) {
            permit.upgrade().inspect(|permit| *permit.locked() = None);
            return task.fail_below(u64::MAX, &Error::new(ErrorKind::Timeout, why));
        }
        stuck_at = at;
    }
}
