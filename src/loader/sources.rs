//! What a loader serves: one dataset, or a mixture's sources with their weights.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use crate::{
    Dataset, Result, Sample,
    api::FirstChunks,
    format::stored::state::StageMark,
    policy::order::{items::Items, nest::Nest, plan::SampleId, stages::Weights},
    read::Fetcher,
    store::{SharedLimiter, StoreClient},
};

/// The sources whose contents a mixture's state tells from others of the same names.
const DIGESTS: usize = 16;
const USUAL_FILE: u64 = 128 << 10;

/// A source's items are taken to be like so many of them.
const PROBES: u64 = 64;

#[derive(Clone)]
pub(super) struct Source {
    /// Its number and name, in a mixture.
    pub label: Option<Arc<(usize, String)>>,
    /// By their numbers. In a mixture, it has the one of its own number.
    pub datasets: Range<usize>,
    /// For each of those, its samples in [`PROBES`] items.
    parts: Vec<u64>,
    /// Of its datasets, and of how its items are made of them.
    fingerprint: String,
}

#[derive(Clone)]
pub(super) struct Sources {
    pub all: Vec<Source>,
    /// Those of the sources, and then any of their large files' chunks.
    pub datasets: Vec<Dataset>,
    pub fetchers: Vec<Arc<Fetcher>>,
    pub items: Arc<Items>,
    pub stages: Vec<Weights>,
    /// The sources in an order that depends neither on how they were listed nor on later stages.
    ranked: Vec<usize>,
}

impl Sources {
    /// One source, and no mixture.
    pub fn of(datasets: Vec<Dataset>, nest: Nest) -> Self {
        Self::new(vec![(None, datasets, nest)], vec![Weights { from: 0, each: vec![1] }])
    }

    /// The nests number the datasets through.
    pub fn new(named: Vec<(Option<String>, Vec<Dataset>, Nest)>, stages: Vec<Weights>) -> Self {
        let (mut all, mut datasets, mut nests) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (name, own, nest)) in named.into_iter().enumerate() {
            let (first, label) = (datasets.len(), name.map(|name| Arc::new((number, name))));
            datasets.extend(own);
            let (fingerprint, parts) = (fingerprint(&nest, &datasets), Vec::new());
            all.push(Source { label, datasets: first..datasets.len(), parts, fingerprint });
            nests.push(nest);
        }
        let items = Arc::new(Items::new(nests));
        for (number, Source { datasets, parts, .. }) in all.iter_mut().enumerate() {
            let (range, len) = (items.range(number), items.sources[number].0.len());
            let probe =
                |nth| range.start + (u128::from(nth) * u128::from(len) / u128::from(PROBES)) as u64;
            *parts = vec![if len == 0 { PROBES } else { 0 }; datasets.len()];
            for sample in (0..PROBES).filter(|_| len > 0).flat_map(|nth| items.samples(probe(nth)))
            {
                parts[sample.source - datasets.start] += 1;
            }
        }
        let fetchers = datasets.iter().map(|data| data.fetcher().clone()).collect();
        let mut this = Self { all, datasets, fetchers, items, stages, ranked: Vec::new() };
        let mut ranked: Vec<usize> = (0..this.all.len()).collect();
        ranked.sort_by_cached_key(|&source| {
            let weighted = this.first_stage(source).map(|it| (it, this.stages[it].each[source]));
            let first_stage = weighted.unwrap_or((usize::MAX, 0));
            (this.len(source), first_stage, &this.all[source].fingerprint, this.name(source))
        });
        this.ranked = ranked;
        this
    }

    /// Just these items of the only source.
    pub fn subset(&self, items: Arc<[u64]>) -> Self {
        Self::of(self.datasets.clone(), self.items.sources[0].0.clone().subset(items))
    }

    /// Has only the first chunks of a dataset's large files read ahead.
    pub fn add_chunks(&mut self, dataset: usize, (chunks, firsts): &FirstChunks) {
        let source = self.datasets.len();
        let pair = |&(file, index): &(u64, u64)| {
            (SampleId { source: dataset, index: file }, SampleId { source, index })
        };
        Arc::make_mut(&mut self.items).first_chunks.extend(firsts.iter().map(pair));
        self.fetchers.push(chunks.fetcher().clone());
        self.datasets.push(chunks.clone());
    }

    pub fn is_a_mix(&self) -> bool {
        self.all[0].label.is_some()
    }

    /// Whether a source's items are the samples of one dataset, as they are.
    pub fn is_whole(&self, source: usize) -> bool {
        matches!(self.items.sources[source].0, Nest::Dataset(..))
    }

    /// A source's items.
    pub fn len(&self, source: usize) -> u64 {
        self.items.sources[source].0.len()
    }

    /// For each of the sources' datasets, about how many of its samples are read.
    pub fn samples_read(&self) -> impl Iterator<Item = u64> {
        self.all.iter().enumerate().flat_map(move |(number, source)| {
            let items = self.first_stage(number).map_or(0, |_| self.len(number));
            let samples =
                move |&part: &u64| u128::from(items) * u128::from(part.max(1)) / u128::from(PROBES);
            source.parts.iter().map(samples).map(move |samples| (samples as u64).max(items.min(1)))
        })
    }

    pub fn name(&self, source: usize) -> &str {
        self.all[source].label.as_deref().map_or("", |(_, name)| name)
    }

    /// What a message calls it all.
    pub fn title(&self) -> &str {
        if self.is_a_mix() { "the mixture" } else { self.datasets[0].name() }
    }

    /// The first stage in which a source has weight.
    pub fn first_stage(&self, source: usize) -> Option<usize> {
        self.stages.iter().position(|stage| stage.each[source] > 0)
    }

    /// Each source's place in their fixed order.
    pub fn ranks(&self) -> Vec<usize> {
        let mut ranks = vec![0; self.ranked.len()];
        self.ranked.iter().enumerate().for_each(|(rank, &source)| ranks[source] = rank);
        ranks
    }

    /// The number of the stage that a position is in.
    pub fn stage_at(&self, position: u64) -> usize {
        self.stages.partition_point(|stage| stage.from <= position) - 1
    }

    /// Each source's part of the weights at a position.
    pub fn shares(&self, position: u64) -> impl Iterator<Item = f64> {
        let weights = &self.stages[self.stage_at(position)].each;
        let all = weights.iter().sum::<u64>() as f64;
        weights.iter().map(move |&weight| weight as f64 / all)
    }

    /// How often a position there is one given sample of each source.
    pub fn rates(&self, position: u64) -> impl Iterator<Item = f64> {
        self.shares(position).enumerate().map(|(source, share)| share / self.len(source) as f64)
    }

    /// The size of a source's item, over the datasets that `of` has a sample's size for.
    pub fn item_size(&self, source: usize, of: impl Fn(&Fetcher) -> Option<u64>) -> Option<u64> {
        let Source { datasets, parts, .. } = &self.all[source];
        let sizes = self.fetchers[datasets.clone()].iter().zip(parts);
        let sizes =
            sizes.filter_map(|(it, &part)| Some(u128::from(of(it)?) * u128::from(part.max(1))));
        sizes.reduce(|sum, size| sum + size).map(|sum| sum.div_ceil(PROBES.into()) as u64)
    }

    /// The mean size of an item in a stage, over the sources that have one.
    fn mean(&self, stage: &Weights, of: impl Fn(&Fetcher) -> Option<u64>) -> Option<u64> {
        let sizes = stage.each.iter().enumerate();
        let sizes = sizes
            .filter_map(|(it, &weight)| Some([self.item_size(it, &of)?, weight].map(u128::from)));
        let (bytes, weights) =
            sizes.fold((0, 0), |(bytes, all), [size, it]| (bytes + size * it, all + it));
        bytes.checked_div(weights).map(|mean: u128| mean as u64)
    }

    /// In the stage where that is largest.
    pub fn mean_size(&self) -> u64 {
        let of = |stage| self.mean(stage, |fetcher| Some(fetcher.mean_size()));
        self.stages.iter().filter_map(of).max().unwrap_or(0)
    }

    /// In the first stage that has any.
    pub fn mean_in_shards(&self) -> Option<u64> {
        self.stages.iter().find_map(|stage| self.mean(stage, |it| it.manifest.mean_in_shards()))
    }

    /// This bears on the order, so it must depend neither on later stages nor on whether files were listed.
    pub fn mean_for_lanes(&self) -> u64 {
        let of = |it: &Fetcher| Some(it.manifest.mean_in_shards().unwrap_or(USUAL_FILE));
        self.mean(&self.stages[0], of).unwrap_or(USUAL_FILE)
    }

    /// The stores' limiters, each once.
    pub fn limiters(&self) -> Vec<&Arc<SharedLimiter>> {
        let mut limiters: Vec<_> = self.fetchers.iter().map(|it| &it.store.limiter).collect();
        limiters.sort_unstable_by_key(|limiter| Arc::as_ptr(limiter));
        limiters.dedup_by_key(|limiter| Arc::as_ptr(limiter));
        limiters
    }

    /// Those of the sources' datasets. Chunks are read through the same stores.
    pub fn stores(&self) -> impl Iterator<Item = &StoreClient> {
        let own = self.all.last().map_or(0, |source| source.datasets.end);
        self.fetchers[..own].iter().map(|fetcher| &*fetcher.store)
    }

    pub fn hedges(&self) -> u64 {
        self.stores().map(StoreClient::hedges).sum()
    }

    pub fn sample(&self, SampleId { source, index }: SampleId, payload: Bytes) -> Result<Sample> {
        let label = self.all.get(source).and_then(|source| source.label.clone());
        Ok(Sample { source: label, ..self.datasets[source].sample(index, payload)? })
    }

    /// The key of an item's first sample, in its dataset.
    pub fn key(&self, item: u64) -> String {
        let SampleId { source, index } = self.items.first(item);
        self.datasets[source].key(index).unwrap_or_default()
    }

    /// The same, in a mixture as if each source were a folder.
    pub fn path(&self, item: u64) -> String {
        self.in_source(self.items.source(item), self.key(item))
    }

    pub fn in_source(&self, source: usize, key: String) -> String {
        if self.is_a_mix() { format!("{}/{key}", self.name(source)) } else { key }
    }

    pub fn fingerprint(&self) -> String {
        match self.is_a_mix() {
            true => self.mark(&self.stages[0]).1,
            false => self.all[0].fingerprint.clone(),
        }
    }

    /// See [`crate::format::stored::digest`].
    pub fn digest(&self) -> String {
        let first = self.weighted(&self.stages[0]).flat_map(|it| self.all[it].datasets.clone());
        first
            .take(DIGESTS)
            .map(|dataset| self.fetchers[dataset].manifest.digest())
            .collect::<Vec<_>>()
            .join(";")
    }

    pub fn marks(&self) -> Vec<StageMark> {
        self.stages.iter().map(|stage| self.mark(stage)).collect()
    }

    pub fn numbering(&self) -> String {
        self.digest_of(0..self.all.len())
    }

    fn mark(&self, stage: &Weights) -> StageMark {
        let weights: Vec<u64> = self.weighted(stage).map(|source| stage.each[source]).collect();
        StageMark(stage.from, self.digest_of(self.weighted(stage)), short(digest("", &weights)))
    }

    fn weighted(&self, stage: &Weights) -> impl Iterator<Item = usize> {
        self.ranked.iter().copied().filter(|&source| stage.each[source] > 0)
    }

    fn digest_of(&self, sources: impl Iterator<Item = usize>) -> String {
        let describe = |source| {
            let name = self.name(source);
            format!("{} {name}{}", name.len(), self.all[source].fingerprint)
        };
        short(digest(&sources.map(describe).collect::<String>(), &[]))
    }
}

fn fingerprint(nest: &Nest, datasets: &[Dataset]) -> String {
    let of = |part| fingerprint(part, datasets);
    match nest {
        Nest::Dataset(number, _) => datasets[*number].fingerprint(),
        Nest::Subset(whole, items) => digest(&of(whole), items),
        Nest::Concat(parts) => {
            digest(&String::from_iter(parts.iter().map(|(it, _)| of(it) + "+")), &[])
        }
        Nest::Stack(parts) => digest(&String::from_iter(parts.iter().map(|it| of(it) + "&")), &[]),
    }
}

pub(super) fn digest(prefix: &str, indices: &[u64]) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(prefix.as_bytes());
    for chunk in indices.chunks(4096) {
        hasher.update(&chunk.iter().flat_map(|index| index.to_le_bytes()).collect::<Vec<_>>());
    }
    hasher.finalize().to_hex().to_string()
}

fn short(mut digest: String) -> String {
    digest.truncate(16);
    digest
}
