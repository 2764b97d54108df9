//! Waits without the GIL, and without going deaf to Ctrl-C.

use std::{
    cell::Cell,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use crate::{errors::OrRaise, warnings};

/// How often a wait stops to let Python handle signals.
const TICK: Duration = Duration::from_millis(50);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static WAKER: Waker = Arc::new(Unpark(thread::current())).into();
    /// What a signal handler raised during a wait inside the crate.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// If a signal handler raises, the future is dropped, which cancels its reads.
pub fn wait<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = tailcut::Result<T>> + Send,
) -> PyResult<T> {
    let mut future = pin!(future);
    loop {
        let polled = py.detach(|| {
            let mut until = None;
            loop {
                if let Poll::Ready(result) =
                    WAKER.with(|waker| future.as_mut().poll(&mut Context::from_waker(waker)))
                {
                    return Some(result);
                }
                let now = Instant::now();
                thread::park_timeout(until.get_or_insert(now + TICK).checked_duration_since(now)?);
            }
        });
        warnings::log(py)?;
        match polled {
            Some(result) => return result.or_raise(),
            None => py.check_signals()?,
        }
    }
}

/// Runs a blocking call of the crate, whose waits ask [`is_interrupted`] at every tick.
pub fn run_blocking<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tailcut::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(work);
    RAISED.take().map_or_else(|| warnings::log(py), Err)?;
    result.or_raise()
}

pub fn is_interrupted() -> bool {
    let handled = Python::try_attach(|py| warnings::log(py).and_then(|()| py.check_signals()));
    let Some(Err(error)) = handled else { return false };
    RAISED.set(Some(error));
    true
}
