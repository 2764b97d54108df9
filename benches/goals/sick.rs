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
    let train = |on_late, window: Option<u64>| {
        each_seed(seeds, 3, |seed| {
            let rig = Rig::new(&store, seed, faults(seed));
            let loader = rig.loader().deadline(Duration::from_millis(200)).max_replace(0.005);
            let loader = window.into_iter().fold(loader, |loader, window| loader.window(window));
            let epoch = rig.train(loader.on_late(on_late));
            let sick = sick(seed);
            let healthy_missed = epoch.missed.iter().filter(|index| !sick.contains(index)).count();
            Sick { epoch, healthy_missed }
        })
    };
    let (replace, swap) = (train(OnLate::Replace, None), train(OnLate::Swap, None));
    // The default window asks for the last sample over 5 s before it is due, so it may replace none.
    let narrow = train(OnLate::Replace, Some(256));
    let plain = each_seed(seeds, 5, |seed| Rig::plain(&store, seed, faults(seed)));

    let (none, mut rows) = (Goal::NeverOver(0.0), Vec::new());
    for (options, least, missed, runs) in [
        ("`--deadline 200ms --max-replace 0.5%`", 0.98, Goal::None, replace),
        ("the same with `--window 256`", 0.98, Goal::None, narrow),
        ("`--on-late swap`", 0.92, none, swap),
    ] {
        let row = |measure, unit, goal, figure: fn(&Sick) -> f64| {
            Row::new(format!("{measure}, {options}"), unit, goal, &runs, figure)
        };
        rows.extend([
            row("utilisation", Unit::Ratio, Goal::AtLeast(least), |run| run.epoch.utilisation)
                .beside(PLAIN, &plain, |epoch| epoch.utilisation),
            row("samples missed", Unit::Count, missed, |run| run.epoch.missed.len() as f64),
            row("healthy samples missed", Unit::Count, none, |run| run.healthy_missed as f64),
        ]);
    }
    rows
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
