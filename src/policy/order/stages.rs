//! A stream's sources over time: blends that follow each other, with the counts carried over.

use super::blend::Blend;
use crate::policy::random::Random;

/// Each source's weight, from a position on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Weights {
    pub from: u64,
    pub each: Vec<u64>,
}

#[derive(Debug)]
struct Stage {
    from: u64,
    blend: Blend,
    /// How often each source has come before, lane after lane. Empty in the first stage.
    before: Vec<u64>,
}

/// Position `p` belongs to lane `p % lanes`, and each lane keeps the shares by itself.
#[derive(Debug)]
pub(crate) struct Stages {
    lanes: u64,
    sources: usize,
    all: Vec<Stage>,
}

impl Stages {
    /// The first of the `stages` is from 0, and the others rise. See [`Blend::new`] for the `ranks`.
    pub fn new(stages: &[Weights], ranks: &[usize], lanes: u64, seed: u64) -> Self {
        let mut this = Self { lanes, sources: ranks.len(), all: Vec::new() };
        for &Weights { from, ref each } in stages {
            let before = match this.all.last() {
                Some(last) => (0..lanes).flat_map(|lane| this.counts(last, lane, from)).collect(),
                None => Vec::new(),
            };
            let blend = Blend::new(each, ranks, &mut Random::new("tailcut blend", &[seed, from]));
            this.all.push(Stage { from, blend, before });
        }
        this
    }

    /// The source at `position`, and how often it has come before in that position's lane.
    pub fn at(&self, position: u64) -> (usize, u64) {
        let (stage, lane) = (self.stage(position), position % self.lanes);
        let (source, count) = stage.blend.at(lane, self.turns(stage, lane, position));
        (source, self.before(stage, lane, source) + count)
    }

    /// How often a source comes in a lane before `position`.
    pub fn count(&self, lane: u64, source: usize, position: u64) -> u64 {
        self.count_by(self.number(position), lane, source, position)
    }

    /// The same if stage `nth` went on for ever. An earlier position counts as the stage's first.
    pub(super) fn count_by(&self, nth: usize, lane: u64, source: usize, position: u64) -> u64 {
        let stage = &self.all[nth];
        self.before(stage, lane, source)
            + stage.blend.count(lane, source, self.turns(stage, lane, position))
    }

    /// The same for every source.
    pub(super) fn counts_by(&self, nth: usize, lane: u64, position: u64) -> Vec<u64> {
        self.counts(&self.all[nth], lane, position).collect()
    }

    /// Where each stage after the first begins.
    pub(super) fn changes(&self) -> impl Iterator<Item = u64> {
        self.all[1..].iter().map(|stage| stage.from)
    }

    /// Of the stage that a position is in.
    pub(super) fn number(&self, position: u64) -> usize {
        self.all.partition_point(|stage| stage.from <= position) - 1
    }

    /// How often each source comes before `position`, in all lanes.
    pub fn totals(&self, position: u64) -> Vec<u64> {
        (0..self.lanes).fold(vec![0; self.sources], |totals, lane| {
            let counts = self.counts(self.stage(position), lane, position);
            counts.zip(totals).map(|(count, total)| count + total).collect()
        })
    }

    /// The most that two lanes' counts of one source differ by as a stage begins.
    pub fn drift(&self) -> u64 {
        let spread = |stage: &Stage, source: usize| {
            let counts = stage.before.iter().skip(source).step_by(self.sources);
            Some(counts.clone().max()? - counts.min()?)
        };
        let of_stage = |stage| (0..self.sources).filter_map(move |source| spread(stage, source));
        self.all.iter().flat_map(of_stage).max().unwrap_or(0)
    }

    fn counts<'a>(
        &'a self,
        stage: &'a Stage,
        lane: u64,
        position: u64,
    ) -> impl Iterator<Item = u64> + 'a {
        let counts = stage.blend.counts(lane, self.turns(stage, lane, position));
        counts
            .into_iter()
            .enumerate()
            .map(move |(nth, count)| self.before(stage, lane, nth) + count)
    }

    fn stage(&self, position: u64) -> &Stage {
        &self.all[self.number(position)]
    }

    fn before(&self, stage: &Stage, lane: u64, source: usize) -> u64 {
        stage.before.get(lane as usize * self.sources + source).copied().unwrap_or(0)
    }

    /// A lane's positions in a stage, up to `position`.
    fn turns(&self, stage: &Stage, lane: u64, position: u64) -> u64 {
        in_lane(position, lane, self.lanes).saturating_sub(in_lane(stage.from, lane, self.lanes))
    }
}

/// How many of the numbers below `end` are a lane's.
pub(super) fn in_lane(end: u64, lane: u64, lanes: u64) -> u64 {
    end.saturating_sub(lane).div_ceil(lanes)
}
