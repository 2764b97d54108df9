//! A loader's options, and their checks.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::{ledger, nodes};
use crate::{
    Dataset, Error, LoaderState, OnLate, Result, Shuffle,
    api::units::check_share,
    format::stored::{
        digest::differ,
        ledger::RecordedRank,
        state::{MAX_WORLD_SIZE, Run},
    },
    message::spelling::option,
    policy::{
        order::{
            blocks::Mixing,
            share::{Share, Tail},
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
    pub nodes: nodes::NodeOptions,
    pub eval: bool,
    pub drop_last: bool,
    pub window: Window,
    pub lookahead: Option<Duration>,
    pub on_late: Option<OnLate>,
    pub deadline: Option<Duration>,
    pub max_replace: f64,
    pub within_class: bool,
    pub labels: Option<Arc<[u64]>>,
    pub epochs: Option<u64>,
    pub subset: Option<Arc<[u64]>>,
    pub order: Option<Arc<[u64]>>,
    pub shard_order: bool,
    pub ledger: Option<PathBuf>,
    pub replay: Option<PathBuf>,
    pub states: Option<Vec<LoaderState>>,
}

impl Options {
    pub fn new(data: &Dataset) -> Self {
        Self {
            batch_size: 1,
            window: Window { samples: 4096, bytes: 256 << 20 },
            max_replace: data.substitution().max_replace,
            within_class: data.substitution().classes.is_some(),
            ..Self::default()
        }
    }

    pub fn check(&self, data: &Dataset) -> Result<()> {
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
        let count = self.subset.as_ref().map_or(data.len(), |subset| subset.len() as u64);
        check_indices("the subset", self.subset.as_deref().unwrap_or_default(), data.len())?;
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
    pub fn on_late(&self, given: bool) -> OnLate {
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

    pub fn run(&self, data: &Dataset) -> Result<Run> {
        let (rank, world_size) = self.shard.unwrap_or((0, 1));
        let tail = match (self.eval, self.drop_last) {
            (true, _) => Tail::Keep,
            (_, true) => Tail::Drop(self.batch_size as u64),
            _ => Tail::Pad,
        };
        // Files have no neighbours to keep together, so for them this is a full shuffle.
        let mean =
            data.fetcher().manifest.mean_in_shards().filter(|_| self.shuffle == Shuffle::Blocks);
        let mixing = mean.map(|mean| Mixing::new(self.span, mean));
        let whole = data.fingerprint();
        let fingerprint =
            self.subset.as_deref().map(|subset| digest(&whole, subset)).unwrap_or(whole);
        let share = Share { rank, world_size, tail };
        let shuffle = self.order.is_none().then_some(self.shuffle);
        let partition = self.nodes.sharing(data.fetcher(), shuffle, share)?;
        Ok(Run { fingerprint, seed: self.seed, shuffle: self.shuffle, mixing, partition, share })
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
        let is_unfit =
            |mixing: Mixing| mixing.piece == 0 || !(1..=MAX_WINDOW).contains(&mixing.span);
        if !recorded.run.is_sound() || recorded.run.mixing.is_some_and(is_unfit) {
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

pub(super) fn digest(prefix: &str, indices: &[u64]) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(prefix.as_bytes());
    for chunk in indices.chunks(4096) {
        hasher.update(&chunk.iter().flat_map(|index| index.to_le_bytes()).collect::<Vec<_>>());
    }
    hasher.finalize().to_hex().to_string()
}
