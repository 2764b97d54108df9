//! Which checkpoint counts, and which may be deleted.

use std::collections::BTreeMap;

/// A save's place in the order of saving.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Save<'a> {
    pub order: u64,
    /// What its record says, where that is not believed. This and the attempt only break ties.
    pub said: u64,
    pub attempt: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It may be committed.
    Open,
    /// It has been.
    Committed,
    /// A later save of its name is committed.
    Overtaken,
    /// An earlier save of its name is committed, and it was not meant to replace one.
    Taken,
}

/// Checkpoints that take each other's place: their names differ only in their numbers, and no two
/// ranks saved them apart.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Series {
    pattern: String,
    rank: u64,
}

impl Series {
    pub fn of(name: &str, lone_rank: Option<u64>) -> Self {
        Self { pattern: pattern(name), rank: lone_rank.unwrap_or(0) }
    }
}

/// `name` with `/`, which no name holds, for each number that counts. One that is joined to a word
/// and followed by others, as in `run2-step-9`, is taken to be part of that word.
pub(crate) fn pattern(name: &str) -> String {
    const COUNTERS: [&str; 8] = ["epoch", "ep", "step", "iter", "it", "batch", "ba", "update"];
    let is_digit = |c: char| c.is_ascii_digit();
    let (mut pattern, mut rest) = (String::new(), name);
    while let Some(at) = rest.find(is_digit) {
        let (text, after) = (&rest[..at], rest[at..].trim_start_matches(is_digit));
        let word =
            text.rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_lowercase();
        let is_a_fraction =
            after.strip_prefix('.').is_some_and(|after| after.starts_with(is_digit));
        let is_of_the_word = word.len() > 1
            && !COUNTERS.contains(&word.strip_suffix('s').unwrap_or(&word))
            && after.contains(is_digit)
            && !is_a_fraction;
        pattern += text;
        pattern += if is_of_the_word { &rest[at..rest.len() - after.len()] } else { "/" };
        rest = after;
    }
    pattern + rest
}

/// One attempt in a store, committed or not.
#[derive(Debug, Clone)]
pub(crate) struct StoredSave<'a> {
    pub save: Save<'a>,
    pub series: Series,
    /// It is the checkpoint that readers find under its name.
    pub is_current: bool,
    /// The running program saved it.
    pub is_own: bool,
    pub veto: Option<Veto>,
}

/// Why an attempt is not to be deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Veto {
    /// The user has copied it, linked it in or put it back. It is not counted either.
    Users,
    /// A link leads to it, or it is still being uploaded.
    Needed,
}

/// The order of a save begun at `now`. A clock that is behind still puts it after all it knows of.
pub(crate) fn next_order(now: u64, newest_known: u64) -> u64 {
    now.max(newest_known.saturating_add(1))
}

/// `current` is the newest commit of the same name.
pub(crate) fn judge(save: Save<'_>, overwrite: bool, current: Option<Save<'_>>) -> Verdict {
    match current {
        Some(current) if current.attempt == save.attempt => Verdict::Committed,
        Some(current) if current > save => Verdict::Overtaken,
        Some(_) if !overwrite => Verdict::Taken,
        _ => Verdict::Open,
    }
}

/// The places in `all` of what the running program's `keep` deletes.
///
/// Each series in which that program has a checkpoint keeps `keep` of them, counted back from the
/// program's newest. So what others have saved since never costs it its own.
pub(crate) fn prunable(all: &[StoredSave<'_>], keep: u64) -> Vec<usize> {
    let mut counted = BTreeMap::<&Series, Vec<&StoredSave<'_>>>::new();
    for stored in all.iter().filter(|it| it.is_current && it.veto != Some(Veto::Users)) {
        counted.entry(&stored.series).or_default().push(stored);
    }
    let oldest_kept = |mut series: Vec<&StoredSave<'_>>| {
        series.sort_unstable_by_key(|stored| std::cmp::Reverse(stored.save));
        let nth = usize::try_from(keep.checked_sub(1)?).ok()?;
        let oldest = series.into_iter().skip_while(|stored| !stored.is_own).nth(nth)?;
        Some((oldest.save.order, oldest.save.said))
    };
    let cuts: BTreeMap<_, _> = (counted.into_iter())
        .filter_map(|(series, stored)| Some((series, oldest_kept(stored)?)))
        .collect();
    let goes = |it: &StoredSave<'_>| {
        it.veto.is_none()
            && cuts.get(&it.series).is_some_and(|&cut| (it.save.order, it.save.said) < cut)
    };
    (0..all.len()).filter(|&at| goes(&all[at])).collect()
}

/// The number of a name's next commit. Rivals pick the same one, so that only one can create it.
/// It is past any that was pruned, so that a pruner which wakes late cannot delete a new commit.
pub(crate) fn next_generation(last: u64, past_pruned: u64) -> u64 {
    last.saturating_add(1).max(past_pruned)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn save(order: u64, attempt: &str) -> Save<'_> {
        Save { order, said: order, attempt }
    }

    #[test]
    fn a_save_is_judged_by_its_order_and_not_by_when_it_arrives() {
        let current = Some(save(10, "a"));
        assert_eq!(judge(save(5, "b"), false, None), Verdict::Open);
        assert_eq!(judge(save(11, "a"), false, current), Verdict::Committed);
        assert_eq!(judge(save(9, "b"), true, current), Verdict::Overtaken);
        assert_eq!(judge(save(11, "b"), false, current), Verdict::Taken);
        assert_eq!(judge(save(11, "b"), true, current), Verdict::Open);
    }

    #[test]
    fn orders_and_generations_only_go_forward() {
        assert_eq!((next_order(7, 3), next_order(7, 7), next_order(7, 20)), (7, 8, 21));
        assert_eq!(
            [next_generation(0, 0), next_generation(4, 2), next_generation(0, 9)],
            [1, 5, 9]
        );
    }

    #[test]
    fn names_are_of_one_series_if_they_differ_only_in_their_numbers() {
        let same = |a, b| Series::of(a, None) == Series::of(b, Some(0));
        assert!(same("step-9", "step-0010") && same("epoch=1-loss=0.25", "epoch=12-loss=1.5"));
        assert!(!same("step-1", "best") && !same("step-1", "step-1-best") && !same("1", "1-1"));
        assert!(
            same("model1", "model2") && same("Epoch1-steps10-loss2.5", "Epoch2-steps20-loss1.25")
        );
        assert!(same("2026-01-01T09-00", "2026-01-02T10-30") && same("run1-step-5", "run1-step-6"));
        assert!(!same("run1-step-5", "run2-step-5") && !same("resnet18-9", "resnet50-9"));
        assert!(!same("step-1", "step-") && !same("step-1", "step-#"));
        assert_ne!(Series::of("shard-0-step-1", Some(0)), Series::of("shard-1-step-1", Some(1)));
    }

    fn stores() -> impl Strategy<Value = Vec<StoredSave<'static>>> {
        let name = prop::sample::select(vec!["step-1", "step-20", "step-3", "epoch-1", "best"]);
        let veto =
            prop::sample::select(vec![None, None, None, Some(Veto::Users), Some(Veto::Needed)]);
        let stored = (0..30u64, name, prop::bool::weighted(0.8), any::<bool>(), veto);
        let stored = stored.prop_map(|(order, name, is_current, is_own, veto)| StoredSave {
            save: save(order, "a"),
            series: Series::of(name, None),
            is_current,
            is_own,
            veto,
        });
        prop::collection::vec(stored, 0..24)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(11),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn only_what_has_keep_successors_up_to_the_programs_own_newest_is_pruned(
            all in stores(),
            keep in 0..5u64,
        ) {
            let pruned = prunable(&all, keep);
            for (at, stored) in all.iter().enumerate() {
                let peers = || all.iter().filter(|it| {
                    it.series == stored.series && it.is_current && it.veto != Some(Veto::Users)
                });
                let newest_own = peers().filter(|it| it.is_own).map(|it| it.save.order).max();
                let later = || peers().filter(|it| it.save.order > stored.save.order);
                let up_to = later().filter(|it| Some(it.save.order) <= newest_own).count() as u64;
                let before = later().filter(|it| Some(it.save.order) < newest_own).count() as u64;
                let may_go = stored.veto.is_none() && keep > 0 && up_to >= keep;
                prop_assert!(may_go || !pruned.contains(&at));
                prop_assert!(!(may_go && before + 1 >= keep) || pruned.contains(&at));
            }
        }

        #[test]
        fn a_larger_keep_or_a_checkpoint_that_was_not_seen_never_prunes_more(
            all in stores(),
            keep in 1..5u64,
        ) {
            let pruned = prunable(&all, keep);
            prop_assert!(prunable(&all, keep + 1).iter().all(|at| pruned.contains(at)));
            let seen = &all[..all.len() / 2];
            prop_assert!(prunable(seen, keep).iter().all(|at| pruned.contains(at)));
        }
    }
}
