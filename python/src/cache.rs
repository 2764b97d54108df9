//! A cache folder, and the whole files that are fetched into it.

use std::{ffi::OsString, path::PathBuf};

use pyo3::{prelude::*, types::PyBytes};
use tailcut::{Bytes, CacheBuilder as Builder, FetchOptions};

use crate::{
    options::{Given, Options, REFRESH, mirrors},
    process::ProcessBound,
    waiting::wait,
    warnings,
};

#[pyclass(frozen, weakref, module = "tailcut._native")]
pub struct Cache(pub ProcessBound<tailcut::Cache>);

#[pymethods]
impl Cache {
    #[new]
    fn new(
        py: Python<'_>,
        options: Options<'_>,
        server: Vec<OsString>,
        inherited: bool,
    ) -> PyResult<Self> {
        warnings::collect();
        let mut builder = tailcut::Cache::builder(options.get::<PathBuf>("cache_dir")?)
            .server(server)
            .inherited(inherited)
            .mmap(options.get("mmap")?)
            .given(options.get("cache_size")?, Builder::capacity)
            .given(options.parse("engine")?, Builder::engine)
            .given(options.get("hedge_budget")?, Builder::hedge_budget)
            .given(options.get("concurrency")?, Builder::concurrency)
            .given(options.duration("timeout")?, Builder::timeout)
            .given::<String>(options.get("group")?, Builder::group)
            .given::<String>(options.get("group_password")?, Builder::group_password);
        for (variable, value) in options.get::<Vec<(String, String)>>("storage_options")? {
            builder = builder.store_option(variable, value);
        }
        Ok(Self(ProcessBound::new(wait(py, builder.open())?)))
    }

    fn has_disk(&self) -> bool {
        self.0.inherited().path().is_some()
    }

    fn set_capacity(&self, py: Python<'_>, capacity: u64) -> PyResult<()> {
        self.0.get().map(|cache| py.detach(|| tailcut::internal::set_capacity(cache, capacity)))
    }

    /// For a forked child.
    fn abandon(&self) {
        tailcut::internal::abandon(self.0.inherited());
    }

    /// For the interpreter's exit.
    fn finish_group_writes(&self, py: Python<'_>) -> PyResult<()> {
        let cache = self.0.get()?;
        wait(py, async {
            tailcut::internal::finish_group_writes(cache).await;
            Ok(())
        })
    }

    fn put(&self, py: Python<'_>, key: &[u8], value: &[u8]) -> PyResult<()> {
        wait(py, self.0.get()?.put(key, Bytes::copy_from_slice(value)))
    }

    fn get<'py>(&self, py: Python<'py>, key: &[u8]) -> PyResult<Option<Bound<'py, PyBytes>>> {
        Ok(wait(py, self.0.get()?.get(key))?.map(|value| PyBytes::new(py, &value)))
    }

    fn remove(&self, py: Python<'_>, key: &[u8]) -> PyResult<()> {
        wait(py, self.0.get()?.remove(key))
    }

    /// As JSON.
    fn status(&self, py: Python<'_>) -> PyResult<String> {
        Ok(serde_json::json!(wait(py, self.0.get()?.status())?).to_string())
    }

    fn evict(&self, py: Python<'_>, dataset: OsString) -> PyResult<u64> {
        wait(py, self.0.get()?.evict(dataset))
    }

    fn evict_all(&self, py: Python<'_>) -> PyResult<u64> {
        wait(py, self.0.get()?.evict_all())
    }

    fn fetch(&self, py: Python<'_>, options: Options<'_>, preload: bool) -> PyResult<Fetched> {
        let (url, include): (OsString, Vec<String>) =
            (options.get("location")?, options.get("include")?);
        let mirrors = mirrors(options.get("mirrors")?, options.get("trust_mirror")?);
        let options = (FetchOptions::default().preload(preload))
            .given(options.choose("refresh", REFRESH)?, FetchOptions::refresh);
        let options = include.into_iter().fold(options, FetchOptions::include);
        let options = mirrors.fold(options, FetchOptions::mirror);
        Ok(Fetched(ProcessBound::new(wait(py, self.0.get()?.fetch_with(url, options))?)))
    }
}

/// Pins the files for as long as it lives.
#[pyclass(frozen, module = "tailcut._native")]
pub struct Fetched(pub ProcessBound<tailcut::Fetched>);

#[pymethods]
impl Fetched {
    fn path(&self) -> OsString {
        self.0.inherited().path().into()
    }
}
