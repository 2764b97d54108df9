//! What a loader serves: one dataset, or a mixture's sources with their weights.

use std::sync::Arc;

use crate::{
    Dataset, Result, Sample,
    format::stored::state::StageMark,
    policy::order::{
        plan::{Items, Joined},
        stages::Weights,
    },
    read::Fetcher,
    store::SharedLimiter,
};

/// The sources whose contents a mixture's state tells from others of the same names.
const DIGESTS: usize = 16;
const USUAL_FILE: u64 = 128 << 10;

pub(super) struct Source {
    /// Its number and name, in a mixture.
    pub label: Option<Arc<(usize, String)>>,
    pub data: Dataset,
    /// Of the dataset, and of the subset if there is one.
    fingerprint: String,
}

pub(super) struct Sources {
    pub all: Vec<Source>,
    pub fetchers: Vec<Arc<Fetcher>>,
    pub joined: Arc<Joined>,
    pub stages: Vec<Weights>,
    /// The sources in an order that depends neither on how they were listed nor on later stages.
    ranked: Vec<usize>,
}

impl Sources {
    /// A dataset alone.
    pub fn of(data: Dataset, subset: Option<Arc<[u64]>>) -> Self {
        Self::new(vec![(None, data, Items { subset })], vec![Weights { from: 0, each: vec![1] }])
    }

    pub fn new(named: Vec<(Option<String>, Dataset, Items)>, stages: Vec<Weights>) -> Self {
        let joined = Joined::new(named.iter().map(|(_, data, items)| (items.clone(), data.len())));
        let source = |(number, (name, data, items)): (usize, (Option<String>, Dataset, Items))| {
            let whole = data.fingerprint();
            let fingerprint = items.subset.map(|subset| digest(&whole, &subset)).unwrap_or(whole);
            Source { label: name.map(|name| Arc::new((number, name))), data, fingerprint }
        };
        let all: Vec<Source> = named.into_iter().enumerate().map(source).collect();
        let fetchers = all.iter().map(|source| source.data.fetcher().clone()).collect();
        let mut this = Self { all, fetchers, joined: Arc::new(joined), stages, ranked: Vec::new() };
        let mut ranked: Vec<usize> = (0..this.all.len()).collect();
        ranked.sort_by_cached_key(|&source| {
            let weighted = this.first_stage(source).map(|it| (it, this.stages[it].each[source]));
            let first_stage = weighted.unwrap_or((usize::MAX, 0));
            (this.len(source), first_stage, &this.all[source].fingerprint, this.name(source))
        });
        this.ranked = ranked;
        this
    }

    pub fn is_a_mix(&self) -> bool {
        self.all[0].label.is_some()
    }

    /// The only one, unless it is a mixture.
    pub fn first(&self) -> &Dataset {
        &self.all[0].data
    }

    /// A source's items.
    pub fn len(&self, source: usize) -> u64 {
        let items = self.joined.range(source);
        items.end - items.start
    }

    pub fn name(&self, source: usize) -> &str {
        self.all[source].label.as_deref().map_or("", |(_, name)| name)
    }

    /// What a message calls it all.
    pub fn title(&self) -> &str {
        if self.is_a_mix() { "the mixture" } else { self.first().name() }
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

    /// The mean size of a sample in a stage, over the sources that `of` has one for.
    fn mean(&self, stage: &Weights, of: impl Fn(&Fetcher) -> Option<u64>) -> Option<u64> {
        let sizes = self.fetchers.iter().zip(&stage.each);
        let sizes = sizes.filter_map(|(it, &weight)| Some([of(it)?, weight].map(u128::from)));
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

    pub fn hedges(&self) -> u64 {
        self.fetchers.iter().map(|fetcher| fetcher.store.hedges()).sum()
    }

    pub fn sample(&self, item: u64, payload: bytes::Bytes) -> Result<Sample> {
        let id = self.joined.sample(item);
        let Source { label, data, .. } = &self.all[id.source];
        Ok(Sample { source: label.clone(), ..data.sample(id.index, payload)? })
    }

    /// An item's key in its dataset.
    pub fn key(&self, item: u64) -> String {
        let id = self.joined.sample(item);
        self.all[id.source].data.key(id.index).unwrap_or_default()
    }

    /// The same, in a mixture as if each source were a folder.
    pub fn path(&self, item: u64) -> String {
        self.in_source(self.joined.sample(item).source, self.key(item))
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
        let first = self.weighted(&self.stages[0]).take(DIGESTS);
        first.map(|source| self.fetchers[source].manifest.digest()).collect::<Vec<_>>().join(";")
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
