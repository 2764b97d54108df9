//! The loaders that the demo compares.

use std::{
    collections::VecDeque,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use indicatif::ProgressBar;
use tailcut::{
    CacheBuilder, Engine, LoaderBuilder, OnLate, Request, Source, Stats, blocking::Cache,
    internal::runtime,
};

use super::{
    super::{
        accelerator::{Accelerator, Timing},
        failure::{Failure, Outcome},
        options::{Given, OpenCache},
    },
    data::DemoData,
    interrupt,
    stalls::{Requests, StallingStore, Stalls},
};

pub const BATCH_SIZE: usize = 32;
/// What the plain loader keeps in flight beside the batch that is due.
pub const BATCHES_AHEAD: usize = 2;
/// The default window would hold all of so small a dataset, as it does of no real one.
pub const WINDOW: u64 = 256;
pub const HEDGE_BUDGET: f64 = 0.05;
/// The default share of so few samples is less than one.
pub const MAX_REPLACE: f64 = 0.005;

/// A row of the table that uses tailcut.
pub struct Variant {
    name: &'static str,
    hedge_budget: f64,
    on_late: OnLate,
    has_outage: bool,
    has_lead: bool,
}

const PREFETCH: Variant = Variant {
    name: "+ prefetch",
    hedge_budget: 0.0,
    on_late: OnLate::Wait,
    has_outage: false,
    has_lead: false,
};
const HEDGE: Variant = Variant { name: "+ hedge", hedge_budget: HEDGE_BUDGET, ..PREFETCH };
const SWAP: Variant = Variant { name: "+ swap", on_late: OnLate::Swap, ..HEDGE };
const REPLACE: Variant = Variant { name: "+ replace", on_late: OnLate::Replace, ..SWAP };
const OUTAGE: Variant = Variant { name: "outage", has_outage: true, ..REPLACE };
const LEAD: Variant = Variant { name: "outage + lead", has_lead: true, ..OUTAGE };

pub const VARIANTS: [Variant; 6] = [PREFETCH, HEDGE, SWAP, REPLACE, OUTAGE, LEAD];

#[derive(serde::Serialize)]
pub struct Row {
    pub name: &'static str,
    #[serde(flatten)]
    pub timing: Timing,
    pub samples: u64,
    #[serde(flatten)]
    pub requests: Requests,
    pub swapped: u64,
    pub replaced: u64,
}

/// What every row has in common.
pub struct Comparison<'a> {
    pub data: &'a Arc<DemoData>,
    pub stalls: &'a Arc<Stalls>,
    /// Of the first epoch and of the second.
    pub orders: [Vec<u64>; 2],
    pub step: Duration,
    pub engine: Option<Engine>,

    pub scratch: &'a Path,
    pub bar: &'a ProgressBar,
}

impl Comparison<'_> {
    /// The rows run side by side, since they do little but sleep. Each has a store of its own.
    pub fn run(&self) -> Outcome<Vec<Row>> {
        let store =
            |has_outage| StallingStore::new(self.data.clone(), self.stalls.clone(), has_outage);
        std::thread::scope(|scope| {
            let variants = VARIANTS.each_ref().map(|variant| {
                scope.spawn(|| self.with_tailcut(variant, &store(variant.has_outage)))
            });
            let mut rows = vec![self.plain(&store(false))?];
            for variant in variants {
                rows.extend(
                    variant.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
                );
            }
            Ok(rows)
        })
    }

    /// A good conventional loader: every read of several batches at once, served in order.
    fn plain(&self, store: &StallingStore) -> Outcome<Row> {
        let (began, runtime) = (Instant::now(), runtime()?);
        let start = |batch: &[u64]| {
            let read = |&index: &u64| {
                let (store, key) = (store.clone(), self.data.objects[index as usize].key.clone());
                async move { store.read(Request::new(key)).await }
            };
            runtime.spawn(futures::future::try_join_all(batch.iter().map(read)))
        };
        let mut waiting = self.orders[0].chunks(BATCH_SIZE).map(start);
        let mut ahead: VecDeque<_> = waiting.by_ref().take(BATCHES_AHEAD).collect();
        let batches = std::iter::from_fn(|| {
            ahead.extend(waiting.next());
            let joined = runtime.block_on(ahead.pop_front()?).map_err(Failure::new);
            Some(joined.and_then(|batch| Ok(batch?.len())))
        });
        self.train("plain reads", store, began, batches)
    }

    /// [`REPLACE`] goes on to a second epoch.
    fn with_tailcut(&self, variant: &Variant, store: &StallingStore) -> Outcome<Vec<Row>> {
        let cache = Cache::builder(self.scratch.join(format!("cache {}", variant.name)))
            .capacity(self.data.bytes() * 2 + (64 << 20))
            .hedge_budget(variant.hedge_budget)
            .given(self.engine, CacheBuilder::engine);
        let cache = OpenCache(cache.open()?);
        let data = cache.dataset_from(store.clone()).format(tailcut::Format::Files).open()?;
        let mut loader = (data.loader())
            .batch_size(BATCH_SIZE)
            .window(WINDOW)
            .on_late(variant.on_late)
            .max_replace(MAX_REPLACE)
            .given((!variant.has_lead).then_some(Duration::ZERO), LoaderBuilder::lookahead)
            .build()?;
        let names = [Some(variant.name), (variant.name == REPLACE.name).then_some("second epoch")];
        let epochs = (0..).zip(names.into_iter().flatten()).zip(&self.orders);
        epochs
            .map(|((epoch, name), order)| {
                let began = Instant::now();
                let batches = loader.epoch_in_order(epoch, order.iter().copied());
                let row = self.train(name, store, began, batches.map(|batch| Ok(batch?.len())))?;
                let Stats { swapped, replaced, .. } = loader.stats();
                Ok(Row { swapped, replaced, ..row })
            })
            .collect()
    }

    /// `batches` yields each batch's length.
    fn train(
        &self,
        name: &'static str,
        store: &StallingStore,
        began: Instant,
        batches: impl Iterator<Item = Outcome<usize>>,
    ) -> Outcome<Row> {
        let (mut accelerator, mut samples) = (Accelerator::new(self.step, began), 0);
        for batch in batches {
            let length = batch? as u64;
            samples += length;
            accelerator.step(|| self.bar.inc(length));
            interrupt::check()?;
        }
        let (timing, requests) = (accelerator.timing(), store.take_requests());
        Ok(Row { name, timing, samples, requests, swapped: 0, replaced: 0 })
    }
}
