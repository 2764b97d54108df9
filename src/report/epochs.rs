//! Each epoch's hits and throughput, and what kept the run waiting.

use std::collections::BTreeMap;

use serde::Serialize;

use super::reads::ReadStats;
use crate::{
    format::stored::timings::{Pass, Served, Steps},
    policy::bottleneck::{Bottleneck, Symptoms},
};

/// Beyond so many passes of all ranks, the later ones are left out.
const MAX_PASSES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct EpochCollector(BTreeMap<(u64, u64), PassSums>);

#[derive(Default)]
struct PassSums {
    served: Served,
    /// In seconds, if steps were timed.
    stepping: f64,
    waited: f64,
    starting: f64,
}

/// Over all ranks.
#[derive(Debug, Clone, Default, Serialize)]
pub(super) struct EpochRow {
    pub epoch: u64,
    pub samples: u64,
    pub bytes: u64,
    pub hits: u64,
    /// Of the rank that took longest, and of the one that waited longest.
    pub seconds: f64,
    pub wait_seconds: f64,
    pub samples_per_second: f64,
    pub bytes_per_second: f64,
}

/// Of the rank that waited longest.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Diagnosis {
    pub cause: Bottleneck,
    pub rank: u64,
    /// Its part of the rank's time.
    pub waiting: f64,
    /// The options to change.
    pub settings: Vec<&'static str>,
    pub advice: String,
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

impl PassSums {
    fn seconds(&self) -> f64 {
        if self.stepping > 0.0 { self.stepping } else { seconds(self.served.us) }
    }

    fn waited(&self) -> f64 {
        if self.stepping > 0.0 { self.waited } else { seconds(self.served.lacking_us) }
    }
}

impl EpochCollector {
    fn of(&mut self, pass: Pass) -> Option<&mut PassSums> {
        let key = (pass.rank, pass.began_us);
        (self.0.len() < MAX_PASSES || self.0.contains_key(&key))
            .then(|| self.0.entry(key).or_default())
    }

    pub fn served(&mut self, served: Served) {
        self.of(served.pass).into_iter().for_each(|sums| sums.served = served);
    }

    pub fn stepped(&mut self, steps: &Steps) {
        let Some(sums) = self.of(steps.pass) else { return };
        let sum = |all: &[u64]| all.iter().copied().map(seconds).sum::<f64>();
        sums.waited += sum(&steps.wait_us);
        sums.stepping += sum(&steps.wait_us) + sum(&steps.busy_us);
        sums.starting +=
            steps.wait_us.first().filter(|_| steps.first == 0).map_or(0.0, |&it| seconds(it));
    }

    /// Evaluation counts only where it is all.
    fn passes(&self) -> impl Iterator<Item = &PassSums> {
        let all = self.0.values().filter(|it| it.served.samples > 0);
        let eval = all.clone().all(|it| it.served.pass.eval);
        all.filter(move |it| it.served.pass.eval == eval)
    }

    pub fn rows(&self) -> Vec<EpochRow> {
        let (mut rows, mut ranks) =
            (BTreeMap::<u64, EpochRow>::new(), BTreeMap::<_, (f64, f64)>::new());
        for sums in self.passes() {
            let Served { pass: Pass { rank, epoch, .. }, samples, bytes, hits, .. } = sums.served;
            let (row, own) =
                (rows.entry(epoch).or_default(), ranks.entry((epoch, rank)).or_default());
            *own = (own.0 + sums.seconds(), own.1 + sums.waited());
            (row.epoch, row.seconds, row.wait_seconds) =
                (epoch, row.seconds.max(own.0), row.wait_seconds.max(own.1));
            for (sum, more) in
                [(&mut row.samples, samples), (&mut row.bytes, bytes), (&mut row.hits, hits)]
            {
                *sum = sum.saturating_add(more);
            }
            [row.samples_per_second, row.bytes_per_second] =
                [row.samples, row.bytes].map(|all| all as f64 / row.seconds.max(1e-6));
        }
        rows.into_values().collect()
    }

    pub fn diagnosis(&self, reads: &ReadStats) -> Option<Diagnosis> {
        let mut ranks = BTreeMap::<u64, (Symptoms, Served, bool)>::new();
        for sums @ PassSums { served, .. } in self.passes() {
            let (symptoms, last, reads_again) = ranks.entry(served.pass.rank).or_default();
            symptoms.passes += 1;
            symptoms.seconds += sums.seconds();
            symptoms.waited += sums.waited();
            symptoms.starting += sums.starting;
            symptoms.lacking += seconds(served.lacking_us);
            symptoms.queued += seconds(served.queued_us);
            symptoms.at_ceiling += seconds(served.at_ceiling_us);
            symptoms.throttled = symptoms.throttled.saturating_add(served.throttled);
            symptoms.has_workers = served.sampler;
            *reads_again |= served.full && served.hits < served.samples;
            *last = *served;
        }
        let (&rank, &(mut symptoms, last, reads_again)) =
            ranks.iter().max_by(|a, b| a.1.0.waited.total_cmp(&b.1.0.waited))?;
        let ends = reads.percentiles.first().zip(reads.percentiles.last());
        (symptoms.usual_read, symptoms.slowest_read) =
            ends.map_or((0.0, 0.0), |(usual, slowest)| (usual.seconds, slowest.seconds));
        let (cause, waiting) =
            (symptoms.bottleneck(), (symptoms.waited / symptoms.seconds.max(1e-9)).min(1.0));
        let (settings, advice) = super::advice::of(&symptoms, &last, reads_again);
        Some(Diagnosis { cause, rank, waiting, settings, advice })
    }
}
