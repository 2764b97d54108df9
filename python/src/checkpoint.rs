//! A store of checkpoints.

use std::{ffi::OsString, path::PathBuf, time::SystemTime};

use pyo3::prelude::*;
use tailcut::{
    Checkpoint, CheckpointState, CheckpointsBuilder as Builder, LoadOptions, SaveOptions, blocking,
};

use crate::{
    cache::{Cache, Fetched},
    checkpoint_draft::Draft,
    options::{Given, Options, duration, mirrors},
    process::ProcessBound,
    waiting::{run_blocking, wait},
};

/// The fields of `tailcut.Checkpoint`.
type Row = (String, &'static str, String, SystemTime, u64, u64, u64, bool);

fn row(found: Checkpoint) -> Row {
    let Checkpoint { name, state, attempt, saved, world_size, files, bytes, damaged, .. } = found;
    let state = if state == CheckpointState::Committed { "committed" } else { "staged" };
    // pyo3 panics at an earlier time.
    (name, state, attempt, saved.max(SystemTime::UNIX_EPOCH), world_size, files, bytes, damaged)
}

/// Dropping it never waits, and ends its uploads.
#[pyclass(frozen, module = "tailcut._native")]
pub struct Checkpoints(ProcessBound<tailcut::Checkpoints>);

#[pymethods]
impl Checkpoints {
    #[new]
    fn new(py: Python<'_>, cache: &Cache, options: Options<'_>, uploads: bool) -> PyResult<Self> {
        let builder = (cache.0.get()?.checkpoints(options.get::<OsString>("store")?))
            .uploads(uploads)
            .given(options.get("keep")?, Builder::keep)
            .given::<PathBuf>(options.get("staging_dir")?, Builder::staging_dir)
            .given(options.get("upload_rate")?, Builder::upload_rate);
        let builder = mirrors(options.get("mirror")?, false).fold(builder, Builder::mirror);
        let open = async { builder.open().await.inspect(tailcut::Checkpoints::detach) };
        Ok(Self(ProcessBound::new(wait(py, open)?)))
    }

    fn store(&self) -> &str {
        self.0.inherited().store()
    }

    fn pending(&self) -> PyResult<usize> {
        Ok(self.0.get()?.pending())
    }

    fn save(
        &self,
        py: Python<'_>,
        name: String,
        overwrite: bool,
        shard: Option<(u64, u64)>,
        attempt: Option<String>,
        writer: (Option<String>, Option<u64>, bool),
    ) -> PyResult<Draft> {
        let (job, process_rank, attempt_is_new) = writer;
        let options = SaveOptions::new(name)
            .overwrite(overwrite)
            .given(shard, |options, (rank, world_size)| options.rank(rank, world_size))
            .given(attempt, SaveOptions::attempt)
            .attempt_is_new(attempt_is_new)
            .given(job, SaveOptions::job)
            .given(process_rank, SaveOptions::process_rank);
        let checkpoints = blocking::Checkpoints::from(self.0.get()?.clone());
        run_blocking(py, || checkpoints.save(options)).map(Draft::new)
    }

    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        match seconds {
            Some(seconds) => wait(py, self.0.get()?.wait_within(duration(seconds)?)),
            None => wait(py, self.0.get()?.wait()),
        }
    }

    fn discard(&self, py: Python<'_>, name: &str) -> PyResult<u64> {
        wait(py, self.0.get()?.discard(name))
    }

    fn delete(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        wait(py, self.0.get()?.delete(name))
    }

    fn list(&self, py: Python<'_>) -> PyResult<Vec<Row>> {
        Ok(wait(py, self.0.get()?.list())?.into_iter().map(row).collect())
    }

    /// `None` if that takes more than `seconds`.
    fn outcomes(
        &self,
        py: Python<'_>,
        saves: Vec<(String, String)>,
        seconds: f64,
    ) -> PyResult<Option<Vec<String>>> {
        let found = wait(py, self.0.get()?.outcomes(saves, duration(seconds)?))?;
        Ok(found.map(|found| found.iter().map(ToString::to_string).collect()))
    }

    fn latest(&self, py: Python<'_>, job: Option<&str>) -> PyResult<Option<String>> {
        match job {
            Some(job) => wait(py, self.0.get()?.latest_for(job)),
            None => wait(py, self.0.get()?.latest()),
        }
    }

    fn committed_attempt(&self, py: Python<'_>, name: &str) -> PyResult<Option<String>> {
        Ok(wait(py, self.0.get()?.committed(name))?.map(|found| found.attempt))
    }

    fn fetch(
        &self,
        py: Python<'_>,
        name: String,
        rank: Option<u64>,
        paths: Option<Vec<String>>,
        attempt: Option<String>,
        preload: bool,
    ) -> PyResult<Fetched> {
        let options = LoadOptions::new(name)
            .preload(preload)
            .given(rank, LoadOptions::rank)
            .given(paths, LoadOptions::paths)
            .given(attempt, LoadOptions::attempt);
        Ok(Fetched(ProcessBound::new(wait(py, self.0.get()?.fetch(options))?)))
    }
}
