//! The store is down for a minute, three minutes into a run that keeps its exact order.
//!
//! It has S3's usual latencies and twice the bandwidth that the job needs. Under even seeds it
//! answers 500, and under odd ones nothing. The cache of a tenth is full before the run begins.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use tailcut::{Bytes, OnLate};
use tempfile::TempDir;

use crate::{
    probe,
    support::{
        proxy::{Faults, Proxy},
        store::Store,
    },
    table::{Goal, Row, Unit},
    workload::{self, BATCH, SIZE, each_seed},
};

const SAMPLES: u64 = 1_000_000;
const STEP: Duration = Duration::from_millis(100);
const OUTAGE: [Duration; 2] = [Duration::from_secs(180), Duration::from_secs(240)];
const STEPS: usize = 2600;
const BYTES: u64 = SAMPLES * SIZE as u64;
/// Each with its cache's size and its lookahead in seconds, or none.
const CASES: [(u64, &str); 3] = [(2 * BYTES, ""), (BYTES / 10, ""), (BYTES / 10, "0")];

pub fn run(seeds: u64) -> Vec<Row> {
    let (store, bytes) = (Store::start(), Bytes::from(vec![7; SIZE]));
    (0..SAMPLES).for_each(|index| store.put(workload::key(index), bytes.clone()));
    let runs = each_seed(seeds, 2, |seed| {
        thread::scope(|scope| {
            let store = &store;
            CASES
                .map(|case| scope.spawn(move || ride(store, seed, case)))
                .map(|it| it.join().unwrap())
        })
    });
    let measures = [
        ("longest wait after the first minute", Unit::Millis, Goal::NeverOver(STEP.as_secs_f64())),
        ("utilisation", Unit::Ratio, Goal::None),
        ("lead before the outage", Unit::Seconds, Goal::None),
        ("peak private memory", Unit::MiB, Goal::None),
    ];
    let cases = ["the data fits", "ten times the cache"].into_iter().enumerate();
    let rows =
        cases.flat_map(|(case, name)| {
            let runs = &runs;
            measures.into_iter().enumerate().map(move |(nth, (measure, unit, goal))| {
                Row::new(format!("{measure}, {name}"), unit, goal, runs, |run| run[case][nth])
                    .beside("`--lookahead 0`", runs, |run| run[2][nth])
            })
        });
    rows.collect()
}

fn ride(store: &Store, seed: u64, (capacity, lookahead): (u64, &str)) -> [f64; 4] {
    let (proxy, scratch) =
        (Proxy::start(store.address(), seed, Faults::default()), TempDir::new().unwrap());
    let cache = workload::cache_at(scratch.path(), &proxy.endpoint()).capacity(capacity);
    let cache = cache.open().unwrap();
    let data = cache.dataset(workload::root()).open().unwrap();
    assert!(capacity > BYTES || data.warm().unwrap().full);
    drop(data);
    cache.close();
    proxy.reset();
    proxy.set(workload::usual(STEP));
    let arguments = [
        "outage",
        &proxy.endpoint(),
        scratch.path().to_str().unwrap(),
        &seed.to_string(),
        lookahead,
    ];
    thread::scope(|scope| {
        let child = scope.spawn(|| probe::in_child(&arguments));
        while proxy.gets() == 0 && !child.is_finished() {
            sleep(Duration::from_millis(10));
        }
        sleep(OUTAGE[0]);
        proxy.change(|it| (it.refuse_bodies, it.silent) = (seed.is_multiple_of(2), seed % 2 == 1));
        sleep(OUTAGE[1] - OUTAGE[0]);
        proxy.set(workload::usual(STEP));
        child.join().unwrap()
    })
}

/// A child's job.
pub fn train(arguments: &[&str]) -> Vec<f64> {
    let [endpoint, folder, seed, lookahead] = arguments.try_into().unwrap();
    let cache = workload::cache_at(folder.as_ref(), endpoint).open().unwrap();
    let data = cache.dataset(workload::root()).refresh(tailcut::Refresh::Never).open().unwrap();
    let loader = data.loader().seed(seed.parse().unwrap()).batch_size(BATCH).on_late(OnLate::Wait);
    let lookahead = lookahead.parse().map(Duration::from_secs);
    let mut loader =
        lookahead.into_iter().fold(loader, |it, time| it.lookahead(time)).build().unwrap();
    let (mut waits, mut lead) = (Vec::new(), Duration::ZERO);
    let memory = probe::peak(probe::private_memory, || {
        let (mut batches, began) = (loader.epoch(0), Instant::now());
        for _ in 0..STEPS {
            let asked = Instant::now();
            assert_eq!(batches.next().unwrap().unwrap().len(), BATCH);
            waits.push(asked.elapsed().as_secs_f64());
            if began.elapsed() < OUTAGE[0] - Duration::from_secs(1) {
                lead = loader.stats().lead;
            }
            sleep(STEP);
        }
    });
    let (busy, longest) = (STEP.as_secs_f64() * STEPS as f64, waits[600..].iter().copied());
    let utilisation = busy / (busy + waits[1..].iter().sum::<f64>());
    vec![longest.fold(0.0, f64::max), utilisation, lead.as_secs_f64(), memory as f64]
}
