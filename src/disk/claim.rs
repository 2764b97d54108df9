//! Settles which process fetches what.
//!
//! A claim is a lock on bytes of a file, one for each sample. The kernel drops it when its process dies and does not
//! hand it to a forked child, it outlives a change of owner, and it needs no message. It only
//! saves work: whoever has waited long enough for a holder goes ahead without it.

use std::{fs::File, io, ops::Range, os::fd::AsRawFd, sync::Arc};

pub(crate) struct Claim {
    file: Arc<File>,
    bytes: Range<u64>,
}

impl Claim {
    /// `None` while another process has it. Where locks do not work, everyone gets it.
    pub(super) fn take(file: &Arc<File>, byte: u64) -> Option<Self> {
        Self::take_all(file, byte..byte + 1)
    }

    /// The same for several bytes, all or none.
    pub(super) fn take_all(file: &Arc<File>, bytes: Range<u64>) -> Option<Self> {
        match lock(file, &bytes, libc::F_WRLCK as _).map_err(|error| error.raw_os_error()) {
            Err(Some(libc::EAGAIN | libc::EACCES)) => None,
            _ => Some(Self { file: file.clone(), bytes }),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = lock(&self.file, &self.bytes, libc::F_UNLCK as _);
    }
}

fn lock(file: &File, bytes: &Range<u64>, kind: libc::c_short) -> io::Result<()> {
    // SAFETY: all zeroes is a valid `flock`.
    let mut range: libc::flock = unsafe { std::mem::zeroed() };
    (range.l_type, range.l_whence, range.l_start, range.l_len) =
        (kind, libc::SEEK_SET as _, bytes.start as _, (bytes.end - bytes.start) as _);
    // SAFETY: the descriptor is open, and F_SETLK only reads the `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &range) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
