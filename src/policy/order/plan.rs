//! What a consumer is to be served. A plan is a function of the position, so plans compose.

use std::{iter, sync::Arc};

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

/// A plan whose items are places in a subset.
pub(crate) struct Subset<P>(pub P, pub Items);

impl<P: Plan> Plan for Subset<P> {
    fn len(&self) -> u64 {
        self.0.len()
    }

    fn item(&self, position: u64) -> u64 {
        self.0.item(position)
    }

    fn samples(&self, item: u64) -> impl Iterator<Item = SampleId> {
        self.0.samples(self.1.index(item))
    }
}
