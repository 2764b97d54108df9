//! What files and folders take of their disk.

use std::{
    fs::{self, File, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::policy::eviction::Disk;

/// What file systems allocate in.
pub(super) const BLOCK: u64 = 4096;

/// What a file or folder takes up, by the larger of the two ways in which `du` counts.
pub(super) fn footprint(found: &Metadata) -> u64 {
    found.len().next_multiple_of(BLOCK).max(found.blocks() * 512)
}

/// What a folder takes up, with all that is in it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Weight {
    /// By the larger of the two ways in which `du` counts.
    pub footprint: u64,
    /// What the disk has given.
    pub written: u64,
    /// The files' lengths.
    pub content: u64,
}

pub(super) fn measure(path: &Path) -> Weight {
    walk(path).fold(Weight::default(), |sum, (_, found)| Weight {
        footprint: sum.footprint + footprint(&found),
        written: sum.written + found.blocks() * 512,
        content: sum.content + if found.is_dir() { 0 } else { found.len() },
    })
}

/// `root` and all that can be listed below it, where no link is followed.
pub(crate) fn walk(root: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> + use<> {
    let mut found = Vec::from_iter(root.metadata().map(|own| (root.to_owned(), own)));
    std::iter::from_fn(move || {
        let (path, own) = found.pop()?;
        if own.is_dir() {
            let inside = fs::read_dir(&path).into_iter().flatten().flatten();
            found.extend(inside.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))));
        }
        Some((path, own))
    })
}

/// In doubt, it is.
pub(super) fn is_deleted(file: &File) -> bool {
    !file.metadata().is_ok_and(|found| found.nlink() > 0)
}

pub(crate) fn disk(path: &Path) -> io::Result<Disk> {
    let disk = rustix::fs::statvfs(path)?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    Ok(Disk { available: bytes(disk.f_bavail), total: bytes(disk.f_blocks) })
}
