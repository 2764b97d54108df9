//! What is held for and against each copy of a dataset, one answer at a time.

use std::time::Duration;

use super::ms;
use crate::policy::request::{
    attempts::{Attempts, Failure, Step},
    copies::{Copies, CopySet, PRIMARY},
    stats::StoreStats,
};

const MIRROR: usize = 1;

fn both() -> CopySet {
    CopySet::PRIMARY.with(MIRROR)
}

/// A primary and a mirror that have each answered once, after these milliseconds.
fn seen(latencies: [u64; 2]) -> Copies {
    let mut copies = Copies::new(1);
    for (copy, latency) in latencies.into_iter().enumerate() {
        copies.took(copy, None, ms(latency));
        copies.answered(copy, None, Duration::ZERO, ms(latency));
    }
    copies
}

/// Which of `count` reads at the time `now` begin at the primary.
fn trials(copies: &mut Copies, count: u64, now: u64) -> Vec<u64> {
    (1..=count).filter(|_| copies.first(both(), None, ms(now)) == PRIMARY).collect()
}

/// A copy's running mean, which shows in the patience with it once its last answer was slower.
fn mean(copies: &mut Copies, copy: usize) -> Duration {
    copies.answered(copy, None, Duration::ZERO, ms(1_000_000));
    copies.patience(copy, None, Duration::ZERO) / 5
}

#[test]
fn a_set_of_copies_holds_each_once() {
    let set = both().with(5).with(5).without(PRIMARY).without(2);
    assert!((0..8).filter(|&copy| set.has(copy)).eq([1, 5]));
}

#[test]
fn a_slower_copy_gets_one_read_in_64_or_in_8_while_its_speed_is_unknown() {
    let mut copies = seen([40, 10]);
    assert_eq!(trials(&mut copies, 200, 40), [64, 128, 192]);
    assert_eq!(trials(&mut copies, 20, 5039), [0; 0]);
    assert_eq!(trials(&mut copies, 20, 5040), [1]);

    // A trial that has not been answered is waited for, for a second.
    let mut copies = Copies::new(1);
    assert_eq!(trials(&mut copies, 30, 100), [8]);
    assert_eq!(trials(&mut copies, 30, 1099), [0; 0]);
    assert_eq!(trials(&mut copies, 30, 1100), [1]);
    copies.heard(PRIMARY, ms(1100));
    assert_eq!(trials(&mut copies, 10, 1100), [1, 9]);
}

#[test]
fn three_failures_in_a_row_earn_rests_that_double_until_32_answers_have_come() {
    let mut copies = seen([10, 40]);
    for throttled in [false, false, false, true] {
        assert!(!copies.is_resting(PRIMARY) && !copies.is_down(PRIMARY));
        copies.failed(PRIMARY, false, ms(0));
        copies.failed(PRIMARY, throttled, ms(0));
        if !throttled {
            copies.answered(PRIMARY, None, ms(0), ms(0));
        }
    }
    let mut now = 0;
    for rest in [1, 2, 4, 8, 16, 30, 30] {
        assert_eq!(copies.is_down(PRIMARY), rest >= 4);
        now += rest * 1000;
        assert_eq!(
            (trials(&mut copies, 3, now - 1), trials(&mut copies, 3, now)),
            (vec![], vec![1])
        );
    }
    for (answers, rest) in [(31, 30_000), (32, 1000)] {
        (0..answers).for_each(|_| copies.answered(PRIMARY, None, ms(now), ms(now)));
        assert!(!copies.is_down(PRIMARY));
        (0..3).for_each(|_| copies.failed(PRIMARY, false, ms(now)));
        copies.answered(PRIMARY, None, ms(now - 1), ms(now));
        now += rest;
        assert_eq!(
            (trials(&mut copies, 3, now - 1), trials(&mut copies, 3, now)),
            (vec![], vec![1])
        );
    }
}

#[test]
fn a_hedge_goes_to_the_copy_asked_least_and_to_a_resting_one_only_after_two() {
    let mut copies = seen([40, 10]);
    let next = |copies: &Copies, asked: [[u32; 2]; 4]| asked.map(|n| copies.next(both(), None, &n));
    assert_eq!(next(&copies, [[0, 1], [1, 1], [2, 1], [1, 2]]), [PRIMARY, MIRROR, MIRROR, PRIMARY]);
    copies.failed(PRIMARY, true, ms(0));
    assert_eq!(next(&copies, [[0, 1], [0, 2], [1, 2], [1, 3]]), [MIRROR, PRIMARY, MIRROR, PRIMARY]);
}

#[test]
fn a_copy_that_is_not_the_fastest_is_believed_sooner() {
    for (latencies, mirror_rests, after) in
        [([40, 10], false, 80), ([40, 40], false, 50), ([40, 90], false, 50), ([40, 10], true, 50)]
    {
        let mut copies = seen(latencies);
        if mirror_rests {
            copies.failed(MIRROR, true, ms(0));
        }
        copies.took(PRIMARY, None, ms(120));
        assert_eq!(mean(&mut copies, PRIMARY), ms(after), "{latencies:?}");
    }
    assert_eq!(
        [100, 300].map(|d| seen([40, 10]).patience(PRIMARY, None, ms(d))),
        [200, 300].map(ms)
    );
}

#[test]
fn an_overdue_request_rests_a_copy_that_was_silent_for_the_later_half_of_its_time() {
    for (heard, rests) in [(700, true), (701, false)] {
        let mut copies = seen([40, 10]);
        copies.heard(MIRROR, ms(heard));
        copies.overdue(MIRROR, ms(400), ms(1000));
        assert_eq!(copies.is_resting(MIRROR), rests);
        assert_eq!(copies.has_overtaken(MIRROR, ms(0)), !rests);
        assert!(!copies.has_overtaken(MIRROR, ms(1)));
    }
    let mut copies = Copies::new(1);
    assert_eq!([5, 254, 255].map(|now| copies.may_probe(ms(now))), [true, false, true]);
}

/// A read that began at the mirror, the faster copy, at one second.
struct Read(Attempts, StoreStats);

impl Read {
    fn new(hedge_budget: f64) -> Self {
        let mut stats = StoreStats::new(hedge_budget, 512, ms(60_000));
        (stats.copies, stats.reached) = (seen([40, 10]), true);
        let mut read = Self(Attempts::new(None, ms(1000)).among(both()), stats);
        assert_eq!(read.asks(1000), Some(MIRROR));
        read
    }

    fn step(&mut self, now: u64) -> Step {
        self.0.step(&mut self.1, ms(now))
    }

    /// The copy that it sends a request to at this time.
    fn asks(&mut self, now: u64) -> Option<usize> {
        let Step::Send { attempt, .. } = self.step(now) else { return None };
        Some(self.0.copy_of(attempt))
    }

    fn fails(&mut self, attempt: u32, failure: Failure, now: u64) {
        self.0.failed(&mut self.1, attempt, failure, ms(now));
    }
}

#[test]
fn a_read_leaves_a_silent_mirror_at_the_deadline_and_a_lively_one_at_a_third_of_the_timeout() {
    let mut read = Read::new(0.0);
    assert_eq!(read.step(1990), Step::Wait(ms(2000)));
    assert_eq!(read.asks(2000), Some(PRIMARY));
    assert_eq!(read.step(2000), Step::Wait(ms(2020)));

    let mut read = Read::new(0.0);
    read.1.copies.heard(MIRROR, ms(21_000));
    assert_eq!((read.asks(20_999), read.asks(21_000)), (None, Some(PRIMARY)));
    assert_eq!(mean(&mut read.1.copies, MIRROR), (ms(10) * 7 + ms(19_999)) / 8, "counted once");
    read.0.succeeded(&mut read.1, 0, ms(21_000));
    assert_eq!(mean(&mut read.1.copies, MIRROR), (ms(10) * 7 + ms(19_999)) / 8, "and not again");

    // Bytes show that the mirror is there, though this read is overdue.
    let mut read = Read::new(0.0);
    read.0.progress(&mut read.1, 0, 1, ms(1500));
    read.step(1500);
    read.1.copies.overdue(MIRROR, ms(1000), ms(1900));
    assert!(!read.1.copies.is_resting(MIRROR));
}

#[test]
fn a_resting_mirror_holds_up_the_primarys_verdict_for_five_seconds() {
    let mut read = Read::new(0.0);
    assert_eq!(read.asks(2000), Some(PRIMARY));
    read.fails(1, Failure::Absent, 2010);
    assert!(matches!(read.step(5999), Step::Wait(_)));
    assert_eq!(read.step(6000), Step::Fail);
}

#[test]
fn only_a_mirror_that_throttles_is_rested_at_once_and_the_primary_is_asked_next() {
    for failure in [Failure::Transient, Failure::Throttled, Failure::Final, Failure::Absent] {
        let mut read = Read::new(0.05);
        read.fails(0, failure, 1010);
        assert_eq!(read.1.copies.is_resting(MIRROR), failure == Failure::Throttled);
        assert!(read.1.is_calm(ms(1010)));
        assert_eq!(read.asks(1010), Some(PRIMARY));
        // The time lost on the mirror does not count, and neither does a second request's start.
        read.1.copies.heard(PRIMARY, ms(99_000));
        read.1.copies.heard(MIRROR, ms(99_000));
        assert!(read.asks(40_000).is_some() && read.step(61_009) != Step::TimeOut);
        assert_eq!(read.step(61_010), Step::TimeOut);
    }
}

#[test]
fn a_request_is_timed_from_when_it_left_and_a_resting_copys_is_not_usual() {
    let mut read = Read::new(0.05);
    assert_eq!(read.asks(1250), Some(PRIMARY));
    read.0.left_at(1, ms(1300));
    read.0.succeeded(&mut read.1, 1, ms(1400));
    assert_eq!(
        [PRIMARY, MIRROR].map(|copy| mean(&mut read.1.copies, copy)),
        [ms(380) / 8, ms(470) / 8]
    );

    // With the fifteen before it, a read that adds one latency brings the first estimate.
    for (rests, winner, median) in [(true, 1, 150), (true, 0, 400), (false, 1, 400)] {
        let mut read = Read::new(0.05);
        assert_eq!(read.asks(1250), Some(PRIMARY));
        (0..15).for_each(|nth| read.1.latencies.record(None, ms(if nth < 7 { 1 } else { 999 })));
        if rests {
            read.1.copies.failed(MIRROR, true, ms(1300));
        }
        read.0.succeeded(&mut read.1, winner, ms(1400));
        assert_eq!(read.1.latencies.usual(None).unwrap().median, ms(median));
    }
}
