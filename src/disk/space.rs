//! The owner's account of the files in a cache folder, which keeps them within the capacity.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::{
    bundle::{Account, DISK_MARGIN},
    catalogue::{Catalogue, Reindexed, Settings},
    folder::{BLOCK, Folder, Kind, Name, create_private_dir, footprint, private},
    reader,
};
use crate::{
    format::stored::{
        segment::{self, Note},
        table,
    },
    policy::eviction::{self, Demand, Disk, Holding, Purpose, Room},
};

/// A file that its writer has not locked within this time never will be.
const UNCLAIMED: Duration = Duration::from_secs(5);
/// A window that nobody pins is left behind after this time.
const WINDOW_LIFE: Duration = Duration::from_secs(60);
/// How long the owner deletes for others' sake while a caller waits. The next caller goes on.
const YIELDING: Duration = Duration::from_millis(500);

#[derive(Debug, Clone)]
pub(super) enum Content {
    Segment(segment::Header),
    Table(table::Header, Reindexed),
    Manifest,
    Draft,
}

#[derive(Debug, Clone)]
pub(super) struct Held {
    pub bytes: u64,
    pub written: SystemTime,
    pub content: Content,
}

impl Held {
    fn is_being_written(&self) -> bool {
        matches!(
            self.content,
            Content::Segment(segment::Header { records: 0, .. }) | Content::Draft
        )
    }

    fn age(&self) -> Duration {
        self.written.elapsed().unwrap_or_default()
    }
}

/// What can be evicted.
#[derive(Debug, Clone)]
enum Victim {
    File(Name),
    Bundle(String),
}

/// What live processes hold, all together.
#[derive(Debug, Default)]
pub(super) struct Wanted {
    pub files: BTreeSet<Name>,
    pub datasets: BTreeSet<u64>,
}

pub(super) struct Space {
    pub folder: Arc<Folder>,
    pub catalogue: Catalogue,
    pub files: BTreeMap<Name, Held>,
    pub bundles: Account,
    settings: Settings,
    next_number: u64,
}

impl Space {
    /// Takes stock of the folder, and clears away what a killed process left.
    pub fn open(folder: Arc<Folder>) -> io::Result<Self> {
        create_private_dir(&folder.data())?;
        let catalogue = Catalogue::open(&folder)?;
        let known = catalogue.settings();
        let settings = known.unwrap_or_default();
        // The clock keeps numbers from coming back even when the catalogue is lost.
        let next_number = settings.numbers_below.max(unix_millis() / 16);
        let (files, bundles) = (BTreeMap::new(), Account::open(folder.clone()));
        let mut space = Self { folder, catalogue, files, bundles, settings, next_number };
        for name in space.folder.list()? {
            match space.examine(name) {
                // Without the catalogue there is no telling a current value from a removed one.
                Ok(Some(Held { content: Content::Segment(header), .. }))
                    if header.purpose == Purpose::Value && known.is_none() => {}
                Ok(Some(held)) => {
                    if let Content::Segment(segment::Header { table: id, .. })
                    | Content::Table(table::Header { id, .. }, _) = held.content
                    {
                        let segment = if name.kind == Kind::Segment { name.id } else { 0 };
                        space.next_number = space.next_number.max(id.max(segment).min(1 << 39) + 1);
                    }
                    space.files.insert(name, held);
                    continue;
                }
                Ok(None) => {}
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
            let _ = fs::remove_file(space.folder.file(name));
        }
        space.reclaim(Duration::ZERO);
        Ok(space)
    }

    fn examine(&self, name: Name) -> io::Result<Option<Held>> {
        let file = File::open(self.folder.file(name))?;
        let found = file.metadata()?;
        let content = match name.kind {
            Kind::Segment => reader::header(&file).map(Content::Segment),
            Kind::Table => super::table::header(&file).map(|header| {
                let reindexed = self.catalogue.reindexed(header.id);
                Content::Table(header, reindexed)
            }),
            Kind::Manifest => Some(Content::Manifest),
            Kind::Draft => Some(Content::Draft),
        };
        let written = found.modified()?;
        Ok(content.map(|content| Held { bytes: charge(found.len()), written, content }))
    }

    /// Unless a user gave one, it follows what else is on the disk.
    pub fn capacity(&self) -> u64 {
        self.settings
            .capacity
            .unwrap_or_else(|| self.default_capacity(self.folder.disk().unwrap_or_default()))
    }

    fn default_capacity(&self, disk: Disk) -> u64 {
        disk.default_capacity(self.on_disk().saturating_sub(self.unwritten("")))
    }

    /// Without a capacity, gives back what other programs have come to need of the disk.
    pub fn yield_to_others(&mut self, disk: Disk, wanted: &Wanted) {
        if self.has_capacity() || !disk.is_crowded() {
            return;
        }
        self.bundles.keep_fresh();
        let excess = self.on_disk().saturating_sub(self.default_capacity(disk));
        let mut holdings = self.holdings(wanted);
        holdings.retain(|holding| holding.demand != Demand::Pinned);
        let began = Instant::now();
        for victim in eviction::shrink(&holdings, excess) {
            if began.elapsed() < YIELDING {
                self.evict(vec![victim]);
            }
        }
    }

    pub fn has_capacity(&self) -> bool {
        self.settings.capacity.is_some()
    }

    /// What has been charged for, but still counts as free on the disk, but for one bundle's part.
    fn unwritten(&self, besides: &str) -> u64 {
        let sparse = self
            .files
            .iter()
            .filter(|(name, held)| held.is_being_written() || name.kind == Kind::Table);
        let written =
            |name| self.folder.file(name).metadata().map_or(0, |found| found.blocks() * 512);
        sparse.map(|(&name, held)| held.bytes.saturating_sub(written(name))).sum::<u64>()
            + self.bundles.unwritten_besides(besides)
    }

    pub fn set_capacity(&mut self, capacity: u64, wanted: &Wanted) {
        if self.settings.capacity.replace(capacity) != Some(capacity) {
            self.catalogue.set_settings(&self.settings);
            let _ = self.catalogue.flush();
        }
        self.bundles.take_stock();
        let excess = self.committed(capacity).saturating_sub(capacity);
        if self.on_disk() > capacity {
            self.evict(eviction::shrink(&self.holdings(wanted), excess));
        }
    }

    pub fn on_disk(&self) -> u64 {
        let folders =
            self.folder.data().metadata().map_or(0, |found| footprint(&found)) + 2 * BLOCK;
        let files = self.files.values().map(|held| held.bytes).sum::<u64>();
        files + self.bundles.bytes() + self.catalogue.on_disk() + folders
    }

    /// Bytes on disk, and what the engine and the folder's own entries may come to without asking.
    fn committed(&self, capacity: u64) -> u64 {
        let slack = (48 << 10) + (capacity / 512).min(32 << 20);
        self.on_disk() - self.catalogue.on_disk() + self.catalogue.footprint() + slack
    }

    pub fn free(&self) -> u64 {
        let capacity = self.capacity();
        capacity.saturating_sub(self.committed(capacity))
    }

    /// Evicts until a file of `preferred` bytes fits, or else one of `needed`, and says how large a
    /// file may be made.
    pub fn make_room(
        &mut self,
        needed: u64,
        preferred: u64,
        purpose: Purpose,
        wanted: &Wanted,
    ) -> Option<u64> {
        self.catalogue.measure();
        self.bundles.keep_fresh();
        let capacity = self.capacity();
        let short = |space: &Self, bytes: u64| {
            (space.committed(capacity) + charge(bytes)).saturating_sub(capacity)
        };
        if short(self, preferred) > 0 {
            self.tidy(capacity);
        }
        for bytes in [preferred, needed] {
            let victims = match short(self, bytes) {
                0 => Some(Vec::new()),
                short => eviction::choose(&self.holdings(wanted), short, purpose, capacity),
            };
            if victims.is_some_and(|victims| self.evict(victims)) {
                return Some(
                    (self.free().saturating_sub(BLOCK) / BLOCK * BLOCK).clamp(bytes, preferred),
                );
            }
        }
        None
    }

    /// Sets a bundle's charge, if the capacity and the disk allow it after evictions.
    pub fn reserve(
        &mut self,
        id: &str,
        bytes: u64,
        written: u64,
        wanted: &Wanted,
    ) -> io::Result<Room> {
        self.catalogue.measure();
        self.bundles.keep_fresh();
        let short = |space: &Self| {
            let held = space.bundles.bytes_of(id);
            if bytes <= held {
                return io::Result::Ok(0);
            }
            let capacity = space.capacity();
            let to_write = bytes.saturating_sub(written) + space.unwritten(id) + DISK_MARGIN;
            let on_disk = to_write.saturating_sub(space.folder.disk()?.available);
            Ok((space.committed(capacity) + (bytes - held)).saturating_sub(capacity).max(on_disk))
        };
        if short(self)? > 0 {
            self.tidy(self.capacity());
            // A bundle that was chosen may be pinned before it is evicted.
            loop {
                let (holdings, staged) = (self.holdings(wanted), self.bundles.staged_besides(id));
                match eviction::make_way(&holdings, short(self)?, staged) {
                    (Room::Granted, victims) => {
                        if self.evict(victims) {
                            break;
                        }
                    }
                    (refusal, _) => return Ok(refusal),
                }
            }
        }
        self.bundles.set_charge(id, bytes).map(|()| Room::Granted)
    }

    /// Gains what room is to be had without evicting.
    fn tidy(&mut self, capacity: u64) {
        self.bundles.take_stock();
        self.reclaim(UNCLAIMED);
        if self.catalogue.footprint() > capacity / 128 {
            self.catalogue.settle();
        }
    }

    /// False if a bundle among them would not go.
    fn evict(&mut self, victims: Vec<Victim>) -> bool {
        let mut all = true;
        for victim in victims {
            match victim {
                Victim::File(name) => _ = self.remove(name),
                Victim::Bundle(id) => all &= self.bundles.evict(&id),
            }
        }
        all
    }

    fn holdings(&self, wanted: &Wanted) -> Vec<Holding<Victim>> {
        let mut open_tables: BTreeMap<u64, Vec<&Reindexed>> = BTreeMap::new();
        let mut outdated = BTreeSet::<u64>::new();
        for (name, held) in &self.files {
            let Content::Table(_, reindexed) = &held.content else { continue };
            if wanted.files.contains(name) {
                open_tables.entry(name.dataset).or_default().push(reindexed);
            }
            if reindexed.complete {
                outdated.extend(&reindexed.unused);
            }
        }
        let mut last_used = BTreeMap::new();
        let holding = |(&name, held): (&Name, &Held)| {
            let purpose = if let Content::Segment(header) = &held.content {
                Some(header.purpose)
            } else {
                None
            };
            let tables = open_tables.get(&name.dataset).map_or(&[][..], Vec::as_slice);
            let unused = purpose.is_some()
                && tables.iter().all(|table| table.unused.binary_search(&name.id).is_ok());
            let demand = if wanted.files.contains(&name) || held.is_being_written() {
                Demand::Pinned
            } else if (unused && outdated.contains(&name.id))
                || (purpose == Some(Purpose::Window) && held.age() > WINDOW_LIFE)
            {
                Demand::Gone
            } else if !wanted.datasets.contains(&name.dataset) {
                Demand::Idle(
                    *last_used
                        .entry(name.dataset)
                        .or_insert_with(|| self.catalogue.last_used(name.dataset)),
                )
            } else if !tables.is_empty() && (unused || name.kind == Kind::Table) {
                Demand::Unlisted
            } else {
                Demand::InUse
            };
            Holding { id: Victim::File(name), bytes: held.bytes, purpose, demand, born: name.id }
        };
        self.files.iter().map(holding).chain(self.bundles.holdings(Victim::Bundle)).collect()
    }

    /// A number that no segment or table has had.
    pub fn number(&mut self) -> u64 {
        if self.next_number >= self.settings.numbers_below {
            self.settings.numbers_below = self.next_number + 4096;
            self.catalogue.set_settings(&self.settings);
        }
        self.next_number += 1;
        self.next_number - 1
    }

    /// Makes a file at its full length, so that whoever owns the folder next charges it in full.
    pub fn create(&mut self, name: Name, len: u64, content: Content) -> io::Result<()> {
        let path = self.folder.file(name);
        let file = private().create_new(true).open(&path)?;
        let made = file.set_len(len).and_then(|()| match &content {
            Content::Segment(header) => file.write_all_at(&header.encode(), 0),
            Content::Table(header, _) => file.write_all_at(&header.encode(), 0),
            Content::Manifest | Content::Draft => Ok(()),
        });
        match made {
            Ok(()) => drop(
                self.files
                    .insert(name, Held { bytes: charge(len), written: SystemTime::now(), content }),
            ),
            Err(_) => drop(fs::remove_file(path)),
        }
        made
    }

    /// Gives back the part of a segment that was not used.
    pub fn seal(&mut self, name: Name, notes: &[Note]) -> io::Result<()> {
        let Some(Held { content: Content::Segment(header), bytes, written }) =
            self.files.get_mut(&name)
        else {
            return Ok(());
        };
        if notes.is_empty() {
            self.remove(name);
            return Ok(());
        }
        let file = private().open(self.folder.file(name))?;
        let len = segment::HEADER as u64 + notes.iter().map(Note::span).sum::<u64>();
        let sealed = segment::Header { records: notes.len() as u32, ..*header };
        file.set_len(len.min(file.metadata()?.len()))?;
        file.write_all_at(&sealed.encode(), 0)?;
        (*header, *bytes, *written) = (sealed, charge(len), SystemTime::now());
        Ok(())
    }

    /// Seals the segments, and deletes the drafts, whose writers are gone. A writer holds a lock.
    pub fn reclaim(&mut self, older_than: Duration) {
        let open = self
            .files
            .iter()
            .filter(|(_, held)| held.is_being_written() && held.age() >= older_than);
        for name in open.map(|(&name, _)| name).collect::<Vec<_>>() {
            self.reclaim_one(name);
        }
    }

    pub fn reclaim_one(&mut self, name: Name) {
        if !self.files.get(&name).is_some_and(Held::is_being_written) {
            return;
        }
        let kept = match File::open(self.folder.file(name)) {
            Ok(file) if file.try_lock().is_err() => true,
            Ok(file) => {
                name.kind == Kind::Segment && self.seal(name, &reader::notes(&file)).is_ok()
            }
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        };
        if !kept {
            self.remove(name);
        }
    }

    /// Deletes a file, and returns the bytes freed.
    pub fn remove(&mut self, name: Name) -> u64 {
        let Some(held) = self.files.remove(&name) else { return 0 };
        let path = self.folder.file(name);
        let file = private().open(&path);
        if fs::remove_file(&path).is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
            self.files.insert(name, held);
            return 0;
        }
        match (&held.content, file) {
            (Content::Segment(header), Ok(file)) => {
                if header.purpose == Purpose::Value {
                    self.forget_values(name, &file);
                }
                release_blocks(&file, held.bytes);
            }
            (Content::Table(header, _), _) => self.catalogue.set_reindexed(header.id, None),
            _ => {}
        }
        if !self.files.keys().any(|other| other.dataset == name.dataset) {
            self.catalogue.set_last_used(name.dataset, None);
        }
        held.bytes
    }

    fn forget_values(&mut self, name: Name, file: &File) {
        for (_, identity, _) in reader::records(file) {
            if self.catalogue.value(identity.object).is_some_and(|place| place.segment == name.id) {
                let _ = self.catalogue.set_value(identity.object, None);
            }
        }
    }
}

/// What a file of `len` bytes takes up. A large one needs a block to list its extents.
fn charge(len: u64) -> u64 {
    len.next_multiple_of(BLOCK) + if len > 1 << 20 { BLOCK } else { 0 }
}

/// Frees a deleted segment's disk space although readers have it open. They then read zeroes,
/// which is a miss; cutting the file short would crash those that have mapped it.
fn release_blocks(file: &File, len: u64) {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::FallocateFlags;
        let _ = rustix::fs::fallocate(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            0,
            len,
        );
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (file, len);
}

pub(super) fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
