//! How long the job could have gone on without its store.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::format::stored::timings::{Latencies, Lead, seconds};

#[derive(Default)]
pub(super) struct LeadCollector {
    all: Latencies,
    latest: BTreeMap<u64, u64>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct LeadStats {
    /// Over all ranks and the whole run.
    pub median_seconds: f64,
    /// The shortest of the ranks' latest, which is the job's, and whose that is.
    pub latest_seconds: f64,
    pub latest_rank: u64,
}

impl LeadCollector {
    pub fn add(&mut self, Lead { rank, us }: Lead) {
        self.all.add(us, 1);
        self.latest.insert(rank, us);
    }

    pub fn lead(&self) -> Option<LeadStats> {
        let (&latest_rank, &us) = self.latest.iter().min_by_key(|(_, us)| **us)?;
        Some(LeadStats {
            median_seconds: seconds(self.all.quantile(0.5)),
            latest_seconds: seconds(us),
            latest_rank,
        })
    }
}
