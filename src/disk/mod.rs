//! Where copies are kept.
//!
//! A cache folder holds segments of records, a table for each open dataset that says where its
//! samples lie, bundles of whole files, and a catalogue. One process is the folder's [`owner`]: it
//! keeps the catalogue and hands out space. Every process reads and writes segments and tables
//! itself, so a hit touches neither the owner nor the engine.

mod bundle;
mod catalogue;
mod chunked_record;
mod demand;
mod engine;
pub(crate) mod files;
mod folder;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod gauges;
mod holdings;
mod intake;
mod lead_area;
mod listings;
mod open_segments;
mod owner;
mod owner_client;
mod owner_requests;
mod owner_server;
mod pins;
mod protocol;
mod reader;
mod reaper;
mod reindex;
mod relatives;
mod table;
mod values;
mod view;
mod watchdog;
mod writer;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

pub(crate) use self::{
    bundle::{Bundle, clear},
    chunked_record::ChunkedRecord,
    intake::Intake,
    lead_area::{LeadArea, LeadSlot, Residence},
    owner_client::UNUSED_AFTER,
    pins::Unpin,
    relatives::Relative,
    view::{Stored, TableEntry, View},
    watchdog::Watchdog,
};
pub use self::{
    engine::Engine,
    protocol::{BundleStatus, DatasetStatus, Evicted, Status},
};
use self::{
    folder::{Folder, Kind, Name, VALUES, unusable},
    owner_client::OwnerClient,
    owner_server::OwnerServer,
    protocol::{CapacityRequest, History, LOCAL_VALUES, Reply, Request},
    reader::SegmentReader,
    writer::SegmentWriter,
};
pub(crate) use crate::policy::eviction::Room;
use crate::{
    Result,
    format::short,
    policy::eviction::{Disk, Purpose},
    source::local_path,
    sys::{Lock, meters},
};

/// Below this the catalogue alone would not fit.
pub(crate) const MIN_CAPACITY: u64 = 512 << 10;

#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    pub path: PathBuf,
    pub capacity: Option<u64>,
    /// The capacity counts only for a folder that has none.
    pub inherited: bool,
    pub engine: Option<Engine>,
    pub mmap: bool,
    /// A command that runs `tailcut serve`, for a process that may not own the folder itself.
    pub server: Option<Vec<std::ffi::OsString>>,
}

impl Options {
    fn capacity_request(&self) -> CapacityRequest {
        CapacityRequest { capacity: self.capacity, inherited: self.inherited }
    }
}

/// What [`Cache::verify`](crate::Cache::verify) found.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, derive_more::Add)]
#[non_exhaustive]
pub struct Verified {
    /// Records of samples, and whole files, that were read.
    pub checked: u64,
    /// Those that failed their checksum or are missing.
    pub damaged: u64,
    /// Those that were evicted. A segment with any damage goes whole, and a staged checkpoint stays.
    pub evicted: u64,
}

/// One process's handle on a cache folder. Every call may block.
pub(crate) struct DiskTier {
    folder: Arc<Folder>,
    owner: Arc<OwnerClient>,
    reader: Arc<SegmentReader>,
    values: Mutex<SegmentWriter>,
    values_usage: std::sync::OnceLock<Arc<owner_client::Usage>>,
    listing_claims: Option<Arc<std::fs::File>>,
    pub watchdog: Arc<Watchdog>,
    known: Mutex<KnownDatasets>,
    /// The datasets that the gauges last showed.
    gauged: Mutex<Vec<String>>,
    /// The bytes of the claims file that this handle's leads hold.
    lead_slots: Mutex<BTreeSet<u64>>,
    /// When this handle last told other processes that it reads samples from a store, or uploads.
    told_of_reads: AtomicU64,
    told_of_uploads: AtomicU64,
    /// The disk when the folder was opened, whether a size was given then, and when the disk is next
    /// looked at.
    disk_before: Disk,
    is_sized: bool,
    disk_due: Mutex<Instant>,
    /// Whether the folders above this one have been fsynced.
    rooted: std::sync::Once,
    warned_of_writes: AtomicBool,
    warned_of_damage: AtomicBool,
}

/// The folder's datasets, each with its name if a table says it.
#[derive(Default)]
struct KnownDatasets {
    names: BTreeMap<u64, Option<String>>,
    seen_at: Option<Instant>,
}

impl DiskTier {
    /// An error of kind `InvalidInput` is the user's to put right. After any other the caller goes
    /// on without a disk.
    pub fn open(options: &Options) -> Result<Arc<Self>> {
        survive_file_size_limit();
        let folder = Arc::new(Folder::open(&options.path, options.engine)?);
        let owner =
            OwnerClient::open(folder.clone(), options.capacity_request(), options.server.clone())?;
        let reader = Arc::new(SegmentReader::new(folder.clone(), options.mmap));
        let tier = Arc::new(Self {
            known: Mutex::default(),
            gauged: Mutex::default(),
            values: Mutex::new(SegmentWriter::new(&owner, &reader, VALUES, 0, Purpose::Value)),
            values_usage: std::sync::OnceLock::new(),
            listing_claims: folder.open_claims().ok().map(Arc::new),
            watchdog: Watchdog::new(folder.path()),
            disk_before: folder.disk().unwrap_or_default(),
            is_sized: options.capacity.is_some(),
            disk_due: Mutex::new(Instant::now()),
            folder,
            owner,
            reader,
            lead_slots: Mutex::default(),
            told_of_reads: 0.into(),
            told_of_uploads: 0.into(),
            rooted: std::sync::Once::new(),
            warned_of_writes: AtomicBool::new(false),
            warned_of_damage: AtomicBool::new(false),
        });
        meters::watch(Arc::<Self>::downgrade(&tier));
        Ok(tier)
    }

    /// Owns the folder until nobody has been joined for `idle`. False if it has an owner already.
    pub fn serve(options: &Options, idle: Duration, remove: bool) -> Result<bool> {
        survive_file_size_limit();
        let folder = Arc::new(Folder::open(&options.path, options.engine)?);
        let Some(server) = OwnerServer::start(&folder, options.capacity_request())? else {
            return Ok(false);
        };
        server.wait_until_idle(idle);
        drop(server);
        if remove {
            bundle::BundleDir::evict_all(&folder);
            folder.remove();
        }
        Ok(true)
    }

    /// Whether there is a cache folder at the options' path. This changes nothing, and refuses what
    /// [`open`](Self::open) would.
    pub fn exists(options: &Options) -> Result<bool> {
        Folder::exists(&options.path, options.engine)
    }

    /// The status of a folder that is yet to be made, whose `owner` is 0.
    pub fn status_of_none(options: &Options) -> Result<Status> {
        let path = std::path::absolute(local_path(&options.path)?).map_err(unusable)?;
        let disk = path.ancestors().find_map(|above| files::disk(above).ok()).unwrap_or_default();
        Ok(Status {
            path,
            engine: options.engine.unwrap_or_default(),
            owner: 0,
            bytes: 0,
            capacity: options.capacity.unwrap_or_else(|| disk.default_capacity(0)),
            datasets: Vec::new(),
            bundles: Vec::new(),
            evicted_bytes: None,
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Unless the owner cannot be reached.
    pub fn set_capacity(&self, capacity: u64) {
        let request = CapacityRequest { capacity: Some(capacity), inherited: false };
        let _ = self.owner.call(Request::SetCapacity(request));
    }

    pub fn status(&self) -> Result<Status> {
        match self.owner.call(Request::Status)? {
            Reply::Status(status) => Ok(status),
            other => Err(other.into_error()),
        }
    }

    /// The same with each dataset's last use and evictions, if the owner can tell them.
    pub fn status_with_history(&self) -> Result<Status> {
        let mut status = self.status()?;
        if let Some(Reply::History(all, each)) = self.owner.ask_apart(&Request::History) {
            let each: BTreeMap<_, _> = each.into_iter().collect();
            status.evicted_bytes = Some(all);
            for dataset in &mut status.datasets {
                let id =
                    if dataset.name == LOCAL_VALUES { VALUES } else { dataset_id(&dataset.name) };
                let History { last_used, evicted_bytes } =
                    each.get(&id).copied().unwrap_or_default();
                dataset.last_used = last_used.map(|millis| millis / 1000);
                dataset.evicted_bytes = Some(evicted_bytes);
            }
        }
        Ok(status)
    }

    /// Removes one store's samples, or everything, and returns the bytes freed.
    pub fn evict(&self, store: Option<&str>) -> Result<u64> {
        self.remove(self.files_of(store)?)
    }

    /// Checks every record of one store, or of all. `progress` is told of each segment's bytes.
    pub fn verify(&self, store: Option<&str>, progress: &dyn Fn(u64, u64)) -> Result<Verified> {
        let mut segments = self.files_of(store)?;
        segments.retain(|name| name.kind == Kind::Segment);
        let (mut total, mut damaged) = (Verified::default(), Vec::new());
        for (done, &name) in (1..).zip(&segments) {
            let (good, bad) = reader::verify(&self.folder, name);
            total.checked += good + bad;
            total.damaged += bad;
            if bad > 0 {
                total.evicted += good + bad;
                damaged.push(name);
            }
            progress(done, segments.len() as u64);
        }
        if !damaged.is_empty() {
            self.remove(damaged)?;
        }
        Ok(total)
    }

    /// Lets another process take the folder over now, and not when the last handle is dropped.
    pub fn close(&self) {
        self.values.locked().seal();
        self.owner.close();
    }

    pub fn is_closed(&self) -> bool {
        self.owner.is_closed()
    }

    /// In a forked child, lets go of the parent's socket and segments, so that the owner sees when
    /// the parent ends and can take its space back.
    pub fn abandon(&self) {
        let Ok(nothing) = std::fs::File::open("/dev/null") else { return };
        let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let ours = open.filter(|entry| {
            entry.path().read_link().is_ok_and(|path| path.starts_with(self.folder.data()))
        });
        for descriptor in ours
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .chain(self.owner.descriptor())
        {
            // SAFETY: the number stays open, so its owner, which is never used again, stays valid.
            unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&nothing), descriptor) };
        }
    }

    fn files_of(&self, store: Option<&str>) -> Result<Vec<Name>> {
        let dataset = store.map(dataset_id);
        let mut names = self.survey()?;
        names.retain(|name| dataset.is_none_or(|dataset| dataset == name.dataset));
        Ok(names)
    }

    fn remove(&self, names: Vec<Name>) -> Result<u64> {
        // In small parts, since the owner must answer each call within the time that callers wait.
        names.chunks(16).try_fold(0, |freed, part| {
            match self.owner.call(Request::Remove(part.to_vec()))? {
                Reply::Removed(bytes) => Ok(freed + bytes),
                other => Err(other.into_error()),
            }
        })
    }

    fn warn_of_writes(&self, cause: &dyn fmt::Display) {
        // Reads ahead may still land after a close, and nobody wants them then.
        if !self.is_closed() && !self.warned_of_writes.swap(true, Ordering::Relaxed) {
            tracing::warn!("{cause}; samples that are not cached are read from the store");
        }
    }

    /// A sample has found no room. That is worth a warning if other programs took it.
    fn warn_if_filled(&self) {
        let (mut due, now) = (self.disk_due.locked(), Instant::now());
        if self.is_sized || now < *due || self.warned_of_writes.load(Ordering::Relaxed) {
            return;
        }
        *due = now + Duration::from_secs(1);
        let Some(disk) = self.folder.disk().ok().filter(|it| it.was_filled(self.disk_before, 0))
        else {
            return;
        };
        // The owner may take a while over a status.
        *due = now + Duration::from_secs(60);
        drop(due);
        let Ok(Status { bytes, capacity, .. }) = self.status() else { return };
        // The folder may have a size from before, which no other file changes.
        let follows_the_disk = capacity.abs_diff(disk.default_capacity(bytes)) <= capacity / 10;
        if follows_the_disk && disk.was_filled(self.disk_before, bytes) {
            self.warn_of_writes(&format_args!(
                "other files fill the disk of the cache folder {}, which has shrunk to {}",
                self.path().display(),
                bytesize::ByteSize(bytes)
            ));
        }
    }

    fn warn_of_damage(&self) {
        if !self.warned_of_damage.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "the cache folder {} holds damaged records, which are read from the store again; \"tailcut verify\" finds them all",
                self.path().display()
            );
        }
    }
}

impl Drop for DiskTier {
    fn drop(&mut self) {
        self.close();
    }
}

fn dataset_id(store: &str) -> u64 {
    short(&blake3::hash(store.as_bytes()))
}

/// A write past `ulimit -f` kills the process by default. Ignored, it is an error like a full disk.
pub(crate) fn survive_file_size_limit() {
    if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some() {
        // SAFETY: all zeroes is a valid `sigaction`, which the first call only writes to, and the
        // second installs no handler.
        unsafe {
            let mut current: libc::sigaction = std::mem::zeroed();
            if libc::sigaction(libc::SIGXFSZ, std::ptr::null(), &mut current) == 0
                && current.sa_sigaction == libc::SIG_DFL
            {
                libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            }
        }
    }
}
