//! When a store counts as down, so that copies of its files serve unchecked. A slow one is not.

use std::time::Duration;

/// A store that has only failed for this long is down.
const FAILING: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Outage {
    answered_at: Option<Duration>,
    failing_since: Option<Duration>,
    down: bool,
}

impl Outage {
    pub fn is_down(&self) -> bool {
        self.down
    }

    /// With bytes or with a refusal, as for a file that it lacks.
    pub fn answered(&mut self, now: Duration) {
        *self = Self { answered_at: Some(now), ..Self::default() };
    }

    /// An attempt met a broken connection or a server error.
    pub fn failed(&mut self, now: Duration) {
        self.down |= now.saturating_sub(*self.failing_since.get_or_insert(now)) >= FAILING;
    }

    /// A read that `began` then has used up its attempts or its timeout.
    pub fn gave_up(&mut self, began: Duration) {
        self.down |= self.answered_at.is_none_or(|at| at < began);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_store_is_down_while_it_answers_nothing() {
        let mut outage = Outage::default();
        outage.failed(SECOND);
        outage.answered(SECOND * 2);
        outage.failed(SECOND * 3);
        outage.gave_up(SECOND);
        assert!(!outage.is_down());
        outage.failed(SECOND * 5);
        assert!(outage.is_down());
        outage.answered(SECOND * 6);
        assert!(!outage.is_down());
        outage.gave_up(SECOND * 7);
        assert!(outage.is_down());
    }
}
