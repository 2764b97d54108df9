//! Downloads that end outside the cache folder.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicU64},
    time::SystemTime,
};

use bytesize::ByteSize;

use super::{
    Contents, Download, DownloadError, boot, copy, make_read_only, part, put_in_place, unwritable,
};
use crate::{
    Error, ErrorKind, Result,
    disk::Bundle,
    sys::{FolderLock, removal::remove_scratch, unblock},
};

/// A private folder that goes when this is dropped, or else when the next is made beside it.
pub(crate) struct Scratch {
    path: PathBuf,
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

impl AsRef<Path> for Scratch {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let _ = remove_scratch(&self.path);
        }
    }
}

impl Download {
    /// Downloads into `scratch`'s [files](Scratch::files), and returns the bytes that came from the
    /// store.
    pub async fn write_to(
        self: &Arc<Self>,
        scratch: &Arc<Scratch>,
        read_only: bool,
    ) -> Result<u64> {
        self.check_space(scratch).await?;
        let all = (0..self.files.len()).collect();
        let moved = self
            .move_files(all, scratch.clone(), &AtomicU64::new(0))
            .await
            .map_err(DownloadError::into_error)?;
        self.hand_over(scratch, read_only).await.map(|()| moved.downloaded)
    }

    /// The same from a bundle that [`fill`](Self::fill) gave.
    pub async fn copy_to(self: &Arc<Self>, bundle: &Bundle, scratch: &Arc<Scratch>) -> Result<()> {
        self.check_space(scratch).await?;
        for (nth, file) in self.files.iter().enumerate() {
            let (from, to) = (Contents::folder(bundle).join(&file.path), scratch.clone());
            let copied = unblock(move || copy(&from, &part(&to.path, nth))).await?;
            copied.map_err(|error| unwritable(&scratch.files().join(&file.path), &error))?;
        }
        self.hand_over(scratch, false).await
    }

    async fn check_space(&self, scratch: &Arc<Scratch>) -> Result<()> {
        let path = scratch.path.clone();
        // Some FUSE file systems report no blocks at all.
        let disk =
            unblock(move || rustix::fs::statvfs(&path)).await?.ok().filter(|d| d.f_blocks > 0);
        match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
            Some(free) if free < self.bytes() => Err(Error::new(
                ErrorKind::Io,
                format_args!(
                    "{} ({}) does not fit in {}, whose disk has {} free; make room, or choose another disk",
                    self.name,
                    ByteSize(self.bytes()),
                    scratch.path.parent().unwrap_or(&scratch.path).display(),
                    ByteSize(free)
                ),
            )),
            _ => Ok(()),
        }
    }

    async fn hand_over(self: &Arc<Self>, scratch: &Arc<Scratch>, read_only: bool) -> Result<()> {
        let (download, scratch, folder) = (self.clone(), scratch.clone(), scratch.files());
        let rename = move || {
            fs::create_dir_all(&folder).map_err(|error| unwritable(&folder, &error))?;
            download.files.iter().enumerate().try_for_each(|(nth, file)| {
                let part = part(&scratch.path, nth);
                if read_only {
                    make_read_only(&part).map_err(|error| unwritable(&part, &error))?;
                }
                put_in_place(&part, &folder, &file.path)
            })
        };
        unblock(rename).await?
    }
}
