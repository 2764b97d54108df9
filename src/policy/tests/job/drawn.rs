//! Jobs of every shape, each drawn from a seed, and the quick set of them that every test run tries.

use std::sync::Arc;

use super::{Faults, Job, Outcome};
use crate::policy::{
    order::{
        blocks::{Mixing, ShardSizes},
        partition::{Sharing, Storage},
        rank::Shuffling,
        share::Tail,
    },
    random::Random,
    schedule::{OnLate, Window},
    tests::ms,
};

/// Names the seed if its job panics.
struct Trial(u64);

impl Drop for Trial {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("to repeat this: cargo bench --bench simulation -- --seed {}", self.0);
        }
    }
}

fn one_of<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len() as u64) as usize].clone()
}

impl Job {
    /// Runs the job of a seed.
    pub fn trial(seed: u64) -> Outcome {
        let _trial = Trial(seed);
        Self::drawn(seed).run()
    }

    /// Any twelve seeds in a row have every size, up to 1, 2, 4, … 2,048 ranks.
    pub fn drawn(seed: u64) -> Self {
        let random = &mut Random::new("a job", &[seed]);
        let (most, per_node) = (1 << (seed % 12), 1 << random.below(seed % 12 + 1).min(3));
        let any_ranks = |random: &mut Random| {
            let fewer = most - random.below(most / per_node) / 2 * per_node;
            one_of(random, &[most, fewer])
        };
        let ranks = any_ranks(random);
        let items = 1 + random.below(12 * most + 1500);
        let (batch, epochs) =
            (1 + random.below((items / ranks / 3).clamp(1, 32)), 1 + random.below(4));
        let tail =
            one_of(random, &[Tail::Pad, Tail::Pad, Tail::Pad, Tail::Drop(batch), Tail::Keep]);
        let shuffling = match random.below(4) {
            0 => {
                let sizes = (0..items).step_by(97).map(|at| (97.min(items - at), at % 2 == 0));
                let shards = ShardSizes { sizes: sizes.collect(), items: None };
                Shuffling::Blocks(
                    Arc::new(shards),
                    Mixing::new(Some(1 + random.below(64)), 1 << 20),
                )
            }
            1 => Shuffling::Nodes(Sharing::new(
                per_node,
                one_of(random, &[0.0, 0.1, 1.0]),
                Storage::Files,
            )),
            _ => Shuffling::Full,
        };
        let restart = |_| {
            // Under the block shuffle the world size can change only between epochs.
            let same = matches!(shuffling, Shuffling::Blocks(..));
            let count = if same { ranks } else { any_ranks(random) };
            (1 + random.below(epochs * (items / ranks / batch + 1)), count)
        };
        let restarts = (0..seed / 12 % 3).map(restart).collect();
        let mut share = |most| random.below(2) * random.below(most);
        let (stalls, sick, hangs, errors) =
            (share(50_000), share(30_000), share(10_000), share(50_000));
        let start = random.below(3000);
        let brownout = (start..start + random.below(10_000), 2 + random.below(30) as u32);
        let brownout = one_of(random, &[None, None, Some(brownout)]);
        let on_late =
            one_of(random, &[OnLate::Wait, OnLate::Swap, OnLate::Replace, OnLate::Replace]);
        let sick_folder = if seed % 5 < 2 { items / 2..items / 2 + items / 6 } else { 0..0 };
        let outage =
            (seed % 11 < 2).then_some((start / 4..start / 4 + 3000, seed.is_multiple_of(11)));
        let in_shards = matches!(shuffling, Shuffling::Blocks(..)) || seed % 7 == 3;
        Self {
            seed,
            shard_samples: in_shards.then_some(97),
            link: (seed % 5 == 1).then_some((per_node, 3_000_000)),
            sampler_depth: (seed % 7 < 2).then_some(1 + seed % 4),
            items,
            sample_bytes: 1000,
            epochs,
            declared: one_of(random, &[true, false]),
            batch,
            step: ms(1 + random.below(100)),
            shuffling,
            tail,
            window: Window {
                samples: one_of(random, &[1, 7, 64, 4096]),
                bytes: one_of(random, &[0, 20_000, u64::MAX, u64::MAX]),
            },
            // As the builder has it for an evaluation.
            on_late: if tail == Tail::Keep { OnLate::Wait } else { on_late },
            deadline: one_of(random, &[None, None, Some(ms(45)), Some(ms(200))]),
            max_replace: one_of(random, &[0, 10_000, 100_000, 1_000_000]),
            hedge_budget: one_of(random, &[0.0, 0.05, 0.05, 0.3]),
            cached: one_of(random, &[true, false]),
            restarts,
            lookahead: ms([0, 300, 120_000, 120_000][(seed / 3 % 4) as usize]),
            ..Self::imagenet(
                ranks,
                Faults { stalls, sick, sick_folder, hangs, errors, brownout, outage },
            )
        }
    }
}

#[test]
fn jobs_of_1_to_2048_ranks_keep_every_promise_at_every_step() {
    let outcomes: Vec<Outcome> = (0..60).map(Job::trial).collect();
    let counts: [fn(&Outcome) -> u64; 5] =
        [|o| o.swapped, |o| o.replaced, |o| o.hedges, |o| o.retries, |o| o.restarts];
    for (nth, count) in counts.into_iter().enumerate() {
        let jobs = outcomes.iter().filter(|outcome| count(outcome) > 0).count();
        assert!(jobs >= 5, "only {jobs} jobs had any of count {nth}");
    }
    assert_eq!(Job::trial(17), outcomes[17], "a seed does not repeat its job");
}

#[test]
fn hedging_swapping_and_replacing_each_keep_a_job_busier() {
    let faults = Faults { stalls: 10_000, sick: 1000, ..Faults::default() };
    let window = Window { samples: 256, bytes: u64::MAX };
    let job = Job {
        items: 16_000,
        window,
        max_replace: 2500,
        lookahead: ms(0),
        ..Job::imagenet(8, faults)
    };
    let [prefetch, hedge, swap, replace] =
        [(0.0, OnLate::Wait), (0.05, OnLate::Wait), (0.05, OnLate::Swap), (0.05, OnLate::Replace)]
            .map(|(hedge_budget, on_late)| Job { hedge_budget, on_late, ..job.clone() }.run())
            .map(|outcome| outcome.utilisation);
    let all = [prefetch, hedge, swap, replace];
    assert!(all.is_sorted_by(|a, b| a < b) && replace > 0.9, "{all:?}");
}

#[test]
fn a_folder_that_hangs_makes_no_lump_under_any_shuffle_or_resume() {
    let faults = Faults { sick_folder: 1000..1800, ..Faults::default() };
    let shards = Arc::new(ShardSizes { sizes: vec![(800, true); 10], items: None });
    let blocks = Shuffling::Blocks(shards, Mixing::new(Some(2000), 1000));
    for (shuffling, resumed_on) in [(Shuffling::Full, 1), (Shuffling::Full, 5), (blocks, 2)] {
        for max_replace in [0, 1_000_000] {
            let (shuffling, restarts) =
                (shuffling.clone(), vec![(40, resumed_on), (70, resumed_on)]);
            let job = Job { items: 8000, epochs: 2, ..Job::imagenet(2, faults.clone()) };
            let window = Window { samples: 256, bytes: u64::MAX };
            let outcome = Job { shuffling, restarts, max_replace, window, ..job }.run();
            assert!(
                outcome.swapped + outcome.replaced > 100 && outcome.most_displaced >= 8,
                "{outcome:?}"
            );
        }
    }
}

#[test]
fn a_job_with_short_epochs_reads_as_far_ahead_as_its_window_allows() {
    let faults = Faults { sick: 2500, ..Faults::default() };
    let job = Job {
        items: 64 * 32,
        epochs: 40,
        step: ms(800),
        lookahead: ms(0),
        ..Job::imagenet(64, faults)
    };
    let [next_only, far] =
        [1, u64::MAX].map(|epochs_ahead| Job { epochs_ahead, ..job.clone() }.run());
    assert!(far.utilisation > 1.5 * next_only.utilisation, "{far:?} {next_only:?}");
    assert_eq!(far.reads, far.samples, "something was read for an epoch that never came");
}

#[test]
fn a_job_replaces_nothing_and_hedges_little_when_the_store_is_slow_for_everyone() {
    let faults = Faults { brownout: Some((500..u64::MAX, 20)), ..Faults::default() };
    let window = Window { samples: 256, bytes: u64::MAX };
    let job =
        Job { items: 8000, epochs: 2, window, max_replace: 1_000_000, ..Job::imagenet(8, faults) };
    let outcome = Job { deadline: Some(ms(200)), lookahead: ms(0), ..job }.run();
    assert!(outcome.swapped > 0 && outcome.replaced == 0, "{outcome:?}");
    assert!(outcome.hedges * 50 < outcome.reads, "{outcome:?}");
}

#[test]
fn a_sampler_hides_late_samples_as_a_loader_does_and_its_workers_wait_where_it_cannot() {
    let faults = Faults { sick: 1000, ..Faults::default() };
    let window = Window { samples: 256, bytes: u64::MAX };
    let job = Job {
        items: 16_000,
        window,
        max_replace: 2500,
        lookahead: ms(0),
        ..Job::imagenet(4, faults)
    };
    let [wait, replace] = [OnLate::Wait, OnLate::Replace]
        .map(|on_late| Job { on_late, sampler_depth: Some(4), ..job.clone() }.run());
    assert!(wait.utilisation < 0.5 && wait.swapped == 0, "{wait:?}");
    assert!(
        replace.utilisation > job.run().utilisation - 0.03 && replace.swapped > 0,
        "{replace:?}"
    );
}

#[test]
fn neighbours_in_a_shard_share_a_request_under_the_block_shuffle_and_hardly_otherwise() {
    let shards = Arc::new(ShardSizes { sizes: vec![(1000, true); 40], items: None });
    let job =
        Job { items: 40_000, shard_samples: Some(1000), ..Job::imagenet(2, Faults::default()) };
    let blocks = Shuffling::Blocks(shards, Mixing::new(None, job.sample_bytes));
    let [full, blocks] =
        [Shuffling::Full, blocks].map(|shuffling| Job { shuffling, ..job.clone() }.run());
    assert!(full.reads * 10 > full.samples * 9, "{full:?}");
    assert!(blocks.reads * 20 < blocks.samples && blocks.utilisation > 0.99, "{blocks:?}");
}

#[test]
fn ranks_behind_one_link_go_as_fast_as_it_carries_their_samples() {
    let job = Job { items: 32_000, on_late: OnLate::Wait, ..Job::imagenet(4, Faults::default()) };
    let needed = 4 * job.batch * job.sample_bytes * 20;
    let [half, double] =
        [needed / 2, needed * 2].map(|rate| Job { link: Some((4, rate)), ..job.clone() }.run());
    assert!((0.45..0.52).contains(&half.utilisation), "{half:?}");
    assert!(double.utilisation > 0.95, "{double:?}");
}
