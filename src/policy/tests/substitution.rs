//! Bounded substitution: within the allowance, only for lateness, and only to end a wait.

use proptest::{collection::vec, prelude::*};

use super::{
    check,
    rank::{Conditions, Epoch, Fate, Served, any_fate, any_window, conditions, late, timely},
};
use crate::policy::{
    order::progress::EpochProgress,
    schedule::{OnLate, Window, allowance::Allowance},
};

/// Shares are drawn in these parts, so that the bound can be worked out exactly.
const PARTS: u64 = 10_000;

fn share(parts: u64) -> f64 {
    parts as f64 / PARTS as f64
}

fn replacing(fate: impl Strategy<Value = Fate>) -> impl Strategy<Value = Conditions> {
    conditions(fate).prop_map(|conditions| Conditions { on_late: OnLate::Replace, ..conditions })
}

fn replaced(served: &[Served]) -> Vec<u64> {
    let turns = served.iter().map(|served| served.turn);
    turns.filter(|turn| turn.stand_in.is_some()).map(|turn| turn.position).collect()
}

/// A `narrow` window shows too few reads at a time, and `most` may be late before the rest are.
fn assert_replaces_only_before_it_can_tell(conditions: &Conditions, narrow: Window, most: usize) {
    let len = conditions.fates.len() as u64;
    let within = |window| replaced(&Epoch { len, window, allowance: len }.serve_all(conditions));
    assert_eq!(within(Window { samples: len, bytes: u64::MAX }), [0; 0]);
    assert!(within(narrow).len() <= most);
}

#[test]
fn the_allowance_is_the_floor_of_the_share_with_no_rounding_error() {
    let planned =
        prop_oneof![0..1000_u64, (0..1_000_000_u64).prop_map(|n| n * 100), 0..1_u64 << 48];
    check(2000, (0..=PARTS, planned, 0..50_u64), |(parts, planned, replaced)| {
        let left = Allowance { planned, replaced }.left(share(parts), 0);
        assert_eq!(left, (planned * parts / PARTS).saturating_sub(replaced));
    });
}

#[test]
fn replacements_stay_within_the_share_at_every_moment_across_epochs_and_resumes() {
    let epochs = vec(vec((replacing(any_fate()), 0..90_usize), 1..4), 1..5);
    let inputs = (1..60_u64, any_window(), 0..2500_u64, any::<bool>(), epochs);
    let reached = std::cell::Cell::new(0);
    check(250, inputs, |(len, window, parts, is_declared, epochs)| {
        let declared = if is_declared { len * epochs.len() as u64 } else { 0 };
        let mut allowance = Allowance::default();
        for (begun, stretches) in (1..).zip(epochs) {
            let bound = (begun * len).max(declared) * parts / PARTS;
            let mut progress = EpochProgress::default();
            allowance.planned += len;
            for (conditions, most) in stretches {
                let epoch =
                    Epoch { len, window, allowance: allowance.left(share(parts), declared) };
                for served in epoch.serve(&progress.clone(), &conditions, most) {
                    progress.advance(served.turn);
                    allowance.replaced += u64::from(served.turn.stand_in.is_some());
                    assert!(allowance.replaced <= bound);
                }
            }
            reached.set(reached.get() + u32::from(bound > 0 && allowance.replaced == bound));
        }
    });
    assert!(reached.get() >= 5, "only {} runs came up to the bound", reached.get());
}

#[test]
fn another_world_size_keeps_the_count_and_gains_no_allowance() {
    let inputs = (0..100_000_u64, 0..500_u64, 0..=100_u64, 1..70_u64);
    check(1000, inputs, |(planned, parts, percent_spent, world_size)| {
        let bound = planned * parts / PARTS;
        let job = Allowance { planned, replaced: bound * percent_spent / 100 };
        let ranks: Vec<_> = (0..world_size).map(|rank| job.part(rank, world_size)).collect();
        assert_eq!(ranks.iter().map(|rank| rank.planned).sum::<u64>(), job.planned);
        assert_eq!(ranks.iter().map(|rank| rank.replaced).sum::<u64>(), job.replaced);
        let left: u64 = ranks.iter().map(|rank| rank.left(share(parts), 0)).sum();
        assert!(job.replaced + left <= bound);
    });
}

#[test]
fn only_late_samples_are_replaced_and_only_when_that_ends_the_wait() {
    let inputs = (1..100_u64, any_window(), 0..20_u64, conditions(any_fate()));
    let seen = std::cell::Cell::new(0);
    check(500, inputs, |(len, window, allowance, conditions)| {
        let served = Epoch { len, window, allowance }.serve_all(&conditions);
        seen.set(seen.get() + u32::from(!replaced(&served).is_empty()));
        assert!(replaced(&served).len() as u64 <= allowance);
        let (mut progress, mut displaced) = (EpochProgress::default(), 0);
        for Served { turn, arrived, late, .. } in served {
            if turn.stand_in.is_some() {
                assert_eq!(conditions.on_late, OnLate::Replace);
                assert!(!arrived && late.contains(&turn.position));
                // With few late samples and room for them, it waits for the epoch's end.
                let roomy = window.bytes == u64::MAX && window.samples > 8 && late.len() < 8;
                let is_last = progress.served() + late.len() as u64 == len;
                assert!(is_last || !roomy || displaced > 8);
            }
            displaced += u64::from(turn.position < progress.cursor);
            progress.advance(turn);
        }
    });
    assert!(seen.get() >= 50, "only {} runs replaced anything", seen.get());
}

#[test]
fn a_few_samples_that_never_come_are_replaced_and_no_others() {
    let hung = prop::collection::btree_set(0..100_u64, 1..8);
    check(200, (hung, 8..40_u64, replacing(timely())), |(hung, samples, mut conditions)| {
        conditions.fates = conditions.fates.into_iter().cycle().take(100).collect();
        hung.iter().for_each(|&position| conditions.fates[position as usize] = Fate::Hang);
        conditions.is_sampler = false;
        let (window, needed) = (Window { samples, bytes: u64::MAX }, hung.len() as u64);
        let with =
            |allowance| replaced(&Epoch { len: 100, window, allowance }.serve_all(&conditions));
        assert!(with(needed).iter().eq(&hung));
        assert_eq!(with(needed - 1), [0; 0]);
    });
}

#[test]
fn nothing_is_replaced_when_the_store_is_slow_for_everyone() {
    // Hits say nothing about the store, so they may lie anywhere among the slow reads.
    let slow = vec((prop_oneof![9 => late(), 1 => Just(Fate::Hang)], 0..3_usize), 16..80);
    check(300, (slow, any_window(), replacing(late())), |(slow, window, mut conditions)| {
        let with_hits = |(fate, hits)| std::iter::repeat_n(Fate::Hit, hits).chain([fate]);
        conditions.fates = slow.into_iter().flat_map(with_hits).collect();
        assert_replaces_only_before_it_can_tell(&conditions, window, 15);
    });
}

#[test]
fn nothing_is_replaced_when_the_store_turns_slow_for_everyone_late_in_an_epoch() {
    let inputs =
        (vec(timely(), 0..150), 40..80_usize, 101..5000_u64, any_window(), replacing(late()));
    check(200, inputs, |(healthy, slow, takes, window, mut conditions)| {
        // They start after the healthy reads, as the limiter lets reads through in order.
        conditions.fates = [healthy, vec![Fate::Read { queued: 300, takes }; slow]].concat();
        assert_replaces_only_before_it_can_tell(&conditions, window, 32);
    });
}
