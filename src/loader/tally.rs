//! What a loader has had of each of a mixture's sources.

use std::time::Duration;

use super::{setup::Setup, stats::seconds};
use crate::format::stored::timings::{SourceCount, micros};

/// One of a mixture's sources, in the stream or epoch that is under way or was last.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct SourceStats {
    /// As it was added.
    pub name: String,
    /// Its part of the weights that are in force.
    pub weight: f64,
    /// The samples of it that this rank has served.
    pub samples: u64,
    /// Their part of all that this rank has served.
    pub share: f64,
    /// How often the whole job has been through it, from position 0 on.
    pub passes: f64,
    /// How often this rank had to wait for its store.
    pub waits: u64,
    /// For how long in all. It serializes as `wait_seconds`.
    #[serde(rename = "wait_seconds", serialize_with = "seconds")]
    pub waited: Duration,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Counts {
    samples: u64,
    waits: u64,
    waited: Duration,
}

/// It is empty unless the loader is of a mixture.
#[derive(Default)]
pub(super) struct Tally {
    counts: Vec<Counts>,
    /// What the ledger has been told of those.
    written: Vec<Counts>,
    /// The job's position in the stream.
    pub position: u64,
}

impl Tally {
    pub fn new(setup: &Setup, position: u64) -> Self {
        let sources = if setup.sources.is_a_mix() { setup.sources.all.len() } else { 0 };
        let counts = vec![Counts::default(); sources];
        Self { written: counts.clone(), counts, position }
    }

    pub fn add(&mut self, source: usize, waited: Option<Duration>) {
        let Some(counts) = self.counts.get_mut(source) else { return };
        counts.samples += 1;
        counts.waits += u64::from(waited.is_some());
        counts.waited += waited.unwrap_or_default();
    }

    pub fn stats(&self, setup: &Setup) -> Vec<SourceStats> {
        if self.counts.is_empty() {
            return Vec::new();
        }
        let all = self.counts.iter().map(|counts| counts.samples).sum::<u64>().max(1);
        let (sources, totals) = (&setup.sources, setup.stream.stages.totals(self.position));
        let each = self.counts.iter().zip(sources.shares(self.position)).enumerate();
        each.map(|(source, (&Counts { samples, waits, waited }, weight))| SourceStats {
            name: sources.name(source).to_owned(),
            // Without the last digit, which making the weights whole has rounded.
            weight: (weight * 1e12).round() / 1e12,
            samples,
            share: samples as f64 / all as f64,
            passes: totals[source] as f64 / sources.len(source) as f64,
            waits,
            waited,
        })
        .collect()
    }

    /// What has happened since this was last called.
    pub fn take_unwritten(&mut self, setup: &Setup) -> Vec<SourceCount> {
        if self.written == self.counts {
            return Vec::new();
        }
        let written = std::mem::replace(&mut self.written, self.counts.clone());
        let since = |(now, before): (SourceStats, Counts)| SourceCount {
            name: now.name,
            weight: now.weight,
            passes: now.passes,
            samples: now.samples - before.samples,
            waits: now.waits - before.waits,
            wait_us: micros(now.waited - before.waited),
        };
        self.stats(setup).into_iter().zip(written).map(since).collect()
    }
}
