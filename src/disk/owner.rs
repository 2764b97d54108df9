//! The process that owns a cache folder keeps an account of its files, and them within the capacity.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use super::{
    bundle::{Account, DISK_MARGIN},
    catalogue::{Catalogue, Key, Reindexed, StoredSettings},
    files::{BLOCK, footprint, is_deleted},
    folder::{Folder, Kind, Name},
    protocol::Hold,
    reader,
    reaper::Reaper,
};
use crate::{
    format::stored::{
        segment::{self, Note},
        table::{self, RecordLocation},
    },
    policy::eviction::{self, Demand, Disk, Purpose, Room},
    sys::{
        Lock,
        files::{create_private_dir, private},
        unix_millis,
    },
};

/// A hold that has not been renewed for this long is a stopped process's.
const LEASE: Duration = Duration::from_secs(60);
/// A file that its writer has not locked within this time never will be.
const UNCLAIMED: Duration = Duration::from_secs(5);
/// The processes that the last owner left behind say within this time what they hold.
const TAKEOVER: Duration = Duration::from_secs(1);
/// How long the owner deletes for others' sake while a caller waits. The next caller goes on.
const YIELDING: Duration = Duration::from_millis(500);
/// Deleted segments that are yet to be freed may come to one part in so many of the capacity.
const UNFREED_SHARE: u64 = 16;
/// With more sparse files than this, as a mixture of many sources has, each is measured only so often.
const FEW_SPARSE: usize = 64;
const MEASURED_FOR: Duration = Duration::from_millis(250);

pub(super) enum Details {
    Segment(segment::Header),
    Table(table::Header, Reindexed),
    Manifest,
    Draft,
}

/// A file under `data/`.
pub(super) struct DataFile {
    pub bytes: u64,
    pub written: SystemTime,
    pub details: Details,
    /// The session that it was granted to.
    pub session: Option<u64>,
}

impl DataFile {
    pub fn segment(&self) -> Option<segment::Header> {
        if let Details::Segment(header) = self.details { Some(header) } else { None }
    }

    pub fn is_being_written(&self) -> bool {
        matches!(self.details, Details::Draft) || self.segment().is_some_and(|it| it.records == 0)
    }

    pub fn age(&self) -> Duration {
        self.written.elapsed().unwrap_or_default()
    }
}

/// What can be evicted.
#[derive(Debug, Clone)]
pub(super) enum Victim {
    File(Name),
    Bundle(String),
}

pub(super) struct Owner {
    pub folder: Arc<Folder>,
    pub catalogue: Catalogue,
    pub files: BTreeMap<Name, DataFile>,
    pub bundles: Account,
    /// Each session's, with when it was last renewed.
    pub holds: BTreeMap<u64, (Hold, Instant)>,
    pub values_set: u64,
    pub settings: StoredSettings,
    next_number: u64,
    reaper: Reaper,
    /// The bytes that sparse files take up, and since when they have been measured.
    measured: Mutex<(Instant, BTreeMap<Name, u64>)>,
    /// Until then, what seems idle or unpinned may not be, and is not evicted for samples.
    unheard_until: Instant,
    /// Last, so that the engine has closed by the time that another process can take over.
    lock: File,
}

impl Owner {
    /// Scans the folder, and clears away what a killed process left. `None` if it has an owner.
    pub fn open(folder: Arc<Folder>) -> io::Result<Option<Self>> {
        let lock = private().create(true).open(folder.lock())?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        create_private_dir(&folder.data())?;
        let catalogue = Catalogue::open(&folder)?;
        let known: Option<StoredSettings> = catalogue.get(Key::Settings);
        let (settings, bundles) = (known.unwrap_or_default(), Account::open(folder.clone()));
        // The clock keeps numbers from coming back even when the catalogue is lost.
        let mut next_number = settings.numbers_below.max(unix_millis() / 16);
        // Without the catalogue there is no telling a current value from a removed one.
        let is_lost = |it: segment::Header| it.purpose == Purpose::Value && known.is_none();
        let (mut files, holds, values_set) = (BTreeMap::new(), BTreeMap::new(), 0);
        for name in folder.list()? {
            match examine(&folder, &catalogue, name) {
                Ok(Some(file)) if !file.segment().is_some_and(is_lost) => {
                    let number = match &file.details {
                        Details::Segment(header) => header.table.max(name.id),
                        Details::Table(header, _) => header.id,
                        Details::Manifest | Details::Draft => 0,
                    };
                    next_number = next_number.max(number.min(1 << 39) + 1);
                    files.insert(name, file);
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => _ = fs::remove_file(folder.file(name)),
            }
        }
        let is_used = |marker: File| matches!(marker.try_lock(), Err(TryLockError::WouldBlock));
        let has_users = File::open(folder.marker()).is_ok_and(is_used);
        let mut owner = Self {
            unheard_until: Instant::now() + TAKEOVER * u32::from(has_users),
            folder,
            catalogue,
            files,
            bundles,
            holds,
            values_set,
            settings,
            next_number,
            reaper: Reaper::new(),
            measured: Mutex::new((Instant::now(), BTreeMap::new())),
            lock,
        };
        owner.reclaim(|_| true);
        Ok(Some(owner))
    }

    /// Whether the folder was deleted. One made anew under its name has another owner.
    pub fn is_deleted(&self) -> bool {
        is_deleted(&self.lock)
    }

    pub fn is_taking_over(&self) -> bool {
        Instant::now() < self.unheard_until
    }

    /// Whether a file of this size fits with nothing evicted.
    pub fn has_free(&self, bytes: u64) -> bool {
        let capacity = self.capacity();
        self.committed(capacity) + charge(bytes) <= capacity
    }

    /// Those of live processes.
    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.values().filter(|(_, renewed)| renewed.elapsed() < LEASE).map(|(hold, _)| hold)
    }

    pub fn held_files(&self) -> BTreeSet<Name> {
        self.holds().flat_map(|hold| &hold.files).copied().collect()
    }

    pub fn datasets_in_use(&self) -> BTreeSet<u64> {
        self.holds().flat_map(|hold| &hold.datasets).copied().collect()
    }

    pub fn files_of(&self, dataset: u64) -> impl Iterator<Item = (Name, &DataFile)> {
        let files = self.files.range(Name::segment(dataset, 0)..).map(|(&name, file)| (name, file));
        files.take_while(move |(name, _)| name.dataset == dataset)
    }

    pub fn tables(&self) -> impl Iterator<Item = (Name, &table::Header, &Reindexed)> {
        self.files.iter().filter_map(|(&name, file)| match &file.details {
            Details::Table(header, reindexed) => Some((name, header, reindexed)),
            _ => None,
        })
    }

    /// Unless a user gave one, it follows what else is on the disk.
    pub fn capacity(&self) -> u64 {
        let default = || self.default_capacity(self.folder.disk().unwrap_or_default());
        self.settings.capacity.unwrap_or_else(default)
    }

    fn default_capacity(&self, disk: Disk) -> u64 {
        let held = self.on_disk() + self.reaper.unfreed();
        disk.default_capacity(held.saturating_sub(self.unwritten("")))
    }

    /// Without a capacity, gives back what other programs have come to need of the disk.
    pub fn yield_to_others(&mut self, disk: Disk) {
        if self.settings.capacity.is_some() || !disk.is_crowded() || self.is_taking_over() {
            return;
        }
        self.bundles.keep_fresh();
        let excess = self.on_disk().saturating_sub(self.default_capacity(disk));
        let mut holdings = self.holdings();
        holdings.retain(|holding| holding.demand != Demand::Pinned);
        let began = Instant::now();
        for victim in eviction::shrink(&holdings, excess) {
            if began.elapsed() < YIELDING {
                self.evict(vec![victim]);
            }
        }
    }

    /// What has been charged for, but still counts as free on the disk, but for one bundle's part.
    fn unwritten(&self, besides: &str) -> u64 {
        let sparse = self
            .files
            .iter()
            .filter(|(name, it)| it.is_being_written() || name.kind == Kind::Table);
        let written = |name| self.folder.file(name).metadata().map_or(0, |it| it.blocks() * 512);
        let (has_many, mut measured) =
            (sparse.clone().nth(FEW_SPARSE).is_some(), self.measured.locked());
        if !has_many || measured.0.elapsed() >= MEASURED_FOR {
            *measured = (Instant::now(), BTreeMap::new());
        }
        let mut written = |name| *measured.1.entry(name).or_insert_with(|| written(name));
        sparse.map(|(&name, file)| file.bytes.saturating_sub(written(name))).sum::<u64>()
            + self.bundles.unwritten_besides(besides)
    }

    pub fn set_capacity(&mut self, capacity: u64) {
        if self.settings.capacity.replace(capacity) != Some(capacity) {
            let _ = self.catalogue.put(Key::Settings, self.settings);
            let _ = self.catalogue.flush();
        }
        self.bundles.rescan();
        let excess = self.committed(capacity).saturating_sub(capacity);
        if self.on_disk() > capacity {
            self.evict(eviction::shrink(&self.holdings(), excess));
        }
    }

    pub fn on_disk(&self) -> u64 {
        let folders =
            self.folder.data().metadata().map_or(0, |found| footprint(&found)) + 2 * BLOCK;
        let files = self.files.values().map(|file| file.bytes).sum::<u64>();
        files + self.bundles.bytes() + self.catalogue.measured + folders
    }

    /// Bytes on disk, and what the engine and the folder's own entries may come to without asking.
    fn committed(&self, capacity: u64) -> u64 {
        let slack = (48 << 10) + (capacity / 512).min(32 << 20);
        self.on_disk() - self.catalogue.measured + self.catalogue.footprint() + slack
    }

    /// Evicts until a file of `preferred` bytes fits, or else one of `needed`, and says how large a
    /// file may be made.
    pub fn make_room(&mut self, needed: u64, preferred: u64, purpose: Purpose) -> Option<u64> {
        loop {
            let room = self.evict_for(needed, preferred, purpose);
            // Only values make the catalogue large, and only their refusal is an error.
            let is_crowded_out = room.is_none()
                && purpose == Purpose::Value
                && needed < self.capacity() / 2
                && self.catalogue.footprint() > self.capacity() / 2;
            if !(is_crowded_out && self.catalogue.shrink()) {
                return room;
            }
        }
    }

    fn evict_for(&mut self, needed: u64, preferred: u64, purpose: Purpose) -> Option<u64> {
        self.catalogue.measure();
        self.bundles.keep_fresh();
        let capacity = self.capacity();
        let short = |owner: &Self, bytes: u64| {
            (owner.committed(capacity) + charge(bytes)).saturating_sub(capacity)
        };
        if short(self, preferred) > 0 {
            self.tidy(capacity);
        }
        // A window makes do with a smaller segment that it gets by recycling. Evicting samples for
        // the difference, segment after segment, would in time evict them all.
        let recycled = (purpose == Purpose::Window)
            .then_some([(preferred, 0), (needed.max(preferred / 2), 0)]);
        for (bytes, claimed) in
            recycled.into_iter().flatten().chain([(preferred, capacity), (needed, capacity)])
        {
            let victims = match short(self, bytes) {
                0 => Some(Vec::new()),
                short => eviction::choose(&self.holdings(), short, purpose, claimed),
            };
            if victims.is_some_and(|victims| self.evict_lazily(victims, capacity / UNFREED_SHARE)) {
                let capacity = self.capacity();
                let free = capacity.saturating_sub(self.committed(capacity) + BLOCK);
                return Some((free / BLOCK * BLOCK).clamp(bytes, preferred));
            }
        }
        None
    }

    /// Sets a bundle's charge, if the capacity and the disk allow it after evictions.
    pub fn reserve(&mut self, id: &str, bytes: u64, written: u64) -> io::Result<Room> {
        self.catalogue.measure();
        self.bundles.keep_fresh();
        let short = |owner: &Self| {
            let held = owner.bundles.bytes_of(id);
            if bytes <= held {
                return io::Result::Ok(0);
            }
            let capacity = owner.capacity();
            let to_write = bytes.saturating_sub(written) + owner.unwritten(id) + DISK_MARGIN;
            let on_disk = to_write.saturating_sub(owner.folder.disk()?.available);
            Ok((owner.committed(capacity) + (bytes - held)).saturating_sub(capacity).max(on_disk))
        };
        if short(self)? > 0 {
            self.tidy(self.capacity());
            // A bundle that was chosen may be pinned before it is evicted.
            loop {
                let staged = self.bundles.staged_besides(id);
                let (room, victims) = eviction::make_way(&self.holdings(), short(self)?, staged);
                if room != Room::Granted {
                    return Ok(room);
                } else if self.evict(victims) {
                    break;
                }
            }
        }
        self.bundles.set_charge(id, bytes).map(|()| Room::Granted)
    }

    /// Gains what room is to be had without evicting.
    fn tidy(&mut self, capacity: u64) {
        self.bundles.rescan();
        self.reclaim(|file| file.age() >= UNCLAIMED);
        if self.catalogue.footprint() > capacity / 128 {
            self.catalogue.settle();
        }
    }

    /// False if a bundle among them would not go.
    fn evict(&mut self, victims: Vec<Victim>) -> bool {
        self.evict_lazily(victims, 0)
    }

    /// The same while workers may wait for the next write. So many bytes are freed later.
    fn evict_lazily(&mut self, victims: Vec<Victim>, backlog: u64) -> bool {
        let (mut all, mut lost) = (true, BTreeMap::<Option<u64>, u64>::new());
        for victim in victims {
            let (dataset, bytes) = match victim {
                Victim::File(name) => {
                    // A window is recycled all the time, which is no loss.
                    let header = self.files.get(&name).and_then(DataFile::segment);
                    let is_a_loss = header.is_some_and(|it| it.purpose != Purpose::Window);
                    let bytes = self.remove_lazily(name, backlog);
                    (Some(name.dataset), bytes * u64::from(is_a_loss))
                }
                Victim::Bundle(id) => {
                    let (bytes, went) = (self.bundles.bytes_of(&id), self.bundles.evict(&id));
                    all &= went;
                    (None, bytes * u64::from(went))
                }
            };
            *lost.entry(None).or_default() += bytes;
            if dataset.is_some() {
                *lost.entry(dataset).or_default() += bytes;
            }
        }
        lost.retain(|of, bytes| {
            *bytes > 0 && of.is_none_or(|it| self.files_of(it).next().is_some())
        });
        for (of, bytes) in lost {
            let before: u64 = self.catalogue.get(Key::Evicted(of)).unwrap_or(0);
            let _ = self.catalogue.put(Key::Evicted(of), before.saturating_add(bytes));
        }
        all
    }

    /// A number that no segment or table has had.
    pub fn number(&mut self) -> u64 {
        if self.next_number >= self.settings.numbers_below {
            self.settings.numbers_below = self.next_number + 4096;
            let _ = self.catalogue.put(Key::Settings, self.settings);
        }
        self.next_number += 1;
        self.next_number - 1
    }

    /// Makes a file at its full length, so that whoever owns the folder next charges it in full.
    pub fn create(&mut self, name: Name, len: u64, details: Details) -> io::Result<&mut DataFile> {
        let path = self.folder.file(name);
        let file = private().create_new(true).open(&path)?;
        let made = file.set_len(len).and_then(|()| match &details {
            Details::Segment(header) => file.write_all_at(&header.encode(), 0),
            Details::Table(header, _) => file.write_all_at(&header.encode(), 0),
            Details::Manifest | Details::Draft => Ok(()),
        });
        made.inspect_err(|_| _ = fs::remove_file(path))?;
        let file =
            DataFile { bytes: charge(len), written: SystemTime::now(), details, session: None };
        Ok(self.files.entry(name).or_insert(file))
    }

    /// Gives back the part of a segment that was not used, unless it is a nearly full window.
    pub fn seal(&mut self, name: Name, notes: &[Note]) -> io::Result<()> {
        let Some(DataFile { details: Details::Segment(header), bytes, written, .. }) =
            self.files.get_mut(&name)
        else {
            return Ok(());
        };
        if notes.is_empty() {
            self.remove(name);
            return Ok(());
        }
        let file = private().open(self.folder.file(name))?;
        let used = segment::HEADER as u64 + notes.iter().map(Note::span).sum::<u64>();
        let sealed = segment::Header { records: notes.len() as u32, ..*header };
        let size = file.metadata()?.len();
        // A cut waits for pages that the kernel is writing, and a window soon goes anyway.
        let len = if header.purpose == Purpose::Window && (size / 8 * 7..size).contains(&used) {
            // Its writer may have begun another record.
            let end = (size - used).min(segment::RECORD_HEADER as u64) as usize;
            file.write_all_at(&[0; segment::RECORD_HEADER][..end], used)?;
            size
        } else {
            file.set_len(used.min(size))?;
            used
        };
        file.write_all_at(&sealed.encode(), 0)?;
        (*header, *bytes, *written) = (sealed, charge(len), SystemTime::now());
        Ok(())
    }

    /// Seals those segments, and deletes those drafts, whose writers are gone. A writer holds a lock.
    pub fn reclaim(&mut self, among: impl Fn(&DataFile) -> bool) {
        let open = self.files.iter().filter(|(_, file)| file.is_being_written() && among(file));
        for name in open.map(|(&name, _)| name).collect::<Vec<_>>() {
            let kept = match File::open(self.folder.file(name)) {
                Ok(file) if file.try_lock().is_err() => true,
                Ok(_) if name.kind == Kind::Draft => false,
                Ok(file) => self.seal(name, &reader::notes(&file)).is_ok(),
                Err(error) => error.kind() != io::ErrorKind::NotFound,
            };
            if !kept {
                self.remove(name);
            }
        }
    }

    /// Deletes a file, and returns the bytes freed.
    pub fn remove(&mut self, name: Name) -> u64 {
        self.remove_lazily(name, 0)
    }

    fn remove_lazily(&mut self, name: Name, backlog: u64) -> u64 {
        let Some(removed) = self.files.remove(&name) else { return 0 };
        let path = self.folder.file(name);
        let file = private().open(&path);
        if fs::remove_file(&path).is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
            self.files.insert(name, removed);
            return 0;
        }
        match (&removed.details, file) {
            (Details::Segment(header), Ok(file)) => {
                if header.purpose == Purpose::Value {
                    self.forget_values(name, &file);
                }
                self.reaper.free(file, removed.bytes, backlog);
            }
            (Details::Table(header, _), _) => _ = self.catalogue.remove(Key::Table(header.id)),
            _ => {}
        }
        if self.files_of(name.dataset).next().is_none() {
            let _ = self.catalogue.remove(Key::LastUsed(name.dataset));
            let evicted = Key::Evicted(Some(name.dataset));
            if self.catalogue.get::<u64>(evicted).is_some() {
                let _ = self.catalogue.remove(evicted);
            }
        }
        removed.bytes
    }

    fn forget_values(&mut self, name: Name, file: &File) {
        let is_here = |it: RecordLocation| it.segment == name.id;
        let keys: Vec<_> = reader::records(file)
            .map(|(_, identity, _)| Key::Value(identity.object))
            .filter(|&key| self.catalogue.get(key).is_some_and(is_here))
            .collect();
        self.catalogue.forget(&keys);
    }
}

/// `None` if its header is damaged.
fn examine(folder: &Folder, catalogue: &Catalogue, name: Name) -> io::Result<Option<DataFile>> {
    let file = File::open(folder.file(name))?;
    let found = file.metadata()?;
    let details = match name.kind {
        Kind::Segment => reader::header(&file).map(Details::Segment),
        Kind::Table => super::table::header(&file).map(|header| {
            let reindexed = catalogue.get(Key::Table(header.id)).unwrap_or_default();
            Details::Table(header, reindexed)
        }),
        Kind::Manifest => Some(Details::Manifest),
        Kind::Draft => Some(Details::Draft),
    };
    let (bytes, written) = (charge(found.len()), found.modified()?);
    Ok(details.map(|details| DataFile { bytes, written, details, session: None }))
}

/// What a file of `len` bytes takes up. A large one needs a block to list its extents.
fn charge(len: u64) -> u64 {
    len.next_multiple_of(BLOCK) + if len > 1 << 20 { BLOCK } else { 0 }
}
