//! Drives reads: one flight for each sample, its turn at the store, its hedges and its retries.

mod flight;
mod gate;
mod shelf;
mod store;

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
pub(crate) use flight::{Flight, News};
pub(crate) use shelf::Shelf;
pub(crate) use store::{Limits, Store};

use crate::{
    Error, Result,
    format::{
        manifest::{Entry, Manifest},
        segment::Identity,
    },
    policy::eviction::Purpose,
    sync::Lock,
    tier::{Stored, View},
};

/// The priority of a read that a caller is waiting for. Lower goes first.
pub(crate) const URGENT: u64 = 0;
/// Memory for samples that were read ahead or came late when the disk cannot take them.
const SHELF_BYTES: u64 = 64 << 20;
/// What a sample is taken to weigh until one has been seen, where the manifest has no sizes.
const FIRST_GUESS: u64 = 8 << 20;

/// Gets a dataset's samples from wherever they are.
pub(crate) struct Fetcher {
    pub store: Store,
    pub manifest: Manifest,
    /// Or why there is none.
    pub view: Result<View>,
    store_digest: blake3::Hash,
    flights: Mutex<HashMap<u64, Weak<flight::Handle>>>,
    shelf: Mutex<Shelf>,
    next_priority: AtomicU64,
    /// A running mean of the sizes seen, or 0.
    usual_size: AtomicU64,
    /// Each write to the tier holds this for reading.
    writing: Arc<tokio::sync::RwLock<()>>,
}

impl Fetcher {
    pub fn new(
        store: Store,
        manifest: Manifest,
        view: Result<View>,
        writing: Arc<tokio::sync::RwLock<()>>,
    ) -> Self {
        Self {
            store_digest: blake3::hash(store.name().as_bytes()),
            store,
            manifest,
            view,
            flights: Mutex::default(),
            shelf: Mutex::new(Shelf::new(SHELF_BYTES)),
            next_priority: AtomicU64::new(URGENT + 1),
            usual_size: AtomicU64::new(0),
            writing,
        }
    }

    pub fn entry(&self, index: u64) -> Result<Entry<'_>> {
        self.manifest.entry(index).ok_or_else(|| match self.manifest.len() {
            len if index < len => Error::corrupt(format_args!(
                "the manifest of {} is damaged; index it again",
                self.store.name()
            )),
            len => Error::new(
                crate::ErrorKind::NotFound,
                format_args!(
                    "{} has no sample {index}; its {len} samples are numbered from 0",
                    self.store.name()
                ),
            ),
        })
    }

    /// A sample's size, or a guess at it.
    pub fn size(&self, index: u64) -> u64 {
        self.manifest.entry(index).and_then(|entry| entry.size).unwrap_or_else(|| {
            match self.usual_size.load(Ordering::Relaxed) {
                0 => FIRST_GUESS,
                usual => usual,
            }
        })
    }

    /// A sample's bytes, if no store need be asked for them.
    pub fn local(&self, index: u64) -> Option<Bytes> {
        let on_disk =
            || self.view.as_ref().ok()?.get(index, &self.identity(&self.manifest.entry(index)?));
        let bytes = on_disk().or_else(|| self.shelf.locked().take(index))?;
        self.saw(index, bytes.len() as u64);
        Some(bytes)
    }

    /// A sample's size, if it is on the local disk.
    pub fn resident(&self, index: u64) -> Option<u64> {
        self.view.as_ref().ok()?.resident(index).inspect(|&size| self.saw(index, size))
    }

    /// Priorities for `count` reads ahead, behind all that were given out before.
    pub fn priorities(&self, count: u64) -> u64 {
        self.next_priority.fetch_add(count, Ordering::Relaxed)
    }

    /// Puts a sample where another process will find it, and keeps it there until one has.
    pub fn hand_over(&self, index: u64, bytes: &[u8]) {
        let Ok(view) = &self.view else { return };
        if view.resident(index).is_none() {
            view.unpin(false);
            self.keep(index, "", bytes, &[Purpose::Sample, Purpose::Window]);
        }
        view.pin(index);
    }

    /// Returns when the writes to the tier that have begun are done.
    pub async fn finish_writes(&self) {
        drop(self.writing.write().await);
    }

    /// `version` is the one that the store named, which counts where the manifest has none.
    fn keep(&self, index: u64, version: &str, bytes: &[u8], purposes: &[Purpose]) -> Stored {
        match (&self.view, self.manifest.entry(index)) {
            (Ok(view), Some(entry)) => {
                let version = if entry.version.is_empty() { version } else { entry.version };
                view.put(index, &self.identity(&Entry { version, ..entry }), bytes, purposes)
            }
            (Err(error), _) => Stored::Failed(error.clone()),
            (_, None) => Stored::NoRoom,
        }
    }

    fn identity(&self, entry: &Entry<'_>) -> Identity {
        Identity::new(&self.store_digest, entry.key.as_bytes(), entry.version)
    }

    fn saw(&self, index: u64, size: u64) {
        if self.manifest.entry(index).is_some_and(|entry| entry.size.is_none()) {
            let usual = self.usual_size.load(Ordering::Relaxed);
            self.usual_size.store(
                if usual == 0 { size } else { (usual * 15 + size) / 16 }.max(1),
                Ordering::Relaxed,
            );
        }
    }
}
