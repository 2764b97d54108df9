//! A dataset's exact reads.

use std::{ffi::OsString, path::PathBuf};

use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict},
};
use tailcut::{Bytes, DatasetBuilder as Builder, Refresh, internal};

use crate::{
    cache::Cache,
    errors::{OrRaise, choose, duration},
    hits,
    process::Owned,
    values::to_dict,
    waiting::wait,
    warnings,
};

pub const REFRESH: &[(&str, Refresh)] =
    &[("auto", Refresh::Auto), ("always", Refresh::Always), ("never", Refresh::Never)];

/// The fields of `tailcut._options.DatasetOptions`.
#[derive(FromPyObject)]
struct Options {
    location: OsString,
    include: Vec<String>,
    exclude: Vec<String>,
    split: Option<String>,
    every_file: bool,
    mirrors: Vec<String>,
    trust_mirror: bool,
    format: Option<String>,
    columns: Option<Vec<String>>,
    dtype: Option<String>,
    sequence_length: Option<u64>,
    refresh: String,
    max_replace: Option<f64>,
    replace_within_class: bool,
    seed: u64,
}

/// Where the samples come from, if not from a listing.
#[derive(FromPyObject)]
enum Samples<'py> {
    Like(Bound<'py, Dataset>),
    Manifest(Bound<'py, PyBytes>),
    Keys(Vec<String>),
    ManifestFile(PathBuf),
}

#[pyclass(frozen, module = "tailcut._native")]
pub struct Dataset(pub Owned<tailcut::Dataset>);

#[pymethods]
impl Dataset {
    #[new]
    #[pyo3(signature = (cache, options, samples, run=None))]
    fn new(
        py: Python<'_>,
        cache: &Cache,
        options: Options,
        samples: Option<Samples<'_>>,
        run: Option<&[u8]>,
    ) -> PyResult<Self> {
        let run = run.map(Bytes::copy_from_slice);
        let mut builder = cache.0.get()?.dataset(options.location).refresh(choose(
            "refresh",
            &options.refresh,
            REFRESH,
        )?);
        builder = builder.replace_within_class(options.replace_within_class).seed(options.seed);
        builder = options.include.into_iter().fold(builder, Builder::include);
        builder = options.exclude.into_iter().fold(builder, Builder::exclude);
        builder = options.split.into_iter().fold(builder, Builder::split);
        if options.every_file {
            builder = internal::with_every_file(builder);
        }
        builder =
            crate::mirrors(&options.mirrors, options.trust_mirror).fold(builder, Builder::mirror);
        builder = options
            .format
            .map(|name| name.parse())
            .transpose()
            .or_raise()?
            .into_iter()
            .fold(builder, Builder::format);
        builder = options.columns.into_iter().fold(builder, Builder::columns);
        builder = options.dtype.into_iter().fold(builder, Builder::dtype);
        builder = options.sequence_length.into_iter().fold(builder, Builder::sequence_length);
        builder = options.max_replace.into_iter().fold(builder, Builder::max_replace);
        builder = match samples {
            None => builder,
            Some(Samples::Keys(keys)) => builder.keys(keys),
            Some(Samples::Like(other)) => {
                internal::same_samples(builder, other.get().0.inherited())
            }
            Some(Samples::Manifest(bytes)) => {
                internal::from_manifest(builder, Bytes::copy_from_slice(bytes.as_bytes()), run)
                    .or_raise()?
            }
            Some(Samples::ManifestFile(path)) => {
                internal::from_manifest(builder, internal::load_file(&path)?, run).or_raise()?
            }
        };
        Ok(Self(Owned::new(wait(py, builder.open())?)))
    }

    fn __len__(&self) -> usize {
        self.0.inherited().len() as usize
    }

    /// The path or URL that the keys are under, without credentials.
    fn root(&self) -> String {
        internal::root(self.0.inherited())
    }

    fn format(&self) -> String {
        self.0.inherited().format().to_string()
    }

    /// As JSON.
    fn copies(&self) -> PyResult<String> {
        Ok(serde_json::json!(self.0.get()?.copies()).to_string())
    }

    fn fingerprint(&self) -> String {
        self.0.inherited().fingerprint()
    }

    fn digest(&self) -> String {
        internal::digest(self.0.inherited())
    }

    #[staticmethod]
    fn digests_differ(one: &str, other: &str) -> bool {
        internal::digests_differ(one, other)
    }

    fn keys(&self, start: u64, stop: u64) -> Vec<String> {
        (start..stop).map_while(|index| self.0.inherited().key(index)).collect()
    }

    fn index_of(&self, key: &str) -> Option<u64> {
        self.0.inherited().index_of(key)
    }

    /// The message for a key that it lacks.
    fn no_such_key(&self, key: &str) -> String {
        let key = internal::printable(&internal::without_signature(key));
        format!("{} has no sample with the key '{key}'", self.root())
    }

    /// For a child process alone: it may hold signatures.
    fn run<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &internal::run_bytes(self.0.inherited()))
    }

    fn manifest_size(&self) -> usize {
        internal::manifest_bytes(self.0.inherited()).len()
    }

    fn manifest<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &internal::manifest_bytes(self.0.inherited()))
    }

    fn save_manifest(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        wait(py, self.0.get()?.save_manifest(path))
    }

    fn get<'py>(&self, py: Python<'py>, index: u64) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, &wait(py, self.0.get()?.get_index(index))?)
    }

    fn get_many<'py>(
        &self,
        py: Python<'py>,
        indices: Vec<u64>,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let data = self.0.get()?;
        let hits = hits::read(py, data, &indices)?;
        let rest = indices.iter().zip(&hits).filter(|(_, hit)| hit.is_none());
        let rest: Vec<u64> = rest.map(|(&index, _)| index).collect();
        let mut rest =
            if rest.is_empty() { Vec::new() } else { wait(py, data.get_many(&rest))? }.into_iter();
        warnings::log(py)?;
        (hits.into_iter())
            .filter_map(|hit| hit.map(Ok).or_else(|| Some(to_dict(py, &rest.next()?))))
            .collect()
    }

    fn get_within<'py>(
        &self,
        py: Python<'py>,
        index: u64,
        seconds: f64,
    ) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, &wait(py, self.0.get()?.get_index_within(index, duration(seconds)?))?)
    }

    fn get_or_substitute<'py>(
        &self,
        py: Python<'py>,
        index: u64,
        seconds: f64,
    ) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, &wait(py, self.0.get()?.get_index_or_substitute(index, duration(seconds)?))?)
    }

    fn prefetch(&self, indices: Vec<u64>) -> PyResult<()> {
        self.0.get().map(|data| data.prefetch(indices))
    }

    /// As JSON, with the errors' messages.
    fn warm(&self, py: Python<'_>, check: bool) -> PyResult<String> {
        let data = self.0.get()?;
        if check { wait(py, data.residency()) } else { wait(py, data.warm()) }.map(warm_report)
    }
}

pub fn warm_report(warmed: tailcut::Warmed) -> String {
    let mut report = serde_json::json!(warmed);
    report["errors"] = warmed.errors.iter().map(ToString::to_string).collect();
    report.to_string()
}
