//! What a ledger is told of how a pass is faring, for the report to say why it was slow.

use std::time::Duration;

use super::{lack::Lack, sources::Sources, stats::Stats};
use crate::{
    format::stored::timings::{Pass, Served, micros},
    policy::request::pressure::Pressure,
    sys,
};

pub(super) struct PassMeter {
    began: Duration,
    /// Of each endpoint, at that time.
    before: Vec<Pressure>,
    lack: Lack,
    /// The last that was written.
    line: Served,
}

impl PassMeter {
    /// `sampler` and `waits` are as in [`Served`].
    pub fn new(sources: &Sources, pass: Pass, lack: Lack, (sampler, waits): (bool, bool)) -> Self {
        let line = Served { pass, sampler, waits, ..Served::default() };
        Self { began: sys::now(), before: pressures(sources), lack, line }
    }

    /// Unless nothing was served since the last call.
    pub fn line(&mut self, sources: &Sources, stats: &Stats) -> Option<Served> {
        if stats.samples == self.line.samples {
            return None;
        }
        let since =
            pressures(sources).into_iter().zip(&self.before).map(|(now, before)| now - *before);
        let worst = since.max_by_key(|it| (it.at_ceiling, it.queued)).unwrap_or_default();
        let mut views = sources.fetchers.iter().map(|it| it.disk.view());
        self.line = Served {
            us: micros(sys::now() - self.began),
            samples: stats.samples,
            bytes: stats.bytes,
            hits: stats.hits,
            lacking_us: micros(self.lack.time()),
            queued_us: micros(worst.queued),
            at_ceiling_us: micros(worst.at_ceiling),
            throttled: worst.throttled,
            concurrency: sources.stores().map(|it| it.limits.concurrency as u64).min().unwrap_or(0),
            full: views.any(|view| view.ok().is_none_or(|view| view.is_crowded())),
            ..self.line
        };
        Some(self.line)
    }
}

fn pressures(sources: &Sources) -> Vec<Pressure> {
    sources.limiters().iter().map(|it| it.update(|limiter| limiter.pressure(sys::now()))).collect()
}
