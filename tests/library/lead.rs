//! The lead: what is read onto the disk beyond the window.

use std::{thread::sleep, time::Duration};

use tailcut::{
    LoaderBuilder, OnLate,
    blocking::{Dataset, Loader},
};

use crate::stage::{Stage, eventually};

const WINDOW: usize = 64;

fn loader(data: &Dataset) -> LoaderBuilder<Loader> {
    data.loader().seed(3).batch_size(10).window(WINDOW as u64).on_late(OnLate::Wait)
}

/// A step that waits for a store that is down ends the test.
fn impatient(stage: &Stage, capacity: u64) -> Dataset {
    stage.open_in(stage.cache().capacity(capacity).timeout(Duration::from_secs(10)))
}

fn wait_until_read(stage: &Stage, indices: &[u64]) {
    let keys: Vec<_> = indices.iter().map(|&index| stage.key(index)).collect();
    eventually("the lead is built", || {
        let script = stage.script();
        keys.iter().all(|key| script.answers.contains_key(key))
    });
}

fn stop_answering(stage: &Stage) {
    let mut script = stage.script();
    script.held = script.objects.keys().cloned().collect();
}

#[test]
fn an_outage_is_not_felt_whether_the_data_fits_the_cache_or_is_ten_times_its_size() {
    for capacity in [200 << 20, 8 << 20] {
        let stage = Stage::new(20_000, 4096);
        let plan = stage.plan(0, loader);
        let mut loader = loader(&impatient(&stage, capacity)).build().unwrap();
        let mut batches = loader.epoch(0);
        let mut served = stage.serve(batches.by_ref().take(300));
        wait_until_read(&stage, &plan[3000..3180]);
        stop_answering(&stage);
        served.extend(stage.serve(batches.by_ref().take(18)));
        stage.hold(&[]);
        served.extend(stage.serve(batches.by_ref().take(100)));
        assert_eq!(served, plan[..4180]);
        let twice = stage.script().answers.values().filter(|&&answers| answers > 1).count();
        assert!(twice < 100, "{twice}");
        assert_eq!(loader.stats().hits, 0, "what the lead read for this epoch is no hit");
    }
}

#[test]
fn it_runs_on_into_the_next_epoch() {
    let stage = Stage::new(20_000, 4096);
    let plan = stage.plan(1, |data| loader(data).shard(0, 5));
    let mut loader = loader(&impatient(&stage, 8 << 20)).shard(0, 5).build().unwrap();
    let first = stage.serve(loader.epoch(0));
    let new: Vec<_> = plan[..180].iter().copied().filter(|it| !first.contains(it)).collect();
    wait_until_read(&stage, &new);
    stage.hold(&new);
    assert_eq!(stage.serve(loader.epoch(1).take(18)), plan[..180]);
}

#[test]
fn a_run_that_stops_early_reads_at_most_the_window_and_four_times_what_it_served() {
    let stage = Stage::new(5000, 100);
    let data = stage.open();
    let mut loader = loader(&data).build().unwrap();
    let mut batches = loader.epoch(0);
    assert_eq!(stage.serve(batches.by_ref().take(10)).len(), 100);
    eventually("there is a lead", || stage.reads() > 400);
    sleep(Duration::from_millis(500));
    assert!(stage.reads() as usize <= WINDOW + 4 * 100, "{}", stage.reads());
}

#[test]
fn with_a_lookahead_of_zero_only_the_window_is_read() {
    let stage = Stage::new(5000, 100);
    let mut loader = loader(&stage.open()).lookahead(Duration::ZERO).build().unwrap();
    let mut batches = loader.epoch(0);
    assert_eq!(stage.serve(batches.by_ref().take(100)).len(), 1000);
    sleep(Duration::from_millis(500));
    assert!(stage.reads() as usize <= 1000 + WINDOW, "{}", stage.reads());
}

#[test]
fn the_stats_tell_the_lead_which_is_the_whole_lookahead_once_no_store_is_needed() {
    let stage = Stage::new(5000, 100);
    let (plan, lookahead) = (stage.plan(0, loader), Duration::from_secs(3600));
    stage.hold(&plan[400..401]);
    let mut loader = loader(&stage.open()).lookahead(lookahead).epochs(1).build().unwrap();
    let mut batches = loader.epoch(0);
    let mut step = || {
        assert!(batches.next().unwrap().is_ok());
        sleep(Duration::from_millis(50));
    };
    (0..30).for_each(|_| step());
    let short = loader.stats().lead;
    assert!(short > Duration::ZERO && short < lookahead, "{short:?}");
    stage.hold(&[]);
    eventually("all is on the disk", || {
        step();
        loader.stats().lead >= lookahead
    });
}

#[test]
fn passes_that_end_early_earn_each_other_no_longer_lead() {
    let stage = Stage::new(50_000, 100);
    let mut loader = loader(&stage.open()).build().unwrap();
    for epoch in 0..8 {
        let (mut batches, before) = (loader.epoch(epoch), stage.reads());
        assert_eq!(stage.serve(batches.by_ref().take(10)).len(), 100);
        sleep(Duration::from_millis(200));
        assert!((stage.reads() - before) as usize <= 2 * WINDOW + 4 * 100, "in epoch {epoch}");
    }
}

#[test]
fn an_order_that_is_given_for_each_epoch_ends_the_lead_with_it() {
    let stage = Stage::new(5000, 100);
    let mut loader = loader(&stage.open()).build().unwrap();
    assert_eq!(stage.serve(loader.epoch_in_order(0, 0..500)).len(), 500);
    assert_eq!(loader.stats().lead, Duration::ZERO);
}
