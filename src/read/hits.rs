//! Samples that are on the local disk.

use std::{borrow::Cow, mem::MaybeUninit};

use bytes::Bytes;

use super::Fetcher;
use crate::{
    disk::{TableEntry, View},
    format::stored::manifest::Spot,
    sys::meters,
};

/// A sample that the table lists. Reading it may yet find it evicted or damaged.
pub struct Hit<'a> {
    fetcher: &'a Fetcher,
    view: &'a View,
    index: u64,
    pub(crate) spot: Spot<'a>,
    listed: TableEntry,
}

impl Fetcher {
    /// A sample's payload, if no store need be asked for it.
    pub fn local(&self, index: u64) -> Option<Bytes> {
        let on_disk = || {
            let (view, spot) = (self.disk.view().ok()?, self.manifest.spot(index)?);
            Hit { fetcher: self, view, index, spot, listed: view.find(index)? }.read()
        };
        on_disk().or_else(|| self.in_memory(index))
    }

    /// Finds a batch that is about to be read. Those of its samples that are not in the page cache
    /// start to come from the disk side by side.
    pub fn hits(&self, indices: &[u64]) -> Vec<Option<Hit<'_>>> {
        let Ok(view) = self.disk.view() else { return indices.iter().map(|_| None).collect() };
        self.manifest.preload(indices);
        let hit = |(&index, listed): (&u64, Option<TableEntry>)| {
            let (listed, spot) = (listed?, self.manifest.spot(index)?);
            Some(Hit { fetcher: self, view, index, listed, spot })
        };
        indices.iter().zip(view.find_all(indices)).map(hit).collect()
    }
}

impl<'a> Hit<'a> {
    /// The sample's key.
    pub fn key(&self) -> Cow<'a, str> {
        self.spot.key()
    }

    /// The length of its payload, which nothing has checked yet.
    pub fn size(&self) -> usize {
        self.listed.size()
    }

    /// Its payload, checked.
    pub fn read(&self) -> Option<Bytes> {
        let wanted = self.fetcher.identity(&self.spot, "");
        self.view.read(&self.listed, &wanted).inspect(|_| self.count())
    }

    /// Fills a buffer of its [`size`](Self::size) with the payload, and says whether that passed
    /// the check. If not, the buffer may hold anything, or nothing.
    pub fn read_into(&self, payload: &mut [MaybeUninit<u8>]) -> bool {
        let wanted = self.fetcher.identity(&self.spot, "");
        self.view.read_into(&self.listed, &wanted, payload).map(|()| self.count()).is_some()
    }

    fn count(&self) {
        if self.spot.map.is_none() && self.spot.entry.size.is_none() {
            self.fetcher.saw(self.index, self.size() as u64);
        }
        meters::DISK_READS.add(1);
        meters::DISK_BYTES.add(self.size() as u64);
    }
}
