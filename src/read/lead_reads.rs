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
            lead::{self, Fate, LeadReads, Place},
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
    /// For all of the node's leads, and whether some samples are sure to need it.
    pub room: OnceCell<(u64, bool)>,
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
        self.room.get().inspect(|&&(room, _)| self.area.share(room));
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

    fn has_room(&self, bytes: u64, gap: bool) -> bool {
        let Fetcher { disk, store, decoders, .. } = &*self.fetcher;
        let (Ok(view), Some(tier)) = (disk.view(), disk.tier()) else { return false };
        let is_busy =
            [&store.limiter, decoders].iter().any(|it| it.update(|it| it.has_queued_reads()));
        if is_busy || disk.write_refusal().is_some() || tier.uploads_are_running() {
            return false;
        }
        if self.room.get().is_none() {
            let Ok(status) = tier.status() else { return false };
            let mean = self.fetcher.mean_size();
            let Sizing { samples, lookahead_is_given } = self.sizing;
            let (capacity, data) = (status.capacity, samples.saturating_mul(mean));
            // Other nodes' samples are never kept.
            let is_needed = data > capacity || samples < self.fetcher.manifest.len();
            self.room.get_or_init(|| (lead::room(capacity, data, lookahead_is_given), is_needed));
            self.share_room();
        }
        // What is in flight when the cache fills needs the area too.
        let needs_area = !view.has_had_room()
            || self.area.is_in_use()
            || self.room.get().is_some_and(|&(_, is_needed)| is_needed);
        !needs_area || self.area.has_room(bytes, gap)
    }

    fn start(&mut self, mut wanted: Vec<Wanted<Place>>) -> Vec<(Wanted<Place>, Self::Pending)> {
        wanted.last().inspect(|last| self.area.segments.locked().ask_up_to(last.id));
        let looked_at = wanted.len() as u64;
        wanted.retain(|it| !self.hold(it.sample.index, it.id));
        self.hits_in_a_row = if wanted.is_empty() { self.hits_in_a_row + looked_at } else { 0 };
        let asker = Asker { lead: Some(Arc::downgrade(&self.area)), ..Asker::default() };
        // A read may end at once, and the window find its sample, before it is noted here.
        let mut origins = self.origins.locked();
        let reads = self.fetcher.start_reads(&indices(&wanted), &asker).unwrap_or_default();
        let note = |(wanted, (read, is_new)): (Wanted<Place>, _)| {
            // A node's share is filled ahead of time in any case, and is a hit from then on.
            let fills_share =
                wanted.id.epoch > self.epoch && self.fetcher.shares.is_own(wanted.sample.index);
            if is_new && !fills_share {
                origins.set(wanted.id, Origin::Store);
            }
            (wanted, LeadRead(wanted.sample.index, read))
        };
        wanted.into_iter().zip(reads).map(note).collect()
    }
}
