//! The folder in which a download that ends outside the cache folder is put together.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use super::{boot, unwritable};
use crate::{
    Result,
    sys::{FolderLock, may_block, removal::remove_scratch, unblock},
};

/// A private folder that goes when this is dropped, or else when the next is made beside it.
#[derive(derive_more::AsRef)]
pub(crate) struct Scratch {
    #[as_ref(Path)]
    pub(super) path: PathBuf,
    process: u32,
    /// `None` on a file system without locks.
    _lock: Option<FolderLock>,
}

impl Scratch {
    /// `parent` is made if need be.
    pub async fn within(parent: &Path) -> Result<Arc<Self>> {
        let parent = parent.to_owned();
        let make = move || Self::make(&parent).map_err(|error| unwritable(&parent, &error));
        Ok(Arc::new(unblock(make).await??))
    }

    /// The folder in it that a download fills.
    pub fn files(&self) -> PathBuf {
        self.path.join("files")
    }

    fn make(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        // On a network file system a folder's lock is the node's own, so others' are left alone.
        let (boot, process) = (boot(), std::process::id());
        let prefix = format!(".tailcut-{}-", boot.as_deref().unwrap_or("part"));
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            if boot.is_some()
                && entry.file_name().to_string_lossy().starts_with(&prefix)
                && entry.file_type().is_ok_and(|kind| kind.is_dir())
                && let Ok(Some(_abandoned)) = FolderLock::exclusive(&entry.path())
            {
                let _ = remove_scratch(&entry.path());
            }
        }
        // Until it is locked, another process may take a new folder for an abandoned one.
        for _ in 0..64 {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
            let path = std::path::absolute(parent.join(format!("{prefix}{process}-{now:x}")))?;
            match DirBuilder::new().mode(0o700).create(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                made => made?,
            }
            match FolderLock::exclusive(&path) {
                Ok(None) => {}
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                lock => return Ok(Self { path, process, _lock: lock.ok().flatten() }),
            }
        }
        Err(io::Error::other("other processes keep deleting new folders in it"))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let _ = may_block(|| remove_scratch(&self.path));
        }
    }
}
