//! A dataset's exact reads.

use std::{ffi::OsString, path::PathBuf};

use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict},
};
use tailcut::{Bytes, DatasetBuilder as Builder, internal};

use crate::{
    cache::Cache,
    errors::exception,
    file::File,
    hits,
    options::{Given, Options, REFRESH, duration, mirrors},
    process::ProcessBound,
    values::to_dict,
    waiting::wait,
    warnings,
};

/// Where the samples come from, if not from a listing.
#[derive(FromPyObject)]
enum Samples<'py> {
    Like(Bound<'py, Dataset>),
    Manifest(Bound<'py, PyBytes>),
    Keys(Vec<String>),
    ManifestFile(PathBuf),
}

#[pyclass(frozen, module = "tailcut._native")]
pub struct Dataset(pub ProcessBound<tailcut::Dataset>);

#[pymethods]
impl Dataset {
    #[new]
    fn new(
        py: Python<'_>,
        cache: &Cache,
        options: Options<'_>,
        samples: Option<Samples<'_>>,
        run: Option<&[u8]>,
    ) -> PyResult<Self> {
        let run = run.map(Bytes::copy_from_slice);
        let mut builder = cache.0.get()?.dataset(options.get::<OsString>("location")?);
        if options.get("every_file")? {
            builder = internal::with_every_file(builder);
        }
        builder = builder
            .seed(options.get("seed")?)
            .replace_within_class(options.get("replace_within_class")?)
            .given(options.choose("refresh", REFRESH)?, Builder::refresh)
            .given::<String>(options.get("split")?, Builder::split)
            .given(options.parse("format")?, Builder::format)
            .given::<Vec<String>>(options.get("columns")?, Builder::columns)
            .given::<String>(options.get("dtype")?, Builder::dtype)
            .given(options.get("sequence_length")?, Builder::sequence_length)
            .given(options.get("stride")?, Builder::stride)
            .given(options.get("max_replace")?, Builder::max_replace);
        builder = options.get::<Vec<String>>("include")?.iter().fold(builder, Builder::include);
        builder = options.get::<Vec<String>>("exclude")?.iter().fold(builder, Builder::exclude);
        let mirrors = mirrors(options.get("mirrors")?, options.get("trust_mirror")?);
        builder = mirrors.fold(builder, Builder::mirror);
        builder = match samples {
            None => builder,
            Some(Samples::Keys(keys)) => builder.keys(keys),
            Some(Samples::Like(other)) => {
                internal::same_samples(builder, other.get().0.inherited())
            }
            Some(Samples::Manifest(bytes)) => {
                let bytes = Bytes::copy_from_slice(bytes.as_bytes());
                internal::from_manifest(builder, bytes, run).map_err(exception)?
            }
            Some(Samples::ManifestFile(path)) => {
                internal::from_manifest(builder, internal::load_file(&path)?, run)
                    .map_err(exception)?
            }
        };
        Ok(Self(ProcessBound::new(wait(py, builder.open())?)))
    }

    fn __len__(&self) -> usize {
        self.0.inherited().len() as usize
    }

    /// The path or URL that the keys are under, without credentials.
    fn root(&self) -> String {
        internal::root(self.0.inherited())
    }

    fn marked_folders(&self) -> Vec<String> {
        internal::marked_folders(self.0.inherited())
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

    fn total_size(&self) -> Option<u64> {
        self.0.inherited().total_size()
    }

    fn token_type(&self) -> Option<String> {
        internal::token_type(self.0.inherited())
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
    fn no_such_key(&self, py: Python<'_>, key: &str) -> String {
        py.detach(|| internal::no_such_key(self.0.inherited(), key))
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

    fn get<'py>(
        &self,
        py: Python<'py>,
        index: u64,
        seconds: Option<f64>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let sample = match seconds {
            Some(seconds) => wait(py, self.0.get()?.get_index_within(index, duration(seconds)?)),
            None => wait(py, self.0.get()?.get_index(index)),
        };
        to_dict(py, &sample?)
    }

    fn get_many<'py>(
        &self,
        py: Python<'py>,
        indices: Vec<u64>,
        in_a_worker: bool,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let data = self.0.get()?;
        let hits = hits::read(py, data, &indices, in_a_worker)?;
        let rest = indices.iter().zip(&hits).filter(|(_, hit)| hit.is_none());
        let rest: Vec<u64> = rest.map(|(&index, _)| index).collect();
        let mut rest =
            if rest.is_empty() { Vec::new() } else { wait(py, data.get_many(&rest))? }.into_iter();
        warnings::log(py)?;
        (hits.into_iter())
            .filter_map(|hit| hit.map(Ok).or_else(|| Some(to_dict(py, &rest.next()?))))
            .collect()
    }

    fn open(&self, py: Python<'_>, index: u64) -> PyResult<File> {
        wait(py, internal::open_file(self.0.get()?, index)).map(File::new)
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
