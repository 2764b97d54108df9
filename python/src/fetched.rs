//! Whole files on the local disk.

use std::ffi::OsString;

use pyo3::prelude::*;
use tailcut::FetchOptions;

use crate::{cache::Cache, dataset::REFRESH, errors::choose, process::Owned, waiting::wait};

/// Pins the files for as long as it lives.
#[pyclass(frozen, module = "tailcut._native")]
pub struct Fetched(pub Owned<tailcut::Fetched>);

#[pymethods]
impl Fetched {
    #[new]
    fn new(
        py: Python<'_>,
        cache: &Cache,
        url: OsString,
        preload: bool,
        include: Vec<String>,
        refresh: &str,
        mirrors: (Vec<String>, bool),
    ) -> PyResult<Self> {
        let options = FetchOptions::default().preload(preload);
        let options = options.refresh(choose("refresh", refresh, REFRESH)?);
        let options = include.into_iter().fold(options, FetchOptions::include);
        let options = crate::mirrors(&mirrors.0, mirrors.1).fold(options, FetchOptions::mirror);
        Ok(Self(Owned::new(wait(py, cache.0.get()?.fetch_with(url, options))?)))
    }

    fn path(&self) -> OsString {
        self.0.inherited().path().into()
    }
}
