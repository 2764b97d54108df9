//! Gives the disk space of deleted segments back, although readers have them open.

use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::sys::{files::deallocate, pool::ThreadPool};

const QUEUED: usize = 16;

/// Freeing blocks can wait half a second for a busy disk, and every writer would wait for the owner.
pub(super) struct Reaper {
    thread: ThreadPool,
    unfreed: Arc<AtomicU64>,
}

/// It is freed when this is dropped, wherever that is.
struct Deleted {
    file: File,
    bytes: u64,
    unfreed: Arc<AtomicU64>,
}

impl Reaper {
    pub fn new() -> Self {
        Self { thread: ThreadPool::new(1).with_queue(QUEUED), unfreed: Arc::default() }
    }

    /// The bytes of deleted files that the disk still counts as used.
    pub fn unfreed(&self) -> u64 {
        self.unfreed.load(Ordering::Relaxed)
    }

    /// Frees a file's `bytes` on another thread if at most `backlog` bytes then wait, and else now.
    pub fn free(&self, file: File, bytes: u64, backlog: u64) {
        let waiting = self.unfreed.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let deleted = Deleted { file, bytes, unfreed: self.unfreed.clone() };
        if waiting <= backlog {
            self.thread.detach(move || drop(deleted));
        }
    }
}

impl Drop for Deleted {
    fn drop(&mut self) {
        // Readers then read zeroes, which is a miss. Cutting the file short would crash those that
        // have mapped it.
        deallocate(&self.file, self.bytes);
        self.unfreed.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{
        io::Write,
        os::unix::fs::MetadataExt,
        sync::{Barrier, mpsc},
    };

    use super::*;

    #[test]
    fn no_more_than_the_backlog_waits_for_a_slow_disk() {
        const SIZE: u64 = 1 << 16;
        let (reaper, disk) = (Reaper::new(), Arc::new(Barrier::new(2)));
        let slow = disk.clone();
        reaper.thread.detach(move || _ = slow.wait());
        let files = [(); 3].map(|()| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&[1; SIZE as usize]).unwrap();
            reaper.free(file.try_clone().unwrap(), SIZE, 2 * SIZE);
            file
        });
        let are_freed = || files.each_ref().map(|file| file.metadata().unwrap().blocks() == 0);
        assert_eq!((are_freed(), reaper.unfreed()), ([false, false, true], 2 * SIZE));

        let (done, is_done) = mpsc::channel();
        reaper.thread.detach(move || done.send(()).unwrap());
        disk.wait();
        is_done.recv().unwrap();
        assert_eq!((are_freed(), reaper.unfreed()), ([true; 3], 0));
    }
}
