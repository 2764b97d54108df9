//! A folder on a file system: Lustre, NFS, FUSE or a local disk.

mod errors;
mod metadata;
mod read;
mod temporary;
mod walk;
mod write;

use std::{
    path::Path,
    sync::{Arc, RwLock, atomic::AtomicBool},
};

use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};

pub(crate) use self::{metadata::widest_mode, temporary::is_temporary};
use super::{Content, Object, Progress, Request, Source, rules};
use crate::Result;
use crate::sys::{
    mounts::{SharedMount, network_kind_at},
    pool::ThreadPool,
};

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
    /// The mount may be a bucket's, where each sync uploads the whole file, and writes may have to
    /// come in order.
    may_be_a_bucket: bool,
    /// It has refused a rename, as Mountpoint does. There a file appears when it is synced.
    cannot_rename: Arc<AtomicBool>,
}

impl Posix {
    pub(super) fn new(root: &str, threads: usize) -> Self {
        let fences = Arc::new([const { RwLock::new(()) }; FENCES]);
        let mount = network_kind_at(root);
        let may_be_a_bucket = mount.as_ref().is_some_and(SharedMount::may_be_a_bucket);
        let cannot_rename = Arc::new(mount.is_some_and(|it| it.name == "mountpoint-s3").into());
        let (root, pool) = (root.into(), ThreadPool::new(threads).into());
        Self { root, pool, fences, may_be_a_bucket, cannot_rename }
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
