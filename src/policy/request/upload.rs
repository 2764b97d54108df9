//! How a file is cut into parts, how many go at once and how fast, and when one is sent again.

use std::{ops::Range, time::Duration};

use super::{attempts::Failure, budget::Budget, latency::Latencies, stats::HEDGE_BURST};
use crate::policy::random::Random;

const MIB: u64 = 1 << 20;
/// What S3 and Google Cloud Storage allow in one upload.
pub(crate) const MAX_PARTS: u32 = 10_000;
/// Above S3's least, 5 MiB, and small enough that sending one again costs little.
const USUAL_PART: u64 = 8 * MIB;
/// Azure's largest block.
const LARGEST_PART: u64 = 4000 * MIB;
pub(crate) const LARGEST_FILE: u64 = LARGEST_PART * MAX_PARTS as u64;
/// The memory in which parts of unknown files wait until the store has them.
pub(crate) const STREAM_MEMORY: u64 = 80 * MIB;

/// One connection to an object store carries about 80 MB/s.
pub(crate) const MAX_IN_FLIGHT: usize = 32;
/// While samples are waiting, or the store has asked for fewer requests.
const FEW_IN_FLIGHT: usize = 2;
/// Samples wait in bursts, so giving way outlasts the moment at which they were seen to.
const GIVE_WAY: Duration = Duration::from_millis(250);
const CALM: Duration = Duration::from_secs(1);
/// Time that a rate limit lets a sender make up, since timers fire late.
const CATCH_UP: Duration = Duration::from_millis(50);

/// Parts share a link, so their times spread more widely than those of reads.
const HEDGE_MARGIN: u32 = 2;
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(200);
/// A request with no peers to compare it to is hedged when it has not moved for this long.
const QUIET: Duration = Duration::from_secs(2);
const MAX_UNDER_WAY: usize = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(50);

/// A file's parts. They follow from its size alone, so a resumed upload cuts it the same way.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Parts {
    size: u64,
    part: u64,
}

impl Parts {
    /// `None` above [`LARGEST_FILE`].
    pub fn of(size: u64) -> Option<Self> {
        let part = size.div_ceil(MAX_PARTS.into()).next_multiple_of(MIB).max(USUAL_PART);
        (part <= LARGEST_PART).then_some(Self { size, part })
    }

    pub fn parts(self) -> u32 {
        self.size.div_ceil(self.part).max(1) as u32
    }

    pub fn range(self, part: u32) -> Range<u64> {
        let start = u64::from(part) * self.part;
        start..self.size.min(start + self.part)
    }
}

/// The size of a part of a file whose length is not known. Later parts are larger, which trades
/// parallelism for reach. `None` when the parts have run out.
pub(crate) fn streamed_part(part: u32) -> Option<u64> {
    match part {
        0..1000 => Some(USUAL_PART),
        1000..2000 => Some(2 * USUAL_PART),
        2000..4000 => Some(STREAM_MEMORY / 2),
        4000..MAX_PARTS => Some(STREAM_MEMORY),
        _ => None,
    }
}

/// What all writes to one store share.
#[derive(Debug)]
pub(crate) struct Flow {
    latencies: Latencies,
    hedge_budget: f64,
    hedges: Budget,
    timeout: Duration,
    ceiling: usize,
    bytes_a_second: Option<u64>,
    /// When the bytes that have been let through will have been paid for.
    paid_at: Duration,
    calm_at: Duration,
    gives_way_until: Duration,
}

impl Flow {
    pub fn new(
        hedge_budget: f64,
        ceiling: usize,
        timeout: Duration,
        bytes_a_second: Option<u64>,
    ) -> Self {
        // Many parts on a thin stream would each look stalled.
        let fed = bytes_a_second.map_or(u64::MAX, |rate| (rate >> 18).max(8));
        Self {
            latencies: Latencies::default(),
            hedge_budget,
            hedges: Budget::full(if hedge_budget > 0.0 { HEDGE_BURST } else { 0.0 }),
            timeout,
            ceiling: fed.min(ceiling.clamp(1, MAX_IN_FLIGHT) as u64) as usize,
            bytes_a_second: bytes_a_second.map(|rate| rate.max(1)),
            paid_at: Duration::ZERO,
            calm_at: Duration::ZERO,
            gives_way_until: Duration::ZERO,
        }
    }

    /// How many parts may be in flight. Never none, so that a checkpoint always arrives.
    pub fn limit(&mut self, samples_wait: bool, now: Duration) -> usize {
        if samples_wait {
            self.gives_way_until = now + GIVE_WAY;
        }
        let holds_back = now < self.gives_way_until.max(self.calm_at);
        if holds_back { self.ceiling.min(FEW_IN_FLIGHT) } else { self.ceiling }
    }

    /// The most bytes to let through at once, so that every part in flight keeps moving.
    pub fn portion(&self) -> Option<u64> {
        self.bytes_a_second.map(|rate| (rate / 64).max(1))
    }

    /// When these bytes may go.
    pub fn pay(&mut self, bytes: u64, now: Duration) -> Duration {
        let Some(rate) = self.bytes_a_second else { return now };
        let cost = Duration::from_secs_f64(bytes as f64 / rate as f64);
        self.paid_at = self.paid_at.max(now.saturating_sub(CATCH_UP)) + cost;
        self.paid_at
    }
}

/// When a request that has not failed is sent a second time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hedging {
    /// When it is slower than other bodies of this size.
    Body(u64),
    /// When it has gone quiet.
    Quiet,
    /// Only after a third of the timeout in silence, as two of it may get in each other's way.
    Reluctant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    /// Send the request, as the try with this number.
    Send(u32),
    /// Ask again when a try ends, or at this time.
    Wait(Duration),
    /// Raise the last error.
    Fail,
    TimeOut,
}

#[derive(Debug)]
struct Try {
    number: u32,
    sent: Duration,
    moved: u64,
    moved_at: Duration,
}

/// The tries at one request. Unlike a read, it does not give up early on a store that has never
/// answered: nobody is waiting for it, and what it carries may be the only copy.
#[derive(Debug)]
pub(crate) struct Tries {
    hedging: Hedging,
    under_way: Vec<Try>,
    sent: u32,
    failures: u32,
    hopeless: bool,
    retry_at: Duration,
    /// The most that any try has moved, and when that last grew.
    furthest: (u64, Duration),
}

impl Tries {
    pub fn new(hedging: Hedging, flow: &mut Flow, now: Duration) -> Self {
        if hedging != Hedging::Reluctant {
            flow.hedges.earn(flow.hedge_budget);
        }
        Self {
            hedging,
            under_way: Vec::new(),
            sent: 0,
            failures: 0,
            hopeless: false,
            retry_at: now,
            furthest: (0, now),
        }
    }

    /// A try has moved this much in all.
    pub fn progress(&mut self, number: u32, moved: u64, now: Duration) {
        for one in self.under_way.iter_mut().filter(|t| t.number == number && moved > t.moved) {
            (one.moved, one.moved_at) = (moved, now);
            if moved > self.furthest.0 {
                self.furthest = (moved, now);
            }
        }
    }

    /// `spare` says whether there is room for a second try beside one that is under way.
    pub fn next(&mut self, flow: &mut Flow, spare: bool, now: Duration) -> Next {
        let patience = flow.timeout / 3;
        let silence = self.under_way.iter().map(|one| now.saturating_sub(one.moved_at)).min();
        if self.sent > 0 && now >= self.furthest.1.saturating_add(flow.timeout) {
            // A retry of a long body is let run while it catches up with the try that broke.
            let moving = |one: &Try| one.moved > 0 && now.saturating_sub(one.moved_at) < patience;
            return match (self.under_way.iter().any(moving), self.hopeless) {
                (true, _) => Next::Wait(now + TICK),
                (false, true) => Next::Fail,
                (false, false) => Next::TimeOut,
            };
        }
        let again = match silence {
            None if self.hopeless => return Next::Fail,
            _ if now < self.retry_at => return Next::Wait(self.retry_at.min(now + TICK)),
            None => true,
            Some(_) if self.hopeless || !spare || self.under_way.len() >= MAX_UNDER_WAY => false,
            Some(silence) if silence >= patience => true,
            Some(silence) => {
                self.is_slow(flow, silence, now) && now >= flow.calm_at && flow.hedges.spend()
            }
        };
        if !again {
            return Next::Wait(now + TICK);
        }
        self.under_way.push(Try { number: self.sent, sent: now, moved: 0, moved_at: now });
        self.sent += 1;
        Next::Send(self.sent - 1)
    }

    fn is_slow(&self, flow: &Flow, silence: Duration, now: Duration) -> bool {
        let usual = match self.hedging {
            Hedging::Reluctant => return false,
            // Under a rate limit, a body's time says nothing about the store.
            Hedging::Body(size) if flow.bytes_a_second.is_none() => {
                flow.latencies.usual(Some(size))
            }
            _ => None,
        };
        match usual.zip(self.under_way.last()) {
            Some((usual, newest)) => {
                now.saturating_sub(newest.sent) >= (usual.p95 * HEDGE_MARGIN).max(MIN_HEDGE_DELAY)
            }
            None => silence >= QUIET,
        }
    }

    /// A try failed. That never ends the request while another is under way.
    pub fn failed(&mut self, flow: &mut Flow, number: u32, failure: Failure, now: Duration) {
        self.under_way.retain(|one| one.number != number);
        if failure == Failure::Throttled {
            flow.calm_at = now + CALM;
        }
        self.hopeless |= failure == Failure::Final;
        let backoff = (FIRST_BACKOFF * (1 << self.failures.min(8))).min(MAX_BACKOFF);
        let spread = Random::new("tailcut upload backoff", &[now.as_nanos() as u64]).below(1000);
        self.retry_at = now + backoff.mul_f64(0.5 + spread as f64 / 1000.0);
        self.failures += 1;
    }

    /// A try succeeded. Older ones, now cancelled, were at least as slow as they got.
    pub fn succeeded(&self, flow: &mut Flow, number: u32, now: Duration) {
        let Hedging::Body(size) = self.hedging else { return };
        for one in self.under_way.iter().filter(|one| one.number <= number) {
            flow.latencies.record(Some(size), now.saturating_sub(one.sent));
        }
    }
}
