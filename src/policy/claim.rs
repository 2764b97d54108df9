//! How long to wait for whoever has claimed some work: a sample, a listing or a download.
//!
//! A claim only saves work. A dead holder's ends by itself, but a stopped holder's does not, so
//! whoever has seen no sign of life for long enough goes ahead without it.

use std::time::Duration;

/// `B` is the holder's heartbeat, which changes for as long as it works.
#[derive(Debug)]
pub(crate) struct ClaimWait<B> {
    patience: Duration,
    began: Duration,
    beat: Option<B>,
    beat_at: Duration,
    /// Each look is a request to the group, and not a system call.
    is_remote: bool,
}

impl<B: PartialEq> ClaimWait<B> {
    pub fn new(patience: Duration, now: Duration) -> Self {
        Self { patience, began: now, beat: None, beat_at: now, is_remote: false }
    }

    pub fn remote(patience: Duration, now: Duration) -> Self {
        Self { is_remote: true, ..Self::new(patience, now) }
    }

    pub fn hear(&mut self, beat: B, now: Duration) {
        if self.beat.as_ref() != Some(&beat) {
            (self.beat, self.beat_at) = (Some(beat), now);
        }
    }

    pub fn is_over(&self, now: Duration) -> bool {
        now.saturating_sub(self.beat_at) >= self.patience
    }

    pub fn waited(&self, now: Duration) -> Duration {
        now.saturating_sub(self.began)
    }

    /// Before the next look.
    pub fn pause(&self, now: Duration) -> Duration {
        let (waited, ms) = (self.waited(now), Duration::from_millis);
        if self.is_remote { (waited / 4).clamp(ms(2), ms(50)) } else { (waited / 8).min(ms(20)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_is_waited_for_as_long_as_its_heartbeat_changes() {
        let at = Duration::from_secs;
        let mut wait = ClaimWait::new(at(5), at(100));
        for (now, beat, is_over) in
            [(101, 7, false), (105, 8, false), (109, 8, false), (110, 8, true)]
        {
            wait.hear(beat, at(now));
            assert_eq!(wait.is_over(at(now)), is_over, "at {now}");
        }
        assert_eq!([100, 110].map(|now| wait.pause(at(now)).as_millis()), [0, 20]);
    }
}
