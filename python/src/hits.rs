//! Reads a batch's hits from the cache straight into Python's own bytes.

use std::mem::MaybeUninit;

use pyo3::{
    ffi,
    prelude::*,
    types::{PyBytes, PyDict},
};
use tailcut::{Dataset, internal};

use crate::values::plain_dict;

/// Each sample that is cached and is just its bytes.
pub fn read<'py>(
    py: Python<'py>,
    data: &Dataset,
    indices: &[u64],
) -> PyResult<Vec<Option<Bound<'py, PyDict>>>> {
    let hits = py.detach(|| internal::plain_hits(data, indices));
    let mut targets: Vec<_> =
        hits.iter().map(|hit| UninitBytes::new(py, hit.as_ref()?.size())).collect();
    let buffers: Vec<_> =
        targets.iter_mut().map(|target| Some(target.as_mut()?.buffer())).collect();
    let filled: Vec<bool> = py.detach(|| {
        (hits.iter().zip(buffers))
            .map(|(hit, buffer)| hit.as_ref().zip(buffer).is_some_and(|(h, to)| h.read_into(to)))
            .collect()
    });
    (indices.iter().zip(&hits).zip(targets).zip(filled))
        .map(|(((&index, hit), target), filled)| match (hit, target) {
            (Some(hit), Some(target)) if filled => {
                plain_dict(py, index, &hit.key(), target.bytes).map(Some)
            }
            _ => Ok(None),
        })
        .collect()
}

/// A `bytes` that is yet to be filled, and that no Python code has seen.
struct UninitBytes<'py> {
    bytes: Bound<'py, PyBytes>,
    len: usize,
}

impl<'py> UninitBytes<'py> {
    /// `None` without memory for it, as when a damaged table claims gigabytes.
    fn new(py: Python<'py>, len: usize) -> Option<Self> {
        // SAFETY: the GIL is held. Given no string, the call returns a new reference to a `bytes`
        // with its contents unset, or null with an exception, which is taken here.
        let bytes = unsafe {
            let made = ffi::PyBytes_FromStringAndSize(std::ptr::null(), len.try_into().ok()?);
            Bound::from_owned_ptr_or_err(py, made).ok()?.cast_into_unchecked()
        };
        Some(Self { bytes, len })
    }

    fn buffer(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the object has `len` bytes, which stay where they are while it lives. Only the
        // empty one is shared, and the collector does not look into `bytes`.
        unsafe {
            std::slice::from_raw_parts_mut(
                ffi::PyBytes_AsString(self.bytes.as_ptr()).cast(),
                self.len,
            )
        }
    }
}
