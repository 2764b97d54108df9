//! Samples held in memory, up to a bound. The least recently put are evicted.

use std::sync::Arc;

use bytes::Bytes;
use lru::LruCache;

use crate::sys::{Quota, Reservation};

/// What an entry takes beside its bytes.
const OVERHEAD: u64 = 128;

pub(crate) struct MemoryCache {
    samples: LruCache<u64, (Bytes, Reservation)>,
    quota: Arc<Quota>,
}

impl MemoryCache {
    pub fn new(limit: u64) -> Self {
        Self { samples: LruCache::unbounded(), quota: Quota::new(limit) }
    }

    pub fn put(&mut self, index: u64, bytes: Bytes) {
        let size = bytes.len() as u64;
        if size + OVERHEAD <= self.quota.limit() {
            self.samples.pop(&index);
            while !self.has_room(size) && self.samples.pop_lru().is_some() {}
            self.samples.put(index, (bytes, self.quota.force(size + OVERHEAD)));
        }
    }

    /// Whether this many bytes fit without an eviction.
    pub fn has_room(&self, bytes: u64) -> bool {
        bytes + OVERHEAD <= self.quota.limit() && self.quota.has_room(bytes + OVERHEAD)
    }

    pub fn peek(&self, index: u64) -> Option<&Bytes> {
        self.samples.peek(&index).map(|(bytes, _)| bytes)
    }

    pub fn take(&mut self, index: u64) -> Option<Bytes> {
        self.samples.pop(&index).map(|(bytes, _)| bytes)
    }
}
