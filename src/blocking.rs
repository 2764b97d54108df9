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
    LoadOptions, LoaderBuilder, Mirror, MirrorBuilder, Mirrored, MixBuilder, Result, Sample,
    SaveOptions, Saved, Source, Status, Verified, Warmed,
    sys::{block_on, spawn},
};

/// Gives a type these methods, each of which waits for its async namesake.
macro_rules! blocking_methods {
    ($type:ident: $(fn $name:ident($($argument:ident: $of:ty),*) $(-> $result:ty)?;)*) => {
        impl $type {$(
            #[doc = concat!("See [`crate::", stringify!($type), "::", stringify!($name), "`].")]
            pub fn $name(&self, $($argument: $of),*) $(-> $result)? {
                block_on(self.0.$name($($argument),*))
            }
        )*}
    };
}

/// A blocking [`crate::Cache`].
#[derive(Debug, Clone, Deref)]
pub struct Cache(crate::Cache);

/// A blocking [`crate::Dataset`].
#[derive(Debug, Clone, Deref)]
pub struct Dataset(crate::Dataset);

/// A blocking [`crate::Mix`].
#[derive(Debug, Clone)]
pub struct Mix(crate::Mix);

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

impl MixBuilder<Mix> {
    /// Checks the sources and the weights.
    pub fn build(self) -> Result<Mix> {
        self.build_mix().map(Mix)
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
}

blocking_methods! {
    Cache:
    fn put(key: impl AsRef<[u8]>, value: impl Into<Bytes>) -> Result<()>;
    fn get(key: impl AsRef<[u8]>) -> Result<Option<Bytes>>;
    fn remove(key: impl AsRef<[u8]>) -> Result<()>;
    fn fetch(url: impl AsRef<OsStr>) -> Result<Fetched>;
    fn fetch_with(url: impl AsRef<OsStr>, options: FetchOptions) -> Result<Fetched>;
    fn status() -> Result<Status>;
    fn evict(dataset: impl AsRef<OsStr>) -> Result<u64>;
    fn evict_all() -> Result<u64>;
    fn verify(dataset: Option<&OsStr>, progress: impl Fn(u64, u64) + Send + 'static) -> Result<Verified>;
    fn close();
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
}

blocking_methods! {
    Dataset:
    fn save_manifest(path: impl AsRef<Path>) -> Result<()>;
    fn get(key: &str) -> Result<Sample>;
    fn get_index(index: u64) -> Result<Sample>;
    fn get_many(indices: &[u64]) -> Result<Vec<Sample>>;
    fn get_within(key: &str, deadline: Duration) -> Result<Sample>;
    fn get_or_substitute(key: &str, deadline: Duration) -> Result<Sample>;
    fn warm() -> Result<Warmed>;
    fn warm_with(progress: impl Fn(u64) + Send + 'static) -> Result<Warmed>;
    fn residency() -> Result<Warmed>;
}

impl Mix {
    /// See [`crate::Mix::builder`].
    pub fn builder() -> MixBuilder<Self> {
        MixBuilder::new()
    }

    /// See [`crate::Mix::loader`].
    pub fn loader(&self) -> LoaderBuilder<Loader> {
        self.0.loader_of()
    }
}

impl Loader {
    /// See [`crate::Loader::stream`].
    pub fn stream(&mut self, start: impl Into<Option<u64>>) -> Batches {
        Batches(self.0.stream(start))
    }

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
}

blocking_methods! {
    Loader:
    fn warm_stream(start: Option<u64>, positions: u64) -> Result<Warmed>;
    fn stream_residency(start: Option<u64>, positions: u64) -> Result<Warmed>;
    fn warm() -> Result<Warmed>;
    fn warm_with(progress: impl Fn(u64) + Send + 'static) -> Result<Warmed>;
    fn residency() -> Result<Warmed>;
}

impl Checkpoints {
    /// See [`crate::Checkpoints::save`].
    pub fn save(&self, options: impl Into<SaveOptions>) -> Result<Draft> {
        self.0.save_blocking(options.into()).map(Draft)
    }
}

blocking_methods! {
    Checkpoints:
    fn wait() -> Result<()>;
    fn wait_within(timeout: Duration) -> Result<()>;
    fn discard(name: &str) -> Result<u64>;
    fn delete(name: &str) -> Result<()>;
    fn list() -> Result<Vec<Checkpoint>>;
    fn latest() -> Result<Option<String>>;
    fn latest_for(job: &str) -> Result<Option<String>>;
    fn committed(name: &str) -> Result<Option<Checkpoint>>;
    fn fetch(options: impl Into<LoadOptions>) -> Result<Fetched>;
    fn copy_to(options: impl Into<LoadOptions>, folder: impl AsRef<Path>) -> Result<Checkpoint>;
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
