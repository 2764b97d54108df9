//! Each of a mixture's sources: its share, its passes, and the waits for it.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::format::stored::timings::{SourceCount, SourceCounts, seconds};

/// Twice what a mixture may have, since a run's sources may change.
const MAX_SOURCES: usize = 1 << 17;

/// Each source's sums, and when its weight and passes were noted.
#[derive(Default)]
pub(super) struct SourceCollector(BTreeMap<String, (u64, SourceRow)>);

#[derive(Debug, Clone, Default, Serialize)]
pub(super) struct SourceRow {
    pub name: String,
    /// Its part of the weights, at last.
    pub weight: f64,
    /// Over all ranks and the whole run, and their part of all sources'.
    pub samples: u64,
    pub share: f64,
    pub passes: f64,
    pub waits: u64,
    pub wait_seconds: f64,
}

impl SourceCollector {
    pub fn add(&mut self, SourceCounts { at_us, sources, .. }: SourceCounts) {
        for SourceCount { name, weight, passes, samples, waits, wait_us } in sources {
            if self.0.len() == MAX_SOURCES && !self.0.contains_key(&name) {
                continue;
            }
            let (noted_at, row) = self.0.entry(name).or_default();
            if at_us >= *noted_at {
                (*noted_at, row.weight, row.passes) = (at_us, weight, passes);
            }
            row.samples = row.samples.saturating_add(samples);
            row.waits = row.waits.saturating_add(waits);
            row.wait_seconds += seconds(wait_us);
        }
    }

    /// The one that was waited for longest first, and then the largest.
    pub fn rows(self) -> Vec<SourceRow> {
        let all = self.0.values().map(|(_, row)| row.samples as f64).sum::<f64>().max(1.0);
        let row = |(name, (_, row)): (String, (u64, SourceRow))| SourceRow {
            name,
            share: row.samples as f64 / all,
            ..row
        };
        let mut rows: Vec<_> = self.0.into_iter().map(row).collect();
        rows.sort_by(|a, b| {
            b.wait_seconds.total_cmp(&a.wait_seconds).then(b.samples.cmp(&a.samples))
        });
        rows
    }
}
