//! How many reads to keep in flight.
//!
//! While reads queue, the limit is raised on trial, and the raise is kept unless latency rises with
//! it, which means that the store or the network was full already. When the store slows down for
//! everyone, the limit may grow only as far as keeps up the rate of requests that it had in health.

use std::time::Duration;

/// Enough for a first window at an object store's latency; fewer than 32 starve a 50 ms step.
const START: usize = 64;
/// Throttling stops here: these few are held through their backoff, which lowers the rate further.
const FLOOR: usize = 8;
const MIN_ROUND: usize = 16;
/// A trial fails if latency grows by this factor.
const SATURATED: f64 = 1.5;
/// The store is slow for everyone at this many times its healthy latency.
const SLOW: f64 = 2.0;
/// The pause in trials after one failed, or after throttling.
const REST: Duration = Duration::from_secs(2);
/// Times that are divided by are taken to be at least this.
const TICK: Duration = Duration::from_micros(1);

#[derive(Debug, Clone, Copy)]
struct Point {
    limit: usize,
    latency: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Concurrency {
    limit: usize,
    ceiling: usize,
    /// Requests sent before the limit last changed say nothing about it.
    changed_at: Duration,
    /// When this round began, and the answers since, those to older requests included.
    began: Option<Duration>,
    answers: usize,
    latencies: Vec<Duration>,
    throttled: usize,
    queued: bool,
    healthy: Option<Point>,
    /// The most answers a second in any healthy round.
    busiest: f64,
    before_trial: Option<Point>,
    rest_until: Duration,
}

impl Concurrency {
    pub fn new(ceiling: usize) -> Self {
        Self { limit: START.min(ceiling), ceiling, ..Self::default() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// A read had to wait for the limit.
    pub fn queued(&mut self) {
        self.queued = true;
    }

    /// A request that was sent at `sent` has been answered, or throttled.
    pub fn answered(&mut self, sent: Duration, now: Duration, throttled: bool) {
        let began = *self.began.get_or_insert(sent);
        self.answers += 1;
        if sent < self.changed_at {
            return;
        }
        if throttled {
            self.throttled += 1;
        } else {
            self.latencies.push(now.saturating_sub(sent));
        }
        let round = self.latencies.len() + self.throttled;
        if round >= self.limit.max(MIN_ROUND) || self.throttled >= MIN_ROUND {
            let rate = self.answers as f64 / now.saturating_sub(began).max(TICK).as_secs_f64();
            let limit =
                self.after_round(round, rate, now).clamp(FLOOR.min(self.ceiling), self.ceiling);
            if limit != self.limit {
                (self.limit, self.changed_at) = (limit, now);
            }
            self.latencies.clear();
            (self.began, self.answers, self.throttled, self.queued) = (Some(now), 0, 0, false);
        }
    }

    fn after_round(&mut self, round: usize, rate: f64, now: Duration) -> usize {
        let trial = self.before_trial.take();
        if self.throttled > 0 {
            self.rest_until = now + REST;
            let refused = self.throttled as f64 / round as f64;
            return (self.limit as f64 * (1.0 - 2.0 * refused).max(0.5)) as usize;
        }
        let middle = self.latencies.len() / 2;
        let latency = (*self.latencies.select_nth_unstable(middle).1).max(TICK);
        let here = Point { limit: self.limit, latency };
        if let Some(before) = trial.filter(|before| latency > before.latency.mul_f64(SATURATED)) {
            self.rest_until = now + REST;
            return before.limit;
        }
        let healthy = self.healthy.get_or_insert(here);
        let slowdown = latency.div_duration_f64(healthy.latency);
        let most = if slowdown >= SLOW {
            // The healthy limit may have had room to spare, and reads that fell behind would fill it.
            let same_rate = (self.busiest * latency.as_secs_f64()) as usize;
            same_rate.clamp(healthy.limit, (healthy.limit as f64 * slowdown) as usize)
        } else {
            self.busiest = self.busiest.max(rate);
            // Rising slowly, so that a round that is half brownout does not pass for health.
            *healthy = Point { latency: latency.min(healthy.latency.mul_f64(1.05)), ..here };
            self.limit * 2
        };
        if most > self.limit && self.limit < self.ceiling && self.queued && now >= self.rest_until {
            self.before_trial = Some(here);
            return most;
        }
        most.min(self.limit)
    }
}
