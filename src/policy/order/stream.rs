//! A stream: an endless order, in which each source goes through shuffled passes of its own.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
};

use super::{
    blocks::{BlockOrder, Mixing, ShardSizes},
    lanes::{Lanes, Slots, Unfinished},
    shuffle::Permutation,
    stages::{Stages, Weights},
};
use crate::policy::random::Random;

/// A stream's length. No run gets there, and sums of positions do not overflow.
pub(crate) const ENDLESS: u64 = 1 << 62;
/// The most passes whose orders are kept at hand.
const KEPT_PASSES: usize = 8192;

#[derive(Debug, Clone)]
pub(crate) struct StreamSource {
    pub len: u64,
    /// Its place in an order of the sources that does not depend on how they were listed.
    pub rank: usize,
    /// Under the block shuffle, if it lies in shards.
    pub shards: Option<(Arc<ShardSizes>, Mixing)>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum PassOrder {
    Sequential,
    Full,
    Blocks(Lanes),
}

#[derive(Debug)]
struct Laid {
    source: StreamSource,
    /// Its first item.
    first: u64,
    seed: u64,
}

#[derive(Debug)]
pub(crate) struct Stream {
    pub stages: Stages,
    /// See [`super::lanes`].
    margin: u64,
    unfinished: Unfinished,
    sources: Vec<Laid>,
    order: PassOrder,
}

impl Stream {
    /// Items are the sources' own, numbered through. Sources that `may_drift` apart in the lanes
    /// get a margin, which only one that will always be alone can do without. `None` if they drift
    /// further than that.
    pub fn new(
        sources: Vec<StreamSource>,
        (weights, may_drift): (&[Weights], bool),
        order: PassOrder,
        seed: u64,
    ) -> Option<Self> {
        let ranks: Vec<usize> = sources.iter().map(|source| source.rank).collect();
        let lanes = if let PassOrder::Blocks(lanes) = order { Some(lanes) } else { None };
        let count = lanes.map_or(1, |lanes| lanes.count);
        let stages = Stages::new(weights, &ranks, count, seed);
        let margin = lanes.filter(|_| may_drift).map_or(0, Lanes::margin);
        let mut first = 0;
        let lay = |mut source: StreamSource| {
            // Margins would be most of so small a source, which the cache holds anyway.
            source.shards.take_if(|_| source.len < 4 * margin * count);
            first += source.len;
            Laid { first: first - source.len, source, seed }
        };
        let mut sources: Vec<Laid> = sources.into_iter().map(lay).collect();
        // The first source of each length has a dataset's epochs. Others must not keep step with it.
        let mut by_rank: Vec<&mut Laid> = sources.iter_mut().collect();
        by_rank.sort_unstable_by_key(|laid| laid.source.rank);
        let mut seen = BTreeMap::new();
        for laid in by_rank {
            let twin = *seen.entry(laid.source.len).and_modify(|twin| *twin += 1).or_insert(0);
            if twin > 0 {
                laid.seed = Random::new("tailcut source", &[seed, twin]).bits();
            }
        }
        let unfinished = lanes.map(|lanes| Unfinished::new(lanes, &stages)).unwrap_or_default();
        Lanes::keep_together(&stages).then_some(Self { stages, margin, unfinished, sources, order })
    }

    pub fn lanes(&self) -> Option<Lanes> {
        if let PassOrder::Blocks(lanes) = self.order { Some(lanes) } else { None }
    }

    /// The source at `position`, and how far that is into all its passes.
    fn slot(&self, position: u64) -> (usize, u64) {
        let Self { ref stages, ref unfinished, margin, .. } = *self;
        let (source, count) = stages.at(position);
        let Laid { source: StreamSource { len, ref shards, .. }, seed, .. } = self.sources[source];
        let slot = match (self.lanes(), shards) {
            (None, _) => count,
            (Some(lanes), None) => {
                (0..lanes.count).map(|it| stages.count(it, source, position)).sum()
            }
            (Some(lanes), _) => {
                Slots { lanes, margin, stages, unfinished, source, len, seed }.at(position, count)
            }
        };
        (source, slot)
    }

    fn pass(&self, source: usize, pass: u64) -> Pass {
        let Laid { source: StreamSource { len, ref shards, .. }, seed, .. } = self.sources[source];
        match (self.order, shards) {
            (PassOrder::Sequential, _) => Pass::Sequential,
            (PassOrder::Blocks(lanes), Some((shards, mixing))) => {
                Pass::Blocks(BlockOrder::new(shards.clone(), *mixing, seed, pass), lanes)
            }
            _ => Pass::Shuffled(Permutation::of_epoch(len, seed, pass)),
        }
    }
}

#[derive(Debug)]
enum Pass {
    Sequential,
    Shuffled(Permutation),
    Blocks(BlockOrder, Lanes),
}

/// A source and the number of one of its passes, with that pass's order.
type KeptPass = Option<((usize, u64), Pass)>;

/// A stream from its position `first` on.
#[derive(Debug)]
pub(crate) struct StreamOrder {
    pub stream: Arc<Stream>,
    pub first: u64,
    /// Two for each source, since making one costs more than many lookups.
    passes: Mutex<Vec<KeptPass>>,
}

impl StreamOrder {
    pub fn new(stream: Arc<Stream>, first: u64) -> Self {
        Self { stream, first, passes: Mutex::default() }
    }

    pub fn at(&self, place: u64) -> u64 {
        let (source, slot) = self.stream.slot(self.first + place);
        let Laid { source: StreamSource { len, .. }, first, .. } = self.stream.sources[source];
        let (pass, nth) = (slot / len, slot % len);
        let mut passes = self.passes.lock().unwrap_or_else(PoisonError::into_inner);
        passes.resize_with(KEPT_PASSES.min(2 * self.stream.sources.len()), || None);
        let kept = &mut passes[(2 * source + (pass % 2) as usize) % KEPT_PASSES];
        kept.take_if(|(of, _)| *of != (source, pass));
        let make = || ((source, pass), self.stream.pass(source, pass));
        first
            + match &kept.get_or_insert_with(make).1 {
                Pass::Sequential => nth,
                Pass::Shuffled(permutation) => permutation.at(nth),
                Pass::Blocks(blocks, lanes) => blocks.at(lanes.place(nth, len)),
            }
    }
}

/// Each reader keeps the passes that it is in.
impl Clone for StreamOrder {
    fn clone(&self) -> Self {
        Self::new(self.stream.clone(), self.first)
    }
}
