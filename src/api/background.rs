//! Reads that go on although nobody waits for them. They end with their dataset.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    read::{Fetcher, PendingRead},
    sys::{Lock, runtime, unblock},
};

/// Late reads and calls of `prefetch` that are kept going. Any more are dropped.
const MAX_TASKS: usize = 4096;
/// Reads ahead in flight are bounded in these units: to 256 MiB, and to 4,096 reads.
const UNIT: u64 = 64 << 10;
const UNITS: u32 = 4096;

pub(super) struct Background {
    tasks: Mutex<JoinSet<()>>,
    room: Arc<Semaphore>,
}

impl Background {
    pub fn new() -> Self {
        Self { tasks: Mutex::default(), room: Arc::new(Semaphore::new(UNITS as usize)) }
    }

    pub fn finish_in_background(&self, pending: PendingRead) {
        self.spawn(async move { drop(pending.stored().await) });
    }

    pub fn prefetch(&self, fetcher: Arc<Fetcher>, indices: Vec<u64>) {
        let (room, first) = (self.room.clone(), crate::sys::now());
        self.spawn(async move {
            let looking = fetcher.clone();
            let missing = unblock(move || {
                indices
                    .into_iter()
                    .zip(std::iter::repeat(first))
                    .filter(|&(index, _)| looking.resident(index).is_none())
                    .collect()
            });
            let missing: Vec<(u64, Duration)> = missing.await.unwrap_or_default();
            let mut reads = FuturesUnordered::new();
            let mut rest = &missing[..];
            while !rest.is_empty() {
                // A part at a time, so that neighbours in a shard share a read.
                let (mut count, mut units) = (0, 0);
                while count < rest.len() && units < UNITS / 8 {
                    units += fetcher.size(rest[count].0).div_ceil(UNIT).clamp(1, (UNITS / 2).into())
                        as u32;
                    count += 1;
                }
                let mut wait = std::pin::pin!(room.acquire_many(units));
                let share = loop {
                    tokio::select! {
                        share = &mut wait => break Arc::new(share),
                        Some(()) = reads.next() => {}
                    }
                };
                for (pending, _) in fetcher.start_reads(&rest[..count], None).unwrap_or_default() {
                    pending.mark_awaited();
                    let share = share.clone();
                    reads.push(async move { drop((pending.stored().await, share)) });
                }
                rest = &rest[count..];
            }
            reads.collect::<()>().await;
        });
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.locked();
        while tasks.try_join_next().is_some() {}
        if let Some(runtime) = runtime().ok().filter(|_| tasks.len() < MAX_TASKS) {
            tasks.spawn_on(task, runtime.handle());
        }
    }
}
