//! A loader's settings, once they are checked.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    Dataset, Error, OnLate, Result,
    api::stand_ins::Classes,
    format::stored::{ledger::RecordedEpoch, state::Run},
    policy::{
        order::{
            plan::{Items, Subset},
            rank::{Order, RankOrder, Shuffling},
            share::{Remainder, Share, Tail},
        },
        schedule::{
            Window,
            replay::{Replayed, Script},
        },
    },
    read::NodeShare,
};

pub(super) type EpochPlan = Replayed<Subset<RankOrder>>;

/// What does not change over a loader's life.
pub(super) struct Setup {
    pub data: Dataset,
    pub items: Items,
    /// The number of items.
    pub count: u64,
    pub run: Run,
    pub order: Option<Arc<[u64]>>,
    /// A given order is the whole job's.
    pub shard_order: bool,
    pub batch_size: usize,
    pub window: Window,
    /// How much of the window is filled at a time.
    pub step: Window,
    pub shuffling: Shuffling,
    /// With a partition by node alone.
    pub node_share: Option<Arc<NodeShare>>,
    /// For an epoch in the shuffle's order, and for one in a given order.
    pub on_late: (OnLate, OnLate),
    pub deadline: Option<Duration>,
    pub max_replace: f64,
    pub classes: Option<Classes>,
    pub epochs: Option<u64>,
    pub replay: Option<BTreeMap<u64, RecordedEpoch>>,
    /// What became of a replaced sample's read, if it proved to be more than late.
    pub verdict: Arc<Mutex<Option<Error>>>,
}

impl Setup {
    /// In the `given` order, or else the shuffle's.
    pub fn order(&self, epoch: u64, given: Option<Arc<[u64]>>, rest: Remainder) -> RankOrder {
        let Run { seed, share, .. } = self.run;
        let Some(order) = given else {
            return RankOrder::of_epoch(&self.shuffling, self.count, [seed, epoch], share, rest);
        };
        let tail = if share.tail == Tail::Pad { Tail::Keep } else { share.tail };
        let share =
            if self.shard_order { self.run.turn() } else { Share { rank: 0, world_size: 1, tail } };
        RankOrder { items: order.len() as u64, order: Order::Given(order), share, rest }
    }

    pub fn plan(&self, order: RankOrder, script: Option<Script>) -> EpochPlan {
        Replayed(Subset(order, self.items.clone()), script)
    }

    pub fn recorded(&self, epoch: u64) -> Result<Option<&RecordedEpoch>> {
        let Some(epochs) = &self.replay else { return Ok(None) };
        let known = || epochs.keys().map(u64::to_string).collect::<Vec<_>>().join(", ");
        match epochs.get(&epoch) {
            None => Err(Error::invalid(format_args!(
                "the ledger has no epoch {epoch}, only {}",
                known()
            ))),
            Some(recorded) if recorded.recording.cut_short => Err(Error::corrupt(format_args!(
                "the ledger is cut short in epoch {epoch}, as its disk was full or slow; only its other epochs can be replayed"
            ))),
            recorded => Ok(recorded),
        }
    }

    pub fn key(&self, item: u64) -> String {
        self.data.key(self.items.index(item)).unwrap_or_default()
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
