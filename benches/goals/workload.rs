//! The workload that the goals are stated for, and an accelerator that sleeps.

use std::{
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use tailcut::{
    CacheBuilder, LoaderBuilder, OnLate, Sample,
    blocking::{Cache, Dataset, Loader},
};
use tempfile::TempDir;

use crate::support::{
    self, BUCKET,
    proxy::{Faults, Proxy, millis},
    store::Store,
};

pub const SAMPLES: u64 = 6400;
pub const SIZE: usize = 16 << 10;
pub const BATCH: usize = 32;
pub const STEP: Duration = Duration::from_millis(50);
/// What [`Rig::plain`] is called in the table.
pub const PLAIN: &str = "prefetch alone, window 256";
/// A run is busiest while its first window fills, so runs that share the machine start apart.
const STAGGER: Duration = Duration::from_secs(2);

pub fn key(index: u64) -> String {
    format!("train/{index:06}")
}

pub fn root() -> String {
    format!("s3://{BUCKET}/train")
}

pub fn store(samples: u64, size: usize) -> Store {
    let store = Store::start();
    (0..samples).map(key).for_each(|key| store.put(&key, support::bytes_of(&key, size)));
    store
}

pub fn check(sample: &Sample) {
    let expected = support::bytes_of(&key(sample.index()), sample.data().len());
    assert!(*sample.data() == expected, "{} has the wrong bytes", sample.key());
}

pub fn healthy() -> Faults {
    Faults { latency: millis(30..50), ..Faults::default() }
}

/// S3's usual latencies, and twice the bandwidth that a job with this step needs.
pub fn usual(step: Duration) -> Faults {
    let link = 2.0 * (BATCH * SIZE) as f64 / step.as_secs_f64();
    Faults { usual_latency: true, link: Some(link as u64), ..Faults::default() }
}

pub fn tail() -> Faults {
    Faults { stall_share: 0.01, stall: millis(1000..2000), ..healthy() }
}

/// A cache that talks to `endpoint` and nothing else, with made-up credentials.
pub fn cache_at(folder: &Path, endpoint: &str) -> CacheBuilder<Cache> {
    (support::variables(endpoint).into_iter())
        .fold(Cache::builder(folder), |cache, (name, value)| cache.store_option(name, value))
}

/// Calls `run` with each seed, for runs that mostly sleep `at_once` at a time.
pub fn each_seed<T: Send>(seeds: u64, at_once: u32, run: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let (next, results) = (AtomicU64::new(0), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for lane in 0..at_once.min(seeds as u32) {
            let (next, results, run) = (&next, &results, &run);
            scope.spawn(move || {
                thread::sleep(STAGGER * lane);
                while let Some(seed) =
                    Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&seed| seed < seeds)
                {
                    let result = run(seed);
                    results.lock().unwrap().push(result);
                }
            });
        }
    });
    results.into_inner().unwrap()
}

/// A dataset opened through a proxy and a cold cache of its own.
pub struct Rig {
    pub data: Dataset,
    pub proxy: Proxy,
    seed: u64,
    scratch: TempDir,
}

impl Rig {
    pub fn new(store: &Store, seed: u64, faults: Faults) -> Self {
        Self::with(store, seed, faults, |cache| cache)
    }

    pub fn unhedged(store: &Store, seed: u64, faults: Faults) -> Self {
        Self::with(store, seed, faults, |cache| cache.hedge_budget(0.0))
    }

    pub fn with(
        store: &Store,
        seed: u64,
        faults: Faults,
        options: impl FnOnce(CacheBuilder<Cache>) -> CacheBuilder<Cache>,
    ) -> Self {
        let (proxy, scratch) =
            (Proxy::start(store.address(), seed, faults), TempDir::new().unwrap());
        let cache = options(cache_at(&scratch.path().join("cache"), &proxy.endpoint()));
        let data = cache.open().unwrap().dataset(root()).open().unwrap();
        assert!(data.cache().path().is_some(), "the cache folder cannot be used");
        Self { data, proxy, seed, scratch }
    }

    /// One epoch as a usual loader reads it: ahead and in order, and no more than that.
    pub fn plain(store: &Store, seed: u64, faults: Faults) -> Epoch {
        let rig = Self::unhedged(store, seed, faults);
        rig.train(rig.loader().on_late(OnLate::Wait).window(256).lookahead(Duration::ZERO))
    }

    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join("cache")
    }

    /// Closes the cache and opens it again, as the next job would.
    pub fn reopen(&mut self, options: impl FnOnce(CacheBuilder<Cache>) -> CacheBuilder<Cache>) {
        futures::executor::block_on(self.data.cache().close());
        let cache = options(cache_at(&self.folder(), &self.proxy.endpoint()));
        self.data = cache.open().unwrap().dataset(root()).open().unwrap();
    }

    pub fn loader(&self) -> LoaderBuilder<Loader> {
        self.data.loader().seed(self.seed).batch_size(BATCH).epochs(1)
    }

    /// Trains for one epoch, and checks every byte afterwards.
    pub fn train(&self, loader: LoaderBuilder<Loader>) -> Epoch {
        let listed = self.proxy.counts().last_listing.unwrap();
        let (mut first, mut stepping, mut served) = (None, Duration::ZERO, Vec::new());
        let mut last = listed;
        for batch in loader.build().unwrap().epoch(0) {
            first.get_or_insert_with(Instant::now);
            served.extend(batch.unwrap());
            let began = Instant::now();
            thread::sleep(STEP);
            last = Instant::now();
            stepping += last - began;
        }
        let (first, samples) = (first.unwrap(), self.data.len());
        assert_eq!(served.len() as u64, samples);
        let mut missed = vec![true; served.len()];
        for sample in &served {
            check(sample);
            missed[sample.index() as usize] = false;
        }
        Epoch {
            utilisation: stepping.div_duration_f64(last - first),
            first_batch: (first - listed).as_secs_f64(),
            extra_requests: self.proxy.gets() as f64 / samples as f64 - 1.0,
            missed: (0..samples).filter(|&index| missed[index as usize]).collect(),
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        futures::executor::block_on(self.data.cache().close());
    }
}

pub struct Epoch {
    /// Time spent in steps, over the time from the first batch on.
    pub utilisation: f64,
    /// Seconds from the request for the listing's last page.
    pub first_batch: f64,
    /// As the proxy counted them, beyond one for each sample.
    pub extra_requests: f64,
    /// Samples that were never served.
    pub missed: Vec<u64>,
}
