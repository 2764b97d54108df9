//! What a client's requests share: the store's latencies, and the budgets for hedges and retries.

use std::time::Duration;

use super::{
    budget::Budget,
    congestion::Congestion,
    copies::Copies,
    latency::{Latencies, at_rate},
    outage::Outage,
};

/// Hedges that can be saved up.
pub(crate) const HEDGE_BURST: f64 = 10.0;
/// Until enough reads have ended to give a percentile: this, and what the bytes take at a share of
/// a crowded link, up to the last.
const FIRST_HEDGE_DELAY: (Duration, f64, Duration) =
    (Duration::from_millis(250), 1e6, Duration::from_secs(2));
/// On a full link, a read is hedged and then late at these multiples of what reads are taking.
const CONGESTED: (f64, u32) = (1.5, 3);
/// Below this, scheduling noise would spend the budget.
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(5);
/// At the 95th percentile itself, ordinary reads would use up a 5% budget and leave none for stalls.
const HEDGE_MARGIN: f64 = 1.1;
/// No hedge goes out for this long after the store asked for fewer requests.
pub(super) const CALM: Duration = Duration::from_secs(1);

pub(crate) const RETRY_BURST: f64 = 20.0;
pub(crate) const RETRY_SHARE: f64 = 0.2;
/// Retries also earn by the clock: when every read in flight has failed, no new one would pay.
pub(crate) const RETRIES_A_SECOND: f64 = 10.0;
/// What a retry earns by being answered, so that retries double while a store that is back takes them.
pub(crate) const RETRY_REWARD: f64 = 2.0;

/// What a read earns towards moving the reads in flight off a copy that has stalled.
pub(crate) const MOVE_SHARE: f64 = 0.02;

const DEADLINE_IN_MEDIANS: u32 = 5;
const MIN_DEADLINE: Duration = Duration::from_millis(100);
/// Until there is an estimate: this, and what the bytes beyond a MiB take at that many a second.
const FIRST_DEADLINE: Duration = Duration::from_secs(1);
const FIRST_RATE: f64 = 10e6;

#[derive(Debug)]
pub(crate) struct StoreStats {
    pub(crate) latencies: Latencies,
    pub copies: Copies,
    pub(super) congestion: Congestion,
    pub(super) outage: Outage,
    requests: u64,
    pub(crate) timeout: Duration,
    /// How long a request may last in all if the store says that it must wait.
    pub(crate) patience: Duration,
    /// Whether the store has ever answered. One that has not is more likely misspelled than down.
    pub(crate) reached: bool,
    hedge_budget: f64,
    hedges: Budget,
    retries: Budget,
    /// Saves up enough to move every read in flight once.
    moves: Budget,
    retries_earned_at: Duration,
    calm_at: Duration,
}

impl StoreStats {
    pub fn new(hedge_budget: f64, ceiling: usize, timeout: Duration) -> Self {
        Self {
            latencies: Latencies::default(),
            copies: Copies::new(0),
            congestion: Congestion::default(),
            outage: Outage::default(),
            requests: 0,
            timeout,
            patience: timeout,
            reached: false,
            hedge_budget,
            hedges: Budget::full(if hedge_budget > 0.0 { HEDGE_BURST } else { 0.0 }),
            retries: Budget::full(RETRY_BURST),
            moves: Budget::full(ceiling as f64),
            retries_earned_at: Duration::ZERO,
            calm_at: Duration::ZERO,
        }
    }

    /// The age at which a read of this size is late, unless the user says otherwise.
    pub fn deadline(&self, size: Option<u64>, now: Duration) -> Duration {
        let first = FIRST_DEADLINE + at_rate(size.unwrap_or(0).saturating_sub(1 << 20), FIRST_RATE);
        self.latencies
            .usual(size)
            .map_or(first, |usual| (usual.median * DEADLINE_IN_MEDIANS).max(MIN_DEADLINE))
            .max(self.congestion.latency(now) * CONGESTED.1)
    }

    /// Whether most reads of this size have been missing `deadline`.
    pub fn is_slow_for_everyone(&self, size: Option<u64>, deadline: Duration) -> bool {
        self.latencies.usual(size).is_some_and(|usual| usual.median >= deadline)
    }

    pub(crate) fn hedge_delay(&self, size: Option<u64>, now: Duration) -> Duration {
        let (least, rate, most) = FIRST_HEDGE_DELAY;
        let first = (least + at_rate(size.unwrap_or(0), rate)).min(most);
        let usual = self.latencies.usual(size);
        let delay =
            usual.map_or(first, |usual| usual.p95.mul_f64(HEDGE_MARGIN).max(MIN_HEDGE_DELAY));
        let current = self.congestion.latency(now);
        let is_full = usual.is_none_or(|usual| current > usual.p95);
        if is_full { delay.max(current.mul_f64(CONGESTED.0)) } else { delay }
    }

    /// Returns a number for it.
    pub(crate) fn request_began(&mut self) -> u64 {
        self.hedges.earn(self.hedge_budget);
        self.retries.earn(RETRY_SHARE);
        self.moves.earn(MOVE_SHARE);
        self.requests += 1;
        self.requests
    }

    pub(super) fn retry_answered(&mut self) {
        self.retries.earn(RETRY_REWARD);
    }

    pub(crate) fn throttled(&mut self, now: Duration) {
        self.reached = true;
        self.calm_at = now + CALM;
    }

    pub(crate) fn is_calm(&self, now: Duration) -> bool {
        now >= self.calm_at
    }

    pub(crate) fn may_hedge(&mut self, now: Duration) -> bool {
        self.is_calm(now) && self.hedges.spend()
    }

    pub(crate) fn may_move(&mut self, now: Duration) -> bool {
        self.moves.spend() || self.may_retry(now)
    }

    pub(crate) fn may_retry(&mut self, now: Duration) -> bool {
        self.retries
            .earn(now.saturating_sub(self.retries_earned_at).as_secs_f64() * RETRIES_A_SECOND);
        self.retries_earned_at = self.retries_earned_at.max(now);
        self.retries.spend()
    }
}
