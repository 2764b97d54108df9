//! One of two copies answers nothing, from the start or from a third of the way through.
//!
//! The copy that stalls is the faster one, so it has the reads in flight. Each takes that part in
//! turn, and the loader waits for late samples.

use std::{thread, time::Duration};

use tailcut::{Mirror, OnLate};

use crate::{
    support::{
        BUCKET,
        proxy::{Faults, Proxy},
        store::Store,
    },
    table::{Goal, Row, Unit},
    workload::{self, BATCH, Epoch, Rig, SAMPLES, SIZE, STEP, each_seed},
};

pub fn run(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    let third = STEP * (SAMPLES as u32 / BATCH as u32) / 3;
    let mut rows = Vec::new();
    for (copy, name) in ["primary", "mirror"].into_iter().enumerate() {
        for (when, after, window) in [
            ("from the start", Duration::ZERO, None),
            // The default window has read the whole epoch by then.
            ("mid-epoch, `--window 1024`", third, Some(1024)),
        ] {
            let runs = each_seed(seeds, 1, |seed| train(&store, seed, copy, after, window));
            let row = |measure, unit, goal, figure: fn(&Epoch) -> f64| {
                Row::new(format!("{measure}, {name} stalled {when}"), unit, goal, &runs, figure)
            };
            rows.extend([
                row("utilisation", Unit::Ratio, Goal::AtLeast(0.97), |run| run.utilisation),
                row("extra requests", Unit::Percent, Goal::None, |run| run.extra_requests),
                row("first batch", Unit::Seconds, Goal::None, |run| run.first_batch),
            ]);
        }
    }
    rows
}

/// The copy that stalls is the nearer one until it does, so it has the reads in flight.
fn train(store: &Store, seed: u64, stalls: usize, after: Duration, window: Option<u64>) -> Epoch {
    let site = Store::start();
    let proxy = Proxy::start(site.address(), seed, Faults::default());
    let mirror = Mirror::new(format!("s3://{BUCKET}/copy,endpoint={}", proxy.endpoint()));
    let mut rig = Rig::new(store, seed, Faults::default());
    assert_eq!(rig.data.mirror_to(mirror.clone()).run().unwrap().copied, SAMPLES);
    futures::executor::block_on(rig.data.cache().close());
    let cache = workload::cache_at(&rig.folder(), &rig.proxy.endpoint()).open().unwrap();
    rig.data = cache.dataset(workload::root()).mirror(mirror).open().unwrap();

    let proxies = [&rig.proxy, &proxy];
    let filled = proxies.map(Proxy::gets);
    proxies[stalls].set(Faults { silent: after.is_zero(), slowdown: 0.5, ..workload::healthy() });
    proxies[1 - stalls].set(workload::healthy());
    let loader = window.into_iter().fold(rig.loader(), |loader, window| loader.window(window));
    let epoch = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(after);
            proxies[stalls].change(|faults| faults.silent = true);
        });
        rig.train(loader.on_late(OnLate::Wait))
    });
    let requests = proxies[0].gets() + proxies[1].gets() - filled[0] - filled[1];
    Epoch { extra_requests: requests as f64 / SAMPLES as f64 - 1.0, ..epoch }
}
