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
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

pub use self::fetched::{FetchOptions, Fetched};
pub(crate) use self::{
    contents::{Contents, CopyOrigin},
    scratch::Scratch,
    sum::has_blake3,
};
use crate::{Error, Result, read::ranges::split, source::flaw, store::StoreClient, sys::removal};

/// Files are read in blocks of this size, at multiples of it. As a power of two, each is a subtree
/// of its file's blake3.
pub(crate) const BLOCK: u64 = 4 << 20;
/// The list of a download's files is held in memory.
pub(crate) const MAX_FILES: usize = 100_000;
/// What file systems allow of one name.
const LONGEST_NAME: usize = 255;

/// Is told how many bytes are here, of how many.
pub(crate) type OnProgress = Arc<dyn Fn(u64, u64) + Send + Sync>;

#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct WantedFile {
    /// In the store.
    pub key: String,
    /// Relative, with `/` between folders.
    pub path: String,
    pub size: u64,
    /// May be empty. It counts only where there is no `blake3`.
    pub version: String,
    pub blake3: Option<[u8; 32]>,
    /// A copy on this node, which is linked or copied if it is sound.
    #[serde(skip)]
    pub local: Option<PathBuf>,
}

impl WantedFile {
    /// An empty file has one, which is empty.
    fn blocks(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        split(0..self.size, BLOCK).chain((self.size == 0).then_some(0..0))
    }
}

/// Why a download failed.
#[derive(Debug, Clone)]
pub(crate) enum DownloadError {
    /// Another folder would not help.
    Store(Error),
    Disk(Error),
}

impl DownloadError {
    fn into_error(self) -> Error {
        let (Self::Store(error) | Self::Disk(error)) = self;
        error
    }
}

/// Errors that are not expressly the store's are the local side's.
impl From<Error> for DownloadError {
    fn from(error: Error) -> Self {
        Self::Disk(error)
    }
}

/// Some files of one store. Call its async methods on tailcut's runtime.
pub(crate) struct Download {
    store: Arc<StoreClient>,
    /// For `status`, `evict` and messages.
    name: String,
    origin: CopyOrigin,
    /// In the order of their paths.
    files: Vec<WantedFile>,
    timeout: Duration,
    progress: Option<OnProgress>,
    /// Bytes that came from the group.
    pub from_group: AtomicU64,
}

impl Download {
    /// Refuses paths that would lead out of the folder, or into each other.
    pub fn new(
        store: StoreClient,
        name: &str,
        origin: CopyOrigin,
        mut files: Vec<WantedFile>,
        timeout: Duration,
        progress: Option<OnProgress>,
    ) -> Result<Arc<Self>> {
        check(name, &files)?;
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        files.iter_mut().filter(|file| file.blake3.is_some()).for_each(|file| file.version.clear());
        let (store, name) = (Arc::new(store), name.to_owned());
        Ok(Arc::new(Self {
            store,
            name,
            origin,
            files,
            timeout,
            progress,
            from_group: AtomicU64::new(0),
        }))
    }

    pub fn files(&self) -> &[WantedFile] {
        &self.files
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }

    fn report(&self, done: u64) {
        self.progress.iter().for_each(|progress| progress(done, self.bytes()));
    }
}

fn check(name: &str, files: &[WantedFile]) -> Result<()> {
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
        None => Ok(()),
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
