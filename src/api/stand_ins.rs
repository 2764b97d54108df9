//! Finds a resident sample to stand in for a late one.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{
    policy::{
        order::{items::Items, nest::Nest, plan::SampleId},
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

/// The payloads of an item's samples.
pub(crate) type Payloads = SmallVec<[(SampleId, Bytes); 1]>;

pub(crate) struct Pool<'a> {
    /// For each dataset.
    pub fetchers: &'a [Arc<Fetcher>],
    pub items: &'a Items,
    /// The only items that may stand in, each once, if not all may.
    pub only: Option<&'a [u64]>,
    pub classes: Option<&'a Classes>,
    /// Samples in memory that the disk did not take, by dataset.
    pub memory: &'a BTreeMap<usize, MemoryCache>,
}

impl Pool<'_> {
    /// For the item `late`: how many items of its source to look through, each by its number, and
    /// which of them are of its class.
    fn candidates(&self, late: u64) -> (u64, impl Fn(u64) -> u64, impl Fn(u64) -> bool) {
        let Self { fetchers, items, only, classes, .. } = *self;
        let (source, samples) = (items.source(late), items.samples(late));
        let folder_of = move |it: SampleId| fetchers[it.source].manifest.folder_of(it.index);
        let (all, name) = (items.range(source), folder_of(samples[0]));
        let folder = fetchers[samples[0].source].manifest.top_folder(samples[0].index);
        let span = match (only, classes, folder, &items.sources[source].0) {
            (Some(only), ..) => 0..only.len() as u64,
            (None, Some(Classes::TopFolder), Some(folder), Nest::Dataset(..)) => {
                all.start + folder.start..all.start + folder.end
            }
            _ => all,
        };
        let same_class = move |item: u64| match classes {
            None => true,
            Some(Classes::Labels(labels)) => labels[item as usize] == labels[late as usize],
            Some(Classes::TopFolder) => folder_of(items.first(item)) == name,
        };
        let item_at = move |nth: u64| only.map_or(span.start + nth, |only| only[nth as usize]);
        let is_fit = move |item| items.samples(item) != samples && same_class(item);
        (span.end.saturating_sub(span.start), item_at, is_fit)
    }

    /// Up to `most` items to try in turn for one that cannot be read, resident or not.
    pub fn alternatives(&self, bad: u64, random: &mut Random, most: usize) -> Vec<u64> {
        let (count, item_at, is_fit) = self.candidates(bad);
        stand_in::in_turn(count, random).map(item_at).filter(|&it| is_fit(it)).take(most).collect()
    }

    /// An item to stand in for the item `late`, all of which is resident.
    pub fn draw(
        &self,
        late: u64,
        random: &mut Random,
        barred: impl Fn(u64) -> bool,
        used: impl Fn(u64) -> bool,
    ) -> Option<(u64, Payloads)> {
        let Self { fetchers, items, memory, .. } = *self;
        let (count, item_at, is_fit) = self.candidates(late);
        let in_memory = |it: SampleId| memory.get(&it.source)?.peek(it.index);
        let is_here = |it: SampleId| {
            in_memory(it).is_some() || fetchers[it.source].resident(it.index).is_some()
        };
        let judge = |nth| match item_at(nth) {
            item if !(is_fit(item)
                && !barred(item)
                && items.to_read(item).into_iter().all(is_here)) =>
            {
                Candidate::Unfit
            }
            item if used(item) => Candidate::Used,
            _ => Candidate::Fresh,
        };
        let read = |it: SampleId| {
            let on_disk = || fetchers[it.source].local_unless_stalled(it.index);
            Some((it, in_memory(it).cloned().or_else(on_disk)?))
        };
        for _ in 0..DRAWS {
            let item = item_at(stand_in::draw(count, random, judge)?);
            if let Some(payloads) = items.to_read(item).into_iter().map(read).collect() {
                return Some((item, payloads));
            }
        }
        None
    }
}
