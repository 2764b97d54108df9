//! The user's settings for requests.

use std::{sync::Mutex, time::Duration};

use crate::policy::request::stats::StoreStats;

#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub hedge_budget: f64,
    pub concurrency: usize,
    /// How long one request may make no progress.
    pub timeout: Duration,
    /// How long a consumer waits for a sample that makes none, however often that is asked for.
    pub patience: Duration,
}

impl Limits {
    /// For a client that has made no request yet.
    pub(super) fn new_stats(self) -> Mutex<StoreStats> {
        let mut stats = StoreStats::new(self.hedge_budget, self.concurrency, self.timeout);
        stats.patience = self.patience;
        Mutex::new(stats)
    }
}
