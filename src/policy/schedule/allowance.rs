//! The bound on substitution: `replaced <= floor(max_replace * planned)`.

use serde::{Deserialize, Serialize};

/// Shares are counted in whole parts, so that 0.29 of 100 is 29 and not 28.999….
const PARTS: u128 = 1_000_000_000_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Allowance {
    /// Samples in all epochs begun so far.
    pub planned: u64,
    pub replaced: u64,
}

impl Allowance {
    /// How many more samples may be replaced, in a run that was `declared` to have that many in all.
    pub fn left(&self, max_replace: f64, declared: u64) -> u64 {
        let parts = (max_replace * PARTS as f64).round() as u128;
        let allowed = u128::from(self.planned.max(declared)) * parts / PARTS;
        (allowed as u64).saturating_sub(self.replaced)
    }

    /// One rank's part of a whole job's counts. The parts add up to the whole.
    pub fn part(&self, rank: u64, world_size: u64) -> Self {
        let part = |total: u64| total / world_size + u64::from(rank < total % world_size);
        Self { planned: part(self.planned), replaced: part(self.replaced) }
    }
}
