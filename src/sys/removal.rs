//! The one place where files in a user's folder or store are deleted or replaced.
//!
//! Callers name each file, from one of tailcut's records. The folders on the way from the root are
//! opened one by one and no link is followed, so not even a link that appears meanwhile leads
//! elsewhere. The root itself is the folder that the user named, and may be a link.

use std::{
    ffi::OsStr,
    fs, io,
    os::fd::OwnedFd,
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, openat, renameat, statat, unlinkat},
    io::Errno,
};

/// A folder that may only be passed through can be opened so.
#[cfg(target_os = "linux")]
const ACCESS: OFlags = OFlags::PATH;
#[cfg(not(target_os = "linux"))]
const ACCESS: OFlags = OFlags::RDONLY;

/// The open folders from the root down, each with the name in it of the next part of a path, and
/// whether that is the whole way. It ends early at a name that is absent or no folder, as a link is not.
fn open_way<'a>(root: &Path, below: &'a Path) -> io::Result<(Vec<(OwnedFd, &'a OsStr)>, bool)> {
    let flags = ACCESS | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut way = Vec::<(OwnedFd, &OsStr)>::new();
    for part in below.components() {
        let Component::Normal(name) = part else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let opened = match way.last() {
            None => openat(CWD, root, flags, Mode::empty()),
            Some((above, name)) => openat(above, *name, flags | OFlags::NOFOLLOW, Mode::empty()),
        };
        match opened {
            Ok(folder) => way.push((folder, name)),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok((way, false)),
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok((way, true))
}

/// Deletes a regular file, and the folders below `root` that this leaves empty. A link, or a folder,
/// under that name is someone else's and stays. Says whether there was such a file.
pub(crate) fn remove(root: &Path, below: impl AsRef<Path>) -> io::Result<bool> {
    let (mut way, is_whole) = open_way(root, below.as_ref())?;
    let Some((folder, name)) = way.pop() else { return Ok(false) };
    let unlink =
        || match FileType::from_raw_mode(statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode)
        {
            FileType::RegularFile if is_whole => unlinkat(&folder, name, AtFlags::empty()),
            _ => Err(Errno::NOENT),
        };
    let removed = match unlink() {
        Err(Errno::NOENT) => false,
        unlinked => unlinked.map(|()| true)?,
    };
    for (above, name) in way.iter().rev() {
        if unlinkat(above, *name, AtFlags::REMOVEDIR).is_err_and(|cause| cause != Errno::NOENT) {
            break;
        }
    }
    Ok(removed)
}

/// Gives the file `from` this name, in place of whatever file has it. Its folder must exist.
pub(crate) fn replace(root: &Path, below: impl AsRef<Path>, from: &Path) -> io::Result<()> {
    let (way, is_whole) = open_way(root, below.as_ref())?;
    match way.last().filter(|_| is_whole) {
        Some((folder, name)) => Ok(renameat(CWD, from, folder, *name)?),
        None => refuse_links(root, &below).and(Err(io::ErrorKind::NotFound.into())),
    }
}

/// Deletes a folder that tailcut made for its own unfinished work, with all in it.
pub(crate) fn remove_scratch(folder: &Path) -> io::Result<()> {
    // This follows no link.
    fs::remove_dir_all(folder)
}

/// The first link on the way from `root` to `below`, which may be that itself.
pub(crate) fn first_link(root: &Path, below: impl AsRef<Path>) -> Option<PathBuf> {
    let mut way = root.to_owned();
    for part in below.as_ref().components() {
        way.push(part);
        if way.symlink_metadata().ok()?.is_symlink() {
            return Some(way);
        }
    }
    None
}

/// An error of kind `InvalidInput` if a folder on the way from `root` to the file `below` is a link.
pub(crate) fn refuse_links(root: &Path, below: impl AsRef<Path>) -> io::Result<()> {
    let Some(link) = below.as_ref().parent().and_then(|folder| first_link(root, folder)) else {
        return Ok(());
    };
    let cause = format!("{} is a link, and nothing is written through one", link.display());
    Err(io::Error::new(io::ErrorKind::InvalidInput, cause))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn nothing_is_deleted_or_replaced_through_a_link() {
        let scratch = tempfile::tempdir().unwrap();
        let path = |name: &str| scratch.path().join(name);
        for file in ["root/a/b/own", "other/b/file", "new"] {
            fs::create_dir_all(path(file).parent().unwrap()).unwrap();
            fs::write(path(file), file).unwrap();
        }
        symlink("../other", path("root/linked")).unwrap();
        symlink("../other/b/file", path("root/file")).unwrap();
        let root = path("root");
        for name in ["linked/b/file", "linked", "file", "a", "absent/file"] {
            assert!(!remove(&root, name).unwrap(), "{name}");
        }
        assert!(remove(&root, "../other/b/file").is_err());
        let refused = replace(&root, "linked/b/file", &path("new")).unwrap_err();
        assert!(refused.to_string().contains("linked is a link"));
        assert!(path("root/file").is_symlink() && path("root/linked").is_symlink());
        replace(&root, "file", &path("new")).unwrap();
        assert_eq!(fs::read_to_string(path("other/b/file")).unwrap(), "other/b/file");
        assert!(remove(&root, "a/b/own").unwrap() && !path("root/a").exists());
    }
}
