//! A loader's options.

use std::{
    marker::PhantomData,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    Loader,
    ledger::{self, LedgerFile},
    nodes,
    record::{LoaderRecord, Stats},
    resume::resume,
    setup::{Setup, check_indices, digest},
    shards,
};
use crate::{
    Dataset, Error, LoaderState, OnLate, Partition, Result, Shuffle,
    api::{stand_ins::Classes, units::check_share},
    format::stored::{
        digest::differ,
        ledger::RecordedRank,
        state::{self, MAX_WORLD_SIZE, Run},
    },
    message::spelling::option,
    policy::{
        order::{
            blocks::Mixing,
            plan::Items,
            rank::Shuffling,
            share::{Share, Tail},
        },
        schedule::{Window, ahead::Carried, allowance::Allowance, pace::Pace, spacing::Displaced},
    },
    rank_from_env,
    source::local_path,
};

const MAX_WINDOW: u64 = 1 << 20;
const MAX_BATCH: usize = 1 << 24;

#[derive(Clone)]
struct Options {
    data: Dataset,
    seed: u64,
    shard: Option<(u64, u64)>,
    batch_size: usize,
    shuffle: Shuffle,
    span: Option<u64>,
    nodes: nodes::Options,
    eval: bool,
    drop_last: bool,
    window: Window,
    on_late: Option<OnLate>,
    deadline: Option<Duration>,
    max_replace: f64,
    within_class: bool,
    labels: Option<Arc<[u64]>>,
    epochs: Option<u64>,
    subset: Option<Arc<[u64]>>,
    order: Option<Arc<[u64]>>,
    shard_order: bool,
    ledger: Option<PathBuf>,
    replay: Option<PathBuf>,
    states: Option<Vec<LoaderState>>,
}

/// The options of a [`Loader`], or of a [`blocking::Loader`](crate::blocking::Loader).
#[must_use]
pub struct LoaderBuilder<L = Loader> {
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
        Self { options: self.options.clone(), builds: PhantomData }
    }
}

impl<L> LoaderBuilder<L> {
    pub(crate) fn new(data: Dataset) -> Self {
        let options = Options {
            seed: 0,
            shard: None,
            batch_size: 1,
            shuffle: Shuffle::Full,
            span: None,
            nodes: nodes::Options::default(),
            eval: false,
            drop_last: false,
            window: Window { samples: 4096, bytes: 256 << 20 },
            on_late: None,
            deadline: None,
            max_replace: data.substitution().max_replace,
            within_class: data.substitution().classes.is_some(),
            labels: None,
            epochs: None,
            subset: None,
            order: None,
            shard_order: false,
            ledger: None,
            replay: None,
            states: None,
            data,
        };
        Self { options, builds: PhantomData }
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
    /// and at most 32,768. The window grows to hold two spans.
    pub fn span(self, samples: u64) -> Self {
        self.with(|options| options.span = Some(samples))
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

    /// The most samples that are read ahead, and the most that late ones may add to that. The
    /// default is 4,096.
    pub fn window(self, samples: u64) -> Self {
        self.with(|options| options.window.samples = samples)
    }

    /// The same two bounds in bytes. The default is 256 MiB. One sample always fits.
    pub fn window_bytes(self, bytes: u64) -> Self {
        self.with(|options| options.window.bytes = bytes)
    }

    /// The default is [`OnLate::Replace`]. It is [`OnLate::Wait`] without a shuffle, and wherever
    /// another rank may need the same order: if the launcher started more ranks than the world size,
    /// or if there are several and the [`order`](Self::order) is given and not sharded.
    pub fn on_late(self, on_late: OnLate) -> Self {
        self.with(|options| options.on_late = Some(on_late))
    }

    /// The age at which a read is late. The default is five times the median latency of reads of
    /// that size, and at least 100 ms.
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

    /// Goes on from this rank's saved state: begin with [`LoaderState::epoch`].
    pub fn resume(self, state: LoaderState) -> Self {
        self.resume_all([state])
    }

    /// Goes on from the states of all ranks of a job, which may have had another world size.
    pub fn resume_all(self, states: impl IntoIterator<Item = LoaderState>) -> Self {
        self.with(|options| options.states = Some(states.into_iter().collect()))
    }

    pub(crate) fn build_loader(self) -> Result<Loader> {
        let mut options = self.options;
        options.check()?;
        for path in [&mut options.ledger, &mut options.replay].into_iter().flatten() {
            *path = local_path(&*path)?;
        }
        let items = Items { subset: options.subset.clone() };
        let count = items.len(options.data.len());
        let (mut run, digest) = (options.run()?, options.data.fetcher().manifest.digest());
        let replay = options.recorded(&run, &digest)?.map(|recorded| {
            run = recorded.run;
            recorded.epochs
        });
        let on_late = (options.on_late(false), options.on_late(true));
        let fresh = LoaderState {
            version: state::VERSION,
            run: run.clone(),
            digest,
            exact: true,
            standing: None,
            allowance: Allowance::default(),
            displaced: Displaced::default(),
        };
        let record = LoaderRecord {
            state: match &options.states {
                Some(states) => resume(states, fresh, count)?,
                None => fresh,
            },
            resuming: options.states.is_some(),
            generation: 0,
            ledger: options
                .ledger
                .map(|path| LedgerFile::open(&path, run.share.rank, options.labels.clone()))
                .transpose()?,
            stats: Stats::default(),
            hedges_before: 0,
            later_group_hits: Arc::default(),
            marked: None,
            carried: Arc::new(Mutex::new(Carried::new(0))),
            pace: Pace::default(),
        };
        let Options {
            data,
            order,
            shard_order,
            batch_size,
            window,
            deadline,
            max_replace,
            within_class,
            labels,
            epochs,
            ..
        } = options;
        let classes = within_class.then(|| labels.map_or(Classes::TopFolder, Classes::Labels));
        let verdict = Arc::default();
        let step = window.step(data.fetcher().manifest.mean_in_shards(), run.mixing);
        let shuffling = match (run.partition, run.mixing, run.shuffle) {
            (Some(sharing), ..) => Shuffling::Nodes(sharing),
            (_, Some(mixing), _) => {
                Shuffling::Blocks(Arc::new(shards::of(data.fetcher(), &items)), mixing)
            }
            (.., Shuffle::None) => Shuffling::None,
            _ => Shuffling::Full,
        };
        let node_share = nodes::use_share(&data, &run, &items);
        if run.shuffle == Shuffle::Full || order.is_some() {
            let nodes = run.partition.map_or(1, |sharing| sharing.node(run.share).1);
            shards::warn_of_refetching(&data, nodes);
        }
        let setup = Setup {
            data,
            items,
            count,
            run,
            order,
            shard_order,
            batch_size,
            window: window.holding(step),
            step,
            shuffling,
            node_share,
            on_late,
            deadline,
            max_replace,
            classes,
            epochs,
            replay,
            verdict,
        };
        Ok(Loader { setup: Arc::new(setup), record: Arc::new(Mutex::new(record)) })
    }
}

impl LoaderBuilder {
    /// Checks the options. Nothing is read until an epoch is begun.
    pub fn build(self) -> Result<Loader> {
        self.build_loader()
    }
}

impl Options {
    fn check(&self) -> Result<()> {
        let within = |name: &str, value: u64, most: u64| match value {
            1.. if value <= most => Ok(()),
            _ => {
                Err(Error::invalid(format_args!("{name} is {value}, but must be from 1 to {most}")))
            }
        };
        let (rank, world_size) = self.shard.unwrap_or((0, 1));
        within("the world size", world_size, MAX_WORLD_SIZE)?;
        if rank >= world_size {
            return Err(Error::invalid(format_args!(
                "rank {rank} is beyond the world size {world_size}; ranks go from 0 to {}",
                world_size - 1
            )));
        }
        within("the batch size", self.batch_size as u64, MAX_BATCH as u64)?;
        within("the window", self.window.samples, MAX_WINDOW)?;
        within("the span", self.span.unwrap_or(1), MAX_WINDOW)?;
        if self.span.is_some() && self.shuffle != Shuffle::Blocks {
            return Err(Error::invalid(format_args!(
                "a span belongs to the block shuffle; give {}, or leave out {}",
                option("shuffle").choice("blocks"),
                option("span")
            )));
        }
        within("the number of epochs", self.epochs.unwrap_or(1), u32::MAX.into())?;
        check_share("max_replace", self.max_replace)?;
        if self.eval && self.drop_last {
            return Err(Error::invalid(format_args!(
                "evaluation serves every sample, so it cannot drop the last ones; leave out {} or {}",
                option("eval").on(),
                option("drop_last").on()
            )));
        }
        let count = self.subset.as_ref().map_or(self.data.len(), |subset| subset.len() as u64);
        check_indices("the subset", self.subset.as_deref().unwrap_or_default(), self.data.len())?;
        check_indices("the order", self.order.as_deref().unwrap_or_default(), count)?;
        match &self.labels {
            Some(labels) if labels.len() as u64 != count => Err(Error::invalid(format_args!(
                "there are {} labels for {count} samples; give one for each",
                labels.len()
            ))),
            _ => Ok(()),
        }
    }

    /// For an epoch in the shuffle's order, or in a `given` one.
    fn on_late(&self, given: bool) -> OnLate {
        let world_size = self.shard.map_or(1, |shard| shard.1);
        let launched = rank_from_env().ok().flatten().map_or(1, |shard| shard.1);
        let peers_may_share = launched > world_size || given && !self.shard_order && world_size > 1;
        match self.on_late {
            _ if self.eval || self.replay.is_some() => OnLate::Wait,
            Some(on_late) => on_late,
            None if peers_may_share || self.shuffle == Shuffle::None && !given => OnLate::Wait,
            None => OnLate::Replace,
        }
    }

    fn run(&self) -> Result<Run> {
        let (rank, world_size) = self.shard.unwrap_or((0, 1));
        let tail = match (self.eval, self.drop_last) {
            (true, _) => Tail::Keep,
            (_, true) => Tail::Drop(self.batch_size as u64),
            _ => Tail::Pad,
        };
        // Files have no neighbours to keep together, so for them this is a full shuffle.
        let mean = self
            .data
            .fetcher()
            .manifest
            .mean_in_shards()
            .filter(|_| self.shuffle == Shuffle::Blocks);
        let mixing = mean.map(|mean| Mixing::new(self.span, mean));
        let whole = self.data.fingerprint();
        let fingerprint =
            self.subset.as_deref().map(|subset| digest(&whole, subset)).unwrap_or(whole);
        let share = Share { rank, world_size, tail };
        let shuffle = self.order.is_none().then_some(self.shuffle);
        let partition = self.nodes.sharing(self.data.fetcher(), shuffle, share)?;
        Ok(Run { fingerprint, seed: self.seed, shuffle: self.shuffle, mixing, partition, share })
    }

    fn recorded(&self, run: &Run, digest: &str) -> Result<Option<RecordedRank>> {
        let Some(path) = self.replay.as_ref().map(|path| ledger::for_rank(path, run.share.rank))
        else {
            return Ok(None);
        };
        let refuse =
            |why: &str| Error::invalid(format_args!("the ledger {} {why}", path.display()));
        let mut ranks = ledger::read(&path)?.ranks;
        let Share { rank, world_size, .. } = run.share;
        let mut runs = match self.shard {
            _ if ranks.is_empty() => return Err(refuse("is empty")),
            None if ranks.len() > 1 => {
                return Err(refuse("has several ranks; say which to replay"));
            }
            None => ranks.into_values().next().unwrap_or_default(),
            Some(_) => ranks.remove(&rank).unwrap_or_default(),
        };
        runs.retain(|recorded| self.shard.is_none() || recorded.run.share.world_size == world_size);
        // The latest of this dataset, and an evaluation only if one is asked for or there is no other.
        let is_eval = |recorded: &RecordedRank| recorded.run.share.tail == Tail::Keep;
        let is_ours = |recorded: &RecordedRank| {
            recorded.run.fingerprint == run.fingerprint && !differ(&recorded.digest, digest)
        };
        let fit = |recorded: &RecordedRank| (is_ours(recorded), is_eval(recorded) == self.eval);
        let recorded = runs
            .into_iter()
            .max_by_key(fit)
            .ok_or_else(|| refuse(&format!("has no rank {rank} of {world_size}")))?;
        if self.eval && !is_eval(&recorded) {
            return Err(refuse(
                "is of a training run, and evaluation never swaps or replaces; leave out one of the two",
            ));
        }
        if !is_ours(&recorded) {
            return Err(refuse("is of another dataset, or samples were added or removed since"));
        }
        if !recorded.run.is_sound()
            || recorded
                .run
                .mixing
                .is_some_and(|mixing| mixing.piece == 0 || !(1..=MAX_WINDOW).contains(&mixing.span))
        {
            return Err(refuse("is damaged"));
        }
        Ok(Some(recorded))
    }
}
