//! A pass of a sampler, a batch of indices at a time.

use std::{
    future::poll_fn,
    sync::Mutex,
    task::{Context, Poll, Waker, ready},
};

use pyo3::prelude::*;
use tailcut::internal::{self, Lock};

use crate::{errors::exception, process::ProcessBound, waiting::wait};

#[pyclass(frozen, module = "tailcut._native")]
pub struct Indices(ProcessBound<Mutex<Pass>>);

struct Pass {
    indices: internal::Indices,
    /// The next batch as far as it is drawn, or why there is none.
    batch: tailcut::Result<Vec<u64>>,
}

impl Pass {
    fn poll_batch(&mut self, context: &mut Context<'_>, count: usize) -> Poll<()> {
        while let Ok(batch) = &mut self.batch
            && batch.len() < count
        {
            match ready!(self.indices.poll_next(context)) {
                Ok(Some(item)) => batch.push(item),
                Ok(None) => break,
                Err(error) => self.batch = Err(error),
            }
        }
        Poll::Ready(())
    }
}

impl Indices {
    pub fn new(indices: internal::Indices) -> Self {
        Self(ProcessBound::new(Mutex::new(Pass { indices, batch: Ok(Vec::new()) })))
    }
}

#[pymethods]
impl Indices {
    /// The next `count` items, and fewer only at the end.
    fn take(&self, py: Python<'_>, count: usize) -> PyResult<Vec<u64>> {
        let pass = self.0.get()?;
        let take = poll_fn(|context| {
            let mut pass = pass.locked();
            ready!(pass.poll_batch(context, count));
            Poll::Ready(std::mem::replace(&mut pass.batch, Ok(Vec::new())))
        });
        wait(py, take)
    }

    /// Whether `take` would return at once.
    fn is_ready(&self, py: Python<'_>, count: usize) -> PyResult<bool> {
        let pass = self.0.get()?;
        Ok(py.detach(|| {
            let mut pass = pass.locked();
            let batch = pass.poll_batch(&mut Context::from_waker(Waker::noop()), count);
            pass.indices.stop_waiting();
            batch.is_ready()
        }))
    }

    /// The state after `consumed` of the items yielded, and whether that ends the epoch.
    fn state(&self, consumed: u64) -> PyResult<(String, bool)> {
        let state = self.0.get()?.locked().indices.state_at(consumed);
        state.map(|(state, finished)| (state.to_json(), finished)).map_err(exception)
    }

    /// Cancels the reads ahead. States can still be asked for.
    fn stop(&self) {
        if let Ok(pass) = self.0.get() {
            pass.locked().indices.stop();
        }
    }
}
