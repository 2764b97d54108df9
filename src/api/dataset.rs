//! Exact reads of a dataset.

use std::{
    path::Path,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures::future::Either;

use super::{
    Cache, Sample,
    background::Background,
    run::RunContext,
    sample::Fields,
    stand_ins::{Substituted, Substitution},
};
use crate::{
    CopyStatus, Error, ErrorKind, Format, Refresh, Result, Value,
    format::{
        folder::{Recognised, partitions},
        shard,
        stored::manifest::{Manifest, Spot},
    },
    index,
    read::{Fetcher, LocalView, PendingRead},
    store::{Primary, StoreClient},
    sys::{Lock, page_cache::Reach, raise_descriptor_limit, runtime, spawn},
};

/// Misses of one `get_many` that are asked for at a time.
const MANY: usize = 1 << 14;
/// Hits of one `get_many` that the disk is told of at a time.
const AT_ONCE: usize = 256;
/// What a dataset may need of the process's limit, with its table and its segments.
const DESCRIPTORS: u64 = 16;

/// A dataset's samples, numbered from 0 in the order of their key list, or else of their sorted
/// keys. Clones share it.
#[derive(Clone, derive_more::Debug)]
#[debug("Dataset {{ name: {:?}, len: {}, .. }}", self.name(), self.len())]
pub struct Dataset(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub cache: Cache,
    pub fetcher: Arc<Fetcher>,
    pub run: RunContext,
    pub background: Background,
    pub substitution: Substitution,
    pub substituted: Mutex<Substituted>,
    pub refresh: Refresh,
    /// The chunks of its large files, from when one is first opened.
    pub chunks: tokio::sync::OnceCell<Option<Dataset>>,
}

impl Inner {
    /// With a `primary`, cached files are checked once in the run. This may wait for the folder's owner.
    pub fn open(
        cache: Cache,
        store: Arc<StoreClient>,
        manifest: Manifest,
        primary: Option<Arc<Primary>>,
        run: RunContext,
    ) -> Self {
        let since = primary.as_ref().map(|_| run.began());
        let disk = LocalView::open(cache.tier(), store.name(), &manifest, since);
        let fetcher =
            Arc::new(Fetcher::new(store, manifest, disk, primary, cache.0.writing.clone()));
        let mut datasets = cache.0.datasets.locked();
        datasets.retain(|dataset| Weak::strong_count(dataset) > 0);
        datasets.push(Arc::downgrade(&fetcher));
        raise_descriptor_limit(datasets.len() as u64 * DESCRIPTORS);
        drop(datasets);
        let (substitution, substituted, refresh, chunks) = Default::default();
        let background = Background::new();
        Self { cache, fetcher, run, background, substitution, substituted, refresh, chunks }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.fetcher.abandoned.store(true, std::sync::atomic::Ordering::Relaxed);
    }
}

impl Dataset {
    /// The store's name, as [`Cache::status`] shows it.
    pub fn name(&self) -> &str {
        self.fetcher().store.name()
    }

    /// The cache that it is read through.
    pub fn cache(&self) -> &Cache {
        &self.0.cache
    }

    /// How many samples there are. There is always at least one.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.fetcher().manifest.len()
    }

    /// How many folder markers and system files were left out.
    #[doc(hidden)]
    pub fn left_out(&self) -> u64 {
        self.fetcher().manifest.about().left_out
    }

    /// Names the samples and their order, in hex. A copy in another store has the same one.
    pub fn fingerprint(&self) -> String {
        self.fetcher().manifest.fingerprint().to_string()
    }

    /// The key of a sample.
    pub fn key(&self, index: u64) -> Option<String> {
        self.fetcher().manifest.spot(index).map(|spot| spot.key().into_owned())
    }

    /// The number of the first sample with this key. A zip member's own name will do, if only one
    /// archive has it.
    pub fn index_of(&self, key: &str) -> Option<u64> {
        self.fetcher().manifest.find(key)
    }

    /// The size of a sample as it is stored, or an estimate if it is compressed with others.
    /// Unknown for files from a key list.
    pub fn size(&self, index: u64) -> Option<u64> {
        self.fetcher().manifest.spot(index)?.size()
    }

    /// The sum of all [`size`](Self::size)s.
    pub fn total_size(&self) -> Option<u64> {
        self.fetcher().manifest.total_bytes()
    }

    /// How its objects hold samples.
    pub fn format(&self) -> Format {
        self.fetcher().manifest.format()
    }

    /// How many files or shards it has.
    pub fn objects(&self) -> u64 {
        self.fetcher().manifest.objects()
    }

    /// What was recognised of its folder, and what was left out.
    #[doc(hidden)]
    pub fn recognised(&self) -> Recognised {
        self.fetcher().manifest.about().recognised.clone().unwrap_or_default()
    }

    /// How the dataset's own store, and then each mirror, has been doing in this process.
    pub fn copies(&self) -> Vec<CopyStatus> {
        self.fetcher().store.copies()
    }

    /// Writes the manifest to a path or a URL. It opens as this dataset without a listing. An older
    /// manifest there is replaced in one step, and any other file is left alone.
    pub async fn save_manifest(&self, path: impl AsRef<Path>) -> Result<()> {
        let (manifest, path) = (self.fetcher().manifest.clone(), path.as_ref().to_owned());
        spawn(index::write(self.0.cache.context().clone(), manifest, path)).await
    }

    /// Exactly this sample. A hit in memory is read on the calling thread; a miss is hedged and retried.
    pub async fn get(&self, key: &str) -> Result<Sample> {
        self.get_index(self.find(key)?).await
    }

    /// Exactly this sample, by its number.
    pub async fn get_index(&self, index: u64) -> Result<Sample> {
        match self.fetcher().local_apart(index).await {
            Some(bytes) => self.sample(index, bytes),
            None => self.sample(index, self.fetcher().read_now(&[index]).await?.remove(0)),
        }
    }

    /// Exactly these samples, in this order, with the misses read side by side.
    pub async fn get_many(&self, indices: &[u64]) -> Result<Vec<Sample>> {
        let (fetcher, mut misses) = (self.fetcher(), Vec::new());
        let mut samples = Vec::with_capacity(indices.len());
        for batch in indices.chunks(AT_ONCE) {
            for (&index, hit) in batch.iter().zip(fetcher.hits(batch, Reach::Memory)) {
                let sample = match hit.as_ref().and_then(|hit| Some((&hit.spot, hit.read()?))) {
                    Some((spot, payload)) => Some(self.sample_at(index, spot, payload)),
                    None => fetcher.in_memory(index).map(|payload| self.sample(index, payload)),
                };
                misses.extend(sample.is_none().then_some(samples.len()));
                samples.push(sample.transpose()?);
            }
        }
        let (cold, mut misses): (Vec<_>, Vec<_>) =
            misses.into_iter().partition(|&place| fetcher.may_hold(indices[place]));
        for places in cold.chunks(AT_ONCE) {
            let found =
                fetcher.read_from_disk(places.iter().map(|&place| indices[place]).collect());
            for (&place, payload) in places.iter().zip(found.await) {
                misses.extend(payload.is_none().then_some(place));
                samples[place] = payload.map(|it| self.sample(indices[place], it)).transpose()?;
            }
        }
        misses.sort_unstable_by_key(|&place| indices[place]);
        for places in misses.chunks(MANY) {
            let wanted: Vec<_> = places.iter().map(|&place| indices[place]).collect();
            for (&place, payload) in places.iter().zip(fetcher.read_now(&wanted).await?) {
                samples[place] = Some(self.sample(indices[place], payload)?);
            }
        }
        Ok(samples.into_iter().flatten().collect())
    }

    /// Exactly this sample, or [`ErrorKind::Deadline`]. The read then goes on, so asking again
    /// later is a hit.
    pub async fn get_within(&self, key: &str, deadline: Duration) -> Result<Sample> {
        self.get_index_within(self.find(key)?, deadline).await
    }

    /// The same by number, which tells the repeats of a key apart.
    #[doc(hidden)]
    pub async fn get_index_within(&self, index: u64, deadline: Duration) -> Result<Sample> {
        match self.within(index, deadline).await? {
            Either::Left(bytes) => self.sample(index, bytes),
            Either::Right(pending) => {
                self.finish_late_read(pending);
                let key = self.fetcher().spot(index)?.key();
                let (name, deadline) = (self.name(), humantime::format_duration(deadline));
                Err(Error::new(
                    ErrorKind::Deadline,
                    format_args!(
                        "{key} in {name} did not arrive within {deadline}; allow it longer"
                    ),
                ))
            }
        }
    }

    /// Starts to read these samples into the cache, in this order, and returns at once. It is a
    /// hint: errors are left for the read that wants the sample.
    pub fn prefetch(&self, indices: impl IntoIterator<Item = u64>) {
        let indices = indices.into_iter().filter(|&index| index < self.len()).collect();
        self.0.background.prefetch(self.fetcher().clone(), indices);
    }

    pub(crate) fn fetcher(&self) -> &Arc<Fetcher> {
        &self.0.fetcher
    }

    /// What another process of this run needs beside the manifest. It may hold signatures.
    pub(crate) fn run(&self) -> Bytes {
        self.0.run.0.clone()
    }

    pub(crate) fn finish_in_background(&self, pending: PendingRead) {
        self.0.background.spawn(async move { drop(pending.stored().await) });
    }

    /// Lets a read that was given up on finish, and keeps its sample ahead of others.
    pub(crate) fn finish_late_read(&self, pending: PendingRead) {
        pending.mark_late();
        pending.mark_awaited();
        self.finish_in_background(pending);
    }

    pub(crate) fn sample(&self, index: u64, payload: Bytes) -> Result<Sample> {
        self.sample_at(index, &self.fetcher().spot(index)?, payload)
    }

    /// Whether a sample's payload is its one field, as it is.
    pub(crate) fn is_plain(&self) -> bool {
        self.format().is_plain() && self.fetcher().manifest.partitions().is_empty()
    }

    fn sample_at(&self, index: u64, spot: &Spot<'_>, payload: Bytes) -> Result<Sample> {
        let manifest = &self.fetcher().manifest;
        let fields = match spot.map.filter(|_| !self.is_plain()) {
            None => Fields::Data(Value::Bytes(payload)),
            Some(map) => {
                let mut fields = shard::fields(self.format(), map.detail, payload)
                    .map_err(|error| self.fetcher().store.about(&spot.key(), &error))?;
                if !manifest.partitions().is_empty() {
                    let columns = manifest.reading().and_then(|reading| reading.columns.as_deref());
                    partitions::add(manifest.partitions(), columns, spot.entry.key, &mut fields);
                }
                Fields::Named(fields)
            }
        };
        Ok(Sample { index, key: spot.key().into_owned(), fields, instead_of: None, source: None })
    }

    pub(super) fn find(&self, key: &str) -> Result<u64> {
        let found = self.index_of(key).or_else(|| self.index_of(key.strip_prefix("./")?));
        found.ok_or_else(|| self.no_such_key(key))
    }

    /// A sample's bytes, or its pending read if that has not ended by the deadline.
    pub(super) async fn within(
        &self,
        index: u64,
        deadline: Duration,
    ) -> Result<Either<Bytes, PendingRead>> {
        if let Some(bytes) = self.fetcher().local_apart(index).await {
            return Ok(Either::Left(bytes));
        }
        let pending = self.fetcher().start_read(index)?;
        let timed = {
            let _timers = runtime()?.enter();
            tokio::time::timeout(deadline, pending.bytes())
        };
        match timed.await {
            Ok(bytes) => bytes.map(Either::Left),
            Err(_) => Ok(Either::Right(pending)),
        }
    }
}
