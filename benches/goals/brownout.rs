//! Every read turns 20 times slower in the middle of an epoch.

use std::{
    thread,
    time::{Duration, Instant},
};

use tailcut::OnLate;

use crate::{
    table::{Goal, Row, Unit},
    workload::{self, Epoch, PLAIN, Rig, SAMPLES, SIZE, each_seed},
};

struct Brownout {
    epoch: Epoch,
    /// Requests a second after it began, over those before.
    rate: f64,
}

pub fn run(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    let default = each_seed(seeds, 3, |seed| {
        let rig = Rig::new(&store, seed, workload::healthy());
        brown_out(&rig, || rig.train(rig.loader()))
    });
    let plain = each_seed(seeds, 5, |seed| {
        let rig = Rig::unhedged(&store, seed, workload::healthy());
        brown_out(&rig, || {
            rig.train(rig.loader().on_late(OnLate::Wait).window(256).lookahead(Duration::ZERO))
        })
    });
    let row = |measure, unit, goal, figure: fn(&Brownout) -> f64| {
        Row::new(measure, unit, goal, &default, figure).beside(PLAIN, &plain, figure)
    };
    vec![
        row("extra requests", Unit::Percent, Goal::AtMost(0.05), |run| run.epoch.extra_requests),
        row("requests a second, over those before", Unit::Ratio, Goal::None, |run| run.rate),
        row("utilisation", Unit::Ratio, Goal::None, |run| run.epoch.utilisation),
        row("samples missed", Unit::Count, Goal::None, |run| run.epoch.missed.len() as f64),
    ]
}

/// The middle is that of the reads. By the middle of the steps the default window has read all
/// that is left, and a brownout would meet no request.
fn brown_out(rig: &Rig, train: impl FnOnce() -> Epoch + Send) -> Brownout {
    let (epoch, began) = thread::scope(|scope| {
        let training = scope.spawn(train);
        while rig.proxy.gets() < SAMPLES / 2 && !training.is_finished() {
            thread::sleep(Duration::from_millis(2));
        }
        rig.proxy.change(|faults| faults.slowdown = 20.0);
        let began = Instant::now();
        (training.join().unwrap(), began)
    });
    let arrivals = rig.proxy.counts().arrivals;
    let (before, after) = arrivals.split_at(arrivals.partition_point(|(at, _)| *at < began));
    let rate = |requests: &[(Instant, String)]| {
        requests.len() as f64 / (requests[requests.len() - 1].0 - requests[0].0).as_secs_f64()
    };
    Brownout { epoch, rate: rate(after) / rate(before) }
}
