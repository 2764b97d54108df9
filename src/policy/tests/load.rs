//! Bounded load: extra requests are budgeted, and a store in trouble is not pushed harder.

use std::time::Duration;

use super::{
    check, ms,
    store::{Kind, Load, Log, Reply, Request},
};
use crate::policy::{
    random::Random,
    request::{
        attempts::{Failure, Step},
        concurrency::FirstBatch,
        stats::{HEDGE_BURST, RETRIES_A_SECOND, RETRY_BURST, RETRY_REWARD, RETRY_SHARE},
    },
};

use proptest::{collection::vec, prelude::*};

fn any_failure() -> impl Strategy<Value = Failure> {
    prop_oneof![4 => Just(Failure::Transient), 1 => Just(Failure::Throttled), 1 => Just(Failure::Final)]
}

/// A few reads of a store that does anything at all, with its replies in turn.
pub fn chaos() -> impl Strategy<Value = (Load, Vec<Reply>)> {
    let reply = prop_oneof![
        6 => (0..50_u64).prop_map(|time| Reply::Whole(ms(time))),
        2 => (50..3000_u64).prop_map(|time| Reply::Whole(ms(time))),
        1 => (1..3000_u64).prop_map(|time| Reply::Drip(ms(time))),
        3 => (0..300_u64, any_failure()).prop_map(|(time, how)| Reply::Error(ms(time), how)),
        1 => Just(Reply::Silence),
    ];
    let budget = prop_oneof![Just(0.0), Just(0.05), 0.0..0.5];
    let load = (1..250_u64, 0..30_u64, budget, 1..100_usize, 200..2000_u64).prop_map(
        |(reads, every, hedge_budget, ceiling, timeout)| Load {
            reads,
            every: ms(every),
            until: Duration::from_secs(3600),
            hedge_budget,
            ceiling,
            timeout: ms(timeout),
        },
    );
    (load, vec(reply, 1..20))
}

fn in_turn(load: Load, replies: &[Reply]) -> Log {
    let mut replies = replies.iter().cycle();
    load.run(|_| *replies.next().unwrap())
}

/// The most that requests of a kind ever ran ahead of what was earned, over any stretch of time.
pub fn greatest_burst(log: &Log, kind: Kind, a_read: f64, a_second: f64) -> f64 {
    let (mut debt, mut greatest, mut last) = (0.0_f64, 0.0_f64, Duration::ZERO);
    let rewards: Vec<usize> = log.endings.iter().filter_map(|it| it.retry_answered).collect();
    for (nth, request) in log.requests.iter().enumerate() {
        let rewards = rewards.iter().filter(|&&after| kind == Kind::Retry && after == nth).count();
        let by_read =
            rewards as f64 * RETRY_REWARD + if request.kind == Kind::First { a_read } else { 0.0 };
        debt = (debt - by_read - (request.at - last).as_secs_f64() * a_second).max(0.0);
        debt += f64::from(request.kind == kind);
        (greatest, last) = (greatest.max(debt), request.at);
    }
    greatest - 1e-6
}

/// 30 to 50 ms.
fn usual(random: &mut Random) -> Duration {
    Duration::from_micros(30_000 + random.below(20_000))
}

fn random(seed: u64) -> Random {
    Random::new("a test's store", &[seed])
}

#[test]
fn hedges_stay_within_their_share_of_reads_plus_a_burst() {
    check(120, chaos(), |(load, replies)| {
        let burst = if load.hedge_budget > 0.0 { HEDGE_BURST } else { 0.0 };
        let log = in_turn(load, &replies);
        assert!(greatest_burst(&log, Kind::Hedge, load.hedge_budget, 0.0) <= burst);
    });
}

#[test]
fn retries_stay_within_a_budget_of_their_own() {
    check(120, chaos(), |(load, replies)| {
        let log = in_turn(load, &replies);
        assert!(greatest_burst(&log, Kind::Retry, RETRY_SHARE, RETRIES_A_SECOND) <= RETRY_BURST);
    });
}

#[test]
fn every_read_ends_and_none_is_given_up_early() {
    check(120, chaos(), |(load, replies)| {
        let log = in_turn(load, &replies);
        assert_eq!(log.endings.len() as u64, load.reads);
        for ending in log.endings.iter().filter(|ending| ending.gave_up.is_some()) {
            let failed = ending.gave_up == Some(Step::Fail) && ending.under_way == 0;
            assert!(failed || ending.took >= load.timeout, "{ending:?}");
        }
    });
}

#[test]
fn an_error_never_beats_a_read_under_way() {
    let errors = vec((0..500_u64, any_failure()), 1..5);
    check(200, (1400..5000_u64, errors), |(takes, errors)| {
        let mut errors = errors.iter().cycle().map(|&(after, how)| Reply::Error(ms(after), how));
        let load = Load { reads: 1, timeout: ms(5001), ..Load::steady(1, 10) };
        let log = load.run(|request| match request.kind {
            Kind::First => Reply::Whole(ms(takes)),
            Kind::Hedge | Kind::Retry => errors.next().unwrap(),
        });
        let ending = log.endings[0];
        assert!(ending.gave_up.is_none() && ending.took == ms(takes) && ending.requests > 1);
    });
}

#[test]
fn a_steady_slow_body_neither_times_out_nor_is_hedged_without_end() {
    // With and without quick reads before it, against which it looks slow.
    check(40, (0..40_u64, 200..3000_u64, 2..20_u32), |(quick, timeout, timeouts)| {
        let (timeout, reads) = (ms(timeout), quick + 1);
        let log =
            Load { reads, timeout, ..Load::steady(20, 100) }.run(|request| match request.read {
                read if read < quick => Reply::Whole(ms(40)),
                _ => Reply::Drip(timeout * timeouts),
            });
        let ending = log.endings.iter().find(|ending| ending.read == quick).unwrap();
        assert!(ending.gave_up.is_none() && ending.requests <= 3, "{ending:?}");
    });
}

#[test]
fn chance_stalls_are_hedged_away_within_the_budget() {
    check(4, any::<u64>(), |seed| {
        let mut random = random(seed);
        let log = Load::steady(640, 10).run(|_| match random.below(100) {
            0 => Reply::Whole(ms(1000 + random.below(1000))),
            _ => Reply::Whole(usual(&mut random)),
        });
        let slow = log.endings.iter().filter(|ending| ending.took > ms(120)).count();
        assert!(slow * 1000 <= log.endings.len(), "{slow} reads were slow");
        assert!(log.rate(0..10) <= 640.0 * 1.05);
    });
}

#[test]
fn a_brownout_gets_no_more_requests_a_second_while_concurrency_grows_to_cope() {
    check(12, (3..=20_u32, 300..=600_u32, any::<u64>()), |(slowdown, demand, seed)| {
        let mut random = random(seed);
        let log = Load::steady(demand, 16).run(|Request { at, .. }| {
            Reply::Whole(usual(&mut random) * if at.as_secs() < 3 { 1 } else { slowdown })
        });
        // Reads fall behind until the limit has grown, and catching up would be a surge. The
        // margin is for the hedges' share, and for where a span's ends happen to fall.
        let rates: Vec<f64> = (3..15).map(|second| log.rate(second..second + 2)).collect();
        assert!(rates.iter().all(|&rate| rate <= log.rate(0..3) * 1.1), "{rates:?}");
        assert!(log.rate(3..16) <= log.rate(0..3) + HEDGE_BURST, "{rates:?}");
        assert!(log.rate(12..16) >= f64::from(demand) * 0.9, "{rates:?}");
    });
}

#[test]
fn a_store_that_says_503_gets_fewer_requests_until_it_recovers() {
    check(10, (5..=100_u64, 1..40_u64, any::<u64>()), |(percent, after, seed)| {
        let mut random = random(seed);
        let log = Load::steady(640, 22).run(|Request { at, .. }| {
            if (2..8).contains(&at.as_secs()) && random.below(100) < percent {
                return Reply::Error(ms(after), Failure::Throttled);
            }
            Reply::Whole(usual(&mut random))
        });
        let [before, during, at_last, after] =
            [0..2, 2..8, 6..8, 20..22].map(|span| log.rate(span));
        assert!(during < before && at_last < before / 2.0, "{before} {during} {at_last}");
        assert!(after >= before * 0.99, "{after}");
        assert!(log.endings.iter().all(|ending| ending.gave_up.is_none()));
    });
}

#[test]
fn a_saturated_store_does_not_drive_concurrency_to_the_ceiling() {
    // It serves so many requests a second, first come first served, and more are wanted.
    check(10, (100..2000_u32, any::<u64>()), |(capacity, seed)| {
        let (mut random, mut free_at) = (random(seed), Duration::ZERO);
        let log = Load::steady(capacity * 3 / 2, 16).run(|Request { at, .. }| {
            free_at = free_at.max(at) + Duration::from_secs(1) / capacity;
            Reply::Whole(free_at - at + usual(&mut random))
        });
        assert!(log.limits.iter().all(|&(_, limit)| limit < 512), "{:?}", log.limits);
        // A doubling that brings under a third more is given up, so a quarter may go unused.
        assert!(log.endings.len() as f64 >= f64::from(capacity * 16) * 0.75);
    });
}

#[test]
fn concurrency_grows_to_what_a_distant_store_needs() {
    check(6, (2..12_u32, any::<u64>()), |(distance, seed)| {
        let mut random = random(seed);
        let log = Load::steady(900, 8).run(|_| Reply::Whole(usual(&mut random) * distance));
        assert!(log.rate(5..8) >= 900.0 * 0.99, "{:?}", log.limits);
        assert!(log.limit_at(ms(8000)) >= 36 * distance as usize);
    });
}

/// The reads a second, from 10 to 20 s, of one of two ranks that has far more queued than the 100 a
/// second that it trains on.
fn reads_of_a_rank(is_a_loaders: bool, mut latency: impl FnMut(Duration) -> Duration) -> f64 {
    let mut client = Load::steady(1, 0).client(|it: Request| Reply::Whole(latency(it.at)));
    client.start_with(FirstBatch {
        drawn_bytes: 0,
        bytes: 1 << 20,
        request_bytes: Some(16 << 10),
        ranks: 2,
    });
    client.is_a_loaders = is_a_loaders;
    let mut wanted = 0;
    for now in (0..200).map(|step| ms(step * 100)) {
        while client.next_wake().is_some_and(|at| at <= now) {
            client.wake_next();
        }
        client.now = now;
        client.took(10, now);
        while client.queued() < 64 {
            wanted += 1;
            client.want(wanted, 16 << 10, now + ms(5000));
        }
    }
    client.log.rate(10..20)
}

#[test]
fn a_rank_holds_back_behind_a_queue_unless_its_reads_are_not_for_the_training() {
    let queued = |at: Duration| ms(if at.as_secs() < 2 { 30 } else { 250 });
    assert!((100.0..140.0).contains(&reads_of_a_rank(true, queued)));
    assert!(reads_of_a_rank(false, queued) > 500.0);
}

#[test]
fn latencies_that_vary_by_chance_are_not_taken_for_a_queue() {
    check(6, any::<u64>(), |seed| {
        let mut random = random(seed);
        let rate = reads_of_a_rank(true, |_| ms(50 + random.below(400)));
        assert!(rate > 400.0, "{rate}");
    });
}
