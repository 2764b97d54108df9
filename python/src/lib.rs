//! `tailcut._native`: the crate, for the typed package beside it to wrap.

mod allocator;
mod batches;
mod cache;
mod checkpoint;
mod checkpoint_draft;
mod checkpoint_exit;
#[path = "../../src/bin/tailcut/command/mod.rs"]
mod command;
mod copies;
mod dataset;
mod errors;
mod file;
mod hits;
mod indices;
mod loader;
mod mix;
mod nest;
mod options;
mod process;
mod uninit;
mod values;
mod waiting;
mod warnings;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;
    use tailcut::internal::{self, Caller};

    use crate::{allocator, command, errors::exception, options, waiting};
    #[pymodule_export]
    use crate::{
        batches::Batches,
        cache::{Cache, Fetched},
        checkpoint::Checkpoints,
        checkpoint_draft::{Draft, DraftFile},
        checkpoint_exit::fail_at_exit,
        dataset::Dataset,
        errors::Error,
        file::File,
        indices::Indices,
        loader::Loader,
        mix::Mix,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        Caller::Python.address();
        allocator::trim_now_and_then();
        internal::INTERRUPT.get_or_init(|| waiting::is_interrupted);
        // Nothing imports `*` from here, and the stub would have to repeat the list.
        module.delattr("__all__")
    }

    /// Runs the command, and returns its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        // Python's handler only sets a flag, which nothing would look at until the command is over.
        // SAFETY: neither call installs a handler.
        unsafe {
            if libc::signal(libc::SIGINT, libc::SIG_DFL) == libc::SIG_IGN {
                libc::signal(libc::SIGINT, libc::SIG_IGN);
            }
        }
        let status = py.detach(|| command::run(arguments));
        Caller::Python.address();
        status
    }

    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<u64> {
        internal::parse_size(text).map_err(exception)
    }

    #[pyfunction]
    fn parse_time(text: &str) -> PyResult<f64> {
        Ok(internal::parse_time(text).map_err(exception)?.as_secs_f64())
    }

    #[pyfunction]
    fn parse_share(text: &str) -> PyResult<f64> {
        internal::parse_share(text).map_err(exception)
    }

    #[pyfunction]
    fn parse_key_list(bytes: &[u8]) -> PyResult<Vec<String>> {
        internal::parse_key_list(bytes).map_err(exception)
    }

    #[pyfunction]
    fn expand_braces(pattern: &str) -> PyResult<Vec<String>> {
        internal::expand_braces(pattern).map_err(exception)
    }

    #[pyfunction]
    fn mirrors_without_secrets(mirrors: Vec<String>) -> Vec<String> {
        options::mirrors(mirrors, false).map(|mirror| mirror.to_string()).collect()
    }

    #[pyfunction]
    fn is_url(text: OsString) -> bool {
        internal::is_url(&text.to_string_lossy())
    }

    #[pyfunction]
    fn local_path(path: OsString) -> PyResult<OsString> {
        internal::local_path(path).map(Into::into).map_err(exception)
    }

    /// Text that is fit to be shown: on one line, and without credentials.
    #[pyfunction]
    fn printable(text: OsString) -> String {
        internal::printable(&text.to_string_lossy())
    }

    /// Deletes a cache folder, unless it has an owner.
    #[pyfunction]
    fn remove_cache(py: Python<'_>, path: OsString) {
        let _ = py.detach(|| tailcut::Cache::builder(path).serve(std::time::Duration::ZERO, true));
    }

    #[pyfunction]
    fn rank_from_env() -> PyResult<Option<(u64, u64)>> {
        tailcut::rank_from_env().map_err(exception)
    }

    #[pyfunction]
    fn serve_metrics(py: Python<'_>, address: &str) -> PyResult<String> {
        Ok(py.detach(|| tailcut::serve_metrics(address)).map_err(exception)?.to_string())
    }

    #[pyfunction]
    fn default_cache_dir() -> OsString {
        tailcut::Cache::default_path().into()
    }
}
