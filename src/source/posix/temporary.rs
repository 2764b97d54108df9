//! A file under a temporary name, and the system calls that give it its own name for good.

use std::{
    fs::{self, File},
    io::{self, ErrorKind::*},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use crate::{
    source::sink::is_mark,
    sys::{files, removal},
};

const PREFIX: &str = ".tailcut-";
const SUFFIX: &str = ".part";
/// Times that a folder may be removed under a writer before the attempt fails.
const VANISHINGS: usize = 16;

/// The file lies beside its target, since a rename cannot leave a file system.
pub(super) fn beside(target: &Path, mark: &str) -> PathBuf {
    target.with_file_name(format!("{PREFIX}{mark}{SUFFIX}"))
}

pub(crate) fn is_temporary(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key);
    name.strip_prefix(PREFIX).and_then(|name| name.strip_suffix(SUFFIX)).is_some_and(is_mark)
}

/// Makes a new file, and the folders that it needs.
pub(super) fn create(root: &Path, path: &Path, mode: Option<u32>) -> io::Result<File> {
    removal::refuse_links(root, below(root, path))?;
    let mut options = File::options();
    options.write(true).create_new(true).mode(mode.unwrap_or(0o666) & 0o666);
    for _ in 0..VANISHINGS {
        match options.open(path) {
            Err(cause) if cause.kind() == NotFound => {}
            file => return file,
        }
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|up| !up.exists()).collect();
        for folder in missing.into_iter().rev() {
            match fs::create_dir(folder) {
                Err(cause) if !matches!(cause.kind(), AlreadyExists | NotFound) => {
                    return Err(cause);
                }
                // Those below the root are synced with each file.
                _ if root.starts_with(folder) => folder.parent().map_or(Ok(()), sync_folder)?,
                _ => {}
            }
        }
    }
    options.open(path)
}

/// Whether this is how a mount refuses a call that it does not have.
pub(super) fn is_unsupported(cause: &io::Error) -> bool {
    matches!(
        cause.raw_os_error(),
        Some(libc::EPERM | libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL)
    )
}

/// Gives `from` the name `to` unless that is taken, and says whether it did.
pub(super) fn name_if_free(from: &Path, to: &Path) -> io::Result<bool> {
    // NFS has links but no exclusive rename, and some FUSE mounts have neither.
    let mut named = fs::hard_link(from, to);
    if named.as_ref().is_err_and(is_unsupported) {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        named = renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE).map_err(Into::into);
    }
    if named.as_ref().is_err_and(is_unsupported) {
        named = if to.try_exists()? { Err(AlreadyExists.into()) } else { fs::rename(from, to) };
    }
    match named {
        Err(cause) if cause.kind() == AlreadyExists => Ok(false),
        named => named.map(|()| true),
    }
}

/// Makes the way from the root to `path` durable. Another writer may have made a folder on it and
/// not have synced that yet.
pub(super) fn sync_way(root: &Path, path: &Path) -> io::Result<()> {
    path.ancestors().skip(1).take_while(|up| up.starts_with(root)).try_for_each(sync_folder)
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match files::sync(folder) {
        // It has been removed, may only be passed through, or is on a mount that cannot do this.
        Err(cause)
            if matches!(cause.kind(), NotFound | PermissionDenied | InvalidInput | Unsupported) =>
        {
            Ok(())
        }
        synced => synced,
    }
}

/// Removes a file for good, and the folders below the root that this leaves empty.
pub(super) fn remove(root: &Path, path: &Path) -> io::Result<()> {
    if !removal::remove(root, below(root, path))? {
        return Ok(());
    }
    // The lowest folder that is left has lost a name.
    path.ancestors().skip(1).find(|up| up.exists()).map_or(Ok(()), sync_folder)
}

pub(super) fn below<'a>(root: &Path, path: &'a Path) -> &'a Path {
    path.strip_prefix(root).unwrap_or(path)
}
