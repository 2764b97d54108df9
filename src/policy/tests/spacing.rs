//! No lumps: late samples come back at a pace, whatever hangs, resumes or ends.

use std::cell::Cell;

use super::{
    check,
    job::audit::Lumps,
    ms,
    rank::{
        Conditions, Epoch, Fate, Served, advance, arriving, conditions, late, positions, timely,
    },
};
use crate::policy::{
    order::{
        progress::{EpochProgress, Turn},
        share::{Remainder, Share, Tail},
    },
    schedule::{
        Next, OnLate, Schedule, Window,
        replay::{Recording, Script},
        spacing::{Displaced, Spacing},
    },
};

use proptest::{collection::vec, prelude::*};

const ROOMY: Window = Window { samples: 4096, bytes: u64::MAX };

/// Every tenth sample has this fate, and the others come at once.
fn one_class(fate: Fate, on_late: OnLate, is_sampler: bool) -> Conditions {
    let mut fates = vec![Fate::Read { queued: 0, takes: 0 }; 10];
    fates[3] = fate;
    Conditions { fates, on_late, batch: 32, step: 50, is_sampler }
}

fn owing(owed: u64) -> EpochProgress {
    EpochProgress { cursor: owed, late: (0..owed).collect(), ..EpochProgress::default() }
}

/// Where samples were served out of their place, and the most that were owed at once.
fn displaced(mut progress: EpochProgress, served: &[Served]) -> (Vec<usize>, usize) {
    let (mut places, mut most) = (Vec::new(), 0);
    for (at, served) in served.iter().enumerate() {
        places.extend((served.turn.position < progress.cursor).then_some(at));
        progress.advance(served.turn);
        most = most.max(progress.late.len());
    }
    (places, most)
}

#[test]
fn of_any_256_samples_at_most_16_are_out_of_place_across_resumes_and_epochs() {
    let fate = || prop_oneof![3 => timely(), 1 => late(), 1 => Just(Fate::Hang)];
    let epoch = (vec((conditions(fate()), 0..400_usize), 0..4), conditions(arriving()));
    let len = prop_oneof![1..80_u64, 80..300_u64, 300..900_u64];
    let window = prop_oneof![1..40_u64, 40..400_u64];
    let reached = Cell::new(0);
    check(120, (len, window, 0..40_u64, vec(epoch, 1..5)), |(len, samples, allowance, epochs)| {
        let epoch = Epoch { len, window: Window { samples, ..ROOMY }, allowance };
        let (mut before, mut lumps, mut most) = (Displaced::default(), Lumps::default(), 0);
        for (stretches, last) in epochs {
            let mut progress = EpochProgress::default();
            for (conditions, count) in stretches.into_iter().chain([(last, usize::MAX)]) {
                for served in epoch.serve_after(&before, &progress, &conditions, count) {
                    let is_displaced = served.turn.position < progress.cursor;
                    before.advance(is_displaced);
                    most = lumps.serve(is_displaced).max(most);
                    progress.advance(served.turn);
                    let left = len - progress.served();
                    assert!(progress.late.len() as u64 <= left / 32 + 8);
                }
            }
            assert_eq!(progress.served(), len);
        }
        assert!(most <= 16, "{most} were out of place");
        reached.set(reached.get() + u32::from(most >= 15));
    });
    assert!(reached.get() >= 10, "only {} runs came up to the bound", reached.get());
}

#[test]
fn a_class_that_hangs_comes_back_one_in_32_with_at_most_256_owed() {
    let slow = Fate::Read { queued: 0, takes: 30_000 };
    for (fate, is_sampler) in [(slow, false), (Fate::Hang, true)] {
        let epoch = Epoch { len: 20_000, window: ROOMY, allowance: 0 };
        let served = epoch.serve_all(&one_class(fate, OnLate::Swap, is_sampler));
        let (places, most_owed) = displaced(EpochProgress::default(), &served);
        let paced: Vec<_> = places.into_iter().filter(|&at| at < 20_000 - 8).collect();
        assert_eq!((served.len(), most_owed), (20_000, 256));
        assert!(paced.len() >= 248 && paced.is_sorted_by(|one, next| one + 32 <= *next));
    }
}

#[test]
fn stand_ins_are_spread_as_the_samples_that_they_replace_were() {
    let epoch = Epoch { len: 6400, window: ROOMY, allowance: 640 };
    let served = epoch.serve_all(&one_class(Fate::Hang, OnLate::Replace, false));
    let stood_in: Vec<bool> = served.iter().map(|served| served.turn.stand_in.is_some()).collect();
    let count = |stretch: &[bool]| stretch.iter().filter(|&&stood_in| stood_in).count();
    assert_eq!((served.len(), count(&stood_in)), (6400, 640));
    assert!(stood_in.windows(256).all(|stretch| count(stretch) <= 26 + 16));
}

#[test]
fn at_the_limit_the_allowance_is_spent_in_place_and_then_the_head_is_waited_for() {
    let epoch = Epoch { len: 20_000, window: ROOMY, allowance: 2 };
    let served = epoch.serve_all(&one_class(Fate::Hang, OnLate::Replace, false));
    let replaced = served.iter().filter(|served| served.turn.stand_in.is_some());
    assert!(replaced.map(|served| served.turn.position).eq([2563, 2573]));
    assert_eq!(positions(&served).last(), Some(&2582));
}

#[test]
fn a_sample_that_nothing_has_overtaken_is_served_as_soon_as_it_comes() {
    let slow = Fate::Read { queued: 0, takes: 900 };
    let conditions = Conditions { fates: vec![slow], ..one_class(slow, OnLate::Swap, false) };
    let served = Epoch { len: 1000, window: ROOMY, allowance: 0 }.serve_all(&conditions);
    assert!(positions(&served).into_iter().eq(0..1000));
}

#[test]
fn under_the_block_shuffle_a_late_range_is_set_aside_whole() {
    let (len, from) = (100_000, EpochProgress::default());
    for (span, next) in [(Some(2048), Next::Serve(600)), (None, Next::Blocked(0))] {
        let spacing = Spacing::new(len, &from, span, &Displaced::default());
        let mut schedule = Schedule::new(len, &from, ROOMY, OnLate::Swap, spacing);
        while let Some(position) = schedule.admit(|_| 1) {
            schedule.started(position, ms(0));
        }
        schedule.arrived(600, 1, ms(0), |_| ms(100));
        assert_eq!(schedule.next(ms(100), 0, |_| ms(100)), next);
    }
}

#[test]
fn a_resume_that_owes_more_than_the_pace_can_take_spreads_it_evenly_within_the_window() {
    for on_late in [OnLate::Wait, OnLate::Swap] {
        let epoch = Epoch { len: 3000, window: Window { samples: 16, ..ROOMY }, allowance: 0 };
        let served = epoch.serve(&owing(600), &one_class(Fate::Hit, on_late, false), usize::MAX);
        let (places, _) = displaced(owing(600), &served);
        assert_eq!((served.len(), places.len()), (3000, 600));
        assert!(places.windows(10).all(|ten| ten[9] - ten[0] >= 36 || ten[9] >= 2990));
        assert!(served.iter().all(|served| served.held.len() <= 32));
    }
}

#[test]
fn what_was_late_on_another_world_size_is_owed_by_the_new_ranks() {
    let epoch = Epoch { len: 8000, window: ROOMY, allowance: 0 };
    let mut late = EpochProgress::default();
    let served = epoch.serve(&late, &one_class(Fate::Hang, OnLate::Swap, false), 900);
    advance(&mut late, &served);
    let timely = EpochProgress { cursor: 900, ..EpochProgress::default() };
    let rest = Remainder::default().after(16_000, &[&late, &timely]);
    assert_eq!((rest.late, rest.head.len()), (100, 200));
    assert!(rest.head[..100].iter().all(|place| place % 20 == 6));
    let start = |rank| rest.start(16_000, Share { rank, world_size: 3, tail: Tail::Pad });
    assert_eq!([0, 1, 2].map(start), [34, 33, 33].map(owing));
}

#[test]
fn a_replay_that_outruns_its_record_serves_what_is_owed_at_the_pace() {
    let overtaken: Vec<_> = (0..20).map(|position| (0, position)).collect();
    let late_at = |paced| {
        let recording = Recording { overtaken: overtaken.clone(), paced, ..Recording::default() };
        let script = Script::new(&recording, 1000).unwrap();
        (0..1000).filter(|&at| script.turn(at).position < 20).collect::<Vec<u64>>()
    };
    assert!(late_at(true).into_iter().eq((616..1000).step_by(32).chain(992..1000)));
    // A run that kept no pace may have got to any point without serving them.
    assert!(late_at(false).into_iter().eq(980..1000));
}

#[test]
fn a_resume_from_a_place_that_the_record_does_not_lead_to_shows_that_it_is_cut_short() {
    let stand_in = Turn { position: 0, stand_in: Some(9) };
    let is_cut = |overtaken: &[(u64, u64)], turns: &[(u64, Turn)], late: &[u64]| {
        let (overtaken, turns) = (overtaken.to_vec(), turns.to_vec());
        let mut recording = Recording { overtaken, turns, ..Recording::default() };
        let late = late.iter().copied().collect();
        recording.resume(EpochProgress { cursor: 8, late, stand_ins: [9].into() });
        recording.cut_short
    };
    assert!(!is_cut(&[(1, 1)], &[(0, stand_in)], &[1]));
    assert!(is_cut(&[], &[(0, stand_in)], &[1]) && is_cut(&[(1, 1)], &[], &[1]));
}
