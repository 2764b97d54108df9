//! A gate and a store around `Attempts` and `Pace`.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use crate::policy::{
    attempts::{Attempts, Failure, Step},
    copies::{Among, Copies},
    pace::Pace,
};

const SIZE: u64 = 1 << 20;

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
        let mut gate = Gate {
            load: self,
            store,
            among: (1..=mirrors).fold(Among::PRIMARY, Among::with),
            pace: Pace::new(self.hedge_budget, self.ceiling, self.timeout),
            now: Duration::ZERO,
            wanted: 0,
            admitted: 0,
            ordinary: 0,
            reads: BTreeMap::new(),
            wakes: BTreeSet::new(),
            log: Log::default(),
        };
        gate.pace.copies = Copies::new(mirrors);
        while gate.now < self.until {
            gate.let_through();
            let want = (gate.wanted < self.reads).then(|| self.every * gate.wanted as u32);
            match (want, gate.wakes.first().copied()) {
                (want, Some((at, read))) if want.is_none_or(|want| at <= want) => {
                    gate.wakes.pop_first();
                    gate.now = at;
                    gate.wake(read);
                }
                (Some(at), _) => (gate.now, gate.wanted) = (at, gate.wanted + 1),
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

struct Gate<S> {
    load: Load,
    store: S,
    among: Among,
    pace: Pace,
    now: Duration,
    wanted: u64,
    admitted: u64,
    ordinary: usize,
    reads: BTreeMap<u64, Read>,
    /// One for each read in flight.
    wakes: BTreeSet<(Duration, u64)>,
    log: Log,
}

impl<S: FnMut(Request) -> Reply> Gate<S> {
    fn let_through(&mut self) {
        let (now, limit) = (self.now, self.pace.limit());
        if self.log.limits.last().is_none_or(|&(_, last)| last != limit) {
            self.log.limits.push((now, limit));
        }
        while self.admitted < self.wanted {
            if self.ordinary >= limit || self.reads.len() >= self.load.ceiling {
                return self.pace.queued();
            }
            let attempts = Attempts::new(Some(SIZE), now).among(self.among);
            let read =
                Read { attempts, began: now, requests: 0, straggler: false, under_way: vec![] };
            self.reads.insert(self.admitted, read);
            self.wakes.insert((now, self.admitted));
            (self.admitted, self.ordinary) = (self.admitted + 1, self.ordinary + 1);
        }
    }

    fn wake(&mut self, number: u64) {
        let (now, pace, read) = (self.now, &mut self.pace, self.reads.get_mut(&number).unwrap());
        if let Some((_, place)) = read.next_end().filter(|&(at, _)| at <= now) {
            match read.under_way.remove(place) {
                (attempt, _, Reply::Error(_, how)) => read.attempts.failed(pace, attempt, how, now),
                (attempt, ..) => {
                    read.attempts.succeeded(pace, attempt, now);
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
        if !read.straggler && read.attempts.is_straggler(pace, now) {
            (read.straggler, self.ordinary) = (true, self.ordinary - 1);
        }
        loop {
            match read.attempts.step(pace, now) {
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
            self.reads.remove(&number).unwrap();
        self.ordinary -= usize::from(!straggler);
        let (took, under_way) = (self.now - began, under_way.len());
        self.log.endings.push(Ending { read: number, took, gave_up, requests, under_way });
    }
}
