//! The runtime, locks and limits that every room above `format` shares.

use std::{
    future::Future,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicPtr, AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::{runtime::Runtime, task::JoinHandle};

use crate::{Error, ErrorKind, Result};

const MAX_WORKERS: usize = 4;
/// For the local disk and for name lookups.
const MAX_BLOCKING: usize = 16;

pub(crate) trait Lock<T> {
    /// A panic in another thread, say in a user's source, does not spread through the lock.
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Lock<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// This process's id, without a system call each time.
pub fn process_id() -> u32 {
    static KNOWN: AtomicU32 = AtomicU32::new(0);
    unsafe extern "C" fn forget() {
        KNOWN.store(0, Ordering::Relaxed);
    }
    if let known @ 1.. = KNOWN.load(Ordering::Acquire) {
        return known;
    }
    let id = std::process::id();
    // SAFETY: the handler only stores to an atomic, which a forked child may do.
    if unsafe { libc::pthread_atfork(None, None, Some(forget)) } == 0 {
        KNOWN.store(id, Ordering::Release);
    }
    id
}

/// The runtime on which reads run, whatever the caller's threads are doing.
///
/// There is one for each process, so a forked child, which has none of its parent's threads, makes
/// its own. It is never shut down, so a read that is stuck cannot hold up the exit.
pub(crate) fn runtime() -> Result<&'static Runtime> {
    static CURRENT: AtomicPtr<(u32, Runtime)> = AtomicPtr::new(std::ptr::null_mut());
    loop {
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: the pointer is null or comes from a box that is never freed.
        let known = unsafe { current.as_ref() };
        if let Some((_, runtime)) = known.filter(|(process, _)| *process == process_id()) {
            return Ok(runtime);
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(
                std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS),
            )
            .max_blocking_threads(MAX_BLOCKING)
            .thread_name("tailcut")
            .enable_all()
            .build()
            .map_err(|error| Error::io("cannot start tailcut's threads", &error))?;
        let made = Box::into_raw(Box::new((process_id(), runtime)));
        if CURRENT.compare_exchange(current, made, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: `made` comes from the box above, and no other thread has seen it.
            unsafe { Box::from_raw(made) }.1.shutdown_background();
        }
    }
}

/// A task that ends when its handle is dropped.
pub(crate) struct Task<T>(pub JoinHandle<T>);

impl<T> Task<T> {
    pub async fn join(mut self) -> Result<T> {
        (&mut self.0).await.map_err(|error| {
            Error::new(ErrorKind::Io, format_args!("a task of tailcut's failed: {error}"))
        })
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Runs `work` on tailcut's runtime, so that the caller needs none.
pub(crate) async fn spawn<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    Task(runtime()?.spawn(work)).join().await?
}

/// Runs `work`, which waits for the local disk or the folder's owner, off the caller's thread.
pub(crate) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    Task(runtime()?.spawn_blocking(work)).join().await
}

/// The clock that `policy` is handed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Duration {
        self.0.elapsed()
    }

    pub fn instant(self, time: Duration) -> tokio::time::Instant {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        (self.0 + time.min(CENTURY)).into()
    }
}

/// How many files and sockets this process may have open.
pub(crate) fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// glibc keeps freed memory in an arena for each thread, and as threads come and go the arenas
/// grow for a long time although no more is in use.
pub(crate) fn give_memory_back() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has buffers of 1 MiB or more go back to the system when they are freed, where the arenas would
/// keep as much again as is in use. It holds for the whole process, so only the command calls it.
pub fn free_large_buffers_at_once() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own lock, and changes only where later blocks come from.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// Waits for one of tailcut's own futures on this thread.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    // Inside a task of some Tokio runtime, its budget would run out and never be renewed.
    futures::executor::block_on(tokio::task::unconstrained(future))
}
