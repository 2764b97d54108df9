//! The group cache's cuts and timing.

use std::time::Duration;

use crate::policy::request::{
    breaker::Breaker,
    group::{Cut, Health, LEASE, PART, runs, timeout, wait_for_a_holder},
};

use proptest::prelude::*;

const SECOND: Duration = Duration::from_secs(1);
const MILLI: Duration = Duration::from_millis(1);

fn delays(health: &Health, bytes: u64, backlog: u64, deadline: Duration) -> (Duration, Duration) {
    health.hedge_delays(bytes, backlog, deadline).map(|it| (it.early, it.late)).unwrap()
}

proptest! {
    #[test]
    fn any_range_of_a_shard_is_cut_where_the_whole_shard_is(
        size in 1..500_000_u64, from in 0.0..1.0, share in 0.0..1.0,
    ) {
        let start = (size as f64 * from) as u64;
        let span = start..start + 1 + ((size - start - 1) as f64 * share) as u64;
        let (all, some) = (Cut::Pages(size).pieces(&(0..size)), Cut::Pages(size).pieces(&span));
        prop_assert!(all.windows(some.len()).any(|window| window == some));
        prop_assert!(some[0].contains(&span.start) && some[some.len() - 1].contains(&(span.end - 1)));
    }

    #[test]
    fn three_reads_at_most_bring_all_that_is_wanted(
        wanted in prop::collection::vec(any::<bool>(), 0..40),
    ) {
        let pieces = || (0..).map(|at: u64| at * 10..at * 10 + 8).zip(wanted.iter().copied());
        let reads = runs(pieces());
        let stretches = wanted.chunk_by(|a, b| a == b).filter(|stretch| stretch[0]).count();
        prop_assert_eq!(reads.len(), stretches.min(3));
        for (piece, wanted) in pieces() {
            let read = reads.iter().any(|run| run.start <= piece.start && piece.end <= run.end);
            prop_assert!(read == wanted || (read && stretches > 3));
        }
    }
}

#[test]
fn large_rows_are_split_and_rows_out_of_place_are_not_shared() {
    let rows = Cut::Rows(vec![10..20, 20..20, 30..PART + 40]);
    assert_eq!(rows.pieces(&(10..PART + 40)), [10..20, 30..PART + 30, PART + 30..PART + 40]);
    assert!(rows.pieces(&(10..50)).is_empty());
    assert!(Cut::Rows(vec![0..20, 10..30]).pieces(&(0..30)).is_empty());
    assert!(Cut::Pages(100).pieces(&(50..101)).is_empty());
}

fn poll(waited: Duration, bytes: u64, deadline: Duration) -> Option<Duration> {
    let wait = wait_for_a_holder(bytes, deadline, Duration::ZERO);
    (!wait.is_over(waited)).then(|| wait.pause(waited))
}

#[test]
fn a_holder_is_waited_for_longer_than_its_lease_but_not_for_ever() {
    assert!(poll(LEASE + SECOND, 1000, 100 * MILLI).is_some_and(|pause| pause <= 50 * MILLI));
    assert!(poll(6 * SECOND, 1000, 100 * MILLI).is_none());
    assert!(poll(6 * SECOND, 8 << 20, 100 * MILLI).is_some());
    assert!(poll(6 * SECOND, 1000, 10 * SECOND).is_some());
}

#[test]
fn rests_double_up_to_half_a_minute_and_are_forgotten() {
    let (mut rest, mut now) = (Breaker::default(), SECOND);
    for (calm, length) in [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (0, 30), (0, 30), (90, 1)] {
        now += calm * SECOND;
        rest.trip(Duration::ZERO, now);
        rest.trip(Duration::ZERO, now + MILLI);
        now += length * SECOND;
        assert!(rest.is_paused(now - MILLI) && !rest.is_paused(now), "{length}");
    }
}

#[test]
fn a_hiccup_rests_nothing_but_lasting_slowness_does() {
    let mut health = Health::new(0.05);
    assert!((0..100).all(|nth| !health.stumbled(nth * MILLI, MILLI)));
    health.answered(MILLI, 0);
    assert!(!health.stumbled(5 * SECOND, 90 * MILLI));
    health.answered(91 * MILLI, 0);
    assert!(health.stumbled(6 * SECOND, MILLI), "an answer slower than the store is no comfort");
    assert!(!health.dropped(10 * SECOND) && !health.dropped(400 * SECOND));
    assert!(health.dropped(401 * SECOND));
}

#[test]
fn a_group_that_is_always_slower_than_the_store_is_still_hedged() {
    let mut health = Health::new(0.05);
    (0..64).for_each(|_| health.answered(SECOND, 0));
    assert_eq!(delays(&health, 0, 0, 200 * MILLI), (100 * MILLI, SECOND));
    assert_eq!(delays(&health, 0, 0, 6 * SECOND), (3 * SECOND, 3 * SECOND));
    assert!(delays(&health, 0, 100_000_000, 200 * MILLI).0 > SECOND);
}

#[test]
fn early_hedges_have_a_budget_and_without_one_there_are_none_at_all() {
    let mut health = Health::new(0.25);
    assert_eq!((0..20).filter(|_| health.may_hedge_early()).count(), 10);
    let hedged = (0..100).filter(|_| {
        health.read_began();
        health.may_hedge_early()
    });
    assert_eq!(hedged.count(), 25);
    assert_eq!(Health::new(0.0).hedge_delays(0, 0, SECOND), None);
}

/// Nodes of different releases share a group only while these hold.
#[test]
fn values_are_cut_at_the_same_places_in_every_release() {
    assert_eq!(Cut::Whole.pieces(&(5..1 << 20)), [5..1_048_517, 1_048_517..1 << 20]);
    assert_eq!(Cut::Pages(40_000).pieces(&(16_320..33_000)), [16_320..32_640, 32_640..40_000]);
    assert!(Cut::Pages(100).pieces(&(50..50)).is_empty());
    let cuts =
        [(40_959, 10), (40_960, 10), (9, 0)].map(|(size, rows)| Cut::of_rows(size, rows, Vec::new));
    assert!(matches!(cuts, [Cut::Pages(40_959), Cut::Rows(_), Cut::Pages(9)]));
}

#[test]
fn scattered_pieces_are_joined_across_the_shortest_stretch() {
    let wanted = [0, 30, 32, 35].map(|at| at + 100);
    let reads = runs((100..140).map(|at| (at..at + 1, wanted.contains(&at))));
    assert_eq!(reads, [100..101, 130..133, 135..136]);
}

#[test]
fn waits_grow_with_the_time_waited_and_the_bytes_under_way() {
    let pauses = [0, 40, 4999, 5000].map(|waited| poll(waited * MILLI, 2_000_000, MILLI));
    assert_eq!(pauses, [Some(2 * MILLI), Some(10 * MILLI), Some(50 * MILLI), None]);
    assert_eq!(timeout(4_000_000), 7 * SECOND);
    for (latency, delay) in [(1, 50), (20, 80)] {
        let mut health = Health::new(0.05);
        assert_eq!(delays(&health, 0, 0, SECOND).0, 500 * MILLI);
        (0..16).for_each(|_| health.answered(SECOND + latency * MILLI, 100_000_000));
        assert_eq!(delays(&health, 0, 200_000_000, SECOND).0, delay * MILLI + 2 * SECOND);
    }
}

#[test]
fn trouble_is_forgotten_after_a_minute_and_a_dropped_connection_after_half_of_one() {
    for (gap, again) in [(60 * SECOND - MILLI, true), (60 * SECOND, false)] {
        let (mut health, mut rest) = (Health::new(0.05), Breaker::default());
        assert_eq!([Duration::ZERO, gap].map(|now| health.stumbled(now, MILLI)), [false, again]);
        assert_eq!([Duration::ZERO, gap / 2].map(|now| health.dropped(now)), [false, again]);
        rest.trip(Duration::ZERO, SECOND);
        rest.trip(Duration::ZERO, 2 * SECOND + gap);
        assert_eq!(rest.is_paused(3 * SECOND + gap), again);
    }
}

#[test]
fn a_models_blocks_bear_with_a_busy_group_and_samples_do_not() {
    use crate::policy::request::group::{pause_for_writes, queue_before};
    let (health, block, sample) = (Health::new(0.05), 4 << 20, (4 << 20) - 1);
    assert_eq!(delays(&health, block, 100_000_000, SECOND), (3 * SECOND, 3 * SECOND));
    assert_eq!(delays(&health, sample, 100_000_000, SECOND), (1500 * MILLI, 3 * SECOND));
    assert_eq!((queue_before(block), queue_before(sample)), (32 << 20, u64::MAX));
    let pauses = |waited, silence| pause_for_writes(SECOND * waited, SECOND * silence).is_some();
    assert_eq!([pauses(9, 2), pauses(10, 0), pauses(3, 3)], [true, false, false]);
}
