//! Four nodes, each with room for 1.2 times its quarter of the data, exchange 10% each epoch.

use tailcut::{OnLate, Partition};

use crate::{
    support::store::Store,
    table::{Goal, Row, Unit},
    workload::{self, Rig, SAMPLES, SIZE, each_seed},
};

const NODES: u64 = 4;
const EPOCHS: u64 = 10;

struct Job {
    /// The lowest hit rate of any node in any epoch after the first.
    worst: f64,
    /// Of all nodes in the last epoch.
    last: f64,
    /// What the store was asked for in the epochs after the first, over what was served in them.
    asked: f64,
}

pub fn run(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    let [shared, partitioned] = [Partition::None, Partition::Node]
        .map(|partition| each_seed(seeds, 5, |seed| train(&store, seed, partition)));
    let row = |measure, goal, figure: fn(&Job) -> f64| {
        Row::new(measure, Unit::Ratio, goal, &partitioned, figure).beside(
            "no partition",
            &shared,
            figure,
        )
    };
    vec![
        row("hit rate, the worst node and later epoch", Goal::AtLeast(0.85), |job| job.worst),
        row("hit rate, the tenth epoch", Goal::AtLeast(0.85), |job| job.last),
        row("reads that the store was spared", Goal::AtLeast(0.85), |job| 1.0 - job.asked),
    ]
}

/// Hits depend neither on the step nor on the other nodes, so the nodes run in turn and without one.
fn train(store: &Store, seed: u64, partition: Partition) -> Job {
    let (mut job, share) = (Job { worst: 1.0, last: 0.0, asked: 0.0 }, SAMPLES / NODES);
    for node in 0..NODES {
        let capacity = share * SIZE as u64 * 6 / 5;
        let rig = Rig::with(store, seed, workload::healthy(), |cache| {
            cache.capacity(capacity).hedge_budget(0.0)
        });
        let builder = rig.loader().shard(node, NODES).partition(partition);
        let mut loader = builder.epochs(EPOCHS).on_late(OnLate::Wait).build().unwrap();
        for epoch in 0..EPOCHS {
            let served: usize = loader.epoch(epoch).map(|batch| batch.unwrap().len()).sum();
            if epoch > 0 {
                job.worst = job.worst.min(loader.stats().hits as f64 / served as f64);
            }
        }
        job.last += loader.stats().hits as f64 / SAMPLES as f64;
        job.asked += (rig.proxy.gets() - share) as f64 / ((EPOCHS - 1) * SAMPLES) as f64;
    }
    job
}
