//! The demo's dataset: made on the spot, or the first part of the user's.

use std::{collections::BTreeMap, ffi::OsStr, fs, io, path::Path, sync::Arc, time::Duration};

use futures::StreamExt;
use tailcut::{
    Bytes, Content, Object, Refresh, Request, Sample, Source,
    blocking::{Cache, Dataset},
    internal::{Location, Settings, is_litter, is_named_like_a_shard, runtime},
};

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
    pub name: String,
    origin: SampleOrigin,
    /// Never empty, and sorted by key, so a sample's index is its place here.
    pub objects: Vec<Object>,
}

enum SampleOrigin {
    Store(Arc<dyn Source>),
    /// The store behind a manifest, with neither a cache nor hedges.
    Manifest(tailcut::Dataset),
    /// Samples of shards, by key.
    Memory(BTreeMap<String, Bytes>),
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
    pub fn open(place: &OsStr, most: u64, options: &Options) -> Outcome<Self> {
        let source = Location::parse(&place.to_string_lossy())?.open(&Settings::default())?;
        let timeout = options.timeout.unwrap_or(LISTING_TIMEOUT);
        let listed = match options.include.is_empty() {
            true => runtime()?.block_on(first_objects(&*source, most, timeout)),
            false => Vec::new(),
        };

        // The library knows which objects are samples, what a manifest is and what to say when
        // there is nothing to read.
        let cache = Cache::builder("").capacity(0).hedge_budget(0.0).timeout(timeout).open()?;
        let keys = listed.iter().map(|object| object.key.clone());
        let keys = keys.filter(|key| !is_litter(key));
        let in_shards = listed.iter().any(|object| is_named_like_a_shard(&object.key));
        let chosen = (!in_shards && !listed.is_empty())
            .then(|| cache.dataset(place).keys(keys).open().ok())
            .flatten();
        let (name, origin, mut objects): (_, _, Vec<_>) = match chosen {
            Some(samples) => {
                let is_sample = |object: &Object| samples.index_of(&object.key).is_some();
                let objects = listed.into_iter().filter(is_sample).collect();
                (source.name().to_owned(), SampleOrigin::Store(source), objects)
            }
            None => {
                let data = options.open(cache.dataset(place), None, Refresh::Always)?;
                if data.format() != tailcut::Format::Files {
                    return Self::from_shards(&data, most);
                }
                let object = |index| Some(Object::new(data.key(index)?, data.size(index)?, ""));
                let objects = (0..data.len().min(most)).filter_map(object).collect();
                (data.name().to_owned(), SampleOrigin::Manifest((*data).clone()), objects)
            }
        };

        objects.sort_by(|a, b| a.key.cmp(&b.key));
        let mut room = MOST_BYTES;
        objects.retain(|object| room.checked_sub(object.size).map(|left| room = left).is_some());
        if objects.is_empty() {
            return Err(Failure::new(format_args!(
                "{name} has no samples that are known to be small; give the demo a folder of small files, or nothing"
            )));
        }
        Ok(Self { name, origin, objects })
    }

    /// The first samples of a dataset in shards, as if each were a file.
    fn from_shards(data: &Dataset, most: u64) -> Outcome<Self> {
        let mut room = MOST_BYTES;
        let fits = |&index: &u64| {
            room.checked_sub(data.size(index).unwrap_or(0)).map(|left| room = left).is_some()
        };
        let samples =
            data.get_many(&(0..data.len().min(most)).take_while(fits).collect::<Vec<_>>())?;
        let entry = |sample: &Sample| {
            let fields: Vec<_> = sample.fields().map(|(_, bytes)| bytes).collect();
            (format!("{:08}", sample.index()), Bytes::from(fields.concat()))
        };
        let held: BTreeMap<_, _> = samples.iter().map(entry).collect();
        let objects = held.iter().map(|(key, it)| Object::new(key, it.len() as u64, "")).collect();
        Ok(Self { name: data.name().to_owned(), origin: SampleOrigin::Memory(held), objects })
    }

    pub async fn read(&self, request: Request) -> tailcut::Result<Content> {
        Ok(Content::new(match &self.origin {
            SampleOrigin::Store(source) => return source.read(request).await,
            SampleOrigin::Manifest(data) => data.get(&request.key).await?.data().clone(),
            SampleOrigin::Memory(held) => held.get(&request.key).cloned().unwrap_or_default(),
        }))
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
