//! One request's attempts: when to hedge, when to retry, when to turn to another copy and when to
//! give up. Reads, uploads and listings all go by this.

use std::time::Duration;

use super::{
    congestion::Transfer,
    copies::{CopySet, MAX_MIRRORS, PRIMARY},
    limiter::Feedback,
    outage,
    stats::StoreStats,
};
use crate::policy::{
    patience::{FIRST_REMINDER, time_out_at},
    random::Random,
};

const MAX_HEDGES: u32 = 2;
/// The first attempt, its hedges, and one more to try a silent store again.
const MAX_UNDER_WAY: usize = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A body that takes longer from its first byte on has trickled in.
const TRICKLE: Duration = Duration::from_millis(100);
/// Parts share a link, so their times spread more widely than those of reads.
const BODY_MARGIN: u32 = 2;
const MIN_BODY_DELAY: Duration = Duration::from_millis(200);
/// A request with no peers to compare it to is hedged when it has not moved for this long.
const QUIET: Duration = Duration::from_secs(2);
const MIN_TICK: Duration = Duration::from_millis(10);
const MAX_TICK: Duration = Duration::from_millis(250);
/// How long a resting mirror may hold up the primary's verdict on an object.
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// What a request is for, which decides when it is sent again although it has not failed. Any kind
/// is after a third of the timeout in silence.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum RequestKind {
    /// When it is slower than most reads of its size.
    #[default]
    Read,
    /// When it is far slower than other uploads of its size.
    Upload,
    /// When it has gone quiet. Its time says nothing of the store, as under a rate limit.
    Untimed,
    /// No sooner, as two of it may get in each other's way.
    Exclusive,
    /// No sooner either: a page of a listing may take seconds.
    #[cfg_attr(not(feature = "cloud"), allow(dead_code))]
    Page,
}

impl RequestKind {
    /// Failures after which a store that has never answered is reported, without waiting for the
    /// timeout. Nobody is waiting for a write, and what it carries may be the only copy.
    fn most_unreached(self) -> u32 {
        match self {
            Self::Read => 4,
            Self::Page => 6,
            Self::Upload | Self::Untimed | Self::Exclusive => u32::MAX,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Failure {
    /// Another attempt may work.
    Transient,
    Throttled,
    /// Another attempt would fail in the same way.
    Final,
    /// The same, because the object or its version is not there. Nothing is wrong with the store.
    Absent,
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
    copy: usize,
    sent: Duration,
    received: u64,
    first_byte_at: Option<Duration>,
    moved_at: Duration,
    is_retry: bool,
    /// Its slowness has been held against its copy.
    overdue: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Attempts {
    kind: RequestKind,
    /// Whether there is room for a further attempt beside one that is under way.
    pub may_overlap: bool,
    /// Its bytes are not needed soon, so it is hedged only once it is late.
    pub has_time: bool,
    request: u64,
    size: Option<u64>,
    began: Duration,
    /// Whether any mirror was thought to hold the object.
    mirrored: bool,
    /// The copies that may still bring it, and how often each has been asked.
    among: CopySet,
    asked: [u32; MAX_MIRRORS + 1],
    under_way: Vec<Attempt>,
    sent: u32,
    sent_at: Duration,
    hedges: u32,
    failures: u32,
    primary_failures: u32,
    /// The primary is not asked again.
    hopeless: bool,
    failed_at: Duration,
    retry_at: Duration,
    /// The store has asked for no request before this time.
    told_until: Duration,
    /// The most bytes that any attempt has received, and when that last grew.
    furthest: (u64, Duration),
}

impl Attempts {
    pub fn new(size: Option<u64>, now: Duration) -> Self {
        let among = CopySet::PRIMARY;
        Self { may_overlap: true, size, began: now, among, furthest: (0, now), ..Self::default() }
    }

    /// For something other than a read.
    pub fn of_kind(self, kind: RequestKind) -> Self {
        Self { kind, ..self }
    }

    /// Lets the read use these copies, of which the primary is one.
    pub fn among(self, among: CopySet) -> Self {
        Self { among, mirrored: among != CopySet::PRIMARY, ..self }
    }

    /// The copy that an attempt under way is for.
    pub fn copy_of(&self, attempt: u32) -> usize {
        self.under_way.iter().find(|a| a.number == attempt).map_or(PRIMARY, |a| a.copy)
    }

    /// An attempt's request left only at this time, so the wait before says nothing of its copy.
    pub fn left_at(&mut self, attempt: u32, at: Duration) {
        for attempt in self.under_way.iter_mut().filter(|a| a.number == attempt) {
            attempt.sent = attempt.sent.max(at);
        }
    }

    /// An attempt has received this many bytes in all.
    pub fn progress(
        &mut self,
        stats: &mut StoreStats,
        attempt: u32,
        received: u64,
        now: Duration,
    ) -> Option<Feedback> {
        let attempt =
            self.under_way.iter_mut().find(|a| a.number == attempt && received > a.received)?;
        (attempt.received, attempt.moved_at) = (received, now);
        attempt.first_byte_at.get_or_insert(now);
        stats.congestion.moved(Transfer {
            request: self.request,
            sent: attempt.sent,
            moved_at: now,
        });
        (received > self.furthest.0).then(|| {
            self.furthest = (received, now);
            Feedback::Moved
        })
    }

    /// No retry goes before this time.
    pub fn hold_until(&mut self, time: Duration) {
        self.retry_at = self.retry_at.max(time);
    }

    /// The primary has said when it will take the request.
    pub fn told_to_wait(&mut self, until: Duration) {
        self.told_until = self.told_until.max(until);
    }

    /// Once it has been without progress for long enough to tell the user.
    pub fn stalled(&self, now: Duration) -> Option<Feedback> {
        let time = now.saturating_sub(self.furthest.1);
        (time >= FIRST_REMINDER).then_some(Feedback::Stalled(time))
    }

    /// Whether the read is so old that it should stop counting against the limit on reads in flight.
    /// Reads that are backing off keep counting, or a failing store would get ever more of them.
    pub fn is_late(&self, stats: &StoreStats, now: Duration) -> bool {
        self.kind == RequestKind::Read
            && self.failures == 0
            && stats.is_calm(now)
            && now.saturating_sub(self.began) >= stats.deadline(self.size, now)
    }

    pub fn step(&mut self, stats: &mut StoreStats, now: Duration) -> Step {
        let step = self.decide(stats, now);
        if let Step::Send { .. } = step {
            stats.outage.sent(now);
        }
        step
    }

    fn decide(&mut self, stats: &mut StoreStats, now: Duration) -> Step {
        if self.sent == 0 {
            if self.kind != RequestKind::Exclusive {
                self.request = stats.request_began();
            }
            return self.send(stats.copies.first(self.among, self.size, now), now, false);
        }
        let look_at = self.watch_copies(stats, now);
        let stranded = self.mirrored
            && self.under_way.iter().all(|a| a.overdue && stats.copies.is_resting(a.copy));
        if let Some(copy) = self.other_copy(stats, stranded, now) {
            return self.send(copy, now, false);
        }
        let moved_at = self.under_way.iter().map(|attempt| attempt.moved_at).max();
        let silence = now.saturating_sub(moved_at.unwrap_or(self.sent_at));
        if self.hopeless && (moved_at.is_none() || stranded && silence >= LAST_CHANCE) {
            return Step::Fail;
        }
        let is_read = self.kind == RequestKind::Read;
        let tick = (stats.timeout / 20).clamp(MIN_TICK, MAX_TICK);
        let time_out_at =
            time_out_at(self.furthest.1, self.told_until, stats.timeout, stats.patience);
        if now >= time_out_at {
            // A retry of a long body is let run while it catches up with the attempt that broke.
            let lull = if is_read { tick * 2 } else { stats.timeout / 3 };
            let catching_up = self
                .under_way
                .iter()
                .any(|a| a.received > 0 && now.saturating_sub(a.moved_at) < lull);
            return match (catching_up, self.hopeless) {
                (true, _) => Step::Wait(now + tick),
                (false, true) => Step::Fail,
                (false, false) => Step::TimeOut,
            };
        }
        let mut wake = time_out_at.min(now + tick).min(look_at);
        if now < self.told_until {
            return Step::Wait(wake.min(self.told_until));
        }
        let most = if !self.may_overlap { 1 } else { MAX_UNDER_WAY - usize::from(!is_read) };
        let is_stuck = is_read && moved_at.is_some() && silence >= outage::SHORTEST;
        let is_back = is_stuck && stats.outage.has_ended_since(now - silence);
        if self.hopeless || self.under_way.len() >= most + usize::from(is_back) {
            return Step::Wait(wake);
        }
        let next_copy = |stats: &StoreStats| stats.copies.next(self.among, self.size, &self.asked);
        let is_probe = is_stuck && stats.outage.is_probe_due(now);
        if is_probe && self.under_way.len() + 1 < most && stats.may_retry(now) {
            stats.outage.probed(now);
            return self.send(next_copy(stats), now, false);
        }
        let is_silent = moved_at.is_none() || silence >= stats.timeout / 3;
        if is_silent || is_back || stranded && self.failures > 0 {
            let has_ended = self.failures > 0 && stats.outage.has_ended_since(self.failed_at);
            if is_back || has_ended {
                // The budget grows with every answer now.
                wake = wake.min(now + MIN_TICK);
            } else if now < self.retry_at {
                return Step::Wait(wake.min(self.retry_at));
            }
            if stats.may_retry(now) {
                return self.send(next_copy(stats), now, false);
            }
        } else if !is_read {
            if self.is_slow_write(stats, silence, now) && stats.may_hedge(now) {
                return self.send(PRIMARY, now, true);
            }
        } else if self.hedges < MAX_HEDGES {
            let late = if self.has_time { stats.deadline(self.size, now) } else { Duration::ZERO };
            let delay = stats.hedge_delay(self.size, now).max(late);
            let due = self.sent_at + delay * (self.hedges + 1);
            if now >= due && !self.is_streaming(stats, delay, now) && stats.may_hedge(now) {
                self.hedges += 1;
                return self.send(next_copy(stats), now, true);
            }
            // Look again soon even before it is due: the first estimate may be about to come in,
            // and a read that was denied budget stays eligible.
            let soon = now + (delay / 8).max(MIN_TICK);
            if now < due {
                wake = wake.min(due);
            }
            if now >= due || stats.latencies.usual(self.size).is_none() {
                wake = wake.min(soon);
            }
        }
        Step::Wait(wake)
    }

    /// An attempt failed. That never ends the request while another is under way.
    pub fn failed(
        &mut self,
        stats: &mut StoreStats,
        attempt: u32,
        failure: Failure,
        now: Duration,
    ) -> Option<Feedback> {
        let place = self.under_way.iter().position(|a| a.number == attempt)?;
        let attempt = self.under_way.remove(place);
        let lasting = matches!(failure, Failure::Final | Failure::Absent);
        if failure == Failure::Absent {
            stats.copies.heard(attempt.copy, now);
        } else if self.mirrored {
            stats.copies.failed(attempt.copy, failure == Failure::Throttled, now);
        }
        let throttled = attempt.copy == PRIMARY && failure == Failure::Throttled;
        if throttled {
            stats.throttled(now);
        }
        if attempt.copy == PRIMARY {
            self.primary_failures += 1;
            self.hopeless |=
                lasting || (!stats.reached && self.primary_failures >= self.kind.most_unreached());
        } else if lasting {
            self.among = self.among.without(attempt.copy);
            return None;
        }
        (self.failures, self.failed_at) = (self.failures + 1, now);
        let backoff = (FIRST_BACKOFF * (1 << (self.failures - 1).min(8))).min(MAX_BACKOFF);
        // Jitter keeps reads that failed together from coming back together.
        let jitter = Random::new("tailcut backoff", &[now.as_nanos() as u64]).below(1000) as u32;
        self.retry_at = now + backoff / 2 + backoff * jitter / 1000;
        throttled.then_some(Feedback::Throttled(attempt.sent))
    }

    /// An attempt brought the bytes, and the others are cancelled.
    pub fn succeeded(
        &self,
        stats: &mut StoreStats,
        attempt: u32,
        now: Duration,
    ) -> Option<Feedback> {
        stats.reached = true;
        // Older attempts were at least as slow as they got; leaving them out would bias the
        // percentile low. Younger ones were cut off too early to say anything.
        for other in self.under_way.iter().filter(|other| other.number <= attempt) {
            let latency = now.saturating_sub(other.sent);
            if other.number == attempt {
                stats.copies.answered(other.copy, self.size, other.sent, now);
            } else {
                stats.copies.lost(other.copy, self.among, self.size, other.sent);
            }
            // A copy that is resting says nothing of what reads usually take.
            if other.number == attempt || !stats.copies.is_resting(other.copy) {
                stats.latencies.record(self.size, latency);
            }
            if self.mirrored && !other.overdue {
                stats.copies.took(other.copy, self.size, latency);
            }
        }
        let &Attempt { sent, first_byte_at, is_retry, .. } =
            self.under_way.iter().find(|a| a.number == attempt)?;
        stats.congestion.answered(now.saturating_sub(sent), now);
        stats.outage.answered(sent, now);
        if is_retry {
            stats.retry_answered();
        }
        Some(Feedback::Answered(sent, first_byte_at.is_some_and(|at| now >= at + TRICKLE)))
    }

    /// Tells the copies' records how the attempts are doing. Says when to look again.
    fn watch_copies(&mut self, stats: &mut StoreStats, now: Duration) -> Duration {
        let mut look_at = Duration::MAX;
        for attempt in self.under_way.iter_mut().filter(|_| self.mirrored) {
            if attempt.received > 0 {
                stats.copies.heard(attempt.copy, attempt.moved_at);
            }
            let patience =
                stats.copies.patience(attempt.copy, self.size, stats.deadline(self.size, now));
            if now < attempt.moved_at + patience {
                look_at = look_at.min(attempt.moved_at + patience);
                continue;
            }
            stats.copies.overdue(attempt.copy, attempt.moved_at, now);
            if !std::mem::replace(&mut attempt.overdue, true) {
                stats.copies.took(attempt.copy, self.size, now.saturating_sub(attempt.sent));
            }
            look_at = look_at.min(now + MIN_TICK * 2);
        }
        look_at
    }

    /// A copy that has not been asked yet and should be now. `stranded` says that all the read
    /// waits for are copies that have stalled.
    fn other_copy(&self, stats: &mut StoreStats, stranded: bool, now: Duration) -> Option<usize> {
        let asked = (0..self.asked.len()).filter(|&copy| self.asked[copy] > 0);
        let fresh = asked.fold(self.among, CopySet::without);
        let best = stats.copies.best(fresh, self.size)?;
        if self.under_way.is_empty() && (self.hopeless || !stats.copies.is_resting(best)) {
            return Some(best);
        }
        // The primary would have got this request without mirrors, so no budget stands in its way.
        let silent = now.saturating_sub(self.furthest.1) >= stats.timeout / 3;
        if fresh.has(PRIMARY) && (self.under_way.is_empty() || silent) {
            return Some(PRIMARY);
        }
        // Until the other copy has shown itself faster, all may be slow, and few reads ask it.
        let go = stranded
            && !self.under_way.is_empty()
            && match stats.copies.has_overtaken(best, self.sent_at) {
                true => stats.may_move(now),
                false => stats.copies.may_probe(now) && stats.may_retry(now),
            };
        go.then_some(best)
    }

    fn is_slow_write(&self, stats: &StoreStats, silence: Duration, now: Duration) -> bool {
        match (self.kind, stats.latencies.usual(self.size)) {
            (RequestKind::Upload, Some(usual)) => {
                now.saturating_sub(self.sent_at) >= (usual.p95 * BODY_MARGIN).max(MIN_BODY_DELAY)
            }
            (RequestKind::Upload | RequestKind::Untimed, _) => silence >= QUIET,
            _ => false,
        }
    }

    /// Whether an attempt is receiving at a rate that a fresh one is not known to beat.
    fn is_streaming(&self, stats: &StoreStats, delay: Duration, now: Duration) -> bool {
        self.under_way
            .iter()
            .filter(|a| a.received > 0 && now.saturating_sub(a.moved_at) < delay)
            .any(|a| {
                let Some(size) = self.size.filter(|_| stats.latencies.usual(self.size).is_some())
                else {
                    return true;
                };
                let to_come = size.saturating_sub(a.received) as f64 / a.received as f64;
                now.saturating_sub(a.sent).as_secs_f64() * to_come < delay.as_secs_f64()
            })
    }

    fn send(&mut self, copy: usize, now: Duration, hedge: bool) -> Step {
        let attempt = self.sent;
        if copy == PRIMARY && self.asked[copy] == 0 {
            // Time lost on mirrors does not count towards the timeout.
            self.furthest = (0, now);
        }
        self.asked[copy] += 1;
        self.under_way.push(Attempt {
            number: attempt,
            copy,
            sent: now,
            received: 0,
            first_byte_at: None,
            moved_at: now,
            is_retry: attempt > 0 && !hedge,
            overdue: false,
        });
        (self.sent, self.sent_at) = (attempt + 1, now);
        Step::Send { attempt, hedge }
    }
}
