//! Accountable: what a ledger records is enough to serve the same order again.

use proptest::{collection::vec, prelude::*, sample::Index};

use super::{
    check,
    rank::{Epoch, any_fate, any_window, conditions},
};
use crate::policy::{
    order::progress::{EpochProgress, Turn},
    schedule::replay::{Recording, Script},
};

/// Takes a turn, and notes what a ledger would.
fn record(recording: &mut Recording, progress: &mut EpochProgress, turn: Turn) {
    let (at, was_overtaken) = (progress.served(), turn.position < progress.cursor);
    recording.overtaken.extend(progress.advance(turn).map(|position| (at, position)));
    if was_overtaken || turn.stand_in.is_some() {
        recording.turns.push((at, turn));
    }
}

/// Every turn of the script, once it is seen to settle each position that is owed exactly once.
fn play(script: &Script, len: u64) -> Vec<Turn> {
    let start = &script.start;
    let turns: Vec<Turn> = (start.served()..len).map(|at| script.turn(at)).collect();
    let mut settled: Vec<u64> = turns.iter().map(|turn| turn.position).collect();
    settled.sort_unstable();
    assert!(settled.into_iter().eq(start.late.iter().copied().chain(start.cursor..len)));
    turns
}

#[test]
fn a_whole_or_cut_recording_replays_what_was_served_and_then_the_rest() {
    let most = prop_oneof![Just(usize::MAX), 0..100_usize];
    let inputs = (0..100_u64, any_window(), 0..20_u64, conditions(any_fate()), most);
    check(400, inputs, |(len, window, allowance, conditions, most)| {
        let (mut recording, mut progress) = (Recording::default(), EpochProgress::default());
        let served = Epoch { len, window, allowance }.serve(&progress, &conditions, most);
        let turns: Vec<Turn> = served.iter().map(|served| served.turn).collect();
        turns.iter().for_each(|&turn| record(&mut recording, &mut progress, turn));
        assert_eq!(play(&Script::new(&recording, len).unwrap(), len)[..turns.len()], turns);
    });
}

#[test]
fn a_run_resumed_from_earlier_states_replays_as_the_training_saw_it() {
    // Each stretch goes back to any state saved so far, in the same ledger or in a new one.
    let stretch = (conditions(any_fate()), 0..100_usize, any::<Index>(), prop::bool::weighted(0.3));
    let inputs = (0..100_u64, any_window(), 0..20_u64, vec(stretch, 2..6));
    check(400, inputs, |(len, window, allowance, stretches)| {
        let (mut recording, mut turns) = (Recording::default(), Vec::new());
        for (conditions, most, kept, new_ledger) in stretches {
            turns.truncate(kept.index(turns.len() * 2 + 1));
            let mut progress = EpochProgress::default();
            for &turn in &turns {
                progress.advance(turn);
            }
            if new_ledger {
                recording = Recording { start: progress.clone(), ..Recording::default() };
            } else {
                recording.resume(progress.clone());
            }
            for served in
                (Epoch { len, window, allowance }).serve(&progress.clone(), &conditions, most)
            {
                record(&mut recording, &mut progress, served.turn);
                turns.push(served.turn);
            }
            let script = Script::new(&recording, len).unwrap();
            let recorded = &turns[script.start.served() as usize..];
            assert_eq!(play(&script, len)[..recorded.len()], *recorded);
        }
    });
}

#[test]
fn any_recording_is_refused_or_serves_each_position_once() {
    let number = || prop_oneof![30 => 0..10_u64, 1 => u64::MAX - 2..=u64::MAX];
    let start = (prop_oneof![Just(0), number()], prop::collection::btree_set(number(), 0..2))
        .prop_map(|(cursor, late)| EpochProgress { cursor, late, ..EpochProgress::default() });
    let turn = (number(), prop::option::of(number()))
        .prop_map(|(position, stand_in)| Turn { position, stand_in });
    let recording = (start.clone(), vec((number(), number()), 0..3), vec((number(), turn), 0..4))
        .prop_map(|(start, overtaken, turns)| Recording {
            start,
            overtaken,
            turns,
            paced: true,
            cut_short: false,
        });
    let accepted = std::cell::Cell::new(0);
    check(5000, (recording, prop::option::of(start), 0..14_u64), |(mut recording, resume, len)| {
        resume.into_iter().for_each(|progress| recording.resume(progress));
        if let Some(script) = Script::new(&recording, len) {
            play(&script, len);
            accepted.set(accepted.get() + 1);
        }
    });
    assert!((200..4800).contains(&accepted.get()), "{} were accepted", accepted.get());
}
