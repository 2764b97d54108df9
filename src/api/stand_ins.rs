//! Finds a resident sample to stand in for a late one.

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;

use crate::{
    policy::{
        order::plan::Items,
        random::Random,
        schedule::{
            allowance::Allowance,
            stand_in::{self, Candidate},
        },
    },
    read::{Fetcher, MemoryCache},
};

/// Draws are repeated when the sample drawn is evicted or damaged before it is read.
const DRAWS: usize = 4;

#[derive(Debug, Clone)]
pub(crate) enum Classes {
    TopFolder,
    /// One for each item.
    Labels(Arc<[u64]>),
}

#[derive(Debug, Clone)]
pub(crate) struct Substitution {
    pub max_replace: f64,
    pub classes: Option<Classes>,
    pub seed: u64,
}

impl Default for Substitution {
    fn default() -> Self {
        Self { max_replace: 0.0001, classes: None, seed: 0 }
    }
}

#[derive(Default)]
pub(super) struct Substituted {
    pub allowance: Allowance,
    pub used: HashSet<u64>,
}

pub(crate) struct Pool<'a> {
    pub fetcher: &'a Arc<Fetcher>,
    pub items: &'a Items,
    /// The only items that may stand in, each once, if not all may.
    pub only: Option<&'a [u64]>,
    pub classes: Option<&'a Classes>,
    /// Samples in memory that the disk did not take.
    pub memory: Option<&'a MemoryCache>,
}

impl Pool<'_> {
    /// For the item `late`: how many items to look through, each by its number, and which of them
    /// are of its class.
    fn candidates(&self, late: u64) -> (u64, impl Fn(u64) -> u64, impl Fn(u64) -> bool) {
        let Self { fetcher, items, only, classes, .. } = *self;
        let late_index = items.index(late);
        let manifest = &fetcher.manifest;
        let (folder, name) = (manifest.top_folder(late_index), manifest.folder_of(late_index));
        let span = match (only, classes, &folder) {
            (Some(only), ..) => 0..only.len() as u64,
            (None, Some(Classes::TopFolder), Some(folder)) if items.subset.is_none() => {
                folder.clone()
            }
            _ => 0..items.len(manifest.len()),
        };
        let same_class = move |item: u64| match (classes, &folder) {
            (None, _) => true,
            (Some(Classes::Labels(labels)), _) => labels[item as usize] == labels[late as usize],
            (Some(Classes::TopFolder), Some(folder)) => folder.contains(&items.index(item)),
            (Some(Classes::TopFolder), None) => manifest.folder_of(items.index(item)) == name,
        };
        let item_at = move |nth: u64| only.map_or(span.start + nth, |only| only[nth as usize]);
        let is_fit = move |item| items.index(item) != late_index && same_class(item);
        (span.end.saturating_sub(span.start), item_at, is_fit)
    }

    /// Up to `most` items to try in turn for one that cannot be read, resident or not.
    pub fn alternatives(&self, bad: u64, random: &mut Random, most: usize) -> Vec<u64> {
        let (count, item_at, is_fit) = self.candidates(bad);
        stand_in::in_turn(count, random).map(item_at).filter(|&it| is_fit(it)).take(most).collect()
    }

    /// An item to stand in for the item `late`, and its bytes.
    pub fn draw(
        &self,
        late: u64,
        random: &mut Random,
        barred: impl Fn(u64) -> bool,
        used: impl Fn(u64) -> bool,
    ) -> Option<(u64, Bytes)> {
        let Self { fetcher, items, memory, .. } = *self;
        let (count, item_at, is_fit) = self.candidates(late);
        let in_memory = |index| memory.and_then(|memory| memory.peek(index));
        let judge = |nth| {
            let (item, index) = (item_at(nth), items.index(item_at(nth)));
            let fit = is_fit(item) && !barred(item);
            match fit && (in_memory(index).is_some() || fetcher.resident(index).is_some()) {
                false => Candidate::Unfit,
                true if used(item) => Candidate::Used,
                true => Candidate::Fresh,
            }
        };
        for _ in 0..DRAWS {
            let item = item_at(stand_in::draw(count, random, judge)?);
            let index = items.index(item);
            if let Some(bytes) =
                in_memory(index).cloned().or_else(|| fetcher.local_unless_stalled(index))
            {
                return Some((item, bytes));
            }
        }
        None
    }
}
