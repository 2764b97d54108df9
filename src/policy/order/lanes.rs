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
/// In each lane. It is fixed, so that no later stage changes what comes before it.
const MARGIN: u64 = 32;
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

    pub(super) fn margin(self) -> u64 {
        if self.count == 1 { 0 } else { MARGIN }
    }

    /// Whether no two lanes' counts of a source ever differ by the margin. Each stage adds a little.
    pub(super) fn keep_together(stages: &Stages) -> bool {
        stages.drift() + 2 * MOST_OFF < MARGIN
    }
}

/// For each stage, lane and source: the counts that were being shuffled together as the stage began.
/// They stay together, whenever they come now, so that a stage changes nothing before it.
#[derive(Debug, Default)]
pub(super) struct Unfinished(Vec<Vec<Vec<Range<u64>>>>);

impl Unfinished {
    pub fn new(lanes: Lanes, stages: &Stages) -> Self {
        let mut this = Self(vec![Vec::new()]);
        for (last, from) in stages.changes().enumerate() {
            let of_lane = |lane: u64| {
                let span = lanes.span_around(in_lane(from, lane, lanes.count) * lanes.count + lane);
                let [firsts, now, ends] =
                    [span.start, from, span.end].map(|at| stages.counts_by(last, lane, at));
                let of = |it: usize| this.together((last, lane, it), now[it], firsts[it]..ends[it]);
                (0..now.len()).map(of).collect()
            };
            let stage = (0..lanes.count).map(of_lane).collect();
            this.0.push(stage);
        }
        this
    }

    /// The counts that `count` is shuffled with, where its stage alone would give it those `of_span`.
    fn together(
        &self,
        (stage, lane, source): (usize, u64, usize),
        count: u64,
        of_span: Range<u64>,
    ) -> Range<u64> {
        match self.0[stage].get(lane as usize).map(|all| &all[source]) {
            Some(unfinished) if count < unfinished.end => unfinished.clone(),
            Some(finished) => of_span.start.max(finished.end)..of_span.end,
            None => of_span,
        }
    }
}

/// One source's slots. Its passes must be at least two margins long in each lane.
pub(super) struct Slots<'a> {
    pub lanes: Lanes,
    pub margin: u64,
    pub stages: &'a Stages,
    pub unfinished: &'a Unfinished,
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
        let within = |slots: &Range<u64>, lane, count: u64| {
            let [least, most] = [slots.start, slots.end].map(|end| in_lane(end, lane, lanes));
            (least, count.clamp(least, most))
        };
        if !inner.contains(&slot) {
            let start = if slot < inner.start { pass - reach } else { inner.end };
            let earlier =
                |it| within(&(start..start + 2 * reach), it, stages.count(it, source, position));
            return start
                + (0..lanes).map(earlier).map(|(least, count)| count - least).sum::<u64>();
        }
        let (stage, span) = (stages.number(position), self.lanes.span_around(position));
        let [first, end] =
            [span.start, span.end].map(|at| stages.count_by(stage, lane, source, at));
        let together = self.unfinished.together((stage, lane, source), count, first..end);
        let [first, end] = [together.start, together.end].map(|it| within(&inner, lane, it).1);
        if end - first == 1 {
            return slot;
        }
        let mut random = Random::new("tailcut lane", &[self.seed, len, lane, first]);
        (first + Permutation::computed(end - first, &mut random).at(count - first)) * lanes + lane
    }
}
