//! When a store answers nothing, and when it is back, so that what it left waiting goes again at once.

use std::time::Duration;

/// Fewer requests than this may all be for sick objects.
const UNANSWERED: u32 = 16;
pub(super) const SHORTEST: Duration = Duration::from_secs(2);
const PROBE_GAP: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Outage {
    /// When the first request since the last answer was sent, and how many have been.
    unanswered: Option<(Duration, u32)>,
    probe_at: Duration,
    ended_at: Option<Duration>,
}

impl Outage {
    pub fn sent(&mut self, now: Duration) {
        let (_, count) = self.unanswered.get_or_insert((now, 0));
        *count = count.saturating_add(1);
    }

    pub fn answered(&mut self, sent: Duration, now: Duration) {
        // An answer that was slow itself shows a brownout, in which nothing should be sent again.
        if self.lasted(sent).is_some_and(|lasted| now.saturating_sub(sent) * 4 < lasted) {
            self.ended_at = Some(now);
        }
        self.unanswered = None;
    }

    pub fn has_ended_since(&self, time: Duration) -> bool {
        self.ended_at > Some(time)
    }

    /// Whether a silent request may be sent again to find out if the store is back.
    pub fn is_probe_due(&self, now: Duration) -> bool {
        now >= self.probe_at && self.lasted(now).is_some()
    }

    pub fn probed(&mut self, now: Duration) {
        self.probe_at = now + PROBE_GAP;
    }

    fn lasted(&self, now: Duration) -> Option<Duration> {
        let (since, _) = self.unanswered.filter(|&(_, count)| count >= UNANSWERED)?;
        Some(now.saturating_sub(since)).filter(|&lasted| lasted >= SHORTEST)
    }
}
