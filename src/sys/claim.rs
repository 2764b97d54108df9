//! Settles which process does a piece of work, and shows that it is still at it.

use std::{
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{may_block, process_id};

/// A lock on bytes of a file. The kernel drops it when its process dies and does not hand it to a
/// forked child, it outlives a change of owner, and it needs no message.
pub(crate) struct Claim {
    file: Arc<File>,
    bytes: Range<u64>,
    /// Where locks do not work, everyone gets the claim.
    pub is_exclusive: bool,
}

impl Claim {
    /// `None` while another process has any of the bytes. An empty range goes on without end.
    pub fn take(file: &Arc<File>, bytes: Range<u64>) -> Option<Self> {
        match lock(file, &bytes, libc::F_WRLCK as _).map_err(|error| error.raw_os_error()) {
            Err(Some(libc::EAGAIN | libc::EACCES)) => None,
            locked => Some(Self { file: file.clone(), bytes, is_exclusive: locked.is_ok() }),
        }
    }

    /// Whether another process has this byte.
    pub fn is_taken(file: &File, byte: u64) -> bool {
        let mut range = range_of(&(byte..byte + 1), libc::F_WRLCK as _);
        // SAFETY: the descriptor is open, and F_GETLK writes only to the `flock`.
        let asked = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLK, &mut range) };
        asked == 0 && range.l_type != libc::F_UNLCK as libc::c_short
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = lock(&self.file, &self.bytes, libc::F_UNLCK as _);
    }
}

fn range_of(bytes: &Range<u64>, kind: libc::c_short) -> libc::flock {
    // SAFETY: all zeroes is a valid `flock`.
    let mut range: libc::flock = unsafe { std::mem::zeroed() };
    (range.l_type, range.l_whence, range.l_start, range.l_len) =
        (kind, libc::SEEK_SET as _, bytes.start as _, (bytes.end - bytes.start) as _);
    range
}

fn lock(file: &File, bytes: &Range<u64>, kind: libc::c_short) -> io::Result<()> {
    let range = range_of(bytes, kind);
    // SAFETY: the descriptor is open, and F_SETLK only reads the `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &range) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A thread that gives a sign of life at once and then at intervals, until this is dropped.
pub(crate) struct Heartbeat {
    /// Dropping the sender ends the thread.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    process: u32,
}

impl Heartbeat {
    pub fn start(every: Duration, mut beat: impl FnMut() + Send + 'static) -> io::Result<Self> {
        let (alive, ended) = mpsc::channel();
        let thread = thread::Builder::new().name("tailcut-claim".into()).spawn(move || {
            beat();
            while ended.recv_timeout(every) == Err(mpsc::RecvTimeoutError::Timeout) {
                beat();
            }
        })?;
        Ok(Self { thread: Some((alive, thread)), process: process_id() })
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((alive, thread)) if self.process == process_id() => {
                drop(alive);
                let _ = may_block(|| thread.join());
            }
            // A forked child does not have the thread.
            inherited => std::mem::forget(inherited),
        }
    }
}
