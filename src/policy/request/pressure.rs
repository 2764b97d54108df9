//! For how long reads have had to queue for an endpoint, and why. A report names the cause by this.

use std::time::Duration;

/// Since the limiter was made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, derive_more::Sub)]
pub(crate) struct Pressure {
    pub queued: Duration,
    /// The part of that in which as many were in flight as the user allows.
    pub at_ceiling: Duration,
    /// Answers that asked for fewer requests.
    pub throttled: u64,
}

#[derive(Debug, Default)]
pub(super) struct PressureClock {
    pub sum: Pressure,
    /// Since when reads have queued, and whether at the ceiling.
    queueing: Option<(Duration, bool)>,
}

impl PressureClock {
    /// `queueing` says whether reads are at the ceiling from now on, unless none is queued.
    pub fn note(&mut self, now: Duration, queueing: Option<bool>) {
        self.sum = self.at(now);
        self.queueing = queueing.map(|is_at_ceiling| (now, is_at_ceiling));
    }

    pub fn at(&self, now: Duration) -> Pressure {
        let Some((since, is_at_ceiling)) = self.queueing else { return self.sum };
        let (Pressure { queued, at_ceiling, .. }, time) = (self.sum, now.saturating_sub(since));
        Pressure {
            queued: queued + time,
            at_ceiling: at_ceiling + time * is_at_ceiling.into(),
            ..self.sum
        }
    }
}
