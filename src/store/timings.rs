//! How long a store's reads took, for the metrics and until a ledger takes it down.

use std::{
    collections::BTreeMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    format::stored::timings::{Latencies, Reads, SlowRead, micros},
    sys::{Lock, meters},
};

/// The slowest reads that are named each time.
const SLOWEST: usize = 8;
/// A read that has not ended is named only if it is as old as a late one.
const NOTABLE: Duration = Duration::from_millis(100);

pub(crate) struct ReadTimings(Mutex<Counts>, StoreMeters);

/// Those that bear one store's name.
struct StoreMeters {
    reads: meters::Counter,
    bytes: meters::Counter,
    in_flight: meters::Gauge,
}

#[derive(Default)]
struct Counts {
    plain: Latencies,
    rescued: Latencies,
    /// All but the latencies, with the slowest read first.
    reads: Reads,
    /// Keys by the number of their read, so the oldest first.
    under_way: BTreeMap<u64, (String, Instant)>,
    begun: u64,
}

/// One read. Dropping this without an answer notes how slow it was by then.
pub(super) struct Timer<'a> {
    timings: &'a ReadTimings,
    number: u64,
    in_flight: metrics::Gauge,
}

impl ReadTimings {
    pub(super) fn new(store: &str) -> Self {
        let labels = [("dataset", store)];
        let [reads, bytes] =
            [&meters::DATASET_READS, &meters::DATASET_READ_BYTES].map(|it| it.with(&labels));
        Self(
            Mutex::default(),
            StoreMeters { reads, bytes, in_flight: meters::IN_FLIGHT.with(&labels) },
        )
    }

    pub(super) fn timer(&self, key: &str) -> Timer<'_> {
        let (read, mut counts) = ((key.to_owned(), Instant::now()), self.0.locked());
        counts.begun += 1;
        let number = counts.begun;
        counts.under_way.insert(number, read);
        let in_flight = self.1.in_flight.handle();
        in_flight.increment(1);
        Timer { timings: self, number, in_flight }
    }

    /// What has happened since this was last called, if anything has.
    pub fn take(&self, rank: u64) -> Option<Reads> {
        let mut counts = self.0.locked();
        let oldest: Vec<_> = counts.under_way.values().take(SLOWEST).cloned().collect();
        for (key, began) in oldest {
            counts.rank(key, began.elapsed(), false);
        }
        let reads = Reads {
            rank,
            plain_us: std::mem::take(&mut counts.plain).pairs(),
            rescued_us: std::mem::take(&mut counts.rescued).pairs(),
            ..std::mem::take(&mut counts.reads)
        };
        (reads != Reads { rank, ..Reads::default() }).then_some(reads)
    }
}

impl Counts {
    fn rank(&mut self, key: String, took: Duration, answered: bool) {
        let us = micros(took);
        let place = self.reads.slowest.partition_point(|read| read.us >= us);
        if place < SLOWEST && (answered || took >= NOTABLE) {
            self.reads.slowest.insert(place, SlowRead { key, us, answered });
            self.reads.slowest.truncate(SLOWEST);
        }
    }
}

impl Timer<'_> {
    pub fn sent(&self, attempt: u32, hedge: bool) {
        if hedge {
            self.timings.0.locked().reads.hedges += 1;
            meters::HEDGES.add(1);
        } else if attempt > 0 {
            meters::RETRIES.add(1);
        }
    }

    /// `rescued` says that the answer was a hedge's.
    pub fn answered(&self, rescued: bool, bytes: usize) {
        let mut counts = self.timings.0.locked();
        let Some((key, began)) = counts.under_way.remove(&self.number) else { return };
        let took = began.elapsed();
        let latencies = if rescued { &mut counts.rescued } else { &mut counts.plain };
        latencies.add(micros(took), 1);
        counts.rank(key, took, true);
        drop(counts);
        meters::STORE_READS.add(1);
        meters::STORE_BYTES.add(bytes as u64);
        self.timings.1.reads.add(1);
        self.timings.1.bytes.add(bytes as u64);
        meters::HEDGES_WON.add(rescued.into());
        meters::READ.record(took);
    }

    /// Passes the error on.
    pub fn failed<E>(&self, error: E) -> E {
        self.timings.0.locked().reads.failed += 1;
        meters::STORE_FAILURES.add(1);
        error
    }
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.in_flight.decrement(1);
        let mut counts = self.timings.0.locked();
        if let Some((key, began)) = counts.under_way.remove(&self.number) {
            counts.rank(key, began.elapsed(), false);
        }
    }
}
