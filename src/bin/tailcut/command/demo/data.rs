//! The demo's dataset: made on the spot, or the first part of the user's.

use std::{ffi::OsStr, fs, io, path::Path, sync::Arc, time::Duration};

use futures::{StreamExt, future::BoxFuture};
use tailcut::{
    Content, Object, Refresh, Request, Source,
    blocking::Cache,
    internal::{Location, Settings},
};
use tokio::runtime::Runtime;

use super::super::{
    failure::{Failure, Outcome},
    options::Options,
};

const SAMPLE_BYTES: usize = 8 << 10;
const CLASSES: u64 = 10;
/// Every row of the table reads the dataset, and keeps a copy of its own.
const MOST_BYTES: u64 = 128 << 20;
const LISTING_TIMEOUT: Duration = Duration::from_secs(60);

pub struct DemoData {
    pub source: Arc<dyn Source>,
    /// Never empty, and sorted by key, so a sample's index is its place here.
    pub objects: Vec<Object>,
}

pub fn make(folder: &Path, samples: u64) -> io::Result<()> {
    let mut noise = blake3::Hasher::new().finalize_xof();
    let mut bytes = vec![0; SAMPLE_BYTES];
    (0..CLASSES).try_for_each(|class| fs::create_dir_all(folder.join(class.to_string())))?;
    (0..samples).try_for_each(|sample| {
        noise.fill(&mut bytes);
        fs::write(folder.join(format!("{}/{sample}.bin", sample % CLASSES)), &bytes)
    })
}

impl DemoData {
    /// Takes `most` samples or fewer, and lists no more than those.
    pub fn open(place: &OsStr, most: u64, options: &Options, runtime: &Runtime) -> Outcome<Self> {
        let source = Location::parse(&place.to_string_lossy())?.open(&Settings::default())?;
        let timeout = options.timeout.unwrap_or(LISTING_TIMEOUT);
        let listed = match options.include.is_empty() {
            true => runtime.block_on(first_objects(&*source, most, timeout)),
            false => Vec::new(),
        };

        // The library knows which objects are samples, what a manifest is and what to say when
        // there is nothing to read.
        let cache = Cache::builder("").capacity(0).hedge_budget(0.0).timeout(timeout).open()?;
        let keys = listed.iter().map(|object| object.key.clone());
        let keys = keys.filter(|key| !tailcut::internal::is_litter(key));
        let in_shards =
            listed.iter().any(|object| tailcut::internal::is_named_like_a_shard(&object.key));
        let chosen = (!in_shards && !listed.is_empty())
            .then(|| cache.dataset(place).keys(keys).open().ok())
            .flatten();
        let (source, mut objects): (_, Vec<_>) = match chosen {
            Some(samples) => {
                let is_sample = |object: &Object| samples.index_of(&object.key).is_some();
                (source, listed.into_iter().filter(is_sample).collect())
            }
            None => {
                let data = options.open(cache.dataset(place), None, Refresh::Always)?;
                if data.format() != tailcut::Format::Files {
                    return Self::from_shards(&data, most);
                }
                let object = |index| Some(Object::new(data.key(index)?, data.size(index)?, ""));
                let objects = (0..data.len().min(most)).filter_map(object).collect();
                (Arc::new(Indexed((*data).clone())) as Arc<dyn Source>, objects)
            }
        };

        objects.sort_by(|a, b| a.key.cmp(&b.key));
        let mut room = MOST_BYTES;
        objects.retain(|object| room.checked_sub(object.size).map(|left| room = left).is_some());
        if objects.is_empty() {
            return Err(Failure::new(format_args!(
                "{} has no samples that are known to be small; give the demo a folder of small files, or nothing",
                source.name()
            )));
        }
        Ok(Self { source, objects })
    }

    /// The first samples of a dataset in shards, as if each were a file.
    fn from_shards(data: &tailcut::blocking::Dataset, most: u64) -> Outcome<Self> {
        let mut room = MOST_BYTES;
        let fits = |&index: &u64| {
            room.checked_sub(data.size(index).unwrap_or(0)).map(|left| room = left).is_some()
        };
        let samples =
            data.get_many(&(0..data.len().min(most)).take_while(fits).collect::<Vec<_>>())?;
        let content = |sample: &tailcut::Sample| {
            sample.fields().map(|(_, bytes)| bytes).collect::<Vec<_>>().concat().into()
        };
        let held = InMemory(
            samples
                .iter()
                .map(|sample| (format!("{:08}", sample.index()), content(sample)))
                .collect(),
            data.name().to_owned(),
        );
        let objects =
            held.0.iter().map(|(key, bytes)| Object::new(key, bytes.len() as u64, "")).collect();
        Ok(Self { source: Arc::new(held), objects })
    }

    pub fn bytes(&self) -> u64 {
        self.objects.iter().map(|object| object.size).sum()
    }
}

async fn first_objects(source: &dyn Source, most: u64, timeout: Duration) -> Vec<Object> {
    let (mut listing, mut objects) = (source.list().take(most as usize), Vec::new());
    while let Ok(Some(Ok(object))) = tokio::time::timeout(timeout, listing.next()).await {
        objects.push(object);
    }
    objects
}

/// The store behind a manifest, with neither a cache nor hedges.
struct Indexed(tailcut::Dataset);

impl Source for Indexed {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, tailcut::Result<Content>> {
        Box::pin(async move { Ok(Content::new(self.0.get(&request.key).await?.data().clone())) })
    }
}

/// Samples in memory, and their dataset's name.
struct InMemory(std::collections::BTreeMap<String, tailcut::Bytes>, String);

impl Source for InMemory {
    fn name(&self) -> &str {
        &self.1
    }

    fn read(&self, request: Request) -> BoxFuture<'_, tailcut::Result<Content>> {
        Box::pin(
            async move { Ok(Content::new(self.0.get(&request.key).cloned().unwrap_or_default())) },
        )
    }
}
