//! A mixture's sources and weights.

use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{dataset::Dataset, errors::exception, options::unpack, process::ProcessBound};

#[pyclass(frozen, module = "tailcut._native")]
pub struct Mix(pub ProcessBound<tailcut::Mix>);

#[pymethods]
impl Mix {
    /// Each source has a name, and maybe a subset.
    #[new]
    fn new(
        py: Python<'_>,
        sources: Vec<(String, Bound<'_, Dataset>, Option<PyBackedBytes>)>,
        stages: Vec<(u64, Vec<(String, f64)>)>,
    ) -> PyResult<Self> {
        let mut builder = tailcut::Mix::builder();
        for (name, data, subset) in sources {
            builder = match (data.get().0.get()?, subset) {
                (data, Some(subset)) => builder.subset(name, data, unpack(subset)),
                (data, None) => builder.source(name, data),
            };
        }
        builder = stages.into_iter().fold(builder, |it, (from, weights)| it.stage(from, weights));
        Ok(Self(ProcessBound::new(py.detach(|| builder.build()).map_err(exception)?)))
    }
}
