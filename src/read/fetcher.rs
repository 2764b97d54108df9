//! What all reads of a dataset share.

use std::{
    num::NonZeroUsize,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use lru::LruCache;

use super::{
    accepted::Accepted, in_flight::InFlight, local::LocalView, memory_cache::MemoryCache,
    missing::MissingShards, node_share::ActiveShares, pending::PendingRead,
    precedence::ActivePrecedence,
};
use crate::{
    Error, ErrorKind, Result,
    disk::{LeadArea, Stored, TableEntry, Unpin, View},
    format::{
        shard::Decoder,
        stored::{
            manifest::{Manifest, Spot},
            segment::Identity,
            shard_map::Extent,
        },
    },
    policy::eviction::Purpose,
    store::{Primary, SharedLimiter, StoreClient},
    sys::{self, Lock, Quota},
};

/// Memory for samples that were read ahead or came late when the disk cannot take them.
const MEMORY_BYTES: u64 = 64 << 20;
/// The same where blocks are decoded, whose other rows will be wanted soon.
const BLOCK_MEMORY_BYTES: u64 = 256 << 20;
/// Blocks are decoded as many at a time as fit in this as stored, from 2 to 32.
const DECODING_BYTES: u64 = 512 << 20;
/// Each may hold a shard's footer.
const OPEN_DECODERS: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const KNOWN_IDENTITIES: u64 = 4096;
/// Samples that wait for a slow disk and no longer hold up the reads behind them.
const UNWRITTEN_BYTES: u64 = 64 << 20;
/// What a sample is taken to weigh until one has been seen, where the manifest has no sizes.
const FIRST_GUESS: u64 = 8 << 20;
/// What such samples may take on their way to the cache, however wrong the guess.
pub(crate) const UNSIZED_BYTES: u64 = 192 << 20;

/// Gets a dataset's samples from wherever they are.
pub(crate) struct Fetcher {
    pub store: Arc<StoreClient>,
    pub manifest: Manifest,
    pub disk: Arc<LocalView>,
    /// Samples that have come from the store.
    pub fetched: AtomicU64,
    /// Samples that have come from the group.
    pub group_hits: AtomicU64,
    /// Set when the dataset is dropped, for the threads that decode.
    pub abandoned: AtomicBool,
    /// Set by a loader whose misses are to bring their neighbours along.
    pub gathering: AtomicBool,
    pub missing: MissingShards,
    /// For reads ahead of unknown size that belong to no loader.
    pub(super) unsized_reads: Arc<Quota>,
    pub(super) unwritten: Arc<Quota>,
    /// Each loader holds a clone during an epoch.
    pub loaders: Arc<()>,
    /// For a key list of files, unless the user vouches for them.
    pub(super) primary: Option<Arc<Primary>>,
    realm: blake3::Hash,
    /// Of the first shards, since hashing their names costs a twentieth of a hit.
    identities: OnceLock<Box<[OnceLock<Identity>]>>,
    /// The same for files that are read again.
    pub(super) accepted: Accepted,
    knows_sizes: bool,
    pub(super) in_flight: Mutex<InFlight>,
    pub shares: ActiveShares,
    pub precedence: ActivePrecedence,
    pub(super) memory: Mutex<MemoryCache>,
    pub(super) decoders: Arc<SharedLimiter>,
    pub(super) decoding: Arc<Quota>,
    open_decoders: Mutex<LruCache<u64, Arc<Decoder>>>,
    /// A running mean of the sizes seen, or 0.
    usual_size: AtomicU64,
    /// Each write to the tier holds this for reading.
    pub(super) writing: Arc<tokio::sync::RwLock<()>>,
}

impl Fetcher {
    pub fn new(
        store: Arc<StoreClient>,
        manifest: Manifest,
        disk: LocalView,
        primary: Option<Arc<Primary>>,
        writing: Arc<tokio::sync::RwLock<()>>,
    ) -> Self {
        let block_bytes = match manifest.spot(0).and_then(|spot| spot.map?.extent(0)) {
            Some(Extent::Block { block, .. }) => block.stored_bytes,
            _ => 0,
        };
        let memory = if manifest.has_blocks() { BLOCK_MEMORY_BYTES } else { MEMORY_BYTES };
        Self {
            realm: Identity::realm(store.name(), manifest.reading()),
            identities: OnceLock::new(),
            accepted: Accepted::default(),
            knows_sizes: manifest.sample_size(0).is_some(),
            store,
            manifest,
            disk: Arc::new(disk),
            primary,
            fetched: AtomicU64::new(0),
            group_hits: AtomicU64::new(0),
            abandoned: AtomicBool::new(false),
            gathering: AtomicBool::new(false),
            missing: MissingShards::new(),
            unsized_reads: Quota::new(UNSIZED_BYTES),
            unwritten: Quota::new(UNWRITTEN_BYTES),
            loaders: Arc::default(),
            in_flight: Mutex::default(),
            shares: ActiveShares::default(),
            precedence: ActivePrecedence::default(),
            memory: Mutex::new(MemoryCache::new(memory)),
            decoders: SharedLimiter::new(
                (DECODING_BYTES / block_bytes.max(1)).clamp(2, 32) as usize
            ),
            decoding: Quota::new(DECODING_BYTES),
            open_decoders: Mutex::new(LruCache::new(OPEN_DECODERS)),
            usual_size: AtomicU64::new(0),
            writing,
        }
    }

    /// This may wait for the folder's owner.
    pub fn view_or_reopen(&self) -> Result<&View, &Error> {
        self.disk.view_or_reopen(self.store.name(), &self.manifest)
    }

    pub fn spot(&self, index: u64) -> Result<Spot<'_>> {
        self.manifest.spot(index).ok_or_else(|| self.no_sample(index))
    }

    pub(super) fn no_sample(&self, index: u64) -> Error {
        match (self.store.name(), self.manifest.len()) {
            (name, len) if index < len => {
                Error::corrupt(format_args!("the manifest of {name} is damaged; index it again"))
            }
            (name, len) => Error::new(
                ErrorKind::NotFound,
                format_args!("{name} has no sample {index}; its {len} samples are numbered from 0"),
            ),
        }
    }

    /// A sample's size, or a guess at it.
    pub fn size(&self, index: u64) -> u64 {
        self.manifest.sample_size(index).unwrap_or_else(|| {
            match self.usual_size.load(Ordering::Relaxed) {
                0 => FIRST_GUESS,
                usual => usual,
            }
        })
    }

    /// The same for all its samples.
    pub fn mean_size(&self) -> u64 {
        self.manifest
            .total_bytes()
            .map_or_else(|| self.size(0), |all| all / self.manifest.len().max(1))
    }

    /// The age at which a read of a sample of this size is late.
    pub(super) fn deadline(&self, size: u64) -> Duration {
        self.store.stats(|stats| stats.deadline(self.knows_sizes.then_some(size), sys::now()))
    }

    /// Takes a sample that was fetched and is waiting in memory.
    pub fn in_memory(&self, index: u64) -> Option<Bytes> {
        self.memory.locked().take(index)
    }

    /// A sample's size, if it is on the local disk.
    pub fn resident(&self, index: u64) -> Option<u64> {
        self.disk.view().ok()?.resident(index).inspect(|&size| self.saw(index, size))
    }

    /// See [`View::resident_or_passing`].
    pub(super) fn resident_or_passing(&self, index: u64) -> Option<(u64, bool)> {
        self.disk
            .view()
            .ok()?
            .resident_or_passing(index)
            .inspect(|&(size, _)| self.saw(index, size))
    }

    /// Whether a loader is in an epoch.
    pub(super) fn feeds_a_loader(&self) -> bool {
        Arc::strong_count(&self.loaders) > 1
    }

    /// Whether another process will find a pending read's sample, without its being handed over.
    pub fn is_within_reach(&self, pending: &PendingRead) -> bool {
        pending.is_on_disk() && self.disk.view().is_ok_and(View::has_had_room)
    }

    /// Puts a sample where another process will find it, and keeps it there until one has.
    pub fn hand_over(&self, index: u64, bytes: &[u8]) {
        if self.disk.write_refusal().is_some() {
            return;
        }
        let Ok(view) = self.view_or_reopen() else { return };
        if view.unchecked(index).is_some() {
            return view.pin(index);
        }
        view.unpin(Unpin::Read);
        let purposes = [Purpose::Sample, Purpose::Window];
        self.vouch(index, self.keep_marked((index, true), "", bytes, &purposes));
    }

    /// The same on another thread, which is not waited for if the disk hangs. First it ends the pins
    /// of earlier samples that are known to have been `read`.
    pub async fn hand_over_apart(self: Arc<Self>, samples: Vec<(u64, Bytes)>, read: Vec<u64>) {
        let fetcher = self.clone();
        let write = move || {
            if let (None, Ok(view)) = (fetcher.disk.write_refusal(), fetcher.disk.view()) {
                read.into_iter().for_each(|index| view.mark_read(index));
            }
            samples.iter().for_each(|(index, bytes)| fetcher.hand_over(*index, bytes));
        };
        self.disk.write(false, write).await;
    }

    /// Ends all pins, since nobody will come for the samples of an earlier pass.
    pub fn unpin_all(&self) {
        if let (None, Ok(view)) = (self.disk.write_refusal(), self.disk.view()) {
            view.unpin(Unpin::All);
        }
    }

    /// Puts a sample that the cache has no room to keep where it stays until a lead has passed it.
    pub(super) fn keep_for_lead(&self, area: &LeadArea, index: u64, bytes: &[u8]) -> Stored {
        match (self.disk.write_refusal(), self.disk.view(), self.manifest.spot(index)) {
            (Some(why), ..) => Stored::Failed(why),
            (_, Ok(view), Some(spot)) => {
                self.vouch(index, area.put(view, index, &self.identity(&spot, ""), bytes))
            }
            _ => Stored::NoRoom,
        }
    }

    /// A copy of what this run has read is as current as that.
    pub(super) fn vouch(&self, index: u64, stored: Stored) -> Stored {
        if let (Stored::Kept, Ok(Some(began))) =
            (&stored, self.disk.view().map(View::checked_since))
        {
            self.confirm(index, began);
        }
        stored
    }

    /// Notes that the sample on the disk is what the store had at this time.
    pub(super) fn confirm(&self, index: u64, checked_at: u64) {
        if let Ok(view) = self.disk.view() {
            view.unchecked(index).inspect(|copy| view.confirm(copy, checked_at));
        }
    }

    /// Returns when the writes to the tier that have begun are done.
    pub async fn finish_writes(&self) {
        drop(self.writing.write().await);
    }

    pub(super) fn keep(
        &self,
        index: u64,
        version: &str,
        bytes: &[u8],
        purposes: &[Purpose],
    ) -> Stored {
        self.keep_marked((index, false), version, bytes, purposes)
    }

    fn keep_marked(
        &self,
        (index, marked): (u64, bool),
        version: &str,
        bytes: &[u8],
        purposes: &[Purpose],
    ) -> Stored {
        match (self.view_or_reopen(), self.manifest.spot(index)) {
            (Ok(view), Some(spot)) => {
                let identity = self.identity(&spot, version);
                let put =
                    |purposes: &[Purpose]| view.put((index, marked), &identity, bytes, purposes);
                if self.shares.is_foreign(index) {
                    let transient = purposes.iter().copied().filter(|&p| p != Purpose::Sample);
                    return put(&transient.collect::<Vec<_>>());
                }
                // With a shared table it may be a slot that is lacking, which no eviction gives.
                let outranks = || {
                    purposes.contains(&Purpose::Sample)
                        && !view.has_a_rival(index)
                        && self.precedence.make_way()
                };
                match put(purposes) {
                    Stored::NoRoom if self.shares.evict_foreign(view, index) || outranks() => {
                        put(purposes)
                    }
                    stored => stored,
                }
            }
            (Err(error), _) => Stored::Failed(error.clone()),
            (_, None) => Stored::NoRoom,
        }
    }

    /// Holds on to a block's row that nobody wants yet and the cache has no room for. Says whether
    /// that pushed nothing else out of memory.
    pub(super) fn set_aside(&self, index: u64, bytes: &[u8]) -> bool {
        let room = self.memory.locked().has_room(bytes.len() as u64);
        if !room
            && self.disk.write_refusal().is_none()
            && matches!(self.keep(index, "", bytes, &[Purpose::Window]), Stored::Kept)
        {
            return true;
        }
        self.memory.locked().put(index, Bytes::copy_from_slice(bytes));
        room
    }

    pub(super) fn decoder(&self, spot: &Spot<'_>) -> Result<Arc<Decoder>> {
        let (reading, map) =
            self.manifest.reading().zip(spot.map).ok_or_else(|| self.no_sample(0))?;
        let open = || {
            Decoder::open(reading, map.detail)
                .map(Arc::new)
                .map_err(|error| self.store.about(spot.entry.key, &error))
        };
        self.open_decoders.locked().try_get_or_insert(spot.object, open).cloned()
    }

    /// `version` is the one that the store named, which counts where the manifest has none.
    pub(super) fn identity(&self, spot: &Spot<'_>, version: &str) -> Identity {
        let version = if spot.entry.version.is_empty() { version } else { spot.entry.version };
        let hash =
            || Identity::new(&self.realm, spot.entry.key.as_bytes(), version).revised(spot.map);
        let known = (spot.map.is_some() && version == spot.entry.version).then(|| {
            let shards = 0..self.manifest.objects().min(KNOWN_IDENTITIES);
            self.identities.get_or_init(|| shards.map(|_| OnceLock::new()).collect())
        });
        let known = known.and_then(|all| all.get(spot.object as usize));
        Identity { position: spot.row, ..known.map_or_else(hash, |it| *it.get_or_init(hash)) }
    }

    /// The same for a copy on the disk, which may have been cached under another folder.
    pub(super) fn identity_of(
        &self,
        (view, copy): (&View, &TableEntry),
        spot: &Spot<'_>,
        version: &str,
    ) -> Identity {
        let version = if spot.entry.version.is_empty() { version } else { spot.entry.version };
        let theirs = view
            .lender_of(copy)
            .and_then(|it| it.identity(self.manifest.reading(), spot.entry.key, version));
        theirs.map_or_else(
            || self.identity(spot, version),
            |it| Identity { position: spot.row, ..it.revised(spot.map) },
        )
    }

    pub(super) fn saw(&self, index: u64, size: u64) {
        if self.manifest.reading().is_none()
            && self.manifest.entry(index).is_some_and(|entry| entry.size.is_none())
        {
            let usual = self.usual_size.load(Ordering::Relaxed);
            self.usual_size.store(
                if usual == 0 { size } else { (usual * 15 + size) / 16 }.max(1),
                Ordering::Relaxed,
            );
        }
    }
}
