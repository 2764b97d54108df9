//! What the engine holds: the settings, when each dataset was used, what each table has seen, and
//! local values. Only the values matter enough that a failed write is an error.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Engine,
    engine::{self, KeyValue},
    folder::{Folder, create_private_dir, measure},
};
use crate::format::stored::{codec, table::RecordLocation};

/// Engines write behind our back; by this time they have.
const SETTLED: Duration = Duration::from_secs(1);

/// Below these sizes a rewrite gains little, and above them it would keep callers waiting.
const REWRITE: std::ops::Range<u64> = 128 << 10..16 << 20;

/// The order of the variants is part of the stored format.
#[derive(Serialize)]
enum Key {
    Settings,
    LastUsed(u64),
    Table(u64),
    /// Starts the keys under which the first release copied each segment's record headers.
    Notes,
    Value([u8; 16]),
    /// The catalogue's size after it was last rewritten.
    Rewritten,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Settings {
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
    measured: u64,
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
        let open = || open_engine(kind, &path);
        let engine = open().or_else(|error| {
            // Running out of something is no sign of damage, and local values would be lost.
            let text = error.to_string();
            if [
                "Too many open files",
                "No space left",
                "File too large",
                "Permission denied",
                "Read-only",
                "could not acquire lock",
            ]
            .iter()
            .any(|t| text.contains(t))
            {
                return Err(error);
            }
            tracing::warn!(
                "the catalogue in {} is damaged ({error}); rebuilding it",
                folder.path().display()
            );
            fs::remove_dir_all(&path)?;
            open()
        })?;
        let mut catalogue = Self {
            kind,
            engine: Some(engine),
            measured: measure(&path).footprint,
            path,
            unsettled: 0,
            written_at: Instant::now(),
        };
        let notes = codec::encode(&Key::Notes);
        if matches!(catalogue.engine()?.scan(&notes).next(), Some(Ok((key, _))) if key.starts_with(&notes))
        {
            catalogue.compact();
        }
        Ok(catalogue)
    }

    /// The space to set aside: an engine that compacts holds two copies for a while.
    pub fn footprint(&self) -> u64 {
        self.measured * 2 + self.unsettled
    }

    pub fn on_disk(&self) -> u64 {
        self.measured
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
        let rewritten: u64 = self.get(&Key::Rewritten).unwrap_or(0);
        if REWRITE.contains(&self.measured) && self.measured / 3 >= rewritten / 2 {
            self.compact();
        }
    }

    fn compact(&mut self) {
        let _ = self.rewrite();
        let _ = fs::remove_dir_all(self.path.with_extension("new"));
        self.measure();
        let _ = self.put(&Key::Rewritten, &self.measured.clone());
    }

    /// Copies what is live to a new catalogue. In a small cache, what sled never gives back of
    /// removed keys, and RocksDB's log, would otherwise come to crowd out the data.
    fn rewrite(&mut self) -> io::Result<()> {
        let (new, old) = (self.path.with_extension("new"), self.path.with_extension("old"));
        let copy = open_engine(self.kind, &new)?;
        let [notes, values] = [Key::Notes, Key::Value([0; 16])].map(|key| codec::encode(&key));
        let before_notes = (self.engine()?.scan(&[]))
            .take_while(|entry| !entry.as_ref().is_ok_and(|(key, _)| *key >= notes));
        (before_notes.chain(self.engine()?.scan(&values)))
            .try_for_each(|entry| entry.and_then(|(key, value)| copy.put(&key, &value)))?;
        copy.flush()?;
        drop((copy, self.engine.take()));
        let swapped = fs::rename(&self.path, &old).and_then(|()| fs::rename(&new, &self.path));
        finish_rewrite(&self.path);
        self.engine = Some(open_engine(self.kind, &self.path)?);
        swapped
    }

    fn engine(&self) -> io::Result<&dyn KeyValue> {
        self.engine
            .as_deref()
            .ok_or_else(|| io::Error::other("the catalogue could not be opened again"))
    }

    pub fn settings(&self) -> Option<Settings> {
        self.get(&Key::Settings)
    }

    pub fn set_settings(&mut self, settings: &Settings) {
        let _ = self.put(&Key::Settings, settings);
    }

    pub fn last_used(&self, dataset: u64) -> u64 {
        self.get(&Key::LastUsed(dataset)).unwrap_or(0)
    }

    pub fn set_last_used(&mut self, dataset: u64, time: Option<u64>) {
        let _ = self.set(&Key::LastUsed(dataset), time.as_ref());
    }

    pub fn reindexed(&self, table: u64) -> Reindexed {
        self.get(&Key::Table(table)).unwrap_or_default()
    }

    pub fn set_reindexed(&mut self, table: u64, reindexed: Option<&Reindexed>) {
        let _ = self.set(&Key::Table(table), reindexed);
    }

    pub fn value(&self, object: [u8; 16]) -> Option<RecordLocation> {
        self.get(&Key::Value(object))
    }

    pub fn set_value(
        &mut self,
        object: [u8; 16],
        place: Option<&RecordLocation>,
    ) -> io::Result<()> {
        self.set(&Key::Value(object), place)
    }

    pub fn flush(&self) -> io::Result<()> {
        self.engine()?.flush()
    }

    fn get<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        codec::decode(&self.engine().ok()?.get(&codec::encode(key)).ok()??)
    }

    fn put(&mut self, key: &Key, value: &impl Serialize) -> io::Result<()> {
        self.set(key, Some(value))
    }

    fn set<T: Serialize>(&mut self, key: &Key, value: Option<&T>) -> io::Result<()> {
        let (key, value) = (codec::encode(key), value.map(codec::encode));
        self.unsettled += 4 * (key.len() + value.as_ref().map_or(0, Vec::len) + 16) as u64;
        self.written_at = Instant::now();
        match value {
            Some(value) => self.engine()?.put(&key, &value),
            None => self.engine()?.remove(&key),
        }
    }
}

impl Engine {
    pub(super) fn open(self, path: &Path) -> io::Result<Box<dyn KeyValue>> {
        match self {
            Self::Sled => Ok(Box::new(engine::sled::open(path)?)),
            #[cfg(feature = "rocksdb")]
            Self::RocksDb => Ok(Box::new(engine::rocksdb::open(path)?)),
            #[cfg(not(feature = "rocksdb"))]
            Self::RocksDb => Err(io::Error::other("built without RocksDB")),
        }
    }
}

fn open_engine(kind: Engine, path: &Path) -> io::Result<Box<dyn KeyValue>> {
    create_private_dir(path)?;
    let engine = kind.open(path)?;
    engine.get(&codec::encode(&Key::Settings)).map(|_| engine)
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
