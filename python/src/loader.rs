//! The ladder, as a source of indices for the sampler.

use std::{
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use pyo3::{prelude::*, pybacked::PyBackedBytes};
use tailcut::{LoaderState, OnLate, Partition, Shuffle, internal};

use crate::{
    dataset::{Dataset, warm_report},
    errors::{OrRaise, choose, duration},
    process::Owned,
    waiting::wait,
};

const ON_LATE: &[(&str, OnLate)] =
    &[("wait", OnLate::Wait), ("swap", OnLate::Swap), ("replace", OnLate::Replace)];
const SHUFFLE: &[(&str, Shuffle)] =
    &[("full", Shuffle::Full), ("blocks", Shuffle::Blocks), ("none", Shuffle::None)];
const PARTITION: &[(&str, Partition)] = &[("node", Partition::Node), ("none", Partition::None)];

/// The fields of `tailcut._options.LoaderOptions`. Lists of numbers come packed, as `array("Q")` has them.
#[derive(FromPyObject)]
struct Options {
    seed: u64,
    rank: u64,
    world_size: u64,
    shuffle: String,
    span: Option<u64>,
    partition: String,
    exchange: Option<f64>,
    ranks_per_node: Option<u64>,
    drop_last: bool,
    shard_order: bool,
    eval: bool,
    batch_size: usize,
    on_late: Option<String>,
    deadline: Option<f64>,
    max_replace: Option<f64>,
    replace_within_class: Option<bool>,
    window: Option<u64>,
    window_bytes: Option<u64>,
    epochs: Option<u64>,
    subset: Option<PyBackedBytes>,
    labels: Option<PyBackedBytes>,
    ledger: Option<PathBuf>,
    replay: Option<PathBuf>,
}

fn unpack(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
}

/// No holder of these locks ever takes the GIL, so they cannot deadlock with it.
fn locked<T>(owned: &Owned<Mutex<T>>) -> PyResult<MutexGuard<'_, T>> {
    Ok(owned.get()?.lock().unwrap_or_else(PoisonError::into_inner))
}

#[pyclass(frozen, module = "tailcut._native")]
pub struct Loader(Owned<Mutex<tailcut::Loader>>);

#[pymethods]
impl Loader {
    #[new]
    fn new(
        py: Python<'_>,
        data: &Dataset,
        options: Options,
        states: Vec<String>,
    ) -> PyResult<Self> {
        type Builder = tailcut::LoaderBuilder;
        fn maybe<T>(builder: Builder, value: Option<T>, set: fn(Builder, T) -> Builder) -> Builder {
            value.into_iter().fold(builder, set)
        }
        let states = states
            .iter()
            .map(|text| LoaderState::from_json(text))
            .collect::<Result<Vec<_>, _>>()
            .or_raise()?;
        let mut builder = (data.0.get()?.loader())
            .seed(options.seed)
            .shard(options.rank, options.world_size)
            .shuffle(choose("shuffle", &options.shuffle, SHUFFLE)?)
            .partition(choose("partition", &options.partition, PARTITION)?)
            .drop_last(options.drop_last)
            .shard_order(options.shard_order)
            .eval(options.eval)
            .batch_size(options.batch_size);
        builder = maybe(
            builder,
            options.on_late.map(|text| choose("on_late", &text, ON_LATE)).transpose()?,
            Builder::on_late,
        );
        builder = maybe(builder, options.deadline.map(duration).transpose()?, Builder::deadline);
        builder = maybe(builder, options.max_replace, Builder::max_replace);
        builder = maybe(builder, options.replace_within_class, Builder::replace_within_class);
        builder = maybe(builder, options.span, Builder::span);
        builder = maybe(builder, options.exchange, Builder::exchange);
        builder = maybe(builder, options.ranks_per_node, Builder::ranks_per_node);
        builder = maybe(builder, options.window, Builder::window);
        builder = maybe(builder, options.window_bytes, Builder::window_bytes);
        builder = maybe(builder, options.epochs, Builder::epochs);
        builder = maybe(builder, options.subset.as_deref().map(unpack), Builder::subset);
        builder = maybe(builder, options.labels.as_deref().map(unpack), Builder::labels);
        builder = maybe(builder, options.ledger, Builder::ledger);
        builder = maybe(builder, options.replay, Builder::replay);
        builder =
            maybe(builder, Some(states).filter(|states| !states.is_empty()), Builder::resume_all);
        Ok(Self(Owned::new(Mutex::new(wait(py, async { builder.build() })?))))
    }

    fn samples(&self) -> PyResult<u64> {
        Ok(locked(&self.0)?.samples())
    }

    fn state(&self) -> PyResult<String> {
        Ok(locked(&self.0)?.state().to_json())
    }

    /// As JSON.
    fn stats(&self) -> PyResult<String> {
        Ok(serde_json::json!(locked(&self.0)?.stats()).to_string())
    }

    /// As JSON, with the errors' messages.
    fn warm(&self, py: Python<'_>, check: bool) -> PyResult<String> {
        let loader = locked(&self.0)?;
        let (counting, warming) = (loader.residency(), loader.warm());
        drop(loader);
        if check { wait(py, counting) } else { wait(py, warming) }.map(warm_report)
    }

    fn mark_compute(&self, seconds: f64) -> PyResult<()> {
        let time = duration(seconds)?;
        locked(&self.0)?.mark_compute(time);
        Ok(())
    }

    /// A forked child that drops its copy of a timed loop has nothing to enter.
    fn stepped(&self, py: Python<'_>, wait: f64, busy: f64) -> PyResult<()> {
        let (wait, busy) = (duration(wait)?, duration(busy)?);
        py.detach(|| locked(&self.0).iter().for_each(|loader| loader.stepped(wait, busy)));
        Ok(())
    }

    fn write_timings(&self, py: Python<'_>) {
        py.detach(|| locked(&self.0).iter().for_each(|loader| loader.write_timings()));
    }

    fn epoch(
        &self,
        py: Python<'_>,
        epoch: u64,
        order: Option<&[u8]>,
        resume: bool,
        skip: u64,
    ) -> PyResult<Indices> {
        let indices = py.detach(|| {
            locked(&self.0).map(|mut loader| loader.indices(epoch, order.map(unpack), resume, skip))
        })?;
        Ok(Indices(Owned::new(Mutex::new(indices.or_raise()?))))
    }
}

#[pyclass(frozen, module = "tailcut._native")]
pub struct Indices(Owned<Mutex<internal::Indices>>);

#[pymethods]
impl Indices {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        let indices = self.0.get()?;
        wait(
            py,
            std::future::poll_fn(|cx| {
                indices.lock().unwrap_or_else(PoisonError::into_inner).poll_next(cx)
            }),
        )
    }

    /// The state after `consumed` of the items yielded, or after all, and whether that ends the epoch.
    fn state(&self, consumed: Option<u64>) -> PyResult<(String, bool)> {
        let (state, finished) = locked(&self.0)?.state_at(consumed).or_raise()?;
        Ok((state.to_json(), finished))
    }

    /// Cancels the reads ahead. States can still be asked for.
    fn stop(&self) {
        if let Ok(mut indices) = locked(&self.0) {
            indices.stop();
        }
    }
}
