//! Epochs and streams: a rank's order, read ahead, and swapped or replaced where it is late.

mod bad_samples;
mod batches;
mod builder;
mod epoch;
mod gathering;
mod hand_over;
mod indices;
mod lack;
mod lead;
mod ledger;
mod ledger_writer;
mod mix;
mod nodes;
mod options;
mod reader;
mod record;
mod resume;
mod served;
mod setup;
mod shards;
mod sources;
mod start;
mod stats;
mod stepping;
mod tally;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::Ordering},
    time::Duration,
};

pub use self::{
    bad_samples::OnError,
    batches::Batches,
    builder::LoaderBuilder,
    indices::Indices,
    lead::Drawing,
    ledger::for_rank,
    mix::{Mix, MixBuilder},
    nodes::Partition,
    stats::Stats,
    tally::SourceStats,
};
use self::{
    epoch::Epoch,
    record::LoaderRecord,
    setup::{EpochPlan, Setup},
    start::Asked,
};
use crate::{
    Dataset, Error, LoaderState, Result, Warmed,
    policy::{
        order::{
            plan::Plan,
            share::{Remainder, Tail},
            stream::ENDLESS,
        },
        schedule::driver::Consumer,
    },
    read::NodeShare,
    sys::Lock,
    warm::{self, Stretch},
};

const MAX_WARMED: u64 = 1 << 32;

/// One rank's way through a dataset or a mixture, epoch by epoch or as an endless stream.
/// [`crate::Dataset::loader`] and [`Mix::loader`] build it.
///
/// A run that stops after a batch goes on from its saved [`state`](Self::state):
///
/// ```
/// # #[tokio::main] async fn main() -> tailcut::Result<()> {
/// # let [folder, files] = [(); 2].map(|()| tempfile::tempdir().unwrap());
/// # (0..10).for_each(|n| std::fs::write(files.path().join(format!("{n}.jpg")), "pixels").unwrap());
/// # let cache = tailcut::Cache::builder(folder.path()).open().await?;
/// # let data = cache.dataset(files.path()).open().await?;
/// let options = data.loader().seed(7).batch_size(6);
/// let mut loader = options.clone().build()?;
/// let first = loader.epoch(0).next().await.unwrap()?;
/// let saved = loader.state().to_json();
///
/// let state = tailcut::LoaderState::from_json(&saved)?;
/// let mut loader = options.resume(state).build()?;
/// let rest = loader.epoch(0).next().await.unwrap()?;
/// assert_eq!((data.len(), first.len(), rest.len()), (10, 6, 4));
/// # Ok(())
/// # }
/// ```
#[derive(derive_more::Debug)]
#[debug("Loader {{ dataset: {:?}, state: {:?}, .. }}", setup.sources.title(), self.state())]
pub struct Loader {
    setup: Arc<Setup>,
    record: Arc<Mutex<LoaderRecord>>,
}

impl Loader {
    /// Begins an epoch, or goes on with it if the loader was resumed there, and starts reading.
    /// An epoch that was under way ends.
    pub fn epoch(&mut self, epoch: u64) -> Batches {
        self.batches(epoch, self.setup.order.clone())
    }

    /// The same in an order of your own, as [`LoaderBuilder::order`] takes one.
    pub fn epoch_in_order(
        &mut self,
        epoch: u64,
        indices: impl IntoIterator<Item = u64>,
    ) -> Batches {
        self.batches(epoch, Some(indices.into_iter().collect()))
    }

    /// Begins the endless stream, and starts reading. `start` counts the samples that all ranks have
    /// consumed. Without one it begins where the state stood that the loader was resumed from, or at 0.
    ///
    /// A step of all ranks is the next `batch_size × world_size` positions, dealt out by stride. What
    /// is at each depends on neither, so a run may go on with another number of ranks.
    pub fn stream(&mut self, start: impl Into<Option<u64>>) -> Batches {
        self.begin(Asked::Stream(start.into()))
    }

    /// Begins an epoch whose samples are left in the cache for other processes to read. Unless it
    /// is to `resume`, it begins after its first `skip` samples, whatever state was loaded.
    #[doc(hidden)]
    pub fn indices(
        &mut self,
        epoch: u64,
        order: Option<Vec<u64>>,
        resume: bool,
        skip: u64,
        drawing: Option<Drawing>,
    ) -> Result<Indices> {
        self.record.locked().resuming &= resume;
        self.setup.sources.fetchers.iter().for_each(|fetcher| fetcher.unpin_all());
        let order = order.map(Into::into).or_else(|| self.setup.order.clone());
        let asked = Asked::Epoch { epoch, order, skip };
        Epoch::begin(&self.setup, &self.record, asked, Consumer::Sampler, drawing).map(Indices::new)
    }

    /// Samples that this rank serves in a whole epoch.
    pub fn samples(&self) -> u64 {
        self.setup.order(0, self.setup.order.clone(), Remainder::default()).len()
    }

    /// Where the loader stands, as of the last batch handed over.
    pub fn state(&self) -> LoaderState {
        let record = self.record.locked();
        record.flush_for_a_state();
        record.state.clone()
    }

    /// The same without waiting for the ledger, which a later call of that must do before this is saved.
    #[doc(hidden)]
    pub fn state_to_hold(&self) -> LoaderState {
        self.record.locked().state.clone()
    }

    /// What has happened in the latest epoch so far.
    pub fn stats(&self) -> Stats {
        let record = self.record.locked();
        let later = record.later_group_hits.load(Ordering::Relaxed);
        Stats { group_hits: record.stats.group_hits + later, ..record.stats }
    }

    /// The same for each source of a mixture, in the order in which they were added.
    pub fn sources(&self) -> Vec<SourceStats> {
        self.record.locked().tally.stats(&self.setup)
    }

    /// The epochs in the ledger that is being replayed.
    pub fn recorded_epochs(&self) -> Vec<u64> {
        self.setup.recording.iter().flat_map(BTreeMap::keys).copied().collect()
    }

    /// Adds to this rank's own compute in the step whose batch was handed over last.
    ///
    /// An all-reduce makes every rank's step last as long as the slowest's. Mark the time up to
    /// it, and [`Report`](crate::Report) can tell which rank the others were waiting for.
    pub fn mark_compute(&self, time: Duration) {
        let marked = &mut self.record.locked().marked;
        *marked = Some(marked.unwrap_or_default().saturating_add(time));
    }

    /// Enters a step of the latest pass, for a caller that makes the batches itself.
    #[doc(hidden)]
    pub fn stepped(&self, wait: Duration, busy: Duration) {
        self.record.locked().stepped(wait, busy);
    }

    /// Writes what the ledger has yet to be told of steps and reads.
    #[doc(hidden)]
    pub fn write_timings(&self) {
        self.record.locked().end_pass();
    }

    /// [`crate::Dataset::warm`] for just what this loader's node keeps: its share under
    /// [`Partition::Node`], which is all that it reads in epoch 0, and else the whole subset.
    /// For a mixture, that is all of each source that has weight.
    pub fn warm(&self) -> impl Future<Output = Result<Warmed>> + Send + use<> {
        self.warm_with(|_| {})
    }

    /// The same, telling `progress` how many of the dataset's samples have been dealt with or
    /// passed over.
    pub fn warm_with<P: Fn(u64) + Send + 'static>(
        &self,
        progress: P,
    ) -> impl Future<Output = Result<Warmed>> + Send + use<P> {
        warm::warm_all(self.kept(), progress)
    }

    /// Counts what is resident of those samples, and reads nothing from the store.
    pub fn residency(&self) -> impl Future<Output = Result<Warmed>> + Send + use<> {
        warm::residency_of_all(self.kept())
    }

    /// Reads this rank's part of the stream's next `positions` into the cache: from `start`, or else
    /// from where the loader stands. A full cache gives up the oldest of the stream's other samples.
    pub fn warm_stream(
        &self,
        start: Option<u64>,
        positions: u64,
    ) -> impl Future<Output = Result<Warmed>> + Send + use<> {
        let stretch = self.stretch(start, positions);
        async move { warm::warm_stretch(stretch?).await }
    }

    /// Counts what is resident of those, and reads nothing from the store.
    pub fn stream_residency(
        &self,
        start: Option<u64>,
        positions: u64,
    ) -> impl Future<Output = Result<Warmed>> + Send + use<> {
        let stretch = self.stretch(start, positions);
        async move { warm::residency_of_stretch(stretch?).await }
    }

    fn stretch(&self, start: Option<u64>, positions: u64) -> Result<Stretch<EpochPlan>> {
        let (setup, from) = (&self.setup, start.unwrap_or(self.record.locked().next_position()));
        setup.check_stream(&setup.sources)?;
        let mut order = setup.endless(Remainder { from, ..Remainder::default() });
        (order.items, order.share.tail) = (from.saturating_add(positions), Tail::Keep);
        if order.items > ENDLESS || order.len() > MAX_WARMED {
            return Err(Error::invalid(format_args!(
                "cannot warm {positions} positions from {from}: a rank takes up to 2^32 at a time, and a stream has 2^62"
            )));
        }
        let sources = setup.sources.datasets.clone();
        let rates: Vec<f64> = setup.sources.rates(from).collect();
        let mut rarest_first: Vec<usize> = (0..rates.len()).collect();
        rarest_first.sort_by(|&a, &b| rates[a].total_cmp(&rates[b]));
        Ok(Stretch { sources, plan: setup.plan(order, None, None), rarest_first })
    }

    /// Each dataset that is read, with the part of it that this node keeps if that is not all.
    fn kept(&self) -> Vec<(Dataset, Option<Arc<NodeShare>>)> {
        let (Setup { sources, node_shares, .. }, mut kept) = (&*self.setup, Vec::new());
        for source in (0..sources.all.len()).filter(|&it| sources.first_stage(it).is_some()) {
            let mut shares = match node_shares.is_empty() && !sources.is_whole(source) {
                true => nodes::shares(sources, source, (0, 1, 1)),
                false => node_shares.clone(),
            }
            .into_iter();
            let datasets = &sources.datasets[sources.all[source].datasets.clone()];
            kept.extend(datasets.iter().map(|data| (data.clone(), shares.next())));
        }
        kept
    }

    fn batches(&self, epoch: u64, order: Option<Arc<[u64]>>) -> Batches {
        self.begin(Asked::Epoch { epoch, order, skip: 0 })
    }

    fn begin(&self, asked: Asked) -> Batches {
        Batches::new(Epoch::begin(&self.setup, &self.record, asked, Consumer::Batches, None))
    }
}
