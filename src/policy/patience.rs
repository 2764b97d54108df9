//! A consumer's wait: when it is told why it waits, and when the wait ends in an error.

use std::time::Duration;

pub(crate) const FIRST_REMINDER: Duration = Duration::from_secs(10);

/// A wait is reported after ten seconds, and again each time that it has doubled.
#[derive(Debug, Default)]
pub(crate) struct Reminders {
    last: Duration,
    given_at: Duration,
}

impl Reminders {
    pub fn is_due(&mut self, waited: Duration) -> bool {
        let is_due = waited >= self.next();
        if is_due {
            self.last = waited;
        }
        is_due
    }

    /// The same for many requests that wait side by side, of which one has been `stalled` so long.
    pub fn is_due_among(&mut self, stalled: Duration, now: Duration) -> bool {
        // One that stalled after the last reminder begins a new wait.
        if now.saturating_sub(stalled) > self.given_at {
            self.last = Duration::ZERO;
        }
        let is_due = self.is_due(stalled);
        self.given_at = if is_due { now } else { self.given_at };
        is_due
    }

    fn next(&self) -> Duration {
        FIRST_REMINDER.max(self.last * 2)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Ask again at this time.
    Wait(Duration),
    /// Say that it has lasted this long, and ask again.
    Remind(Duration),
    GiveUp,
}

#[derive(Debug)]
pub(crate) struct Wait {
    /// The longest time without progress.
    patience: Duration,
    began: Duration,
    moved_at: Duration,
    reminders: Reminders,
}

impl Wait {
    pub fn new(patience: Duration, now: Duration) -> Self {
        Self { patience, began: now, moved_at: now, reminders: Reminders::default() }
    }

    /// What is waited for came closer at this time.
    pub fn moved(&mut self, at: Duration) {
        self.moved_at = self.moved_at.max(at);
    }

    /// `grace` is added to the patience.
    pub fn verdict(&mut self, now: Duration, grace: Duration) -> Verdict {
        let waited = now.saturating_sub(self.began);
        let end = self.moved_at.saturating_add(self.patience).saturating_add(grace);
        if now >= end {
            Verdict::GiveUp
        } else if self.reminders.is_due(waited) {
            Verdict::Remind(waited)
        } else {
            Verdict::Wait(end.min(self.began + self.reminders.next()))
        }
    }
}

/// When something that last moved at `moved_at` is given up. A wait that the store has asked for
/// does not count, if it is within `patience`. That is no longer than a `timeout` which was given.
pub(crate) fn time_out_at(
    moved_at: Duration,
    told_until: Duration,
    timeout: Duration,
    patience: Duration,
) -> Duration {
    let excused = told_until.min(moved_at.saturating_add(patience));
    (if patience > timeout { moved_at.max(excused) } else { moved_at }).saturating_add(timeout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_reported_at_growing_intervals_and_ends_after_its_last_progress() {
        let at = Duration::from_secs;
        let (mut wait, mut now, mut told) = (Wait::new(at(300), at(1000)), at(1000), Vec::new());
        wait.moved(at(900));
        loop {
            match wait.verdict(now, at(0)) {
                Verdict::Wait(until) => now = until,
                Verdict::Remind(waited) => told.push(waited.as_secs()),
                Verdict::GiveUp => break,
            }
            wait.moved(now.min(at(1025)));
        }
        assert_eq!((told, now), (vec![10, 20, 40, 80, 160, 320], at(1325)));
    }
}
