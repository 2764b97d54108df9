//! Lists a tree with several system calls in flight, because each is a round trip on a network
//! file system.

use std::{
    ffi::OsString,
    fs::{Metadata, ReadDir},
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

use super::{errors::failure, metadata::version};
use crate::{
    Error, Result,
    source::{Object, Progress, rules::unreadable},
    sys::pool::ThreadPool,
};

/// Enough to hide a metadata server's latency without taking it from its other users.
const IN_FLIGHT: usize = 16;
/// Names a step, so that one large folder is spread over the threads too.
const BATCH: usize = 128;

struct WalkedFolder {
    path: PathBuf,
    /// Empty for the root; otherwise it ends in `/`.
    key: String,
    /// Device and inode of this folder and those above it. Meeting one again is a loop.
    lineage: Vec<(u64, u64)>,
    progress: Progress,
}

/// One job for the pool.
type WalkStep = Box<dyn FnOnce() -> Result<StepOutput> + Send>;

#[derive(Default)]
struct StepOutput {
    objects: Vec<Object>,
    steps: Vec<WalkStep>,
}

/// `progress` moves with each answer of the file system's.
pub(super) fn walk(
    pool: &ThreadPool,
    root: PathBuf,
    progress: Progress,
) -> BoxStream<'_, Result<Object>> {
    let first: WalkStep = Box::new(|| open_root(root, progress));
    let start = (vec![first], FuturesUnordered::new());
    stream::try_unfold(start, move |(mut stack, mut running)| async move {
        // Newest first, so that waiting steps and open folders grow with the tree's depth and not
        // with its size.
        while running.len() < IN_FLIGHT
            && let Some(step) = stack.pop()
        {
            running.push(pool.run(move |_| step()));
        }
        let Some(found) = running.try_next().await? else { return Ok::<_, Error>(None) };
        stack.extend(found.steps);
        Ok(Some((stream::iter(found.objects).map(Ok), (stack, running))))
    })
    .try_flatten()
    .boxed()
}

fn open_root(path: PathBuf, progress: Progress) -> Result<StepOutput> {
    let root =
        with_retries(&path, Path::metadata).map_err(|cause| failure("list", &path, &cause))?;
    if !root.is_dir() {
        return Err(Error::invalid(format_args!(
            "{} is not a folder; give the folder that holds the samples",
            path.display()
        )));
    }
    open(WalkedFolder { path, key: String::new(), lineage: vec![identity(&root)], progress })
}

fn open(folder: WalkedFolder) -> Result<StepOutput> {
    match with_retries(&folder.path, Path::read_dir) {
        Ok(entries) => next_names(folder.into(), entries, true),
        // It was removed since it was named.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(StepOutput::default()),
        // Every ext4 volume has one at its top that only root may read.
        Err(_) if folder.key == "lost+found/" => {
            Ok(StepOutput { objects: vec![left_out("lost+found")], steps: Vec::new() })
        }
        Err(cause) => Err(failure("list", &folder.path, &cause)),
    }
}

fn next_names(
    folder: Arc<WalkedFolder>,
    mut entries: ReadDir,
    are_first: bool,
) -> Result<StepOutput> {
    let names = (entries.by_ref().take(BATCH).map(|entry| Ok(entry?.file_name())))
        .collect::<io::Result<Vec<_>>>()
        .map_err(|cause| failure("list", &folder.path, &cause))?;
    folder.progress.advance(1);
    // As in a bucket, an empty folder shows as its marker.
    if let Some(key) = folder.key.strip_suffix('/').filter(|_| are_first && names.is_empty()) {
        return Ok(StepOutput { objects: vec![left_out(key)], steps: Vec::new() });
    }
    if names.len() < BATCH {
        return examine(&folder, names);
    }
    let same = folder.clone();
    let rest: WalkStep = Box::new(|| next_names(same, entries, false));
    Ok(StepOutput {
        objects: Vec::new(),
        steps: vec![rest, Box::new(move || examine(&folder, names))],
    })
}

fn examine(folder: &WalkedFolder, names: Vec<OsString>) -> Result<StepOutput> {
    let mut found = StepOutput::default();
    for name in names {
        folder.progress.advance(1);
        let path = folder.path.join(&name);
        let key = format!("{}{}", folder.key, name.to_string_lossy());
        if name.to_str().is_none() {
            found.objects.push(unreadable(&key, "has a name that is not UTF-8; rename it"));
            continue;
        }
        match with_retries(&path, Path::metadata).map_err(|cause| failure("list", &path, &cause)) {
            Ok(file) if file.is_file() => {
                found.objects.push(Object::new(key, file.len(), version(&file)));
            }
            Ok(child) if child.is_dir() && !folder.lineage.contains(&identity(&child)) => {
                let lineage = [&folder.lineage[..], &[identity(&child)]].concat();
                let (key, progress) = (key + "/", folder.progress.clone());
                found.steps.push(Box::new(|| open(WalkedFolder { path, key, lineage, progress })));
            }
            // What is absent is a link to nothing, or a file removed since it was named.
            Err(error) if !error.is_absent() => return Err(error),
            // Editors and locks leave such links too, but hidden or without an extension.
            Err(_)
                if path.extension().is_some()
                    && !name.as_encoded_bytes().starts_with(b".")
                    && path.is_symlink() =>
            {
                let why = "is a link to nothing; restore what it leads to, remove it";
                found.objects.push(unreadable(&key, why));
            }
            _ => found.objects.push(left_out(&key)),
        }
    }
    Ok(found)
}

/// One stale handle should not restart a listing that has run for minutes.
fn with_retries<T>(path: &Path, call: fn(&Path) -> io::Result<T>) -> io::Result<T> {
    let is_transient = |cause: &io::Error| failure("list", path, cause).is_transient();
    for pause in [50, 500] {
        match call(path) {
            Err(cause) if is_transient(&cause) => std::thread::sleep(Duration::from_millis(pause)),
            result => return result,
        }
    }
    call(path)
}

fn identity(folder: &Metadata) -> (u64, u64) {
    (folder.dev(), folder.ino())
}

/// Spelled as a folder marker, which the index counts and does not take for a sample.
fn left_out(key: &str) -> Object {
    Object::new(format!("{key}/"), 0, "")
}
