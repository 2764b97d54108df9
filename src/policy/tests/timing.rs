//! The times and limits that docs/slow-reads.md states, one read or one round at a time.

use std::time::Duration;

use super::{
    ms,
    store::{Kind, Load, Log, Reply, Request},
};
use crate::policy::request::{
    attempts::{Attempts, Failure, Step},
    budget::Budget,
    concurrency::{Concurrency, FirstBatch},
    latency::Latencies,
    stats::StoreStats,
};

const KIB: u64 = 1 << 10;

/// One that has seen reads of every size take this many milliseconds.
fn pace_after(latency: u64) -> StoreStats {
    let mut stats = StoreStats::new(0.05, 512, ms(60_000));
    (0..16).for_each(|_| stats.latencies.record(Some(u64::MAX), ms(latency)));
    stats
}

/// One read, after `quick` that each took 40 ms. The log is of it alone, and begins with it.
fn one_read(quick: u64, load: Load, mut store: impl FnMut(Request) -> Reply) -> Log {
    let load = Load { reads: quick + 1, ..load };
    let mut log = load
        .run(|request| if request.read < quick { Reply::Whole(ms(40)) } else { store(request) });
    log.requests.retain(|request| request.read == quick);
    log.requests.iter_mut().for_each(|request| request.at -= load.every * quick as u32);
    log.endings.retain(|ending| ending.read == quick);
    log
}

fn sent(log: &Log) -> Vec<(u128, Kind)> {
    log.requests.iter().map(|request| (request.at.as_millis(), request.kind)).collect()
}

#[test]
fn percentiles_are_of_the_last_128_reads_from_the_sixteenth_on() {
    let mut latencies = Latencies::default();
    let mut after = |reads: std::ops::RangeInclusive<u64>| {
        reads.for_each(|read| latencies.record(None, ms(read)));
        latencies.usual(None).map(|usual| (usual.median.as_millis(), usual.p95.as_millis()))
    };
    assert_eq!(after(1..=15), None);
    assert_eq!(after(16..=23), Some((8, 15)));
    assert_eq!(after(24..=200), Some((72 + 64, 72 + 121)));
}

#[test]
fn sizes_within_a_factor_of_four_share_figures_and_rare_ones_borrow_from_larger() {
    let sizes = [None, Some(64 * KIB), Some(256 * KIB), Some(1024 * KIB), Some(u64::MAX)];
    let mut latencies = Latencies::default();
    for (nth, size) in (0..).zip(sizes) {
        (0..16).for_each(|_| latencies.record(size, ms(nth)));
    }
    let class = |size| latencies.usual(size).unwrap().median.as_millis();
    assert_eq!(sizes.map(class), [0, 1, 2, 3, 4]);
    assert_eq!([0, 64, 256, 1024].map(|kib| class(Some(kib * KIB + 1))), [1, 2, 3, 4]);
}

#[test]
fn the_deadline_is_five_medians_and_before_that_a_second_and_the_time_of_the_bytes() {
    let fresh = StoreStats::new(0.05, 512, ms(60_000));
    let sizes = [None, Some(1 << 20), Some((1 << 20) + 20_000_000)];
    assert_eq!(sizes.map(|size| fresh.deadline(size, ms(0))), [1000, 1000, 3000].map(ms));
    assert_eq!([1, 40].map(|usual| pace_after(usual).deadline(None, ms(0))), [100, 200].map(ms));
    assert!(!fresh.is_slow_for_everyone(None, Duration::ZERO));
    let is_slow = |deadline| pace_after(40).is_slow_for_everyone(None, ms(deadline));
    assert!(is_slow(40) && !is_slow(41));
}

#[test]
fn a_budget_starts_full_and_saves_no_more_than_its_burst() {
    let mut budget = Budget::full(2.0);
    let mut spent_after = |earned| {
        budget.earn(earned);
        (0..9).filter(|_| budget.spend()).count()
    };
    assert_eq!([5.0, 0.5, 0.5, 1.5, 9.0].map(&mut spent_after), [2, 0, 1, 1, 2]);
}

#[test]
fn a_silent_read_is_hedged_twice_and_retried_once_before_it_times_out() {
    use Kind::{First, Hedge, Retry};
    let load = Load::steady(10, 100);
    let silent = |quick, load| one_read(quick, load, |_| Reply::Silence);
    assert_eq!(sent(&silent(0, load)), [(0, First), (1298, Hedge), (3895, Hedge), (23_895, Retry)]);
    assert_eq!(sent(&silent(16, load))[..3], [(0, First), (44, Hedge), (132, Hedge)]);
    let unhedged = silent(0, Load { hedge_budget: 0.0, ..load });
    let seconds: Vec<_> = sent(&unhedged).into_iter().map(|(at, kind)| (at / 1000, kind)).collect();
    assert_eq!(seconds, [(0, First), (20, Retry), (40, Retry)]);
    let ending = unhedged.endings[0];
    assert_eq!((ending.gave_up, ending.took), (Some(Step::TimeOut), ms(60_000)));
}

#[test]
fn a_read_is_looked_at_again_when_something_may_have_changed() {
    let wake = |stats: &mut StoreStats, at| {
        let mut attempts = Attempts::new(None, Duration::ZERO);
        attempts.step(stats, Duration::ZERO);
        attempts.step(stats, ms(at))
    };
    let mut fresh = StoreStats::new(0.05, 512, ms(60_000));
    assert_eq!(wake(&mut fresh, 10), Step::Wait(ms(10) + ms(250) / 8), "for a first estimate");
    assert_eq!(wake(&mut pace_after(200), 10), Step::Wait(ms(220)), "when its hedge is due");
    let mut throttled = pace_after(800);
    throttled.throttled(Duration::ZERO);
    assert_eq!(wake(&mut throttled, 900), Step::Wait(ms(1010)), "for the hedge that it was denied");
    let mut hasty = StoreStats::new(0.0, 512, ms(2000));
    assert_eq!(wake(&mut hasty, 300), Step::Wait(ms(331) + ms(1) / 4));
    hasty.latencies = pace_after(1000).latencies;
    assert_eq!(wake(&mut hasty, 300), Step::Wait(ms(400)), "twenty times in a timeout");
}

#[test]
fn retries_back_off_from_50_ms_to_1_s_with_jitter() {
    let log = one_read(1, Load::steady(10, 100), |_| Reply::Error(ms(1), Failure::Transient));
    let pauses: Vec<_> = log.requests.windows(2).map(|two| two[1].at - two[0].at - ms(1)).collect();
    let backoffs = [50, 100, 200, 400, 800].into_iter().chain([1000; 40]).map(ms);
    let shares: Vec<f64> =
        pauses.iter().zip(backoffs).map(|(p, b)| p.div_duration_f64(b)).collect();
    assert!(
        shares.len() > 25 && shares.iter().all(|share| (0.5..1.5).contains(share)),
        "{shares:?}"
    );
    assert!(shares.iter().any(|&share| share < 0.8) && shares.iter().any(|&share| share > 1.2));
    assert_eq!(log.endings[0].gave_up, Some(Step::TimeOut));
}

#[test]
fn a_final_error_is_not_retried_and_a_store_that_never_answered_is_tried_four_times() {
    for (quick, failure, requests) in [(1, Failure::Final, 1), (0, Failure::Transient, 4)] {
        let ending =
            one_read(quick, Load::steady(10, 100), |_| Reply::Error(ms(1), failure)).endings[0];
        assert_eq!((ending.gave_up, ending.requests), (Some(Step::Fail), requests));
    }
}

#[test]
fn a_body_under_way_is_hedged_only_if_a_fresh_read_would_be_faster() {
    for (quick, takes, requests) in [(16, 80, 1), (16, 95, 2), (0, 5000, 1)] {
        let log = one_read(quick, Load::steady(10, 100), |request| match request.kind {
            Kind::First => Reply::Drip(ms(takes)),
            _ => Reply::Whole(ms(40)),
        });
        assert_eq!(log.endings[0].requests, requests, "{takes} ms");
    }
}

#[test]
fn a_body_that_has_stopped_or_is_no_quicker_than_a_fresh_one_is_hedged() {
    let hedges = |mut stats: StoreStats, received, at, now| {
        let mut attempts = Attempts::new(Some(1000), Duration::ZERO);
        attempts.step(&mut stats, Duration::ZERO);
        attempts.progress(&mut stats, 0, received, ms(at));
        attempts.step(&mut stats, ms(now)) == Step::Send { attempt: 1, hedge: true }
    };
    let fresh = || StoreStats::new(0.05, 512, ms(60_000));
    assert!(!hedges(fresh(), 999, 100, 350) && hedges(fresh(), 999, 100, 351));
    assert!(!hedges(pace_after(40), 501, 44, 44) && hedges(pace_after(40), 500, 44, 44));
}

#[test]
fn only_bytes_that_are_new_put_off_the_timeout_but_a_retry_may_catch_up() {
    let mut stats = pace_after(40);
    stats.reached = true;
    let mut attempts = Attempts::new(Some(1000), Duration::ZERO);
    attempts.step(&mut stats, Duration::ZERO);
    attempts.progress(&mut stats, 0, 500, ms(1000));
    attempts.failed(&mut stats, 0, Failure::Transient, ms(1000));
    assert_eq!(attempts.step(&mut stats, ms(60_900)), Step::Send { attempt: 1, hedge: false });
    assert_eq!(attempts.step(&mut stats, ms(61_000)), Step::TimeOut, "it has received nothing");
    attempts.progress(&mut stats, 1, 500, ms(61_000));
    attempts.progress(&mut stats, 1, 500, ms(61_200));
    attempts.progress(&mut stats, 0, 900, ms(61_200));
    assert_eq!(attempts.step(&mut stats, ms(61_499)), Step::Wait(ms(61_749)));
    assert_eq!(attempts.step(&mut stats, ms(61_500)), Step::TimeOut);
}

#[test]
fn a_late_read_leaves_the_limit_unless_the_store_is_failing_or_throttling() {
    let (mut stats, mut attempts) = (pace_after(40), Attempts::new(None, ms(1000)));
    attempts.step(&mut stats, ms(1000));
    assert!(!attempts.is_late(&stats, ms(1199)) && attempts.is_late(&stats, ms(1200)));
    stats.throttled(ms(1200));
    assert!(!attempts.is_late(&stats, ms(2199)) && attempts.is_late(&stats, ms(2200)));
    attempts.failed(&mut stats, 0, Failure::Transient, ms(2200));
    assert!(!attempts.is_late(&stats, ms(9000)));
}

/// A limit on reads in flight, and the time.
struct Rounds(Concurrency, Duration);

impl Rounds {
    fn new(ceiling: usize) -> Self {
        Self(Concurrency::new(ceiling, None), Duration::ZERO)
    }

    /// As many requests as the limit go out together. Returns the limit afterwards.
    fn round(&mut self, latency: u64, queued: bool, trickled: bool) -> usize {
        let (sent, requests) = (self.1, self.0.limit().max(4));
        self.1 += ms(latency);
        if queued {
            self.0.queued();
        }
        (0..requests).for_each(|_| self.0.answered(sent, self.1, trickled));
        self.0.limit()
    }
}

#[test]
fn the_limit_doubles_while_reads_queue_unless_latency_rises_by_half() {
    let mut rounds = Rounds::new(400);
    let limits = [(100, false), (100, true), (150, false), (100, true), (151, true), (100, true)]
        .map(|(latency, queued)| rounds.round(latency, queued, false));
    assert_eq!(limits, [64, 128, 128, 256, 128, 128]);
    rounds.1 += ms(16 * 151 - 200);
    assert_eq!(
        [100, 100, 100, 170].map(|latency| rounds.round(latency, true, false)),
        [256, 400, 400, 400]
    );
}

#[test]
fn the_limit_starts_with_what_the_first_batch_needs_and_less_in_a_large_job() {
    let start = |bytes, request_bytes, ranks| {
        Concurrency::new(512, Some(FirstBatch { drawn_bytes: 0, bytes, request_bytes, ranks }))
            .limit()
    };
    assert_eq!(start(8_000_000, Some(1_000_000), 4), 8);
    assert_eq!(start(3000, Some(3000), 1), 64);
    assert_eq!(start(96 << 20, None, 8), 24);
    assert_eq!(start(32 << 20, Some(1 << 20), 2048), 1);
}

#[test]
fn the_batches_that_a_data_loader_draws_first_are_read_in_one_round_within_a_bound_for_the_job() {
    let start = |samples: u64, size: u64, ranks| {
        let (bytes, drawn_bytes, request_bytes) = (32 * size, samples * size, Some(size));
        Concurrency::new(512, Some(FirstBatch { bytes, drawn_bytes, request_bytes, ranks })).limit()
    };
    assert_eq!([start(160, 3000, 1), start(4096, 3000, 1), start(160, 3000, 8)], [160, 256, 64]);
    assert_eq!(start(160, 1 << 20, 1), 32);
}

#[test]
fn such_a_start_is_taken_back_if_it_fills_the_link() {
    let limit_after = |each: Duration| {
        let first = FirstBatch { bytes: 1, drawn_bytes: 160, request_bytes: Some(1), ranks: 1 };
        let mut concurrency = Concurrency::new(512, Some(first));
        concurrency.queued();
        (0..160).for_each(|nth| concurrency.answered(ms(0), ms(30) + each * nth, false));
        concurrency.limit()
    };
    assert_eq!([ms(1) / 8, ms(2)].map(limit_after), [320, 64]);
}

#[test]
fn ranks_that_share_few_processors_read_only_a_little_faster_than_they_train() {
    let limit_with = |cores| {
        let mut concurrency = Concurrency::at_least(8, 512);
        concurrency.share_processors(cores, 4);
        for round in 0..200 {
            let (sent, now) = (ms(50 * round), ms(50 * (round + 1)));
            concurrency.took(20, now);
            concurrency.queued();
            (0..concurrency.limit()).for_each(|_| concurrency.answered(sent, now, false));
        }
        concurrency.limit()
    };
    assert_eq!(limit_with(8), 512);
    assert!((25..=35).contains(&limit_with(7)), "{}", limit_with(7));
}

#[test]
fn limits_settle_when_many_ranks_share_a_link() {
    for ranks in [1, 4, 8, 16] {
        let first =
            FirstBatch { drawn_bytes: 0, bytes: 8_000_000, request_bytes: Some(1_000_000), ranks };
        let mut all: Vec<_> =
            (0..ranks).map(|_| Rounds(Concurrency::new(512, Some(first)), ms(0))).collect();
        for turn in 0..400 * ranks as usize {
            // The link carries 20 of them a second, and divides that among the requests.
            let in_flight: usize = all.iter().map(|rank| rank.0.limit()).sum();
            all[turn % ranks as usize].round(50 * in_flight as u64, true, true);
            assert!(
                in_flight <= 32 * ranks as usize,
                "{in_flight} of {ranks} ranks at turn {turn}"
            );
        }
    }
}

#[test]
fn reads_that_trickle_in_side_by_side_are_neither_late_nor_hedged_but_one_alone_is_late() {
    for (reads, is_late) in [(1, true), (2, false)] {
        let mut stats = pace_after(40);
        let mut all: Vec<_> = (0..reads).map(|_| Attempts::new(Some(1000), ms(1000))).collect();
        for at in (1000..5000).step_by(20) {
            for attempts in &mut all {
                attempts.progress(&mut stats, 0, (at - 1000) / 20, ms(at));
            }
            for attempts in &mut all {
                let step = attempts.step(&mut stats, ms(at));
                assert!(is_late || !matches!(step, Step::Send { hedge: true, .. }), "at {at}");
            }
        }
        assert_eq!(all[0].is_late(&stats, ms(5000)), is_late);
        assert!(all[0].is_late(&stats, ms(6000)), "it has stopped");
    }
}

#[test]
fn in_a_brownout_the_limit_grows_only_as_far_as_keeps_up_the_rate() {
    for (idle, limit) in [(0, 320), (125, 160), (2000, 64)] {
        let mut rounds = Rounds::new(512);
        // A first round that was spread over more time had a lower rate.
        rounds.0.answered(ms(0), ms(125), false);
        (1..64).for_each(|_| rounds.0.answered(ms(idle), ms(idle + 125), false));
        rounds.1 = ms(idle + 125);
        assert_eq!(rounds.round(625, true, false), limit);
        assert_eq!(rounds.round(125, false, false), limit);
    }
}

#[test]
fn a_store_that_slows_down_bit_by_bit_does_not_pass_for_healthy() {
    let mut rounds = Rounds::new(512);
    let limits = [(40, false), (70, false), (126, true)];
    assert_eq!(limits.map(|(latency, queued)| rounds.round(latency, queued, false)), [64, 64, 192]);
}

#[test]
fn a_limit_that_was_not_raised_is_not_on_trial() {
    let mut rounds = Rounds::new(512);
    (0..64).for_each(|nth| rounds.0.answered(ms(nth * 100), ms(nth * 100 + 40), false));
    rounds.1 = ms(6400);
    assert_eq!([100, 200, 40].map(|latency| rounds.round(latency, true, false)), [64, 64, 128]);
}
