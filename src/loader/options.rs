//! A loader's options, and their checks.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::{OnError, ledger, nodes, sources::Sources};
use crate::{
    Error, LoaderState, OnLate, Partition, Result, Shuffle,
    api::{FirstChunks, units::check_share},
    format::stored::{
        digest::differ,
        ledger::RecordedRank,
        state::{MAX_LANES, MAX_WORLD_SIZE, Run, StreamTerms},
    },
    message::spelling::option,
    policy::{
        order::{
            blocks::Mixing,
            lanes::{DEFAULT_LANES, Lanes},
            share::{Share, Tail},
            stream::ENDLESS,
        },
        schedule::Window,
    },
    rank_from_env,
};

const MAX_WINDOW: u64 = 1 << 20;
const MAX_BATCH: usize = 1 << 24;

#[derive(Clone, Default)]
pub(super) struct Options {
    pub seed: u64,
    pub shard: Option<(u64, u64)>,
    pub batch_size: usize,
    pub shuffle: Shuffle,
    pub span: Option<u64>,
    pub lanes: Option<u64>,
    pub samples: Option<u64>,
    pub nodes: nodes::NodeOptions,
    pub eval: bool,
    pub drop_last: bool,
    pub window: Window,
    pub lookahead: Option<Duration>,
    pub on_late: Option<OnLate>,
    pub on_error: OnError,
    pub deadline: Option<Duration>,
    pub max_replace: f64,
    pub within_class: bool,
    pub labels: Option<Arc<[u64]>>,
    pub epochs: Option<u64>,
    pub subset: Option<Arc<[u64]>>,
    pub order: Option<Arc<[u64]>>,
    pub shard_order: bool,
    pub in_batches: bool,
    /// Each with the number of the dataset that it is of.
    pub first_chunks: Vec<(usize, FirstChunks)>,
    pub ledger: Option<PathBuf>,
    pub replay: Option<PathBuf>,
    pub states: Option<Vec<LoaderState>>,
}

impl Options {
    pub fn new(sources: &Sources) -> Self {
        let defaults = sources.datasets.iter().map(|data| data.substitution());
        Self {
            batch_size: 1,
            window: Window { samples: 4096, bytes: 256 << 20 },
            max_replace: defaults.clone().map(|it| it.max_replace).fold(1.0, f64::min),
            within_class: defaults.clone().any(|it| it.classes.is_some()),
            ..Self::default()
        }
    }

    pub fn check(&self, sources: &Sources) -> Result<()> {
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
        within("the number of lanes", self.lanes.unwrap_or(1), MAX_LANES)?;
        within("the number of samples", self.samples.unwrap_or(1), ENDLESS / 2)?;
        let of_blocks =
            [(self.span, "a span belongs", "span"), (self.lanes, "lanes belong", "lanes")];
        if let Some((_, what, name)) = of_blocks.into_iter().find(|(given, ..)| given.is_some())
            && self.shuffle != Shuffle::Blocks
        {
            return Err(Error::invalid(format_args!(
                "{what} to the block shuffle; give {}, or leave out {}",
                option("shuffle").choice("blocks"),
                option(name)
            )));
        }
        if self.is_a_stream(sources) {
            self.check_stream(sources)?;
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
        if self.eval && self.on_error == OnError::Replace {
            return Err(Error::invalid(format_args!(
                "evaluation never replaces a sample; leave out {} or {}",
                option("eval").on(),
                option("on_error").choice("replace")
            )));
        }
        if self.in_batches
            && (self.on_error == OnError::Replace || self.on_late == Some(OnLate::Replace))
        {
            return Err(Error::invalid(format_args!(
                "a batch stays whole, so none of it is replaced; leave out {} and {}",
                option("on_late").choice("replace"),
                option("on_error").choice("replace")
            )));
        }
        let all = sources.items.len();
        let count = self.subset.as_ref().map_or(all, |subset| subset.len() as u64);
        check_indices("the subset", self.subset.as_deref().unwrap_or_default(), all)?;
        check_indices("the order", self.order.as_deref().unwrap_or_default(), count)?;
        match &self.labels {
            Some(labels) if labels.len() as u64 != count => Err(Error::invalid(format_args!(
                "there are {} labels for {count} samples; give one for each",
                labels.len()
            ))),
            _ => Ok(()),
        }
    }

    /// Whether its epochs are stretches of a stream.
    fn is_a_stream(&self, sources: &Sources) -> bool {
        sources.is_a_mix() || self.lanes.or(self.samples).is_some()
    }

    /// Refuses what no stream can go with.
    pub fn check_stream(&self, sources: &Sources) -> Result<()> {
        let refuse = |why: String| Err(Error::invalid(why));
        if self.order.is_some() {
            return refuse(format!(
                "a stream has an order of its own; leave out {}",
                option("order")
            ));
        }
        if self.nodes.partition == Partition::Node {
            return refuse(format!(
                "a stream is the same on any number of nodes, so they cannot keep shares of it; leave out {}",
                option("partition")
            ));
        }
        match &self.subset {
            Some(_) if sources.is_a_mix() => refuse(
                "a mixture has no subset; make it of a subset of each source instead".to_owned(),
            ),
            Some(subset) if subset.is_empty() => refuse("a stream's subset is empty".to_owned()),
            _ if self.eval && sources.is_a_mix() && self.samples.is_none() => refuse(format!(
                "a mixture cannot serve each sample exactly once; evaluate on its sources one by one, or on so many of its positions with {}",
                option("samples")
            )),
            _ => Ok(()),
        }
    }

    /// For an epoch in the shuffle's order or in a `given` one, or for a stream.
    pub fn on_late(&self, given: bool, is_stream: bool) -> OnLate {
        let world_size = self.shard.map_or(1, |shard| shard.1);
        let launched = rank_from_env().ok().flatten().map_or(1, |shard| shard.1);
        let peers_may_share = launched > world_size || given && !self.shard_order && world_size > 1;
        match self.on_late {
            _ if self.eval || self.replay.is_some() => OnLate::Wait,
            Some(on_late) => on_late,
            None if is_stream || peers_may_share || self.shuffle == Shuffle::None && !given => {
                OnLate::Wait
            }
            None if self.in_batches => OnLate::Swap,
            None => OnLate::Replace,
        }
    }

    pub fn run(&self, sources: &Sources) -> Result<Run> {
        let (rank, world_size) = self.shard.unwrap_or((0, 1));
        let tail = match (self.eval, self.drop_last) {
            (true, _) => Tail::Keep,
            (_, true) => Tail::Drop(self.batch_size as u64),
            _ => Tail::Pad,
        };
        // Files have no neighbours to keep together, so for them this is a full shuffle. A mixture
        // of them has lanes all the same, as a later stage may bring shards.
        let mean = if sources.is_a_mix() {
            Some(sources.mean_for_lanes())
        } else {
            sources.mean_in_shards()
        };
        let mean = mean.filter(|_| self.shuffle == Shuffle::Blocks);
        let is_stream = self.is_a_stream(sources);
        let count = self.lanes.unwrap_or(DEFAULT_LANES);
        let lanes = mean.filter(|_| is_stream).map(|mean| Lanes::new(count, self.span, mean));
        let span = lanes.map(|lanes| lanes.span).or(self.span);
        let mixing = mean.map(|mean| Mixing::new(span, mean));
        let stream = is_stream.then(|| {
            Box::new(StreamTerms {
                samples: self.samples.unwrap_or(sources.items.len()),
                lanes: lanes.map(|lanes| lanes.count),
                stages: sources.marks(),
                numbering: sources.numbering(),
            })
        });
        let (fingerprint, share) = (sources.fingerprint(), Share { rank, world_size, tail });
        let shuffle = self.order.is_none().then_some(self.shuffle);
        let partition = self.nodes.sharing(&sources.fetchers[0], shuffle, share)?;
        let (seed, shuffle) = (self.seed, self.shuffle);
        Ok(Run { fingerprint, seed, shuffle, mixing, partition, stream, share })
    }

    pub fn recorded(&self, run: &Run, digest: &str) -> Result<Option<RecordedRank>> {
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
            let mixture = |run: &Run| run.stream.clone().map(|it| (it.stages, it.numbering));
            recorded.run.fingerprint == run.fingerprint
                && !differ(&recorded.digest, digest)
                && mixture(run).is_none_or(|ours| mixture(&recorded.run) == Some(ours))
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
        if !is_ours(&recorded) && run.stream.is_some() {
            return Err(refuse(
                "is of another stream; a replay takes the same sources, listed in the same order, and the same stages",
            ));
        }
        if !is_ours(&recorded) {
            return Err(refuse("is of another dataset, or samples were added or removed since"));
        }
        let is_unfit =
            |mixing: Mixing| mixing.piece == 0 || !(1..=MAX_WINDOW).contains(&mixing.span);
        let epoch_len = recorded.run.stream.as_ref().map_or(1, |terms| terms.samples);
        if !recorded.run.is_sound()
            || recorded.run.mixing.is_some_and(is_unfit)
            || !(1..=ENDLESS).contains(&epoch_len)
        {
            return Err(refuse("is damaged"));
        }
        Ok(Some(recorded))
    }
}

pub(super) fn check_indices(name: &str, indices: &[u64], count: u64) -> Result<()> {
    match indices.iter().find(|&&index| index >= count) {
        Some(index) => Err(Error::invalid(format_args!(
            "{name} names sample {index}, but there are only {count}, numbered from 0"
        ))),
        None => Ok(()),
    }
}
