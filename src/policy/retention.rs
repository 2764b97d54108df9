//! Which checkpoint counts, and which may be deleted.
//!
//! Writers and pruners on many nodes share nothing but the store, and any of them may pause for
//! hours or die. So nothing is deleted until readers ignore it for good, which is so in two cases:
//! it was saved before the store's *horizon*, which only moves forward, or before a commit of the
//! same name. A late upload may then write what it likes; it cannot make the save count again.

/// A save's place in the order of saving. The attempt only breaks ties.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Save<'a> {
    pub order: u64,
    pub attempt: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It may be committed.
    Open,
    /// It has been.
    Committed,
    /// Enough newer checkpoints are committed that it would be pruned.
    Pruned,
    /// A later save of its name is committed.
    Overtaken,
    /// An earlier save of its name is committed, and it was not meant to replace one.
    Taken,
}

/// The order of a save begun at `now`. A clock that is behind still puts it after all it knows of.
pub(crate) fn next_order(now: u64, newest_known: u64) -> u64 {
    now.max(newest_known.saturating_add(1))
}

/// `standing` is the newest commit of the same name.
pub(crate) fn judge(
    save: Save<'_>,
    overwrite: bool,
    standing: Option<Save<'_>>,
    horizon: u64,
) -> Verdict {
    match standing.filter(|standing| standing.order >= horizon) {
        Some(standing) if standing.attempt == save.attempt => Verdict::Committed,
        _ if save.order < horizon => Verdict::Pruned,
        Some(standing) if standing > save => Verdict::Overtaken,
        Some(_) if !overwrite => Verdict::Taken,
        _ => Verdict::Open,
    }
}

/// Whether readers ignore this save for good. The order of any one of its parts will do.
pub(crate) fn is_dead(save: Save<'_>, standing: Option<Save<'_>>, horizon: u64) -> bool {
    matches!(judge(save, true, standing, horizon), Verdict::Pruned | Verdict::Overtaken)
}

/// The horizon that keeps the newest `keep` of the commits with these orders.
pub(crate) fn horizon(mut orders: Vec<u64>, keep: u64, current: u64) -> u64 {
    orders.sort_unstable_by(|a, b| b.cmp(a));
    let oldest_kept = usize::try_from(keep.saturating_sub(1)).ok().and_then(|at| orders.get(at));
    oldest_kept.map_or(current, |&order| order.max(current))
}

/// The number of a name's next commit. Rivals pick the same one, so that only one can create it.
/// It is past any that was pruned, so that a pruner which wakes late cannot delete a new commit.
pub(crate) fn next_generation(last: u64, horizon: u64) -> u64 {
    last.saturating_add(1).max(horizon)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn save(order: u64, attempt: &str) -> Save<'_> {
        Save { order, attempt }
    }

    #[test]
    fn a_save_is_judged_by_its_order_and_not_by_when_it_arrives() {
        let standing = Some(save(10, "a"));
        assert_eq!(judge(save(5, "b"), false, None, 5), Verdict::Open);
        assert_eq!(judge(save(5, "b"), true, None, 6), Verdict::Pruned);
        assert_eq!(judge(save(11, "a"), false, standing, 10), Verdict::Committed);
        assert_eq!(judge(save(10, "a"), false, standing, 11), Verdict::Pruned);
        assert_eq!(judge(save(9, "b"), true, standing, 0), Verdict::Overtaken);
        assert_eq!(judge(save(11, "b"), false, standing, 0), Verdict::Taken);
        assert_eq!(judge(save(11, "b"), true, standing, 0), Verdict::Open);
        assert_eq!(judge(save(12, "b"), false, standing, 11), Verdict::Open);
    }

    #[test]
    fn orders_and_generations_only_go_forward() {
        assert_eq!((next_order(7, 3), next_order(7, 7), next_order(7, 20)), (7, 8, 21));
        assert_eq!(
            [next_generation(0, 0), next_generation(4, 2), next_generation(0, 9)],
            [1, 5, 9]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(11),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn pruning_keeps_the_newest_and_all_that_is_newer(
            orders in prop::collection::btree_set(1..100u64, 0..12),
            keep in 1..6u64,
        ) {
            let horizon = horizon(orders.iter().copied().collect(), keep, 0);
            let kept = orders.iter().filter(|&&order| !is_dead(save(order, "a"), None, horizon));
            let newest = orders.iter().skip(orders.len().saturating_sub(keep as usize));
            prop_assert!(kept.eq(newest));
            prop_assert!(horizon == 0 || orders.contains(&horizon));
            prop_assert_eq!(super::horizon(Vec::new(), keep, horizon), horizon);
        }

        #[test]
        fn a_dead_save_stays_dead_whatever_is_committed_or_pruned_later(
            order in 0..20u64, first in 0..20u64, later in 0..20u64,
            horizon in 0..20u64, moved in 0..20u64,
        ) {
            if is_dead(save(order, "x"), Some(save(first, "a")), horizon) {
                let standing = Some(save(first + later, "b"));
                prop_assert!(is_dead(save(order, "x"), standing, horizon + moved));
            }
        }
    }
}
