//! A whole job in virtual time: ranks that each run the shipped policy against a faulty store, and
//! meet in an all-reduce after every step. `rank` and `audit` check the promises as it goes.
//!
//! The `simulation` benchmark runs this too.

pub(super) mod audit;
mod drawn;
mod faults;
mod lead;
mod network;
mod rank;
mod reads;
mod stalls;

use std::{cell::Cell, rc::Rc, time::Duration};

pub use self::faults::Faults;
use self::{
    audit::Tally,
    network::Link,
    rank::{Rank, Saved},
};
use super::ms;
use crate::policy::{
    order::{
        blocks::Mixing,
        progress::EpochProgress,
        rank::{RankOrder, Shuffling},
        share::{Remainder, Share, Tail},
    },
    schedule::{OnLate, Window, allowance::Allowance, lead::LOOKAHEAD},
};

/// By this time, what was slow at the start of a run has arrived.
const SETTLED: Duration = Duration::from_secs(7);

/// Everything that decides a run.
#[derive(Debug, Clone)]
pub struct Job {
    pub seed: u64,
    pub items: u64,
    /// Samples in shards weigh this, and files from half of it to half as much again.
    pub sample_bytes: u64,
    /// If samples lie in shards and are read by range, how many each shard has.
    pub shard_samples: Option<u64>,
    /// How many ranks share a link, and the bytes that it carries in a second.
    pub link: Option<(u64, u64)>,
    /// Under a sampler, how many batches its `DataLoader` draws ahead of the training.
    pub sampler_depth: Option<u64>,
    pub ranks: u64,
    /// Each rank on a link starts this long after the one before it.
    pub stagger: Duration,
    pub epochs: u64,
    /// Whether the loaders are told how many epochs there are.
    pub declared: bool,
    pub batch: u64,
    pub step: Duration,
    pub shuffling: Shuffling,
    pub tail: Tail,
    pub window: Window,
    pub lookahead: Duration,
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
    /// The same from `SETTLED` after the first batch on.
    pub later_utilisation: f64,
    pub first_batch: Duration,
    /// After the first batch.
    pub longest_wait: Duration,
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
pub struct World {
    /// For each item, the rank that read it last.
    holders: Rc<[Cell<Option<u32>>]>,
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
            shard_samples: None,
            link: None,
            sampler_depth: None,
            ranks,
            stagger: Duration::ZERO,
            epochs: 1,
            declared: true,
            batch: 32,
            step: ms(50),
            shuffling: Shuffling::Full,
            tail: Tail::Pad,
            window: Window { samples: 4096, bytes: 256 << 20 },
            lookahead: LOOKAHEAD,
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
            holders: vec![Cell::new(None); self.items as usize].into(),
            tally: Tally::default(),
            outcome: Outcome::default(),
        };
        let mut ranks = self.start((0..self.ranks).map(|_| Saved::default()).collect());
        let (mut now, mut first_batch, mut steps) = (Duration::ZERO, None, 0);
        let mut settled = None;
        for epoch in 0..self.epochs {
            let mut rest = Remainder::default();
            world.tally = Tally::new(self.items, self.tail, ranks.len() as u64);
            for nth in 0..self.ranks_per_link() {
                now += self.stagger * u32::from(epoch == 0 && nth > 0);
                for node in ranks.chunks_mut(self.ranks_per_link()) {
                    while wake_next(node, now, &mut world).is_some() {}
                    if let Some(rank) = node.get_mut(nth) {
                        rank.begin(epoch, &rest, false, now, &world);
                    }
                }
            }
            loop {
                let nodes = ranks.chunks_mut(self.ranks_per_link());
                let batches: Vec<_> =
                    nodes.flat_map(|node| batches(node, now, &mut world)).collect();
                audit::all_reduce(self.tail, batches.iter().map(|batch| batch.0));
                let served = batches.iter().filter(|batch| batch.0 > 0);
                let Some(ready) = served.map(|batch| batch.1).max() else { break };
                if ready > *first_batch.get_or_insert(ready) {
                    world.outcome.longest_wait = world.outcome.longest_wait.max(ready - now);
                }
                if first_batch.is_some_and(|first| ready >= first + SETTLED) {
                    settled.get_or_insert((ready, steps));
                }
                (now, steps) = (ready + self.step, steps + 1);
                if let Some(&(_, count)) = self.restarts.iter().find(|(at, _)| *at == steps) {
                    ranks = self.restart(ranks, count, (epoch, &mut rest), now, &mut world);
                }
            }
            ranks.iter_mut().for_each(Rank::check_the_ledger);
            world.tally.finish();
        }
        let lasted = now - first_batch.unwrap_or(now);
        let (since, before) = settled.unwrap_or((now - lasted, 0));
        Outcome {
            first_batch: first_batch.unwrap_or(now),
            later_utilisation: (self.step * (steps - before) as u32).div_duration_f64(now - since),
            utilisation: (self.step * steps as u32).div_duration_f64(lasted),
            ..world.outcome
        }
    }

    /// As a loader resumes: from its own state, or on another world size from all of them.
    fn restart(
        &self,
        mut old: Vec<Rank>,
        count: u64,
        (epoch, rest): (u64, &mut Remainder),
        now: Duration,
        world: &mut World,
    ) -> Vec<Rank> {
        old.iter_mut().for_each(Rank::check_the_ledger);
        let mut saved: Vec<Saved> = old.into_iter().map(Rank::stop).collect();
        let before = saved.len() as u64;
        if count != before {
            saved.sort_by_key(|saved| saved.turn);
            let progress: Vec<&EpochProgress> = saved.iter().map(|saved| &saved.progress).collect();
            *rest = rest.after(self.items, &progress);
            if let Shuffling::Nodes(sharing) = self.shuffling {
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
        let mut ranks = self.start(saved);
        ranks.iter_mut().for_each(|rank| rank.begin(epoch, rest, true, now, world));
        ranks
    }

    fn start(&self, saved: Vec<Saved>) -> Vec<Rank> {
        let (job, count, mut link) =
            (Rc::new(self.clone()), saved.len() as u64, Rc::<Link>::default());
        let start = |(rank, saved): (usize, Saved)| {
            if rank.is_multiple_of(self.ranks_per_link()) {
                link = Rc::default();
            }
            Rank::new(&job, self.share(rank as u64, count), link.clone(), saved)
        };
        saved.into_iter().enumerate().map(start).collect()
    }

    fn ranks_per_link(&self) -> usize {
        self.link.map_or(1, |(ranks, _)| ranks as usize)
    }

    fn share(&self, rank: u64, world_size: u64) -> Share {
        Share { rank, world_size, tail: self.tail }
    }

    fn plan(&self, epoch: u64, share: Share, rest: Remainder) -> RankOrder {
        RankOrder::of_epoch(&self.shuffling, self.items, [self.seed, epoch], share, rest)
    }

    fn epoch_len(&self, share: Share) -> u64 {
        let share = if let Shuffling::Nodes(sharing) = self.shuffling {
            sharing.turn(share)
        } else {
            share
        };
        share.len(self.items, &Remainder::default())
    }

    fn mixing(&self) -> Option<Mixing> {
        if let Shuffling::Blocks(_, mixing) = self.shuffling { Some(mixing) } else { None }
    }

    /// In which the window is filled.
    fn step(&self) -> Window {
        self.window.step(self.shard_samples.map(|_| self.sample_bytes), self.mixing())
    }

    fn size_of(&self, item: u64) -> u64 {
        match self.shard_samples {
            Some(_) => self.sample_bytes,
            None => self.sample_bytes / 2 + item.wrapping_mul(0x9e37_79b9) % self.sample_bytes,
        }
    }
}

/// The ranks on one link ask for a batch at the time `now`. Returns each one's size, and when it
/// is there.
fn batches(node: &mut [Rank], mut now: Duration, world: &mut World) -> Vec<(u64, Duration)> {
    let mut batches = vec![Err(None); node.len()];
    loop {
        while wake_next(node, now, world).is_some() {}
        for (rank, batch) in node.iter_mut().zip(&mut batches).filter(|(_, batch)| batch.is_err()) {
            *batch = rank.poll_batch(now, world).map(|size| (size, now));
            batch.iter().for_each(|&(size, _)| rank.network.borrow_mut().client.took(size, now));
        }
        if let Ok(batches) = batches.iter().copied().collect() {
            return batches;
        }
        let timers = batches.iter().filter_map(|batch| batch.err()?);
        let events = node.iter().filter_map(|rank| rank.network.borrow().client.next_wake());
        now = timers.chain(events).min().expect("a rank waits for nothing").max(now);
    }
}

/// Lets the earliest event on a link happen, unless it comes after the time `now`.
fn wake_next(node: &[Rank], now: Duration, world: &mut World) -> Option<()> {
    let events =
        node.iter().filter_map(|rank| Some((rank.network.borrow().client.next_wake()?, rank)));
    let (_, rank) = events.min_by_key(|&(at, _)| at).filter(|&(at, _)| at <= now)?;
    rank.network.borrow_mut().wake_next(world);
    Some(())
}
