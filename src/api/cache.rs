//! A cache folder.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use bytes::Bytes;

use crate::{
    Mirror, Result, Source,
    disk::{DiskTier, Status},
    group::Group,
    index::Context,
    read::Fetcher,
    source::{Location, Settings},
    store::{Limits, Mirrors},
    sys::{self, Lock, spawn, unblock},
};

/// How long closing waits for samples that are on their way to the disk.
const CLOSING: Duration = Duration::from_secs(5);

/// A cache folder, and the settings for reading stores through it.
///
/// Clones share it. Any number of processes of one user may open the same folder. Reads run on
/// tailcut's own threads, so the futures here work under any executor. Warnings, such as that the
/// disk is full, are [`tracing`](https://docs.rs/tracing) events.
#[derive(Clone, derive_more::Debug)]
#[debug("Cache {{ path: {:?}, .. }}", self.path())]
pub struct Cache(pub(super) Arc<CacheInner>);

pub(super) struct CacheInner {
    pub context: Arc<Context>,
    /// The user gave a capacity in which nothing can be kept.
    pub wants_no_disk: bool,
    pub group: Option<Arc<Group>>,
    pub datasets: Mutex<Vec<Weak<Fetcher>>>,
    pub writing: Arc<tokio::sync::RwLock<()>>,
}

impl Cache {
    /// The folder to use when the user names none: `$XDG_CACHE_HOME/tailcut`, or `~/.cache/tailcut`.
    pub fn default_path() -> PathBuf {
        let named =
            std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        match named.or_else(|| Some(std::env::home_dir()?.join(".cache"))) {
            Some(caches) => caches.join("tailcut"),
            None => std::env::temp_dir()
                .join(format!("tailcut-{}", rustix::process::geteuid().as_raw())),
        }
    }

    /// The folder, unless the cache is working without a disk.
    pub fn path(&self) -> Option<&Path> {
        self.0.context.tier.as_ref().ok().map(|tier| tier.path())
    }

    /// Keeps a local value, such as a preprocessed sample. It may be evicted like anything else.
    /// If it cannot be kept, that is an error, and the key's old value is gone as well.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl Into<Bytes>) -> Result<()> {
        let (key, value) = (key.as_ref().to_vec(), value.into());
        self.with_tier(move |tier| tier.put_value(&key, &value)).await
    }

    /// The value last put under `key`, unless it was removed or evicted.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        let (key, tier) = (key.as_ref().to_vec(), self.0.context.tier.clone());
        unblock(move || tier.ok()?.get_value(&key)).await
    }

    /// Removes a local value, if there is one.
    pub async fn remove(&self, key: impl AsRef<[u8]>) -> Result<()> {
        let key = key.as_ref().to_vec();
        self.with_tier(move |tier| tier.remove_value(&key)).await
    }

    /// What the folder holds.
    pub async fn status(&self) -> Result<Status> {
        self.with_tier(DiskTier::status_with_history).await
    }

    /// Finishes writing and gives the folder up, for every clone. Datasets can still be read, but
    /// nothing more is cached. Dropping everything does the same a moment later, and a process
    /// that ends without either loses nothing but the samples that were being written.
    pub async fn close(&self) {
        self.finish_group_writes().await;
        let inner = self.0.clone();
        let _ = spawn(async move {
            let _ = tokio::time::timeout(CLOSING, inner.writing.write()).await;
            let hangs = inner.context.tier.as_ref().is_ok_and(|tier| tier.watchdog.drops_writes());
            let closed = unblock(move || {
                let datasets = std::mem::take(&mut *inner.datasets.locked());
                for fetcher in datasets.iter().filter_map(Weak::upgrade) {
                    fetcher.disk.view().iter().for_each(|view| view.seal());
                }
                inner.context.tier.iter().for_each(|tier| tier.close());
            });
            let _ = tokio::time::timeout(if hangs { CLOSING } else { Duration::MAX }, closed).await;
            Ok(())
        })
        .await;
    }

    /// Gives what is on its way to the group a few seconds to get there.
    pub(crate) async fn finish_group_writes(&self) {
        if let Some(group) = self.0.group.clone() {
            let _ = spawn(async move {
                group.finish_writes().await;
                Ok(())
            })
            .await;
        }
    }

    pub(crate) fn wants_no_disk(&self) -> bool {
        self.0.wants_no_disk
    }

    /// The limit on the folder, or 0 without one. This may wait for the folder's owner.
    pub(crate) fn capacity(&self) -> u64 {
        self.tier().map_or(0, |tier| tier.status().map_or(u64::MAX, |status| status.capacity))
    }

    /// The folder, or why there is none.
    pub(crate) fn tier(&self) -> Result<Arc<DiskTier>> {
        self.0.context.tier.clone()
    }

    pub(crate) fn group(&self) -> Option<Arc<Group>> {
        self.0.group.clone()
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.context.settings
    }

    pub(crate) fn limits(&self) -> Limits {
        self.0.context.limits
    }

    /// Whether samples are soon needed from a store: by this cache, or by another process on its
    /// folder within the last half second. This may wait for the disk.
    pub(crate) fn reads_are_waiting(&self) -> bool {
        let datasets: Vec<_> = self.0.datasets.locked().iter().filter_map(Weak::upgrade).collect();
        let is_due = |it: &Arc<Fetcher>| it.store.limiter.update(|it| it.has_due_reads(sys::now()));
        datasets.iter().any(is_due)
            || self.0.context.tier.as_ref().is_ok_and(|tier| tier.others_are_reading())
    }

    /// Closes what a forked child has inherited of this cache, which it must then leak.
    pub(crate) fn abandon(&self) {
        self.0.context.tier.iter().for_each(|tier| tier.abandon());
    }

    pub(crate) async fn with_tier<T: Send + 'static>(
        &self,
        work: impl FnOnce(&DiskTier) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let tier = self.0.context.tier.clone()?;
        unblock(move || work(&tier)).await?
    }

    /// Checks mirrors, and readies them for a store's reads.
    pub(crate) async fn mirrors(&self, mirrors: Vec<Mirror>) -> Result<Mirrors> {
        Mirrors::new(mirrors, &self.0.context.settings, self.0.context.limits).await
    }

    pub(crate) fn open_source(&self, location: &Location) -> Result<Arc<dyn Source>> {
        location.open(&self.0.context.settings)
    }
}
