//! A cache folder.

use std::{ffi::OsString, path::PathBuf};

use pyo3::{prelude::*, types::PyBytes};
use tailcut::Bytes;

use crate::{
    errors::{OrRaise, duration},
    process::Owned,
    waiting::wait,
    warnings,
};

/// The fields of `tailcut._options.CacheOptions`.
#[derive(FromPyObject)]
struct Options {
    cache_dir: PathBuf,
    cache_size: Option<u64>,
    engine: Option<String>,
    mmap: bool,
    hedge_budget: Option<f64>,
    concurrency: Option<usize>,
    timeout: Option<f64>,
    storage_options: Vec<(String, String)>,
    group: Option<String>,
    group_password: Option<String>,
}

#[pyclass(frozen, weakref, module = "tailcut._native")]
pub struct Cache(pub Owned<tailcut::Cache>);

#[pymethods]
impl Cache {
    #[new]
    fn new(
        py: Python<'_>,
        options: Options,
        server: Vec<OsString>,
        inherited: bool,
    ) -> PyResult<Self> {
        warnings::collect();
        let mut builder = tailcut::Cache::builder(options.cache_dir)
            .mmap(options.mmap)
            .server(server)
            .inherited(inherited);
        if let Some(bytes) = options.cache_size {
            builder = builder.capacity(bytes);
        }
        if let Some(engine) = options.engine {
            builder = builder.engine(engine.parse().or_raise()?);
        }
        if let Some(share) = options.hedge_budget {
            builder = builder.hedge_budget(share);
        }
        if let Some(reads) = options.concurrency {
            builder = builder.concurrency(reads);
        }
        if let Some(seconds) = options.timeout {
            builder = builder.timeout(duration(seconds)?);
        }
        if let Some(url) = options.group {
            builder = builder.group(url);
        }
        if let Some(password) = options.group_password {
            builder = builder.group_password(password);
        }
        for (variable, value) in options.storage_options {
            builder = builder.store_option(variable, value);
        }
        Ok(Self(Owned::new(wait(py, builder.open())?)))
    }

    fn has_disk(&self) -> bool {
        self.0.inherited().path().is_some()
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
}
