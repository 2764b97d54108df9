//! Loader state, as JSON.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    policy::{
        order::{
            blocks::Mixing,
            partition::Sharing,
            progress::{EpochProgress, Turn},
            share::{Remainder, Share, Tail},
            stream::ENDLESS,
        },
        schedule::{allowance::Allowance, spacing::Displaced},
    },
};

pub(crate) const VERSION: u32 = 1;
pub(crate) const MAX_WORLD_SIZE: u64 = 1 << 24;
pub(crate) const MAX_LANES: u64 = 4096;

/// How an epoch's order is drawn.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Shuffle {
    /// One permutation of the whole dataset, from its length, the seed and the epoch.
    #[default]
    Full,
    /// Shards in shuffled order, mixed within a span, so that each rank reads mostly its own
    /// shards in large ranges. For data far larger than the cache.
    Blocks,
    /// Index order.
    None,
}

/// Everything that decides a rank's planned order, besides the epoch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    /// Of the dataset, and of the subset if there is one. Of a mixture, that of its first sources.
    pub fingerprint: String,
    pub seed: u64,
    pub shuffle: Shuffle,
    /// With the block shuffle alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mixing: Option<Mixing>,
    /// With a partition by node alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<Sharing>,
    /// Where epochs are stretches of a stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<Box<StreamTerms>>,
    #[serde(flatten)]
    pub share: Share,
}

/// What decides a stream, besides the seed and the shuffle.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StreamTerms {
    /// The positions of an epoch.
    pub samples: u64,
    /// With the block shuffle alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lanes: Option<u64>,
    pub stages: Vec<StageMark>,
    /// A digest of the sources in the order in which their items are numbered.
    pub numbering: String,
}

/// A stage's first position, and digests of the sources that have weight in it and of those weights.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StageMark(pub u64, pub String, pub String);

impl Run {
    /// Whether an order can be drawn from these settings, which were read from a file.
    pub fn is_sound(&self) -> bool {
        let Share { rank, world_size, tail } = self.share;
        rank < world_size
            && world_size <= MAX_WORLD_SIZE
            && tail != Tail::Drop(0)
            && self.partition.is_none_or(|sharing| sharing.fits(world_size))
            && self.lanes().is_none_or(|lanes| (1..=MAX_LANES).contains(&lanes))
    }

    pub fn lanes(&self) -> Option<u64> {
        self.stream.as_ref()?.lanes
    }

    /// The rank's turn at the order. The settings must be sound.
    pub fn turn(&self) -> Share {
        self.partition.map_or(self.share, |sharing| sharing.turn(self.share))
    }
}

/// Where in a run a rank stands.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub epoch: u64,
    /// The digest of the epoch's order if the user gave it, or the name of an endless stream's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<String>,
    /// That order's length, if it is the whole job's and is dealt out to the ranks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dealt: Option<u64>,
    #[serde(default, skip_serializing_if = "Remainder::is_whole")]
    pub rest: Remainder,
    #[serde(flatten)]
    pub progress: EpochProgress,
}

impl Standing {
    /// Whether it is in an endless stream, and not in an epoch.
    pub fn is_endless(&self) -> bool {
        self.dealt == Some(ENDLESS)
    }

    /// In an endless stream that owes nothing. Starts that are whole steps apart then have one `rest`,
    /// so that a ledger takes them for one run that was resumed.
    pub fn go_to(&mut self, position: u64, world_size: u64) {
        self.rest = Remainder { from: position % world_size, ..Remainder::default() };
        self.progress = EpochProgress { cursor: position / world_size, ..EpochProgress::default() };
    }

    /// The places of the order that a job of this size has consumed, if its ranks are in step.
    pub fn consumed(&self, world_size: u64) -> u64 {
        let dealt = self.progress.served().saturating_mul(world_size);
        self.rest.from.saturating_sub(self.rest.head.len() as u64).saturating_add(dealt)
    }

    /// The length of the order that the ranks share, where the loader has `items`. `None` if this
    /// rank has an order of its own.
    pub fn shared_len(&self, items: u64) -> Option<u64> {
        self.dealt.or(self.order.is_none().then_some(items))
    }
}

/// A loader's place in a run: small, and exact as of the last batch handed over.
///
/// Keep it with a checkpoint, as JSON or through serde in a self-describing format, and give it
/// to [`LoaderBuilder::resume`](crate::LoaderBuilder::resume).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoaderState {
    pub(crate) version: u32,
    #[serde(flatten)]
    pub(crate) run: Run,
    /// Tells the dataset from another whose samples have the same names. Empty where unknown.
    #[serde(default)]
    pub(crate) digest: String,
    /// Whether the rank keeps the planned order, so that its place is every rank's.
    pub(crate) exact: bool,
    /// `None` before the first epoch.
    pub(crate) standing: Option<Standing>,
    #[serde(flatten)]
    pub(crate) allowance: Allowance,
    #[serde(default, skip_serializing_if = "Displaced::is_empty")]
    pub(crate) displaced: Displaced,
}

impl LoaderState {
    /// The epoch to go on with. If it was finished, going on with it yields nothing.
    pub fn epoch(&self) -> u64 {
        self.standing.as_ref().map_or(0, |standing| standing.epoch)
    }

    /// The rank whose state this is.
    pub fn rank(&self) -> u64 {
        self.run.share.rank
    }

    /// Samples that this rank has served in that epoch.
    pub fn served(&self) -> u64 {
        self.standing
            .as_ref()
            .map_or(0, |s| s.progress.cursor.saturating_sub(s.progress.late.len() as u64))
    }

    /// In a [`stream`](crate::Loader::stream), the samples that all ranks have consumed.
    pub fn consumed(&self) -> Option<u64> {
        let standing = self.standing.as_ref().filter(|standing| standing.is_endless());
        standing.map(|standing| standing.consumed(self.run.share.world_size))
    }

    /// Samples that this rank has replaced in the whole run.
    pub fn replaced(&self) -> u64 {
        self.allowance.replaced
    }

    pub(crate) fn is_overtaken(&self, position: u64) -> bool {
        self.standing.as_ref().is_some_and(|standing| position < standing.progress.cursor)
    }

    /// Takes a turn, and returns the positions that it overtook.
    pub(crate) fn advance(&mut self, turn: Turn) -> Range<u64> {
        self.allowance.replaced += u64::from(turn.stand_in.is_some());
        self.displaced.advance(self.is_overtaken(turn.position));
        // In the exact order a stand-in follows from its position, and the state is every rank's.
        let turn = Turn { stand_in: turn.stand_in.filter(|_| !self.exact), ..turn };
        self.standing.as_mut().map_or(0..0, |standing| standing.progress.advance(turn))
    }

    /// The state as one line of JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Reads what [`to_json`](Self::to_json) wrote.
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged =
            |error| Error::corrupt(format_args!("this is not a tailcut loader state: {error}"));
        check_version(serde_json::from_str::<Versioned>(text).map_err(damaged)?.version)?;
        serde_json::from_str(text).map_err(damaged)
    }
}

pub(crate) fn check_version(version: u32) -> Result<()> {
    if version == VERSION {
        return Ok(());
    }
    Err(Error::corrupt(format_args!(
        "the loader state has version {version}, and this tailcut reads version {VERSION}; upgrade tailcut"
    )))
}
