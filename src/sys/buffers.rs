//! Buffers for large hits, reads and uploads. The allocator hands a batch's memory back to the kernel
//! when it is freed, and touching fresh pages costs as much as the read itself.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    thread::{self, ThreadId},
};

use bytes::Bytes;

use super::{
    memory::{Quota, Reservation},
    process::PerProcess,
};

/// Smaller ones the allocator reuses well.
const SMALLEST: usize = 32 << 10;
/// What is kept while nobody uses it: about a batch of images.
const MAX_IDLE: usize = 64 << 20;

#[derive(Clone, Default, derive_more::Debug)]
#[debug("Buffers")]
pub(crate) struct Buffers(Arc<Mutex<Idle>>);

/// The lock is only ever tried, since a fork may leave it held for good.
struct Idle {
    /// Each with the thread that filled it last.
    by_capacity: BTreeMap<usize, Vec<(ThreadId, Vec<u8>, Reservation)>>,
    quota: Arc<Quota>,
}

impl Default for Idle {
    fn default() -> Self {
        Self { by_capacity: BTreeMap::new(), quota: Quota::new(MAX_IDLE as u64) }
    }
}

#[derive(derive_more::AsRef)]
struct Lent {
    #[as_ref([u8])]
    buffer: Vec<u8>,
    filler: ThreadId,
    home: Weak<Mutex<Idle>>,
}

impl Buffers {
    /// The process's own, for samples and ranges of shards.
    pub fn shared() -> &'static Self {
        static SHARED: PerProcess<Buffers> = PerProcess::new();
        SHARED.get()
    }

    /// An empty buffer with room for `len` bytes, and at most a sixteenth more.
    pub fn take(&self, len: usize) -> Option<Vec<u8>> {
        let mut buffer = Vec::new();
        if !is_pooled(len) {
            return buffer.try_reserve_exact(len).ok().map(|()| buffer);
        }
        let capacity = len.next_multiple_of(1 << (len.ilog2() - 4));
        let idle = self.0.try_lock().ok().and_then(|mut idle| idle.pop(capacity));
        idle.or_else(|| buffer.try_reserve_exact(capacity).ok().map(|()| buffer))
    }

    /// The buffer comes back when the last of its bytes is dropped.
    pub fn lend(&self, buffer: Vec<u8>) -> Bytes {
        if !is_pooled(buffer.len()) {
            return buffer.into();
        }
        let filler = thread::current().id();
        Bytes::from_owner(Lent { buffer, filler, home: Arc::downgrade(&self.0) })
    }
}

fn is_pooled(len: usize) -> bool {
    (SMALLEST..=MAX_IDLE / 4).contains(&len)
}

impl Idle {
    /// This thread's own comes first: another's is in another core's cache, and slower to fill.
    fn pop(&mut self, capacity: usize) -> Option<Vec<u8>> {
        let (buffers, me) = (self.by_capacity.get_mut(&capacity)?, thread::current().id());
        let own = buffers.iter().rposition(|(filler, ..)| *filler == me);
        let at = own.or(buffers.len().checked_sub(1))?;
        Some(buffers.remove(at).1)
    }

    fn push(&mut self, filler: ThreadId, mut buffer: Vec<u8>) {
        buffer.clear();
        let capacity = buffer.capacity();
        // Or sizes that are no longer asked for would keep the room for good.
        while !self.quota.has_room(capacity as u64) {
            let others = self.by_capacity.iter().filter(|(size, _)| **size != capacity);
            let fullest = others.max_by_key(|(size, buffers)| *size * buffers.len());
            if fullest.map(|(&size, _)| size).and_then(|size| self.pop(size)).is_none() {
                return;
            }
        }
        let memory = self.quota.force(capacity as u64);
        self.by_capacity.entry(capacity).or_default().push((filler, buffer, memory));
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade()
            && let Ok(mut idle) = home.try_lock()
        {
            idle.push(self.filler, std::mem::take(&mut self.buffer));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lent(buffers: &Buffers, len: usize) -> Bytes {
        let mut buffer = buffers.take(len).unwrap();
        assert!(buffer.is_empty() && (len..=len + len / 16).contains(&buffer.capacity()));
        buffer.resize(len, 7);
        buffers.lend(buffer)
    }

    #[test]
    fn a_buffer_is_used_again_only_when_its_last_slice_is_gone() {
        let buffers = Buffers::default();
        let slice = lent(&buffers, 100_000).slice(..10);
        let (address, other) = (slice.as_ptr(), lent(&buffers, 100_000));
        assert_ne!(other.as_ptr(), address);
        drop(slice);
        assert_eq!(lent(&buffers, 100_001).as_ptr(), address);
    }

    #[test]
    fn a_thread_takes_its_own_buffer_first_and_then_anothers() {
        let buffers = Buffers::default();
        let own = lent(&buffers, 100_000);
        let other = thread::scope(|scope| scope.spawn(|| lent(&buffers, 100_000)).join().unwrap());
        let addresses = [own.as_ptr(), other.as_ptr()];
        drop((own, other));
        let again = [lent(&buffers, 100_000), lent(&buffers, 100_000)];
        assert_eq!(again.map(|bytes| bytes.as_ptr()), addresses);
    }

    #[test]
    fn idle_buffers_are_bounded_and_make_way_for_another_size() {
        let buffers = Buffers::default();
        for len in [8 << 20, 4 << 20] {
            drop((0..20).map(|_| lent(&buffers, len)).collect::<Vec<_>>());
            let idle = buffers.0.lock().unwrap();
            assert_eq!(
                (idle.quota.used() as usize, idle.by_capacity[&len].len()),
                (MAX_IDLE, MAX_IDLE / len)
            );
        }
    }
}
