//! The front door: [`Cache`], [`Dataset`] and their options.

mod background;
mod cache_builder;
mod copied_manifest;
mod dataset;
mod dataset_builder;
mod resolve;
mod run;
mod sample;
pub(crate) mod stand_ins;
mod substitute;
pub(crate) mod units;

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use bytes::Bytes;

use self::dataset_builder::DatasetSource;
pub(crate) use self::resolve::locate;
pub use self::{
    cache_builder::CacheBuilder, dataset::Dataset, dataset_builder::DatasetBuilder, sample::Sample,
};
use crate::{
    Mirror, Result, Source,
    disk::{DiskTier, Status},
    format::folder::names,
    group::Group,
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
#[derive(Clone)]
pub struct Cache(Arc<Inner>);

struct Inner {
    /// Or why there is no disk.
    tier: Result<Arc<DiskTier>>,
    /// The user gave a capacity in which nothing can be kept.
    wants_no_disk: bool,
    group: Option<Arc<Group>>,
    limits: Limits,
    settings: Settings,
    datasets: Mutex<Vec<Weak<Fetcher>>>,
    writing: Arc<tokio::sync::RwLock<()>>,
}

impl Cache {
    /// Starts to open the cache folder at `path`, which is made if need be.
    pub fn builder(path: impl Into<PathBuf>) -> CacheBuilder {
        CacheBuilder::new(path.into())
    }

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

    /// Starts to open the dataset at a path or a `file://`, `s3://`, `gs://`, `az://` or
    /// `http(s)://` URL: a folder or prefix of files or shards, a manifest, one shard, or shards
    /// picked by a brace range or a glob, as in `train-{000..127}.tar`.
    pub fn dataset(&self, location: impl AsRef<OsStr>) -> DatasetBuilder {
        DatasetBuilder::new(self.clone(), DatasetSource::Location(location.as_ref().to_owned()))
    }

    /// Starts to open a dataset in a store of your own.
    pub fn dataset_from(&self, source: impl Source) -> DatasetBuilder {
        DatasetBuilder::new(self.clone(), DatasetSource::Source(Arc::new(source)))
    }

    /// The folder, unless the cache is working without a disk.
    pub fn path(&self) -> Option<&Path> {
        self.0.tier.as_ref().ok().map(|tier| tier.path())
    }

    /// Keeps a local value, such as a preprocessed sample. It may be evicted like anything else.
    /// If it cannot be kept, that is an error, and the key's old value is gone as well.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl Into<Bytes>) -> Result<()> {
        let (key, value) = (key.as_ref().to_vec(), value.into());
        self.with_tier(move |tier| tier.put_value(&key, &value)).await
    }

    /// The value last put under `key`, unless it was removed or evicted.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        let (key, tier) = (key.as_ref().to_vec(), self.0.tier.clone());
        unblock(move || tier.ok()?.get_value(&key)).await
    }

    /// Removes a local value, if there is one.
    pub async fn remove(&self, key: impl AsRef<[u8]>) -> Result<()> {
        let key = key.as_ref().to_vec();
        self.with_tier(move |tier| tier.remove_value(&key)).await
    }

    /// What the folder holds.
    pub async fn status(&self) -> Result<Status> {
        self.with_tier(DiskTier::status).await
    }

    /// Removes a dataset's samples and saved listing, or what was fetched from a URL, and returns
    /// the bytes freed. The store is not asked, unless `dataset` is a manifest there. Jobs that are
    /// reading a dataset go on, and fetched files that are in use stay.
    pub async fn evict(&self, dataset: impl AsRef<OsStr>) -> Result<u64> {
        let text = dataset.as_ref().to_owned();
        let evict_fetched = move |tier: &DiskTier| match tier
            .evict_bundles(Some(&text.to_string_lossy()))?
        {
            None => locate(&text).map_or(Ok(None), |url| tier.evict_bundles(Some(url.as_str()))),
            freed => Ok(freed),
        };
        let fetched = self.with_tier(evict_fetched).await?;
        let store = self.samples_of(dataset.as_ref(), fetched.is_some()).await?;
        let samples =
            self.with_tier(move |tier| store.map_or(Ok(0), |store| tier.evict(Some(&store))));
        Ok(samples.await? + fetched.unwrap_or(0))
    }

    /// Removes every dataset, local value and fetched file, and returns the bytes freed. Staged
    /// checkpoints stay, and so do fetched files that are in use.
    pub async fn evict_all(&self) -> Result<u64> {
        self.with_tier(|tier| Ok(tier.evict_bundles(None)?.unwrap_or(0) + tier.evict(None)?)).await
    }

    /// Finishes writing and gives the folder up, for every clone. Datasets can still be read, but
    /// nothing more is cached. Dropping everything does the same a moment later, and a process
    /// that ends without either loses nothing but the samples that were being written.
    pub async fn close(&self) {
        self.finish_group_writes().await;
        let inner = self.0.clone();
        let _ = spawn(async move {
            let _ = tokio::time::timeout(CLOSING, inner.writing.write()).await;
            unblock(move || {
                let datasets = std::mem::take(&mut *inner.datasets.locked());
                for fetcher in datasets.iter().filter_map(Weak::upgrade) {
                    fetcher.disk.view().iter().for_each(|view| view.seal());
                }
                inner.tier.iter().for_each(|tier| tier.close());
            })
            .await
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
        self.0
            .tier
            .as_ref()
            .map_or(0, |tier| tier.status().map_or(u64::MAX, |status| status.capacity))
    }

    /// The folder, or why there is none.
    pub(crate) fn tier(&self) -> Result<Arc<DiskTier>> {
        self.0.tier.clone()
    }

    pub(crate) fn group(&self) -> Option<Arc<Group>> {
        self.0.group.clone()
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn limits(&self) -> Limits {
        self.0.limits
    }

    /// Whether samples are soon needed from a store: by this cache, or by another process on its
    /// folder within the last half second. This may wait for the disk.
    pub(crate) fn reads_are_waiting(&self) -> bool {
        let datasets: Vec<_> = self.0.datasets.locked().iter().filter_map(Weak::upgrade).collect();
        let is_due = |it: &Arc<Fetcher>| it.store.limiter.update(|it| it.has_due_reads(sys::now()));
        datasets.iter().any(is_due)
            || self.0.tier.as_ref().is_ok_and(|tier| tier.others_are_reading())
    }

    /// Closes what a forked child has inherited of this cache, which it must then leak.
    pub(crate) fn abandon(&self) {
        self.0.tier.iter().for_each(|tier| tier.abandon());
    }

    async fn with_tier<T: Send + 'static>(
        &self,
        work: impl FnOnce(&DiskTier) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let tier = self.0.tier.clone()?;
        unblock(move || work(&tier)).await?
    }

    pub(crate) fn store_settings(&self) -> (&Settings, Limits) {
        (&self.0.settings, self.0.limits)
    }

    /// Checks mirrors, and readies them for a store's reads.
    pub(crate) async fn mirrors(&self, mirrors: Vec<Mirror>) -> Result<Mirrors> {
        Mirrors::new(mirrors, &self.0.settings, self.0.limits).await
    }

    /// The name under which the samples at `dataset` are cached, if it can have any.
    pub(crate) async fn samples_of(
        &self,
        dataset: &OsStr,
        is_fetched: bool,
    ) -> Result<Option<String>> {
        Ok(match is_fetched {
            // Then it is no manifest or shard, and the store need not be asked.
            true => {
                locate(dataset).and_then(|url| Ok(self.open_source(&url)?.name().to_owned())).ok()
            }
            false => Some(self.store_of(dataset).await?),
        })
    }

    async fn store_of(&self, dataset: &OsStr) -> Result<String> {
        let known = self.status().await?.datasets;
        let is_known = |name: &str| known.iter().any(|dataset| dataset.name == name);
        if let Some(name) = dataset.to_str().filter(|name| is_known(name)) {
            return Ok(name.to_owned());
        }
        let location = resolve::folder_of(dataset)?;
        let name = self.open_source(&location)?.name().to_owned();
        if is_known(&name) || !resolve::may_be_a_file(&location) {
            return Ok(name);
        }
        let (cache, parent) = (self.clone(), location.split_last());
        let root = match spawn(async move {
            resolve::read_manifest(&cache, &location, crate::Refresh::Never).await
        })
        .await
        {
            Ok(Some(manifest)) => Some(Location::parse(&manifest.about().root)?),
            // A shard is cached with the others in its folder.
            Ok(None) => parent
                .filter(|(_, name)| names::format_of(name).is_some())
                .map(|(parent, _)| parent),
            Err(error) if error.kind() == crate::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        root.map_or(Ok(name), |root| Ok(self.open_source(&root)?.name().to_owned()))
    }

    pub(crate) fn open_source(&self, location: &Location) -> Result<Arc<dyn Source>> {
        location.open(&self.0.settings)
    }
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cache").field("path", &self.path()).finish_non_exhaustive()
    }
}
