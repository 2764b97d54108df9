//! A loader's batches, as lists of dicts or as one array.

use std::{future::poll_fn, pin::pin, sync::Mutex};

use pyo3::{
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyDict, PyList},
};
use tailcut::{Sample, Value, internal::Lock};

use crate::{
    copies::Copies,
    process::ProcessBound,
    uninit::Uninit,
    values::{to_dict_with, with_names},
    waiting::wait,
};

/// From here on a batch is copied without the GIL.
const LARGE: usize = 1 << 18;

#[pyclass(frozen, module = "tailcut._native")]
pub struct Batches {
    batches: ProcessBound<Mutex<tailcut::Batches>>,
    copies: ProcessBound<Mutex<Copies>>,
}

impl Batches {
    pub fn new(batches: tailcut::Batches) -> Self {
        let (batches, copies) = (Mutex::new(batches), Mutex::default());
        Self { batches: ProcessBound::new(batches), copies: ProcessBound::new(copies) }
    }
}

#[pymethods]
impl Batches {
    /// The next batch, or `None` at the end. It is a list, unless it may be `stacked` and its
    /// samples are arrays of one type and shape. `sources` are what `__source__` is to say.
    fn next<'py>(
        &self,
        sources: &Bound<'py, PyList>,
        stacked: bool,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, batches) = (sources.py(), self.batches.get()?);
        let next =
            poll_fn(|context| pin!(batches.locked().next()).poll(context).map(Option::transpose));
        let Some(batch) = wait(py, next)? else { return Ok(None) };
        let mut copies = std::mem::take(&mut *self.copies.get()?.locked());
        let rows = stack(py, &batch)?;
        if stacked && rows.is_some() {
            return Ok(rows);
        }
        let dict = |(nth, sample): (usize, &Sample)| {
            let dict = match &rows {
                None => to_dict_with(py, sample, |bytes| copies.take(py, bytes))?,
                Some(rows) => {
                    let dict = PyDict::new(py);
                    dict.set_item(intern!(py, "data"), rows.get_item(nth)?)?;
                    with_names(dict, sample)?
                }
            };
            if let Some(source) = sample.source_number() {
                dict.set_item(intern!(py, "__source__"), sources.get_item(source)?)?;
            }
            Ok(dict)
        };
        let dicts = batch.iter().enumerate().map(dict).collect::<PyResult<Vec<_>>>()?;
        if Copies::are_worthwhile(&batch) {
            let upcoming = py.detach(|| batches.locked().upcoming());
            *self.copies.get()?.locked() = Copies::start(py, &upcoming);
        }
        Ok(Some(PyList::new(py, dicts)?.into_any()))
    }

    /// Of the last batch.
    fn items(&self) -> PyResult<Vec<u64>> {
        Ok(self.batches.get()?.locked().items().to_vec())
    }
}

/// One array with a row for each sample, if each is nothing but an array of one type and shape.
fn stack<'py>(py: Python<'py>, batch: &[Sample]) -> PyResult<Option<Bound<'py, PyAny>>> {
    let Some(first @ (dtype, shape, size @ 1..)) = batch.first().and_then(only_array) else {
        return Ok(None);
    };
    if !batch.iter().all(|sample| only_array(sample) == Some(first)) {
        return Ok(None);
    }
    let mut rows = Uninit::bytearray(py, size * batch.len())?;
    let buffer = rows.buffer();
    let mut copy = || {
        for (row, sample) in buffer.chunks_exact_mut(size).zip(batch) {
            // SAFETY: the sample has `size` bytes, as the row does, which nothing else borrows.
            unsafe {
                row.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(sample.data().as_ptr(), size)
            };
        }
    };
    if size * batch.len() < LARGE {
        copy()
    } else {
        py.detach(copy)
    }
    let shape = [&[batch.len() as u64], shape].concat();
    static NDARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    NDARRAY.import(py, "numpy", "ndarray")?.call1((shape, dtype, rows.object)).map(Some)
}

/// Its type, its shape and its bytes' count.
fn only_array(sample: &Sample) -> Option<(&str, &[u64], usize)> {
    let mut values = sample.values();
    match (values.next()?, values.next()) {
        (("data", Value::Array { dtype, shape, data }), None) => Some((dtype, shape, data.len())),
        _ => None,
    }
}
