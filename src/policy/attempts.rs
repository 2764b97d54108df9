//! One read's attempts: when to hedge, when to retry and when to give up.

use std::time::Duration;

use super::{pace::Pace, random::Random};

const MAX_HEDGES: u32 = 2;
/// The first attempt, its hedges, and one more to try a silent store again.
const MAX_UNDER_WAY: usize = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// Failures after which a store that has never answered is reported, without waiting for the timeout.
const MAX_UNREACHED: u32 = 4;
const MIN_TICK: Duration = Duration::from_millis(10);
const MAX_TICK: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Failure {
    /// Another attempt may work.
    Passing,
    Throttled,
    /// Another attempt would fail in the same way.
    Final,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// Send the request, as the attempt with this number.
    Send {
        attempt: u32,
        hedge: bool,
    },
    /// Ask again when an attempt ends, or at this time.
    Wait(Duration),
    /// Raise the last error.
    Fail,
    TimeOut,
}

#[derive(Debug)]
struct Attempt {
    number: u32,
    sent: Duration,
    received: u64,
    moved_at: Duration,
}

#[derive(Debug)]
pub(crate) struct Attempts {
    size: Option<u64>,
    began: Duration,
    under_way: Vec<Attempt>,
    sent: u32,
    sent_at: Duration,
    hedges: u32,
    failures: u32,
    hopeless: bool,
    retry_at: Duration,
    /// The most bytes that any attempt has received, and when that last grew.
    furthest: (u64, Duration),
}

impl Attempts {
    pub fn new(size: Option<u64>, now: Duration) -> Self {
        Self {
            size,
            began: now,
            under_way: Vec::new(),
            sent: 0,
            sent_at: now,
            hedges: 0,
            failures: 0,
            hopeless: false,
            retry_at: now,
            furthest: (0, now),
        }
    }

    /// An attempt has received this many bytes in all.
    pub fn progress(&mut self, attempt: u32, received: u64, now: Duration) {
        if let Some(attempt) =
            self.under_way.iter_mut().find(|a| a.number == attempt && received > a.received)
        {
            (attempt.received, attempt.moved_at) = (received, now);
            if received > self.furthest.0 {
                self.furthest = (received, now);
            }
        }
    }

    /// Whether the read is so old that it should stop counting against the limit on reads in flight.
    /// Reads that are backing off keep counting, or a failing store would get ever more of them.
    pub fn is_straggler(&self, pace: &Pace, now: Duration) -> bool {
        self.failures == 0
            && pace.is_calm(now)
            && now.saturating_sub(self.began) >= pace.deadline(self.size)
    }

    pub fn step(&mut self, pace: &mut Pace, now: Duration) -> Step {
        if self.sent == 0 {
            pace.read_began();
            return self.send(now, false);
        }
        let moved_at = self.under_way.iter().map(|attempt| attempt.moved_at).max();
        if self.hopeless && moved_at.is_none() {
            return Step::Fail;
        }
        let silence = now.saturating_sub(moved_at.unwrap_or(self.sent_at));
        let tick = (pace.timeout / 20).clamp(MIN_TICK, MAX_TICK);
        let time_out_at = self.furthest.1.saturating_add(pace.timeout);
        if now >= time_out_at {
            // A retry of a long body is let run while it catches up with the attempt that broke.
            let catching_up = self
                .under_way
                .iter()
                .any(|a| a.received > 0 && now.saturating_sub(a.moved_at) < tick * 2);
            return match (catching_up, self.hopeless) {
                (true, _) => Step::Wait(now + tick),
                (false, true) => Step::Fail,
                (false, false) => Step::TimeOut,
            };
        }
        let mut wake = time_out_at.min(now + tick);
        if self.hopeless || self.under_way.len() >= MAX_UNDER_WAY {
            return Step::Wait(wake);
        }
        if moved_at.is_none() || silence >= pace.timeout / 3 {
            if now < self.retry_at {
                return Step::Wait(wake.min(self.retry_at));
            }
            if pace.may_retry(now) {
                return self.send(now, false);
            }
        } else if self.hedges < MAX_HEDGES {
            let delay = pace.hedge_delay(self.size);
            let due = self.sent_at + delay * (self.hedges + 1);
            if now >= due && !self.is_streaming(pace, delay, now) && pace.may_hedge(now) {
                self.hedges += 1;
                return self.send(now, true);
            }
            // Look again soon even before it is due: the first estimate may be about to come in,
            // and a read that was denied budget stays eligible.
            let soon = now + (delay / 8).max(MIN_TICK);
            let estimated = pace.latencies.usual(self.size).is_some();
            wake = wake.min(if now >= due {
                soon
            } else if estimated {
                due
            } else {
                due.min(soon)
            });
        }
        Step::Wait(wake)
    }

    /// An attempt failed. That never ends the read while another is under way.
    pub fn failed(&mut self, pace: &mut Pace, attempt: u32, failure: Failure, now: Duration) {
        let Some(place) = self.under_way.iter().position(|a| a.number == attempt) else { return };
        let attempt = self.under_way.remove(place);
        if failure == Failure::Throttled {
            pace.throttled(attempt.sent, now);
        }
        self.failures += 1;
        self.hopeless |=
            failure == Failure::Final || (!pace.reached && self.failures >= MAX_UNREACHED);
        let backoff = (FIRST_BACKOFF * (1 << (self.failures - 1).min(8))).min(MAX_BACKOFF);
        // Jitter keeps reads that failed together from coming back together.
        let jitter = Random::new("tailcut backoff", &[now.as_nanos() as u64]).below(1000) as u32;
        self.retry_at = now + backoff / 2 + backoff * jitter / 1000;
    }

    /// An attempt brought the bytes, and the others are cancelled.
    pub fn succeeded(&self, pace: &mut Pace, attempt: u32, now: Duration) {
        pace.reached = true;
        // Older attempts were at least as slow as they got; leaving them out would bias the
        // percentile low. Younger ones were cut off too early to say anything.
        for other in self.under_way.iter().filter(|other| other.number <= attempt) {
            pace.latencies.record(self.size, now.saturating_sub(other.sent));
            if other.number == attempt {
                pace.concurrency.answered(other.sent, now, false);
            }
        }
    }

    /// Whether an attempt is receiving at a rate that a fresh one is not known to beat.
    fn is_streaming(&self, pace: &Pace, delay: Duration, now: Duration) -> bool {
        self.under_way
            .iter()
            .filter(|a| a.received > 0 && now.saturating_sub(a.moved_at) < delay)
            .any(|a| {
                let Some(size) = self.size.filter(|_| pace.latencies.usual(self.size).is_some())
                else {
                    return true;
                };
                let to_come = size.saturating_sub(a.received) as f64 / a.received as f64;
                now.saturating_sub(a.sent).as_secs_f64() * to_come < delay.as_secs_f64()
            })
    }

    fn send(&mut self, now: Duration, hedge: bool) -> Step {
        let attempt = self.sent;
        self.under_way.push(Attempt { number: attempt, sent: now, received: 0, moved_at: now });
        (self.sent, self.sent_at) = (attempt + 1, now);
        Step::Send { attempt, hedge }
    }
}
