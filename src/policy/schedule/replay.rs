//! The order in which a recorded epoch was served.

use std::collections::BTreeSet;

use super::spacing;
use crate::policy::order::{
    plan::{Companions, Plan, SampleId},
    progress::{EpochProgress, Turn},
};

/// What a ledger says of one epoch on one rank. `at` counts the samples served before an event.
#[derive(Debug, Clone, Default)]
pub(crate) struct Recording {
    /// Where the record begins: not at zero if the epoch was resumed into a new ledger.
    pub start: EpochProgress,
    /// `(at, position)` of each sample that was overtaken.
    pub overtaken: Vec<(u64, u64)>,
    /// `(at, turn)` of each swap and replacement, by rising `at`.
    pub turns: Vec<(u64, Turn)>,
    /// Whether the run kept the pace, so that it cannot have got past an owed sample's last turn.
    pub paced: bool,
    /// Events are missing.
    pub cut_short: bool,
}

impl Recording {
    /// The run was resumed from `progress`, so what it did after that point was done again.
    pub fn resume(&mut self, progress: EpochProgress) {
        let served = progress.served();
        if served <= self.start.served() {
            return *self = Self { start: progress, ..Self::default() };
        }
        self.overtaken.retain(|&(at, _)| at < served);
        self.turns.retain(|&(at, _)| at < served);
        // A kill loses the lines that were still on their way to a slow disk.
        let mut late = self.start.late.clone();
        late.extend(self.overtaken.iter().map(|&(_, position)| position));
        self.turns.iter().for_each(|(_, turn)| _ = late.remove(&turn.position));
        let stand_ins = self.turns.iter().filter_map(|(_, turn)| turn.stand_in);
        let stand_ins: BTreeSet<u64> = stand_ins.chain(self.start.stand_ins.clone()).collect();
        self.cut_short |= late != progress.late || !progress.stand_ins.is_subset(&stand_ins);
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Script {
    pub start: EpochProgress,
    turns: Vec<(u64, Turn)>,
    /// For each position that left the plan's order, how many that kept to it come first.
    gaps: Vec<u64>,
    in_order: u64,
    /// Overtaken, still owed when the record ends, and given no turn. They come last.
    owed: Vec<u64>,
}

impl Script {
    /// `None` if the recording cannot have come from a plan of `len` positions.
    pub fn new(recording: &Recording, len: u64) -> Option<Self> {
        let Recording { start, overtaken, turns, paced, .. } = recording;
        let mut moved: BTreeSet<u64> = overtaken.iter().map(|&(_, position)| position).collect();
        moved.extend(turns.iter().map(|(_, turn)| turn.position));
        moved.extend(&start.late);
        let mut owed = moved.clone();
        let sound = start.fits(len)
            && moved.iter().all(|p| (start.cursor..len).contains(p) || start.late.contains(p))
            && turns.is_sorted_by(|a, b| a.0 < b.0)
            && turns.iter().all(|(at, turn)| {
                (start.served()..len).contains(at) && owed.remove(&turn.position)
            });
        if !sound {
            return None;
        }
        let recorded = overtaken.iter().map(|&(at, _)| at).chain(turns.last().map(|&(at, _)| at));
        let first_free = recorded.max().map_or(start.served(), |at| at.saturating_add(1));
        let free = spacing::last_turns(len, owed.len() as u64).filter(|&at| at >= first_free);
        let mut turns = turns.clone();
        if *paced {
            let mut oldest = || Some(Turn { position: owed.pop_first()?, stand_in: None });
            turns.extend(free.filter_map(|at| Some((at, oldest()?))));
        }
        let gaps: Vec<u64> =
            (0..).zip(moved.range(start.cursor..)).map(|(n, p)| p - start.cursor - n).collect();
        Some(Self {
            start: start.clone(),
            turns,
            in_order: len - start.cursor - gaps.len() as u64,
            gaps,
            owed: owed.into_iter().collect(),
        })
    }

    /// Takes the turns until so many have been `served`. A run of them in the plan's order is taken
    /// at once, as a stream's may be very long.
    pub fn advance(&self, progress: &mut EpochProgress, served: u64) {
        while progress.served() < served {
            let at = progress.served();
            let next = self.turns.partition_point(|&(of, _)| of < at);
            let last =
                self.turns.get(next).map_or(served, |&(of, _)| of.min(served)).max(at + 1) - 1;
            if self.turn(last).position == progress.cursor + (last - at)
                && self.turn(at).position == progress.cursor
            {
                progress.cursor += last - at;
                progress.advance(self.turn(last));
            } else {
                progress.advance(self.turn(at));
            }
        }
    }

    /// The turn taken after `at` samples, from the start's count up to the plan's length.
    pub fn turn(&self, at: u64) -> Turn {
        let recorded_before = match self.turns.binary_search_by_key(&at, |&(at, _)| at) {
            Ok(found) => return self.turns[found].1,
            Err(before) => before as u64,
        };
        let nth = at - self.start.served() - recorded_before;
        let position = match nth.checked_sub(self.in_order) {
            Some(beyond) => self.owed[beyond as usize],
            None => self.start.cursor + nth + self.gaps.partition_point(|&gap| gap <= nth) as u64,
        };
        Turn { position, stand_in: None }
    }
}

/// A plan in the order that a script recorded, if there is one. Its positions then count the items
/// served.
#[derive(Clone)]
pub(crate) struct Replayed<P>(pub P, pub Option<Script>);

impl<P> Replayed<P> {
    pub fn turn(&self, position: u64) -> Turn {
        self.1.as_ref().map_or(Turn { position, stand_in: None }, |script| script.turn(position))
    }
}

impl<P: Plan> Plan for Replayed<P> {
    fn len(&self) -> u64 {
        self.0.len()
    }

    fn item(&self, position: u64) -> u64 {
        let turn = self.turn(position);
        turn.stand_in.unwrap_or_else(|| self.0.item(turn.position))
    }

    fn samples(&self, item: u64) -> impl Iterator<Item = SampleId> {
        self.0.samples(item)
    }

    /// Swaps shift these by a few, which costs only requests.
    fn companions(&self, position: u64) -> Companions {
        self.0.companions(position)
    }
}
