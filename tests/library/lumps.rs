//! A class that hangs never comes back in a lump.

use std::{collections::HashMap, time::Duration};

use tailcut::{
    LoaderBuilder, LoaderState, OnLate,
    blocking::{Dataset, Loader},
};

use crate::stage::{Stage, sorted, wait_until_resident};

const SAMPLES: u64 = 4000;
/// The first 300 of the first class.
const HUNG: u64 = 300;

fn loader(data: &Dataset) -> LoaderBuilder<Loader> {
    data.loader().seed(5).batch_size(20).deadline(Duration::from_millis(50)).epochs(1)
}

fn hung() -> (Stage, Dataset) {
    let stage = Stage::new(SAMPLES, 20);
    let data = stage.with_late(stage.cache(), &Vec::from_iter(0..HUNG));
    (stage, data)
}

/// The most samples of any 256 in a row that come after one that `plan` has behind them.
fn most_displaced(served: &[u64], plan: &[u64]) -> usize {
    let places: HashMap<u64, usize> = plan.iter().copied().zip(0..).collect();
    let mut furthest = 0;
    let is_displaced = |index| {
        furthest = places[index].max(furthest);
        usize::from(places[index] < furthest)
    };
    let displaced: Vec<usize> = served.iter().map(is_displaced).collect();
    displaced.windows(256).map(|stretch| stretch.iter().sum()).max().unwrap()
}

#[test]
fn a_class_that_hung_comes_back_at_the_pace_and_replays_so() {
    let (stage, data) = hung();
    let (plan, ledger) = (stage.plan(0, loader), stage.folder.path().join("ledger"));
    let mut recorded = loader(&data).ledger(&ledger).build().unwrap();
    let mut batches = recorded.epoch(0);
    let mut served = stage.serve(batches.by_ref().take(40));
    stage.hold(&[]);
    served.extend(stage.serve(batches));
    assert!(recorded.stats().swapped > 40);
    assert!((1..=16).contains(&most_displaced(&served, &plan)));
    assert_eq!(stage.serve(data.loader().replay(&ledger).build().unwrap().epoch(0)), served);
    assert_eq!(sorted(served), Vec::from_iter(0..SAMPLES));
}

#[test]
fn what_a_resume_owes_comes_back_at_the_pace_on_any_world_size() {
    let (stage, data) = hung();
    let (plan, mut before) = (stage.plan(0, loader), Vec::new());
    let stop = |rank| {
        let mut loader = loader(&data).shard(rank, 2).build().unwrap();
        before.extend(stage.serve(loader.epoch(0).take(15)));
        LoaderState::from_json(&loader.state().to_json()).unwrap()
    };
    let states = [0, 1].map(stop);
    assert!(before.iter().all(|&index| index >= HUNG));
    stage.hold(&[]);
    data.warm().unwrap();
    wait_until_resident(&data, SAMPLES);
    let owed: Vec<u64> = plan[..600].iter().copied().filter(|&index| index < HUNG).collect();
    assert!(owed.len() > 30);

    for (world_size, on_late) in [(1, OnLate::Swap), (2, OnLate::Wait), (3, OnLate::Wait)] {
        let mut all = before.clone();
        for rank in 0..world_size {
            let builder = loader(&data).shard(rank, world_size).on_late(on_late);
            let served = stage.serve(builder.resume_all(states.clone()).build().unwrap().epoch(0));
            let count = |stretch: &[u64]| stretch.iter().filter(|i| owed.contains(i)).count();
            assert!(served[..served.len() - 8].windows(32).all(|stretch| count(stretch) <= 1));
            all.extend(served);
        }
        assert!((all.len() as u64) < SAMPLES + world_size);
        let mut all = sorted(all);
        all.dedup();
        assert_eq!(all, Vec::from_iter(0..SAMPLES));
    }
}

#[test]
fn one_ranks_state_does_not_serve_another_that_may_still_owe_samples() {
    let (stage, data) = hung();
    let mut swapping = loader(&data).shard(0, 2).build().unwrap();
    stage.serve(swapping.epoch(0).take(5));
    stage.hold(&[]);
    let waiting = |rank| loader(&data).shard(rank, 2).on_late(OnLate::Wait);
    let mut resumed = waiting(0).resume(swapping.state()).build().unwrap();
    stage.serve(resumed.epoch(0).take(60));
    let refusal = waiting(1).resume(resumed.state()).build().unwrap_err();
    assert!(refusal.to_string().contains("save each rank's state"), "{refusal}");
    stage.serve(resumed.epoch(1).take(1));
    assert_eq!(waiting(1).resume(resumed.state()).build().unwrap().state().served(), 20);
}
