//! A gate and a store around `Attempts` and `StoreStats`.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    time::Duration,
};

use crate::policy::request::{
    attempts::{Attempts, Failure, Step},
    copies::{Copies, CopySet},
    stats::StoreStats,
};

pub const SIZE: u64 = 1 << 20;

/// What the store does with one request.
#[derive(Debug, Clone, Copy)]
pub enum Reply {
    /// All the bytes at once, after this long.
    Whole(Duration),
    /// The bytes at a steady rate, over this long.
    Drip(Duration),
    Error(Duration, Failure),
    Silence,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    First,
    Hedge,
    Retry,
}

#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub at: Duration,
    pub read: u64,
    pub kind: Kind,
    pub copy: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Ending {
    pub read: u64,
    /// From its first request on.
    pub took: Duration,
    /// `None` if the bytes came.
    pub gave_up: Option<Step>,
    pub requests: u32,
    /// Requests that were cancelled.
    pub under_way: usize,
}

#[derive(Debug, Default)]
pub struct Log {
    pub requests: Vec<Request>,
    pub endings: Vec<Ending>,
    /// The limit on reads in flight, from each time on.
    pub limits: Vec<(Duration, usize)>,
}

impl Log {
    /// Requests a second.
    pub fn rate(&self, seconds: Range<u64>) -> f64 {
        let within = self.requests.iter().filter(|request| seconds.contains(&request.at.as_secs()));
        within.count() as f64 / (seconds.end - seconds.start) as f64
    }

    pub fn limit_at(&self, at: Duration) -> usize {
        self.limits.iter().rfind(|(since, _)| *since <= at).unwrap().1
    }
}

/// A consumer that wants `reads` reads, one each `every`, and is watched `until` some time.
#[derive(Debug, Clone, Copy)]
pub struct Load {
    pub reads: u64,
    pub every: Duration,
    pub until: Duration,
    pub hedge_budget: f64,
    pub ceiling: usize,
    pub timeout: Duration,
}

impl Load {
    /// With the cache's default settings.
    pub fn steady(a_second: u32, seconds: u64) -> Self {
        Self {
            reads: u64::MAX,
            every: Duration::from_secs(1) / a_second,
            until: Duration::from_secs(seconds),
            hedge_budget: 0.05,
            ceiling: 512,
            timeout: Duration::from_secs(60),
        }
    }

    pub fn run(self, store: impl FnMut(Request) -> Reply) -> Log {
        self.run_with_mirrors(0, store)
    }

    /// `store` answers for every copy.
    pub fn run_with_mirrors(self, mirrors: usize, store: impl FnMut(Request) -> Reply) -> Log {
        let mut gate = self.gate(store);
        gate.among = (1..=mirrors).fold(CopySet::PRIMARY, CopySet::with);
        gate.stats.copies = Copies::new(mirrors);
        self.drive(gate)
    }

    /// A gate with these settings, for a consumer of the caller's.
    pub fn gate<S>(self, store: S) -> Gate<S> {
        let stats = StoreStats::new(self.hedge_budget, self.ceiling, self.timeout);
        Gate {
            load: self,
            store,
            log: Log { limits: vec![(Duration::ZERO, stats.limit())], ..Log::default() },
            among: CopySet::PRIMARY,
            stats,
            now: Duration::ZERO,
            queue: VecDeque::new(),
            ordinary: 0,
            reads: BTreeMap::new(),
            wakes: BTreeSet::new(),
        }
    }

    fn drive(self, mut gate: Gate<impl FnMut(Request) -> Reply>) -> Log {
        let mut wanted = 0;
        while gate.now < self.until {
            let want = (wanted < self.reads).then(|| self.every * wanted as u32);
            match (want, gate.next_wake()) {
                (want, Some(at)) if want.is_none_or(|want| at <= want) => gate.wake_next(),
                (Some(at), _) => {
                    gate.now = at;
                    gate.want(wanted);
                    wanted += 1;
                }
                (None, _) => break,
            }
        }
        gate.log
    }
}

struct Read {
    attempts: Attempts,
    began: Duration,
    requests: u32,
    straggler: bool,
    /// Each attempt's number, when it was sent, and what will become of it.
    under_way: Vec<(u32, Duration, Reply)>,
}

impl Read {
    /// When the next attempt ends, and its place in `under_way`.
    fn next_end(&self) -> Option<(Duration, usize)> {
        let ends = self.under_way.iter().enumerate().filter_map(|(place, &(_, sent, reply))| {
            let (Reply::Whole(after) | Reply::Drip(after) | Reply::Error(after, _)) = reply else {
                return None;
            };
            Some((sent + after, place))
        });
        ends.min()
    }
}

pub struct Gate<S> {
    load: Load,
    store: S,
    among: CopySet,
    pub stats: StoreStats,
    pub now: Duration,
    /// Reads that wait for their turn, by number.
    queue: VecDeque<u64>,
    ordinary: usize,
    reads: BTreeMap<u64, Box<Read>>,
    /// One for each read in flight.
    wakes: BTreeSet<(Duration, u64)>,
    pub log: Log,
}

impl<S: FnMut(Request) -> Reply> Gate<S> {
    /// Begins the read of this number, or queues it.
    pub fn want(&mut self, read: u64) {
        self.queue.push_back(read);
        self.let_through();
    }

    pub fn next_wake(&self) -> Option<Duration> {
        self.wakes.first().map(|&(at, _)| at)
    }

    /// Goes on to the time of `next_wake`, where one read does what it has to.
    pub fn wake_next(&mut self) {
        let Some((at, read)) = self.wakes.pop_first() else { return };
        self.now = at;
        self.wake(read);
        self.let_through();
    }

    fn let_through(&mut self) {
        let (now, limit) = (self.now, self.stats.limit());
        if self.log.limits.last().is_none_or(|&(_, last)| last != limit) {
            self.log.limits.push((now, limit));
        }
        while let Some(&number) = self.queue.front() {
            if self.ordinary >= limit || self.reads.len() >= self.load.ceiling {
                return self.stats.queued();
            }
            let attempts = Attempts::new(Some(SIZE), now).among(self.among);
            let read =
                Read { attempts, began: now, requests: 0, straggler: false, under_way: vec![] };
            self.reads.insert(number, Box::new(read));
            self.wakes.insert((now, number));
            self.queue.pop_front();
            self.ordinary += 1;
        }
    }

    fn wake(&mut self, number: u64) {
        let (now, stats, read) = (self.now, &mut self.stats, self.reads.get_mut(&number).unwrap());
        if let Some((_, place)) = read.next_end().filter(|&(at, _)| at <= now) {
            match read.under_way.remove(place) {
                (attempt, _, Reply::Error(_, how)) => {
                    read.attempts.failed(stats, attempt, how, now)
                }
                (attempt, ..) => {
                    read.attempts.succeeded(stats, attempt, now);
                    return self.end(number, None);
                }
            }
        }
        for &(attempt, sent, reply) in &read.under_way {
            if let Reply::Drip(time) = reply {
                let received = SIZE as f64 * (now - sent).div_duration_f64(time);
                read.attempts.progress(attempt, received as u64, now);
            }
        }
        if !read.straggler && read.attempts.is_late(stats, now) {
            (read.straggler, self.ordinary) = (true, self.ordinary - 1);
        }
        loop {
            match read.attempts.step(stats, now) {
                Step::Send { attempt, hedge } => {
                    let again = if hedge { Kind::Hedge } else { Kind::Retry };
                    let kind = if read.requests == 0 { Kind::First } else { again };
                    let copy = read.attempts.copy_of(attempt);
                    let request = Request { at: now, read: number, kind, copy };
                    read.under_way.push((attempt, now, (self.store)(request)));
                    read.requests += 1;
                    self.log.requests.push(request);
                }
                Step::Wait(until) => {
                    assert!(until > now, "a read spins");
                    let at = read.next_end().map_or(until, |(at, _)| at.min(until));
                    self.wakes.insert((at, number));
                    return;
                }
                gave_up => return self.end(number, Some(gave_up)),
            }
        }
    }

    fn end(&mut self, number: u64, gave_up: Option<Step>) {
        let Read { began, requests, straggler, under_way, .. } =
            *self.reads.remove(&number).unwrap();
        self.ordinary -= usize::from(!straggler);
        let (took, under_way) = (self.now - began, under_way.len());
        self.log.endings.push(Ending { read: number, took, gave_up, requests, under_way });
    }
}
