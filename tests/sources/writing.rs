//! What the tests of writes share.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Write,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use tailcut::{
    Result,
    internal::{Journal, Limits, Location, Settings, Unfinished, Uploader},
};

use crate::support::bytes_of;

pub const PART: usize = 8 << 20;
/// Three parts, the last one short.
pub static LARGE: LazyLock<Bytes> = LazyLock::new(|| bytes_of("large", 2 * PART + 70_001).into());

/// How an uploader is opened. By default nothing is sent twice unless it has failed.
pub struct Setup {
    pub options: BTreeMap<String, String>,
    pub hedge_budget: f64,
    pub timeout: Duration,
    pub rate: Option<u64>,
    pub reads_are_due: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Setup {
    pub fn new(options: BTreeMap<String, String>) -> Self {
        let timeout = Duration::from_secs(600);
        Self { options, hedge_budget: 0.0, timeout, rate: None, reads_are_due: Arc::new(|| false) }
    }

    pub fn try_open(self, url: &str) -> Result<Arc<Uploader>> {
        let (at, settings) =
            (Location::parse(url)?, Settings { options: self.options, ..Settings::default() });
        let Self { hedge_budget, timeout, .. } = self;
        let limits =
            Limits { hedge_budget, concurrency: settings.threads, timeout, patience: timeout };
        Uploader::open(&at, &settings, limits, self.rate, self.reads_are_due)
    }

    pub fn open(self, url: &str) -> Arc<Uploader> {
        self.try_open(url).unwrap()
    }
}

/// A journal in memory, which clones share.
#[derive(Clone, Default)]
pub struct Notes(Arc<Mutex<Vec<Unfinished>>>);

impl Notes {
    pub fn uploads(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn last(&self) -> Option<Unfinished> {
        self.0.lock().unwrap().last().cloned()
    }

    /// The parts noted for the last upload, sorted.
    pub fn parts(&self) -> Vec<u32> {
        let parts = self.last().map(|last| last.parts).unwrap_or_default();
        let mut numbers: Vec<_> = parts.into_iter().map(|(number, _)| number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// For an upload that goes on.
    pub fn resuming(unfinished: &Unfinished) -> Self {
        Self(Arc::new(Mutex::new(vec![Unfinished { parts: Vec::new(), ..unfinished.clone() }])))
    }
}

impl Journal for Notes {
    fn begun<'a>(&'a self, upload: &'a str) -> BoxFuture<'a, Result<()>> {
        self.0.lock().unwrap().push(Unfinished { upload: upload.into(), parts: Vec::new() });
        Box::pin(async { Ok(()) })
    }

    fn sent(&self, part: u32, tag: &str) {
        self.0
            .lock()
            .unwrap()
            .last_mut()
            .expect("a part came first")
            .parts
            .push((part, tag.into()));
    }
}

pub fn file_of(bytes: &[u8]) -> Arc<File> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Arc::new(file)
}

pub async fn send(uploader: &Arc<Uploader>, key: &str, bytes: &[u8], notes: &Notes) -> Result<()> {
    uploader.send(key, file_of(bytes), bytes.len() as u64, None, Arc::new(notes.clone())).await
}

/// Sends the rest of [`LARGE`], and gives what was noted meanwhile.
pub async fn resume(uploader: &Arc<Uploader>, key: &str, unfinished: Unfinished) -> Notes {
    let (notes, size) = (Notes::resuming(&unfinished), LARGE.len() as u64);
    uploader
        .send(key, file_of(&LARGE), size, Some(unfinished), Arc::new(notes.clone()))
        .await
        .unwrap();
    notes
}

/// Leaves an upload of [`LARGE`] with only its first part sent. A stream cuts it as `send` does.
pub async fn interrupted(uploader: &Arc<Uploader>, key: &str) -> Unfinished {
    let notes = Arc::new(Notes::default());
    let mut stream = uploader.stream(key, notes.clone());
    stream.write(LARGE.slice(..PART + 1)).await.unwrap();
    until(|| notes.parts() == [0]).await;
    notes.last().unwrap()
}

pub async fn holds(uploader: &Uploader, key: &str, bytes: &[u8]) -> bool {
    uploader.get(key, None).await.unwrap().is_some_and(|found| found == bytes)
}

pub async fn keys(uploader: &Uploader, folder: &str) -> Vec<String> {
    uploader.list(folder).await.unwrap().into_iter().map(|object| object.key).collect()
}

pub async fn until(condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), waiting).await.expect("it never came about");
}
