//! The pace at which late samples come back, so that they never make a lump.
//!
//! Samples are often late together because they lie together, and so are of one class. A model that
//! is given them in a row forgets the other classes. So a sample that was set aside is *owed*, and
//! one turn in 32 may serve one. The turns are counted from the epoch's end, which makes them the
//! same after a resume.

use serde::{Deserialize, Serialize};

use crate::policy::order::progress::EpochProgress;

/// The promise: of this many samples in a row, at most `MOST_DISPLACED` are out of their place.
pub(crate) const STRETCH: u64 = 256;
pub(crate) const MOST_DISPLACED: u64 = 16;
const EVERY: u64 = 32;
/// What the turns leave of the promise. An epoch may end with this many.
const AT_THE_END: u64 = MOST_DISPLACED - STRETCH / EVERY;
pub(crate) const MOST_OWED: u64 = 256;

/// For each of the latest samples that were out of their place, how many have been served since.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Displaced(Vec<u64>);

impl Displaced {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn advance(&mut self, is_displaced: bool) {
        self.0.retain_mut(|since| {
            *since = since.saturating_add(1);
            *since < STRETCH
        });
        self.0.extend(is_displaced.then_some(0));
    }
}

/// The limits of one pass. `left` always counts all that the epoch has yet to serve, `owed` included.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Spacing {
    most_owed: u64,
    /// How many more may be served out of their place. An epoch that is shorter than the stretch
    /// has this limit, since the ends of several fall into one stretch.
    unspent: u64,
    /// The pass is too short to have a turn. The few that may end an epoch go as they arrive.
    no_turns: bool,
    /// `(owed, left)` of a pass that began with more than the pace can take. They are spread evenly.
    backlog: Option<(u64, u64)>,
}

impl Spacing {
    /// For an epoch of `len` samples. `span` is the block shuffle's, where all the samples of one
    /// range are late together.
    pub fn new(len: u64, from: &EpochProgress, span: Option<u64>, before: &Displaced) -> Self {
        let (owed, left) = (from.late.len() as u64, len.saturating_sub(from.served()));
        let unspent = |most: u64, of_last: u64| {
            most.saturating_sub(before.0.iter().filter(|&&since| since < of_last).count() as u64)
        };
        let in_stretch = if len < STRETCH { unspent(MOST_DISPLACED, STRETCH) } else { u64::MAX };
        let no_turns = left < EVERY;
        let at_the_end = no_turns.then(|| unspent(AT_THE_END, len.min(EVERY - 1) - left));
        Self {
            most_owed: MOST_OWED.max(span.unwrap_or(0)),
            unspent: in_stretch.min(at_the_end.unwrap_or(u64::MAX)),
            no_turns,
            backlog: (owed > capacity(left)).then_some((owed, left)),
        }
    }

    /// Whether this many may be owed.
    pub fn has_room(&self, owed: u64, left: u64) -> bool {
        owed <= self.most_owed.min(self.unspent).min(capacity(left.saturating_sub(1)))
    }

    /// Whether an owed sample may be served now.
    pub fn is_turn(&self, left: u64) -> bool {
        self.no_turns || left.is_multiple_of(EVERY)
    }

    /// Whether one must be, or the rest of the epoch could not take them all.
    pub fn is_overdue(&self, owed: u64, left: u64) -> bool {
        let after = left.saturating_sub(1);
        let evenly = self
            .backlog
            .map_or(0, |(owed, left)| u128::from(owed) * u128::from(after) / u128::from(left));
        owed > capacity(after).max(evenly as u64)
    }

    /// A sample has been served out of its place.
    pub fn spend(&mut self) {
        self.unspent = self.unspent.saturating_sub(1);
    }
}

/// The owed samples that the last `left` of an epoch can take.
fn capacity(left: u64) -> u64 {
    left / EVERY + AT_THE_END
}

/// The last turns of an epoch of `len` samples that `owed` samples can be put off to, as counts of
/// samples served before. Those that may end the epoch have none.
pub(crate) fn last_turns(len: u64, owed: u64) -> impl Iterator<Item = u64> {
    (1..=owed.saturating_sub(AT_THE_END).min(len / EVERY)).rev().map(move |nth| len - nth * EVERY)
}
