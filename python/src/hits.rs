//! Reads a batch's hits from the cache straight into Python's own bytes.

use pyo3::{prelude::*, types::PyDict};
use tailcut::{
    Dataset,
    internal::{self, Hit},
};

use crate::{uninit::Uninit, values::plain_dict};

/// A worker gets its next batch to read just as the node's ranks wake from a step. If cores are few,
/// a rank would wait for the whole of that, so the worker lets others run after so many bytes.
const YIELD_EVERY: usize = 256 << 10;

/// Each sample that is cached and is just its bytes.
pub fn read<'py>(
    py: Python<'py>,
    data: &Dataset,
    indices: &[u64],
    in_a_worker: bool,
) -> PyResult<Vec<Option<Bound<'py, PyDict>>>> {
    let hits = py.detach(|| internal::plain_hits(data, indices));
    // There may be no memory for one, as when a damaged table claims gigabytes.
    let mut targets: Vec<_> =
        hits.iter().map(|hit| Uninit::bytes(py, hit.as_ref()?.size()).ok()).collect();
    let buffers: Vec<_> =
        targets.iter_mut().map(|target| Some(target.as_mut()?.buffer())).collect();
    let mut since_yield = 0;
    let mut fill = |(hit, buffer): (&Hit<'_>, &mut [_])| {
        since_yield += buffer.len();
        if in_a_worker && since_yield >= YIELD_EVERY {
            since_yield = 0;
            std::thread::yield_now();
        }
        hit.read_into(buffer)
    };
    let filled: Vec<bool> = py.detach(|| {
        (hits.iter().zip(buffers))
            .map(|(hit, buffer)| hit.as_ref().zip(buffer).is_some_and(&mut fill))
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
