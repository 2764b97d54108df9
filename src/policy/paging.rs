//! When to tell the kernel of a batch's records before reading the first.
//!
//! That has the disk read them side by side, but costs a system call each, which is wasted on
//! records that are in the page cache.

/// A batch with a tenth of its records on the disk passes two probes four times in five, so one
/// failed probe has to count for many batches.
const MEMORY: u32 = 32;

/// How many batches to announce, this one included, if `left` were due anyway. `all_in_memory`
/// probes this batch.
pub(crate) fn batches_to_announce(left: u32, all_in_memory: impl FnOnce() -> bool) -> u32 {
    match left {
        0 if all_in_memory() => 0,
        0 => MEMORY,
        left => left,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_probe_counts_for_many_batches_and_none_is_made_meanwhile() {
        assert_eq!(batches_to_announce(0, || true), 0);
        assert_eq!(batches_to_announce(0, || false), 32);
        assert_eq!(batches_to_announce(5, || unreachable!()), 5);
    }
}
