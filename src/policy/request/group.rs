//! The group cache's decisions: how bytes are cut into values, how long to wait for the group or
//! for another node, and when to leave the group alone.

use std::{ops::Range, time::Duration};

use super::{
    breaker::{Breaker, LONGEST_PAUSE, Threshold},
    budget::Budget,
    latency::{Latencies, at_rate},
    merging::split,
    stats::HEDGE_BURST,
};
use crate::policy::claim::ClaimWait;

/// Both are a little under a power of two, so that with its header a value fills one of the
/// server's allocations. A part is small enough not to hold up the server's one thread.
pub(crate) const PART: u64 = (1 << 20) - 64;
const PAGE: u64 = (16 << 10) - 64;
/// Smaller rows would spend much of the group's memory and time on their keys.
const SMALLEST_ROW: u64 = 4 << 10;
/// The reads of a store, one after another, that fill in what the group lacks of one request.
const MAX_RUNS: usize = 3;

/// What a dead holder costs those who wait for it. A living one renews its lease.
pub(crate) const LEASE: Duration = Duration::from_secs(2);
pub(crate) const RENEWAL: Duration = Duration::from_millis(LEASE.as_millis() as u64 / 5);
/// How long a living holder is waited for, besides the time that its bytes take at `SLOW_RATE`.
const PATIENCE: Duration = Duration::from_secs(4);
const MIN_POLL: Duration = Duration::from_millis(2);

/// Until the group's latency is known. It covers connecting, with TLS and to a cluster.
const FIRST_HEDGE_DELAY: Duration = Duration::from_millis(500);
/// A hedge costs a read of the store, which the group is there to save: so not on mere noise.
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(50);
const HEDGE_MARGIN: u32 = 4;
const TIMEOUT: Duration = Duration::from_secs(5);
/// Bytes a second that a healthy group exceeds, and that any working group or store does.
const HEALTHY_RATE: f64 = 100e6;
const SLOW_RATE: f64 = 2e6;

/// Many nodes that start at once keep a healthy group busy, and hedging all of that would have each
/// read the store after all. So only this much later, and at this rate, is a hedge free of the budget.
const LATE_HEDGE_DELAY: Duration = Duration::from_secs(1);
const BUSY_RATE: f64 = 50e6;
/// A read of this much, such as a model's block, costs too much to be hedged any sooner.
pub(crate) const BULK: u64 = 4 << 20;
/// While more than this waits to be written, such a read waits too. A node that outran the group
/// would otherwise drop what the others are waiting for.
const BULK_QUEUE: u64 = 32 << 20;
/// Writes are waited for until none has ended for the first of these, and for the second at most.
const WRITE_SILENCE: Duration = Duration::from_secs(3);
const WRITE_PATIENCE: Duration = Duration::from_secs(10);

/// A group that has answered nothing in time for this long is rested.
const TROUBLE: Threshold = Threshold::Lasting(Duration::from_secs(1));

/// How a read is cut into values. Nodes read different ranges, so the cuts depend on the object alone.
#[derive(Debug, Clone)]
pub(crate) enum Cut {
    /// Every node asks for these very bytes: a file, or a fixed block of one.
    Whole,
    /// At these rows, in order. What lies between them is not wanted.
    Rows(Vec<Range<u64>>),
    /// At fixed offsets in an object of this size.
    Pages(u64),
}

impl Cut {
    /// For some of the `count` rows of a shard of `size` bytes.
    pub fn of_rows(size: u64, count: u64, rows: impl FnOnce() -> Vec<Range<u64>>) -> Self {
        match size / count.max(1) < SMALLEST_ROW {
            true => Self::Pages(size),
            false => Self::Rows(rows()),
        }
    }

    /// The ranges of the values that make up `span`, in order and apart. None if they do not fit it.
    pub fn pieces(&self, span: &Range<u64>) -> Vec<Range<u64>> {
        match self {
            Self::Whole => split(span.clone(), PART).collect(),
            Self::Rows(rows)
                if rows.iter().all(|row| span.start <= row.start && row.end <= span.end)
                    && rows.is_sorted_by(|row, next| row.end <= next.start) =>
            {
                rows.iter().flat_map(|row| split(row.clone(), PART)).collect()
            }
            Self::Pages(size) if span.end <= *size && !span.is_empty() => {
                let end = span.end.div_ceil(PAGE).saturating_mul(PAGE).min(*size);
                split(span.start / PAGE * PAGE..end, PAGE).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// The reads that bring the pieces marked as wanted. Where those are scattered, the shortest
/// stretches between them are read too.
pub(crate) fn runs(pieces: impl Iterator<Item = (Range<u64>, bool)>) -> Vec<Range<u64>> {
    let (mut runs, mut joined) = (Vec::<Range<u64>>::new(), false);
    for (piece, wanted) in pieces {
        match runs.last_mut() {
            Some(run) if wanted && joined => run.end = piece.end,
            _ if wanted => runs.push(piece),
            _ => {}
        }
        joined = wanted;
        if runs.len() > MAX_RUNS
            && let Some(at) = (1..runs.len()).min_by_key(|&at| runs[at].start - runs[at - 1].end)
        {
            runs[at - 1].end = runs.remove(at).end;
        }
    }
    runs
}

/// For `bytes` that another node is reading. `deadline` is the store's for such a read.
pub(crate) fn wait_for_a_holder(bytes: u64, deadline: Duration, now: Duration) -> ClaimWait<()> {
    ClaimWait::remote(PATIENCE.max(deadline) + at_rate(bytes, SLOW_RATE), now)
}

/// The bytes that may be waiting to be written when a read of `bytes` asks the group.
pub(crate) fn queue_before(bytes: u64) -> u64 {
    if bytes >= BULK { BULK_QUEUE } else { u64::MAX }
}

/// How long to pause before looking at the writes again, or `None` when it is time to go on.
pub(crate) fn pause_for_writes(waited: Duration, silence: Duration) -> Option<Duration> {
    (waited < WRITE_PATIENCE && silence < WRITE_SILENCE).then_some(MIN_POLL.max(waited / 64))
}

/// When a request has failed. `backlog` is the bytes under way on the connection, its own included.
pub(crate) fn timeout(backlog: u64) -> Duration {
    TIMEOUT + at_rate(backlog, SLOW_RATE)
}

/// When the store is asked beside the group, counted from the request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct HedgeDelays {
    /// If a caller is waiting, or the budget allows.
    pub early: Duration,
    /// In any case.
    pub late: Duration,
}

/// What a process has learned of its group.
#[derive(Debug)]
pub(crate) struct Health {
    /// Only their pauses count, since the trial is the next connection or write.
    pub all_use: Breaker,
    /// A full group still serves what it has.
    pub writes: Breaker,
    latencies: Latencies,
    hedge_budget: f64,
    hedges: Budget,
    /// The time in which the store last came first. A slower answer is not in good time.
    beaten_in: Duration,
    dropped_at: Option<Duration>,
}

impl Health {
    pub fn new(hedge_budget: f64) -> Self {
        let (all_use, writes, latencies, beaten_in, dropped_at) = Default::default();
        let hedges = Budget::full(HEDGE_BURST);
        Self { all_use, writes, latencies, hedge_budget, hedges, beaten_in, dropped_at }
    }

    pub fn read_began(&mut self) {
        self.hedges.earn(self.hedge_budget);
    }

    /// `None` with hedging off. `deadline` is the store's for the same read, so a group that is
    /// always slower than the store is always hedged.
    pub fn hedge_delays(
        &self,
        bytes: u64,
        backlog: u64,
        deadline: Duration,
    ) -> Option<HedgeDelays> {
        let delay = self.latencies.usual(None).map_or(FIRST_HEDGE_DELAY, |usual| {
            (usual.p95 * HEDGE_MARGIN).min(deadline / 2).max(MIN_HEDGE_DELAY)
        });
        let early = delay + at_rate(backlog, HEALTHY_RATE);
        let late = early.max(LATE_HEDGE_DELAY + at_rate(backlog, BUSY_RATE));
        let early = if bytes >= BULK { late } else { early };
        (self.hedge_budget > 0.0).then_some(HedgeDelays { early, late })
    }

    pub fn may_hedge_early(&mut self) -> bool {
        self.hedges.spend()
    }

    /// The group answered before the store did.
    pub fn answered(&mut self, latency: Duration, backlog: u64) {
        let latency = latency.saturating_sub(at_rate(backlog, HEALTHY_RATE));
        self.latencies.record(None, latency);
        if latency <= self.beaten_in {
            self.all_use.forget_failures();
        }
    }

    /// The store answered first, this long after the group was asked, or one node of a cluster
    /// failed. Says whether to rest the group.
    pub fn stumbled(&mut self, now: Duration, beaten_in: Duration) -> bool {
        self.beaten_in = beaten_in;
        self.all_use.failed(TROUBLE, now)
    }

    /// The server closed the connection. Says whether to rest the group: once in a while it is only
    /// a server that closes idle connections.
    pub fn dropped(&mut self, now: Duration) -> bool {
        self.dropped_at.replace(now).is_some_and(|last| now.saturating_sub(last) < LONGEST_PAUSE)
    }
}
