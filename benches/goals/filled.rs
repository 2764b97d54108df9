//! A cache that holds all of a made-up dataset, for the cases that never ask a store.

use std::path::Path;

use futures::StreamExt;
use tailcut::{
    BoxFuture, BoxStream, Bytes, Content, Format, Object, Request, Result, Source,
    blocking::{Cache, Dataset},
};

use crate::{support, workload};

pub const SIZES: [(&str, usize); 3] =
    [("3 KiB", 3 << 10), ("110 KiB", 110 << 10), ("3 MiB", 3 << 20)];

/// Objects that all have the same bytes, which no reader here profits from.
#[derive(Clone)]
pub struct Made {
    pub count: u64,
    pub bytes: Bytes,
}

impl Made {
    pub fn new(count: u64, size: usize) -> Self {
        Self { count, bytes: support::bytes_of("made", size).into() }
    }

    /// The samples of a batch: fewer of those that are large.
    pub fn batch(&self) -> usize {
        if self.bytes.len() < 1 << 20 { workload::BATCH } else { 2 }
    }

    pub fn open(&self, folder: &Path, mmap: bool) -> Dataset {
        let cache = Cache::builder(folder).mmap(mmap).open().unwrap();
        cache.dataset_from(self.clone()).format(Format::Files).open().unwrap()
    }

    pub fn fill(&self, folder: &Path) {
        let data = self.open(folder, false);
        assert!(data.warm().unwrap().is_complete());
        close(data);
    }
}

pub fn close(data: Dataset) {
    futures::executor::block_on(data.cache().close());
}

impl Source for Made {
    fn name(&self) -> &str {
        "made"
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        let object = |index| Ok(Object::new(workload::key(index), self.bytes.len() as u64, "1"));
        futures::stream::iter((0..self.count).map(object)).boxed()
    }

    fn read(&self, _: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async { Ok(Content::new(self.bytes.clone()).with_version("1")) })
    }
}
