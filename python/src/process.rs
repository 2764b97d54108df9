//! Keeps what belongs to one process from being used, or dropped, in a forked child.

use std::mem::ManuallyDrop;

use pyo3::{exceptions::PyRuntimeError, prelude::*};
use tailcut::internal::process_id;

/// A child has none of its parent's threads, and any lock may have been held at the fork. Dropping
/// its copy would also seal the parent's segments.
pub struct ProcessBound<T> {
    value: ManuallyDrop<T>,
    process: u32,
}

impl<T> ProcessBound<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: process_id() }
    }

    pub fn get(&self) -> PyResult<&T> {
        if self.process != process_id() {
            return Err(PyRuntimeError::new_err(
                "this was made before the process forked; make a new one",
            ));
        }
        Ok(&self.value)
    }

    /// For the parts that are plain memory, which a child may read.
    pub fn inherited(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.process == process_id() {
            // SAFETY: the value is dropped here alone, and not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
