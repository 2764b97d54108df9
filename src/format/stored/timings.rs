//! The ledger's lines that are for the report, and do not bear on the order.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// A day. Anything longer is counted as this.
const MAX_MICROS: u64 = 86_400_000_000;
/// Keeps the sums of a damaged ledger's counts from overflowing.
const MAX_COUNT: u64 = 1 << 56;

/// One rank's way through an epoch, or through the rest of one that was resumed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub rank: u64,
    pub world_size: u64,
    pub epoch: u64,
    /// Samples of the epoch that had been served before it.
    pub from: u64,
    pub eval: bool,
    /// Since 1970. It tells a rank's passes apart, and puts a job's in order.
    pub began_us: u64,
}

/// Steps that follow each other.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Steps {
    pub pass: Pass,
    /// The first one's number in its pass.
    pub first: u64,
    /// From asking for the batch to getting it.
    pub wait_us: Vec<u64>,
    /// From then to asking for the next. That takes in an all-reduce's wait for other ranks.
    pub busy_us: Vec<u64>,
    /// The part of that which the user marked as the rank's own. 0 or left off without a mark.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub compute_us: Vec<u64>,
}

/// A rank's reads of its store since its last such line. Latencies come as `[time, count]`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reads {
    pub rank: u64,
    pub hedges: u64,
    pub failed: u64,
    /// Reads that would have taken as long without hedges.
    pub plain_us: Vec<(u64, u64)>,
    /// Reads that a hedge answered. The request that it beat was cancelled, so without hedges they
    /// are only known to have been at least this slow.
    pub rescued_us: Vec<(u64, u64)>,
    pub slowest: Vec<SlowRead>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SlowRead {
    pub key: String,
    pub us: u64,
    /// If not, it was still under way, was given up or failed.
    pub answered: bool,
}

/// How long a rank could have gone on without its store.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lead {
    pub rank: u64,
    pub us: u64,
}

/// What a rank has had of a mixture's sources since its last such line.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SourceCounts {
    pub rank: u64,
    /// Since 1970.
    pub at_us: u64,
    pub sources: Vec<SourceCount>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SourceCount {
    pub name: String,
    /// These two are the whole job's, at this time.
    pub weight: f64,
    pub passes: f64,
    pub samples: u64,
    pub waits: u64,
    pub wait_us: u64,
}

/// Where a rank stands with its allowance as a pass begins, or as a stream's grows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Allowed {
    pub pass: Pass,
    /// Both count from the start of the run.
    pub allowed: u64,
    pub replaced: u64,
    /// Tells the writer from other processes. The first release leaves it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<u64>,
    /// It is a loader's first pass, and no state was loaded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub anew: bool,
}

/// A pass so far. Each such line takes the place of the last.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Served {
    pub pass: Pass,
    pub us: u64,
    pub samples: u64,
    pub bytes: u64,
    pub hits: u64,
    /// While a sample that was wanted had yet to come from the store.
    pub lacking_us: u64,
    /// While reads queued for an endpoint, and while `concurrency` of them were in flight.
    pub queued_us: u64,
    pub at_ceiling_us: u64,
    pub throttled: u64,
    pub concurrency: u64,
    /// Other processes read the samples.
    pub sampler: bool,
    /// Late samples are waited for.
    pub waits: bool,
    /// The cache has had no room for some sample.
    pub full: bool,
}

/// Counts of times in microseconds, each to within 4%, in 5 KiB at most.
#[derive(Debug, Clone)]
pub(crate) struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(1).expect("one significant figure is a valid precision"))
    }
}

impl Latencies {
    pub fn add(&mut self, micros: u64, count: u64) {
        let count = count.min(MAX_COUNT - self.count());
        if count > 0 {
            // It grows to hold any value.
            let _ = self.0.record_n(micros.clamp(1, MAX_MICROS), count);
        }
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// Each time with its count, the shortest first.
    pub fn pairs(&self) -> Vec<(u64, u64)> {
        let steps = self.0.iter_recorded();
        steps
            .map(|step| (self.0.median_equivalent(step.value_iterated_to()), step.count_at_value()))
            .collect()
    }

    pub fn quantile(&self, share: f64) -> u64 {
        self.0.median_equivalent(self.0.value_at_quantile(share))
    }
}

pub(crate) fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn seconds(micros: u64) -> f64 {
    micros.min(MAX_MICROS) as f64 / 1e6
}
