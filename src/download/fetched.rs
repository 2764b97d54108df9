//! Whole files on the local disk, and how they are asked for.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};

use crate::{Error, Mirror, Refresh, Result, disk::files::walk, sys::unblock};

/// Preloading reads this much in one go, and this many such chunks at once.
const CHUNK: u64 = 64 << 20;
const CHUNKS: usize = 4;

/// A local copy of a file or a folder, which is not evicted until this is dropped.
///
/// Its files are ordinary and read-only, and can be mapped into memory.
#[derive(derive_more::AsRef, derive_more::Debug)]
pub struct Fetched {
    #[as_ref(Path)]
    pub(crate) path: PathBuf,
    files: u64,
    bytes: u64,
    #[debug(skip)]
    pub(super) downloaded: u64,
    #[debug(skip)]
    pub(super) group_bytes: u64,
    #[debug(skip)]
    _pin: Box<dyn Send + Sync>,
}

impl Fetched {
    /// Files that stay at `path` for as long as `pin` lives.
    pub(crate) fn at(path: PathBuf, files: u64, bytes: u64, pin: Box<dyn Send + Sync>) -> Self {
        Self { path, files, bytes, downloaded: 0, group_bytes: 0, _pin: pin }
    }

    /// The folder, or the file if one file was named.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How many files it has.
    pub fn files(&self) -> u64 {
        self.files
    }

    /// Their size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The bytes that this call had from the store, and not from the node or another process.
    pub fn downloaded(&self) -> u64 {
        self.downloaded
    }

    /// Bytes that this call read from the group, and so not from the store.
    pub fn group_bytes(&self) -> u64 {
        self.group_bytes
    }

    /// Reads the files into the page cache, so that mapping them does not wait for the disk.
    pub async fn preload(&self) -> Result<()> {
        let root = self.path.clone();
        let chunks = unblock(move || chunks(&root)).await??;
        let reads = stream::iter(chunks).map(|(path, start)| async move {
            unblock(move || read(&path, start).map_err(|cause| unreadable(&path, &cause))).await?
        });
        reads.buffer_unordered(CHUNKS).try_collect().await
    }
}

fn chunks(root: &Path) -> Result<Vec<(PathBuf, u64)>> {
    root.metadata().map_err(|cause| unreadable(root, &cause))?;
    let chunks = walk(root).filter(|(_, found)| found.is_file()).flat_map(|(path, found)| {
        (0..found.len()).step_by(CHUNK as usize).map(move |start| (path.clone(), start))
    });
    Ok(chunks.collect())
}

fn read(path: &Path, start: u64) -> io::Result<()> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(start))?;
    io::copy(&mut BufReader::with_capacity(256 << 10, file.take(CHUNK)), &mut io::sink()).map(drop)
}

fn unreadable(path: &Path, cause: &io::Error) -> Error {
    Error::io(format_args!("cannot preload {}", path.display()), cause)
}

/// How whole files are fetched.
#[derive(Clone, Default, derive_more::Debug)]
#[must_use]
pub struct FetchOptions {
    pub(crate) preload: bool,
    pub(crate) keep_for: Option<Duration>,
    #[debug(skip)]
    pub(crate) progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
    pub(crate) include: Vec<String>,
    pub(crate) refresh: Refresh,
    #[debug(skip)]
    pub(crate) mirrors: Vec<Mirror>,
}

impl FetchOptions {
    /// Reads the files into the page cache too.
    pub fn preload(mut self, preload: bool) -> Self {
        self.preload = preload;
        self
    }

    /// Keeps the copy from being evicted for room during this time, even after its [`Fetched`] is
    /// dropped. A copy that the cache cannot hold is then an error, and not a temporary folder.
    pub fn keep_for(mut self, time: Duration) -> Self {
        self.keep_for = Some(time);
        self
    }

    /// `progress` is told how many bytes are here, of how many. It must not block.
    pub fn on_progress(mut self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(progress));
        self
    }

    /// Takes only those files of a folder whose paths match this glob or another one given.
    pub fn include(mut self, glob: impl Into<String>) -> Self {
        self.include.push(glob.into());
        self
    }

    /// Adds a copy of the file or folder, as [`DatasetBuilder::mirror`](crate::DatasetBuilder::mirror)
    /// does. What there is to fetch is still asked of the primary.
    pub fn mirror(mut self, mirror: impl Into<Mirror>) -> Self {
        self.mirrors.push(mirror.into());
        self
    }

    /// With [`Refresh::Never`] an earlier copy serves without a look at the store, and with
    /// [`Refresh::Always`] it does not serve while the store is down.
    pub fn refresh(mut self, refresh: Refresh) -> Self {
        self.refresh = refresh;
        self
    }
}
