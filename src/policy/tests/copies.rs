//! The choice among a primary and its mirrors.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use super::{
    check,
    load::{chaos, greatest_burst},
    ms,
    store::{Kind, Load, Log, Reply, Request},
};
use crate::policy::{
    random::Random,
    request::{
        attempts::{Failure, Step},
        breaker::LONGEST_PAUSE,
        copies::PRIMARY,
        stats::{HEDGE_BURST, MOVE_SHARE, RETRIES_A_SECOND, RETRY_BURST, RETRY_SHARE},
    },
};

const MIRROR: usize = 1;

/// Runs a primary and one mirror. Each takes about its `latency` in ms, unless `trouble` says else.
fn run(
    seed: u64,
    load: Load,
    latency: impl Fn(Request) -> u64,
    trouble: impl Fn(Request) -> Option<Reply>,
) -> Log {
    let mut random = Random::new("copies", &[seed]);
    load.run_with_mirrors(1, |request| {
        let usual = latency(request) * 1000;
        let time = Duration::from_micros(usual * 3 / 4 + random.below(usual / 2));
        trouble(request).unwrap_or(Reply::Whole(time))
    })
}

/// The share of the reads begun in these seconds that went to `copy` first.
fn share(log: &Log, copy: usize, seconds: Range<u64>) -> f64 {
    let firsts = log.requests.iter().filter(|r| r.kind == Kind::First);
    let firsts: Vec<_> = firsts.filter(|r| seconds.contains(&r.at.as_secs())).collect();
    firsts.iter().filter(|request| request.copy == copy).count() as f64 / firsts.len() as f64
}

#[track_caller]
fn assert_all_came_within(log: &Log, limit: Duration) {
    let late = log.endings.iter().find(|end| end.gave_up.is_some() || end.took > limit);
    assert!(late.is_none() && !log.endings.is_empty(), "{late:?}");
}

#[test]
fn reads_follow_the_faster_copy_when_the_two_change_places() {
    for (seed, near) in (0..6).zip([PRIMARY, MIRROR].into_iter().cycle()) {
        let latency = |r: Request| if (r.copy == near) == (r.at.as_secs() < 10) { 10 } else { 60 };
        let log = run(seed, Load::steady(400, 20), latency, |_| None);
        assert!(share(&log, near, 1..10) > 0.95, "seed {seed}");
        assert!(share(&log, near, 12..20) < 0.05, "seed {seed}");
    }
}

#[test]
fn a_hedge_goes_to_another_copy() {
    let sick = |r: Request| r.read % 200 == 199 && r.kind == Kind::First;
    let log = run(0, Load::steady(200, 10), |_| 40, |r| sick(r).then_some(Reply::Silence));
    assert_all_came_within(&log, ms(400));
    let mut by_read = BTreeMap::<u64, Vec<usize>>::new();
    log.requests.iter().for_each(|r| by_read.entry(r.read).or_default().push(r.copy));
    let hedged: Vec<_> = by_read.values().filter(|copies| copies.len() > 1).collect();
    assert!(hedged.len() >= 9 && hedged.iter().all(|copies| copies[0] != copies[1]));
}

#[test]
fn a_copy_in_trouble_is_rested_and_used_again_when_it_is_well() {
    let troubles = [Failure::Transient, Failure::Throttled, Failure::Final]
        .map(|failure| Reply::Error(ms(2), failure));
    let cases = troubles.into_iter().chain([Reply::Silence]);
    let cases = cases.flat_map(|trouble| [(trouble, PRIMARY), (trouble, MIRROR)]);
    for (seed, (trouble, sick)) in (0..).zip(cases) {
        for (hedge_budget, from) in [(0.05, 5), (0.0, 5), (0.05, 0), (0.0, 0)] {
            let well = 22 + LONGEST_PAUSE.as_secs();
            let load = Load { hedge_budget, ..Load::steady(100, well + 5) };
            let ill = |r: Request| r.copy == sick && (from..20).contains(&r.at.as_secs());
            let latency = |r: Request| if r.copy == sick { 20 } else { 40 };
            let log = run(seed, load, latency, |r| ill(r).then_some(trouble));
            let case = format!("{trouble:?} at copy {sick} from {from}, hedges {hedge_budget}");
            assert_all_came_within(&log, ms(1500));
            assert!(share(&log, sick, from + 2..20) < 0.02, "{case}");
            assert!(share(&log, sick, well..well + 5) > 0.9, "{case}");
        }
    }
}

#[test]
fn every_read_in_flight_leaves_a_stalled_copy_though_no_new_read_earns_budget() {
    let load = Load { reads: 64, every: Duration::ZERO, ..Load::steady(1, 60) };
    let log = run(0, load, |_| 40, |r| (r.copy == MIRROR).then_some(Reply::Silence));
    assert_eq!(log.endings.len(), 64);
    assert_all_came_within(&log, ms(1200));
}

#[test]
fn a_copy_that_never_answers_does_not_pass_for_faster_when_the_other_slows_down() {
    let latency = |r: Request| if r.at.as_secs() < 5 { 10 } else { 80 };
    let log =
        run(0, Load::steady(400, 10), latency, |r| (r.copy == PRIMARY).then_some(Reply::Silence));
    assert!(share(&log, PRIMARY, 5..6) < 0.03);
}

#[test]
fn what_a_mirror_lacks_comes_from_the_primary_at_once() {
    let lacks = |r: Request| r.copy == MIRROR && r.read.is_multiple_of(2);
    let latency = |r: Request| if r.copy == MIRROR { 10 } else { 40 };
    let absent = Reply::Error(ms(10), Failure::Absent);
    let log = run(0, Load::steady(500, 10), latency, |r| lacks(r).then_some(absent));
    assert_all_came_within(&log, ms(100));
    assert!(share(&log, MIRROR, 1..10) > 0.9);
}

#[test]
fn an_object_that_no_copy_has_is_an_error_even_if_the_mirror_never_says_so() {
    let load = Load { reads: 1, ..Load::steady(1, 600) };
    let absent = Reply::Error(ms(10), Failure::Absent);
    for mirror in [absent, Reply::Error(ms(1), Failure::Transient), Reply::Silence] {
        let log = run(0, load, |_| 1, |r| Some(if r.copy == MIRROR { mirror } else { absent }));
        assert_eq!(log.endings[0].gave_up, Some(Step::Fail), "{mirror:?}");
        assert!(log.endings[0].took < load.timeout / 4, "{mirror:?}");
    }
}

#[test]
fn copies_that_are_all_slow_get_no_more_than_the_hedge_budget() {
    for seed in 0..4 {
        let latency = |r: Request| if r.at.as_secs() < 5 { 40 } else { 800 };
        let log = run(seed, Load::steady(200, 20), latency, |_| None);
        let reads = log.requests.iter().filter(|r| r.kind == Kind::First).count() as f64;
        assert!(log.requests.len() as f64 <= reads * 1.05 + HEDGE_BURST, "seed {seed}");
    }
}

#[test]
fn whatever_mirrors_do_a_sound_primary_brings_every_read() {
    check(40, (chaos(), 1..=7_usize), |((load, replies), mirrors)| {
        let mut replies = replies.iter().cycle();
        let log = load.run_with_mirrors(mirrors, |request| match request.copy {
            PRIMARY => Reply::Whole(ms(30)),
            _ => *replies.next().unwrap(),
        });
        assert_eq!(log.endings.len() as u64, load.reads);
        assert!(log.endings.iter().all(|ending| ending.gave_up.is_none()));
    });
}

#[test]
fn the_budgets_hold_across_all_copies() {
    check(40, (chaos(), 1..=3_usize), |((load, replies), mirrors)| {
        let mut replies = replies.iter().cycle();
        let mut log = load.run_with_mirrors(mirrors, |_| *replies.next().unwrap());
        assert_eq!(log.endings.len() as u64, load.reads);
        assert!(greatest_burst(&log, Kind::Hedge, load.hedge_budget, 0.0) <= HEDGE_BURST);
        // A read's first request to each copy is no retry.
        let mut asked = std::collections::BTreeSet::new();
        let firsts = log.requests.iter_mut().filter(|r| asked.insert((r.read, r.copy)));
        firsts.filter(|r| r.kind == Kind::Retry).for_each(|r| r.kind = Kind::Hedge);
        assert!(greatest_burst(&log, Kind::Retry, RETRY_SHARE, RETRIES_A_SECOND) <= RETRY_BURST);
    });
}

#[test]
fn copies_that_stall_in_turn_cannot_double_the_load() {
    let load = Load { hedge_budget: 0.0, ceiling: 64, ..Load::steady(300, 30) };
    let stalls = |r: Request| (r.at.as_millis() / 700 % 2) as usize == r.copy;
    let log = run(0, load, |_| 20, |r| stalls(r).then_some(Reply::Whole(ms(900))));
    let burst = greatest_burst(&log, Kind::Retry, RETRY_SHARE + MOVE_SHARE, RETRIES_A_SECOND);
    assert!(burst > 0.0 && burst <= RETRY_BURST + load.ceiling as f64, "{burst}");
}
