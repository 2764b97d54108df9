//! The shape of MLPerf Storage's ResNet-50, warm: how many simulated accelerators stay fed.
//!
//! Each accelerator is a thread with its own loader, and the count is found to within three.

use std::{
    thread,
    time::{Duration, Instant},
};

use tailcut::blocking::Dataset;
use tempfile::TempDir;

use crate::{
    filled::{self, Made},
    table::{Goal, Row, Unit},
    workload::each_seed,
};

const SIZE: usize = 114_660;
const BATCH: usize = 400;
const STEP: Duration = Duration::from_millis(224);
const STEPS: u64 = 30;
const FED: f64 = 0.9;
/// Each holds about 180 MB.
const MOST: u64 = 96;

pub fn run(seeds: u64) -> Vec<Row> {
    let (made, scratch) = (Made::new(STEPS * BATCH as u64, SIZE), TempDir::new().unwrap());
    made.fill(scratch.path());
    rustix::fs::sync();
    let row = |(measure, mmap)| {
        let data = made.open(scratch.path(), mmap);
        let runs = each_seed(seeds, 1, |seed| most_fed(&data, seed));
        filled::close(data);
        Row::new(measure, Unit::Count, Goal::AtLeast(10.0), &runs, |&fed| fed as f64)
    };
    [("accelerators above 90%", false), ("the same, `--mmap`", true)].map(row).into()
}

/// To within three.
fn most_fed(data: &Dataset, seed: u64) -> u64 {
    let (mut fed, mut starved) = (0, MOST);
    while starved - fed > 3 {
        let tried = fed.midpoint(starved);
        let least = thread::scope(|scope| {
            let start = |nth| scope.spawn(move || utilisation(data, seed * MOST + nth));
            let running: Vec<_> = (0..tried).map(start).collect();
            running.into_iter().map(|thread| thread.join().unwrap()).fold(1.0, f64::min)
        });
        (fed, starved) = if least > FED { (tried, starved) } else { (fed, tried) };
    }
    fed
}

/// From the first batch on, as MLPerf counts. The window is short, so that it is no head start.
fn utilisation(data: &Dataset, seed: u64) -> f64 {
    let loader = data.loader().seed(seed).batch_size(BATCH).window(2 * BATCH as u64).epochs(1);
    let (mut loader, mut first) = (loader.build().unwrap(), None);
    for batch in loader.epoch(0) {
        first.get_or_insert_with(Instant::now);
        assert_eq!(batch.as_ref().unwrap().len(), BATCH);
        thread::sleep(STEP);
    }
    (STEP * STEPS as u32).div_duration_f64(first.unwrap().elapsed())
}
