use std::time::Duration;

use crate::policy::request::{
    attempts::Failure,
    upload::{Flow, Hedging, LARGEST_FILE, Next, Parts, STREAM_MEMORY, Tries, streamed_part},
};

use proptest::prelude::*;

const PART: Hedging = Hedging::Body(8 << 20);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn flow(hedge_budget: f64, rate: Option<u64>) -> Flow {
    Flow::new(hedge_budget, 512, Duration::from_secs(60), rate)
}

/// Sends a part that takes this long without moving, and counts its tries.
fn tries_in(flow: &mut Flow, now: &mut Duration, takes: Duration) -> usize {
    let mut tries = Tries::new(PART, flow, *now);
    let steps = (0..=takes.as_millis() as u64).step_by(50);
    let sent =
        steps.filter(|&at| matches!(tries.next(flow, true, *now + ms(at)), Next::Send(_))).count();
    *now += takes;
    tries.succeeded(flow, 0, *now);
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
    let parts: Vec<_> = (0..).map_while(streamed_part).collect();
    assert!(parts.len() <= 10_000 && parts.iter().sum::<u64>() >= 570 << 30);
    assert!(
        parts
            .iter()
            .all(|&part| (5 << 20..=STREAM_MEMORY).contains(&part) && part % (1 << 20) == 0)
    );
}

#[test]
fn a_part_slower_than_its_peers_is_hedged_and_a_slow_store_stays_within_the_budget() {
    for (budget, slow_tries, most) in [(0.05, 2, 215 + 10 + 10), (0.0, 1, 215)] {
        let (mut flow, mut now) = (flow(budget, None), ms(0));
        assert!((0..40).all(|_| tries_in(&mut flow, &mut now, ms(500)) == 1));
        assert_eq!(tries_in(&mut flow, &mut now, ms(1200)), slow_tries);
        let sent: usize =
            (0..215).map(|nth| tries_in(&mut flow, &mut now, ms(4000 + nth * 70))).sum();
        assert!(sent <= most, "{sent}");
    }
}

#[test]
fn a_body_that_keeps_moving_never_times_out_and_one_that_stops_does() {
    let mut flow = flow(0.05, None);
    let mut tries = Tries::new(PART, &mut flow, ms(0));
    assert_eq!(tries.next(&mut flow, true, ms(0)), Next::Send(0));
    for second in 1..=300 {
        tries.progress(0, second, ms(second * 1000));
        assert!(matches!(tries.next(&mut flow, true, ms(second * 1000 + 900)), Next::Wait(_)));
    }
    assert!(matches!(tries.next(&mut flow, false, ms(359_000)), Next::Wait(_)));
    assert_eq!(tries.next(&mut flow, true, ms(359_000)), Next::Send(1));
    assert_eq!(tries.next(&mut flow, true, ms(360_000)), Next::TimeOut);
}

#[test]
fn a_failing_store_is_retried_ever_more_slowly_until_the_timeout() {
    let (mut flow, mut now, mut sent) = (flow(0.05, None), ms(0), 0);
    let mut tries = Tries::new(PART, &mut flow, now);
    loop {
        match tries.next(&mut flow, true, now) {
            Next::Send(number) => {
                sent += 1;
                tries.progress(number, 100, now);
                tries.failed(&mut flow, number, Failure::Transient, now);
            }
            Next::Wait(until) => now = until,
            end => break assert_eq!((end, now.as_secs()), (Next::TimeOut, 60)),
        }
    }
    assert!((20..70).contains(&sent), "{sent}");
}

#[test]
fn a_refusal_does_not_beat_a_try_that_is_under_way() {
    let mut flow = flow(0.05, None);
    let mut tries = Tries::new(PART, &mut flow, ms(0));
    assert_eq!(
        [0, 2000].map(|at| tries.next(&mut flow, true, ms(at))),
        [Next::Send(0), Next::Send(1)]
    );
    tries.failed(&mut flow, 1, Failure::Final, ms(2100));
    assert!(matches!(tries.next(&mut flow, true, ms(30_000)), Next::Wait(_)));
    tries.failed(&mut flow, 0, Failure::Transient, ms(30_000));
    assert_eq!(tries.next(&mut flow, true, ms(30_000)), Next::Fail);
}

#[test]
fn few_parts_go_for_a_while_after_samples_waited_or_the_store_throttled() {
    let mut flow = flow(0.05, None);
    let limits = [(false, 0), (true, 10), (false, 100), (false, 1000)];
    assert_eq!(limits.map(|(wait, at)| flow.limit(wait, ms(at))), [32, 2, 2, 32]);
    Tries::new(PART, &mut flow, ms(1000)).failed(&mut flow, 0, Failure::Throttled, ms(1000));
    assert_eq!([1500, 2000].map(|at| flow.limit(false, ms(at))), [2, 32]);
}

#[test]
fn the_rate_holds_and_a_pause_saves_up_next_to_nothing() {
    let (mut flow, mut now) = (flow(0.05, Some(1_000_000)), ms(100_000));
    for _ in 0..1000 {
        now = now.max(flow.pay(10_000, now));
    }
    assert!((ms(109_900)..=ms(110_000)).contains(&now), "{now:?}");
}
