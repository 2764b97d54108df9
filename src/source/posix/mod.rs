//! A folder on a file system: Lustre, NFS, FUSE or a local disk.

mod facts;
mod read;
mod temporary;
mod walk;
mod write;

use std::{
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::UNIX_EPOCH,
};

use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};

pub(crate) use self::{facts::widest_mode, temporary::is_temporary, walk::as_unreadable};
use super::{Content, Object, Progress, Request, Source, pool::Pool, rules};
use crate::{Error, ErrorKind, Result, message::spelling::option};

/// Every system call runs on the pool, because `open` and `stat` stall as reads do.
pub(super) struct Posix {
    root: String,
    pool: Arc<Pool>,
    fences: Arc<write::Fences>,
}

impl Posix {
    pub(super) fn new(root: &str, threads: usize) -> Self {
        Self { root: root.to_owned(), pool: Pool::new(threads).into(), fences: Arc::default() }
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
        walk::walk(&self.pool, PathBuf::from(&self.root), progress)
            .try_filter(|object| ready(!is_temporary(&object.key)))
            .boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            rules::check(&request, format_args!("{}/{}", self.root, request.key))?;
            let path = Path::new(&self.root).join(&request.key);
            self.pool.run(move |abandoned| read::read(&path, &request, abandoned)).await
        })
    }
}

fn nanos(seconds: i64, nanos: i64) -> i128 {
    i128::from(seconds) * 1_000_000_000 + i128::from(nanos)
}

fn version(file: &Metadata) -> String {
    let born = file.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok());
    crate::format::stored::version::of_file(
        file.len(),
        nanos(file.mtime(), file.mtime_nsec()),
        nanos(file.ctime(), file.ctime_nsec()),
        // Network and FUSE mounts have no device, and may number a file anew at any time.
        (libc::major(file.dev() as libc::dev_t) != 0).then(|| file.ino()),
        born.map(|born| born.as_nanos()).filter(|&born| born > 0),
    )
}

/// Whether a network file system, or a busy machine, may do better at the next attempt.
fn may_pass(cause: &io::Error) -> bool {
    use libc::*;
    matches!(
        cause.raw_os_error(),
        Some(ESTALE | EIO | EINTR | EAGAIN | EBUSY | EMFILE | ENFILE | ENOMEM | ENOBUFS)
            | Some(ETIMEDOUT | ENOTCONN | ESHUTDOWN | ECONNABORTED | ECONNRESET | ECONNREFUSED)
            | Some(EHOSTDOWN | EHOSTUNREACH | ENETDOWN | ENETUNREACH)
    )
}

/// `verb` is "read", "list" or the like.
fn failure(verb: &str, path: &Path, cause: &io::Error) -> Error {
    let fewer = format!("raise \"ulimit -n\" or lower {}", option("concurrency"));
    let (kind, remedy) = match cause.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => {
            (ErrorKind::NotFound, "check the path, or index again if it was removed")
        }
        Some(libc::EACCES | libc::EPERM) => (ErrorKind::PermissionDenied, "check its permissions"),
        Some(libc::ENAMETOOLONG) => (ErrorKind::InvalidInput, "check the path"),
        Some(libc::EMFILE) => (ErrorKind::Unavailable, fewer.as_str()),
        _ if may_pass(cause) => (ErrorKind::Unavailable, "check the file system"),
        _ => (ErrorKind::Io, "check the file system"),
    };
    Error::new(kind, format_args!("cannot {verb} {}: {cause}; {remedy}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_may_pass_are_retried_and_others_are_not() {
        let kind =
            |code| failure("read", "/a".as_ref(), &io::Error::from_raw_os_error(code)).kind();
        for code in [libc::ESTALE, libc::EIO, libc::EINTR, libc::EMFILE] {
            assert_eq!(kind(code), ErrorKind::Unavailable);
        }
        assert_eq!(kind(libc::EACCES), ErrorKind::PermissionDenied);
        assert_eq!(kind(libc::ENOTDIR), ErrorKind::NotFound);
    }
}
