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

// Every item is documented on its namesake.
#![allow(missing_docs)]

use std::{
    ffi::OsStr,
    ops::Deref,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;

pub use crate::checkpoint::blocking::{Checkpoints, Draft};
use crate::{
    CacheBuilder, DatasetBuilder, FetchOptions, Fetched, LoaderBuilder, Mirror, MirrorBuilder,
    Mirrored, Result, Sample, Source, Status, Verified, Warmed, sync::block_on,
};

/// A blocking [`crate::Cache`].
#[derive(Debug, Clone)]
pub struct Cache(crate::Cache);

/// A blocking [`crate::Dataset`].
#[derive(Debug, Clone)]
pub struct Dataset(crate::Dataset);

/// A blocking [`crate::Loader`].
#[derive(Debug)]
pub struct Loader(crate::Loader);

/// [`crate::Batches`] as an iterator.
#[must_use = "an epoch serves nothing unless it is iterated"]
pub struct Batches(crate::Batches);

impl CacheBuilder<Cache> {
    pub fn open(self) -> Result<Cache> {
        block_on(self.open_cache()).map(Cache)
    }
}

impl DatasetBuilder<Dataset> {
    pub fn open(self) -> Result<Dataset> {
        block_on(self.open_dataset()).map(Dataset)
    }
}

impl LoaderBuilder<Loader> {
    pub fn build(self) -> Result<Loader> {
        self.build_loader().map(Loader)
    }
}

impl MirrorBuilder<Dataset> {
    pub fn run(self) -> Result<Mirrored> {
        block_on(self.refresh())
    }
}

impl Cache {
    pub fn builder(path: impl Into<PathBuf>) -> CacheBuilder<Self> {
        CacheBuilder::new(path.into())
    }

    pub fn dataset(&self, location: impl AsRef<OsStr>) -> DatasetBuilder<Dataset> {
        self.0.dataset(location).cast()
    }

    pub fn dataset_from(&self, source: impl Source) -> DatasetBuilder<Dataset> {
        self.0.dataset_from(source).cast()
    }

    pub fn put(&self, key: impl AsRef<[u8]>, value: impl Into<Bytes>) -> Result<()> {
        block_on(self.0.put(key, value))
    }

    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        block_on(self.0.get(key))
    }

    pub fn remove(&self, key: impl AsRef<[u8]>) -> Result<()> {
        block_on(self.0.remove(key))
    }

    pub fn fetch(&self, url: impl AsRef<OsStr>) -> Result<Fetched> {
        block_on(self.0.fetch(url))
    }

    pub fn fetch_with(&self, url: impl AsRef<OsStr>, options: FetchOptions) -> Result<Fetched> {
        block_on(self.0.fetch_with(url, options))
    }

    pub fn status(&self) -> Result<Status> {
        block_on(self.0.status())
    }

    pub fn evict(&self, dataset: impl AsRef<OsStr>) -> Result<u64> {
        block_on(self.0.evict(dataset))
    }

    pub fn evict_all(&self) -> Result<u64> {
        block_on(self.0.evict_all())
    }

    pub fn verify(
        &self,
        dataset: Option<&OsStr>,
        progress: impl Fn(u64, u64) + Send + 'static,
    ) -> Result<Verified> {
        block_on(self.0.verify(dataset, progress))
    }

    pub fn close(&self) {
        block_on(self.0.close());
    }
}

impl Dataset {
    pub fn loader(&self) -> LoaderBuilder<Loader> {
        LoaderBuilder::new(self.0.clone())
    }

    pub fn mirror_to(&self, mirror: impl Into<Mirror>) -> MirrorBuilder<Self> {
        MirrorBuilder::new(self.0.clone(), mirror.into())
    }

    pub fn save_manifest(&self, path: impl AsRef<Path>) -> Result<()> {
        block_on(self.0.save_manifest(path))
    }

    pub fn get(&self, key: &str) -> Result<Sample> {
        block_on(self.0.get(key))
    }

    pub fn get_index(&self, index: u64) -> Result<Sample> {
        block_on(self.0.get_index(index))
    }

    pub fn get_many(&self, indices: &[u64]) -> Result<Vec<Sample>> {
        block_on(self.0.get_many(indices))
    }

    pub fn get_within(&self, key: &str, deadline: Duration) -> Result<Sample> {
        block_on(self.0.get_within(key, deadline))
    }

    pub fn get_or_substitute(&self, key: &str, deadline: Duration) -> Result<Sample> {
        block_on(self.0.get_or_substitute(key, deadline))
    }

    pub fn warm(&self) -> Result<Warmed> {
        block_on(self.0.warm())
    }

    pub fn warm_with(&self, progress: impl Fn(u64) + Send + 'static) -> Result<Warmed> {
        block_on(self.0.warm_with(progress))
    }

    pub fn residency(&self) -> Result<Warmed> {
        block_on(self.0.residency())
    }
}

impl Loader {
    pub fn epoch(&mut self, epoch: u64) -> Batches {
        Batches(self.0.epoch(epoch))
    }

    pub fn epoch_in_order(
        &mut self,
        epoch: u64,
        indices: impl IntoIterator<Item = u64>,
    ) -> Batches {
        Batches(self.0.epoch_in_order(epoch, indices))
    }

    pub fn warm(&self) -> Result<Warmed> {
        block_on(self.0.warm())
    }

    pub fn warm_with(&self, progress: impl Fn(u64) + Send + 'static) -> Result<Warmed> {
        block_on(self.0.warm_with(progress))
    }

    pub fn residency(&self) -> Result<Warmed> {
        block_on(self.0.residency())
    }
}

impl Iterator for Batches {
    type Item = Result<Vec<Sample>>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(self.0.next())
    }
}

impl Deref for Cache {
    type Target = crate::Cache;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Deref for Dataset {
    type Target = crate::Dataset;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Deref for Loader {
    type Target = crate::Loader;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
