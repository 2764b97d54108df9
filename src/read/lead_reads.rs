//! Carries a lead's reads out: finds what the disk lacks, and has it put there and held.

use std::{
    cell::{Cell, OnceCell},
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use super::{
    Asker, Fetcher, PendingRead,
    lookup::indices,
    origins::{Origin, Origins},
};
use crate::{
    disk::{LeadArea, LeadSlot, Residence, Stored},
    policy::{
        eviction::Purpose,
        order::plan::{Plan, SampleId},
        schedule::{
            lead::{CacheUse, Fate, LeadReads, Place, Space},
            reads::Wanted,
        },
    },
    store::SharedLimiter,
    sys::{Lock, cores, page_cache::Reach},
};

/// Each epoch's plan.
pub(crate) type Plans<P> = Box<dyn Fn(u64) -> P + Send>;

/// What the lead's part of a full cache depends on.
#[derive(Debug, Clone)]
pub(crate) struct Sizing {
    /// How many of each source's samples this node reads.
    pub samples: Vec<u64>,
    /// It also reads some of other nodes', which are never kept.
    pub has_foreign: bool,
    pub lookahead_is_given: bool,
}

/// A sample, and its read.
pub(super) struct LeadRead(SampleId, PendingRead);

impl Drop for LeadRead {
    fn drop(&mut self) {
        self.1.mark(|marks| marks.is_passed = true);
    }
}

/// What the lead has of one source.
struct Held {
    area: Arc<LeadArea>,
    /// The bytes that it has looked at, by which the sources divide its room.
    asked: u64,
}

pub(super) struct DiskReads<P> {
    sources: Vec<Arc<Fetcher>>,
    /// The sources' stores and decoders, each once.
    limiters: Vec<Arc<SharedLimiter>>,
    slot: LeadSlot,
    held: BTreeMap<usize, Held>,
    sizing: Sizing,
    cores: u64,
    pub plans: Plans<P>,
    /// The one under way.
    pub epoch: u64,
    pub origins: Arc<Mutex<Origins>>,
    /// The cache's, once it has been asked.
    capacity: OnceCell<u64>,
    /// This lead's part of that.
    room: Cell<u64>,
    /// Samples that were on the disk already, since the last that was not.
    pub hits_in_a_row: u64,
    /// A sample found no place on the disk.
    pub was_refused: bool,
}

impl<P> DiskReads<P> {
    pub fn new(
        (sources, slot): (Vec<Arc<Fetcher>>, LeadSlot),
        sizing: Sizing,
        (plans, epoch): (Plans<P>, u64),
        origins: Arc<Mutex<Origins>>,
    ) -> Self {
        let both = |it: &Arc<Fetcher>| [it.store.limiter.clone(), it.decoders.clone()];
        let mut limiters: Vec<_> = sources.iter().flat_map(both).collect();
        limiters.sort_unstable_by_key(Arc::as_ptr);
        limiters.dedup_by_key(|limiter| Arc::as_ptr(limiter));
        let (held, capacity, room, hits_in_a_row, was_refused) = Default::default();
        Self {
            sources,
            limiters,
            slot,
            held,
            sizing,
            cores: cores() as u64,
            plans,
            epoch,
            origins,
            capacity,
            room,
            hits_in_a_row,
            was_refused,
        }
    }

    pub fn areas(&self) -> impl Iterator<Item = &LeadArea> {
        self.held.values().map(|held| &*held.area)
    }

    /// Whether the cache holds all of every source that is read.
    pub fn is_complete(&self) -> bool {
        let is_whole =
            |it: &Fetcher| it.disk.view().is_ok_and(|view| view.is_complete(it.manifest.len()));
        self.sources.iter().zip(&self.sizing.samples).all(|(it, &read)| read == 0 || is_whole(it))
    }

    pub fn fate(&mut self, place: Place, LeadRead(sample, read): &LeadRead) -> Fate {
        let Some(outcome) = read.outcome() else { return Fate::UnderWay };
        if read.marks().from_group {
            self.origins.locked().set(place, Origin::Group);
        }
        match outcome {
            Ok(_) if self.hold(*sample, place) => Fate::Settled,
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
        self.cache_use().inspect(|cache| self.room.set(self.slot.share(cache.room_for_leads())));
        self.divide_room();
    }

    pub fn share_processors(&self) {
        let ranks = 1 + self.slot.of_other_processes();
        self.limiters.iter().for_each(|it| it.update(|it| it.share_processors(self.cores, ranks)));
    }

    fn divide_room(&self) {
        let all = self.held.values().map(|held| u128::from(held.asked)).sum::<u128>().max(1);
        for Held { area, asked } in self.held.values() {
            area.set_room((u128::from(self.room.get()) * u128::from(*asked) / all) as u64);
        }
    }

    /// `None` until the cache has told its capacity, and while no source has a place in it.
    fn cache_use(&self) -> Option<CacheUse> {
        let data = self.sources.iter().zip(&self.sizing.samples);
        let views = self.sources.iter().filter_map(|source| source.disk.view().ok());
        Some(CacheUse {
            capacity: *self.capacity.get()?,
            data: data.map(|(it, n)| n.saturating_mul(it.mean_size())).fold(0, u64::saturating_add),
            is_crowded: views.map(|view| view.is_crowded()).max()?,
            passes_samples: self.sizing.has_foreign || self.areas().any(LeadArea::is_in_use),
            lookahead_is_given: self.sizing.lookahead_is_given,
        })
    }

    /// Whether the sample is on the disk, and stays there until the consumer is at `place`.
    fn hold(&self, SampleId { source, index }: SampleId, place: Place) -> bool {
        let fetcher = &self.sources[source];
        let (Ok(view), Some(Held { area, .. })) = (fetcher.disk.view(), self.held.get(&source))
        else {
            return false;
        };
        match area.residence(view, index, place) {
            Residence::Passing => {}
            residence => return residence == Residence::Held,
        }
        // Holding its segment on would soon hold them all, so it is copied to a new one.
        let Some(bytes) = fetcher.local(index, Reach::Disk) else { return false };
        if let Stored::NoRoom =
            fetcher.vouch(index, fetcher.keep(index, "", &bytes, &[Purpose::Sample]))
        {
            fetcher.keep_for_lead(area, index, &bytes);
        }
        area.residence(view, index, place) == Residence::Held
    }

    /// Starts to read samples of one source.
    fn start_missing(&self, wanted: &[Wanted<Place>]) -> Vec<(Wanted<Place>, LeadRead)> {
        let source = wanted[0].sample.source;
        let (fetcher, Some(held)) = (&self.sources[source], self.held.get(&source)) else {
            return Vec::new();
        };
        // A node's share is filled ahead of time in any case, and is a hit from then on.
        let is_fetched_for_its_place = |it: &&Wanted<Place>| {
            it.id.epoch == self.epoch || !fetcher.shares.is_own(it.sample.index)
        };
        let places = wanted.iter().rev().filter(is_fetched_for_its_place);
        let places: HashMap<u64, Place> = places.map(|it| (it.sample.index, it.id)).collect();
        let origins = self.origins.clone();
        let note = move |index| {
            places.get(&index).inspect(|&&place| origins.locked().set(place, Origin::Store));
        };
        let asker = Asker {
            lead: Some(Arc::downgrade(&held.area)),
            on_fetch: Some(Arc::new(note)),
            is_a_loader: true,
            ..Asker::default()
        };
        let reads = fetcher.start_reads(&indices(wanted), &asker).unwrap_or_default();
        wanted.iter().zip(reads).map(|(&it, (read, _))| (it, LeadRead(it.sample, read))).collect()
    }
}

impl<P> Drop for DiskReads<P> {
    fn drop(&mut self) {
        self.limiters.iter().for_each(|it| it.update(|it| it.share_processors(self.cores, 1)));
    }
}

impl<P: Plan> LeadReads for DiskReads<P> {
    type Plan = P;
    type Pending = LeadRead;

    fn plan(&self, epoch: u64) -> P {
        (self.plans)(epoch)
    }

    fn size(&self, sample: SampleId) -> u64 {
        self.sources[sample.source].size(sample.index)
    }

    fn space(&self) -> Option<Space> {
        let mut disks = self.sources.iter().map(|source| &source.disk);
        let (disk, tier) = (disks.find(|disk| disk.view().is_ok())?, &self.slot.tier);
        let is_busy = self.limiters.iter().any(|it| it.update(|it| it.has_queued_reads()));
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
        let taken = self.areas().map(|area| area.segments.locked().live_bytes()).sum();
        Some(Space::new(self.cache_use()?, self.room.get(), taken))
    }

    fn start(&mut self, mut wanted: Vec<Wanted<Place>>) -> Vec<(Wanted<Place>, Self::Pending)> {
        for &Wanted { id, sample: SampleId { source, .. }, size, .. } in &wanted {
            let Ok(view) = self.sources[source].disk.view() else { continue };
            let new = || Held { area: Arc::new(LeadArea::new(view)), asked: 1 };
            let held = self.held.entry(source).or_insert_with(new);
            held.asked = held.asked.saturating_add(size);
            held.area.segments.locked().ask_up_to(id);
        }
        self.divide_room();
        let looked_at = wanted.len() as u64;
        wanted.retain(|it| !self.hold(it.sample, it.id));
        self.hits_in_a_row = if wanted.is_empty() { self.hits_in_a_row + looked_at } else { 0 };
        wanted.sort_by_key(|it| it.sample.source);
        let by_source = wanted.chunk_by(|a, b| a.sample.source == b.sample.source);
        by_source.flat_map(|wanted| self.start_missing(wanted)).collect()
    }
}
