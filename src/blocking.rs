//! The same API for programs without an async runtime.
//!
//! Each type here wraps its namesake, whose documentation holds, and derefs to it for the methods
//! that never wait.
//!
//! ```
//! # fn main() -> tailcut::Result<()> {
//! # let scratch = tempfile::tempdir().unwrap();
//! # let (folder, images) = (scratch.path().join("cache"), scratch.path().join("images"));
//! # std::fs::create_dir(&images).unwrap();
//! # std::fs::write(images.join("1.jpg"), b"pixels").unwrap();
//! let cache = tailcut::blocking::Cache::builder(folder).capacity(1 << 30).open()?;
//! let data = cache.dataset(images).open()?;
//! for batch in data.loader().seed(7).batch_size(256).build()?.epoch(0) {
//!     assert_eq!(batch?[0].key(), "1.jpg");
//! }
//! # Ok(())
//! # }
//! ```

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use derive_more::Deref;

use crate::{
    CacheBuilder, Checkpoint, CheckpointsBuilder, DatasetBuilder, FetchOptions, Fetched,
    LoadOptions, LoaderBuilder, Mirror, MirrorBuilder, Mirrored, Result, Sample, SaveOptions,
    Saved, Source, Status, Verified, Warmed,
    sys::{block_on, spawn},
};

/// A blocking [`crate::Cache`].
#[derive(Debug, Clone, Deref)]
pub struct Cache(crate::Cache);

/// A blocking [`crate::Dataset`].
#[derive(Debug, Clone, Deref)]
pub struct Dataset(crate::Dataset);

/// A blocking [`crate::Loader`].
#[derive(Debug, Deref)]
pub struct Loader(crate::Loader);

/// [`crate::Batches`] as an iterator.
#[must_use = "an epoch serves nothing unless it is iterated"]
pub struct Batches(crate::Batches);

/// A blocking [`crate::Checkpoints`].
#[derive(Debug, Clone, Deref)]
pub struct Checkpoints(crate::Checkpoints);

/// A blocking [`crate::Draft`].
#[derive(Debug, Deref)]
#[must_use = "nothing is saved until the draft is staged"]
pub struct Draft(crate::Draft);

impl CacheBuilder<Cache> {
    /// Opens the folder, as its owner or by joining the process that is.
    pub fn open(self) -> Result<Cache> {
        block_on(self.open_cache()).map(Cache)
    }
}

impl DatasetBuilder<Dataset> {
    /// Lists the dataset, unless its keys or a manifest were given.
    pub fn open(self) -> Result<Dataset> {
        block_on(self.open_dataset()).map(Dataset)
    }
}

impl LoaderBuilder<Loader> {
    /// Checks the options. Nothing is read until an epoch is begun.
    pub fn build(self) -> Result<Loader> {
        self.build_loader().map(Loader)
    }
}

impl MirrorBuilder<Dataset> {
    /// Copies. Objects that fail are counted, and are not an error.
    pub fn run(self) -> Result<Mirrored> {
        block_on(spawn(self.refresh()))
    }
}

impl CheckpointsBuilder<Checkpoints> {
    /// Opens the store, and goes on with the uploads that an earlier process left.
    pub fn open(self) -> Result<Checkpoints> {
        block_on(self.open_checkpoints()).map(Checkpoints)
    }
}

impl Cache {
    /// See [`crate::Cache::builder`].
    pub fn builder(path: impl Into<PathBuf>) -> CacheBuilder<Self> {
        CacheBuilder::new(path.into())
    }

    /// See [`crate::Cache::dataset`].
    pub fn dataset(&self, location: impl AsRef<OsStr>) -> DatasetBuilder<Dataset> {
        self.0.dataset(location).cast()
    }

    /// See [`crate::Cache::dataset_from`].
    pub fn dataset_from(&self, source: impl Source) -> DatasetBuilder<Dataset> {
        self.0.dataset_from(source).cast()
    }

    /// See [`crate::Cache::checkpoints`].
    pub fn checkpoints(&self, store: impl AsRef<OsStr>) -> CheckpointsBuilder<Checkpoints> {
        CheckpointsBuilder::new(self, store.as_ref())
    }

    /// See [`crate::Cache::put`].
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl Into<Bytes>) -> Result<()> {
        block_on(self.0.put(key, value))
    }

    /// See [`crate::Cache::get`].
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        block_on(self.0.get(key))
    }

    /// See [`crate::Cache::remove`].
    pub fn remove(&self, key: impl AsRef<[u8]>) -> Result<()> {
        block_on(self.0.remove(key))
    }

    /// See [`crate::Cache::fetch`].
    pub fn fetch(&self, url: impl AsRef<OsStr>) -> Result<Fetched> {
        block_on(self.0.fetch(url))
    }

    /// See [`crate::Cache::fetch_with`].
    pub fn fetch_with(&self, url: impl AsRef<OsStr>, options: FetchOptions) -> Result<Fetched> {
        block_on(self.0.fetch_with(url, options))
    }

    /// See [`crate::Cache::status`].
    pub fn status(&self) -> Result<Status> {
        block_on(self.0.status())
    }

    /// See [`crate::Cache::evict`].
    pub fn evict(&self, dataset: impl AsRef<OsStr>) -> Result<u64> {
        block_on(self.0.evict(dataset))
    }

    /// See [`crate::Cache::evict_all`].
    pub fn evict_all(&self) -> Result<u64> {
        block_on(self.0.evict_all())
    }

    /// See [`crate::Cache::verify`].
    pub fn verify(
        &self,
        dataset: Option<&OsStr>,
        progress: impl Fn(u64, u64) + Send + 'static,
    ) -> Result<Verified> {
        block_on(self.0.verify(dataset, progress))
    }

    /// See [`crate::Cache::close`].
    pub fn close(&self) {
        block_on(self.0.close());
    }
}

impl Dataset {
    /// See [`crate::Dataset::loader`].
    pub fn loader(&self) -> LoaderBuilder<Loader> {
        LoaderBuilder::new(self.0.clone())
    }

    /// See [`crate::Dataset::mirror_to`].
    pub fn mirror_to(&self, mirror: impl Into<Mirror>) -> MirrorBuilder<Self> {
        MirrorBuilder::new(self.0.clone(), mirror.into())
    }

    /// See [`crate::Dataset::save_manifest`].
    pub fn save_manifest(&self, path: impl AsRef<Path>) -> Result<()> {
        block_on(self.0.save_manifest(path))
    }

    /// See [`crate::Dataset::get`].
    pub fn get(&self, key: &str) -> Result<Sample> {
        block_on(self.0.get(key))
    }

    /// See [`crate::Dataset::get_index`].
    pub fn get_index(&self, index: u64) -> Result<Sample> {
        block_on(self.0.get_index(index))
    }

    /// See [`crate::Dataset::get_many`].
    pub fn get_many(&self, indices: &[u64]) -> Result<Vec<Sample>> {
        block_on(self.0.get_many(indices))
    }

    /// See [`crate::Dataset::get_within`].
    pub fn get_within(&self, key: &str, deadline: Duration) -> Result<Sample> {
        block_on(self.0.get_within(key, deadline))
    }

    /// See [`crate::Dataset::get_or_substitute`].
    pub fn get_or_substitute(&self, key: &str, deadline: Duration) -> Result<Sample> {
        block_on(self.0.get_or_substitute(key, deadline))
    }

    /// See [`crate::Dataset::warm`].
    pub fn warm(&self) -> Result<Warmed> {
        block_on(self.0.warm())
    }

    /// See [`crate::Dataset::warm_with`].
    pub fn warm_with(&self, progress: impl Fn(u64) + Send + 'static) -> Result<Warmed> {
        block_on(self.0.warm_with(progress))
    }

    /// See [`crate::Dataset::residency`].
    pub fn residency(&self) -> Result<Warmed> {
        block_on(self.0.residency())
    }
}

impl Loader {
    /// See [`crate::Loader::epoch`].
    pub fn epoch(&mut self, epoch: u64) -> Batches {
        Batches(self.0.epoch(epoch))
    }

    /// See [`crate::Loader::epoch_in_order`].
    pub fn epoch_in_order(
        &mut self,
        epoch: u64,
        indices: impl IntoIterator<Item = u64>,
    ) -> Batches {
        Batches(self.0.epoch_in_order(epoch, indices))
    }

    /// See [`crate::Loader::warm`].
    pub fn warm(&self) -> Result<Warmed> {
        block_on(self.0.warm())
    }

    /// See [`crate::Loader::warm_with`].
    pub fn warm_with(&self, progress: impl Fn(u64) + Send + 'static) -> Result<Warmed> {
        block_on(self.0.warm_with(progress))
    }

    /// See [`crate::Loader::residency`].
    pub fn residency(&self) -> Result<Warmed> {
        block_on(self.0.residency())
    }
}

impl Checkpoints {
    /// See [`crate::Checkpoints::save`].
    pub fn save(&self, options: impl Into<SaveOptions>) -> Result<Draft> {
        self.0.save_blocking(options.into()).map(Draft)
    }

    /// See [`crate::Checkpoints::wait`].
    pub fn wait(&self) -> Result<()> {
        block_on(self.0.wait())
    }

    /// See [`crate::Checkpoints::wait_within`].
    pub fn wait_within(&self, timeout: Duration) -> Result<()> {
        block_on(self.0.wait_within(timeout))
    }

    /// See [`crate::Checkpoints::discard`].
    pub fn discard(&self, name: &str) -> Result<u64> {
        block_on(self.0.discard(name))
    }

    /// See [`crate::Checkpoints::list`].
    pub fn list(&self) -> Result<Vec<Checkpoint>> {
        block_on(self.0.list())
    }

    /// See [`crate::Checkpoints::latest`].
    pub fn latest(&self) -> Result<Option<String>> {
        block_on(self.0.latest())
    }

    /// See [`crate::Checkpoints::latest_for`].
    pub fn latest_for(&self, job: &str) -> Result<Option<String>> {
        block_on(self.0.latest_for(job))
    }

    /// See [`crate::Checkpoints::committed`].
    pub fn committed(&self, name: &str) -> Result<Option<Checkpoint>> {
        block_on(self.0.committed(name))
    }

    /// See [`crate::Checkpoints::fetch`].
    pub fn fetch(&self, options: impl Into<LoadOptions>) -> Result<Fetched> {
        block_on(self.0.fetch(options))
    }

    /// See [`crate::Checkpoints::copy_to`].
    pub fn copy_to(
        &self,
        options: impl Into<LoadOptions>,
        folder: impl AsRef<Path>,
    ) -> Result<Checkpoint> {
        block_on(self.0.copy_to(options, folder))
    }
}

impl Draft {
    /// See [`crate::Draft::write`].
    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.0.0.write(path, bytes.as_ref())
    }

    /// See [`crate::Draft::copy`].
    pub fn copy(&self, sources: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        self.0.0.copy(sources)
    }

    /// See [`crate::Draft::stage`].
    pub fn stage(self) -> Result<Saved> {
        self.0.stage_blocking()
    }
}

impl Iterator for Batches {
    type Item = Result<Vec<Sample>>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(self.0.next())
    }
}

#[doc(hidden)]
impl From<crate::Checkpoints> for Checkpoints {
    fn from(checkpoints: crate::Checkpoints) -> Self {
        Self(checkpoints)
    }
}
