//! Replacements against the allowance, and by class.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::format::stored::{ledger::Event, timings::Allowed};

#[derive(Default)]
pub(super) struct ReplacementCollector {
    ranks: BTreeMap<u64, RankReplacements>,
    /// Each class's number.
    classes: BTreeMap<String, usize>,
    pub swapped: u64,
}

#[derive(Default)]
struct RankReplacements {
    /// As of its latest pass, with the replacements since.
    allowance: Option<Allowed>,
    /// Whether that pass is the one being read.
    is_current: bool,
    /// The late sample's class and the stand-in's, by epoch and the samples served before.
    events: BTreeMap<(u64, u64), [usize; 2]>,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct Replacements {
    pub swapped: u64,
    pub replaced: u64,
    /// Unknown for ledgers that do not record it.
    pub allowed: Option<u64>,
    /// Ranks that have none of their allowance left, having used some.
    pub spent_ranks: Vec<u64>,
    /// The class that was missed most first.
    pub by_class: Vec<ClassCounts>,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct ClassCounts {
    /// A label, or else the top folder. Empty where there is neither.
    pub class: String,
    pub missed: u64,
    pub stood_in: u64,
}

impl ReplacementCollector {
    /// A pass begins at this place, so whatever the ledger had beyond it was undone.
    pub fn begin(&mut self, rank: u64, epoch: u64, served: u64) {
        self.ranks.entry(rank).or_default().events.split_off(&(epoch, served));
    }

    pub fn allow(&mut self, allowed: Allowed) {
        let rank = self.ranks.entry(allowed.pass.rank).or_default();
        rank.is_current = rank.allowance.is_none_or(|at| at.pass.began_us <= allowed.pass.began_us);
        if rank.is_current {
            rank.allowance = Some(allowed);
        }
    }

    pub fn replace(&mut self, late: &Event, stand_in: &str, labels: Option<[u64; 2]>) {
        let folder = |key: &str| key.split_once('/').map_or("", |(folder, _)| folder).to_owned();
        let names = match labels {
            Some(labels) => labels.map(|label| label.to_string()),
            None => [folder(&late.key), folder(stand_in)],
        };
        let classes = names.map(|name| {
            let next = self.classes.len();
            *self.classes.entry(name).or_insert(next)
        });
        let rank = self.ranks.entry(late.rank).or_default();
        rank.events.insert((late.epoch, late.at), classes);
        if let (Some(allowance), true) = (&mut rank.allowance, rank.is_current) {
            allowance.replaced = allowance.replaced.saturating_add(1);
        }
    }

    /// A job that changed its world size dealt its counts out anew, to the ranks of `world_size`.
    pub fn replacements(&self, world_size: u64) -> Replacements {
        let mut counts = vec![[0, 0]; self.classes.len()];
        for &[late, stand_in] in self.ranks.values().flat_map(|rank| rank.events.values()) {
            counts[late][0] += 1;
            counts[stand_in][1] += 1;
        }
        let class = |(name, &number): (&String, &usize)| {
            let [missed, stood_in] = counts[number];
            (missed + stood_in > 0).then(|| ClassCounts { class: name.clone(), missed, stood_in })
        };
        let mut by_class: Vec<_> = self.classes.iter().filter_map(class).collect();
        by_class.sort_by_key(|class| std::cmp::Reverse((class.missed, class.stood_in)));
        let allowances = self.ranks.values().filter_map(|rank| rank.allowance);
        let allowances: Vec<_> = allowances.filter(|at| at.pass.world_size == world_size).collect();
        let sum = |of: fn(&Allowed) -> u64| allowances.iter().map(of).reduce(u64::saturating_add);
        let spent = allowances.iter().filter(|at| at.replaced >= at.allowed.max(1));
        Replacements {
            swapped: self.swapped,
            replaced: (by_class.iter().map(|class| class.missed).sum::<u64>())
                .max(sum(|at| at.replaced).unwrap_or(0)),
            allowed: sum(|at| at.allowed),
            spent_ranks: spent.map(|at| at.pass.rank).collect(),
            by_class,
        }
    }
}
