//! Lists a tree with several system calls in flight, because each is a round trip on a network
//! file system.

use std::{
    ffi::OsString,
    fs::{self, Metadata, ReadDir},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, FuturesUnordered},
};

use super::{failure, may_pass, version};
use crate::{
    Error, Result,
    error::one_line,
    source::{Object, pool::Pool},
};

/// Enough to hide a metadata server's latency without taking it from its other users.
const IN_FLIGHT: usize = 16;
/// Names a step, so that one large folder is spread over the threads too.
const BATCH: usize = 128;

struct Folder {
    path: PathBuf,
    /// Empty for the root; otherwise it ends in `/`.
    key: String,
    /// Device and inode of this folder and those above it. Meeting one again is a loop.
    lineage: Vec<(u64, u64)>,
}

enum Step {
    Root(PathBuf),
    Open(Arc<Folder>),
    Continue(Arc<Folder>, ReadDir),
    Examine(Arc<Folder>, Vec<OsString>),
}

#[derive(Default)]
struct Found {
    objects: Vec<Object>,
    steps: Vec<Step>,
}

pub(super) fn walk(pool: &Pool, root: PathBuf) -> BoxStream<'_, Result<Object>> {
    let start = (vec![Step::Root(root)], FuturesUnordered::new());
    stream::try_unfold(start, move |(mut stack, mut running)| async move {
        // Newest first, so that waiting steps and open folders grow with the tree's depth and not
        // with its size.
        while running.len() < IN_FLIGHT
            && let Some(step) = stack.pop()
        {
            running.push(pool.run(move |_| step.take()));
        }
        let Some(found) = running.try_next().await? else { return Ok::<_, Error>(None) };
        stack.extend(found.steps);
        Ok(Some((stream::iter(found.objects).map(Ok), (stack, running))))
    })
    .try_flatten()
    .boxed()
}

impl Step {
    fn take(self) -> Result<Found> {
        match self {
            Self::Root(path) => {
                let root = patiently(|| fs::metadata(&path))
                    .map_err(|cause| failure("list", &path, &cause))?;
                if !root.is_dir() {
                    return Err(Error::invalid(format_args!(
                        "{} is not a folder; give the folder that holds the samples",
                        path.display()
                    )));
                }
                let lineage = vec![identity(&root)];
                open(Arc::new(Folder { path, key: String::new(), lineage }))
            }
            Self::Open(folder) => open(folder),
            Self::Continue(folder, entries) => next_names(folder, entries),
            Self::Examine(folder, names) => examine(&folder, names),
        }
    }
}

fn open(folder: Arc<Folder>) -> Result<Found> {
    match patiently(|| fs::read_dir(&folder.path)) {
        Ok(entries) => next_names(folder, entries),
        // It was removed since it was named.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Found::default()),
        // Every ext4 volume has one at its top that only root may read.
        Err(_) if folder.key == "lost+found/" => {
            Ok(Found { objects: vec![left_out("lost+found")], steps: Vec::new() })
        }
        Err(cause) => Err(failure("list", &folder.path, &cause)),
    }
}

fn next_names(folder: Arc<Folder>, mut entries: ReadDir) -> Result<Found> {
    let names = (entries.by_ref().take(BATCH).map(|entry| Ok(entry?.file_name())))
        .collect::<io::Result<Vec<_>>>()
        .map_err(|cause| failure("list", &folder.path, &cause))?;
    if names.len() < BATCH {
        return examine(&folder, names);
    }
    let steps = vec![Step::Continue(folder.clone(), entries), Step::Examine(folder, names)];
    Ok(Found { objects: Vec::new(), steps })
}

fn examine(folder: &Folder, names: Vec<OsString>) -> Result<Found> {
    let mut found = Found::default();
    for name in names {
        let path = folder.path.join(&name);
        let key = format!("{}{}", folder.key, name.to_string_lossy());
        if name.to_str().is_none() {
            let path = one_line(&path.to_string_lossy());
            tracing::warn!("{path} is left out because its name is not UTF-8; rename it");
            found.objects.push(left_out(&key));
            continue;
        }
        match target(&path)? {
            Some(file) if file.is_file() => {
                found.objects.push(Object::new(key, file.len(), version(&file)));
            }
            Some(child) if child.is_dir() && !folder.lineage.contains(&identity(&child)) => {
                let lineage = [&folder.lineage[..], &[identity(&child)]].concat();
                found.steps.push(Step::Open(Arc::new(Folder { path, key: key + "/", lineage })));
            }
            _ => found.objects.push(left_out(&key)),
        }
    }
    Ok(found)
}

/// What `path` leads to. `None` for a link to nothing, or a file removed since it was named.
fn target(path: &Path) -> Result<Option<Metadata>> {
    match patiently(|| fs::metadata(path)) {
        Ok(target) => Ok(Some(target)),
        Err(cause) => match cause.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => Ok(None),
            _ => Err(failure("list", path, &cause)),
        },
    }
}

/// One stale handle should not restart a listing that has run for minutes.
fn patiently<T>(call: impl Fn() -> io::Result<T>) -> io::Result<T> {
    for pause in [50, 500] {
        match call() {
            Err(cause) if may_pass(&cause) => std::thread::sleep(Duration::from_millis(pause)),
            result => return result,
        }
    }
    call()
}

fn identity(folder: &Metadata) -> (u64, u64) {
    (folder.dev(), folder.ino())
}

/// Spelled as a folder marker, which the index counts and does not take for a sample.
fn left_out(key: &str) -> Object {
    Object::new(format!("{key}/"), 0, "")
}
