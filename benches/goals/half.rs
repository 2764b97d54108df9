//! The cache has room for half the data, and the third epoch is measured.

use std::{num::NonZeroUsize, thread, time::Duration};

use lru::LruCache;
use tailcut::{LoaderBuilder, OnLate, blocking::Loader};

use crate::{
    probe,
    support::store::Store,
    table::{Goal, Row, Unit},
    workload::{self, Rig, SAMPLES, SIZE, STEP, each_seed},
};

const EPOCHS: u64 = 3;
const GIB: u64 = (1 << 30) / SIZE as u64;

struct Half {
    /// In the last epoch, as the loader counts them.
    hits: f64,
    /// In all epochs but the first, as the store saw them. It cannot tell those epochs apart,
    /// since the loader reads ahead from one into the next.
    spared: f64,
    /// What a least-recently-used cache with no overhead hits in the last epoch of the same order.
    lru: f64,
    /// The most that the folder was seen to take up, over the capacity.
    fullest: f64,
}

pub fn run(seeds: u64) -> Vec<Row> {
    // Hits do not depend on the step, and at this size steps would take five minutes a seed.
    let store = workload::store(GIB, SIZE);
    let large = each_seed(seeds, 1, |seed| train(&store, GIB, seed, Duration::ZERO, |all| all));
    let store = workload::store(SAMPLES, SIZE);
    let small = each_seed(seeds, 5, |seed| train(&store, SAMPLES, seed, STEP, |l| l.window(128)));

    let cases = [("1 GiB, no step", 0.45, large), ("100 MiB, `--window 128`", 0.40, small)];
    let rows = cases.into_iter().flat_map(|(case, least, runs)| {
        let row = |measure, goal, figure: fn(&Half) -> f64| {
            Row::new(format!("{measure}, {case}"), Unit::Ratio, goal, &runs, figure)
        };
        [
            row("hit rate", Goal::AtLeast(least), |run| run.hits).beside(
                "LRU, simulated",
                &runs,
                |run| run.lru,
            ),
            row("reads that the store was spared", Goal::AtLeast(least), |run| run.spared),
            row("`du` over the capacity", Goal::NeverOver(1.0), |run| run.fullest),
        ]
    });
    rows.collect()
}

fn train(
    store: &Store,
    samples: u64,
    seed: u64,
    step: Duration,
    options: impl FnOnce(LoaderBuilder<Loader>) -> LoaderBuilder<Loader>,
) -> Half {
    let capacity = samples * SIZE as u64 / 2;
    let rig = Rig::with(store, seed, workload::healthy(), |cache| cache.capacity(capacity));
    // No stand-in may pass for a read that was spared.
    let mut loader = options(rig.loader().epochs(EPOCHS).on_late(OnLate::Wait)).build().unwrap();
    let mut lru = LruCache::new(NonZeroUsize::new(samples as usize / 2).unwrap());
    let (mut lru_hits, mut hedges, folder) = (0, 0, rig.folder());
    let fullest = probe::peak(
        || probe::disk_use(&folder),
        || {
            for epoch in 0..EPOCHS {
                lru_hits = 0;
                for batch in loader.epoch(epoch) {
                    for sample in batch.unwrap() {
                        lru_hits += u64::from(lru.put(sample.index(), ()).is_some());
                    }
                    thread::sleep(step);
                }
                hedges += loader.stats().hedges;
            }
            futures::executor::block_on(rig.data.cache().close());
        },
    );
    let read_again = (rig.proxy.gets() - hedges).saturating_sub(samples);
    Half {
        hits: loader.stats().hits as f64 / samples as f64,
        spared: 1.0 - read_again as f64 / ((EPOCHS - 1) * samples) as f64,
        lru: lru_hits as f64 / samples as f64,
        fullest: fullest as f64 / capacity as f64,
    }
}
