//! How far a rank has got in an epoch.

use std::{collections::BTreeSet, ops::Range};

use serde::{Deserialize, Serialize};

/// One sample served: the position of the plan that it settles, and the item that stood in, if any.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Turn {
    pub position: u64,
    pub stand_in: Option<u64>,
}

/// This follows from the turns alone, so it is exact whatever was being read ahead.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EpochProgress {
    /// Every position below this one is settled or in `late`.
    pub cursor: u64,
    /// Positions that were overtaken and are still owed.
    pub late: BTreeSet<u64>,
    /// Items that have stood in during this epoch.
    pub stand_ins: BTreeSet<u64>,
}

impl EpochProgress {
    pub fn served(&self) -> u64 {
        // A damaged ledger is asked this before it can be checked against a plan.
        self.cursor.saturating_sub(self.late.len() as u64)
    }

    /// Whether this can be the progress of a plan of `len` positions.
    pub fn fits(&self, len: u64) -> bool {
        self.cursor <= len && self.late.last().is_none_or(|&position| position < self.cursor)
    }

    /// Takes a turn, and returns the positions that it overtook.
    pub fn advance(&mut self, turn: Turn) -> Range<u64> {
        self.stand_ins.extend(turn.stand_in);
        if self.late.remove(&turn.position) {
            return 0..0;
        }
        let overtaken = self.cursor..turn.position;
        self.late.extend(overtaken.clone());
        self.cursor = turn.position + 1;
        overtaken
    }
}
