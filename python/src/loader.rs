//! The loader, as a source of batches, or of indices for the sampler.
//!
//! No holder of the locks here ever takes the GIL, so they cannot deadlock with it.

use std::{path::PathBuf, sync::Mutex};

use pyo3::{prelude::*, pybacked::PyBackedBytes};
use tailcut::{
    LoaderBuilder as Builder, LoaderState,
    internal::{self, Lock},
};

use crate::{
    batches::Batches,
    dataset::{Dataset, warm_report},
    errors::exception,
    indices::Indices,
    mix::Mix,
    nest::Nested,
    options::{Given, ON_ERROR, ON_LATE, Options, PARTITION, SHUFFLE, duration, unpack},
    process::ProcessBound,
    waiting::wait,
};

#[derive(FromPyObject)]
enum Served<'py> {
    Dataset(Bound<'py, Dataset>),
    Mix(Bound<'py, Mix>),
    Nested(Nested<'py>),
}

#[pyclass(frozen, module = "tailcut._native")]
pub struct Loader {
    loader: ProcessBound<Mutex<tailcut::Loader>>,
    /// The state before a batch that Python has yet to finish and hand over.
    held: Mutex<Option<LoaderState>>,
}

#[pymethods]
impl Loader {
    #[new]
    fn new(
        py: Python<'_>,
        data: Served<'_>,
        options: Options<'_>,
        states: Vec<String>,
    ) -> PyResult<Self> {
        let states = states.iter().map(|text| LoaderState::from_json(text).map_err(exception));
        let states = states.collect::<PyResult<Vec<_>>>()?;
        let builder = match data {
            Served::Dataset(data) => data.get().0.get()?.loader(),
            Served::Mix(mix) => mix.get().0.get()?.loader(),
            Served::Nested(nested) => nested.loader()?,
        };
        let builder = builder
            .seed(options.get("seed")?)
            .shard(options.get("rank")?, options.get("world_size")?)
            .drop_last(options.get("drop_last")?)
            .shard_order(options.get("shard_order")?)
            .in_batches(options.get("in_batches")?)
            .eval(options.get("eval")?)
            .batch_size(options.get("batch_size")?)
            .given(options.choose("shuffle", SHUFFLE)?, Builder::shuffle)
            .given(options.choose("partition", PARTITION)?, Builder::partition)
            .given(options.choose("on_late", ON_LATE)?, Builder::on_late)
            .given(options.duration("deadline")?, Builder::deadline)
            .given(options.get("max_replace")?, Builder::max_replace)
            .given(options.get("replace_within_class")?, Builder::replace_within_class)
            .given(options.get("span")?, Builder::span)
            .given(options.get("lanes")?, Builder::lanes)
            .given(options.get("samples")?, Builder::samples)
            .given(options.choose("on_error", ON_ERROR)?, Builder::on_error)
            .given(options.get("exchange")?, Builder::exchange)
            .given(options.get("ranks_per_node")?, Builder::ranks_per_node)
            .given(options.get("window")?, Builder::window)
            .given(options.get("window_bytes")?, Builder::window_bytes)
            .given(options.duration("lookahead")?, Builder::lookahead)
            .given(options.get("epochs")?, Builder::epochs)
            .given(options.get("subset")?, |builder, packed| builder.subset(unpack(packed)))
            .given(options.get("labels")?, |builder, packed| builder.labels(unpack(packed)))
            .given::<PathBuf>(options.get("ledger")?, Builder::ledger)
            .given::<PathBuf>(options.get("replay")?, Builder::replay)
            .given(Some(states).filter(|states| !states.is_empty()), Builder::resume_all);
        let opens_files: bool = options.get("opens_files")?;
        let build =
            async { if opens_files { builder.opening_files().await? } else { builder }.build() };
        Ok(Self { loader: ProcessBound::new(Mutex::new(wait(py, build)?)), held: Mutex::default() })
    }

    fn samples(&self) -> PyResult<u64> {
        Ok(self.loader.get()?.locked().samples())
    }

    fn state(&self) -> PyResult<String> {
        Ok(self.loader.get()?.locked().state().to_json())
    }

    /// The state, its epoch, and in a stream the samples consumed.
    fn place(&self, py: Python<'_>) -> PyResult<(String, u64, Option<u64>)> {
        let loader = self.loader.get()?;
        let state = py.detach(|| loader.locked().state());
        let state = self.held.locked().clone().unwrap_or(state);
        Ok((state.to_json(), state.epoch(), state.consumed()))
    }

    /// Has `place` stay where the loader stands now, or follow it again.
    fn hold_place(&self, held: bool) -> PyResult<()> {
        let loader = self.loader.get()?;
        *self.held.locked() = held.then(|| loader.locked().state_to_hold());
        Ok(())
    }

    /// Its own and its sources', as JSON.
    fn stats(&self) -> PyResult<String> {
        let loader = self.loader.get()?.locked();
        Ok(serde_json::json!([loader.stats(), loader.sources()]).to_string())
    }

    /// As JSON, with the errors' messages.
    fn warm(&self, py: Python<'_>, check: bool) -> PyResult<String> {
        let loader = self.loader.get()?.locked();
        let (counting, warming) = (loader.residency(), loader.warm());
        drop(loader);
        if check { wait(py, counting) } else { wait(py, warming) }.map(warm_report)
    }

    /// The same for some positions of the stream.
    fn warm_stream(
        &self,
        py: Python<'_>,
        check: bool,
        start: Option<u64>,
        positions: u64,
    ) -> PyResult<String> {
        let loader = self.loader.get()?.locked();
        let counting = loader.stream_residency(start, positions);
        let warming = loader.warm_stream(start, positions);
        drop(loader);
        if check { wait(py, counting) } else { wait(py, warming) }.map(warm_report)
    }

    fn stream(&self, py: Python<'_>, start: Option<u64>) -> PyResult<Batches> {
        let loader = self.loader.get()?;
        Ok(Batches::new(py.detach(|| loader.locked().stream(start))))
    }

    fn batches(
        &self,
        py: Python<'_>,
        epoch: u64,
        order: Option<PyBackedBytes>,
    ) -> PyResult<Batches> {
        let (loader, order) = (self.loader.get()?, order.map(unpack));
        Ok(Batches::new(py.detach(|| match order {
            Some(order) => loader.locked().epoch_in_order(epoch, order),
            None => loader.locked().epoch(epoch),
        })))
    }

    fn mark_compute(&self, seconds: f64) -> PyResult<()> {
        self.loader.get()?.locked().mark_compute(duration(seconds)?);
        Ok(())
    }

    /// A forked child that drops its copy of a timed loop has nothing to enter.
    fn stepped(&self, py: Python<'_>, wait: f64, busy: f64) -> PyResult<()> {
        let (wait, busy) = (duration(wait)?, duration(busy)?);
        py.detach(|| self.loader.get().into_iter().for_each(|it| it.locked().stepped(wait, busy)));
        Ok(())
    }

    fn write_timings(&self, py: Python<'_>) {
        py.detach(|| self.loader.get().into_iter().for_each(|it| it.locked().write_timings()));
    }

    fn epoch(
        &self,
        py: Python<'_>,
        epoch: u64,
        order: Option<PyBackedBytes>,
        resume: bool,
        skip: u64,
        drawing: Option<(u64, u64, u64)>,
    ) -> PyResult<Indices> {
        let (loader, order) = (self.loader.get()?, order.map(unpack));
        let drawing =
            drawing.map(|(batch, ahead, first)| internal::Drawing { batch, ahead, first });
        let indices = py.detach(|| loader.locked().indices(epoch, order, resume, skip, drawing));
        indices.map(Indices::new).map_err(exception)
    }
}
