//! What a consumer is to be served. A plan is a function of the position, so plans compose.

use std::{iter, ops::Range, sync::Arc};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SampleId {
    /// Which of the plan's datasets it is in.
    pub source: usize,
    pub index: u64,
}

pub(crate) trait Plan {
    /// `u64::MAX` if it never ends.
    fn len(&self) -> u64;

    /// The item at `position`, which must be below the length.
    fn item(&self, position: u64) -> u64;

    /// The samples of an item, one at least. They arrive, move and are replaced together.
    fn samples(&self, item: u64) -> impl Iterator<Item = SampleId> {
        iter::once(SampleId { source: 0, index: item })
    }

    /// The positions whose samples lie beside this one's, and are best asked for with it.
    fn companions(&self, position: u64) -> Companions {
        Companions::none(position)
    }
}

/// Evenly spaced positions, among which is the one that was asked about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Companions {
    pub first: u64,
    pub every: u64,
    pub count: u64,
}

impl Companions {
    pub fn none(position: u64) -> Self {
        Self { first: position, every: 1, count: 1 }
    }

    pub fn positions(self) -> impl Iterator<Item = u64> {
        (0..self.count).map(move |nth| self.first + nth * self.every)
    }
}

/// Its items are its positions.
impl Plan for Vec<SampleId> {
    fn len(&self) -> u64 {
        self.as_slice().len() as u64
    }

    fn item(&self, position: u64) -> u64 {
        position
    }

    fn samples(&self, item: u64) -> impl Iterator<Item = SampleId> {
        iter::once(self[item as usize])
    }
}

impl Plan for Vec<u64> {
    fn len(&self) -> u64 {
        self.as_slice().len() as u64
    }

    fn item(&self, position: u64) -> u64 {
        self[position as usize]
    }
}

/// What a loader may serve, as numbered items. Without a subset, items are the dataset's samples.
#[derive(Debug, Clone, Default)]
pub(crate) struct Items {
    pub subset: Option<Arc<[u64]>>,
}

impl Items {
    pub fn index(&self, item: u64) -> u64 {
        self.subset.as_ref().map_or(item, |subset| subset[item as usize])
    }

    /// In a dataset of this many samples.
    pub fn len(&self, samples: u64) -> u64 {
        self.subset.as_ref().map_or(samples, |subset| subset.len() as u64)
    }
}

/// The items of several datasets, numbered through.
#[derive(Debug)]
pub(crate) struct Joined {
    /// Where each dataset's begin, and at last their count.
    firsts: Vec<u64>,
    pub items: Vec<Items>,
}

impl Joined {
    /// Each comes with the number of its dataset's samples.
    pub fn new(all: impl IntoIterator<Item = (Items, u64)>) -> Self {
        let (mut joined, mut end) = (Self { firsts: vec![0], items: Vec::new() }, 0_u64);
        for (items, samples) in all {
            end = end.saturating_add(items.len(samples));
            joined.firsts.push(end);
            joined.items.push(items);
        }
        joined
    }

    pub fn len(&self) -> u64 {
        self.firsts[self.items.len()]
    }

    pub fn range(&self, source: usize) -> Range<u64> {
        self.firsts[source]..self.firsts[source + 1]
    }

    pub fn sample(&self, item: u64) -> SampleId {
        let source = self.firsts[1..self.items.len()].partition_point(|&first| first <= item);
        SampleId { source, index: self.items[source].index(item - self.firsts[source]) }
    }
}

/// A plan whose items are those of several datasets, or places in their subsets.
pub(crate) struct Located<P>(pub P, pub Arc<Joined>);

impl<P: Plan> Plan for Located<P> {
    fn len(&self) -> u64 {
        self.0.len()
    }

    fn item(&self, position: u64) -> u64 {
        self.0.item(position)
    }

    fn samples(&self, item: u64) -> impl Iterator<Item = SampleId> {
        iter::once(self.1.sample(item))
    }

    fn companions(&self, position: u64) -> Companions {
        self.0.companions(position)
    }
}
