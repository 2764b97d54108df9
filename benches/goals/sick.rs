//! 13 samples always take 5 s, so hedges cannot help.

use std::{collections::BTreeSet, time::Duration};

use tailcut::{OnLate, internal::Random};

use crate::{
    support::proxy::Faults,
    table::{Goal, Row, Unit},
    workload::{self, Epoch, PLAIN, Rig, SAMPLES, SIZE, each_seed},
};

const SICK: usize = 13;

struct Sick {
    epoch: Epoch,
    healthy_missed: usize,
}

pub fn run(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    let train = |on_late| {
        each_seed(seeds, 3, |seed| {
            let rig = Rig::new(&store, seed, faults(seed));
            let loader = rig.loader().deadline(Duration::from_millis(200)).max_replace(0.005);
            let epoch = rig.train(loader.on_late(on_late));
            let sick = sick(seed);
            let healthy_missed = epoch.missed.iter().filter(|index| !sick.contains(index)).count();
            Sick { epoch, healthy_missed }
        })
    };
    let (replace, swap) = (train(OnLate::Replace), train(OnLate::Swap));
    let plain = each_seed(seeds, 5, |seed| Rig::plain(&store, seed, faults(seed)));

    let utilisation = |measure, goal, runs: &[Sick]| {
        Row::new(measure, Unit::Ratio, Goal::AtLeast(goal), runs, |run| run.epoch.utilisation)
            .beside(PLAIN, &plain, |epoch| epoch.utilisation)
    };
    let (none, missed) = (Goal::NeverOver(0.0), |run: &Sick| run.epoch.missed.len() as f64);
    vec![
        utilisation("utilisation, `--deadline 200ms --max-replace 0.5%`", 0.98, &replace),
        Row::new("samples missed", Unit::Count, Goal::None, &replace, missed),
        Row::new("healthy samples missed", Unit::Count, none, &replace, |run| {
            run.healthy_missed as f64
        }),
        utilisation("utilisation, `--on-late swap`", 0.92, &swap),
        Row::new("samples missed, `--on-late swap`", Unit::Count, none, &swap, missed),
    ]
}

fn sick(seed: u64) -> BTreeSet<u64> {
    let (mut random, mut sick) = (Random::new("sick samples", &[seed]), BTreeSet::new());
    while sick.len() < SICK {
        sick.insert(random.below(SAMPLES));
    }
    sick
}

fn faults(seed: u64) -> Faults {
    let slow_keys = sick(seed).into_iter().map(workload::key).collect();
    Faults { slow_keys, slow: Duration::from_secs(5), ..workload::healthy() }
}
