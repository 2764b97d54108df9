//! Waits without the GIL, and lets Python handle Ctrl-C meanwhile.

use std::{
    cell::Cell,
    pin::pin,
    task::{Context, Poll, Waker},
};

use pyo3::prelude::*;
use tailcut::internal;

use crate::{errors::exception, warnings};

thread_local! {
    /// What a signal handler raised during the wait.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// If a signal handler raises, the future is dropped, which cancels its reads.
pub fn wait<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = tailcut::Result<T>> + Send,
) -> PyResult<T> {
    let mut future = pin!(future);
    // A hit is ready at once, and should not pay for a waker.
    run_blocking(py, || match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => internal::wait_for(future),
    })
}

/// Runs a blocking call of the crate, whose waits ask [`is_interrupted`].
pub fn run_blocking<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tailcut::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(work);
    RAISED.take().map_or_else(|| warnings::log(py), Err)?;
    result.map_err(exception)
}

pub fn is_interrupted() -> bool {
    let handled = Python::try_attach(|py| warnings::log(py).and_then(|()| py.check_signals()));
    let Some(Err(error)) = handled else { return false };
    RAISED.set(Some(error));
    true
}
