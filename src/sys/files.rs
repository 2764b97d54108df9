//! Private files and folders, and writes that outlast a kill.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Read, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

/// Options for a file that only this user may read and write. Samples may be private.
pub(crate) fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

pub(crate) fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The first `most` bytes of a file.
pub fn read_start(path: &Path, most: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(most).read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// Has the file system find blocks for these bytes now, if it can. They still read as zeros.
pub(crate) fn allocate(file: &File, bytes: Range<u64>) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fallocate(
        file,
        rustix::fs::FallocateFlags::KEEP_SIZE,
        bytes.start,
        bytes.end - bytes.start,
    );
    let _ = (file, bytes);
}

/// Takes the blocks of a file's first `bytes` away, if the file system can. They then read as zeros.
pub(crate) fn deallocate(file: &File, bytes: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fallocate(
        file,
        rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE,
        0,
        bytes,
    );
    let _ = (file, bytes);
}

/// Syncs a file, or the names in a folder.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Writes `path` by way of `draft`, so that a kill leaves these bytes or the earlier ones.
pub fn write_atomically(path: &Path, draft: &Path, bytes: &[u8]) -> io::Result<()> {
    let written = File::create(draft).and_then(|mut file| {
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(draft, path)
    });
    written.inspect_err(|_| drop(fs::remove_file(draft)))
}
