//! A store whose timing the test decides.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use tailcut::{
    CacheBuilder, Content, Error, ErrorKind, LoaderBuilder, Object, Request, Result, Sample,
    Source,
    blocking::{Cache, Dataset, Loader},
};
use tempfile::TempDir;

/// On a busy machine any read may miss this. A test that needs only the held samples to be late
/// has the others cached first, with [`Stage::with_late`].
pub const DEADLINE: Duration = Duration::from_millis(400);
pub const NEVER: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Script {
    pub objects: BTreeMap<String, u64>,
    pub size: usize,
    /// Reads of these keys wait until the key is taken out.
    pub held: HashSet<String>,
    /// The first read of these keys never ends.
    pub first_hangs: HashSet<String>,
    /// This many reads of a key fail in this way.
    pub failures: HashMap<String, (ErrorKind, u32)>,
    pub reads: HashMap<String, u32>,
    pub answers: HashMap<String, u32>,
    pub listings: u32,
    pub down: bool,
}

#[derive(Clone)]
pub struct Stage {
    name: String,
    script: Arc<Mutex<Script>>,
    pub folder: Arc<TempDir>,
}

/// Four classes, in folders that sort in index order.
pub fn key(index: u64, len: u64) -> String {
    format!("class{}/{index:06}", index * 4 / len)
}

impl Stage {
    pub fn new(len: u64, size: usize) -> Self {
        let script = Script {
            objects: (0..len).map(|i| (key(i, len), 0)).collect(),
            size,
            ..Script::default()
        };
        Self {
            name: "stage".into(),
            script: Arc::new(Mutex::new(script)),
            folder: Arc::new(scratch()),
        }
    }

    pub fn named(&self, name: &str) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    pub fn key(&self, index: u64) -> String {
        key(index, self.script().objects.len() as u64)
    }

    pub fn hold(&self, indices: &[u64]) {
        let keys = indices.iter().map(|&index| self.key(index)).collect();
        self.script().held = keys;
    }

    pub fn reads(&self) -> u32 {
        self.script().reads.values().sum()
    }

    /// Without hedges, so that reads can be counted.
    pub fn cache(&self) -> CacheBuilder<Cache> {
        Cache::builder(self.folder.path().join("cache")).hedge_budget(0.0)
    }

    pub fn open(&self) -> Dataset {
        self.open_in(self.cache())
    }

    pub fn open_in(&self, cache: CacheBuilder<Cache>) -> Dataset {
        cache.open().unwrap().dataset_from(self.clone()).open().unwrap()
    }

    /// Holds `late` back, and caches all other samples.
    pub fn with_late(&self, cache: CacheBuilder<Cache>, late: &[u64]) -> Dataset {
        self.hold(late);
        let data = self.open_in(cache);
        cache_only(&data, (0..data.len()).filter(|index| !late.contains(index)));
        data
    }

    pub fn check(&self, sample: &Sample) {
        let script = self.script();
        assert_eq!(sample.key(), key(sample.index(), script.objects.len() as u64));
        assert_eq!(
            sample.data(),
            &content(sample.key(), script.objects[sample.key()], script.size)
        );
    }

    /// The indices that an epoch serves, every sample checked.
    pub fn serve(&self, batches: impl Iterator<Item = Result<Vec<Sample>>>) -> Vec<u64> {
        batches
            .flat_map(Result::unwrap)
            .inspect(|sample| self.check(sample))
            .map(|sample| sample.index())
            .collect()
    }

    /// The order that `loader` plans for an epoch, read through another name so that nothing is cached.
    pub fn plan(&self, epoch: u64, loader: impl Fn(&Dataset) -> LoaderBuilder<Loader>) -> Vec<u64> {
        let calm = Self::new(self.script().objects.len() as u64, 1);
        let data = calm.open_in(calm.cache().capacity(0));
        calm.serve(loader(&data).on_late(tailcut::OnLate::Wait).build().unwrap().epoch(epoch))
    }
}

fn content(key: &str, version: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new()
        .update(format!("{key} {version}").as_bytes())
        .finalize_xof()
        .fill(&mut bytes);
    bytes
}

impl Source for Stage {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        let mut script = self.script();
        script.listings += 1;
        let object = |(key, version): (&String, &u64)| {
            Ok(Object::new(key, script.size as u64, version.to_string()))
        };
        let objects = match script.down {
            true => vec![Err(Error::new(ErrorKind::Unavailable, "the stage is down"))],
            false => script.objects.iter().rev().map(object).collect(),
        };
        futures::stream::iter(objects).boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        let key = request.key;
        *self.script().reads.entry(key.clone()).or_default() += 1;
        async move {
            let hangs = self.script().first_hangs.remove(&key);
            while hangs || self.script().held.contains(&key) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            let mut script = self.script();
            if let Some((kind, left @ 1..)) = script.failures.get_mut(&key) {
                *left -= 1;
                return Err(Error::new(*kind, format!("{key} failed")));
            }
            let version = *script
                .objects
                .get(&key)
                .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("no {key}")))?;
            *script.answers.entry(key.clone()).or_default() += 1;
            Ok(Content::new(content(&key, version, script.size)).with_version(version.to_string()))
        }
        .boxed()
    }
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "never: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// In memory, since one `fsync` of a busy disk can take seconds.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// Reads samples into a cache that has no others of this dataset.
pub fn cache_only(data: &Dataset, indices: impl IntoIterator<Item = u64>) {
    let indices = Vec::from_iter(indices);
    data.get_many(&indices).unwrap();
    wait_until_resident(data, indices.len() as u64);
}

/// A sample whose write is slow is handed out before the cache has it.
pub fn wait_until_resident(data: &Dataset, samples: u64) {
    eventually("every write has ended", || data.residency().unwrap().resident == samples);
}

pub fn sorted(mut indices: Vec<u64>) -> Vec<u64> {
    indices.sort_unstable();
    indices
}
