//! Single `get`s, with nothing read ahead, while 1% of requests take 1 to 2 s.

use std::{thread, time::Instant};

use crate::{
    table::{Goal, Row, Unit},
    workload::{self, Rig, SIZE, each_seed},
};

/// Every one is a miss, and a dozen lie beyond the 99.9th percentile.
const GETS: u64 = 12_800;
const CALLERS: u64 = 32;

struct Gets {
    /// In seconds, sorted.
    times: Vec<f64>,
    extra_requests: f64,
}

impl Gets {
    fn percentile(&self, percent: f64) -> f64 {
        self.times[(self.times.len() as f64 * percent / 100.0).ceil() as usize - 1]
    }
}

pub fn run(seeds: u64) -> Vec<Row> {
    let store = workload::store(GETS, SIZE);
    let hedged = each_seed(seeds, 3, |seed| get_all(&Rig::new(&store, seed, workload::tail())));
    let unhedged =
        each_seed(seeds, 5, |seed| get_all(&Rig::unhedged(&store, seed, workload::tail())));
    let row = |measure, unit, goal, figure: fn(&Gets) -> f64| {
        Row::new(measure, unit, goal, &hedged, figure).beside("unhedged", &unhedged, figure)
    };
    vec![
        row("p99.9", Unit::Millis, Goal::AtMost(0.120), |gets| gets.percentile(99.9)),
        row("median", Unit::Millis, Goal::None, |gets| gets.percentile(50.0)),
        row("extra requests", Unit::Percent, Goal::None, |gets| gets.extra_requests),
    ]
}

fn get_all(rig: &Rig) -> Gets {
    let time = |index| {
        let (key, began) = (rig.data.key(index).unwrap(), Instant::now());
        assert_eq!(rig.data.get(&key).unwrap().size(), SIZE as u64);
        began.elapsed().as_secs_f64()
    };
    let mut times: Vec<f64> = thread::scope(|scope| {
        let call = |first| (first..GETS).step_by(CALLERS as usize).map(time).collect::<Vec<_>>();
        let callers: Vec<_> = (0..CALLERS).map(|first| scope.spawn(move || call(first))).collect();
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    });
    times.sort_by(f64::total_cmp);
    Gets { times, extra_requests: rig.proxy.gets() as f64 / GETS as f64 - 1.0 }
}
