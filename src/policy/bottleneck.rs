//! What kept a rank waiting for its data.

use serde::Serialize;

/// A rank that waits for less of its time is not held up by its data.
const NOTABLE: f64 = 0.05;
/// A read is of the tail if it takes so many times the usual.
const TAIL: f64 = 10.0;

/// Of one rank's run. Times are in seconds.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Symptoms {
    pub passes: u64,
    pub seconds: f64,
    /// For batches, and for the first of each pass alone.
    pub waited: f64,
    pub starting: f64,
    /// While a sample that was wanted had yet to come from the store.
    pub lacking: f64,
    /// While reads queued, and while they did at the user's ceiling.
    pub queued: f64,
    pub at_ceiling: f64,
    pub throttled: u64,
    /// Other processes make the batches.
    pub has_workers: bool,
    /// The store's usual read and its slowest.
    pub usual_read: f64,
    pub slowest_read: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Bottleneck {
    /// Not the data.
    Training,
    /// Each pass's first batch.
    Start,
    /// Decoding and transforms.
    Workers,
    /// Reading what is cached.
    Disk,
    Concurrency,
    Throttled,
    /// It gives no more for more requests.
    Store,
    LateSamples,
    /// Too little is read ahead.
    Window,
}

impl Symptoms {
    pub fn bottleneck(&self) -> Bottleneck {
        let Self { seconds, waited, starting, lacking, queued, at_ceiling, .. } = *self;
        let is_most_of = |part: f64, whole: f64| part * 2.0 > whole;
        let is_the_stores = is_most_of(lacking, waited);
        match () {
            () if waited <= seconds * NOTABLE => Bottleneck::Training,
            () if is_the_stores && is_most_of(at_ceiling, lacking) => Bottleneck::Concurrency,
            () if is_the_stores && self.throttled > 0 && is_most_of(queued, lacking) => {
                Bottleneck::Throttled
            }
            () if is_most_of(starting, waited) => Bottleneck::Start,
            () if !is_the_stores && self.has_workers => Bottleneck::Workers,
            () if !is_the_stores => Bottleneck::Disk,
            () if is_most_of(queued, lacking) => Bottleneck::Store,
            () if self.slowest_read > self.usual_read * TAIL => Bottleneck::LateSamples,
            () => Bottleneck::Window,
        }
    }

    /// A ceiling at which reads would have kept up, as far as that can be told.
    pub fn enough(&self, ceiling: u64) -> u64 {
        let slower = (self.seconds / (self.seconds - self.waited).max(1e-9)).clamp(1.0, 16.0);
        ((ceiling.min(1 << 32) as f64 * slower * 1.25) as u64)
            .max(ceiling.min(1 << 32) + 1)
            .next_power_of_two()
    }
}

#[cfg(test)]
mod tests {
    use super::{Bottleneck::*, *};

    #[test]
    fn each_cause_is_told_from_the_others() {
        let slow = Symptoms { seconds: 10.0, waited: 6.0, starting: 0.2, ..Symptoms::default() };
        let starved = Symptoms { lacking: 5.9, usual_read: 0.04, slowest_read: 0.06, ..slow };
        let queued = Symptoms { queued: 9.0, ..starved };
        for (symptoms, cause) in [
            (Symptoms { waited: 0.3, at_ceiling: 9.0, ..queued }, Training),
            (Symptoms { starting: 5.0, has_workers: true, ..slow }, Start),
            (Symptoms { has_workers: true, lacking: 0.2, at_ceiling: 9.0, ..slow }, Workers),
            (slow, Disk),
            (Symptoms { at_ceiling: 9.0, ..queued }, Concurrency),
            (Symptoms { throttled: 7, ..queued }, Throttled),
            (queued, Store),
            (Symptoms { slowest_read: 5.0, at_ceiling: 0.3, ..starved }, LateSamples),
            (starved, Window),
        ] {
            assert_eq!(symptoms.bottleneck(), cause);
        }
        assert_eq!([slow.enough(4), Symptoms { waited: 10.0, ..slow }.enough(2)], [16, 64]);
    }
}
