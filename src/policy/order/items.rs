//! What a loader may serve, as numbered items, and the samples that each is made of.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{
    nest::{Batched, Nest},
    plan::{Companions, Plan, SampleId},
};

pub(crate) type Samples = SmallVec<[SampleId; 2]>;

/// The items of a loader's sources, numbered through. A mixture has several sources, and a source
/// may be made of several datasets.
#[derive(Debug, Clone)]
pub(crate) struct Items {
    /// Each with where its items end.
    pub sources: Vec<(Nest, u64)>,
    /// What is read in place of a large file whose reader will want only a part: its first chunk.
    pub first_chunks: BTreeMap<SampleId, SampleId>,
}

impl Items {
    pub fn new(sources: Vec<Nest>) -> Self {
        Self { sources: Nest::with_ends(sources), first_chunks: BTreeMap::new() }
    }

    pub fn len(&self) -> u64 {
        self.sources.last().map_or(0, |(_, end)| *end)
    }

    pub fn range(&self, source: usize) -> Range<u64> {
        let (nest, end) = &self.sources[source];
        end - nest.len()..*end
    }

    pub fn source(&self, item: u64) -> usize {
        self.sources.partition_point(|(_, end)| *end <= item)
    }

    /// Those that it is made of, one at least.
    pub fn samples(&self, item: u64) -> Samples {
        let (source, mut samples) = (self.source(item), Samples::new());
        self.sources[source].0.add_samples(item - self.range(source).start, &mut samples);
        samples
    }

    /// The one that it is named after.
    pub fn first(&self, item: u64) -> SampleId {
        self.samples(item)[0]
    }

    /// Those that are read ahead for it.
    pub fn to_read(&self, item: u64) -> Samples {
        let mut samples = self.samples(item);
        for sample in samples.iter_mut().filter(|_| !self.first_chunks.is_empty()) {
            *sample = self.first_chunks.get(sample).copied().unwrap_or(*sample);
        }
        samples
    }
}

/// A plan whose items are a loader's, or batches of those.
#[derive(Clone)]
pub(crate) struct Located<P> {
    pub order: P,
    pub items: Arc<Items>,
    pub batches: Option<Arc<Batched>>,
}

impl<P> Located<P> {
    /// How many of the loader's items one of the plan's usually stands for.
    pub fn mean_members(&self) -> u64 {
        self.batches.as_ref().map_or(1, |batches| batches.mean_size())
    }

    /// The loader's items that one of the plan's stands for.
    pub fn members<'a>(&'a self, item: &'a u64) -> &'a [u64] {
        self.batches.as_ref().map_or(std::slice::from_ref(item), |batches| batches.items(*item))
    }
}

impl<P: Plan> Plan for Located<P> {
    fn len(&self) -> u64 {
        self.order.len()
    }

    fn item(&self, position: u64) -> u64 {
        self.order.item(position)
    }

    fn samples(&self, item: u64) -> impl Iterator<Item = SampleId> {
        let mut samples = match &self.batches {
            None => self.items.to_read(item),
            Some(it) => it.items(item).iter().flat_map(|&item| self.items.to_read(item)).collect(),
        };
        // One file may hold all the labels of a batch.
        if samples.len() > 1 {
            samples.sort_unstable();
            samples.dedup();
        }
        samples.into_iter()
    }

    fn companions(&self, position: u64) -> Companions {
        self.order.companions(position)
    }
}
