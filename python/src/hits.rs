//! Reads a batch's hits from the cache straight into Python's own bytes.

use pyo3::{prelude::*, types::PyDict};
use tailcut::{Dataset, internal};

use crate::{uninit::Uninit, values::plain_dict};

/// Each sample that is cached and is just its bytes.
pub fn read<'py>(
    py: Python<'py>,
    data: &Dataset,
    indices: &[u64],
) -> PyResult<Vec<Option<Bound<'py, PyDict>>>> {
    let hits = py.detach(|| internal::plain_hits(data, indices));
    // There may be no memory for one, as when a damaged table claims gigabytes.
    let mut targets: Vec<_> =
        hits.iter().map(|hit| Uninit::bytes(py, hit.as_ref()?.size()).ok()).collect();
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
                plain_dict(py, index, &hit.key(), target.object).map(Some)
            }
            _ => Ok(None),
        })
        .collect()
}
