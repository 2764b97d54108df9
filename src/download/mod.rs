//! Whole files, in parallel blocks: into a bundle once a node, or into any other folder.

mod blocks;
mod claim;
mod contents;
mod destination;
mod fetch;
mod fetched;
mod into_cache;
mod scratch;
mod sum;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    fs, io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

pub use self::fetched::{FetchOptions, Fetched};
pub(crate) use self::{fetch::fetch, scratch::Scratch, sum::has_blake3};
pub(crate) use crate::format::stored::bundle::{Contents, WantedFile};
use crate::{
    Cache, Error, Result,
    format::stored::{bundle::CopyOrigin, version::of_contents},
    policy::request::merging::split,
    source::{Location, flaw},
    store::StoreClient,
    sys::{Buffers, may_block, removal},
};

/// Files are read in blocks of this size, at multiples of it. As a power of two, each is a subtree
/// of its file's blake3.
pub(crate) const BLOCK: u64 = 4 << 20;
/// The list of a download's files is held in memory.
pub(crate) const MAX_FILES: usize = 100_000;
/// What file systems allow of one name.
const LONGEST_NAME: usize = 255;

impl WantedFile {
    /// An empty file has one, which is empty.
    fn blocks(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        split(0..self.size, BLOCK).chain((self.size == 0).then_some(0..0))
    }

    /// What is the same only for the same file in the same place. Bundles' ids are made of it.
    fn identity(&self) -> (&str, &str, u64, &str, Option<[u8; 32]>) {
        (&self.key, &self.path, self.size, of_contents(&self.version), self.blake3)
    }
}

/// Why a download failed.
#[derive(Debug, Clone, derive_more::From)]
pub(crate) enum DownloadError {
    /// Another folder would not help.
    Store(Error),
    /// Errors that are not expressly the store's are the local side's.
    #[from]
    Disk(Error),
}

/// Some files of one store. Call its async methods on tailcut's runtime.
pub(crate) struct Download {
    cache: Cache,
    store: Arc<StoreClient>,
    /// For `status`, `evict` and messages.
    name: String,
    origin: CopyOrigin,
    /// In the order of their paths.
    files: Vec<WantedFile>,
    bytes: u64,
    options: FetchOptions,
    counts: ByteCounts,
    buffers: Buffers,
}

#[derive(Default)]
struct ByteCounts {
    /// On the local disk so far.
    done: AtomicU64,
    from_store: AtomicU64,
    from_group: AtomicU64,
}

impl Download {
    /// Refuses paths that would lead out of the folder, or into each other. `include` is as in
    /// [`CopyOrigin`].
    pub async fn new(
        cache: &Cache,
        location: &Location,
        name: &str,
        mut files: Vec<WantedFile>,
        include: Option<Vec<String>>,
        options: FetchOptions,
    ) -> Result<Arc<Self>> {
        let mirrors = cache.mirrors(options.mirrors.clone()).await?;
        let summed = files.iter().all(|file| file.blake3.is_some());
        let mirrors = if summed { mirrors.unchecked() } else { mirrors };
        let store = Arc::new(open_store(cache, location)?.with_mirrors(&mirrors));
        let origin = CopyOrigin { store: store.name().to_owned(), include };
        let bytes = check(name, &files)?;
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        files.iter_mut().filter(|file| file.blake3.is_some()).for_each(|file| file.version.clear());
        let (cache, name, counts) = (cache.clone(), name.to_owned(), ByteCounts::default());
        Ok(Arc::new(Self {
            cache,
            store,
            name,
            origin,
            files,
            bytes,
            options,
            counts,
            buffers: Buffers::default(),
        }))
    }

    /// Notes that this many bytes are here.
    fn report(&self, done: u64) {
        let done = done.min(self.bytes);
        self.counts.done.store(done, Ordering::Relaxed);
        self.options.progress.iter().for_each(|progress| progress(done, self.bytes));
    }
}

/// The store from which whole files are read.
fn open_store(cache: &Cache, location: &Location) -> Result<StoreClient> {
    // Opening it may read files of settings and certificates.
    let mut store = StoreClient::new(may_block(|| cache.open_source(location))?, cache.limits());
    store.group = cache.group();
    Ok(store)
}

/// Returns the size of all.
fn check(name: &str, files: &[WantedFile]) -> Result<u64> {
    if files.len() > MAX_FILES {
        return Err(too_many_files(name));
    }
    let refuse = |path: &str, why: &str| {
        Err(Error::corrupt(format_args!(
            "{name} has a file \"{path}\" that cannot be written: {why}; rename it in the store"
        )))
    };
    let (mut paths, mut bytes) = (BTreeSet::new(), 0u64);
    for WantedFile { path, size, .. } in files {
        bytes = bytes.saturating_add(*size);
        if let Some(flaw) = flaw(path) {
            return refuse(path, flaw);
        } else if path.split('/').any(|part| part.len() > LONGEST_NAME) {
            return refuse(path, "it holds a name of over 255 bytes");
        } else if !paths.insert(path.as_str()) {
            return refuse(path, "it is there twice");
        } else if bytes > 1 << 56 {
            return Err(Error::corrupt(format_args!("{name} gives {path} an impossible size")));
        }
    }
    match paths.iter().flat_map(|path| folders_of(path)).find(|folder| paths.contains(folder)) {
        Some(both) => refuse(both, "it is a folder too"),
        None => Ok(bytes),
    }
}

pub(crate) fn too_many_files(name: &str) -> Error {
    Error::invalid(format_args!(
        "{name} has over {MAX_FILES} files; fetch a part of it, or open it as a dataset"
    ))
}

/// The folders above a relative path.
pub(crate) fn folders_of(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(slash, _)| &path[..slash])
}

fn unwritable(path: &Path, cause: &io::Error) -> Error {
    Error::new(crate::ErrorKind::Io, format_args!("cannot write {}: {cause}", path.display()))
}

/// Where the file with this number lies until it is whole.
fn part(folder: &Path, nth: usize) -> PathBuf {
    folder.join(format!("{nth}.part"))
}

/// Gives a finished file its name, `path` below `folder`.
pub(crate) fn put_in_place(part: &Path, folder: &Path, path: &str) -> Result<()> {
    let whole = folder.join(path);
    (removal::refuse_links(folder, path))
        .and_then(|()| whole.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| removal::replace(folder, path, part))
        .map_err(|error| unwritable(&whole, &error))
}

/// A copy that shares no inode with its original, and has a new file's permissions.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    io::copy(&mut fs::File::open(from)?, &mut fs::File::create_new(to)?).map(drop)
}

fn make_read_only(path: &Path) -> io::Result<()> {
    let mut permissions = path.metadata()?.permissions();
    permissions.set_readonly(true);
    fs::set_permissions(path, permissions)
}

/// Changes whenever the node starts, and so after every power cut. Only Linux says.
pub(crate) fn boot() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}
