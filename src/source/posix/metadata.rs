//! What a file system knows beside its files' bytes: versions, the time, links and permissions.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use super::{errors::is_absent, temporary};
use crate::source::sink::{Time, new_mark};

/// The longest step of Linux's clock for files.
const JIFFY: i64 = 10_000;
const SECOND: i64 = 1_000_000;

pub(super) fn nanos(seconds: i64, nanos: i64) -> i128 {
    i128::from(seconds) * 1_000_000_000 + i128::from(nanos)
}

pub(super) fn version(file: &Metadata) -> String {
    let born = file.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok());
    crate::format::stored::version::of_file(
        file.len(),
        nanos(file.mtime(), file.mtime_nsec()),
        nanos(file.ctime(), file.ctime_nsec()),
        // Network and FUSE mounts have no device, and may number a file anew at any time.
        (libc::major(file.dev() as libc::dev_t) != 0).then(|| file.ino()),
        born.map(|born| born.as_nanos()).filter(|&born| born > 0),
    )
}

/// The time that a new file beside `path` is given, which on a network mount is the server's.
pub(super) fn time(root: &Path, path: &Path) -> io::Result<Time> {
    let (probe, before) = (temporary::beside(path, &new_mark()), SystemTime::now());
    let found = rustix::fs::fstat(temporary::create(root, &probe, None)?);
    let between = [before, SystemTime::now()];
    temporary::remove(root, &probe)?;
    let found = found?;
    let micros = (found.st_mtime as i64).saturating_mul(SECOND);
    Ok(Time {
        micros: micros.saturating_add(found.st_mtime_nsec as i64 / 1000),
        tick: if found.st_mtime_nsec == 0 { SECOND } else { JIFFY },
        between,
    })
}

/// Where below `root` the links in that folder lead.
pub(super) fn link_targets(root: &Path) -> io::Result<Vec<String>> {
    let (mut targets, root) = (Vec::new(), root.canonicalize()?);
    for entry in fs::read_dir(&root)? {
        let entry = entry?;
        match entry.file_type() {
            Ok(kind) if kind.is_symlink() => {
                let target = entry.path().canonicalize().unwrap_or_default();
                targets.extend(
                    target.strip_prefix(&root).ok().and_then(Path::to_str).map(str::to_owned),
                );
            }
            Err(cause) if !is_absent(&cause) => return Err(cause),
            _ => {}
        }
    }
    Ok(targets)
}

/// The permissions that a copy of the file may have: its own, less those of whoever may not pass
/// through a folder on the way to it from `top`.
pub(crate) fn widest_mode(top: &Path, file: &Path) -> io::Result<u32> {
    let mut mode = file.metadata()?.mode() & 0o666;
    for folder in file.ancestors().skip(1).take_while(|up| up.starts_with(top)) {
        let folder = folder.metadata()?.mode();
        for (passes, class) in [(0o010, 0o070), (0o001, 0o007)] {
            if folder & passes == 0 {
                mode &= !class;
            }
        }
    }
    Ok(mode)
}
