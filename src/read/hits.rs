//! Samples that are on the local disk.

use std::{
    borrow::Cow,
    mem::MaybeUninit,
    sync::{Arc, mpsc},
};

use bytes::Bytes;

use super::Fetcher;
use crate::{
    disk::{ChunkedRecord, TableEntry, View},
    format::stored::{
        manifest::Spot,
        segment::{Identity, IdentityCheck},
    },
    policy::disk_health::LATE_READ,
    sys::{meters, page_cache::Reach, runtime},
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
    pub fn local(&self, index: u64, reach: Reach) -> Option<Bytes> {
        let on_disk = || {
            let (view, spot) = (self.disk.view().ok()?, self.manifest.spot(index)?);
            Hit { fetcher: self, view, index, spot, listed: view.find(index, reach)? }.read()
        };
        on_disk().or_else(|| self.in_memory(index))
    }

    /// Finds a batch that is about to be read. Those of its samples that are not in the page cache
    /// start to come from the disk side by side.
    pub fn hits(&self, indices: &[u64], reach: Reach) -> Vec<Option<Hit<'_>>> {
        let Ok(view) = self.disk.view() else { return indices.iter().map(|_| None).collect() };
        self.manifest.preload(indices);
        let hit = |(&index, listed): (&u64, Option<TableEntry>)| {
            self.accepted.prefetch(index);
            let (listed, spot) = (listed?, self.manifest.spot(index)?);
            Some(Hit { fetcher: self, view, index, listed, spot })
        };
        indices.iter().zip(view.find_all(indices, reach)).map(hit).collect()
    }

    /// The payloads of those that are on the disk, read on another thread. If the disk stalls, none are.
    pub async fn read_from_disk(self: &Arc<Self>, indices: Vec<u64>) -> Vec<Option<Bytes>> {
        let (fetcher, count) = (self.clone(), indices.len());
        let bytes = indices.iter().map(|&index| self.size(index)).fold(0, u64::saturating_add);
        let read = move || {
            fetcher.hits(&indices, Reach::Disk).into_iter().map(|hit| hit?.read()).collect()
        };
        self.disk.read(bytes, read).await.unwrap_or_else(|| vec![None; count])
    }

    /// A large sample that is on the disk, to be read in parts.
    pub(crate) async fn local_in_chunks(self: &Arc<Self>, index: u64) -> Option<ChunkedRecord> {
        let fetcher = self.may_hold(index).then(|| self.clone())?;
        let open = move || {
            let hit = fetcher.hits(&[index], Reach::Disk).pop()??;
            let wanted = fetcher.identity_of((hit.view, &hit.listed), &hit.spot, "");
            hit.view.in_chunks(&hit.listed, &wanted)
        };
        self.disk.read(self.size(index), open).await?
    }

    /// False only if the sample is not on the disk. This never waits for the disk.
    pub(crate) fn may_hold(&self, index: u64) -> bool {
        self.disk.view().is_ok_and(|view| view.may_hold(index..index.saturating_add(1)))
    }

    /// [`local`](Self::local), of which the caller's thread reads only what is in memory, since a
    /// disk may hang.
    pub(crate) async fn local_apart(self: &Arc<Self>, index: u64) -> Option<Bytes> {
        match self.local(index, Reach::Memory) {
            None if self.may_hold(index) => {
                Box::pin(self.read_from_disk(vec![index])).await.pop()?
            }
            found => found,
        }
    }

    /// The same for a caller who cannot await, and may block for as long as a sound disk takes.
    pub(crate) fn local_unless_stalled(self: &Arc<Self>, index: u64) -> Option<Bytes> {
        self.local(index, Reach::Memory).or_else(|| {
            let (fetcher, (answer, answered)) = (self.clone(), mpsc::sync_channel(1));
            let read = async move { answer.send(fetcher.read_from_disk(vec![index]).await) };
            runtime().ok()?.spawn(read);
            answered.recv_timeout(2 * LATE_READ).ok()?.pop()?
        })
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
        self.view.read(&self.listed, self).inspect(|_| self.count())
    }

    /// Fills a buffer of its [`size`](Self::size) with the payload, and says whether that passed
    /// the check. If not, the buffer may hold anything, or nothing.
    pub fn read_into(&self, payload: &mut [MaybeUninit<u8>]) -> bool {
        self.view.read_into(&self.listed, self, payload).map(|()| self.count()).is_some()
    }

    fn count(&self) {
        if self.spot.map.is_none() && self.spot.entry.size.is_none() {
            self.fetcher.saw(self.index, self.size() as u64);
        }
        meters::DISK_READS.add(1);
        meters::DISK_BYTES.add(self.size() as u64);
    }
}

impl IdentityCheck for Hit<'_> {
    fn accepts(&self, stored: &Identity) -> bool {
        let Self { fetcher, view, index, spot, listed } = self;
        if fetcher.accepted.contains(*index, stored) {
            return true;
        }
        let is_right = fetcher.identity_of((view, listed), spot, "").accepts(stored);
        if is_right && spot.map.is_none() && listed.is_mapped() {
            fetcher.accepted.insert(*index, stored, fetcher.manifest.len());
        }
        is_right
    }
}
