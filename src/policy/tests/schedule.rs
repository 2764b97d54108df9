//! What a schedule tells its driver besides the next sample, and what saved states it takes.

use std::time::Duration;

use super::ms;
use crate::policy::{
    order::{
        progress::EpochProgress,
        rank::{Order, RankOrder},
        share::{Remainder, Share, Tail},
    },
    schedule::{
        Next, OnLate, Schedule, Window,
        ahead::{self, ReadAhead},
        spacing::{Displaced, Spacing},
    },
};

/// A read is late after as many milliseconds as it has bytes.
fn deadline(size: u64) -> Duration {
    ms(size)
}

fn schedule(len: u64, from: &EpochProgress, window: Window, on_late: OnLate) -> Schedule {
    Schedule::new(len, from, window, on_late, Spacing::new(len, from, None, &Displaced::default()))
}

/// With as many samples of 100 bytes admitted as fit a window of four.
fn filled(len: u64, from: &EpochProgress) -> Schedule {
    let mut schedule = schedule(len, from, Window { samples: 4, bytes: 450 }, OnLate::Replace);
    while schedule.admit(|_| 100).is_some() {}
    schedule
}

#[test]
fn the_next_epoch_gets_the_room_that_this_one_no_longer_needs() {
    let spare = |schedule: &Schedule| schedule.spare().map(|room| (room.samples, room.bytes));
    let mut schedule = filled(6, &EpochProgress { cursor: 1, ..EpochProgress::default() });
    assert_eq!(spare(&schedule), None);
    assert_eq!(schedule.admit(|_| unreachable!("the window is full")), None);
    schedule.settle(1);
    assert_eq!((schedule.admit(|_| 100), spare(&schedule)), (Some(5), Some((0, 50))));
    schedule.arrived(3, 30, ms(0), deadline);
    schedule.settle(2);
    assert_eq!(spare(&schedule), Some((1, 220)));
    schedule.settle(3);
    assert_eq!(spare(&schedule), Some((2, 250)));
}

#[test]
fn a_window_that_is_filled_in_steps_waits_for_room_for_a_whole_one() {
    let mut schedule = filled(100, &EpochProgress::default());
    let mut rooms = Vec::new();
    for position in 0..4 {
        schedule.settle(position);
        let steps = [(2, 200), (2, 260), (4, 10), (3, 999)];
        rooms.push(steps.map(|(step, bytes)| schedule.has_room_for_a_step(step, bytes)));
    }
    // A step of three has been begun, and is finished whatever it weighs.
    let [no, yes] = [false, true];
    assert_eq!(rooms, [[no, no, no, yes], [yes, no, no, yes], [yes, yes, no, yes], [yes; 4]]);
}

#[test]
fn an_epoch_that_resumes_to_wait_serves_what_it_owes_in_order_and_at_fixed_turns() {
    let from = EpochProgress { cursor: 5, late: [1, 3].into(), ..EpochProgress::default() };
    let mut schedule = schedule(36, &from, Window { samples: 99, bytes: 9999 }, OnLate::Wait);
    while schedule.admit(|_| 100).is_some() {}
    (3..36).for_each(|position| schedule.arrived(position, 100, ms(0), deadline));
    for position in [5, 1].into_iter().chain(6..36).chain([3]) {
        if position == 1 {
            assert_eq!(schedule.next(ms(0), 0, deadline), Next::Blocked(1));
            schedule.arrived(1, 100, ms(0), deadline);
        }
        assert_eq!(schedule.next(ms(0), 0, deadline), Next::Serve(position));
        schedule.settle(position);
    }
}

#[test]
fn reads_that_are_waited_for_are_hurried_and_late_ones_are_reported_once() {
    let mut schedule =
        filled(100, &EpochProgress { cursor: 5, late: [2].into(), ..EpochProgress::default() });
    assert!(schedule.overdue(1).eq([2, 5]) && schedule.newly_late().eq([2]));
    assert!(schedule.overdue(3).eq([2, 5, 6, 7]) && schedule.awaited() == Some(5));
    [2, 5].into_iter().for_each(|position| schedule.started(position, ms(0)));
    assert_eq!(schedule.next(ms(99), 0, deadline), Next::Soon(Some(ms(100))));
    assert_eq!(schedule.next(ms(100), 0, deadline), Next::Soon(None));
    assert!(schedule.overdue(1).eq([6]) && schedule.newly_late().eq([5]));
    assert_eq!(schedule.newly_late().count(), 0);
}

#[test]
fn a_sample_that_shares_a_read_is_given_that_reads_time() {
    let mut schedule = filled(1, &EpochProgress::default());
    schedule.shares_a_read(0, 700);
    schedule.started(0, ms(10));
    schedule.started(0, ms(500));
    assert_eq!(schedule.next(ms(709), 1, deadline), Next::Soon(Some(ms(710))));
    assert_eq!(schedule.next(ms(710), 1, deadline), Next::Replace(vec![0]));
}

#[test]
fn a_sample_that_was_set_aside_is_not_replaced_while_a_longer_deadline_runs() {
    let from = EpochProgress { cursor: 16, late: (0..16).collect(), ..EpochProgress::default() };
    let mut schedule = schedule(16, &from, Window { samples: 16, bytes: 1600 }, OnLate::Replace);
    while schedule.admit(|_| 100).is_some() {}
    (0..16).for_each(|position| schedule.started(position, ms(position)));
    assert_eq!(schedule.next(ms(114), 16, deadline), Next::Soon(Some(ms(115))));
    (0..8).for_each(|position| schedule.settle(position));
    assert_eq!(schedule.next(ms(115), 16, deadline), Next::Blocked(8), "all were slow");

    let mut schedule = filled(1, &EpochProgress::default());
    schedule.started(0, ms(0));
    assert_eq!(schedule.next(ms(100), 0, deadline), Next::Blocked(0));
    assert_eq!(schedule.next(ms(100), 1, |_| ms(300)), Next::Soon(Some(ms(300))));
}

#[test]
fn a_late_sample_that_is_settled_makes_room_in_bytes_for_the_next() {
    let window = Window { samples: 9, bytes: 250 };
    let mut schedule = schedule(9, &EpochProgress::default(), window, OnLate::Swap);
    let next = |schedule: &mut Schedule| {
        while let Some(position) = schedule.admit(|_| 100) {
            schedule.started(position, ms(0));
        }
        schedule.next(ms(100), 0, deadline)
    };
    assert_eq!([next(&mut schedule), next(&mut schedule)][1], Next::Blocked(0));
    assert!(schedule.newly_late().eq([0, 1]));
    schedule.settle(0);
    assert_eq!(next(&mut schedule), Next::Blocked(1));
    assert!(schedule.newly_late().eq([2]));
}

#[test]
fn nothing_is_replaced_once_a_wait_at_the_end_of_the_epoch_was_handed_on() {
    for (cursor, last) in [(1, Next::Replace(vec![1])), (2, Next::Blocked(1))] {
        let mut schedule = filled(
            2,
            &EpochProgress { cursor, late: (0..cursor).collect(), ..EpochProgress::default() },
        );
        (0..2).for_each(|position| schedule.started(position, ms(0)));
        schedule.force(0);
        assert_eq!(schedule.next(ms(100), 1, deadline), last);
    }
}

#[test]
fn the_store_is_slow_for_everyone_when_over_half_of_64_reads_and_16_at_least_were_late() {
    // Reads that were late, then reads that were not, and then one that never comes.
    let replaces = |late: u64, timely: u64| {
        let mut schedule = filled(late + timely + 1, &EpochProgress::default());
        for position in 0..late + timely {
            schedule.started(position, ms(0));
            schedule.arrived(position, 100, ms(if position < late { 100 } else { 99 }), deadline);
            schedule.settle(position);
            schedule.admit(|_| 100);
        }
        schedule.started(late + timely, ms(0));
        matches!(schedule.next(ms(100), 1, deadline), Next::Replace(_))
    };
    assert!(replaces(14, 0) && !replaces(15, 0));
    assert!(replaces(19, 20) && !replaces(20, 20));
    assert!(replaces(100, 32) && !replaces(100, 31));
}

#[test]
fn a_saved_place_must_lie_within_the_epoch() {
    let progress = |cursor, late: u64| EpochProgress {
        cursor,
        late: [late].into(),
        ..EpochProgress::default()
    };
    assert!(progress(5, 4).fits(5) && !progress(6, 4).fits(5) && !progress(5, 5).fits(5));
    let rest = |head: &[u64], from| Remainder { head: head.to_vec(), from, ..Remainder::default() };
    let late = |late, head: &[u64]| Remainder { late, ..rest(head, 5) }.fits(5);
    assert!(late(2, &[1, 4, 0]) && !late(1, &[1, 4, 0]) && !late(1, &[1, 1]) && !late(2, &[1]));
    assert!(rest(&[1, 4], 5).fits(5) && rest(&[], 0).is_whole() && !rest(&[], 1).is_whole());
    for unfit in [rest(&[], 6), rest(&[1, 1], 5), rest(&[2, 1], 5), rest(&[5], 5)] {
        assert!(!unfit.fits(5), "{unfit:?}");
    }
}

#[test]
fn reading_ahead_deepens_with_each_epoch_and_stops_at_the_end_of_the_run() {
    let declared = [1, 2, 3, 4, 5, 6].map(|begun| ahead::epochs(10, begun * 10, Some(60)));
    assert_eq!(declared, [1, 2, 3, 2, 1, 0]);
    assert_eq!([0, 24, 25, 900].map(|planned| ahead::epochs(10, planned, None)), [1, 2, 3, 8]);
    assert_eq!([55, 56].map(|planned| ahead::epochs(10, planned, Some(60))), [1, 0]);
    assert_eq!(ahead::epochs(0, 0, Some(0)), 0);
}

#[test]
fn coming_epochs_are_read_in_order_and_together_within_the_room() {
    let share = Share { rank: 0, world_size: 1, tail: Tail::Pad };
    let plan = |epoch| RankOrder {
        order: Order::Sequential,
        items: epoch % 3,
        share,
        rest: Remainder::default(),
    };
    let mut ahead = ReadAhead::new((5..9).map(|epoch| (epoch, plan(epoch))));
    let mut within = |samples, bytes| {
        let room = Window { samples, bytes };
        let admit = || ahead.admit(room, |_| 100).map(|(epoch, _, item)| (epoch, item));
        std::iter::from_fn(admit).collect::<Vec<_>>()
    };
    assert_eq!(within(1, 999), [(5, 0)]);
    assert_eq!(within(9, 300), [(5, 1), (7, 0)]);
    assert_eq!(within(9, 999), [(8, 0), (8, 1)]);
}
