//! What a consumer is to be served. A plan is a function of the position, so plans compose.

use std::iter;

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
