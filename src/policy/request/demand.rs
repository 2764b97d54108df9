//! How many samples a second the loaders of one process take.

use std::time::Duration;

/// What was taken this long ago counts for about a third.
const MEMORY: Duration = Duration::from_secs(2);
/// After such a silence, the reads may be for something else.
const STALE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Demand {
    /// Samples, and the seconds that they took. Both fade alike.
    taken: (f64, f64),
    told_at: Option<Duration>,
}

impl Demand {
    pub fn took(&mut self, samples: u64, now: Duration) {
        let since = self.told_at.replace(now).map(|at| now.saturating_sub(at));
        self.taken = since.filter(|&since| since < STALE).map_or((0.0, 0.0), |since| {
            let left = (-since.div_duration_f64(MEMORY)).exp();
            (self.taken.0 * left + samples as f64, self.taken.1 * left + since.as_secs_f64())
        });
    }

    pub fn rate(&self, now: Duration) -> Option<f64> {
        let (samples, seconds) = self.taken;
        (now < self.told_at? + STALE && seconds > 0.0).then(|| samples / seconds)
    }
}
