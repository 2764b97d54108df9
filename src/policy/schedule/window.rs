//! How much is read ahead, and in what steps.

use crate::policy::order::blocks::Mixing;

/// The bound on samples read ahead. The list of late samples has the same bound again.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Window {
    pub samples: u64,
    pub bytes: u64,
}

impl Window {
    /// One sample always fits, however large.
    pub fn holds(&self, samples: u64, bytes: u64) -> bool {
        samples <= 1 || (samples <= self.samples && bytes <= self.bytes)
    }

    /// How much is admitted at a time, for samples that lie in shards and weigh `mean` bytes. Only
    /// samples that are asked for together can share a read.
    pub fn step(&self, mean: Option<u64>, mixing: Option<Mixing>) -> Self {
        let Some(mean) = mean else { return Self { samples: 1, bytes: 0 } };
        let quarter = (self.samples.min(self.bytes / mean) / 4).max(1);
        let samples = mixing.map_or(quarter, |mixing| mixing.span);
        Self { samples, bytes: samples.saturating_mul(mean) }
    }

    /// Grown to hold two steps. With a margin, since a step that is cut short is read in scraps.
    pub fn holding(self, step: Self) -> Self {
        match step.bytes {
            0 => self,
            _ => Self {
                samples: self.samples.max(2 * step.samples),
                bytes: self.bytes.max(step.bytes.saturating_mul(5) / 2),
            },
        }
    }
}
