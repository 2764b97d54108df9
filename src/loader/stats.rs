//! A loader's counts.

use std::time::Duration;

use crate::sys::meters;

/// Counts for the epoch that is under way, or was last.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Samples served.
    pub samples: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Those that were resident before the store was asked for them. Stand-ins do not count.
    pub hits: u64,
    /// Those that came from the group, and so not from the store. They are not among the `hits`.
    pub group_hits: u64,
    /// Hedges sent to the data's stores meanwhile.
    pub hedges: u64,
    /// Late samples that were served after others that were planned behind them.
    pub swapped: u64,
    /// Samples that another stood in for, because they were late or could not be read.
    pub replaced: u64,
    /// How long the training could go on without the store, at its pace. If it needs nothing more
    /// from there, this is at least the `lookahead`. It serializes as `lead_seconds`.
    #[serde(rename = "lead_seconds", serialize_with = "seconds")]
    pub lead: Duration,
}

pub(super) fn seconds<S: serde::Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_f64(time.as_secs_f64())
}

impl Stats {
    /// Adds to the metrics what has happened since `before`.
    pub(super) fn meter(&self, before: &Self) {
        meters::SAMPLES.add(self.samples - before.samples);
        meters::SAMPLE_BYTES.add(self.bytes - before.bytes);
        meters::HITS.add(self.hits - before.hits);
        meters::SWAPPED.add(self.swapped - before.swapped);
        meters::REPLACED.add(self.replaced - before.replaced);
    }
}
