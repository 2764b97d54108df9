//! Runs calls of the disk on threads that can be left behind, so that nobody waits for one that hangs.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, Once,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use super::folder::unusable;
use crate::{
    Error,
    policy::disk_health::{Access, Call, DiskHealth, LATE_WRITE},
    sys::{self, Lock, pool::ThreadPool},
};

const READERS: usize = 16;
/// A dataset's writes go one at a time.
const WRITERS: usize = 4;
const QUEUED: usize = 4096;
const QUEUED_HINTS: usize = 256;
const LOOK_AGAIN: Duration = Duration::from_millis(100);

pub(crate) struct Watchdog {
    folder: PathBuf,
    health: Mutex<DiskHealth>,
    /// In nanoseconds, so that a hit takes no lock. `u64::MAX` while no read is under way.
    read_late_at: AtomicU64,
    readers: ThreadPool,
    writers: ThreadPool,
    signals: ThreadPool,
    hints: ThreadPool,
    warning: Once,
}

/// A call of the disk, until this is dropped.
pub(super) struct Watched<'a>(&'a Watchdog, Access, Call);

impl Watchdog {
    pub(super) fn new(folder: &Path) -> Arc<Self> {
        Arc::new(Self {
            folder: folder.to_owned(),
            health: Mutex::default(),
            read_late_at: AtomicU64::new(u64::MAX),
            readers: ThreadPool::new(READERS).with_queue(QUEUED),
            writers: ThreadPool::new(WRITERS).with_queue(QUEUED),
            signals: ThreadPool::new(1),
            hints: ThreadPool::new(1).with_queue(QUEUED_HINTS),
            warning: Once::new(),
        })
    }

    /// Whether a read is late, so that the disk is to be left alone.
    pub fn is_stalled(&self) -> bool {
        let late_at = self.read_late_at.load(Ordering::Relaxed);
        self.noting(late_at != u64::MAX && sys::now() >= Duration::from_nanos(late_at))
    }

    pub fn drops_writes(&self) -> bool {
        let drops = self.health.locked().drops_writes(sys::now());
        self.noting(drops) || self.is_stalled()
    }

    pub fn error(&self) -> Error {
        unusable(format_args!(
            "the disk of the cache folder {} is slow or hangs",
            self.folder.display()
        ))
    }

    /// Reads about so many `bytes`. `None` if the disk stalls first; a job that has begun goes on.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: u64,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let watchdog = self.clone();
        let read = self.readers.run(move |_| {
            let _watched = watchdog.watch(Access::Read, bytes);
            Ok(job())
        });
        tokio::select! {
            biased;
            () = until(|| self.is_stalled()) => None,
            read = read => read.ok(),
        }
    }

    /// Returns when the job is done or, unless it `must_wait`, when writes are dropped. A job that
    /// has not begun by then is run on this thread, where it has to ask whether to write.
    pub async fn write(self: &Arc<Self>, must_wait: bool, job: impl FnOnce() + Send + 'static) {
        let (job, began) = (Arc::new(Mutex::new(Some(job))), sys::now());
        let queued = job.clone();
        let written = self.writers.run(move |_| {
            run(&queued);
            Ok(())
        });
        let is_dropped = || {
            if sys::now() >= began + LATE_WRITE && job.locked().is_some() {
                self.health.locked().fell_behind(sys::now());
            }
            self.drops_writes()
        };
        tokio::select! {
            biased;
            () = until(is_dropped), if !must_wait => {}
            _ = written => {}
        }
        run(&job);
    }

    pub async fn recovered(&self) {
        until(|| !self.is_stalled()).await;
    }

    /// Makes a small write that may as well not happen.
    pub(super) fn write_unawaited(&self, job: impl FnOnce() + Send + 'static) {
        self.signals.detach(job);
    }

    /// Tells the disk what will be read, which may block and may as well not happen.
    pub fn hint(&self, job: impl FnOnce() + Send + 'static) {
        self.hints.detach(job);
    }

    pub(super) fn watch(&self, access: Access, bytes: u64) -> Watched<'_> {
        Watched(self, access, self.update(|health| health.begin(access, bytes, sys::now())))
    }

    /// Times the write of one sample.
    pub(super) fn timed<T>(&self, bytes: u64, write: impl FnOnce() -> T) -> T {
        let began = sys::now();
        let (written, now) = (write(), sys::now());
        self.health.locked().wrote(bytes, now - began, now);
        written
    }

    fn update<T>(&self, change: impl FnOnce(&mut DiskHealth) -> T) -> T {
        let mut health = self.health.locked();
        let result = change(&mut health);
        let late_at = health.late_at(Access::Read).map_or(u64::MAX, |at| at.as_nanos() as u64);
        self.read_late_at.store(late_at, Ordering::Relaxed);
        result
    }

    fn noting(&self, is_slow: bool) -> bool {
        if is_slow {
            let warn =
                || tracing::warn!("{}; samples are read from the store meanwhile", self.error());
            self.warning.call_once(warn);
        }
        is_slow
    }
}

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        self.0.update(|health| health.end(self.1, self.2));
    }
}

/// Unless another thread has taken it.
fn run(job: &Mutex<Option<impl FnOnce()>>) {
    let taken = job.locked().take();
    taken.into_iter().for_each(|job| job());
}

async fn until(holds: impl Fn() -> bool) {
    while !holds()
        && let Ok(pause) = sys::sleep(LOOK_AGAIN)
    {
        pause.await;
    }
}
