//! How many reads to keep in flight.
//!
//! While reads queue, the limit is raised on trial, and the raise is kept unless latency rises with
//! it, which means that no more bytes a second came of it. When the store slows down for everyone,
//! the limit may grow only as far as keeps up the rate of requests that it had in health.
//!
//! Behind a link that ranks share, a raise does bring more bytes, but only the other ranks' bytes.
//! So while bodies trickle in, latency is held near the lowest that was seen, and the limits settle.
//! Small bodies show no such sign. So whenever latency is up, a rank reads only a little faster than
//! its training takes samples, or those that started first would starve the others.
//! So it does where ranks share few processors, which reading at full speed would take from the training.

use std::time::Duration;

use super::{demand::Demand, merging::REQUEST_BYTES};

/// Where no loader has said what it needs first, and the most that one starts with for a batch.
const START: usize = 64;
/// The most requests and bytes, of all ranks together, for the batches that a data loader draws before
/// it hands one over.
const MOST_DRAWN: (u64, u64) = (256, 32 << 20);
/// A loader starts with this much in flight even if its batches are smaller.
const LEAST_START_BYTES: u64 = 1 << 20;
const LEAST_START: u64 = 4;
/// What all ranks of a job start with together. A bucket takes a few thousand requests a second.
const START_IN_ALL: u64 = 2048;
const LEAST_ROUND: usize = 4;
/// The median of fewer answers is too uncertain to judge later rounds by.
const SOUND_ROUND: usize = 16;
/// A trial fails if latency grows by this factor, and by more than `HARMLESS`.
const SATURATED: f64 = 1.5;
const HARMLESS: Duration = Duration::from_millis(50);
/// The same over the lowest latency, while bodies trickle in.
const SHARED: f64 = 1.2;
/// The store is slow for everyone at this many times its healthy latency.
const SLOW: f64 = 2.0;
/// While latency is up, reads may outrun the training by this factor.
const MODEST: f64 = 1.25;
/// The same at a latency that may be a queue's, which a rank that started late has never seen empty.
const WARY: f64 = 2.0;
/// The same for ranks that have fewer than so many cores each.
const FRUGAL: f64 = 1.5;
const CORES_A_RANK: u64 = 2;
const QUEUED: Duration = Duration::from_millis(100);
/// How long the lowest latency is remembered.
const QUICKEST_FOR: Duration = Duration::from_secs(30);
/// The pause after a trial that failed. While bodies trickle in, it is so many latencies.
const REST: Duration = Duration::from_secs(2);
const REST_ON_A_FULL_LINK: u32 = 16;
/// Times that are divided by are taken to be at least this.
const TICK: Duration = Duration::from_micros(1);

/// What a loader needs first.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FirstBatch {
    pub bytes: u64,
    /// Of all that the consumer takes before the training gets that, if it draws ahead.
    pub drawn_bytes: u64,
    /// A sample's, or `None` if neighbours share a request.
    pub request_bytes: Option<u64>,
    pub ranks: u64,
}

impl FirstBatch {
    /// For the batch alone, and for all that is drawn with it.
    fn requests(self) -> [usize; 2] {
        let each = self.request_bytes.unwrap_or(REQUEST_BYTES).max(1);
        let needed = self.bytes.max(LEAST_START_BYTES).div_ceil(each).max(LEAST_START);
        let most = (MOST_DRAWN.1 / each).min(MOST_DRAWN.0) / self.ranks.max(1);
        let drawn = (self.drawn_bytes / each).min(most);
        let needed = needed.min(START as u64);
        [needed, needed.max(drawn)]
            .map(|it| it.min(START_IN_ALL / self.ranks.max(1)).max(1) as usize)
    }
}

#[derive(Debug, Clone, Copy)]
struct Point {
    limit: usize,
    latency: Duration,
}

impl Point {
    fn exceeds(self, other: Self, factor: f64) -> bool {
        self.latency > other.latency.mul_f64(factor) && self.latency > other.latency + HARMLESS
    }
}

#[derive(Debug, Default)]
struct Round {
    began: Option<Duration>,
    /// Those to requests from before the limit changed are counted here alone.
    answers: usize,
    latencies: Vec<Duration>,
    trickled: usize,
    queued: bool,
    is_pressed: bool,
}

impl Round {
    /// A queue holds up every answer, where chance slows only some.
    fn quickest(&self) -> Duration {
        self.latencies.iter().copied().min().unwrap_or_default()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Concurrency {
    limit: usize,
    /// Where it goes back to if the first round filled the link. Later rounds would else be judged
    /// by the latency of that queue.
    modest_start: Option<usize>,
    floor: usize,
    ceiling: usize,
    has_peers: bool,
    /// Even at the floor the link was full. Each rank would else take the others' latency for the
    /// link's own, and all would climb in turn.
    is_crowded: bool,
    /// Requests sent before the limit last changed say nothing about it.
    changed_at: Duration,
    round: Round,
    healthy: Option<Point>,
    /// The most answers a second in any healthy round.
    busiest: f64,
    before_trial: Option<Point>,
    rest_until: Duration,
    /// The quickest answer, and when its round ended.
    quickest: Option<(Point, Duration)>,
    demand: Demand,
    lacks_processors: bool,
}

impl Concurrency {
    pub fn new(ceiling: usize, first: Option<FirstBatch>) -> Self {
        let [modest, limit] =
            first.map_or([START; 2], FirstBatch::requests).map(|it| it.min(ceiling));
        let has_peers = first.is_some_and(|first| first.ranks > 1);
        Self {
            limit,
            modest_start: (modest < limit).then_some(modest),
            floor: modest.min(2 * LEAST_START as usize),
            ceiling,
            has_peers,
            ..Self::default()
        }
    }

    /// One that never falls below where it starts.
    pub fn at_least(limit: usize, ceiling: usize) -> Self {
        Self { limit, floor: limit, ceiling, ..Self::default() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The node has so many `cores` for so many `ranks`.
    pub fn share_processors(&mut self, cores: u64, ranks: u64) {
        self.lacks_processors = ranks > 1 && cores < ranks * CORES_A_RANK;
    }

    /// A loader's consumer has taken so many more samples.
    pub fn took(&mut self, samples: u64, now: Duration) {
        self.demand.took(samples, now);
    }

    /// A read had to wait for the limit.
    pub fn queued(&mut self) {
        self.round.queued = true;
    }

    /// A read has ended that a caller waited for, or that no loader asked for.
    pub fn pressed(&mut self) {
        self.round.is_pressed = true;
    }

    /// A request that was sent at `sent` has been answered, with a body that `trickled` in or not.
    pub fn answered(&mut self, sent: Duration, now: Duration, trickled: bool) {
        let round = &mut self.round;
        let began = *round.began.get_or_insert(sent);
        round.answers += 1;
        if sent < self.changed_at {
            return;
        }
        round.latencies.push(now.saturating_sub(sent));
        round.trickled += usize::from(trickled);
        if round.latencies.len() >= self.limit.max(LEAST_ROUND) {
            let rate = round.answers as f64 / now.saturating_sub(began).max(TICK).as_secs_f64();
            let round = std::mem::replace(round, Round { began: Some(now), ..Round::default() });
            let limit = self.after_round(round, rate, now).clamp(self.floor, self.ceiling);
            if limit != self.limit {
                (self.limit, self.changed_at) = (limit, now);
            }
        }
    }

    fn after_round(&mut self, mut round: Round, rate: f64, now: Duration) -> usize {
        let answers = round.latencies.len();
        let latency = (*round.latencies.select_nth_unstable(answers / 2).1).max(TICK);
        let (here, trickles) = (Point { limit: self.limit, latency }, round.trickled * 2 > answers);
        let was_queued =
            |_: &usize| here.exceeds(Point { latency: round.quickest(), ..here }, SATURATED);
        if let Some(modest) = self.modest_start.take().filter(was_queued) {
            return modest;
        }
        let healthy = self.healthy.get_or_insert(here);
        let exceeds = |other: Point, factor| here.exceeds(other, factor);
        let is_shared = trickles && exceeds(*healthy, SHARED);
        let rest = REST.max(latency * REST_ON_A_FULL_LINK * u32::from(trickles));
        if let Some(before) =
            self.before_trial.take().filter(|&it| is_shared || exceeds(it, SATURATED))
        {
            self.rest_until = now + rest;
            return before.limit;
        }
        let is_first = healthy.limit < SOUND_ROUND && !trickles;
        let most = if is_shared && self.limit > self.floor {
            if exceeds(*healthy, SATURATED) { self.limit * 3 / 4 } else { self.limit }
        } else if is_shared || is_first {
            // At the floor, this is what the link has to give.
            (*healthy, self.busiest) = (here, rate);
            if is_shared {
                (self.rest_until, self.is_crowded) = (now + rest, self.has_peers);
            }
            self.limit * 2
        } else if exceeds(*healthy, SLOW) {
            // The healthy limit may have had room to spare, and reads that fell behind would fill it.
            let same_rate = (self.busiest * latency.as_secs_f64()) as usize;
            let in_step = healthy.limit as f64 * latency.div_duration_f64(healthy.latency);
            same_rate.clamp(healthy.limit, in_step as usize)
        } else {
            self.busiest = self.busiest.max(rate);
            // Rising slowly, so that a round that is half brownout does not pass for health.
            let drift = if trickles { 1.0 } else { 1.05 };
            *healthy = Point { latency: latency.min(healthy.latency.mul_f64(drift)), ..here };
            self.limit * 2
        };
        self.is_crowded &= trickles;
        let most = if self.is_crowded { most.min(2 * self.floor) } else { most };
        let most = most.min(self.fair_share(&round, rate, now));
        if most > self.limit && self.limit < self.ceiling && round.queued && now >= self.rest_until
        {
            self.before_trial = Some(here);
            return most;
        }
        most.min(self.limit)
    }

    /// The most that leaves room for other ranks, after a round with this `rate` of answers.
    fn fair_share(&mut self, round: &Round, rate: f64, now: Duration) -> usize {
        let latency = round.quickest();
        let here = Point { limit: self.limit, latency };
        self.quickest.take_if(|(it, at)| latency < it.latency || now > *at + QUICKEST_FOR);
        let (quickest, _) = *self.quickest.get_or_insert((here, now));
        let is_up = here.exceeds(quickest, SHARED);
        let (surplus, may_be_queued) =
            (if is_up { MODEST } else { WARY }, is_up || latency > QUEUED);
        let outrunning = |demand: f64, surplus: f64| {
            ((self.limit as f64 * surplus * demand / rate) as usize).max(self.limit / 2)
        };
        match self.demand.rate(now) {
            Some(demand) if self.lacks_processors => outrunning(demand, FRUGAL),
            None if self.lacks_processors => self.limit,
            Some(demand) if self.has_peers && may_be_queued && !round.is_pressed => {
                outrunning(demand, surplus)
            }
            _ => usize::MAX,
        }
    }
}
