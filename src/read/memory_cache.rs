//! Samples held in memory, up to a bound.

use bytes::Bytes;
use lru::LruCache;

/// What an entry takes beside its bytes.
const OVERHEAD: u64 = 128;

pub(crate) struct MemoryCache {
    samples: LruCache<u64, Bytes>,
    bytes: u64,
    limit: u64,
}

impl MemoryCache {
    pub fn new(limit: u64) -> Self {
        Self { samples: LruCache::unbounded(), bytes: 0, limit }
    }

    pub fn put(&mut self, index: u64, bytes: Bytes) {
        if bytes.len() as u64 > self.limit {
            return;
        }
        self.bytes += bytes.len() as u64;
        self.bytes -= self.samples.put(index, bytes).map_or(0, |old| old.len() as u64);
        while self.used() > self.limit {
            self.bytes -= self.samples.pop_lru().map_or(0, |(_, old)| old.len() as u64);
        }
    }

    /// Whether this many bytes fit without anything leaving.
    pub fn has_room(&self, bytes: u64) -> bool {
        self.used() + bytes + OVERHEAD <= self.limit
    }

    fn used(&self) -> u64 {
        self.bytes + self.samples.len() as u64 * OVERHEAD
    }

    pub fn peek(&self, index: u64) -> Option<&Bytes> {
        self.samples.peek(&index)
    }

    pub fn take(&mut self, index: u64) -> Option<Bytes> {
        self.samples.pop(&index).inspect(|bytes| self.bytes -= bytes.len() as u64)
    }
}
