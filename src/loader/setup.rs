//! A loader's settings, once they are checked.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use derive_more::Deref;

use super::{nodes, options::Options, shards};
use crate::{
    Dataset, Error, OnLate, Result, Shuffle,
    api::stand_ins::Classes,
    format::stored::{ledger::RecordedEpoch, state::Run},
    policy::{
        order::{
            plan::{Items, Subset},
            rank::{Order, RankOrder, Shuffling},
            share::{Remainder, Share, Tail},
        },
        request::concurrency::FirstBatch,
        schedule::{
            Window,
            replay::{Replayed, Script},
        },
    },
    read::NodeShare,
    source::local_path,
};

const UNSIZED_START: u64 = 32;

pub(super) type EpochPlan = Replayed<Subset<RankOrder>>;

/// What does not change over a loader's life.
#[derive(Deref)]
pub(super) struct Setup {
    #[deref]
    options: Options,
    pub data: Dataset,
    pub items: Items,
    /// The number of items.
    pub count: u64,
    pub run: Run,
    /// How much of the window is filled at a time.
    pub step: Window,
    pub shuffling: Shuffling,
    /// With a partition by node alone.
    pub node_share: Option<Arc<NodeShare>>,
    /// For an epoch in the shuffle's order, and for one in a given order.
    pub on_late: (OnLate, OnLate),
    pub classes: Option<Classes>,
    /// What the ledger that is replayed says of each epoch.
    pub recording: Option<BTreeMap<u64, RecordedEpoch>>,
    /// What became of a replaced sample's read, if it proved to be more than late.
    pub verdict: Arc<Mutex<Option<Error>>>,
}

impl Setup {
    pub fn new(data: Dataset, mut options: Options) -> Result<Self> {
        options.check(&data)?;
        for path in [&mut options.ledger, &mut options.replay].into_iter().flatten() {
            *path = local_path(&*path)?;
        }
        let items = Items { subset: options.subset.clone() };
        let (mut run, fetcher) = (options.run(&data)?, data.fetcher());
        let recording = options.recorded(&run, &fetcher.manifest.digest())?.map(|recorded| {
            run = recorded.run;
            recorded.epochs
        });
        let step = options.window.step(fetcher.manifest.mean_in_shards(), run.mixing);
        options.window = options.window.holding(step);
        let shuffling = match (run.partition, run.mixing, run.shuffle) {
            (Some(sharing), ..) => Shuffling::Nodes(sharing),
            (_, Some(mixing), _) => {
                Shuffling::Blocks(Arc::new(shards::of(fetcher, &items)), mixing)
            }
            (.., Shuffle::None) => Shuffling::None,
            _ => Shuffling::Full,
        };
        if run.shuffle == Shuffle::Full || options.order.is_some() {
            let nodes = run.partition.map_or(1, |sharing| sharing.node(run.share).1);
            shards::warn_of_refetching(&data, nodes);
        }
        let classes = options.labels.clone().map_or(Classes::TopFolder, Classes::Labels);
        Ok(Self {
            count: items.len(data.len()),
            node_share: nodes::use_share(&data, &run, &items),
            on_late: (options.on_late(false), options.on_late(true)),
            classes: options.within_class.then_some(classes),
            verdict: Arc::default(),
            options,
            data,
            items,
            run,
            step,
            shuffling,
            recording,
        })
    }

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

    /// Of a whole epoch in the loader's own order.
    pub fn own_plan(&self, epoch: u64) -> EpochPlan {
        self.plan(self.order(epoch, self.order.clone(), Remainder::default()), None)
    }

    pub fn recorded(&self, epoch: u64) -> Result<Option<&RecordedEpoch>> {
        let Some(epochs) = &self.recording else { return Ok(None) };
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

    /// What a consumer of such batches needs before its first.
    pub fn first_batch(&self, batch: u64) -> FirstBatch {
        let (size, ranks) = (self.data.fetcher().mean_size(), self.run.share.world_size);
        let is_in_order = self.step.samples > 1 && self.run.shuffle != Shuffle::Full;
        // The sizes of a key list are guessed high.
        let least = if self.data.total_size().is_none() { UNSIZED_START } else { 1 };
        let samples = self.run.mixing.map_or(batch.max(least), |mixing| mixing.span);
        FirstBatch {
            bytes: samples.saturating_mul(size),
            request_bytes: (!is_in_order).then_some(size),
            ranks,
        }
    }

    pub fn key(&self, item: u64) -> String {
        self.data.key(self.items.index(item)).unwrap_or_default()
    }
}
