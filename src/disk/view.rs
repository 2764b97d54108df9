//! One dataset's samples in the tier, by sample number.

use std::{
    collections::BTreeMap,
    fs::File,
    mem::MaybeUninit,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use bytes::Bytes;
use smallvec::SmallVec;

use super::{
    ChunkedRecord, DiskTier, dataset_id,
    folder::{Kind, Name},
    owner_client::Usage,
    pins::{Pins, Unpin},
    protocol::{Reply, Request, Unseen},
    reader::{self, Miss, RecordRef},
    reindex,
    relatives::{Lenders, Relative},
    table::Table,
    writer::{Refusal, SegmentWriter},
};
use crate::{
    Error,
    format::stored::{
        manifest::Manifest,
        segment::{Identity, IdentityCheck},
        table::{RecordLocation, TableSlot},
    },
    policy::{
        disk_health::Access,
        eviction::{Purpose, is_wasted},
        paging::Paging,
    },
    sys::{Claim, Lock, guarded_map::Guard, page_cache::Reach, unix_millis},
};

/// Samples of a lead that may wait for their slots. Beyond that the oldest are given up.
const MAX_UNLISTED: usize = 1 << 16;
/// Looking at more slots than this costs as much as leaving the async workers.
const LOOKED_AT: u64 = 8;
/// In the order of their declaration.
const PURPOSES: [Purpose; 3] = [Purpose::Sample, Purpose::Late, Purpose::Window];

/// What became of a sample that was offered to the tier.
#[derive(Debug, Clone)]
pub(crate) enum Stored {
    Kept,
    NoRoom,
    Failed(Error),
}

/// A sample that the table lists.
#[derive(Clone)]
pub(crate) struct TableEntry {
    index: u64,
    record: RecordRef,
    marked: bool,
}

impl TableEntry {
    pub fn size(&self) -> usize {
        self.record.place.len as usize
    }

    /// Whether it is among what this process reads again and again.
    pub fn is_mapped(&self) -> bool {
        self.record.is_mapped()
    }
}

pub(crate) struct View {
    /// For each of [`PURPOSES`]. First, so that they seal their segments before the tier can close.
    writers: [Mutex<SegmentWriter>; 3],
    pub(super) tier: Arc<DiskTier>,
    table: Table,
    pub(super) lenders: Lenders,
    pub(super) usage: Arc<Usage>,
    pins: Mutex<Pins>,
    /// In a table with fewer slots than samples: those of a lead whose slots others have.
    unlisted: Mutex<BTreeMap<u64, RecordLocation>>,
    /// The bits of a [`Paging`]. Threads that race for it only probe more or less often.
    paging: AtomicU32,
    /// Whether a sample has been refused, or may be for lack of a slot.
    crowded: AtomicBool,
    /// A sample is found only if it has been checked against the store since this time.
    since: Option<u64>,
}

/// Its name, and the slots that a sample takes. A table that notes checks has a name of its own, so
/// that no release mistakes its slots.
fn table_of(store: &str, manifest: &Manifest) -> (Name, u64) {
    let (id, width) = match manifest.is_unversioned() {
        true => (!manifest.contents(), 2),
        false => (manifest.contents(), 1),
    };
    (Name { dataset: dataset_id(store), kind: Kind::Table, id }, width)
}

/// Has the owner make the table if need be, and name the segments that it has not taken in.
fn attach(tier: &DiskTier, store: &str, manifest: &Manifest) -> Result<Vec<Unseen>, Error> {
    let ((table, width), sample_bytes) = (table_of(store, manifest), manifest.mean_in_shards());
    let (samples, sample_bytes) = (manifest.len() * width, sample_bytes.unwrap_or(0));
    match tier.owner.call(Request::Attach { table, store: store.into(), samples, sample_bytes })? {
        Reply::Attached(unseen) => Ok(unseen),
        Reply::Full => Err(tier.folder.error(&format!("it has no room for the index of {store}"))),
        other => Err(other.into_error()),
    }
}

impl View {
    /// The error says why this dataset cannot be cached. The user has been warned.
    pub fn open(tier: &Arc<DiskTier>, store: &str, manifest: &Manifest) -> Result<Self, Error> {
        let (name @ Name { dataset, .. }, width) = table_of(store, manifest);
        let usage = tier.owner.hold(dataset, Some(name));
        let unseen = attach(tier, store, manifest);
        // Without an owner, what is cached already can still be read.
        let Some(table) = Table::open(&tier.folder, name, manifest.len(), width, tier.reader.mmap)
        else {
            let error = unseen.err().unwrap_or(tier.folder.error(&"a table cannot be opened"));
            return Err(error).inspect_err(|error| tier.warn_of_writes(error));
        };
        let lenders = Lenders::of(tier, store, unseen.as_deref().unwrap_or_default());
        match unseen {
            Ok(unseen) => reindex::reindex(tier, name, &table, (store, &lenders), manifest, unseen),
            Err(error) => tier.warn_of_writes(&error),
        }
        let writer =
            |purpose| SegmentWriter::new(&tier.owner, &tier.reader, dataset, table.id, purpose);
        let (writers, tier) = (PURPOSES.map(writer).map(Mutex::new), tier.clone());
        let ((pins, unlisted, paging, since), crowded) =
            (Default::default(), table.is_shared().into());
        Ok(Self { writers, tier, table, lenders, usage, pins, unlisted, paging, crowded, since })
    }

    /// Takes in what has been cached under the folders above and below since this was opened.
    pub fn catch_up(&self, store: &str, manifest: &Manifest) {
        let tier = &self.tier;
        // The owner might replace a table that was cut short.
        if !self.table.is_shared()
            && !tier.relatives(store, std::iter::empty()).is_empty()
            && let Ok(unseen) = attach(tier, store, manifest)
            && !unseen.is_empty()
            && let Some(lenders) = self.lenders.extend(Lenders::of(tier, store, &unseen))
        {
            let name = table_of(store, manifest).0;
            reindex::reindex(tier, name, &self.table, (store, lenders), manifest, unseen);
        }
    }

    /// The clock by which checks are noted, which all processes of a node share.
    pub fn now() -> u64 {
        unix_millis()
    }

    /// For a key list of files: hides the samples that have not been checked `since`.
    pub fn checking(mut self, since: Option<u64>) -> Self {
        self.since = since;
        self
    }

    pub fn checked_since(&self) -> Option<u64> {
        self.since
    }

    pub fn find(&self, index: u64, reach: Reach) -> Option<TableEntry> {
        self.usage.touch();
        let how = (reach, self.tier.reader.guard());
        let slot = self.slot(index, how)?;
        let mut records: SmallVec<[_; 1]> = self.tier.reader.records([slot.place].into_iter(), how);
        Some(TableEntry { index, record: records.pop()?, marked: slot.marked })
    }

    /// Reading a pinned sample ends its pin, which takes a write.
    fn slot(&self, index: u64, (reach, guard): (Reach, Option<Guard>)) -> Option<TableSlot> {
        let mapped = guard.and_then(|guard| self.table.get_mapped(index, guard));
        let slot = mapped.or_else(|| self.table.get_within(index, reach))?;
        (self.is_checked(index, slot.place, reach) && (reach == Reach::Disk || !slot.marked))
            .then_some(slot)
    }

    /// A resident sample, whether it has been checked or not.
    pub fn unchecked(&self, index: u64) -> Option<TableEntry> {
        self.listed(index).filter(|it| self.holds(it.record.place))
    }

    fn holds(&self, place: RecordLocation) -> bool {
        self.tier.reader.holds(self.dataset_of(place), place)
    }

    fn dataset_of(&self, place: RecordLocation) -> u64 {
        self.lenders.dataset_of(place.segment)
    }

    /// The dataset of another folder that a sample was cached under, if it was.
    pub fn lender_of(&self, listed: &TableEntry) -> Option<&Relative> {
        self.lenders.lender_of(listed.record.place.segment)
    }

    /// Notes that a key list's file is what the store had at this time.
    pub fn confirm(&self, listed: &TableEntry, checked_at: u64) {
        self.table.set_checked_at(listed.index, listed.record.place, checked_at);
    }

    /// Drops a sample that the store no longer has so, unless it has been replaced already.
    pub fn forget(&self, listed: &TableEntry) {
        if self.table.get(listed.index).is_some_and(|slot| slot.place == listed.record.place) {
            self.table.clear(listed.index);
        }
    }

    fn listed(&self, index: u64) -> Option<TableEntry> {
        self.usage.touch();
        let slot = self.table.get(index)?;
        Some(TableEntry { index, record: slot.place.into(), marked: slot.marked })
    }

    /// A check in the future was made before the clock was set back, and proves nothing.
    fn is_checked(&self, index: u64, place: RecordLocation, reach: Reach) -> bool {
        let Some(since) = self.since else { return true };
        self.table
            .checked_at(index, place, reach)
            .is_some_and(|at| (since..=Self::now()).contains(&at))
    }

    /// Finds a batch that is about to be read, and has the disk start on it, or the processor if it
    /// seems to be in memory.
    pub fn find_all(&self, indices: &[u64], reach: Reach) -> Vec<Option<TableEntry>> {
        self.usage.touch();
        let reader = &self.tier.reader;
        let how = (reach, indices.first().and_then(|_| reader.guard()));
        indices.iter().for_each(|&index| self.table.prefetch(index));
        let slots: Vec<_> = indices.iter().map(|&index| self.slot(index, how)).collect();
        let places = slots.iter().flatten().map(|slot| slot.place);
        let mut records: Vec<_> = reader.records(places.clone(), how);
        // Without a guard, what is mapped is read from the disk whatever the reach.
        if records.len() > 1 && (reach == Reach::Disk || reader.mmap) {
            self.announce_places(places);
        }
        reader::prefetch(&mut records);
        let mut records = records.into_iter();
        (indices.iter().zip(slots))
            .map(|(&index, slot)| {
                Some(TableEntry { index, marked: slot?.marked, record: records.next()? })
            })
            .collect()
    }

    /// Has the disk start on samples that another process will read.
    pub fn announce(&self, indices: &[u64]) {
        let slots = indices.iter().filter_map(|&index| self.slot(index, (Reach::Disk, None)));
        self.announce_places(slots.map(|slot| slot.place));
    }

    /// Unless they seem to be in memory.
    fn announce_places(&self, places: impl DoubleEndedIterator<Item = RecordLocation> + Clone) {
        let reader = &self.tier.reader;
        let mut ends = places.clone().take(1).chain(places.clone().rev().take(1));
        let paging = Paging::from_bits(self.paging.load(Ordering::Relaxed))
            .next(|| ends.all(|place| reader.is_in_memory(self.dataset_of(place), place)));
        self.paging.store(paging.to_bits(), Ordering::Relaxed);
        if paging.is_to_announce() {
            places.for_each(|place| reader.announce(self.dataset_of(place), place));
        }
    }

    /// The bytes of a sample that was found, checked. Reading a sample ends its pin.
    pub fn read(&self, listed: &TableEntry, wanted: &impl IdentityCheck) -> Option<Bytes> {
        let dataset = self.dataset_of(listed.record.place);
        self.was_read(listed, self.tier.reader.read(dataset, &listed.record, wanted))
    }

    /// The same, into a buffer of their length.
    pub fn read_into(
        &self,
        listed: &TableEntry,
        wanted: &impl IdentityCheck,
        payload: &mut [MaybeUninit<u8>],
    ) -> Option<()> {
        let (reader, dataset) = (&self.tier.reader, self.dataset_of(listed.record.place));
        let read = reader.read_into(dataset, &listed.record, wanted, move || Some(payload));
        self.was_read(listed, read)
    }

    /// The same, to be read in parts.
    pub fn in_chunks(&self, listed: &TableEntry, wanted: &Identity) -> Option<ChunkedRecord> {
        let place = listed.record.place;
        let segment = self.tier.folder.file(Name::segment(self.dataset_of(place), place.segment));
        let open = |file| ChunkedRecord::open(&self.tier, (file, place), wanted);
        self.was_read(listed, File::open(segment).map_or(Err(Miss::Gone), open))
    }

    fn was_read<T>(&self, listed: &TableEntry, result: Result<T, Miss>) -> Option<T> {
        match result {
            Err(Miss::Damaged) => {
                crate::sys::meters::DAMAGED.add(1);
                self.tier.warn_of_damage();
                self.table.clear(listed.index);
            }
            _ if listed.marked => self.table.mark(listed.index, false),
            _ => {}
        }
        result.ok()
    }

    /// Whether the cache has had room for every sample of this process's. Until it has not, a sample
    /// is so seldom evicted before it is read that fetching it again costs less than pins do.
    pub fn has_had_room(&self) -> bool {
        self.usage.touch();
        !self.is_crowded()
    }

    /// The opposite, without counting as a use of the dataset.
    pub fn is_crowded(&self) -> bool {
        self.crowded.load(Ordering::Relaxed)
    }

    /// The sample's size, if it is resident. Its bytes are not read.
    pub fn resident(&self, index: u64) -> Option<u64> {
        let place = self.unchecked(index)?.record.place;
        self.is_checked(index, place, Reach::Disk).then_some(place.len.into())
    }

    /// The same, and whether it lies in a window, which is recycled within seconds unless it is pinned.
    pub fn resident_or_passing(&self, index: u64) -> Option<(u64, bool)> {
        let place = self.listed(index)?.record.place;
        let purpose = self.tier.reader.purpose(self.dataset_of(place), place)?;
        self.is_checked(index, place, Reach::Disk)
            .then_some((place.len.into(), purpose == Purpose::Window))
    }

    /// Keeps a sample for the first of `purposes` that there is room for. With `marked` it is
    /// [pinned](Self::pin) from the first moment that it can be found.
    pub fn put(
        &self,
        (index, marked): (u64, bool),
        identity: &Identity,
        bytes: &[u8],
        purposes: &[Purpose],
    ) -> Stored {
        // In a table with fewer slots than samples, what came first stays, as in the segments.
        if purposes == [Purpose::Sample] && self.has_a_rival(index) {
            return Stored::NoRoom;
        }
        for writer in purposes.iter().filter_map(|&purpose| self.writers.get(purpose as usize)) {
            let written = self.append(writer, bytes.len() as u64, |writer| {
                self.list(index, writer.append(identity, bytes, false)?, marked)
            });
            if marked
                && matches!(written, Stored::Kept)
                && let Some(slot) = self.table.get(index)
            {
                self.hold_while_marked(index, slot.place.segment);
            }
            if !matches!(written, Stored::NoRoom) {
                return written;
            }
        }
        Stored::NoRoom
    }

    /// Whether another resident sample has its slot.
    pub fn has_a_rival(&self, index: u64) -> bool {
        self.table.rival(index).is_some_and(|other| self.holds(other.place))
    }

    pub(super) fn writer(&self, purpose: Purpose) -> SegmentWriter {
        let Self { tier, usage, table, .. } = self;
        SegmentWriter::new(&tier.owner, &tier.reader, usage.dataset, table.id, purpose)
    }

    /// Has `write` add a sample of so many bytes, under the watchdog's eye.
    pub(super) fn append(
        &self,
        writer: &Mutex<SegmentWriter>,
        bytes: u64,
        write: impl Fn(&mut SegmentWriter) -> Result<(), Refusal>,
    ) -> Stored {
        let (watchdog, mut writer) = (&self.tier.watchdog, writer.locked());
        let _watched = watchdog.watch(Access::Write, bytes);
        let mut written = watchdog.timed(bytes, || write(&mut writer));
        let is_window = writer.purpose() == Purpose::Window;
        if matches!(written, Err(Refusal::Full)) && is_window && self.unpin(Unpin::Overtaken) {
            written = write(&mut writer);
        }
        match written {
            Ok(()) => Stored::Kept,
            Err(Refusal::Full) => {
                self.crowded.store(true, Ordering::Relaxed);
                self.tier.warn_if_filled();
                Stored::NoRoom
            }
            Err(Refusal::Broken(error)) => {
                self.tier.warn_of_writes(&error);
                Stored::Failed(error)
            }
        }
    }

    fn list(&self, index: u64, place: RecordLocation, marked: bool) -> Result<(), Refusal> {
        self.table
            .set(index, place, marked)
            .map_err(|error| Refusal::Broken(self.tier.folder.error(&error)))
    }

    /// Lists a sample of a lead. If another has its slot, that may be needed first, so this one
    /// waits for [`restore`](Self::restore).
    pub(super) fn list_beside(&self, index: u64, place: RecordLocation) -> Result<(), Refusal> {
        if self.has_a_rival(index) {
            let mut unlisted = self.unlisted.locked();
            if unlisted.len() == MAX_UNLISTED {
                let oldest = unlisted.values().map(|place| place.segment).min();
                unlisted.retain(|_, place| Some(place.segment) != oldest);
            }
            unlisted.insert(index, place);
            return Ok(());
        }
        self.list(index, place, false)
    }

    /// Gives those of these samples their slots that have been waiting for them.
    pub fn restore(&self, indices: impl Iterator<Item = u64>) {
        for index in indices.filter(|_| self.table.is_shared()) {
            let waiting = self.unlisted.locked().remove(&index);
            waiting
                .filter(|_| self.resident(index).is_none())
                .inspect(|&it| drop(self.list(index, it, false)));
        }
    }

    /// Where a sample is said to lie, whether it is listed or waits for its slot.
    pub(super) fn location(&self, index: u64) -> Option<RecordLocation> {
        let waiting = self.table.is_shared().then(|| self.unlisted.locked().get(&index).copied());
        waiting.flatten().or_else(|| Some(self.slot(index, (Reach::Disk, None))?.place))
    }

    /// Whether every sample is resident, for a table that is quickly gone through.
    pub fn is_complete(&self, samples: u64) -> bool {
        !self.table.is_shared() && self.since.is_none() && self.residency().0 == samples
    }

    /// How many samples are resident, and their bytes.
    pub fn residency(&self) -> (u64, u64) {
        self.residency_of(|_| true)
    }

    /// How many of the samples that are `wanted` are resident, and their bytes.
    pub fn residency_of(&self, wanted: impl Fn(u64) -> bool) -> (u64, u64) {
        let mut lengths = BTreeMap::new();
        let places = self.table.slots().filter(|&(index, _)| wanted(index));
        let resident = places.map(|(_, slot)| slot.place).filter(|place| {
            let length = lengths
                .entry(place.segment)
                .or_insert_with(|| self.tier.reader.length(self.dataset_of(*place), place.segment));
            place.end() <= *length
        });
        resident.fold((0, 0), |(count, bytes), place| (count + 1, bytes + u64::from(place.len)))
    }

    /// Evicts the segments that `unwanted` samples waste, and says whether that freed anything.
    pub fn evict_where(&self, unwanted: impl Fn(u64) -> bool) -> bool {
        let mut counts: BTreeMap<u64, (u64, u64)> = BTreeMap::new();
        for (index, slot) in self.table.slots() {
            let (all, wasted) = counts.entry(slot.place.segment).or_default();
            (*all, *wasted) = (*all + 1, *wasted + u64::from(unwanted(index)));
        }
        // Another folder's segment may hold much that this table knows nothing of.
        counts.retain(|&id, _| self.lenders.lender_of(id).is_none());
        let wasted = counts.into_iter().filter(|&(_, (all, wasted))| is_wasted(wasted, all));
        let name = |(id, _)| Name::segment(self.usage.dataset, id);
        let freed = self.tier.remove(wasted.map(name).collect()).unwrap_or(0);
        self.expect_room();
        freed > 0
    }

    /// Every segment that is made from now on has this number or a higher one.
    pub fn next_segment(&self) -> u64 {
        let names = self.tier.folder.list().unwrap_or_default().into_iter();
        names.filter(|name| name.kind == Kind::Segment).map(|name| name.id + 1).max().unwrap_or(0)
    }

    pub fn shares_segments_with(&self, other: &Self) -> bool {
        self.usage.dataset == other.usage.dataset
    }

    /// Evicts at least so many `bytes` of the samples of `victims`, as far as they have finished
    /// segments here with numbers `below` this: victim by victim, oldest first. Says whether any went.
    pub fn evict_oldest_of(&self, victims: &[&Self], below: u64, bytes: u64) -> bool {
        let (folder, mut freed) = (&self.tier.folder, 0);
        let victims = victims.iter().filter(|victim| victim.tier.path() == self.tier.path());
        let turns: BTreeMap<u64, usize> = victims.map(|it| it.usage.dataset).zip(0..).collect();
        let names = folder.list().unwrap_or_default().into_iter();
        let mut segments: Vec<_> = (names.filter(|it| it.kind == Kind::Segment && it.id < below))
            .filter_map(|name| Some((turns.get(&name.dataset)?, name.id, name)))
            .collect();
        segments.sort_unstable();
        let is_of_samples = |name: &Name| {
            let header = File::open(folder.file(*name)).ok().and_then(|file| reader::header(&file));
            header.is_some_and(|header| header.purpose == Purpose::Sample && header.records > 0)
        };
        let mut oldest = segments.into_iter().map(|(.., name)| name).filter(is_of_samples);
        while freed < bytes
            && let Some(Ok(more)) = oldest.next().map(|name| self.tier.remove(vec![name]))
        {
            freed += more;
        }
        self.expect_room();
        freed > 0
    }

    /// Room has been made, so the owner is worth asking again.
    pub fn expect_room(&self) {
        self.writers.iter().for_each(|writer| writer.locked().forget_refusal());
    }

    /// The right to fetch these samples. `None` while another process has it for any of them.
    pub fn claim(&self, indices: std::ops::Range<u64>) -> Option<Claim> {
        self.table.claim(indices)
    }

    /// False only if none of these is resident. This never waits for the disk.
    pub fn may_hold(&self, mut indices: std::ops::Range<u64>) -> bool {
        indices.end - indices.start > LOOKED_AT
            || !indices.all(|index| self.table.is_known_empty(index))
    }

    pub fn tell_of_reads(&self) {
        self.tier.tell_of_reads();
    }

    /// Keeps a resident sample from eviction until some process has read it.
    pub fn pin(&self, index: u64) {
        if let Some(slot) = self.table.get(index) {
            self.table.mark(index, true);
            self.hold_while_marked(index, slot.place.segment);
        }
    }

    fn hold_while_marked(&self, index: u64, segment: u64) {
        let is_first = self.pins.locked().add(&self.usage, index, segment);
        self.unpin(Unpin::Read);
        if is_first {
            self.tier.owner.sync();
        }
    }

    /// Lets a sample's pin end, as reading it does.
    pub fn mark_read(&self, index: u64) {
        if self.table.get(index).is_some_and(|slot| slot.marked) {
            self.table.mark(index, false);
        }
    }

    /// Says whether any pin ended.
    pub fn unpin(&self, which: Unpin) -> bool {
        self.pins.locked().end(which, &self.usage, &self.table)
    }

    /// Ends the open segments, which gives back the space that they did not use.
    pub fn seal(&self) {
        self.writers.iter().for_each(|writer| writer.locked().seal());
    }
}
