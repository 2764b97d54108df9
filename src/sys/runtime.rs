//! The async runtime, and the clock that `policy` is handed.

use std::{
    cell::Cell,
    future::Future,
    sync::{LazyLock, OnceLock, RwLock},
    thread,
    time::{Duration, Instant, SystemTime},
};

use tokio::{runtime::Runtime, task::JoinHandle};

use super::process::PerProcess;
use crate::{Error, ErrorKind, Result};

const MAX_WORKERS: usize = 4;
/// For the local disk and for name lookups.
const MAX_BLOCKING: usize = 16;
/// What an epoch cannot do without, beside the workers: for the disk, the engine and the folder's owner.
const OTHER_THREADS: usize = 14;

thread_local! {
    /// Whether this thread belongs to the runtime.
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// The runtime on which reads run, whatever the caller's threads are doing.
///
/// There is one for each process, so a forked child, which has none of its parent's threads, makes
/// its own. It is never shut down, so a read that is stuck cannot hold up the exit.
pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: PerProcess<OnceLock<Runtime>> = PerProcess::new();
    loop {
        if let Some(runtime) = RUNTIME.get().get() {
            return Ok(runtime);
        }
        let workers = cores().min(MAX_WORKERS);
        check_threads(workers + OTHER_THREADS)?;
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(workers)
            .max_blocking_threads(MAX_BLOCKING)
            .thread_name("tailcut")
            .on_thread_start(|| IS_OURS.set(true))
            .enable_all()
            .build()
            .map_err(|error| Error::io("cannot start tailcut's threads", &error))?;
        if let Err(surplus) = RUNTIME.get().set(runtime) {
            surplus.shutdown_background();
        }
    }
}

/// How many threads this process can run at once.
pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Tokio and sled panic, or wait for good, when they cannot start a thread.
fn check_threads(count: usize) -> Result<()> {
    let gate = RwLock::new(());
    let started = thread::scope(|scope| {
        let _closed = gate.write();
        let start = |_| {
            thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, || drop(gate.read()))
        };
        (0..count).map(start).try_for_each(|thread| thread.map(drop))
    });
    started.map_err(|cause| {
        Error::invalid(format_args!(
            "tailcut needs {count} threads, and cannot start them: {cause}; raise \"ulimit -u\", or the container's limit on processes"
        ))
    })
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

/// The same for code that cannot await, such as a destructor: if this thread is one of the async
/// workers, another takes its tasks over meanwhile.
pub(crate) fn may_block<T>(work: impl FnOnce() -> T) -> T {
    if IS_OURS.get() { tokio::task::block_in_place(work) } else { work() }
}

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The time as `policy` takes it. All of a process shares this clock.
pub(crate) fn now() -> Duration {
    ORIGIN.elapsed()
}

/// The time as all processes of a node have it, and files keep it.
pub(crate) fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// Call this on tailcut's runtime.
pub(crate) fn sleep_until(time: Duration) -> tokio::time::Sleep {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    tokio::time::sleep_until((*ORIGIN + time.min(CENTURY)).into())
}

/// The same under any executor.
pub(crate) fn sleep(time: Duration) -> Result<tokio::time::Sleep> {
    let _timers = runtime()?.enter();
    Ok(sleep_until(now().saturating_add(time)))
}

/// Waits for one of tailcut's own futures on this thread.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    // Inside a task of some Tokio runtime, its budget would run out and never be renewed.
    futures::executor::block_on(tokio::task::unconstrained(future))
}
