//! Epochs: a rank's order, read ahead, and swapped or replaced where it is late.

mod batches;
mod builder;
mod epoch;
mod indices;
mod lead;
mod ledger;
mod ledger_writer;
mod nodes;
mod options;
mod reader;
mod record;
mod resume;
mod setup;
mod shards;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::Ordering},
    time::Duration,
};

pub use self::{
    batches::Batches, builder::LoaderBuilder, indices::Indices, lead::Drawing, ledger::for_rank,
    nodes::Partition, record::Stats,
};
use self::{epoch::Epoch, record::LoaderRecord, setup::Setup};
use crate::{
    LoaderState, Result, Warmed,
    policy::{
        order::{partition::NodeAssignment, plan::Plan, share::Remainder},
        schedule::driver::Consumer,
    },
    read::NodeShare,
    sys::Lock,
    warm,
};

/// One rank's way through a dataset, epoch by epoch. [`crate::Dataset::loader`] builds it.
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
#[debug("Loader {{ dataset: {:?}, state: {:?}, .. }}", setup.data, self.state())]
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
        self.setup.data.fetcher().unpin_all();
        let order = order.map(Into::into).or_else(|| self.setup.order.clone());
        Epoch::begin(&self.setup, &self.record, epoch, order, skip, Consumer::Sampler, drawing)
            .map(Indices::new)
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

    /// What has happened in the latest epoch so far.
    pub fn stats(&self) -> Stats {
        let record = self.record.locked();
        let later = record.later_group_hits.load(Ordering::Relaxed);
        Stats { group_hits: record.stats.group_hits + later, ..record.stats }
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
    pub fn warm(&self) -> impl Future<Output = Result<Warmed>> + Send + use<> {
        self.warm_with(|_| {})
    }

    /// The same, telling `progress` how many of the dataset's samples have been dealt with or
    /// passed over.
    pub fn warm_with<P: Fn(u64) + Send + 'static>(
        &self,
        progress: P,
    ) -> impl Future<Output = Result<Warmed>> + Send + use<P> {
        warm::warm(self.setup.data.clone(), self.kept(), progress)
    }

    /// Counts what is resident of those samples, and reads nothing from the store.
    pub fn residency(&self) -> impl Future<Output = Result<Warmed>> + Send + use<> {
        warm::residency(self.setup.data.clone(), self.kept())
    }

    fn kept(&self) -> Option<Arc<NodeShare>> {
        let setup = &self.setup;
        let whole =
            |subset| NodeShare::new(NodeAssignment::new(setup.count, 1, 1), 0, Some(subset));
        setup.node_share.clone().or_else(|| setup.items.subset.as_deref().map(whole))
    }

    fn batches(&self, epoch: u64, order: Option<Arc<[u64]>>) -> Batches {
        Batches::new(Epoch::begin(
            &self.setup,
            &self.record,
            epoch,
            order,
            0,
            Consumer::Batches,
            None,
        ))
    }
}
