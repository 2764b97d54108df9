//! A store with injected latency, chance stalls, samples that are always slow and an outage.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use tailcut::{
    Content, Object, Request, Result, Source,
    internal::{Lock, Random},
};

use super::data::DemoData;

/// Stalls are drawn in parts of this many.
const PARTS: u64 = 1 << 20;

pub struct Stalls {
    pub seed: u64,
    pub latency: Range<Duration>,
    /// The share of requests that take `stall` in place of `latency`.
    pub stall_share: f64,
    pub stall: Range<Duration>,
    /// The samples whose every request takes `slow`.
    pub slow_samples: HashSet<u64>,
    pub slow: Duration,
    /// From the first request on. Nothing is answered meanwhile.
    pub outage: Range<Duration>,
}

impl Stalls {
    /// A function of its arguments, so that every row of the table meets the same stalls.
    fn delay(&self, index: u64, attempt: u64) -> Duration {
        if self.slow_samples.contains(&index) {
            return self.slow;
        }
        let mut random = Random::new("demo stalls", &[self.seed, index, attempt]);
        let mut share = || random.below(PARTS) as f64 / PARTS as f64;
        let range = if share() < self.stall_share { &self.stall } else { &self.latency };
        range.start + (range.end - range.start).mul_f64(share())
    }
}

/// Requests as the store saw them.
#[derive(Default, serde::Serialize)]
pub struct Requests {
    pub requests: u64,
    /// Those for a sample that had been asked for before.
    pub extra_requests: u64,
}

#[derive(Default)]
struct Seen {
    attempts: HashMap<u64, u64>,
    counts: Requests,
    began: Option<Instant>,
}

/// Clones share their counts.
#[derive(Clone)]
pub struct StallingStore {
    data: Arc<DemoData>,
    stalls: Arc<Stalls>,
    has_outage: bool,
    seen: Arc<Mutex<Seen>>,
}

impl StallingStore {
    pub fn new(data: Arc<DemoData>, stalls: Arc<Stalls>, has_outage: bool) -> Self {
        Self { data, stalls, has_outage, seen: Arc::default() }
    }

    /// The requests since this was last asked.
    pub fn take_requests(&self) -> Requests {
        std::mem::take(&mut self.seen.locked().counts)
    }

    fn delay(&self, key: &str) -> Duration {
        let index = self.data.objects.partition_point(|object| object.key.as_str() < key) as u64;
        let mut seen = self.seen.locked();
        let attempt = *seen.attempts.entry(index).and_modify(|before| *before += 1).or_default();
        seen.counts.requests += 1;
        seen.counts.extra_requests += u64::from(attempt > 0);
        let (delay, outage) = (self.stalls.delay(index, attempt), &self.stalls.outage);
        let now = seen.began.get_or_insert_with(Instant::now).elapsed();
        if self.has_outage && outage.contains(&(now + delay)) { outage.end - now } else { delay }
    }
}

impl Source for StallingStore {
    fn name(&self) -> &str {
        &self.data.name
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        stream::iter(self.data.objects.iter().cloned().map(Ok)).boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            // The real read counts towards the delay, so a fast store takes just what was injected.
            let delay = tokio::time::sleep(self.delay(&request.key));
            let content = self.data.read(request).await?;
            delay.await;
            Ok(content)
        })
    }
}
