//! Items that are made of the samples of several datasets: subsets, sums and pairs of them, and batches.

use std::sync::Arc;

use super::plan::SampleId;

/// Ends each batch of an order that is given in batches.
pub(crate) const END_OF_BATCH: u64 = u64::MAX;

/// Numbered items, as a function of the number.
#[derive(Debug, Clone)]
pub enum Nest {
    /// The samples of the dataset with this number, of which there are so many.
    Dataset(usize, u64),
    /// These items of another, in this order.
    Subset(Box<Nest>, Arc<[u64]>),
    /// The items of each in turn, with where each one's end.
    Concat(Vec<(Nest, u64)>),
    /// Each item is that of the same number in all.
    Stack(Vec<Nest>),
}

impl Nest {
    /// The items of each in turn.
    pub fn concat(parts: Vec<Self>) -> Self {
        Self::Concat(Self::with_ends(parts))
    }

    /// Just these of its items, in this order.
    pub fn subset(self, items: Arc<[u64]>) -> Self {
        Self::Subset(Box::new(self), items)
    }

    pub(super) fn with_ends(parts: Vec<Self>) -> Vec<(Self, u64)> {
        let mut end = 0_u64;
        let with_end = |part: Self| {
            end = end.saturating_add(part.len());
            (part, end)
        };
        parts.into_iter().map(with_end).collect()
    }

    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Dataset(_, len) => *len,
            Self::Subset(_, items) => items.len() as u64,
            Self::Concat(parts) => parts.last().map_or(0, |(_, end)| *end),
            Self::Stack(parts) => parts.first().map_or(0, Self::len),
        }
    }

    /// Whether every item is of samples that datasets of these lengths have.
    pub(crate) fn is_sound(&self, lengths: &[u64]) -> bool {
        match self {
            Self::Dataset(source, len) => lengths.get(*source) == Some(len),
            Self::Subset(of, items) => {
                of.is_sound(lengths) && items.iter().max().is_none_or(|&last| last < of.len())
            }
            Self::Concat(parts) => parts.iter().all(|(part, _)| part.is_sound(lengths)),
            Self::Stack(parts) => {
                parts.iter().all(|it| it.is_sound(lengths) && it.len() == self.len())
            }
        }
    }

    pub(super) fn add_samples(&self, item: u64, to: &mut impl Extend<SampleId>) {
        match self {
            Self::Dataset(source, _) => to.extend([SampleId { source: *source, index: item }]),
            Self::Subset(of, items) => of.add_samples(items[item as usize], to),
            Self::Concat(parts) => {
                let (part, end) = &parts[parts.partition_point(|(_, end)| *end <= item)];
                part.add_samples(item - (end - part.len()), to);
            }
            Self::Stack(parts) => parts.iter().for_each(|part| part.add_samples(item, to)),
        }
    }
}

/// An order in which [`END_OF_BATCH`] follows each batch.
#[derive(Debug)]
pub(crate) struct Batched {
    order: Arc<[u64]>,
    ends: Vec<usize>,
}

impl Batched {
    /// `None` if a batch is empty or has no end.
    pub fn new(order: Arc<[u64]>) -> Option<Self> {
        let ends = (0..order.len()).filter(|&at| order[at] == END_OF_BATCH).collect();
        let this = Self { order, ends };
        let is_ended = this.order.last().is_none_or(|&last| last == END_OF_BATCH);
        (is_ended && (0..this.len()).all(|batch| !this.items(batch).is_empty())).then_some(this)
    }

    pub fn len(&self) -> u64 {
        self.ends.len() as u64
    }

    pub fn items(&self, batch: u64) -> &[u64] {
        let start = batch.checked_sub(1).map_or(0, |before| self.ends[before as usize] + 1);
        &self.order[start..self.ends[batch as usize]]
    }

    /// Of a batch, and one at least.
    pub fn mean_size(&self) -> u64 {
        (self.order.len() as u64 - self.len()).div_ceil(self.len().max(1)).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subsets_sums_and_pairs_compose() {
        let (a, b) = (Nest::Dataset(0, 2), Nest::Dataset(1, 9));
        let picked = |items: &[u64]| Nest::Subset(Box::new(b.clone()), items.into());
        let sum = Nest::concat(vec![picked(&[]), a.clone(), picked(&[]), picked(&[8])]);
        let pairs = Nest::Stack(vec![sum, picked(&[3, 3, 0])]);
        let samples = |item| {
            let mut all = Vec::new();
            pairs.add_samples(item, &mut all);
            all.into_iter().map(|it| (it.source, it.index)).collect::<Vec<_>>()
        };
        assert_eq!([0, 1, 2].map(samples), [[(0, 0), (1, 3)], [(0, 1), (1, 3)], [(1, 8), (1, 0)]]);
        assert!(pairs.is_sound(&[2, 9]) && !pairs.is_sound(&[2, 8]) && !pairs.is_sound(&[2]));
        assert!(!picked(&[9]).is_sound(&[2, 9]) && !Nest::Stack(vec![a, b]).is_sound(&[2, 9]));
    }

    #[test]
    fn a_batch_is_never_empty_or_unended() {
        let of = |order: &[u64]| Batched::new(order.into());
        let batches = of(&[4, 5, END_OF_BATCH, 6, END_OF_BATCH]).unwrap();
        assert_eq!((batches.len(), batches.items(0), batches.items(1)), (2, &[4, 5][..], &[6][..]));
        assert!(of(&[]).is_some() && of(&[1]).is_none() && of(&[END_OF_BATCH]).is_none());
    }
}
