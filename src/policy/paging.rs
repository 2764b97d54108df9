//! When to tell the kernel of a batch's records before reading the first.
//!
//! That has the disk read them side by side, but costs a system call each, which is wasted on
//! records that are in the page cache.

/// A batch with a tenth of its records on the disk passes two probes four times in five, so one
/// failed probe has to count for many batches.
const MEMORY: u32 = 32;

/// Probes are system calls too, so one that passes counts for this many batches.
const TRUST: u32 = 4;

/// What is known of the batches to come.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Paging {
    on_disk: bool,
    /// Batches until the next probe.
    left: u32,
}

impl Paging {
    /// Moves on to a batch, which `all_in_memory` probes.
    pub fn next(self, all_in_memory: impl FnOnce() -> bool) -> Self {
        match self.left {
            0 if all_in_memory() => Self { on_disk: false, left: TRUST - 1 },
            0 => Self { on_disk: true, left: MEMORY - 1 },
            left => Self { left: left - 1, ..self },
        }
    }

    pub fn is_to_announce(self) -> bool {
        self.on_disk
    }

    /// For an atomic to hold. Zero is the default.
    pub fn to_bits(self) -> u32 {
        self.left << 1 | u32::from(self.on_disk)
    }

    pub fn from_bits(bits: u32) -> Self {
        Self { on_disk: bits & 1 == 1, left: bits >> 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_probe_counts_for_many_batches_and_a_passed_one_for_a_few() {
        let (mut paging, mut probes) = (Paging::default(), [true, false, true].into_iter());
        let announced: Vec<_> = (0..40)
            .map(|_| {
                paging = Paging::from_bits(paging.to_bits()).next(|| probes.next().unwrap());
                paging.is_to_announce()
            })
            .collect();
        assert_eq!(announced, [&[false; 4][..], &[true; 32], &[false; 4]].concat());
    }
}
