//! Reads that go on although nobody waits for them. They end with their dataset.

use std::sync::{Arc, Mutex};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    fetch::{Fetcher, Flight},
    sync::{Lock, runtime, unblock},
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

    pub fn carry_on(&self, flight: Flight) {
        self.spawn(async move { drop(flight.stored().await) });
    }

    pub fn prefetch(&self, fetcher: Arc<Fetcher>, indices: Vec<u64>) {
        let (room, first) = (self.room.clone(), fetcher.priorities(indices.len() as u64));
        self.spawn(async move {
            let looking = fetcher.clone();
            let missing = unblock(move || {
                (first..)
                    .zip(indices)
                    .filter(|&(_, index)| looking.resident(index).is_none())
                    .collect()
            });
            let missing: Vec<(u64, u64)> = missing.await.unwrap_or_default();
            let mut flights = FuturesUnordered::new();
            for (priority, index) in missing {
                let units = fetcher.size(index).div_ceil(UNIT).clamp(1, UNITS.into()) as u32;
                let mut wait = std::pin::pin!(room.acquire_many(units));
                let share = loop {
                    tokio::select! {
                        share = &mut wait => break share,
                        Some(()) = flights.next() => {}
                    }
                };
                let Ok((flight, _)) = fetcher.fly(index, priority) else { return };
                flight.mark_awaited();
                flights.push(async move { drop((flight.stored().await, share)) });
            }
            flights.collect::<()>().await;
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
