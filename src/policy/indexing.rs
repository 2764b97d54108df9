//! Which rank indexes which shard.

use std::{cmp::Reverse, collections::BinaryHeap};

/// The rank for each shard of these sizes. Each goes to the rank that has the fewest bytes so far, so
/// that a run of new shards is spread as evenly as all are.
pub(crate) fn deal(sizes: &[u64], ranks: u64) -> Vec<u64> {
    let mut loads: BinaryHeap<_> =
        (0..ranks.min(sizes.len() as u64)).map(|rank| Reverse((0_u64, rank))).collect();
    let deal = |&size: &u64| {
        let Reverse((load, rank)) = loads.pop().unwrap_or_default();
        loads.push(Reverse((load.saturating_add(size.max(1)), rank)));
        rank
    };
    sizes.iter().map(deal).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_about_the_same_bytes() {
        assert_eq!(deal(&[5; 5], 3), [0, 1, 2, 0, 1]);
        assert_eq!(deal(&[30, 10, 10, 10, 0, 0], 2), [0, 1, 1, 1, 0, 1]);
        assert_eq!(deal(&[1, 1], u64::MAX), [0, 1]);
    }
}
