//! Sums a file behind its writer's back, so that training waits for neither the sum nor the disk.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use blake3::{Hash, Hasher};

/// Stays in a core's own cache between the read and the sum.
const BUFFER: u64 = 256 << 10;
/// Below this a thread costs more than it saves.
const INLINE: u64 = 1 << 20;
/// Messages that the thread may be behind by. Each is only a length.
const LAG: usize = 1024;

/// The sum of a file that is being written from its start.
#[derive(Default)]
pub(super) struct BackgroundHasher {
    thread: Option<(mpsc::SyncSender<u64>, JoinHandle<io::Result<Hash>>)>,
}

impl BackgroundHasher {
    /// The file now has `len` bytes, of which the last `added` are new.
    pub fn wrote(&mut self, file: &Arc<File>, len: u64, added: u64) {
        if len < INLINE {
            return;
        }
        start_writeback(file, len - added..len);
        if self.thread.is_none() {
            let ((lengths, told), file) = (mpsc::sync_channel(LAG), file.clone());
            let thread = thread::Builder::new().name("tailcut-sum".into());
            // Without a thread, `finish` does the work.
            self.thread = thread.spawn(move || follow(&file, told)).ok().map(|it| (lengths, it));
        }
        if let Some((lengths, _)) = &self.thread {
            let _ = lengths.send(len);
        }
    }

    pub fn finish(self, file: &File, len: u64) -> io::Result<Hash> {
        let Some((lengths, thread)) = self.thread else { return sum(file, len) };
        drop(lengths);
        thread.join().map_err(|_| io::Error::other("the thread that sums it failed"))?
    }
}

/// The sum of a file's first `len` bytes.
pub(super) fn sum(file: &File, len: u64) -> io::Result<Hash> {
    follow(file, [len])
}

fn follow(file: &File, lengths: impl IntoIterator<Item = u64>) -> io::Result<Hash> {
    let (mut hasher, mut buffer) = (Hasher::new(), Vec::new());
    for len in lengths {
        while hasher.count() < len {
            buffer.resize((len - hasher.count()).min(BUFFER) as usize, 0);
            file.read_exact_at(&mut buffer, hasher.count())?;
            hasher.update(&buffer);
        }
    }
    Ok(hasher.finalize())
}

/// Has the disk start on these bytes now, so that the final fsync finds little left to do.
fn start_writeback(file: &File, range: Range<u64>) {
    // Whole mebibytes only: a page that is on its way to the disk may block the next write to it.
    let (start, end) = (range.start / INLINE * INLINE, range.end / INLINE * INLINE);
    #[cfg(target_os = "linux")]
    if start < end {
        let (descriptor, len) = (std::os::fd::AsRawFd::as_raw_fd(file), end - start);
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        unsafe {
            libc::sync_file_range(descriptor, start as _, len as _, libc::SYNC_FILE_RANGE_WRITE)
        };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (file, start, end);
}
