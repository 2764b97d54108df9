//! A sample as a file.

use pyo3::{prelude::*, types::PyBytes};
use tailcut::internal::OpenFile;

use crate::{process::ProcessBound, waiting::wait};

#[pyclass(frozen, module = "tailcut._native")]
pub struct File {
    #[pyo3(get)]
    size: u64,
    file: ProcessBound<futures::lock::Mutex<OpenFile>>,
}

impl File {
    pub fn new(file: OpenFile) -> Self {
        Self { size: file.size(), file: ProcessBound::new(file.into()) }
    }
}

#[pymethods]
impl File {
    /// Up to `count` bytes, and none only at the end.
    fn read_at<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        count: u64,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let file = self.file.get()?;
        let pieces = wait(py, async { file.lock().await.read_at(offset, count).await })?;
        PyBytes::new_with(py, pieces.iter().map(|piece| piece.len()).sum(), |mut rest| {
            pieces.iter().try_for_each(|piece| Ok(std::io::Write::write_all(&mut rest, piece)?))
        })
    }
}
