//! Reads that go on although nobody waits for them. They end with their dataset.

use std::sync::{Arc, Mutex};

use tokio::task::JoinSet;

use crate::{
    Result,
    policy::schedule::Window,
    read::{Fetcher, Prefetcher},
    sys::{Lock, Quota, runtime, unblock},
};

/// Late reads and calls of `prefetch` that are kept going. Any more are dropped.
const MAX_TASKS: usize = 4096;
/// What all calls of `prefetch` have in flight. A sample counts as `LEAST_BYTES` at least.
const PREFETCH_BYTES: u64 = 256 << 20;
const LEAST_BYTES: u64 = 64 << 10;
/// One call's part of that. The rest lets the next call begin while its last reads are late.
const WINDOW_BYTES: u64 = PREFETCH_BYTES / 8 * 7;
const WINDOW: Window = Window { samples: WINDOW_BYTES / LEAST_BYTES, bytes: WINDOW_BYTES };

pub(super) struct Background {
    tasks: Mutex<JoinSet<()>>,
    room: Arc<Quota>,
}

impl Background {
    pub fn new() -> Self {
        Self { tasks: Mutex::default(), room: Quota::new(PREFETCH_BYTES) }
    }

    pub fn prefetch(&self, fetcher: Arc<Fetcher>, indices: Vec<u64>) {
        let room = self.room.clone();
        self.spawn(async move { drop(prefetch(fetcher, indices, room).await) });
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.locked();
        while tasks.try_join_next().is_some() {}
        if let Some(runtime) = runtime().ok().filter(|_| tasks.len() < MAX_TASKS) {
            tasks.spawn_on(task, runtime.handle());
        }
    }
}

async fn prefetch(fetcher: Arc<Fetcher>, mut indices: Vec<u64>, room: Arc<Quota>) -> Result<()> {
    let looking = fetcher.clone();
    let find_missing = move || {
        indices.retain(|&index| looking.resident(index).is_none());
        let sizes = indices.iter().map(|&index| looking.size(index).max(LEAST_BYTES));
        (sizes.fold(0, u64::saturating_add), indices)
    };
    let (bytes, missing) = unblock(find_missing).await?;
    let mut reserved = room.take(bytes.min(WINDOW_BYTES)).await;
    let mut reads = Prefetcher::into_cache(&fetcher, missing, WINDOW, true)?;
    while reads.next_stored(None).await?.is_some() {
        if let Some(spare) = reads.driver.spare() {
            reserved.shrink_to(WINDOW_BYTES - spare.bytes.min(spare.samples * LEAST_BYTES));
        }
    }
    Ok(())
}
