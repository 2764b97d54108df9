//! The block shuffle: shards in shuffled order, mixed within a span.
//!
//! The shards are laid end to end in a shuffled order, and each rank takes one stretch of that. A
//! shard that can be read anywhere has its pieces shuffled too, so that one huge shard is not read
//! from front to back. A rank then serves its stretch a span at a time, each span shuffled.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::shuffle::Permutation;
use crate::policy::random::Random;

/// What a span holds unless the user says otherwise. Two are in memory at a time.
const SPAN_BYTES: u64 = 96 << 20;
const SPAN_SAMPLES: std::ops::RangeInclusive<u64> = 16..=32_768;
/// The least that is worth a request of its own.
const PIECE_BYTES: u64 = 4 << 20;
const PIECES_A_SPAN: u64 = 8;

/// The block shuffle's own settings, in samples.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mixing {
    pub span: u64,
    pub piece: u64,
}

impl Mixing {
    pub fn new(span: Option<u64>, sample_bytes: u64) -> Self {
        let samples = |bytes: u64| bytes / sample_bytes.max(1);
        let span = span.unwrap_or_else(|| {
            samples(SPAN_BYTES).clamp(*SPAN_SAMPLES.start(), *SPAN_SAMPLES.end())
        });
        Self { span, piece: samples(PIECE_BYTES).max(span / PIECES_A_SPAN).clamp(1, span.max(1)) }
    }

    /// For a stream's source. Its lanes have spans of their own, so only the pieces count.
    pub fn of_lanes(sample_bytes: u64) -> Self {
        Self { span: 1, piece: (PIECE_BYTES / sample_bytes.max(1)).max(1) }
    }
}

/// Items, grouped by the shard that they lie in.
#[derive(Debug, Default)]
pub(crate) struct ShardSizes {
    /// Each shard's count of items, and whether it can be read anywhere.
    pub sizes: Vec<(u64, bool)>,
    /// The items in the order in which they lie, where that is not their own.
    pub items: Option<Vec<u64>>,
}

#[derive(Debug, Clone, Copy)]
struct Placed {
    /// Where it starts in the shuffled order, and where in the stored one.
    at: u64,
    first: u64,
    whole_pieces: u64,
}

#[derive(Debug, Clone)]
pub(crate) struct BlockOrder {
    shards: Arc<ShardSizes>,
    placed: Arc<[Placed]>,
    mixing: Mixing,
    seed: [u64; 2],
}

impl BlockOrder {
    pub fn new(shards: Arc<ShardSizes>, mixing: Mixing, seed: u64, epoch: u64) -> Self {
        let firsts: Vec<u64> = shards
            .sizes
            .iter()
            .scan(0, |next, &(len, _)| Some(std::mem::replace(next, *next + len)))
            .collect();
        let count = firsts.len() as u64;
        let order =
            Permutation::new(count, &mut Random::new("tailcut shards", &[count, seed, epoch]));
        let placed = (0..count).map(|place| order.at(place) as usize).scan(0, |next, shard| {
            let (len, anywhere) = shards.sizes[shard];
            let whole_pieces = if anywhere { len / mixing.piece } else { 0 };
            Some(Placed {
                at: std::mem::replace(next, *next + len),
                first: firsts[shard],
                whole_pieces,
            })
        });
        Self { placed: placed.collect(), shards, mixing, seed: [seed, epoch] }
    }

    /// The item at `position` of a rank's stretch, which has `len` items from `start` on, and
    /// wraps around at `items`.
    pub fn item(&self, start: u64, len: u64, items: u64, position: u64) -> u64 {
        let span = self.mixing.span;
        let span_start = position - position % span;
        let in_span = self.shuffled(
            "tailcut span",
            start + span_start,
            span.min(len - span_start),
            position % span,
        );
        self.at((start + span_start + in_span) % items)
    }

    fn shuffled(&self, purpose: &str, key: u64, len: u64, place: u64) -> u64 {
        let [seed, epoch] = self.seed;
        Permutation::computed(len, &mut Random::new(purpose, &[seed, epoch, key, len])).at(place)
    }

    /// The item at `place` of the shards laid end to end.
    pub fn at(&self, place: u64) -> u64 {
        let shard = self.placed[self.placed.partition_point(|shard| shard.at <= place) - 1];
        let (mut row, piece) = (place - shard.at, self.mixing.piece);
        if row / piece < shard.whole_pieces {
            let moved =
                self.shuffled("tailcut pieces", shard.first, shard.whole_pieces, row / piece);
            row = moved * piece + row % piece;
        }
        self.shards
            .items
            .as_ref()
            .map_or(shard.first + row, |items| items[(shard.first + row) as usize])
    }
}
