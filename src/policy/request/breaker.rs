//! The circuit breaker: for a copy of a dataset, for a store that is down, and for the group.
//!
//! Failures open it. It then lets a trial through after each pause, and the pauses double until an
//! answer closes it.

use std::time::Duration;

pub(crate) const FIRST_PAUSE: Duration = Duration::from_secs(1);
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Failures or pauses that are further apart than this have nothing to do with each other.
const UNRELATED: Duration = Duration::from_secs(60);
/// Nor have pauses with this many answers in a row between them.
const RECOVERED: u32 = 32;

/// The failures in a row that open a breaker.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Threshold {
    Count(u32),
    Lasting(Duration),
}

/// When a store is down, so that copies of its files serve unchecked. A slow one is not.
pub(crate) const OUTAGE: Threshold = Threshold::Lasting(Duration::from_secs(2));

#[derive(Debug, Clone, Copy)]
struct Failures {
    first: Duration,
    latest: Duration,
    count: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Breaker {
    /// While it is open: an answer to a request that was sent before this does not close it.
    open_since: Option<Duration>,
    paused_until: Duration,
    pauses: u32,
    failures: Option<Failures>,
    answers: u32,
    /// When the latest request that was answered was sent.
    answered: Option<Duration>,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.open_since.is_some()
    }

    pub fn is_paused(&self, now: Duration) -> bool {
        self.is_open() && now < self.paused_until
    }

    pub fn pauses(&self) -> u32 {
        self.pauses
    }

    /// Whether a request that was sent at this time or later has been answered.
    pub fn has_answered(&self, sent: Duration) -> bool {
        self.answered >= Some(sent)
    }

    /// Opens it `since` some time, or begins its next pause. Requests that fail together count once.
    pub fn trip(&mut self, since: Duration, now: Duration) {
        if self.is_paused(now) {
            return;
        }
        if now.saturating_sub(self.paused_until) >= UNRELATED {
            self.pauses = 0;
        }
        self.open_since.get_or_insert(since);
        self.paused_until = now + (FIRST_PAUSE * (1 << self.pauses.min(8))).min(LONGEST_PAUSE);
        (self.pauses, self.answers) = (self.pauses.saturating_add(1), 0);
    }

    /// Says whether the failures have reached the threshold, which opens it.
    pub fn failed(&mut self, threshold: Threshold, now: Duration) -> bool {
        let before = self.failures.filter(|it| now.saturating_sub(it.latest) < UNRELATED);
        let (first, count) = before.map_or((now, 1), |it| (it.first, it.count.saturating_add(1)));
        let reached = match threshold {
            Threshold::Count(most) => count >= most,
            Threshold::Lasting(time) => now.saturating_sub(first) >= time,
        };
        (self.failures, self.answers) =
            ((!reached).then_some(Failures { first, latest: now, count }), 0);
        if reached && !self.is_open() {
            self.trip(now, now);
        }
        reached
    }

    /// A read that `began` then has used up its attempts or its timeout.
    pub fn gave_up(&mut self, began: Duration, now: Duration) {
        if !self.has_answered(began) {
            self.trip(now, now);
        }
    }

    pub fn forget_failures(&mut self) {
        self.failures = None;
    }

    pub fn answered(&mut self, sent: Duration) {
        self.open_since.take_if(|since| sent >= *since);
        if !self.is_open() {
            self.answered = self.answered.max(Some(sent));
            (self.failures, self.answers) = (None, self.answers.saturating_add(1));
            if self.answers >= RECOVERED {
                self.pauses = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_store_is_down_while_it_answers_nothing() {
        let mut outage = Breaker::default();
        outage.failed(OUTAGE, SECOND);
        outage.answered(SECOND * 2);
        outage.failed(OUTAGE, SECOND * 3);
        outage.gave_up(SECOND, SECOND * 3);
        assert!(!outage.is_open());
        outage.failed(OUTAGE, SECOND * 5);
        assert!(outage.is_open());
        outage.answered(SECOND * 6);
        assert!(!outage.is_open());
        outage.gave_up(SECOND * 7, SECOND * 8);
        assert!(outage.is_open());
    }
}
