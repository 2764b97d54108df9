//! A whole job in virtual time: ranks that each run the shipped policy against a faulty store, and
//! meet in an all-reduce after every step. `rank` and `audit` check the promises as it goes.
//!
//! The `simulation` benchmark runs this too.

pub(super) mod audit;
mod drawn;
mod faults;
mod rank;
mod row;

use std::{sync::Arc, time::Duration};

pub use self::faults::Faults;
use self::{
    audit::Tally,
    rank::{Rank, Saved},
};
use super::ms;
use crate::policy::{
    order::{
        blocks::{BlockOrder, Mixing, Shards},
        partition::Sharing,
        progress::EpochProgress,
        rank::{Order, RankOrder},
        share::{Remainder, Share, Tail},
        shuffle::Permutation,
    },
    schedule::{
        allowance::Allowance,
        ladder::{OnLate, Window},
    },
};

#[derive(Debug, Clone)]
pub enum Shuffle {
    Full,
    Blocks(Arc<Shards>, Mixing),
    Nodes(Sharing),
}

/// Everything that decides a run.
#[derive(Debug, Clone)]
pub struct Job {
    pub seed: u64,
    pub items: u64,
    /// Samples weigh from half of this to half as much again.
    pub sample_bytes: u64,
    pub ranks: u64,
    pub epochs: u64,
    /// Whether the loaders are told how many epochs there are.
    pub declared: bool,
    pub batch: u64,
    pub step: Duration,
    pub shuffle: Shuffle,
    pub tail: Tail,
    pub window: Window,
    pub on_late: OnLate,
    pub deadline: Option<Duration>,
    /// In millionths, so that the bound can be worked out exactly.
    pub max_replace: u64,
    pub hedge_budget: f64,
    /// Whether a sample that a rank was the last to read is a hit. It can stand in either way.
    pub cached: bool,
    /// The most epochs to read into, for comparison with the policy's own choice.
    pub epochs_ahead: u64,
    pub faults: Faults,
    /// After so many steps in all, the job is stopped and resumed on so many ranks.
    pub restarts: Vec<(u64, u64)>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Outcome {
    /// Time spent in steps, over the time from the first batch on.
    pub utilisation: f64,
    pub samples: u64,
    pub swapped: u64,
    pub replaced: u64,
    /// The most samples of 256 in a row that were out of their place.
    pub most_displaced: u64,
    pub reads: u64,
    pub hedges: u64,
    pub retries: u64,
    pub restarts: u64,
}

/// What the ranks share.
struct World {
    /// For each item, the rank that read it last.
    holders: Vec<Option<u32>>,
    tally: Tally,
    outcome: Outcome,
}

impl Job {
    /// ImageNet's shape for one epoch, with batches of 32, a 50 ms step and default settings.
    pub fn imagenet(ranks: u64, faults: Faults) -> Self {
        Self {
            seed: 0,
            items: 1_281_167,
            sample_bytes: 110 << 10,
            ranks,
            epochs: 1,
            declared: true,
            batch: 32,
            step: ms(50),
            shuffle: Shuffle::Full,
            tail: Tail::Pad,
            window: Window { samples: 4096, bytes: 256 << 20 },
            on_late: OnLate::Replace,
            deadline: None,
            max_replace: 100,
            hedge_budget: 0.05,
            cached: false,
            epochs_ahead: u64::MAX,
            faults,
            restarts: Vec::new(),
        }
    }

    /// Panics if a promise is broken.
    pub fn run(&self) -> Outcome {
        let mut world = World {
            holders: vec![None; self.items as usize],
            tally: Tally::default(),
            outcome: Outcome::default(),
        };
        let start = |rank| Rank::new(self, self.share(rank, self.ranks), Saved::default());
        let mut ranks: Vec<Rank> = (0..self.ranks).map(start).collect();
        let (mut now, mut first_batch, mut steps) = (Duration::ZERO, None, 0);
        for epoch in 0..self.epochs {
            let mut rest = Remainder::default();
            world.tally = Tally::new(self.items, self.tail, ranks.len() as u64);
            ranks.iter_mut().for_each(|rank| rank.begin(epoch, &rest, None, now, &mut world));
            loop {
                let batches: Vec<(u64, Duration)> =
                    ranks.iter_mut().map(|rank| rank.batch(now, &mut world)).collect();
                audit::all_reduce(self.tail, batches.iter().map(|batch| batch.0));
                let served = batches.iter().filter(|batch| batch.0 > 0);
                let Some(ready) = served.map(|batch| batch.1).max() else { break };
                first_batch.get_or_insert(ready);
                (now, steps) = (ready + self.step, steps + 1);
                if let Some(&(_, count)) = self.restarts.iter().find(|(at, _)| *at == steps) {
                    ranks = self.restart(ranks, count, (epoch, &mut rest), now, &mut world);
                }
            }
            ranks.iter().for_each(Rank::check_the_ledger);
            world.tally.finish();
        }
        let lasted = now - first_batch.unwrap_or(now);
        Outcome {
            utilisation: (self.step * steps as u32).div_duration_f64(lasted),
            ..world.outcome
        }
    }

    /// As a loader resumes: from its own state, or on another world size from all of them.
    fn restart(
        &self,
        old: Vec<Rank>,
        count: u64,
        (epoch, rest): (u64, &mut Remainder),
        now: Duration,
        world: &mut World,
    ) -> Vec<Rank<'_>> {
        old.iter().for_each(Rank::check_the_ledger);
        let mut saved: Vec<Saved> = old.into_iter().map(Rank::stop).collect();
        let before = saved.len() as u64;
        if count != before {
            saved.sort_by_key(|saved| saved.turn);
            let progress: Vec<&EpochProgress> = saved.iter().map(|saved| &saved.progress).collect();
            *rest = rest.after(self.items, &progress);
            if let Shuffle::Nodes(sharing) = self.shuffle {
                rest.nodes = rest.nodes.or((before / sharing.ranks_per_node).try_into().ok());
            }
            world.tally.deal_again(count);
            let all = Allowance {
                planned: saved.iter().map(|saved| saved.allowance.planned).sum(),
                replaced: saved.iter().map(|saved| saved.allowance.replaced).sum(),
            };
            let part = |rank| Saved {
                allowance: all.part(rank, count),
                progress: rest.start(
                    self.items,
                    self.plan(epoch, self.share(rank, count), rest.clone()).share,
                ),
                ..Saved::default()
            };
            saved = (0..count).map(part).collect();
        }
        world.outcome.restarts += 1;
        let replaced: u64 = saved.iter().map(|saved| saved.allowance.replaced).sum();
        assert_eq!(replaced, world.outcome.replaced, "promise 4: the count survives a resume");
        let resume = |(rank, saved): (u64, Saved)| {
            let progress = saved.progress.clone();
            let mut resumed = Rank::new(self, self.share(rank, count), saved);
            resumed.begin(epoch, rest, Some(progress), now, world);
            resumed
        };
        (0..).zip(saved).map(resume).collect()
    }

    fn share(&self, rank: u64, world_size: u64) -> Share {
        Share { rank, world_size, tail: self.tail }
    }

    fn plan(&self, epoch: u64, share: Share, rest: Remainder) -> RankOrder {
        let Self { seed, items, .. } = *self;
        let order = match &self.shuffle {
            Shuffle::Full => Order::Shuffled(Permutation::of_epoch(items, seed, epoch)),
            Shuffle::Blocks(shards, mixing) => {
                Order::Blocks(BlockOrder::new(shards.clone(), *mixing, seed, epoch))
            }
            Shuffle::Nodes(sharing) => {
                return RankOrder::of_node(*sharing, items, [seed, epoch], share, rest);
            }
        };
        RankOrder { order, items, share, rest }
    }

    fn size_of(&self, item: u64) -> u64 {
        self.sample_bytes / 2 + item.wrapping_mul(0x9e37_79b9) % self.sample_bytes
    }
}
