//! Has an epoch's misses bring their neighbours along, for the datasets and at the times that
//! [`policy`](crate::policy::request::gathering) allows.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use super::setup::Setup;
use crate::{
    Shuffle,
    policy::request::gathering,
    read::Fetcher,
    sys::{self, launcher},
};

/// It ends when this is dropped.
#[derive(Default)]
pub(super) struct Gathering {
    fetchers: Vec<Arc<Fetcher>>,
    began: Duration,
    left: u64,
    served: u64,
}

impl Gathering {
    /// For an epoch in the loader's own order, of which this rank has so many items `left`, and
    /// after which so many more are known to come.
    pub fn begin(setup: &Setup, left: u64, coming: u64) -> Self {
        let (sources, run) = (&setup.sources, &setup.run);
        if run.shuffle != Shuffle::Full
            || run.partition.is_some()
            || setup.lookahead.is_some_and(|it| it.is_zero())
        {
            return Self::default();
        }
        let (rank, ranks) = (run.share.rank, run.share.world_size);
        let on_node = launcher::ranks_per_node(rank, ranks).ok().flatten().unwrap_or(1) as f64;
        let [now, later] =
            [left as f64, setup.epoch_len as f64 / ranks as f64].map(|items| items * on_node);
        let rates = sources.all.iter().zip(sources.rates(0));
        let rates = rates.flat_map(|(source, rate)| source.datasets.clone().map(move |_| rate));
        let is_worthwhile = |(fetcher, (rate, read)): &(&Arc<Fetcher>, (f64, u64))| {
            let taken = *read as f64 / fetcher.manifest.len() as f64;
            let share = |items: f64| (items * rate).min(1.0) * taken;
            fetcher.manifest.reading().is_some()
                && gathering::is_worthwhile(taken, (0.0, 0))
                && gathering::is_worthwhile(share(now), (share(later), coming))
        };
        let all = sources.fetchers.iter().zip(rates.zip(sources.samples_read()));
        let worthwhile = all.filter(is_worthwhile).filter(|_| setup.fits_the_cache());
        let fetchers = worthwhile.map(|(it, _)| it.clone()).collect();
        let this = Self { fetchers, began: sys::now(), left, served: 0 };
        this.set(true);
        this
    }

    /// How many of the first items come alone, for a consumer that has `drawn` so many when its
    /// training begins.
    pub fn spared(&self, drawn: u64) -> u64 {
        if self.fetchers.is_empty() { 0 } else { gathering::spared(drawn, self.left) }
    }

    pub fn count(&mut self, served: u64) {
        self.served += served;
    }

    /// The consumer has `waited` so long in all, and so many items are `ready` for it.
    pub fn review(&self, waited: Duration, ready: u64) {
        let own_time = (sys::now() - self.began).saturating_sub(waited);
        self.set(gathering::is_affordable(own_time, self.served, ready));
    }

    fn set(&self, gathers: bool) {
        self.fetchers.iter().for_each(|it| it.gathering.store(gathers, Ordering::Relaxed));
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        self.set(false);
    }
}
