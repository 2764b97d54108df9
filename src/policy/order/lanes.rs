//! The block shuffle of a stream, which is laid out for a fixed number of readers.
//!
//! A pass over a source is its shards in shuffled order, cut into strands. Each lane reads a few
//! strands from front to back, and shuffles what it takes of them within a span. The lanes' spans
//! are staggered, so they turn to new blocks at different steps.
//!
//! A lane's `count`th sample of a source has the *slot* `count × lanes + lane`, and slots fill one
//! pass after another. Lanes' counts differ by a few, so the slots within a margin of a pass's end
//! are handed out in the order of their positions, and no lane begins the next pass early.

use std::ops::Range;

use super::{
    blend::MOST_OFF,
    shuffle::Permutation,
    stages::{Stages, in_lane},
};
use crate::policy::random::Random;

/// Every world size that is a power of two, up to this, divides it.
pub(crate) const DEFAULT_LANES: u64 = 64;
const STRANDS: u64 = 4;
/// Ample, so that stages that are added later seldom widen it, which would change the order.
const LEAST_MARGIN: u64 = 32;
/// What the spans of all lanes hold together by default, and the bounds on one.
const ALL_BYTES: u64 = 256 << 20;
const ALL_SAMPLES: u64 = 1 << 17;
const SPAN_BYTES: Range<u64> = 1 << 20..96 << 20;
const SPAN_SAMPLES: Range<u64> = 256..32_768;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lanes {
    pub count: u64,
    /// In positions of one lane.
    pub span: u64,
}

impl Lanes {
    pub fn new(count: u64, span: Option<u64>, sample_bytes: u64) -> Self {
        let bytes = (ALL_BYTES / count).clamp(SPAN_BYTES.start, SPAN_BYTES.end);
        let most = (ALL_SAMPLES / count).clamp(SPAN_SAMPLES.start, SPAN_SAMPLES.end);
        Self { count, span: span.unwrap_or((bytes / sample_bytes.max(1)).clamp(1, most)) }
    }

    /// How many lanes a rank has positions in.
    pub fn of_a_rank(self, world_size: u64) -> u64 {
        let (mut divisor, mut rest) = (self.count, world_size % self.count);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        self.count / divisor
    }

    /// The first position of the span that `position` is in, and the first of its lane's next.
    pub fn span_around(self, position: u64) -> Range<u64> {
        let (turn, lane) = (position / self.count, position % self.count);
        let shift = lane * self.span / self.count;
        let end = turn + self.span - (turn + shift) % self.span;
        end.saturating_sub(self.span) * self.count + lane..end * self.count + lane
    }

    /// Where in a pass of `len` samples its `nth` slot lies.
    pub(super) fn place(self, nth: u64, len: u64) -> u64 {
        let strands = self.count * STRANDS;
        let strand = nth % strands;
        strand * (len / strands) + strand.min(len % strands) + nth / strands
    }

    /// More than two lanes' counts of a source ever differ by.
    pub(super) fn margin(self, stages: &Stages) -> u64 {
        match self.count {
            1 => 0,
            _ => (stages.drift() + 2 * MOST_OFF + 1).next_power_of_two().max(LEAST_MARGIN),
        }
    }
}

/// One source's slots. Its passes must be at least two margins long in each lane.
pub(super) struct Slots<'a> {
    pub lanes: Lanes,
    pub margin: u64,
    pub stages: &'a Stages,
    pub source: usize,
    pub len: u64,
    pub seed: u64,
}

impl Slots<'_> {
    /// The slot that is served at `position`, where its lane has had the source `count` times.
    pub fn at(&self, position: u64, count: u64) -> u64 {
        let Self { lanes: Lanes { count: lanes, .. }, stages, source, len, .. } = *self;
        let (lane, reach) = (position % lanes, self.margin * lanes);
        let slot = count * lanes + lane;
        let pass = slot - slot % len;
        let inner = (if pass == 0 { 0 } else { pass + reach })..pass + len - reach;
        let counted = |lane, position, slots: &Range<u64>| {
            let [least, most] = [slots.start, slots.end].map(|end| in_lane(end, lane, lanes));
            (least, stages.count(lane, source, position).clamp(least, most))
        };
        if !inner.contains(&slot) {
            let start = if slot < inner.start { pass - reach } else { inner.end };
            let earlier = (0..lanes).map(|it| counted(it, position, &(start..start + 2 * reach)));
            return start + earlier.map(|(least, count)| count - least).sum::<u64>();
        }
        let span = self.lanes.span_around(position);
        let [first, end] = [span.start, span.end].map(|at| counted(lane, at, &inner).1);
        if end - first == 1 {
            return slot;
        }
        let mut random = Random::new("tailcut lane", &[self.seed, len, lane, first]);
        (first + Permutation::computed(end - first, &mut random).at(count - first)) * lanes + lane
    }
}
