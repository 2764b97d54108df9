//! Threads for system calls that may never return.
//!
//! Tokio's blocking pool waits for its threads at shutdown, so one stuck `read` would keep the
//! process alive. These threads are never joined.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::Duration,
};

use tokio::sync::{Semaphore, oneshot};

use crate::{Error, ErrorKind, Result, sys::Lock};

/// Long enough to span the pause between two batches.
const IDLE: Duration = Duration::from_secs(5);

/// Tells a job whether its caller has stopped waiting for it.
pub(crate) type Abandoned<'a> = &'a dyn Fn() -> bool;

type Job = Box<dyn FnOnce() + Send>;

/// A bounded pool whose threads start on demand and end when idle.
pub(crate) struct ThreadPool {
    shared: Arc<Workers>,
    /// Held from the queue to the job's end, so the queue is bounded too.
    permits: Arc<Semaphore>,
    ceiling: usize,
    process: u32,
}

#[derive(Default)]
struct Workers {
    state: Mutex<WorkQueue>,
    wake: Condvar,
}

#[derive(Default)]
struct WorkQueue {
    queue: VecDeque<Job>,
    threads: usize,
    idle: usize,
    closed: bool,
}

impl ThreadPool {
    pub(crate) fn new(ceiling: usize) -> Self {
        let ceiling = ceiling.clamp(1, Semaphore::MAX_PERMITS);
        Self {
            shared: Arc::default(),
            permits: Arc::new(Semaphore::new(ceiling)),
            ceiling,
            process: std::process::id(),
        }
    }

    /// Lets so many jobs wait for a thread, which then goes from one to the next by itself.
    pub(crate) fn with_queue(self, jobs: usize) -> Self {
        self.permits.add_permits(jobs);
        self
    }

    /// Runs `job` unless this future is dropped first.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(Abandoned<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lost = || Error::new(ErrorKind::Io, "a reader thread ended without an answer");
        let permit = self.permits.clone().acquire_owned().await.map_err(|_| lost())?;
        let (answer, answered) = oneshot::channel();
        self.submit(Box::new(move || {
            let _permit = permit;
            if !answer.is_closed() {
                let result = job(&|| answer.is_closed());
                let _ = answer.send(result);
            }
        }))?;
        answered.await.map_err(|_| lost())?
    }

    /// Runs `job` with nobody waiting for it. It is dropped if every thread is stuck.
    pub(crate) fn detach(&self, job: impl FnOnce() + Send + 'static) {
        if self.process == std::process::id()
            && let Ok(permit) = self.permits.clone().try_acquire_owned()
        {
            let _ = self.submit(Box::new(move || {
                let _permit = permit;
                job();
            }));
        }
    }

    fn submit(&self, job: Job) -> Result<()> {
        let mut state = self.shared.state.locked();
        if state.queue.len() >= state.idle && state.threads < self.ceiling {
            let shared = self.shared.clone();
            let thread = std::thread::Builder::new().name("tailcut-read".into());
            match thread.spawn(move || shared.work()) {
                Ok(_) => state.threads += 1,
                Err(cause) if state.threads == 0 => {
                    return Err(Error::new(
                        ErrorKind::Unavailable,
                        format_args!("cannot start a reader thread: {cause}; raise \"ulimit -u\""),
                    ));
                }
                // The threads that exist will come to it.
                Err(_) => {}
            }
        }
        state.queue.push_back(job);
        drop(state);
        self.shared.wake.notify_one();
        Ok(())
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        // A forked child has none of the threads, and one of them may have held the lock.
        if self.process == std::process::id() {
            self.shared.state.locked().closed = true;
            self.shared.wake.notify_all();
        }
    }
}

impl Workers {
    fn work(&self) {
        loop {
            let mut state = self.state.locked();
            state.idle += 1;
            let (mut state, _) = self
                .wake
                .wait_timeout_while(state, IDLE, |state| state.queue.is_empty() && !state.closed)
                .unwrap_or_else(PoisonError::into_inner);
            state.idle -= 1;
            let Some(job) = state.queue.pop_front() else {
                state.threads -= 1;
                return;
            };
            drop(state);
            // The caller hears of a panic through its dropped channel; the count must stay true.
            let _ = catch_unwind(AssertUnwindSafe(job));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::HashSet,
        sync::{
            atomic::{AtomicBool, Ordering},
            mpsc,
        },
        thread,
    };

    use futures::{FutureExt, future::try_join_all};

    use super::*;

    #[tokio::test]
    async fn no_more_threads_run_than_the_ceiling() {
        let pool = ThreadPool::new(3);
        let jobs = (0..200).map(|_| pool.run(|_| Ok(thread::current().id())));
        let threads: HashSet<_> = try_join_all(jobs).await.unwrap().into_iter().collect();
        assert!(threads.len() <= 3);
    }

    #[tokio::test]
    async fn a_job_dropped_before_it_began_is_skipped() {
        let pool = ThreadPool::new(1);
        let (release, stuck) = mpsc::channel::<()>();
        pool.submit(Box::new(move || stuck.recv().unwrap())).unwrap();
        let ran = Arc::new(AtomicBool::new(false));
        let flag = ran.clone();
        let dropped = pool.run(move |_| Ok(flag.swap(true, Ordering::SeqCst))).now_or_never();
        assert!(dropped.is_none());
        release.send(()).unwrap();
        pool.run(|_| Ok(())).await.unwrap();
        assert!(!ran.load(Ordering::SeqCst));
    }

    #[tokio::test]
    async fn a_stuck_job_holds_up_neither_others_nor_the_drop() {
        let pool = ThreadPool::new(2);
        let (release, stuck) = mpsc::channel::<()>();
        pool.submit(Box::new(move || stuck.recv().unwrap())).unwrap();
        assert_eq!(pool.run(|_| Ok(7)).await.unwrap(), 7);
        let shared = Arc::downgrade(&pool.shared);
        drop(pool);
        release.send(()).unwrap();
        for _ in 0..6000 {
            if shared.strong_count() > 0 {
                thread::sleep(Duration::from_millis(10));
            }
        }
        assert_eq!(shared.strong_count(), 0, "threads outlived the pool");
    }
}
