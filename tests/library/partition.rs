//! Nodes that each keep a share of the data.

use std::time::Duration;

use tailcut::{
    LoaderBuilder, LoaderState, OnLate, Partition, Shuffle,
    blocking::{Dataset, Loader},
};

use crate::{
    shards::{self, Shards},
    stage::{DEADLINE, Stage, eventually, sorted},
};

fn loader(data: &Dataset, rank: u64, world_size: u64, per_node: u64) -> LoaderBuilder<Loader> {
    (data.loader().seed(3).batch_size(10).on_late(OnLate::Wait))
        .shard(rank, world_size)
        .partition(Partition::Node)
        .ranks_per_node(per_node)
}

/// 3,200 samples of 16 KiB, and a cache for 1.2 times a quarter of them.
fn one_of_four_nodes() -> (Stage, Dataset) {
    let stage = Stage::new(3200, 16 << 10);
    let data = stage.open_in(stage.cache().capacity(960 * (16 << 10)));
    (stage, data)
}

/// The hits of two ranks in each of four epochs after the first, and what is resident in the end.
fn later_epochs_of_a_node(lookahead: Option<Duration>) -> (Vec<u64>, u64) {
    let (stage, data) = one_of_four_nodes();
    let mut ranks = [2, 3].map(|rank| {
        let loader = loader(&data, rank, 8, 2).epochs(5);
        lookahead.into_iter().fold(loader, LoaderBuilder::lookahead).build().unwrap()
    });
    let in_step = |ranks: &mut [Loader; 2], epoch| {
        let [first, second] = ranks.each_mut().map(|rank| rank.epoch(epoch));
        assert_eq!(stage.serve(first.zip(second).flat_map(<[_; 2]>::from)).len(), 800);
        ranks.iter().map(|rank| rank.stats().hits).sum::<u64>()
    };
    in_step(&mut ranks, 0);
    eventually("the share is resident", || ranks[0].residency().unwrap().is_complete());
    let hits = (1..5).map(|epoch| in_step(&mut ranks, epoch)).collect();
    assert!(ranks[0].residency().unwrap().is_complete());
    (hits, data.residency().unwrap().resident)
}

#[test]
fn a_node_with_room_for_its_share_misses_only_foreign_samples_in_every_later_epoch() {
    assert_eq!(later_epochs_of_a_node(Some(Duration::ZERO)), (vec![720; 4], 800));
}

#[test]
fn foreign_samples_pass_through_a_lead_and_take_nothing_from_the_share() {
    let (hits, resident) = later_epochs_of_a_node(None);
    // One rank's lead may hold a foreign sample that the other wants.
    assert!(hits.iter().all(|hits| (720..740).contains(hits)), "{hits:?}");
    assert!(resident < 920, "{resident}");
}

#[test]
fn a_share_takes_the_room_of_what_an_earlier_job_left() {
    let (stage, data) = one_of_four_nodes();
    assert!(data.warm().unwrap().full);
    let mut loader = loader(&data, 1, 4, 1).build().unwrap();
    let warmed = loader.warm().unwrap();
    assert_eq!((warmed.samples, warmed.bytes), (800, Some(800 * (16 << 10))));
    // A read that was refused room while room was being made is left to the next call.
    eventually("the share is resident", || loader.warm().unwrap().is_complete());
    stage.serve(loader.epoch(0));
    assert_eq!(loader.stats().hits, 800);
}

#[test]
fn warming_fetches_just_the_nodes_share_of_a_subset() {
    let stage = Stage::new(300, 50);
    let data = stage.open();
    let subset = || (0..300).rev().step_by(3);
    let of_rank = |rank| loader(&data, rank, 4, 2).subset(subset()).epochs(1).build().unwrap();
    let warmed = of_rank(2).warm().unwrap();
    assert_eq!((warmed.samples, warmed.resident, warmed.fetched, stage.reads()), (50, 50, 50, 50));
    assert_eq!(of_rank(0).residency().unwrap().resident, 0);
    let mut served = Vec::new();
    for (rank, hits) in [(3, 25), (2, 25), (1, 0), (0, 0)] {
        let mut loader = of_rank(rank);
        served.extend(stage.serve(loader.epoch(0)));
        assert_eq!(loader.stats().hits, hits);
    }
    assert_eq!(sorted(served), sorted(subset().collect()));
    let others = data.loader().subset(0..6).build().unwrap().warm().unwrap();
    assert_eq!((others.samples, others.resident, others.fetched), (6, 6, 4));
}

#[test]
fn nodes_keep_only_their_own_rows_of_shards() {
    for gzip in [false, true] {
        let mut served = Vec::new();
        for node in 0..2 {
            let data = Shards::new(4, gzip).open_cold(64 << 20);
            let mut loader = loader(&data, node, 2, 1).epochs(1).build().unwrap();
            assert_eq!(loader.warm().unwrap().resident, 400);
            served.extend(shards::serve(loader.epoch(1)));
            assert_eq!((loader.stats().hits, data.residency().unwrap().resident), (360, 400));
        }
        assert_eq!(sorted(served), (0..800).collect::<Vec<_>>());
    }
}

#[test]
fn a_partitioned_run_replaces_resumes_and_replays() {
    let stage = Stage::new(200, 50);
    let (plan, ledger) =
        (stage.plan(1, |data| loader(data, 1, 2, 1)), stage.folder.path().join("ledger"));
    stage.hold(&[plan[4]]);
    let data = stage.open();
    let builder = (loader(&data, 1, 2, 1).on_late(OnLate::Replace).deadline(DEADLINE))
        .max_replace(0.01)
        .ledger(&ledger);
    let mut first = builder.clone().build().unwrap();
    let mut served = stage.serve(first.epoch(1).take(3));
    let state = LoaderState::from_json(&first.state().to_json()).unwrap();
    let mut second = builder.resume(state).build().unwrap();
    served.extend(stage.serve(second.epoch(1)));
    assert_eq!((served.len(), second.stats().replaced), (100, 1));
    assert!(plan.iter().all(|index| served.contains(index) == (*index != plan[4])));
    assert_eq!(stage.serve(data.loader().replay(&ledger).build().unwrap().epoch(1)), served);
}

#[test]
fn other_nodes_finish_an_epoch_exactly_and_then_have_shares_of_their_own() {
    let stage = Stage::new(240, 50);
    let data = stage.open();
    let (mut served, mut states) = (Vec::new(), Vec::new());
    for (world_size, per_node, batches) in [(6, 2, 1), (6, 3, 1), (2, 1, usize::MAX)] {
        let before: Vec<LoaderState> = std::mem::take(&mut states);
        for rank in 0..world_size {
            let builder = loader(&data, rank, world_size, per_node);
            let builder =
                if before.is_empty() { builder } else { builder.resume_all(before.clone()) };
            let mut resumed = builder.build().unwrap();
            served.extend(stage.serve(resumed.epoch(1).take(batches)));
            states.push(LoaderState::from_json(&resumed.state().to_json()).unwrap());
            let planned = stage.plan(2, |data| loader(data, rank, world_size, per_node));
            assert_eq!(stage.serve(resumed.epoch(2)), planned);
        }
    }
    assert_eq!(sorted(served), (0..240).collect::<Vec<_>>());
}

#[test]
fn what_cannot_go_with_a_partition_is_refused() {
    let data = Stage::new(20, 50).open();
    let node = || loader(&data, 0, 4, 2);
    let mut begun = node().batch_size(1).build().unwrap();
    begun.epoch(0).next().unwrap().unwrap();
    let state = begun.state();
    let with = |from, to| LoaderState::from_json(&state.to_json().replace(from, to)).unwrap();
    let cases = [
        (node().shuffle(Shuffle::Blocks), "block shuffle"),
        (node().shuffle(Shuffle::None), "without a shuffle"),
        (node().order([1, 2]), "one of your own"),
        (node().exchange(10.0), ".exchange() must be a share"),
        (node().ranks_per_node(3), "no multiple of 3"),
        (node().ranks_per_node(0), "no multiple of 0"),
        (data.loader().exchange(0.1), "belong to .partition(Partition::Node)"),
        (node().exchange(0.2).resume(state.clone()), "exchanges 10%"),
        (data.loader().seed(3).shard(0, 4).resume(state.clone()), "no partition"),
        (node().ranks_per_node(1).resume(state.clone()), "4 ranks (2 a node) to 4 (1 a node)"),
        (node().resume(with("\"ranks_per_node\":2", "\"ranks_per_node\":0")), "damaged"),
    ];
    for (builder, words) in cases {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
