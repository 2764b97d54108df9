//! The shipped limiter and attempts, against a store that answers as it is told to.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use crate::policy::request::{
    attempts::{Attempts, Failure, Step},
    concurrency::FirstBatch,
    copies::{Copies, CopySet},
    limiter::{Feedback, Lane, Limiter, RequestId},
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
    pub size: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Ending {
    pub read: u64,
    /// From its first request on.
    pub took: Duration,
    /// `None` if the bytes came.
    pub gave_up: Option<Step>,
    pub requests: u32,
    /// When a retry brought the bytes, how many requests had been sent in all.
    pub retry_answered: Option<usize>,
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
        let mut client = self.client(store);
        client.among = (1..=mirrors).fold(CopySet::PRIMARY, CopySet::with);
        client.stats.copies = Copies::new(mirrors);
        self.drive(client)
    }

    /// A client with these settings, for a consumer of the caller's.
    pub fn client<S>(self, store: S) -> Client<S> {
        let limiter = Limiter::new(self.ceiling);
        let limits = vec![(Duration::ZERO, limiter.limit(Lane::Read, Duration::ZERO))];
        Client {
            store,
            log: Log { limits, ..Log::default() },
            among: CopySet::PRIMARY,
            stats: StoreStats::new(self.hedge_budget, self.ceiling, self.timeout),
            limiter,
            now: Duration::ZERO,
            is_a_loaders: true,
            queued: BTreeMap::new(),
            reads: BTreeMap::new(),
            wakes: BTreeSet::new(),
            grant_at: None,
        }
    }

    fn drive(self, mut client: Client<impl FnMut(Request) -> Reply>) -> Log {
        let mut wanted = 0;
        while client.now < self.until {
            let want = (wanted < self.reads).then(|| self.every * wanted as u32);
            match (want, client.next_wake()) {
                (want, Some(at)) if want.is_none_or(|want| at <= want) => client.wake_next(),
                (Some(at), _) => {
                    client.now = at;
                    client.want(wanted, SIZE, at);
                    wanted += 1;
                }
                (None, _) => break,
            }
        }
        client.log
    }
}

struct Read {
    attempts: Attempts,
    began: Duration,
    /// Those that were sent, by their number.
    requests: Vec<Kind>,
    id: RequestId,
    size: u64,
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

pub struct Client<S> {
    store: S,
    among: CopySet,
    pub stats: StoreStats,
    pub now: Duration,
    /// Whether the reads that are wanted from now on are a loader's.
    pub is_a_loaders: bool,
    limiter: Limiter<u64>,
    /// Reads that wait for their turn, by number, with their sizes.
    queued: BTreeMap<u64, (RequestId, u64)>,
    reads: BTreeMap<u64, Box<Read>>,
    /// One for each read in flight.
    wakes: BTreeSet<(Duration, u64)>,
    grant_at: Option<Duration>,
    pub log: Log,
}

impl<S: FnMut(Request) -> Reply> Client<S> {
    /// Begins the read of this number, or queues it.
    pub fn want(&mut self, read: u64, size: u64, needed_at: Duration) {
        let mut id = self.limiter.enqueue(Lane::Read, needed_at, size, read);
        id.is_for_a_loader = self.is_a_loaders;
        self.queued.insert(read, (id, size));
        self.start_granted();
    }

    pub fn hurry(&mut self, read: u64) {
        self.queued.get_mut(&read).into_iter().for_each(|(id, _)| self.limiter.hurry(id));
        self.start_granted();
    }

    pub fn start_with(&mut self, first: FirstBatch) {
        self.limiter.start_with(first);
    }

    pub fn took(&mut self, samples: u64, now: Duration) {
        self.limiter.took(samples, now);
    }

    pub fn queued(&self) -> usize {
        self.queued.len()
    }

    pub fn next_wake(&self) -> Option<Duration> {
        self.wakes.first().map(|&(at, _)| at).into_iter().chain(self.grant_at).min()
    }

    /// Goes on to the time of `next_wake`, where one read does what it has to.
    pub fn wake_next(&mut self) {
        let Some(at) = self.next_wake() else { return };
        self.now = at;
        if self.grant_at != Some(at) {
            let (_, read) = self.wakes.pop_first().unwrap();
            self.wake(read);
        }
        self.start_granted();
    }

    fn start_granted(&mut self) {
        let (now, limit) = (self.now, self.limiter.limit(Lane::Read, self.now));
        if self.log.limits.last().is_none_or(|&(_, last)| last != limit) {
            self.log.limits.push((now, limit));
        }
        while let Some(number) = self.limiter.grant(now) {
            let (id, size) = self.queued.remove(&number).unwrap();
            let attempts = Attempts::new(Some(size), now).among(self.among);
            let read = Read { attempts, began: now, requests: vec![], id, size, under_way: vec![] };
            self.reads.insert(number, Box::new(read));
            self.wakes.insert((now, number));
        }
        self.grant_at = self.limiter.wake_at(now);
    }

    fn wake(&mut self, number: u64) {
        let (now, stats, read) = (self.now, &mut self.stats, self.reads.get_mut(&number).unwrap());
        let id = read.id;
        let mut report = |feedback: Option<Feedback>| {
            feedback.map_or(now, |feedback| self.limiter.report(id, feedback, now))
        };
        if let Some((_, place)) = read.next_end().filter(|&(at, _)| at <= now) {
            match read.under_way.remove(place) {
                (attempt, _, Reply::Error(_, how)) => {
                    let turn = report(read.attempts.failed(stats, attempt, how, now));
                    read.attempts.hold_until(turn);
                }
                (attempt, ..) => {
                    report(read.attempts.succeeded(stats, attempt, now));
                    let was_retry = read.requests[attempt as usize] == Kind::Retry;
                    return self.end(number, None, was_retry);
                }
            }
        }
        for &(attempt, sent, reply) in &read.under_way {
            if let Reply::Drip(time) = reply {
                let received = read.size as f64 * (now - sent).div_duration_f64(time);
                read.attempts.progress(stats, attempt, received as u64, now);
            }
        }
        report(read.attempts.is_late(stats, now).then_some(Feedback::Late));
        loop {
            match read.attempts.step(stats, now) {
                Step::Send { attempt, hedge } => {
                    let again = if hedge { Kind::Hedge } else { Kind::Retry };
                    let kind = if read.requests.is_empty() { Kind::First } else { again };
                    let copy = read.attempts.copy_of(attempt);
                    let request = Request { at: now, read: number, kind, copy, size: read.size };
                    read.under_way.push((attempt, now, (self.store)(request)));
                    read.requests.push(kind);
                    self.log.requests.push(request);
                }
                Step::Wait(until) => {
                    assert!(until > now, "a read spins");
                    let at = read.next_end().map_or(until, |(at, _)| at.min(until));
                    self.wakes.insert((at, number));
                    return;
                }
                gave_up => return self.end(number, Some(gave_up), false),
            }
        }
    }

    fn end(&mut self, number: u64, gave_up: Option<Step>, was_retry: bool) {
        let Read { began, requests, id, under_way, .. } = *self.reads.remove(&number).unwrap();
        self.limiter.release(id);
        let (took, under_way) = (self.now - began, under_way.len());
        let (requests, retry_answered) =
            (requests.len() as u32, was_retry.then_some(self.log.requests.len()));
        self.log.endings.push(Ending {
            read: number,
            took,
            gave_up,
            requests,
            retry_answered,
            under_way,
        });
    }
}
