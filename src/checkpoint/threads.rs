//! Bridges between the threads that write files and the runtime that talks to the store.

use std::{
    pin::pin,
    sync::OnceLock,
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use crate::{Error, ErrorKind, Result, sys::runtime};

pub(super) const TICK: Duration = Duration::from_millis(50);

/// Asked on a waiting thread, every tick, whether to give up. Python looks for Ctrl-C in it.
pub static INTERRUPT: OnceLock<fn() -> bool> = OnceLock::new();

/// Waits on this thread, which may be inside any executor, as a destructor's may.
pub fn wait_for<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let _inside = runtime()?.enter();
    let parker = parking::Parker::new();
    let waker = Waker::from(parker.unparker());
    let (mut work, mut asked) = (pin!(tokio::task::unconstrained(work)), Instant::now());
    loop {
        if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        parker.park_timeout(TICK);
        if asked.elapsed() >= TICK {
            asked = Instant::now();
            if INTERRUPT.get().is_some_and(|interrupt| interrupt()) {
                return Err(Error::new(ErrorKind::Io, "the save was interrupted"));
            }
        }
    }
}

/// Runs `work` on a thread of its own. It may wait for uploads, which need the runtime's pool.
pub(super) async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (answer, answered) = tokio::sync::oneshot::channel();
    (thread::Builder::new().name("tailcut-save".into()))
        .spawn(move || drop(answer.send(work())))
        .map_err(|error| Error::io("cannot start a thread for the save", &error))?;
    answered.await.map_err(|_| Error::new(ErrorKind::Io, "the thread of the save failed"))?
}

/// Asks up to `tries` times, with a pause after each `None`.
pub(super) fn poll<T>(
    tries: u32,
    pause: Duration,
    mut ask: impl FnMut() -> Option<T>,
) -> Option<T> {
    (0..tries).find_map(|_| ask().ok_or_else(|| thread::sleep(pause)).ok())
}
