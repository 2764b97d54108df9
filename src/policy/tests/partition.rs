//! The partitioned shuffle keeps promises 2 and 3, and keeps nodes to their own shares.

use std::collections::{BTreeMap, BTreeSet};

use super::{assert_uniform, check};
use crate::policy::order::{
    partition::{NodeAssignment, Sharing, Storage},
    plan::Plan,
    progress::EpochProgress,
    rank::{RankOrder, Shuffling},
    share::{Remainder, Share, Tail},
};

use proptest::prelude::*;

#[derive(Debug, Clone, Copy)]
struct Job {
    items: u64,
    nodes: u64,
    sharing: Sharing,
    seed: u64,
    tail: Tail,
}

fn any_job() -> impl Strategy<Value = Job> {
    let sharing =
        (1..5_u64, prop_oneof![Just(0), Just(1_000_000), 0..1_000_000_u64], 1..9_u64).prop_map(
            |(ranks_per_node, exchange_ppm, run)| Sharing { ranks_per_node, exchange_ppm, run },
        );
    let tail = prop_oneof![Just(Tail::Pad), Just(Tail::Keep), (1..5_u64).prop_map(Tail::Drop)];
    (prop_oneof![0..30_u64, 0..700_u64], 1..7_u64, sharing, any::<u64>(), tail)
        .prop_map(|(items, nodes, sharing, seed, tail)| Job { items, nodes, sharing, seed, tail })
}

impl Job {
    fn plain(items: u64, nodes: u64, exchange: f64, seed: u64) -> Self {
        Self {
            items,
            nodes,
            sharing: Sharing::new(1, exchange, Storage::Files),
            seed,
            tail: Tail::Keep,
        }
    }

    fn world_size(&self) -> u64 {
        self.nodes * self.sharing.ranks_per_node
    }

    fn assignment(&self) -> NodeAssignment {
        NodeAssignment::new(self.items, self.nodes, self.sharing.run)
    }

    fn plan(&self, epoch: u64, rank: u64, rest: &Remainder) -> RankOrder {
        let share = Share { rank, world_size: self.world_size(), tail: self.tail };
        RankOrder::of_epoch(
            &Shuffling::Nodes(self.sharing),
            self.items,
            [self.seed, epoch],
            share,
            rest.clone(),
        )
    }

    fn rank(&self, epoch: u64, rank: u64) -> Vec<u64> {
        let plan = self.plan(epoch, rank, &Remainder::default());
        (0..plan.len()).map(|position| plan.item(position)).collect()
    }

    fn node(&self, epoch: u64, node: u64) -> Vec<u64> {
        let each = self.sharing.ranks_per_node;
        (node * each..(node + 1) * each).flat_map(|rank| self.rank(epoch, rank)).collect()
    }
}

#[test]
fn partitioned_ranks_serve_equal_counts_and_each_sample_once_plus_the_padding() {
    check(100, (any_job(), 0..3_u64), |(job, epoch)| {
        let (items, world_size) = (job.items, job.world_size());
        let ranks: Vec<_> = (0..world_size).map(|rank| job.rank(epoch, rank)).collect();
        let distinct: BTreeSet<u64> = ranks.concat().into_iter().collect();
        let (count, expected) = match job.tail {
            Tail::Pad => (items.next_multiple_of(world_size), items),
            Tail::Keep => (items, items),
            Tail::Drop(batch) => [items - items % (world_size * batch); 2].into(),
        };
        assert_eq!((ranks.concat().len() as u64, distinct.len() as u64), (count, expected));
        assert!(distinct.last().is_none_or(|&last| last < items));
        let lengths = || ranks.iter().map(Vec::len);
        let spread = lengths().max().unwrap() - lengths().min().unwrap();
        assert!(spread <= usize::from(job.tail == Tail::Keep));
    });
}

#[test]
fn a_node_serves_its_share_first_and_then_exactly_the_chosen_part_from_others() {
    check(100, (any_job(), 1..1000_u64), |(job, epoch)| {
        let assignment = job.assignment();
        let foreign = |job: Job, epoch, node| {
            job.node(epoch, node).into_iter().filter(|&item| assignment.of(item) != node).count()
                as u64
        };
        let lent = (job.items / job.nodes * job.sharing.exchange_ppm).div_ceil(1_000_000);
        for node in 0..job.nodes.min(job.items) {
            assert_eq!(foreign(job, 0, node), 0, "padding is the node's own too");
            let exchanged = foreign(Job { tail: Tail::Keep, ..job }, epoch, node);
            assert_eq!(exchanged, if job.nodes > 1 { lent } else { 0 });
        }
    });
}

#[test]
fn a_share_is_the_same_whatever_the_seed_and_the_ranks_on_its_node() {
    check(50, any_job(), |job| {
        let job = Job { tail: Tail::Keep, ..job };
        let other = Job { seed: 1, sharing: Sharing { ranks_per_node: 1, ..job.sharing }, ..job };
        let share = |job: Job| BTreeSet::from_iter(job.node(0, job.nodes - 1));
        assert_eq!(share(job), share(other));
    });
}

#[test]
fn every_sample_is_equally_likely_to_be_lent_to_each_other_node_and_to_come_first() {
    let job = Job::plain(24, 4, 0.3, 7);
    let (assignment, mut lent, mut first) = (job.assignment(), BTreeMap::new(), BTreeMap::new());
    for (epoch, node) in (1..=600).flat_map(|epoch| (0..4).map(move |node| (epoch, node))) {
        let served = job.node(epoch, node);
        *first.entry(served[0]).or_insert(0) += 1;
        for &item in served.iter().filter(|&&item| assignment.of(item) != node) {
            *lent.entry((item, node)).or_insert(0) += 1;
        }
    }
    assert_eq!((first.len(), lent.len()), (24, 24 * 3));
    assert_uniform(&first.into_values().collect::<Vec<_>>());
    assert_uniform(&lent.into_values().collect::<Vec<_>>());
}

#[test]
fn a_share_of_files_is_a_fair_sample_and_one_of_shards_is_runs_from_many_places() {
    let assignment = NodeAssignment::new(8000, 8, 1);
    let mut counts = [0; 80];
    (0..8000).for_each(|item| counts[(item / 800 * 8 + assignment.of(item)) as usize] += 1);
    assert_uniform(&counts);

    for (run, length) in [(10, 10), (1000, 31)] {
        let assignment = NodeAssignment::new(8000, 8, run);
        let cuts = (1..8000).filter(|&item| assignment.of(item) != assignment.of(item - 1));
        let (between, within): (Vec<_>, Vec<_>) = cuts.partition(|item| item % length == 0);
        assert!(between.len() as u64 > 6000 / length && within.len() < 8);
    }
}

#[test]
fn an_epoch_begun_on_other_nodes_is_finished_exactly_once() {
    check(
        60,
        (any_job(), 1..7_u64, 1..5_u64, 1..40_u64),
        |(job, nodes, ranks_per_node, cursor)| {
            let (old, mut served) = (Job { tail: Tail::Keep, ..job }, Vec::new());
            let mut progress = vec![EpochProgress::default(); old.world_size() as usize];
            for rank in 0..old.world_size() {
                let plan = old.plan(1, rank, &Remainder::default());
                let cursor = (cursor + rank % 3).min(plan.len());
                served.extend((0..cursor).map(|position| plan.item(position)));
                progress[plan.share.rank as usize].cursor = cursor;
            }
            let rest = Remainder::default().after(job.items, &progress.iter().collect::<Vec<_>>());
            let rest = Remainder { nodes: old.nodes.try_into().ok(), ..rest };
            let new = Job { nodes, sharing: Sharing { ranks_per_node, ..old.sharing }, ..old };
            for plan in (0..new.world_size()).map(|rank| new.plan(1, rank, &rest)) {
                served.extend((0..plan.len()).map(|position| plan.item(position)));
            }
            served.sort_unstable();
            assert!(served.into_iter().eq(0..job.items));
        },
    );
}

#[test]
fn nodes_must_have_equal_numbers_of_ranks() {
    let fits =
        |ranks_per_node, exchange_ppm| Sharing { ranks_per_node, exchange_ppm, run: 1 }.fits(8);
    assert!(fits(1, 0) && fits(4, 1_000_000) && fits(8, 1));
    assert!(!fits(0, 0) && !fits(3, 0) && !fits(16, 0) && !fits(4, 1_000_001));
}

/// Saved states, ledgers and warmed caches rest on these values. If this fails, undo the change.
#[test]
fn the_partitioned_shuffle_is_the_same_in_every_release() {
    let small = Job::plain(12, 3, 0.25, 7);
    let large = Job {
        sharing: Sharing::new(8, 0.1, Storage::Ranges(110 << 10)),
        ..Job::plain(1_281_167, 256, 0.0, 7)
    };
    assert_eq!(
        [small.rank(0, 1), small.rank(1, 1), large.rank(89, 2047)[..4].to_vec()],
        [[5, 8, 10, 2], [10, 6, 2, 8], [692983, 1224383, 551993, 467670]]
    );
    assert_eq!(Job::plain(60, 6, 1.0, 7).rank(1, 0), [30, 20, 27, 17, 49, 6, 42, 55, 40, 25]);
    let padded = Job { tail: Tail::Pad, ..Job::plain(3, 7, 0.0, 7) };
    assert_eq!([0, 1, 2, 3, 4, 5, 6].map(|rank| padded.rank(0, rank)[0]), [1, 2, 0, 1, 2, 0, 1]);
    let runs =
        [Storage::Files, Storage::Ranges(110 << 10), Storage::Ranges(1 << 30), Storage::Blocks]
            .map(|layout| Sharing::new(1, 0.29, layout));
    assert_eq!(runs.map(|sharing| sharing.run), [1, 37, 1, u32::MAX.into()]);
    assert_eq!(runs[0].exchange_ppm, 290_000);
}
