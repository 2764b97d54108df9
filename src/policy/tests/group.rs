//! The group cache's cuts and timing.

use std::time::Duration;

use proptest::prelude::*;

use crate::policy::group::{Cut, Health, LEASE, PART, Rest, poll, runs};

const SECOND: Duration = Duration::from_secs(1);
const MILLI: Duration = Duration::from_millis(1);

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

#[test]
fn a_holder_is_waited_for_longer_than_its_lease_but_not_for_ever() {
    assert!(poll(LEASE + SECOND, 1000, 100 * MILLI).is_some_and(|pause| pause <= 50 * MILLI));
    assert!(poll(6 * SECOND, 1000, 100 * MILLI).is_none());
    assert!(poll(6 * SECOND, 8 << 20, 100 * MILLI).is_some());
    assert!(poll(6 * SECOND, 1000, 10 * SECOND).is_some());
}

#[test]
fn rests_double_up_to_half_a_minute_and_are_forgotten() {
    let (mut rest, mut now) = (Rest::default(), SECOND);
    for (calm, length) in [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (0, 30), (0, 30), (90, 1)] {
        now += calm * SECOND;
        rest.begin(now);
        rest.begin(now + MILLI);
        now += length * SECOND;
        assert!(!rest.is_over(now - MILLI) && rest.is_over(now), "{length}");
    }
}

#[test]
fn a_hiccup_rests_nothing_but_lasting_slowness_does() {
    let mut health = Health::default();
    assert!((0..100).all(|nth| !health.stumbled(nth * MILLI)));
    health.answered(MILLI, 0);
    assert!(!health.stumbled(5 * SECOND));
    assert!(health.stumbled(6 * SECOND));
    assert!(!health.dropped(10 * SECOND) && !health.dropped(400 * SECOND));
    assert!(health.dropped(401 * SECOND));
}

#[test]
fn a_group_that_is_always_slower_than_the_store_is_still_hedged() {
    let mut health = Health::default();
    (0..64).for_each(|_| health.answered(SECOND, 0));
    assert_eq!(health.hedge_delay(0, 200 * MILLI), 100 * MILLI);
    assert!(health.hedge_delay(100_000_000, 200 * MILLI) > SECOND);
}
