//! A store of checkpoints.

use std::{
    ffi::OsString,
    future::poll_fn,
    path::PathBuf,
    pin::pin,
    task::Poll,
    time::{Instant, SystemTime},
};

use pyo3::prelude::*;
use tailcut::{
    Checkpoint, CheckpointState, LoadOptions, SaveOptions, blocking, internal::SaveOutcome,
};

use crate::{
    cache::Cache,
    checkpoint_draft::Draft,
    errors::{OrRaise, duration},
    fetched::Fetched,
    process::Owned,
    waiting::wait,
};

/// The fields of `tailcut._options.CheckpointOptions`.
#[derive(FromPyObject)]
struct Options {
    store: OsString,
    keep: Option<u64>,
    staging_dir: Option<PathBuf>,
    upload_rate: Option<u64>,
    mirror: Vec<String>,
}

/// The fields of `tailcut.Checkpoint`, with the time in seconds.
type Row = (String, &'static str, String, f64, u64, u64, u64, bool);

fn row(found: Checkpoint) -> Row {
    let Checkpoint { name, state, attempt, saved, world_size, files, bytes, damaged, .. } = found;
    let state = if state == CheckpointState::Committed { "committed" } else { "staged" };
    let saved = saved.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    (name, state, attempt, saved, world_size, files, bytes, damaged)
}

/// Dropping it never waits, and ends its uploads.
#[pyclass(frozen, module = "tailcut._native")]
pub struct Checkpoints(Owned<tailcut::Checkpoints>);

#[pymethods]
impl Checkpoints {
    #[new]
    fn new(py: Python<'_>, cache: &Cache, options: Options, uploads: bool) -> PyResult<Self> {
        let mut builder = cache.0.get()?.checkpoints(options.store).uploads(uploads);
        if let Some(count) = options.keep {
            builder = builder.keep(count);
        }
        if let Some(folder) = options.staging_dir {
            builder = builder.staging_dir(folder);
        }
        if let Some(bytes) = options.upload_rate {
            builder = builder.upload_rate(bytes);
        }
        builder = crate::mirrors(&options.mirror, false).fold(builder, |it, copy| it.mirror(copy));
        let open = async { builder.open().await.inspect(tailcut::Checkpoints::detach) };
        Ok(Self(Owned::new(wait(py, open)?)))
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
        writer: (Option<String>, Option<u64>),
    ) -> PyResult<Draft> {
        let mut options = SaveOptions::new(name).overwrite(overwrite);
        if let Some((rank, world_size)) = shard {
            options = options.rank(rank, world_size);
        }
        options = attempt.into_iter().fold(options, SaveOptions::attempt);
        let (job, process_rank) = writer;
        options = job.into_iter().fold(options, SaveOptions::job);
        options = process_rank.into_iter().fold(options, SaveOptions::process_rank);
        Draft::begin(py, &blocking::Checkpoints::from(self.0.get()?.clone()), options)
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

    fn list(&self, py: Python<'_>) -> PyResult<Vec<Row>> {
        Ok(wait(py, self.0.get()?.list())?.into_iter().map(row).collect())
    }

    /// `None` if that takes more than `seconds`.
    fn outcomes(
        &self,
        py: Python<'_>,
        saves: Vec<(String, String)>,
        seconds: f64,
    ) -> PyResult<Option<Vec<&'static str>>> {
        let (checkpoints, limit, began) = (self.0.get()?, duration(seconds)?, Instant::now());
        let mut listing = pin!(checkpoints.outcomes(saves));
        // A wait polls at every tick, so this needs no timer.
        let within = poll_fn(|context| match listing.as_mut().poll(context) {
            Poll::Pending if began.elapsed() > limit => Poll::Ready(None),
            polled => polled.map(Some),
        });
        let found = wait(py, async { Ok(within.await) })?.transpose().or_raise()?;
        let word = |outcome| match outcome {
            SaveOutcome::Over => "over",
            SaveOutcome::Waiting => "waiting",
            SaveOutcome::Lost => "lost",
        };
        Ok(found.map(|found| found.into_iter().map(word).collect()))
    }

    fn latest(&self, py: Python<'_>, job: Option<&str>) -> PyResult<Option<String>> {
        match job {
            Some(job) => wait(py, self.0.get()?.latest_for(job)),
            None => wait(py, self.0.get()?.latest()),
        }
    }

    fn committed(&self, py: Python<'_>, name: &str) -> PyResult<Option<Row>> {
        Ok(wait(py, self.0.get()?.committed(name))?.map(row))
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
        let mut options = LoadOptions::new(name).preload(preload);
        if let Some(rank) = rank {
            options = options.rank(rank);
        }
        if let Some(paths) = paths {
            options = options.paths(paths);
        }
        if let Some(attempt) = attempt {
            options = options.attempt(attempt);
        }
        Ok(Fetched(Owned::new(wait(py, self.0.get()?.fetch(options))?)))
    }
}
