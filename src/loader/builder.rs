//! The setters of a loader's options.

use std::{
    marker::PhantomData,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{Loader, options::Options, record::LoaderRecord, setup::Setup, sources::Sources};
use crate::{
    Dataset, Error, LoaderState, OnError, OnLate, Partition, Result, Shuffle,
    policy::order::{nest::Nest, stream::ENDLESS},
};

/// The options of a [`Loader`], or of a [`blocking::Loader`](crate::blocking::Loader).
#[must_use]
pub struct LoaderBuilder<L = Loader> {
    sources: Arc<Sources>,
    options: Options,
    builds: PhantomData<fn() -> L>,
}

impl Dataset {
    /// Starts to build a loader, which serves epochs of this dataset in batches.
    pub fn loader(&self) -> LoaderBuilder {
        LoaderBuilder::new(self.clone())
    }
}

impl<L> Clone for LoaderBuilder<L> {
    fn clone(&self) -> Self {
        Self { sources: self.sources.clone(), options: self.options.clone(), builds: PhantomData }
    }
}

impl<L> LoaderBuilder<L> {
    pub(crate) fn new(data: Dataset) -> Self {
        let whole = Nest::Dataset(0, data.len());
        Self::of(Arc::new(Sources::of(vec![data], whole)))
    }

    pub(crate) fn nested(datasets: Vec<Dataset>, nest: Nest) -> Result<Self> {
        let lengths: Vec<u64> = datasets.iter().map(Dataset::len).collect();
        match nest.is_sound(&lengths) && !datasets.is_empty() && nest.len() < ENDLESS {
            true => Ok(Self::of(Arc::new(Sources::of(datasets, nest)))),
            false => Err(Error::invalid("a subset names a sample that its dataset does not have")),
        }
    }

    /// Takes each epoch's order as batches, with `u64::MAX` after each. A batch moves whole, and
    /// is never replaced.
    #[doc(hidden)]
    pub fn in_batches(self, in_batches: bool) -> Self {
        self.with(|options| options.in_batches = in_batches)
    }

    /// For indices whose readers open the samples as files: of a large one, which they may want
    /// only a part of, just the first chunk is read ahead.
    #[doc(hidden)]
    pub async fn opening_files(mut self) -> Result<Self> {
        for (number, data) in self.sources.datasets.iter().enumerate() {
            self.options.first_chunks.extend(data.first_chunks().await?.map(|it| (number, it)));
        }
        Ok(self)
    }

    pub(super) fn of(sources: Arc<Sources>) -> Self {
        Self { options: Options::new(&sources), sources, builds: PhantomData }
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    /// The seed of the shuffle and of the stand-ins, the same on every rank. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        self.with(|options| options.seed = seed)
    }

    /// Serves every `world_size`th sample, from the `rank`th on. [`rank_from_env`](crate::rank_from_env)
    /// finds the two.
    pub fn shard(self, rank: u64, world_size: u64) -> Self {
        self.with(|options| options.shard = Some((rank, world_size)))
    }

    /// Samples in a batch. The default is 1.
    pub fn batch_size(self, samples: usize) -> Self {
        self.with(|options| options.batch_size = samples)
    }

    /// The default is a full shuffle.
    pub fn shuffle(self, shuffle: Shuffle) -> Self {
        self.with(|options| options.shuffle = shuffle)
    }

    /// The samples that [`Shuffle::Blocks`] mixes at a time. The default is about 96 MiB of them,
    /// and at most 32,768. The window grows to hold two spans. With [`lanes`](Self::lanes) it is
    /// each lane's, and by default they hold about 256 MiB together.
    pub fn span(self, samples: u64) -> Self {
        self.with(|options| options.span = Some(samples))
    }

    /// Lays [`Shuffle::Blocks`] out for this many readers, so that its order does not depend on the
    /// world size. A world size that divides it reads in large ranges. A stream has 64 by default.
    pub fn lanes(self, lanes: u64) -> Self {
        self.with(|options| options.lanes = Some(lanes))
    }

    /// Makes each epoch the next so many positions of the [`stream`](Loader::stream), over all
    /// ranks. For a [`Mix`](crate::Mix) the default is the sum of its sources' lengths.
    pub fn samples(self, positions: u64) -> Self {
        self.with(|options| options.samples = Some(positions))
    }

    /// With [`Partition::Node`], each node keeps the same share of the data across epochs. It
    /// takes a full shuffle.
    pub fn partition(self, partition: Partition) -> Self {
        self.with(|options| options.nodes.partition = partition)
    }

    /// The part of its share that a node swaps for other nodes' samples, in each epoch after
    /// epoch 0. The default is 0.1.
    pub fn exchange(self, share: f64) -> Self {
        self.with(|options| options.nodes.exchange = Some(share))
    }

    /// How many ranks in a row are on one node. The default is what torchrun, MPI or Slurm says of
    /// a job of this world size, or else 1.
    pub fn ranks_per_node(self, ranks: u64) -> Self {
        self.with(|options| options.nodes.ranks_per_node = Some(ranks))
    }

    /// Never pads, swaps or replaces, so the ranks together serve each sample exactly once, and
    /// some may serve one fewer than others.
    pub fn eval(self, eval: bool) -> Self {
        self.with(|options| options.eval = eval)
    }

    /// Cuts every rank to the same number of whole batches, in place of padding.
    pub fn drop_last(self, drop_last: bool) -> Self {
        self.with(|options| options.drop_last = drop_last)
    }

    /// The most samples that are read ahead into memory, and the most that late ones may add to that. The
    /// default is 4,096.
    pub fn window(self, samples: u64) -> Self {
        self.with(|options| options.window.samples = samples)
    }

    /// The same two bounds in bytes. The default is 256 MiB. One sample always fits.
    pub fn window_bytes(self, bytes: u64) -> Self {
        self.with(|options| options.window.bytes = bytes)
    }

    /// How far beyond the window samples are read onto the disk, in the training's time, so that a
    /// stall of the store is not felt. The default is two minutes, and zero turns it off.
    ///
    /// In a cache that cannot hold all the data, this takes from a twentieth to a quarter of the
    /// room, or up to half once it is given.
    pub fn lookahead(self, time: Duration) -> Self {
        self.with(|options| options.lookahead = Some(time))
    }

    /// The default is [`OnLate::Replace`]. It is [`OnLate::Wait`] in a stream, with lanes, without a
    /// shuffle, and wherever
    /// another rank may need the same order: if the launcher started more ranks than the world size,
    /// or if there are several and the [`order`](Self::order) is given and not sharded.
    pub fn on_late(self, on_late: OnLate) -> Self {
        self.with(|options| options.on_late = Some(on_late))
    }

    /// For a sample that is missing or damaged. The default is [`OnError::Raise`].
    pub fn on_error(self, on_error: OnError) -> Self {
        self.with(|options| options.on_error = on_error)
    }

    /// The age at which a read is late. The default is five times the median latency of reads of
    /// that size, at least 100 ms, and longer while the link is full.
    pub fn deadline(self, deadline: Duration) -> Self {
        self.with(|options| options.deadline = Some(deadline))
    }

    /// The share of this rank's planned samples that may be replaced. The default is the
    /// dataset's, 0.0001.
    pub fn max_replace(self, share: f64) -> Self {
        self.with(|options| options.max_replace = share)
    }

    /// Draws stand-ins from the late sample's class: its label, or else its top folder.
    pub fn replace_within_class(self, within: bool) -> Self {
        self.with(|options| options.within_class = within)
    }

    /// Each sample's class, in index order or, with a [`subset`](Self::subset), in the subset's.
    pub fn labels(self, labels: impl IntoIterator<Item = u64>) -> Self {
        self.with(|options| options.labels = Some(labels.into_iter().collect()))
    }

    /// Declares how many epochs the run has. The allowance is then the whole run's from the
    /// start, and nothing is read ahead past the last epoch.
    pub fn epochs(self, epochs: u64) -> Self {
        self.with(|options| options.epochs = Some(epochs))
    }

    /// Shuffles, shards and draws stand-ins from these samples alone, as for a training split.
    /// Orders, labels and the ledger then number samples by their place in the subset.
    pub fn subset(self, indices: impl IntoIterator<Item = u64>) -> Self {
        self.with(|options| options.subset = Some(indices.into_iter().collect()))
    }

    /// Serves these samples in this order in every epoch, on this rank alone, repeats included.
    /// Stand-ins are drawn from among them. [`Loader::epoch_in_order`] sets one epoch's order.
    pub fn order(self, indices: impl IntoIterator<Item = u64>) -> Self {
        self.with(|options| options.order = Some(indices.into_iter().collect()))
    }

    /// Takes a given order as the whole job's, the same on every rank, and deals it out by stride
    /// as a shuffle is. A resume may then change the world size.
    pub fn shard_order(self, shard_order: bool) -> Self {
        self.with(|options| options.shard_order = shard_order)
    }

    /// Appends every swap and replacement to this file, and the timings that a
    /// [`Report`](crate::Report) reads. `{rank}` in the path stands for the rank.
    pub fn ledger(self, path: impl Into<PathBuf>) -> Self {
        self.with(|options| options.ledger = Some(path.into()))
    }

    /// Serves what this ledger recorded, in that order, waiting for whatever is late. The seed,
    /// the shuffle and the world size are the ledger's.
    pub fn replay(self, ledger: impl Into<PathBuf>) -> Self {
        self.with(|options| options.replay = Some(ledger.into()))
    }

    /// Goes on from this rank's saved state: begin with [`LoaderState::epoch`], or with a stream
    /// that has no start. In a stream that waits, any one rank's state does for any world size.
    pub fn resume(self, state: LoaderState) -> Self {
        self.resume_all([state])
    }

    /// Goes on from the states of all ranks of a job, which may have had another world size.
    pub fn resume_all(self, states: impl IntoIterator<Item = LoaderState>) -> Self {
        self.with(|options| options.states = Some(states.into_iter().collect()))
    }

    pub(crate) fn build_loader(self) -> Result<Loader> {
        let setup = Arc::new(Setup::new(self.sources, self.options)?);
        let record = Mutex::new(LoaderRecord::new(&setup)?);
        Ok(Loader { setup, record: Arc::new(record) })
    }
}

impl LoaderBuilder {
    /// Checks the options. Nothing is read until an epoch is begun.
    pub fn build(self) -> Result<Loader> {
        self.build_loader()
    }
}
