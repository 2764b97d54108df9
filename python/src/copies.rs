//! Copies the next batch's large values into Python's `bytes` while the training has its step.

use std::{
    collections::HashMap,
    mem::MaybeUninit,
    sync::{Arc, Mutex},
    time::Duration,
};

use pyo3::{prelude::*, types::PyBytes};
use tailcut::{
    Bytes, Sample, Value,
    internal::{Lock, runtime},
};

use crate::uninit::Uninit;

/// Smaller values take about as long to hand to another thread as to copy, and so do smaller batches.
const LEAST_VALUE: usize = 16 << 10;
const LEAST_BATCH: usize = 512 << 10;
/// A thread that started at once would take the core from the training's.
const PAUSE: Duration = Duration::from_millis(1);

/// For one batch, by the address and length of what is copied.
#[derive(Default)]
pub struct Copies(HashMap<(usize, usize), EarlyCopy>);

struct EarlyCopy {
    /// Nobody else has it, and it is unset until `job` is done.
    object: Py<PyAny>,
    job: Arc<Job>,
    /// Keeps its address from being another value's.
    _from: Bytes,
}

/// Done by whichever thread comes to it first.
struct Job(Mutex<Option<(Bytes, Target)>>);

struct Target(*mut MaybeUninit<u8>);

// SAFETY: only the thread that holds the job's lock uses the pointer.
unsafe impl Send for Target {}

impl Copies {
    pub fn are_worthwhile(batch: &[Sample]) -> bool {
        large_values(batch).map(Bytes::len).sum::<usize>() >= LEAST_BATCH
    }

    pub fn start(py: Python<'_>, batch: &[Sample]) -> Self {
        let copy = |from: &Bytes| {
            let mut bytes = Uninit::bytes(py, from.len()).ok()?;
            let job = Job(Mutex::new(Some((from.clone(), Target(bytes.buffer().as_mut_ptr())))));
            let (object, job) = (bytes.object.unbind(), Arc::new(job));
            Some((place(from), EarlyCopy { object, job, _from: from.clone() }))
        };
        let copies = Self(large_values(batch).filter_map(copy).collect());
        let jobs: Vec<_> = copies.0.values().map(|copy| copy.job.clone()).collect();
        if let Ok(runtime) = runtime() {
            runtime.spawn(async move {
                tokio::time::sleep(PAUSE).await;
                runtime.spawn_blocking(move || jobs.iter().for_each(|job| job.finish()));
            });
        }
        copies
    }

    /// These bytes as Python's, copied now if they have not been.
    pub fn take<'py>(&mut self, py: Python<'py>, bytes: &Bytes) -> Bound<'py, PyAny> {
        let Some(copy) = self.0.remove(&place(bytes)) else {
            return PyBytes::new(py, bytes).into_any();
        };
        copy.job.finish();
        copy.object.bind(py).clone()
    }
}

impl Job {
    fn finish(&self) {
        let mut job = self.0.locked();
        if let Some((from, Target(to))) = job.take() {
            // SAFETY: `to` has as many bytes, which nothing else reads or writes. The object is not
            // freed before the job is taken, under this lock.
            unsafe { to.cast::<u8>().copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        }
    }
}

impl Drop for EarlyCopy {
    fn drop(&mut self) {
        self.job.0.locked().take();
    }
}

fn large_values(batch: &[Sample]) -> impl Iterator<Item = &Bytes> {
    batch.iter().flat_map(Sample::values).filter_map(|(_, value)| match value {
        Value::Bytes(bytes) if bytes.len() >= LEAST_VALUE => Some(bytes),
        _ => None,
    })
}

fn place(bytes: &Bytes) -> (usize, usize) {
    (bytes.as_ptr().addr(), bytes.len())
}
