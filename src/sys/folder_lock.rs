//! A lock on a folder, which the kernel drops when its process dies.

use std::{
    fs::{File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::SystemTime,
};

/// Forked children share it, so it outlives a parent that is killed. Only its taker's drop ends it:
/// workers that never asked for it must not keep it for the rest of a run.
pub(crate) struct FolderLock {
    folder: File,
    process: u32,
}

impl FolderLock {
    /// `None` while anyone else has a lock of either kind.
    pub fn exclusive(path: &Path) -> io::Result<Option<Self>> {
        Self::take(path, File::try_lock)
    }

    /// `None` while anyone has the exclusive one.
    pub fn shared(path: &Path) -> io::Result<Option<Self>> {
        Self::take(path, File::try_lock_shared)
    }

    fn take(path: &Path, lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<Option<Self>> {
        let folder = File::open(path)?;
        match lock(&folder) {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let lock = Self { folder, process: std::process::id() };
        // The last holder may have moved it away after it was opened.
        let (held, named) = (lock.folder.metadata()?, path.metadata()?);
        Ok((held.ino() == named.ino()).then_some(lock))
    }

    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub(crate) fn touch(&self) {
        let _ = self.folder.set_modified(SystemTime::now());
    }

    pub(crate) fn unlock(&self) {
        if !self.is_inherited() {
            let _ = self.folder.unlock();
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        self.unlock();
    }
}
