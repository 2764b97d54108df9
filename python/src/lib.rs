//! `tailcut._native`: the crate, for the typed package beside it to wrap.

mod cache;
mod checkpoint;
mod checkpoint_draft;
mod checkpoint_exit;
#[path = "../../src/bin/tailcut/command/mod.rs"]
mod command;
mod dataset;
mod errors;
mod fetched;
mod hits;
mod loader;
mod process;
mod values;
mod waiting;
mod warnings;

use std::ffi::OsString;

use pyo3::prelude::*;
use tailcut::internal::Caller;

use errors::OrRaise;

/// Runs the command, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    let status = py.detach(|| command::run(arguments));
    Caller::Python.address();
    status
}

#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    tailcut::internal::parse_size(text).or_raise()
}

#[pyfunction]
fn parse_time(text: &str) -> PyResult<f64> {
    Ok(tailcut::internal::parse_time(text).or_raise()?.as_secs_f64())
}

#[pyfunction]
fn parse_share(text: &str) -> PyResult<f64> {
    tailcut::internal::parse_share(text).or_raise()
}

#[pyfunction]
fn parse_key_list(bytes: &[u8]) -> PyResult<Vec<String>> {
    tailcut::internal::parse_key_list(bytes).or_raise()
}

/// The mirrors that `mirror=` and `trust_mirror=` name.
fn mirrors(texts: &[String], trusted: bool) -> impl Iterator<Item = tailcut::Mirror> {
    let mirrors = texts.iter().flat_map(|text| tailcut::Mirror::list(text));
    mirrors.map(move |mirror| mirror.trusted(trusted))
}

#[pyfunction]
fn mirrors_without_secrets(mirrors: Vec<String>) -> Vec<String> {
    self::mirrors(&mirrors, false).map(|mirror| mirror.to_string()).collect()
}

#[pyfunction]
fn is_url(text: OsString) -> bool {
    tailcut::internal::is_url(&text.to_string_lossy())
}

#[pyfunction]
fn local_path(path: OsString) -> PyResult<OsString> {
    tailcut::internal::local_path(path).map(Into::into).or_raise()
}

/// Text that is fit to be shown: on one line, and without credentials.
#[pyfunction]
fn printable(text: OsString) -> String {
    tailcut::internal::printable(&text.to_string_lossy())
}

/// Deletes a cache folder, unless it has an owner.
#[pyfunction]
fn remove_cache(py: Python<'_>, path: OsString) {
    let _ = py.detach(|| tailcut::Cache::builder(path).serve(std::time::Duration::ZERO, true));
}

#[pyfunction]
fn marked_folders(dataset: &dataset::Dataset) -> Vec<String> {
    tailcut::internal::marked_folders(dataset.0.inherited())
}

#[pyfunction]
fn rank_from_env() -> PyResult<Option<(u64, u64)>> {
    tailcut::rank_from_env().or_raise()
}

#[pyfunction]
fn serve_metrics(py: Python<'_>, address: &str) -> PyResult<String> {
    Ok(py.detach(|| tailcut::serve_metrics(address)).or_raise()?.to_string())
}

#[pyfunction]
fn default_cache_dir() -> OsString {
    tailcut::Cache::default_path().into()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        cache::Cache,
        checkpoint::Checkpoints,
        checkpoint_draft::{Draft, DraftFile},
        checkpoint_exit::fail_at_exit,
        dataset::Dataset,
        default_cache_dir,
        errors::Error,
        fetched::Fetched,
        is_url,
        loader::{Indices, Loader},
        local_path, main, marked_folders, mirrors_without_secrets, parse_key_list, parse_share,
        parse_size, parse_time, printable, rank_from_env, remove_cache, serve_metrics,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        super::Caller::Python.address();
        Ok(())
    }
}
