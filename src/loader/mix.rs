//! Mixtures, and the checks of their sources and weights.

use std::{collections::HashMap, marker::PhantomData, sync::Arc};

use super::{LoaderBuilder, options::check_indices, sources::Sources};
use crate::{
    Dataset, Error, Result,
    message::{
        error::one_line,
        words::{number, some_of},
    },
    policy::order::{blend::whole_weights, nest::Nest, stages::Weights, stream::ENDLESS},
};

const MAX_SOURCES: usize = 1 << 16;
/// A state names each of them.
const MAX_STAGES: usize = 4096;
/// Of all stages together, which keeps their trees within 30 MB.
const MAX_WEIGHTS: usize = 1 << 19;

/// Datasets that are drawn from by weight, as one endless stream. Clones share it.
///
/// ```
/// # #[tokio::main] async fn main() -> tailcut::Result<()> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let (web, code) = (folder.path().join("web.bin"), folder.path().join("code.bin"));
/// # for path in [&web, &code] { std::fs::write(path, vec![7; 1 << 20]).unwrap() }
/// # let cache = tailcut::Cache::builder(folder.path().join("cache")).open().await?;
/// # let (rank, world_size, consumed) = (1, 2, 1_000_000);
/// let tokens = |url| cache.dataset(url).dtype("uint16").sequence_length(4097).stride(4096).open();
/// let mix = tailcut::Mix::builder()
///     .source("web", &tokens(web).await?)
///     .source("code", &tokens(code).await?)
///     .weights([("web", 0.7), ("code", 0.3)])
///     .stage(9_000_000, [("web", 0.5), ("code", 0.5)])
///     .build()?;
/// let mut loader = mix.loader().seed(7).shard(rank, world_size).batch_size(8).build()?;
/// let batch = loader.stream(consumed).next().await.unwrap()?;
/// assert!(matches!(batch[0].source(), Some("web" | "code")));
/// assert_eq!(loader.state().consumed(), Some(consumed + 16));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Mix {{ sources: {}, stages: {}, .. }}", _0.all.len(), _0.stages.len())]
pub struct Mix(Arc<Sources>);

/// The sources and weights of a [`Mix`], or of a [`blocking::Mix`](crate::blocking::Mix).
#[must_use]
pub struct MixBuilder<M = Mix> {
    sources: Vec<(String, Dataset, Nest)>,
    stages: Vec<(u64, Vec<(String, f64)>)>,
    builds: PhantomData<fn() -> M>,
}

impl Mix {
    /// Starts a mixture with no sources.
    pub fn builder() -> MixBuilder {
        MixBuilder::new()
    }

    /// Starts to build a loader, whose [`stream`](crate::Loader::stream) serves the mixture.
    pub fn loader(&self) -> LoaderBuilder {
        self.loader_of()
    }

    pub(crate) fn loader_of<L>(&self) -> LoaderBuilder<L> {
        LoaderBuilder::of(self.0.clone())
    }
}

impl<M> MixBuilder<M> {
    pub(crate) fn new() -> Self {
        Self { sources: Vec::new(), stages: Vec::new(), builds: PhantomData }
    }

    /// Adds a dataset, of any format and in any store. The order of these calls does not matter.
    pub fn source(mut self, name: impl Into<String>, data: &Dataset) -> Self {
        let nest = Nest::Dataset(self.sources.len(), data.len());
        self.sources.push((name.into(), data.clone(), nest));
        self
    }

    /// Adds just these samples of a dataset, such as all but those held out.
    pub fn subset(
        mut self,
        name: impl Into<String>,
        data: &Dataset,
        indices: impl IntoIterator<Item = u64>,
    ) -> Self {
        let nest =
            Nest::Dataset(self.sources.len(), data.len()).subset(indices.into_iter().collect());
        self.sources.push((name.into(), data.clone(), nest));
        self
    }

    /// The sources' shares of the samples, which need not sum to one. The default is their lengths.
    pub fn weights(self, weights: impl IntoIterator<Item = (impl Into<String>, f64)>) -> Self {
        self.stage(0, weights)
    }

    /// The weights from a position on. A source that is left out rests, and later goes on where it
    /// stopped. The first stage is from 0, and the others rise.
    pub fn stage(
        mut self,
        from: u64,
        weights: impl IntoIterator<Item = (impl Into<String>, f64)>,
    ) -> Self {
        let weights = weights.into_iter().map(|(name, weight)| (name.into(), weight));
        self.stages.push((from, weights.collect()));
        self
    }

    pub(crate) fn build_mix(self) -> Result<Mix> {
        self.check_limits()?;
        let mut numbers = HashMap::new();
        for (nth, (name, data, items)) in self.sources.iter().enumerate() {
            let source = format!("the source {}", quoted(name));
            if let Nest::Subset(_, indices) = items {
                check_indices(&source, indices, data.len())?;
            }
            if items.len() == 0 {
                return Err(refuse(format!("{source} is empty; leave it out")));
            }
            if numbers.insert(name.as_str(), nth).is_some() {
                return Err(refuse(format!("{source} is there twice; give each its own name")));
            }
        }
        let stages = self.whole_stages(&numbers)?;
        if self.sources.iter().map(|(.., it)| it.len()).fold(0, u64::saturating_add) >= ENDLESS {
            return Err(refuse("its sources have over 2^62 samples; leave some out".to_owned()));
        }
        let named =
            self.sources.into_iter().map(|(name, data, items)| (Some(name), vec![data], items));
        Ok(Mix(Arc::new(Sources::new(named.collect(), stages))))
    }

    fn check_limits(&self) -> Result<()> {
        let (sources, stages) = (self.sources.len(), self.stages.len());
        let limits = [
            (sources, MAX_SOURCES, "sources"),
            (stages, MAX_STAGES, "stages"),
            (sources.saturating_mul(stages), MAX_WEIGHTS, "sources times stages"),
        ];
        match limits.into_iter().find(|(count, most, _)| count > most) {
            None if sources == 0 => Err(refuse("it has no sources; give it one".to_owned())),
            None => Ok(()),
            Some((count, most, what)) => Err(refuse(format!(
                "it has {} {what}, and may have {}; join some",
                number(count as u64),
                number(most as u64)
            ))),
        }
    }

    fn whole_stages(&self, numbers: &HashMap<&str, usize>) -> Result<Vec<Weights>> {
        if self.stages.is_empty() {
            let lengths = self.sources.iter().map(|(.., items)| items.len() as f64);
            return Ok(vec![Weights { from: 0, each: whole_weights(&Vec::from_iter(lengths)) }]);
        }
        let (mut stages, mut named) = (Vec::<Weights>::new(), vec![false; numbers.len()]);
        for (from, given) in &self.stages {
            match stages.last() {
                None if *from > 0 => Err(format!("its first stage is from {from}; begin one at 0")),
                Some(last) if *from <= last.from => Err(format!(
                    "its stage from {from} follows that from {}; give them in rising order, each once",
                    last.from
                )),
                _ => Ok(()),
            }
            .map_err(refuse)?;
            let weights = self.stage_weights(*from, given, numbers)?;
            named.iter_mut().zip(&weights).for_each(|(named, it)| *named |= it.is_some());
            let weights: Vec<f64> = weights.into_iter().map(Option::unwrap_or_default).collect();
            stages.push(Weights { from: *from, each: whole_weights(&weights) });
        }
        if let Some(forgotten) = named.iter().position(|named| !named) {
            let name = quoted(&self.sources[forgotten].0);
            return Err(refuse(format!("the source {name} has no weight; give it one, or 0")));
        }
        stages.dedup_by(|later, earlier| later.each == earlier.each);
        Ok(stages)
    }

    fn stage_weights(
        &self,
        from: u64,
        given: &[(String, f64)],
        numbers: &HashMap<&str, usize>,
    ) -> Result<Vec<Option<f64>>> {
        let when =
            if self.stages.len() > 1 { format!(" from position {from}") } else { String::new() };
        let mut weights = vec![None; numbers.len()];
        for (name, weight) in given {
            let wrong =
                |how: String| Err(refuse(format!("the weight of {}{when} {how}", quoted(name))));
            let Some(&source) = numbers.get(name.as_str()) else {
                let names = some_of(self.sources.iter().map(|(name, ..)| quoted(name)), 20);
                return wrong(format!("is for an unknown source; the sources are {names}"));
            };
            if !weight.is_finite() || *weight < 0.0 {
                let flaw = if weight.is_finite() { "negative" } else { "not finite" };
                return wrong(format!("is {weight}, which is {flaw}; give a number from 0 up"));
            }
            if weights[source].replace(*weight).is_some() {
                return wrong("is given twice; leave one out".to_owned());
            }
        }
        match weights.iter().flatten().any(|&weight| weight > 0.0) {
            true => Ok(weights),
            false => Err(refuse(format!("its weights{when} are all zero; give some source more"))),
        }
    }
}

impl MixBuilder {
    /// Checks the sources and the weights.
    pub fn build(self) -> Result<Mix> {
        self.build_mix()
    }
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", one_line(name))
}

fn refuse(why: String) -> Error {
    Error::invalid(format_args!("the mixture cannot be made: {why}"))
}
