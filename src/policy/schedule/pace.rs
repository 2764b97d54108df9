//! When a consumer will need what is read ahead for it, by which the limiter orders the reads.

use std::time::Duration;

/// Long enough to span a step, within which items are taken in a burst.
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Pace {
    /// When this period began, and the items taken in it.
    period: Option<(Duration, u32)>,
    /// The time for one item in the last two periods. The shorter counts, so a pause changes nothing.
    intervals: [Option<Duration>; 2],
    latest: Duration,
}

impl Pace {
    pub fn took_an_item(&mut self, now: Duration) {
        let (since, items) = self.period.get_or_insert((now, 0));
        *items = items.saturating_add(1);
        if now.saturating_sub(*since) >= PERIOD {
            self.intervals = [self.intervals[1], Some((now - *since) / *items)];
            self.period = Some((now, 0));
        }
    }

    /// The time that one item lasts, or zero while that is not known.
    pub fn interval(&self) -> Duration {
        self.intervals.into_iter().flatten().min().unwrap_or_default()
    }

    /// For an item that has `before` others ahead of it. No item is needed before an earlier one.
    pub fn needed_at(&mut self, now: Duration, before: u64) -> Duration {
        let wait = self.interval().saturating_mul(before as u32);
        self.latest = (now + wait).max(self.latest + Duration::from_nanos(1));
        self.latest
    }
}
