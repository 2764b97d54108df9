//! A quarter of an hour under every kind of fault, in a cache with room for half the data.
//!
//! It passes if, from the second five minutes to the third, peak memory grows by at most a tenth,
//! and peak threads and descriptors by at most a quarter.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use crate::{
    probe,
    support::proxy::{Faults, Proxy},
    table::{Goal, Row, Unit},
    workload::{self, SIZE, STEP},
};

const SAMPLES: u64 = 1000;
const BATCH: usize = 4;
const MINUTES: f64 = 15.0;
/// The store's weather changes this often, and goes round in a minute.
const SPELL: Duration = Duration::from_secs(5);
const SPELLS: u64 = 12;
/// The dataset is opened anew after this many epochs.
const EPOCHS: u64 = 3;

pub fn run(_seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    let proxy = Proxy::start(store.address(), 0, weather(0));
    let runs: [[f64; 8]; 1] = thread::scope(|scope| {
        let ((_soaking, done), proxy) = (mpsc::channel::<()>(), &proxy);
        scope.spawn(move || {
            (1..)
                .take_while(|_| done.recv_timeout(SPELL) == Err(RecvTimeoutError::Timeout))
                .for_each(|spell| proxy.set(weather(spell)))
        });
        [probe::in_child(&["soak", &proxy.endpoint()])]
    });
    let flat = |measure, unit, at: usize, slack: f64| {
        let goal = Goal::AtMost(runs[0][at] * slack);
        Row::new(format!("{measure}, the peak in the last third"), unit, goal, &runs, |r| r[at + 1])
            .beside("in the second third", &runs, |r| r[at])
    };
    vec![
        flat("private memory", Unit::MiB, 0, 1.1),
        // These come and go with the reads in flight.
        flat("threads", Unit::Count, 2, 1.25),
        flat("descriptors", Unit::Count, 4, 1.25),
        Row::new("samples served and checked", Unit::Count, Goal::None, &runs, |r| r[6]),
        Row::new("swapped or replaced", Unit::Count, Goal::None, &runs, |r| r[7]),
    ]
}

fn weather(spell: u64) -> Faults {
    Faults {
        throttle_share: if spell % SPELLS == 9 { 0.3 } else { 0.01 },
        cut_share: 0.01,
        slow_keys: (0..SAMPLES).step_by(100).map(workload::key).collect(),
        slowdown: if spell % SPELLS == 3 { 20.0 } else { 1.0 },
        silent: spell % SPELLS == 6,
        ..workload::tail()
    }
}

/// A child's job: the peaks of memory, threads and descriptors in the second and the last third,
/// then the samples served and those that were late.
pub fn soak(arguments: &[&str]) -> Vec<f64> {
    let minutes = std::env::var("TAILCUT_SOAK_MINUTES").map_or(MINUTES, |it| it.parse().unwrap());
    let (third, began) = (Duration::from_secs_f64(minutes * 20.0), Instant::now());
    let scratch = TempDir::new().unwrap();
    let cache = workload::cache_at(&scratch.path().join("cache"), arguments[0]);
    let cache = cache.capacity(SAMPLES * SIZE as u64 / 2).open().unwrap();
    let (mut peaks, mut served, mut late) = ([[0; 3]; 3], 0u64, 0);
    'soak: for seed in 0.. {
        let data = cache.dataset(workload::root()).open().unwrap();
        let loader = data.loader().seed(seed).batch_size(BATCH).window(128).max_replace(0.005);
        let mut loader = loader.ledger(scratch.path().join("ledger")).build().unwrap();
        for epoch in 0..EPOCHS {
            for batch in loader.epoch(epoch) {
                let now = began.elapsed().div_duration_f64(third) as usize;
                let Some(peaks) = peaks.get_mut(now) else { break 'soak };
                let batch = batch.unwrap();
                batch.iter().for_each(workload::check);
                served += batch.len() as u64;
                cache.put((served % 1000).to_le_bytes(), batch[0].data().slice(..100)).unwrap();
                let readings = [probe::private_memory(), entries("task"), entries("fd")];
                peaks.iter_mut().zip(readings).for_each(|(peak, now)| *peak = now.max(*peak));
                thread::sleep(STEP);
            }
            late += loader.stats().swapped + loader.stats().replaced;
        }
        if seed % 4 == 3 {
            cache.evict(workload::root()).unwrap();
        }
    }
    cache.close();
    let peaks = (0..3).flat_map(|gauge| [peaks[1][gauge], peaks[2][gauge]]);
    peaks.chain([served, late]).map(|figure| figure as f64).collect()
}

fn entries(folder: &str) -> u64 {
    fs::read_dir(format!("/proc/self/{folder}")).unwrap().count() as u64
}
