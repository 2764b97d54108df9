//! Which copy of a dataset a request goes to: the primary, or one of its mirrors.
//!
//! Reads go to the copy that has been answering fastest. The others get a read now and then, so
//! that it is noticed when they become faster. A copy that fails or falls silent is *resting*,
//! with its breaker open: it gets one read after each pause.

use std::{cmp::Reverse, time::Duration};

use super::{
    breaker::{Breaker, FIRST_PAUSE, Threshold},
    latency::{CLASSES, class_of},
};

pub(crate) const PRIMARY: usize = 0;
pub(crate) const MAX_MIRRORS: usize = 7;

/// A copy that is not the fastest gets one read in this many. Most of them lose to a hedge if it
/// is much slower, so this has to be well within the hedge budget.
const TRIAL_GAP: u64 = 64;
/// The same while its speed is unknown, or was last seen `STALE` ago.
const SHORT_TRIAL_GAP: u64 = 8;
const STALE: Duration = Duration::from_secs(5);
/// Healthy stores have single ones.
const FAILURES: Threshold = Threshold::Count(3);
/// Pauses after which a rest is worth a warning.
const LONG_REST: u32 = 3;
/// Between requests that find out whether another copy would do better than a silent one.
const PROBE_GAP: Duration = Duration::from_millis(250);
/// A request is overdue at this many times its copy's latency, if that is past the deadline.
const PATIENCE: u32 = 5;

/// Some of the copies, by their numbers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CopySet(u8);

impl CopySet {
    pub const PRIMARY: Self = Self(1 << PRIMARY);

    pub fn with(self, copy: usize) -> Self {
        Self(self.0 | 1 << copy)
    }

    pub fn without(self, copy: usize) -> Self {
        Self(self.0 & !(1 << copy))
    }

    pub fn has(self, copy: usize) -> bool {
        self.0 & 1 << copy != 0
    }

    /// Mirrors first: until more is known, they are taken to be nearer.
    fn iter(self) -> impl Iterator<Item = usize> {
        (1..=MAX_MIRRORS).chain([PRIMARY]).filter(move |&copy| self.has(copy))
    }
}

#[derive(Debug, Default)]
struct CopyHealth {
    /// A running mean for each size of read. Unlike a median, it counts stalls against the copy.
    latency: [Option<Duration>; CLASSES],
    /// What its last answer took. A request that was given up says nothing of that.
    last: [Duration; CLASSES],
    /// When it last sent anything but an error.
    heard_at: Option<Duration>,
    /// The number and the time of the last read that began with it.
    tried: (u64, Duration),
    /// It lost its last trial without a sound, so its latency is only a lower bound.
    unproven: bool,
    breaker: Breaker,
}

impl CopyHealth {
    fn is_due(&self, read: u64, class: usize, now: Duration) -> bool {
        if self.breaker.is_open() {
            return !self.breaker.is_paused(now);
        }
        let (gap, age) = (read - self.tried.0, now.saturating_sub(self.tried.1));
        let waiting = self.tried.0 > 0 && self.heard_at < Some(self.tried.1) && age < FIRST_PAUSE;
        let unknown = self.latency[class].is_none() || age >= STALE;
        !waiting && gap >= if unknown { SHORT_TRIAL_GAP } else { TRIAL_GAP }
    }
}

#[derive(Debug)]
pub(crate) struct Copies {
    all: Vec<CopyHealth>,
    reads: u64,
    probe_at: Duration,
}

impl Copies {
    pub fn new(mirrors: usize) -> Self {
        let all = (0..=mirrors.min(MAX_MIRRORS)).map(|_| CopyHealth::default()).collect();
        Self { all, reads: 0, probe_at: Duration::ZERO }
    }

    pub fn is_resting(&self, copy: usize) -> bool {
        self.all[copy].breaker.is_open()
    }

    /// Whether it has been tried again in vain.
    pub fn is_down(&self, copy: usize) -> bool {
        self.is_resting(copy) && self.all[copy].breaker.pauses() >= LONG_REST
    }

    /// Where a read begins.
    pub fn first(&mut self, among: CopySet, size: Option<u64>, now: Duration) -> usize {
        let best = self.best(among, size).unwrap_or(PRIMARY);
        if among == CopySet::PRIMARY {
            return best;
        }
        self.reads += 1;
        let is_due = |&copy: &usize| self.all[copy].is_due(self.reads, class_of(size), now);
        let trial = among.without(best).iter().find(is_due);
        let chosen = &mut self.all[trial.unwrap_or(best)];
        chosen.tried = (self.reads, now);
        if trial.is_some() && chosen.breaker.is_open() {
            chosen.breaker.trip(now, now);
        }
        trial.unwrap_or(best)
    }

    /// Where a hedge or a retry goes: to the copy that this read has `asked` least. One that is
    /// resting comes after the second request to one that is not.
    pub fn next(&self, among: CopySet, size: Option<u64>, asked: &[u32]) -> usize {
        let cost = |copy: usize| asked[copy] * 2 + if self.is_resting(copy) { 3 } else { 0 };
        among.iter().min_by_key(|&copy| (cost(copy), self.rank(copy, size))).unwrap_or(PRIMARY)
    }

    /// The fastest, or if none is known to work the one that was heard last.
    pub fn best(&self, among: CopySet, size: Option<u64>) -> Option<usize> {
        among.iter().min_by_key(|&copy| self.rank(copy, size))
    }

    fn rank(&self, copy: usize, size: Option<u64>) -> impl Ord + use<> {
        let health = &self.all[copy];
        (
            (health.breaker.is_open() || health.unproven).then_some(Reverse(health.heard_at)),
            health.latency[class_of(size)].unwrap_or(Duration::MAX),
        )
    }

    /// How long this copy may take before anything is held against it, `deadline` at least.
    pub fn patience(&self, copy: usize, size: Option<u64>, deadline: Duration) -> Duration {
        let (health, class) = (&self.all[copy], class_of(size));
        deadline.max(health.latency[class].unwrap_or_default().min(health.last[class]) * PATIENCE)
    }

    /// Whether it has answered a request that was sent at this time or later.
    pub fn has_overtaken(&self, copy: usize, sent: Duration) -> bool {
        !self.is_resting(copy) && self.all[copy].breaker.has_answered(sent)
    }

    pub fn may_probe(&mut self, now: Duration) -> bool {
        let may = now >= self.probe_at;
        if may {
            self.probe_at = now + PROBE_GAP;
        }
        may
    }

    /// It sent some bytes, or said that it lacks an object.
    pub fn heard(&mut self, copy: usize, at: Duration) {
        let heard_at = &mut self.all[copy].heard_at;
        *heard_at = (*heard_at).max(Some(at));
    }

    /// A request that was sent to it at this time was beaten by a later one.
    pub fn lost(&mut self, copy: usize, among: CopySet, size: Option<u64>, sent: Duration) {
        if self.best(among, size) != Some(copy) && self.all[copy].heard_at < Some(sent) {
            self.all[copy].unproven = true;
        }
    }

    /// A request took this long, or had when it was given up.
    pub fn took(&mut self, copy: usize, size: Option<u64>, latency: Duration) {
        if self.is_resting(copy) {
            return;
        }
        let class = class_of(size);
        let own = self.all[copy].latency[class];
        let is_faster = |other: &CopyHealth| {
            !other.breaker.is_open() && other.latency[class].is_some() && other.latency[class] < own
        };
        // A copy that is seldom asked has to be believed sooner.
        let weight = if self.all.iter().any(is_faster) { 2 } else { 8 };
        self.all[copy].latency[class] =
            Some(own.map_or(latency, |own| (own * (weight - 1) + latency) / weight));
    }

    pub fn answered(&mut self, copy: usize, size: Option<u64>, sent: Duration, now: Duration) {
        self.heard(copy, now);
        let health = &mut self.all[copy];
        health.last[class_of(size)] = now.saturating_sub(sent);
        health.unproven = false;
        health.breaker.answered(sent);
    }

    /// A copy that asks for fewer requests is rested at once.
    pub fn failed(&mut self, copy: usize, throttled: bool, now: Duration) {
        self.all[copy].breaker.failed(if throttled { Threshold::Count(1) } else { FAILURES }, now);
    }

    /// A request is overdue, and has brought nothing `since`. That is one slow object unless the
    /// whole copy has been silent for the later half of that time.
    pub fn overdue(&mut self, copy: usize, since: Duration, now: Duration) {
        let health = &mut self.all[copy];
        if !health.breaker.is_open() && health.heard_at <= Some((since + now) / 2) {
            // Any answer at all shows that it was only slow.
            health.breaker.trip(Duration::ZERO, now);
        }
    }
}
