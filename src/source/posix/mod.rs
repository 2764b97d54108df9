//! A folder on a file system: Lustre, NFS, FUSE or a local disk.

mod errors;
mod metadata;
mod read;
mod temporary;
mod walk;
mod write;

use std::{
    path::Path,
    sync::{Arc, RwLock},
};

use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};

pub(crate) use self::{metadata::widest_mode, temporary::is_temporary, walk::as_unreadable};
use super::{Content, Object, Progress, Request, Source, rules};
use crate::Result;
use crate::sys::pool::ThreadPool;

const FENCES: usize = 256;

/// Every system call runs on the pool, because `open` and `stat` stall as reads do.
#[derive(Clone)]
pub(super) struct Posix {
    root: Arc<str>,
    pool: Arc<ThreadPool>,
    /// An abandoned thread cannot be stopped, so it is fenced: it changes a file only under that
    /// key's lock, and only if it is still wanted once it has the lock. Whatever follows it comes
    /// later.
    fences: Arc<[RwLock<()>; FENCES]>,
}

impl Posix {
    pub(super) fn new(root: &str, threads: usize) -> Self {
        let fences = Arc::new([const { RwLock::new(()) }; FENCES]);
        Self { root: root.into(), pool: ThreadPool::new(threads).into(), fences }
    }

    fn root(&self) -> &Path {
        Path::new(&*self.root)
    }
}

impl Source for Posix {
    fn name(&self) -> &str {
        &self.root
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        self.list_with_progress(Progress::default())
    }

    fn list_with_progress(&self, progress: Progress) -> BoxStream<'_, Result<Object>> {
        walk::walk(&self.pool, self.root().into(), progress)
            .try_filter(|object| ready(!is_temporary(&object.key)))
            .boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            rules::check(&request, format_args!("{}/{}", self.root, request.key))?;
            let path = self.root().join(&request.key);
            self.pool.run(move |abandoned| read::read(&path, &request, abandoned)).await
        })
    }
}
