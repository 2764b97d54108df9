//! Exactly once: over all ranks, across resumes and changes of world size, within a bounded window.

use std::collections::BTreeMap;

use super::{
    check,
    rank::{
        Conditions, Epoch, Fate, LARGEST, Served, advance, any_fate, any_window, arriving,
        conditions, positions, size_of, timely,
    },
};
use crate::policy::{
    order::{
        plan::Plan,
        progress::EpochProgress,
        rank::{Order, RankOrder},
        share::{Remainder, Share, Tail},
        shuffle::Permutation,
    },
    schedule::{OnLate, Window},
};

use proptest::{collection::vec, prelude::*};

/// Stretches that end at any point or at a hang, and a last one in which everything arrives.
type Stretches = (Vec<(Conditions, usize)>, Conditions);

fn stretches() -> impl Strategy<Value = Stretches> {
    (vec((conditions(any_fate()), 0..60_usize), 0..4), conditions(arriving()))
}

/// Calls `look` at each turn with the progress before it, and returns all turns.
fn resumed(
    epoch: Epoch,
    (early, last): &Stretches,
    mut look: impl FnMut(&EpochProgress, &Served),
) -> Vec<Served> {
    let (mut progress, mut all) = (EpochProgress::default(), Vec::new());
    let early = early.iter().map(|(conditions, most)| (conditions, *most));
    for (conditions, most) in early.chain([(last, usize::MAX)]) {
        for served in epoch.serve(&progress.clone(), conditions, most) {
            look(&progress, &served);
            progress.advance(served.turn);
            all.push(served);
            assert!(progress.fits(epoch.len) && progress.served() == all.len() as u64);
        }
    }
    all
}

fn any_tail() -> impl Strategy<Value = Tail> {
    prop_oneof![Just(Tail::Pad), Just(Tail::Keep), (1..6_u64).prop_map(Tail::Drop)]
}

fn plans(items: u64, world_size: u64, tail: Tail, rest: &Remainder) -> Vec<RankOrder> {
    let order = Order::Shuffled(Permutation::of_epoch(items, 7, 0));
    let shares = (0..world_size).map(|rank| Share { rank, world_size, tail });
    shares
        .map(|share| RankOrder { order: order.clone(), items, share, rest: rest.clone() })
        .collect()
}

fn tally(items: impl IntoIterator<Item = u64>) -> BTreeMap<u64, u64> {
    let mut times = BTreeMap::new();
    items.into_iter().for_each(|item| *times.entry(item).or_insert(0) += 1);
    times
}

#[test]
fn the_ranks_together_serve_each_sample_once_plus_the_padding() {
    let ranks = vec(conditions(arriving()), 1..10);
    check(250, (1..150_u64, any_tail(), any_window(), ranks), |(items, tail, window, ranks)| {
        let world_size = ranks.len() as u64;
        let by_rank: Vec<Vec<u64>> = (plans(items, world_size, tail, &Remainder::default()).iter())
            .zip(&ranks)
            .map(|(plan, conditions)| {
                let served = Epoch { len: plan.len(), window, allowance: 0 }.serve_all(conditions);
                positions(&served).into_iter().map(|position| plan.item(position)).collect()
            })
            .collect();
        let (times, first) = (tally(by_rank.concat()), by_rank[0].len() as u64);
        let (distinct, total) = (times.len() as u64, times.values().sum::<u64>());
        let equal = by_rank.iter().all(|rank| rank.len() as u64 == first);
        assert!(times.keys().all(|&item| item < items));
        match tail {
            Tail::Keep => {
                assert_eq!((distinct, total), (items, items));
                assert!(by_rank.iter().all(|rank| first - rank.len() as u64 <= 1));
            }
            Tail::Pad => {
                assert!(equal && distinct == items && total < items + world_size);
                assert!(times.values().all(|&times| times <= total.div_ceil(items)));
            }
            Tail::Drop(batch) => {
                assert!(equal && first % batch == 0);
                assert!(distinct == total && items - total < world_size * batch);
            }
        }
    });
}

#[test]
fn a_rank_that_stops_and_resumes_anywhere_settles_each_position_once() {
    check(
        300,
        (0..120_u64, any_window(), 0..6_u64, stretches()),
        |(len, window, allowance, run)| {
            let served = resumed(Epoch { len, window, allowance }, &run, |_, _| {});
            let mut settled = positions(&served);
            settled.sort_unstable();
            assert!(settled.into_iter().eq(0..len));
        },
    );
}

#[test]
fn no_sample_is_served_more_than_a_window_early() {
    check(
        300,
        (0..120_u64, any_window(), 0..6_u64, stretches()),
        |(len, window, allowance, run)| {
            resumed(Epoch { len, window, allowance }, &run, |before, served| {
                assert!(served.turn.position <= before.served() + window.samples);
            });
        },
    );
}

#[test]
fn only_a_late_sample_is_overtaken() {
    check(
        300,
        (0..120_u64, any_window(), 0..6_u64, stretches()),
        |(len, window, allowance, run)| {
            resumed(Epoch { len, window, allowance }, &run, |before, served| {
                assert!((before.cursor..served.turn.position).all(|p| served.late.contains(&p)));
            });
        },
    );
}

#[test]
fn the_window_and_the_late_list_are_bounded_in_samples_and_in_bytes() {
    check(
        300,
        (0..120_u64, any_window(), 0..6_u64, stretches()),
        |(len, window, allowance, run)| {
            let fits = |positions: &[u64], windows: u64| {
                let bytes: u64 = positions.iter().map(|&position| size_of(position)).sum();
                positions.len() as u64 <= windows * window.samples
                    && bytes <= window.bytes.max(LARGEST).saturating_mul(windows)
            };
            resumed(Epoch { len, window, allowance }, &run, |before, served| {
                let is_timely = |p: &u64| !served.late.contains(p) && !before.late.contains(p);
                let timely: Vec<u64> = served.held.iter().copied().filter(is_timely).collect();
                let owed: Vec<u64> = before.late.iter().copied().collect();
                assert!(fits(&timely, 1) && fits(&owed, 1) && fits(&served.held, 2));
            });
        },
    );
}

#[test]
fn a_hung_read_holds_back_no_other_sample() {
    let inputs = (1..120_u64, any::<prop::sample::Index>(), any_window(), conditions(timely()));
    check(200, inputs, |(len, hung, window, mut conditions)| {
        let hung = hung.index(len as usize);
        conditions.fates = conditions.fates.into_iter().cycle().take(len as usize).collect();
        (conditions.fates[hung], conditions.on_late, conditions.is_sampler) =
            (Fate::Hang, OnLate::Swap, false);
        let served = Epoch { len, window, allowance: 0 }.serve_all(&conditions);
        assert!(positions(&served).into_iter().eq((0..len).filter(|&p| p != hung as u64)));
    });
}

#[test]
fn a_late_sample_is_served_at_the_first_turn_after_it_arrives() {
    let mut fates = vec![Fate::Hit; 50];
    fates[2] = Fate::Read { queued: 0, takes: 155 };
    let on_late = OnLate::Swap;
    let conditions = Conditions { fates, on_late, batch: 1, step: 10, is_sampler: false };
    let window = Window { samples: 4, bytes: u64::MAX };
    // It is overtaken at 100 ms, and six steps have begun by 155 ms. Its turn comes 32 from
    // the end, unless the epoch is shorter than that.
    for (len, at) in [(12, 8), (40, 8), (41, 9), (39, 38)] {
        let served = positions(&Epoch { len, window, allowance: 0 }.serve_all(&conditions));
        assert_eq!(served.iter().position(|&position| position == 2), Some(at));
    }
}

#[test]
fn changing_the_world_size_again_and_again_loses_and_repeats_nothing() {
    let job = vec((conditions(any_fate()), 0..14_usize), 1..6);
    let inputs = (1..200_u64, any_tail(), any_window(), vec(job, 1..5), 1..8_u64);
    check(250, inputs, |(items, tail, window, jobs, last_world_size)| {
        let (mut rest, mut served_items, mut padding) = (Remainder::default(), Vec::new(), 0);
        for ranks in jobs {
            let plans = plans(items, ranks.len() as u64, tail, &rest);
            let progress: Vec<EpochProgress> = (plans.iter().zip(&ranks))
                .map(|(plan, (conditions, most))| {
                    let (epoch, mut progress) = (
                        Epoch { len: plan.len(), window, allowance: 0 },
                        rest.start(items, plan.share),
                    );
                    let served = epoch.serve(&progress, conditions, *most);
                    served_items.extend(positions(&served).into_iter().map(|p| plan.item(p)));
                    advance(&mut progress, &served);
                    progress
                })
                .collect();
            padding += if tail == Tail::Pad { ranks.len() as u64 - 1 } else { 0 };
            rest = rest.after(items, &progress.iter().collect::<Vec<_>>());
            assert!(rest.fits(items));
        }
        for plan in plans(items, last_world_size, Tail::Keep, &rest) {
            served_items.extend((0..plan.len()).map(|position| plan.item(position)));
        }
        assert!(served_items.len() as u64 <= items + padding);
        assert!(tally(served_items).into_keys().eq(0..items));
    });
}
