//! Whether a file is still being written. What its writer holds in a buffer cannot be seen.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use super::threads::poll;

/// A process that another thread is starting holds every descriptor for a moment.
const GRACE: (u32, Duration) = (100, Duration::from_millis(10));

/// A device and an inode.
pub(super) type FileId = (u64, u64);

/// The files that this process has open for writing, with their descriptors. Only Linux says.
pub(super) struct OpenFiles(BTreeMap<FileId, Vec<String>>);

impl OpenFiles {
    pub fn now() -> Self {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for entry in fs::read_dir("/proc/self/fd").into_iter().flatten().flatten() {
            // The link's own permissions are those that the descriptor has.
            if entry.metadata().is_ok_and(|link| link.mode() & 0o200 != 0)
                && let (Ok(file), Ok(number)) =
                    (entry.path().metadata(), entry.file_name().into_string())
            {
                files.entry((file.dev(), file.ino())).or_default().push(number);
            }
        }
        Self(files)
    }

    pub fn has(&self, file: FileId) -> bool {
        self.0.contains_key(&file)
    }

    /// The same, but for a log: a standard stream, or a file that is open for appending.
    pub fn has_other_than_a_log(&self, file: FileId) -> bool {
        let appends = |number: &str| {
            let about = fs::read_to_string(format!("/proc/self/fdinfo/{number}")).ok()?;
            let flags = about.lines().find_map(|line| line.strip_prefix("flags:"))?;
            Some(i32::from_str_radix(flags.trim(), 8).ok()? & libc::O_APPEND != 0)
        };
        self.0.get(&file).is_some_and(|numbers| {
            numbers
                .iter()
                .all(|number| !["1", "2"].contains(&&**number) && appends(number) == Some(false))
        })
    }
}

/// Whether any process has the file open or mapped for writing, if the file system tells.
pub(super) fn has_a_writer(path: &Path) -> Option<bool> {
    let ask = || Some(is_refused_a_lease(path)).filter(|&refused| refused != Some(true));
    poll(GRACE.0, GRACE.1, ask).unwrap_or(Some(true))
}

/// Linux grants a read lease only on a file that nobody may write to.
#[cfg(target_os = "linux")]
fn is_refused_a_lease(path: &Path) -> Option<bool> {
    use std::os::fd::AsRawFd;
    const F_SETSIG: libc::c_int = 10;
    let file = fs::File::open(path).ok()?;
    // SAFETY: the descriptor is open, and each of these commands takes one integer.
    let set =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
    // A lease that is broken sends a signal, and the default one would end the process.
    if set(F_SETSIG, libc::SIGURG) == 0 && set(libc::F_SETLEASE, libc::F_RDLCK) == 0 {
        return (set(libc::F_SETLEASE, libc::F_UNLCK) == 0).then_some(false);
    }
    let is_busy = std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN);
    // A network file system says the same when its server has not delegated the file.
    let is_local =
        file.metadata().is_ok_and(|found| crate::sys::mounts::network_kind(found.dev()).is_none());
    (is_busy && is_local).then_some(true)
}

#[cfg(not(target_os = "linux"))]
fn is_refused_a_lease(_: &Path) -> Option<bool> {
    None
}
