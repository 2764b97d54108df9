use std::time::Duration;

use proptest::prelude::*;

use super::ms;
use crate::policy::request::{
    attempts::{Attempts, Failure, RequestKind, Step},
    limiter::{Lane, Limiter},
    stats::StoreStats,
    upload::{EarlyPace, LARGEST_FILE, PartRule, Parts, RateLimit, STREAM_MEMORY, streamed_part},
};

fn stats(hedge_budget: f64) -> StoreStats {
    StoreStats::new(hedge_budget, 512, Duration::from_secs(60))
}

fn part(now: Duration) -> Attempts {
    Attempts::new(Some(8 << 20), now).of_kind(RequestKind::Upload)
}

/// The number of the attempt that is sent.
fn sends(step: Step) -> Option<u32> {
    if let Step::Send { attempt, .. } = step { Some(attempt) } else { None }
}

/// Sends a part that takes this long without moving, and counts its attempts.
fn attempts_in(stats: &mut StoreStats, now: &mut Duration, takes: Duration) -> usize {
    let mut attempts = part(*now);
    let steps = (0..=takes.as_millis() as u64).step_by(50);
    let sent = steps.filter_map(|at| sends(attempts.step(stats, *now + ms(at)))).count();
    *now += takes;
    attempts.succeeded(stats, 0, *now);
    sent
}

fn check_cut(size: u64) {
    let cut = Parts::of(size).unwrap();
    assert!((1..=10_000).contains(&cut.parts()));
    let mut end = 0;
    for part in 0..cut.parts() {
        let range = cut.range(part);
        let least = if part + 1 < cut.parts() { 5 << 20 } else { size.min(1) };
        assert!(range.start == end && (least..=5 << 30).contains(&(range.end - range.start)));
        end = range.end;
    }
    assert_eq!(end, size);
}

#[test]
fn a_file_of_200_gib_has_at_most_10_000_parts_of_at_least_5_mib() {
    [0, 8 << 20, (8 << 20) + 1, 200 << 30, LARGEST_FILE].into_iter().for_each(check_cut);
    assert!(Parts::of(LARGEST_FILE + 1).is_none() && Parts::of(u64::MAX).is_none());
}

/// A journal holds only part numbers, so an upload begun by another release relies on this.
#[test]
fn the_cut_never_changes() {
    assert_eq!(Parts::of(1 << 30).unwrap().range(1), 8 << 20..16 << 20);
    assert_eq!(Parts::of(200 << 30).unwrap().range(1), 21 << 20..42 << 20);
}

proptest! {
    #[test]
    fn parts_tile_any_file(size in 0..LARGEST_FILE, shift in 0..30u32) {
        check_cut(size >> shift);
    }
}

#[test]
fn a_stream_carries_570_gib_in_parts_that_fit_its_memory() {
    let parts: Vec<_> = (0..).map_while(|part| streamed_part(part, PartRule::Any)).collect();
    assert!(parts.len() <= 10_000 && parts.iter().sum::<u64>() >= 570 << 30);
    assert!(
        parts
            .iter()
            .all(|&part| (5 << 20..=STREAM_MEMORY).contains(&part) && part % (1 << 20) == 0)
    );
}

#[test]
fn a_part_slower_than_its_peers_is_hedged_and_a_slow_store_stays_within_the_budget() {
    for (budget, slow_attempts, most) in [(0.05, 2, 215 + 10 + 10), (0.0, 1, 215)] {
        let (mut stats, mut now) = (stats(budget), ms(0));
        assert!((0..40).all(|_| attempts_in(&mut stats, &mut now, ms(500)) == 1));
        assert_eq!(attempts_in(&mut stats, &mut now, ms(1200)), slow_attempts);
        let sent: usize =
            (0..215).map(|nth| attempts_in(&mut stats, &mut now, ms(4000 + nth * 70))).sum();
        assert!(sent <= most, "{sent}");
    }
}

#[test]
fn a_body_that_keeps_moving_never_times_out_and_one_that_stops_does() {
    let mut stats = stats(0.05);
    let mut attempts = part(ms(0));
    assert_eq!(sends(attempts.step(&mut stats, ms(0))), Some(0));
    for second in 1..=300 {
        attempts.progress(&mut stats, 0, second, ms(second * 1000));
        assert!(matches!(attempts.step(&mut stats, ms(second * 1000 + 900)), Step::Wait(_)));
    }
    attempts.may_overlap = false;
    assert!(matches!(attempts.step(&mut stats, ms(359_000)), Step::Wait(_)));
    attempts.may_overlap = true;
    assert_eq!(sends(attempts.step(&mut stats, ms(359_000))), Some(1));
    assert_eq!(attempts.step(&mut stats, ms(360_000)), Step::TimeOut);
}

#[test]
fn a_failing_store_is_retried_ever_more_slowly_until_the_timeout() {
    let (mut stats, mut now, mut sent) = (stats(0.05), ms(0), 0);
    let mut attempts = part(now);
    loop {
        match attempts.step(&mut stats, now) {
            Step::Send { attempt: number, .. } => {
                sent += 1;
                attempts.progress(&mut stats, number, 100, now);
                attempts.failed(&mut stats, number, Failure::Transient, now);
            }
            Step::Wait(until) => now = until,
            end => break assert_eq!((end, now.as_secs()), (Step::TimeOut, 60)),
        }
    }
    assert!((40..90).contains(&sent), "{sent}");
}

#[test]
fn a_refusal_does_not_beat_a_try_that_is_under_way() {
    let mut stats = stats(0.05);
    let mut attempts = part(ms(0));
    assert_eq!([0, 2000].map(|at| sends(attempts.step(&mut stats, ms(at)))), [Some(0), Some(1)]);
    attempts.failed(&mut stats, 1, Failure::Final, ms(2100));
    assert!(matches!(attempts.step(&mut stats, ms(30_000)), Step::Wait(_)));
    attempts.failed(&mut stats, 0, Failure::Transient, ms(30_000));
    assert_eq!(attempts.step(&mut stats, ms(30_000)), Step::Fail);
}

#[test]
fn few_parts_go_for_a_while_after_samples_waited_or_the_store_throttled() {
    let mut limiter = Limiter::new(512);
    assert_eq!(limiter.limit(Lane::Upload, ms(0)), 32);
    limiter.give_way(ms(10));
    assert_eq!([10, 100, 1000].map(|at| limiter.limit(Lane::Upload, ms(at))), [2, 2, 32]);
    let (id, mut attempts) = (limiter.enqueue(Lane::Upload, ms(1000), 0, ()), part(ms(1000)));
    attempts.step(&mut stats(0.05), ms(1000));
    let feedback = attempts.failed(&mut stats(0.05), 0, Failure::Throttled, ms(1000));
    limiter.report(id, feedback.unwrap(), ms(1000));
    assert_eq!([1500, 2000].map(|at| limiter.limit(Lane::Upload, ms(at))), [2, 32]);
}

#[test]
fn the_rate_holds_and_a_pause_saves_up_next_to_nothing() {
    let (mut rate, mut now) = (RateLimit::new(1_000_000), ms(100_000));
    for _ in 0..1000 {
        now = now.max(rate.pay(10_000, now));
    }
    assert!((ms(109_900)..=ms(110_000)).contains(&now), "{now:?}");
}

#[test]
fn a_store_that_wants_equal_parts_gets_them() {
    let parts: Vec<_> = (0..).map_while(|part| streamed_part(part, PartRule::Equal)).collect();
    assert!(parts.iter().all(|part| *part == parts[0] && 2 * part < STREAM_MEMORY));
    assert_eq!(parts.iter().sum::<u64>() >> 30, 253);
}

#[test]
fn early_parts_grow_while_the_writer_has_a_processor_and_stop_until_it_has_caught_up() {
    let (mut pace, took) = (EarlyPace::default(), Duration::from_millis(10));
    let mut write = |delayed| pace.wrote(took, Duration::from_millis(delayed));
    assert_eq!([0, 0, 0, 1, 0, 0].map(&mut write), [1, 2, 3, 0, 1, 2]);
    assert_eq!((0..100).map(|_| write(0)).max(), Some(32));
}
