//! What the engine holds: the settings, when each dataset was used, what each table has seen, and
//! local values. Only the values matter enough that a failed write is an error.
//!
//! Sample bytes are in segments and not here, because an engine rewrites what it stores.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Engine,
    engine::{self, KeyValue},
    files::measure,
    folder::Folder,
};
use crate::{format::stored::codec, sys::files::create_private_dir};

/// Engines write behind our back; by this time they have.
const SETTLED: Duration = Duration::from_secs(1);

/// Below these sizes a rewrite gains little, and above them it would keep callers waiting.
const REWRITE: std::ops::Range<u64> = 128 << 10..16 << 20;

/// About what one value's entry takes up.
const ENTRY: u64 = 100;

/// Running out of something is no sign of damage, and a new catalogue would lose the local values.
const SHORTAGES: [&str; 6] = [
    "Too many open files",
    "No space left",
    "File too large",
    "Permission denied",
    "Read-only",
    "could not acquire lock",
];

/// Each says what is kept under it. The order of the variants is part of the stored format.
#[derive(Clone, Copy, Serialize)]
pub(super) enum Key {
    /// [`StoredSettings`].
    Settings,
    /// When this dataset was last used, in milliseconds since 1970.
    LastUsed(u64),
    /// This table's [`Reindexed`].
    Table(u64),
    /// Starts the keys under which the first release copied each segment's record headers.
    Notes,
    /// Where this local value's record lies.
    Value([u8; 16]),
    /// The catalogue's size after it was last rewritten, less the values evicted since.
    Rewritten,
    /// The bytes that were evicted for room: of this dataset, or in all.
    Evicted(Option<u64>),
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct StoredSettings {
    /// The last that a user gave.
    pub capacity: Option<u64>,
    /// No segment or table has had a number this high.
    pub numbers_below: u64,
}

/// What a table has made of the segments that were written under other tables.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Reindexed {
    /// It has seen all up to this number.
    pub through: u64,
    /// These hold little or nothing of its manifest.
    pub unused: Vec<u64>,
    /// Its manifest lists the whole store, so what it does not use is out of date.
    pub complete: bool,
}

pub(super) struct Catalogue {
    kind: Engine,
    engine: Option<Box<dyn KeyValue>>,
    path: PathBuf,
    /// Its bytes on disk.
    pub measured: u64,
    /// What recent writes may yet add.
    unsettled: u64,
    written_at: Instant,
}

impl Catalogue {
    /// Opens the folder's catalogue, or starts an empty one in place of one that will not open.
    pub fn open(folder: &Folder) -> io::Result<Self> {
        let kind = folder.engine();
        let path = folder.catalogue(kind);
        finish_rewrite(&path);
        let engine = kind.open(&path).or_else(|error| {
            if SHORTAGES.iter().any(|shortage| error.to_string().contains(shortage)) {
                return Err(error);
            }
            let folder = folder.path().display();
            tracing::warn!("the catalogue in {folder} is damaged ({error}); rebuilding it");
            fs::remove_dir_all(&path)?;
            kind.open(&path)
        })?;
        let notes = codec::encode(&Key::Notes);
        let has_notes = engine.scan(&notes).take(1).flatten().any(|it| it.0.starts_with(&notes));
        let (engine, measured) = (Some(engine), measure(&path).footprint);
        let mut catalogue =
            Self { kind, engine, path, measured, unsettled: 0, written_at: Instant::now() };
        if has_notes {
            catalogue.compact();
        }
        Ok(catalogue)
    }

    /// The space to set aside: an engine that compacts holds two copies for a while.
    pub fn footprint(&self) -> u64 {
        self.measured * 2 + self.unsettled
    }

    pub fn measure(&mut self) {
        if self.written_at.elapsed() > SETTLED {
            self.unsettled = 0;
        }
        let before = std::mem::replace(&mut self.measured, measure(&self.path).footprint);
        self.unsettled = self.unsettled.saturating_sub(2 * self.measured.saturating_sub(before));
    }

    /// Trades time for room: has the engine write what it has yet to, so that it can be measured.
    pub fn settle(&mut self) {
        if self.unsettled > 0 && self.flush().is_ok() {
            self.unsettled = 0;
            self.measure();
        }
        let rewritten: u64 = self.get(Key::Rewritten).unwrap_or(0);
        if REWRITE.contains(&self.measured) && self.measured / 3 >= rewritten / 2 {
            self.compact();
        }
    }

    /// Forgets evicted values, which brings the next rewrite nearer. It keeps its size meanwhile, and
    /// in a small cache it would displace every value before it had grown enough for one.
    pub fn forget(&mut self, values: &[Key]) {
        for &key in values {
            let _ = self.remove(key);
        }
        if let Some(rewritten) = self.get::<u64>(Key::Rewritten) {
            let _ = self.put(Key::Rewritten, rewritten.saturating_sub(ENTRY * values.len() as u64));
        }
    }

    /// Rewrites it though that is not due, and says whether that made it smaller.
    pub fn shrink(&mut self) -> bool {
        let before = self.measured;
        if REWRITE.contains(&before) {
            self.compact();
        }
        self.measured < before
    }

    fn compact(&mut self) {
        let _ = self.rewrite();
        let _ = fs::remove_dir_all(self.path.with_extension("new"));
        self.measure();
        let _ = self.put(Key::Rewritten, self.measured);
    }

    /// Copies what is live to a new catalogue. In a small cache, what sled never gives back of
    /// removed keys, and RocksDB's log, would otherwise come to crowd out the data.
    fn rewrite(&mut self) -> io::Result<()> {
        let (new, old) = (self.path.with_extension("new"), self.path.with_extension("old"));
        let copy = self.kind.open(&new)?;
        let [notes, values] = [Key::Notes, Key::Value([0; 16])].map(|key| codec::encode(&key));
        let before_notes = (self.engine()?.scan(&[]))
            .take_while(|entry| !entry.as_ref().is_ok_and(|(key, _)| *key >= notes));
        (before_notes.chain(self.engine()?.scan(&values)))
            .try_for_each(|entry| entry.and_then(|(key, value)| copy.put(&key, &value)))?;
        copy.flush()?;
        drop((copy, self.engine.take()));
        let swapped = fs::rename(&self.path, &old).and_then(|()| fs::rename(&new, &self.path));
        finish_rewrite(&self.path);
        self.engine = Some(self.kind.open(&self.path)?);
        swapped
    }

    fn engine(&self) -> io::Result<&dyn KeyValue> {
        let closed = || io::Error::other("the catalogue could not be opened again");
        self.engine.as_deref().ok_or_else(closed)
    }

    pub fn get<T: DeserializeOwned>(&self, key: Key) -> Option<T> {
        codec::decode(&self.engine().ok()?.get(&codec::encode(&key)).ok()??)
    }

    pub fn put(&mut self, key: Key, value: impl Serialize) -> io::Result<()> {
        let (key, value) = (codec::encode(&key), codec::encode(&value));
        self.writable(key.len() + value.len())?.put(&key, &value)
    }

    pub fn remove(&mut self, key: Key) -> io::Result<()> {
        let key = codec::encode(&key);
        self.writable(key.len())?.remove(&key)
    }

    pub fn flush(&self) -> io::Result<()> {
        self.engine()?.flush()
    }

    /// The engine, with room set aside for a write of this many bytes.
    fn writable(&mut self, bytes: usize) -> io::Result<&dyn KeyValue> {
        self.unsettled += 4 * (bytes + 16) as u64;
        self.written_at = Instant::now();
        self.engine()
    }
}

impl Engine {
    pub(super) fn open(self, path: &Path) -> io::Result<Box<dyn KeyValue>> {
        create_private_dir(path)?;
        let engine: Box<dyn KeyValue> = match self {
            Self::Sled => Box::new(engine::sled::open(path)?),
            #[cfg(feature = "rocksdb")]
            Self::RocksDb => Box::new(engine::rocksdb::open(path)?),
            #[cfg(not(feature = "rocksdb"))]
            Self::RocksDb => return Err(io::Error::other("built without RocksDB")),
        };
        engine.get(&codec::encode(&Key::Settings)).map(|_| engine)
    }
}

/// Leaves one whole catalogue at `path`, wherever a rewrite was killed.
fn finish_rewrite(path: &Path) {
    if !path.exists() {
        let _ = fs::rename(path.with_extension("old"), path);
    }
    for leftover in ["old", "new"] {
        let _ = fs::remove_dir_all(path.with_extension(leftover));
    }
}
