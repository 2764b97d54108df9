//! Carries a lead's reads out: finds what the disk lacks, and has it put there and held.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::{Asker, Fetcher, PendingRead, lookup::indices, pending::Marks};
use crate::{
    disk::{LeadArea, Residence, Stored},
    policy::{
        eviction::Purpose,
        order::plan::{Plan, SampleId},
        schedule::{
            lead::{CacheUse, Fate, LeadReads, Place, Space},
            reads::Wanted,
        },
    },
    sys::{Lock, page_cache::Reach},
};

/// Each epoch's plan.
pub(crate) type Plans<P> = Box<dyn Fn(u64) -> P + Send>;

/// What the lead's part of a full cache depends on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sizing {
    /// How many of the dataset's samples this node reads.
    pub samples: u64,
    /// It also reads some of other nodes', which are never kept.
    pub has_foreign: bool,
    pub lookahead_is_given: bool,
}

/// Where a lead got a sample. It is on the disk when the window looks, but it is no hit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Store,
    Group,
}

/// Two bits for each place, by the first of 64.
#[derive(Default)]
pub(super) struct Origins(BTreeMap<Place, [u64; 2]>);

impl Origins {
    pub fn get(&self, place: Place) -> Option<Origin> {
        let (first, bit) = Self::locate(place);
        let [store, group] = self.0.get(&first)?.map(|bits| bits & bit != 0);
        store.then_some(if group { Origin::Group } else { Origin::Store })
    }

    pub fn forget_before(&mut self, place: Place) {
        while let Some(oldest) = self.0.first_entry().filter(|it| *it.key() < Self::locate(place).0)
        {
            oldest.remove();
        }
    }

    fn set(&mut self, place: Place, origin: Origin) {
        let (first, bit) = Self::locate(place);
        self.0.entry(first).or_default()[origin as usize] |= bit;
    }

    fn clear(&mut self, place: Place) {
        let (first, bit) = Self::locate(place);
        self.0.entry(first).and_modify(|[store, _]| *store &= !bit);
    }

    fn locate(place: Place) -> (Place, u64) {
        (Place { position: place.position / 64 * 64, ..place }, 1 << (place.position % 64))
    }
}

/// A sample's index, and its read.
pub(super) struct LeadRead(u64, PendingRead);

impl Drop for LeadRead {
    fn drop(&mut self) {
        self.1.mark(|marks| marks.is_passed = true);
    }
}

pub(super) struct DiskReads<P> {
    pub fetcher: Arc<Fetcher>,
    pub plans: Plans<P>,
    pub area: Arc<LeadArea>,
    pub sizing: Sizing,
    /// The one under way.
    pub epoch: u64,
    pub origins: Arc<Mutex<Origins>>,
    /// The cache's, once it has been asked.
    pub capacity: OnceCell<u64>,
    /// Samples that were on the disk already, since the last that was not.
    pub hits_in_a_row: u64,
    /// A sample found no place on the disk.
    pub was_refused: bool,
}

impl<P> DiskReads<P> {
    pub fn fate(&mut self, place: Place, LeadRead(index, read): &LeadRead) -> Fate {
        let Some(outcome) = read.outcome() else { return Fate::UnderWay };
        let Marks { from_group, fetched, .. } = read.marks();
        match from_group {
            true => self.origins.locked().set(place, Origin::Group),
            // Another process brought it, or the store only confirmed the copy on the disk.
            false if !fetched => self.origins.locked().clear(place),
            false => {}
        }
        match outcome {
            Ok(_) if self.hold(*index, place) => Fate::Settled,
            Ok(_) => {
                self.was_refused = true;
                Fate::Lost
            }
            Err(error) if error.is_transient() => Fate::Lost,
            Err(_) => Fate::Settled,
        }
    }

    /// Takes this lead's part of the room.
    pub fn share_room(&self) {
        self.cache_use().inspect(|cache| self.area.share(cache.room_for_leads()));
    }

    /// `None` until the cache has told its capacity.
    fn cache_use(&self) -> Option<CacheUse> {
        Some(CacheUse {
            capacity: *self.capacity.get()?,
            data: self.sizing.samples.saturating_mul(self.fetcher.mean_size()),
            is_crowded: self.fetcher.disk.view().ok()?.is_crowded(),
            passes_samples: self.sizing.has_foreign || self.area.is_in_use(),
            lookahead_is_given: self.sizing.lookahead_is_given,
        })
    }

    /// Whether the sample is on the disk, and stays there until the consumer is at `place`.
    fn hold(&self, index: u64, place: Place) -> bool {
        let (fetcher, Ok(view)) = (&self.fetcher, self.fetcher.disk.view()) else { return false };
        match self.area.residence(view, index, place) {
            Residence::Passing => {}
            residence => return residence == Residence::Held,
        }
        // Holding its segment on would soon hold them all, so it is copied to a new one.
        let Some(bytes) = fetcher.local(index, Reach::Disk) else { return false };
        if let Stored::NoRoom =
            fetcher.vouch(index, fetcher.keep(index, "", &bytes, &[Purpose::Sample]))
        {
            fetcher.keep_for_lead(&self.area, index, &bytes);
        }
        self.area.residence(view, index, place) == Residence::Held
    }
}

impl<P: Plan> LeadReads for DiskReads<P> {
    type Plan = P;
    type Pending = LeadRead;

    fn plan(&self, epoch: u64) -> P {
        (self.plans)(epoch)
    }

    fn size(&self, sample: SampleId) -> u64 {
        self.fetcher.size(sample.index)
    }

    fn space(&self) -> Option<Space> {
        let Fetcher { disk, store, decoders, .. } = &*self.fetcher;
        let tier = disk.view().ok().and(disk.tier())?;
        let is_busy =
            [&store.limiter, decoders].iter().any(|it| it.update(|it| it.has_queued_reads()));
        if is_busy
            || disk.write_refusal().is_some()
            || tier.uploads_are_running()
            || tier.is_closed()
        {
            return None;
        }
        if self.capacity.get().is_none() {
            self.capacity.set(tier.status().ok()?.capacity).ok()?;
            self.share_room();
        }
        let (room, taken) = self.area.room();
        Some(Space::new(self.cache_use()?, room, taken))
    }

    fn start(&mut self, mut wanted: Vec<Wanted<Place>>) -> Vec<(Wanted<Place>, Self::Pending)> {
        wanted.last().inspect(|last| self.area.segments.locked().ask_up_to(last.id));
        let looked_at = wanted.len() as u64;
        wanted.retain(|it| !self.hold(it.sample.index, it.id));
        self.hits_in_a_row = if wanted.is_empty() { self.hits_in_a_row + looked_at } else { 0 };
        let asker =
            Asker { lead: Some(Arc::downgrade(&self.area)), is_a_loader: true, ..Asker::default() };
        // A node's share is filled ahead of time in any case, and is a hit from then on.
        let is_fetched_for_its_place = |it: &&Wanted<Place>| {
            it.id.epoch == self.epoch || !self.fetcher.shares.is_own(it.sample.index)
        };
        // Beforehand, since a read may end at once and the window find its sample. The lock is not
        // kept while reads start, or the training would wait for it.
        let mut origins = self.origins.locked();
        wanted
            .iter()
            .filter(is_fetched_for_its_place)
            .for_each(|it| origins.set(it.id, Origin::Store));
        drop(origins);
        let reads = self.fetcher.start_reads(&indices(&wanted), &asker).unwrap_or_default();
        let note = |(wanted, (read, is_new)): (Wanted<Place>, (_, bool))| {
            if !is_new {
                self.origins.locked().clear(wanted.id);
            }
            (wanted, LeadRead(wanted.sample.index, read))
        };
        wanted.into_iter().zip(reads).map(note).collect()
    }
}
