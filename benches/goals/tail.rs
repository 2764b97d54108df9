//! 1% of requests take 1 to 2 s.

use tailcut::OnLate;

use crate::{
    table::{Goal, Row, Unit},
    workload::{self, Epoch, PLAIN, Rig, SAMPLES, SIZE, each_seed},
};

pub fn run(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    let default = each_seed(seeds, 3, |seed| {
        let rig = Rig::new(&store, seed, workload::tail());
        rig.train(rig.loader())
    });
    let exact = each_seed(seeds, 3, |seed| {
        let rig = Rig::new(&store, seed, workload::tail());
        rig.train(rig.loader().on_late(OnLate::Wait).window(256))
    });
    let plain = each_seed(seeds, 5, |seed| Rig::plain(&store, seed, workload::tail()));

    let mut rows = Vec::new();
    for (options, runs) in [("", &default), (", `--on-late wait --window 256`", &exact)] {
        let mut row = |measure, unit, goal, figure: fn(&Epoch) -> f64| {
            let row = Row::new(format!("{measure}{options}"), unit, goal, runs, figure);
            rows.push(row.beside(PLAIN, &plain, figure));
        };
        row("utilisation", Unit::Ratio, Goal::AtLeast(0.98), |epoch| epoch.utilisation);
        row("extra requests", Unit::Percent, Goal::AtMost(0.05), |epoch| epoch.extra_requests);
        row("first batch", Unit::Seconds, Goal::AtMost(0.5), |epoch| epoch.first_batch);
    }
    rows
}
