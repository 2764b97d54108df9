//! Ten times the workload's samples, with no step to hide behind.

use std::time::Instant;

use tempfile::TempDir;

use crate::{
    probe,
    support::proxy::Proxy,
    table::{Goal, Row, Unit},
    workload::{self, BATCH, SAMPLES, SIZE, each_seed},
};

const TIMES: u64 = 10;
const MEASURES: [(&str, Unit); 4] = [
    ("opening", Unit::Seconds),
    ("a cold epoch", Unit::Seconds),
    ("a warm epoch", Unit::Seconds),
    ("peak private memory", Unit::MiB),
];

pub fn run(seeds: u64) -> Vec<Row> {
    let stores = [SAMPLES, SAMPLES * TIMES].map(|samples| workload::store(samples, SIZE));
    let runs: Vec<[[f64; 4]; 2]> = each_seed(seeds, 1, |seed| {
        stores.each_ref().map(|store| {
            let proxy = Proxy::start(store.address(), seed, workload::tail());
            probe::in_child(&["epochs", &proxy.endpoint(), &seed.to_string()])
        })
    });
    let in_all = |run: &[f64; 4]| run[..3].iter().sum::<f64>();
    let growth = |measure, figure: &dyn Fn(&[f64; 4]) -> f64| {
        let goal = Goal::AtMost(TIMES as f64);
        Row::new(measure, Unit::Ratio, goal, &runs, |[small, large]| figure(large) / figure(small))
    };
    let parts = MEASURES.into_iter().enumerate().map(|(at, (measure, unit))| {
        Row::new(format!("{measure}, 64,000 samples"), unit, Goal::None, &runs, |r| r[1][at])
            .beside("6,400 samples", &runs, |r| r[0][at])
    });
    let warm = growth("growth of a warm epoch's time", &|run| run[2]);
    [growth("growth of the time in all", &in_all), warm, growth("growth of memory", &|run| run[3])]
        .into_iter()
        .chain(parts)
        .collect()
}

/// A child's job: the figures that [`MEASURES`] names.
pub fn epochs(arguments: &[&str]) -> Vec<f64> {
    let [endpoint, seed] = arguments.try_into().unwrap();
    let (scratch, mut figures, mut began) = (TempDir::new().unwrap(), Vec::new(), Instant::now());
    let mut lap =
        || figures.push(std::mem::replace(&mut began, Instant::now()).elapsed().as_secs_f64());
    let memory = probe::peak(probe::private_memory, || {
        let cache = workload::cache_at(scratch.path(), endpoint).open().unwrap();
        let data = cache.dataset(workload::root()).open().unwrap();
        lap();
        let loader = data.loader().seed(seed.parse().unwrap()).batch_size(BATCH).epochs(2);
        let mut loader = loader.build().unwrap();
        for epoch in 0..2 {
            let samples = loader.epoch(epoch).flat_map(Result::unwrap).inspect(workload::check);
            assert_eq!(samples.count() as u64, data.len());
            lap();
        }
        cache.close();
    });
    figures.push(memory as f64);
    figures
}
