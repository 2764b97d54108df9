//! Shards that the store has just said it lacks, so that it is not asked once for each sample.

use std::{num::NonZeroUsize, sync::Mutex, time::Duration};

use lru::LruCache;

use crate::{Error, store::URGENT, sys::Lock};

/// How long the store's word holds for reading ahead.
const MEMORY: Duration = Duration::from_secs(2);
const MOST: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub(crate) struct MissingShards(Mutex<LruCache<u64, (Duration, Error)>>);

impl MissingShards {
    pub(super) fn new() -> Self {
        Self(Mutex::new(LruCache::new(MOST)))
    }

    pub(super) fn note(&self, object: u64, now: Duration, error: &Error) {
        self.0.locked().put(object, (now, error.clone()));
    }

    /// The error that answers a read which was `asked` for then. A caller who asks again after an
    /// error always reaches the store.
    pub(super) fn lately(
        &self,
        object: u64,
        asked: Duration,
        needed_at: Duration,
    ) -> Option<Error> {
        let holds = if needed_at == URGENT { Duration::ZERO } else { MEMORY };
        let known = self.0.locked();
        known.peek(&object).filter(|(at, _)| asked < *at + holds).map(|(_, error)| error.clone())
    }

    pub fn forget(&self) {
        self.0.locked().clear();
    }
}
