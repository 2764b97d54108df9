//! From a list of objects to a dataset: settles the format, and finds the samples in each shard.

use std::{
    borrow::Cow,
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use futures::{StreamExt, TryFutureExt, channel::oneshot};

use super::Listed;
use crate::{
    Error, ErrorKind, Format, Request, Result,
    fetch::{Remote, Store, URGENT},
    format::{
        manifest::{About, Entry, Manifest},
        manifest_builder::ManifestBuilder,
        segment::Identity,
        shard::{
            self, Reading,
            detect::{self, Choice, Named},
        },
        shard_map,
    },
    source::is_on_the_web,
    sync::{Lock, unblock},
    tier::Tier,
};

/// Shards at a time: few where each is read through and holds 32 MiB, many where only its ends are.
const STREAMS: usize = 8;
const GLANCES: usize = 32;
/// Objects of no known ending are looked into if they are this large, are numbered as shards are,
/// or are this few in a folder. Otherwise one sample that stalls could hold up every opening.
const FEW_OBJECTS: u64 = 16;
const LARGE_OBJECT: u64 = 1 << 20;
/// This much from the middle of the first shard tells a dataset from another of the same shape.
const EXCERPT: u64 = 64 << 10;

/// What the user said of the format.
#[derive(Debug, Clone, Default, serde::Serialize)]
pub(crate) struct Wish {
    pub format: Option<Format>,
    pub columns: Option<Vec<String>>,
    pub dtype: Option<String>,
    pub sequence_length: Option<u64>,
    /// The objects were named one by one, by braces, so all are meant.
    #[serde(skip)]
    pub named: bool,
    /// The objects are those of a key list.
    #[serde(skip)]
    pub keyed: bool,
}

impl Wish {
    fn reading(&self, format: Format) -> Result<Reading> {
        let Self { columns, dtype, sequence_length, .. } = self.clone();
        let reading = Reading { format, columns, dtype, sequence_length };
        reading.check().map(|()| reading)
    }

    /// Whether `manifest` was made as this asks.
    pub fn is_met_by(&self, manifest: &Manifest) -> bool {
        let reading = manifest.reading().cloned().unwrap_or_else(|| Reading::new(Format::Files));
        manifest.is_current()
            && self
                .over(manifest)
                .reading(self.format.unwrap_or(reading.format))
                .is_ok_and(|wished| wished == reading)
    }

    /// This, with what it leaves open taken from `manifest`.
    pub fn over(&self, manifest: &Manifest) -> Self {
        let Some(made) = manifest
            .reading()
            .filter(|made| self.format.is_none_or(|format| format == made.format))
            .cloned()
        else {
            return Self { format: self.format.or(Some(Format::Files)), ..self.clone() };
        };
        Self {
            format: Some(made.format),
            columns: self.columns.clone().or(made.columns),
            dtype: self.dtype.clone().or(made.dtype),
            sequence_length: self.sequence_length.or(made.sequence_length),
            ..*self
        }
    }

    /// Whether a key list is plainly one of files, which needs nothing more.
    pub fn takes_as_files(&self, keys: &Manifest) -> Result<bool> {
        let files = match self.format {
            Some(format) => format == Format::Files,
            None => match self.choose(keys)? {
                Choice::Files => true,
                Choice::Shards(_) => false,
                Choice::Magic(key) => !self.named && !is_numbered(&key),
            },
        };
        if files { self.reading(Format::Files).map(|_| true) } else { Ok(false) }
    }

    fn choose<'a>(&self, objects: &'a Manifest) -> Result<Choice> {
        let name = |entry: &Entry<'a>| self.name_of(entry.key, objects);
        let sizes = objects.entries().map(|entry| (name(&entry), entry.size.unwrap_or(1)));
        let choice = detect::choose(sizes, self.dtype.is_some()).map_err(|error| {
            Error::new(error.kind(), format_args!("{} {error}", objects.about().root))
        })?;
        let Choice::Magic(chosen) = choice else { return Ok(choice) };
        let entry = objects.entries().find(|entry| name(entry) == chosen);
        Ok(Choice::Magic(entry.map_or(chosen, |entry| entry.key.to_owned())))
    }

    /// The name that tells an object's format. A URL's query is no part of it, and a shard that a
    /// key list asks for is one even if it is hidden.
    fn name_of<'a>(&self, key: &'a str, objects: &Manifest) -> Cow<'a, str> {
        let path = key.split_once('?').filter(|_| is_on_the_web(&objects.about().root));
        let path = path.map_or(key, |(path, _)| path);
        if self.keyed && (path.starts_with('.') || path.contains("/.")) {
            let shown = format!("/{path}").replace("/.", "/_");
            if matches!(detect::by_name(&shown), Named::Shard(_)) {
                return shown[1..].to_owned().into();
            }
        }
        path.into()
    }
}

#[derive(Clone)]
pub(crate) struct Indexer {
    pub store: Arc<Store>,
    pub tier: Option<Arc<Tier>>,
    pub wish: Wish,
    /// Is told how many shards are done.
    pub progress: Option<Listed>,
}

/// Stops the threads of an indexing that nobody waits for any more.
struct Abandon(Arc<AtomicBool>);

impl Drop for Abandon {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Indexer {
    /// Adds sizes and versions to a key list. The error is the inner one if the store has answered
    /// for any key. Call this on tailcut's runtime.
    pub async fn describe(&self, keys: &Manifest) -> Result<Result<Manifest>> {
        let keys_alone: Vec<String> = keys.entries().map(|entry| entry.key.to_owned()).collect();
        let mut answers = futures::stream::iter(keys_alone.into_iter().enumerate())
            .map(|(nth, key)| self.store.describe_to_keep(key).map_ok(move |object| (nth, object)))
            .buffer_unordered(256);
        let mut objects = Vec::new();
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(object) => objects.push(object),
                Err(error) if objects.is_empty() => return Err(error),
                Err(error) => return Ok(Err(error)),
            }
        }
        objects.sort_unstable_by_key(|&(nth, _)| nth);
        let mut builder = ManifestBuilder::default();
        objects.iter().try_for_each(|(_, object)| builder.push(object.into()))?;
        Ok(builder.finish(keys.about().clone()))
    }

    /// The dataset of these objects. Call this on tailcut's runtime.
    pub async fn dataset(&self, objects: Manifest) -> Result<Manifest> {
        let (tier, name) = (self.tier.clone(), self.store.name().to_owned());
        let earlier =
            unblock(move || tier.map(|tier| tier.saved_manifests(&name)).unwrap_or_default())
                .await?;
        let (format, named) = match self.wish.format {
            Some(format) => (format, None),
            None => match tokio::task::block_in_place(|| self.wish.choose(&objects))? {
                Choice::Files => (Format::Files, None),
                Choice::Shards(format) => (format, Some(Named::Shard(format))),
                Choice::Magic(key) => {
                    (self.look_into(&objects, &key, &earlier).await?, Some(Named::Unknown))
                }
            },
        };
        let reading = self.wish.reading(format)?;
        if format == Format::Files && objects.reading().is_none() {
            return Ok(objects);
        }
        // Shards that are named one by one are meant, whatever they are called.
        let alone = objects.objects() == 1 || self.wish.named;
        let is_shard = |key: &str| {
            let name = self.wish.name_of(key, &objects);
            alone
                || format == Format::Files
                || named.map_or_else(
                    || detect::is_shard(format, &name),
                    |named| detect::by_name(&name) == named,
                )
        };
        let mut builder = ManifestBuilder::default();
        objects
            .entries()
            .filter(|entry| is_shard(entry.key))
            .try_for_each(|entry| builder.push(entry))?;
        let complete = objects.about().complete && reading.columns.is_none();
        let shards = builder.finish(About { complete, shards: None, ..objects.about().clone() })?;
        if format == Format::Files {
            return Ok(shards);
        }
        let passed_over = objects.objects() - shards.objects();
        let about =
            About { excerpt: self.excerpt(&shards, &earlier).await?, ..shards.about().clone() };

        let (done, abandon) = (oneshot::channel(), Abandon(Arc::default()));
        let (indexer, abandoned) = (self.clone(), abandon.0.clone());
        let work = move || {
            let made = indexer.index(&shards, about, &reading, passed_over, &earlier, &abandoned);
            drop(done.0.send(made))
        };
        std::thread::Builder::new()
            .name("tailcut-index".into())
            .spawn(work)
            .map_err(|error| Error::io("cannot start indexing", &error))?;
        let manifest = done.1.await.map_err(|_| Error::new(ErrorKind::Io, "indexing failed"))??;
        if manifest.len() == 0 {
            let (root, count) = (&manifest.about().root, manifest.objects());
            return Err(Error::new(
                ErrorKind::NotFound,
                format_args!(
                    "{root} has no samples in its {count} {format} shards; check the path and the format"
                ),
            ));
        }
        Ok(manifest)
    }

    /// The format that an object's first bytes show, or files.
    pub async fn magic(&self, entry: &Entry<'_>) -> Result<Format> {
        let mut request = Request::of(entry);
        request.range = Some(0..entry.size.unwrap_or(0).min(detect::MAGIC_BYTES));
        Ok(detect::by_magic(&self.store.read_in_turn(request, URGENT).await?.bytes)
            .unwrap_or(Format::Files))
    }

    /// The first shard's key and a sum of some of its bytes, which are read once for each version.
    async fn excerpt(
        &self,
        shards: &Manifest,
        earlier: &[Manifest],
    ) -> Result<Option<(String, u64)>> {
        let Some(first) = shards.entry(0) else { return Ok(None) };
        let mut alike =
            earlier.iter().filter(|old| old.entry(0).map(as_cached) == Some(as_cached(first)));
        let sum = match alike.find_map(Manifest::excerpt) {
            Some(sum) => sum,
            None => {
                let (size, mut request) = (first.size.unwrap_or(0), Request::of(&first));
                let start = size.saturating_sub(EXCERPT) / 2;
                request.range = Some(start..size.min(start + EXCERPT));
                let bytes = self.store.read_in_turn(request, URGENT).await?.bytes;
                crate::format::short(&blake3::hash(&bytes))
            }
        };
        Ok(Some((first.key.to_owned(), sum)))
    }

    async fn look_into(
        &self,
        objects: &Manifest,
        key: &str,
        earlier: &[Manifest],
    ) -> Result<Format> {
        let Some(entry) = objects.find_object(key).and_then(|object| objects.entry(object)) else {
            return Ok(Format::Files);
        };
        let likely = self.wish.named
            || objects.objects() <= FEW_OBJECTS && self.store.name().starts_with('/');
        if entry.size < Some(LARGE_OBJECT) && !is_numbered(key) && !likely {
            return Ok(Format::Files);
        }
        let has_it = |manifest: &&Manifest| {
            manifest.about().detected
                && manifest
                    .find_object(key)
                    .and_then(|object| manifest.entry(object))
                    .map(as_cached)
                    == Some(as_cached(entry))
        };
        match earlier.iter().find(has_it) {
            Some(manifest) => Ok(manifest.format()),
            None => self.magic(&entry).await,
        }
    }

    fn index(
        &self,
        shards: &Manifest,
        about: About,
        reading: &Reading,
        passed_over: u64,
        earlier: &[Manifest],
        abandoned: &AtomicBool,
    ) -> Result<Manifest> {
        let alike = earlier.iter().filter(|old| old.reading() == Some(reading) && old.is_current());
        let known: HashMap<Entry<'_>, &[u8]> = alike
            .flat_map(|old| {
                (0..old.objects()).filter_map(move |object| {
                    Some((as_cached(old.entry(object)?), old.shard(object)?.1.encoded))
                })
            })
            .collect();
        let intake = self.tier.as_ref().map(|tier| tier.intake(self.store.name()));
        let realm = Identity::realm(self.store.name(), Some(reading));
        let hashes = super::mds_hashes::MdsHashes::default();
        let index_one = |entry: Entry<'_>| {
            // Only a format that is a plain run of records can have none in no bytes.
            let may_be_empty = matches!(
                reading.format,
                Format::WebDataset | Format::TfRecord | Format::JsonLines | Format::Tokens
            );
            if entry.size == Some(0) && !may_be_empty {
                return Err(self.store.about(
                    entry.key,
                    &Error::corrupt("is cut short at byte 0; copy or write it again, or remove it"),
                ));
            }
            let (remote, identity) = (
                Remote::new(&self.store, &entry, URGENT, abandoned),
                Identity::new(&realm, entry.key.as_bytes(), entry.version),
            );
            let hash = match reading.format {
                Format::Mds => hashes.of(&self.store, entry.key)?,
                _ => None,
            };
            remote.parse(|| {
                let mut rows = intake.as_ref().map(|intake| intake.begin());
                let mut keep = |position, payload: Bytes| {
                    let identity = Identity { position, ..identity };
                    rows.iter_mut().for_each(|rows| rows.put(&identity, &payload));
                };
                let index = match &hash {
                    Some(hash) => shard::index_hashed(reading, &remote, hash, &mut keep)?,
                    None => shard::index_shard(reading, &remote, &mut keep)?,
                };
                rows.into_iter().for_each(|rows| rows.commit());
                Ok(shard_map::encode(&index))
            })
        };

        let (next, done, failure) = (AtomicU64::new(0), Mutex::new(Vec::new()), Mutex::new(None));
        let work = || {
            while let object = next.fetch_add(1, Ordering::Relaxed)
                && let Some(entry) = shards.entry(object)
                && !abandoned.load(Ordering::Relaxed)
            {
                match known
                    .get(&as_cached(entry))
                    .map_or_else(|| index_one(entry), |map| Ok(map.to_vec()))
                {
                    Ok(map) => {
                        let mut done = done.locked();
                        done.push((object, (entry, map)));
                        self.progress.iter().for_each(|progress| progress(done.len() as u64));
                    }
                    Err(error) => {
                        failure.locked().get_or_insert(error);
                        abandoned.store(true, Ordering::Relaxed);
                    }
                }
            }
        };
        let streams = matches!(
            reading.format,
            Format::WebDataset | Format::TfRecord | Format::JsonLines | Format::Mds
        );
        let new = shards.entries().filter(|&entry| !known.contains_key(&as_cached(entry))).count();
        std::thread::scope(|scope| {
            for _ in 1..new.min(if streams { STREAMS } else { GLANCES }) {
                // With fewer threads it only takes longer.
                let _ = std::thread::Builder::new()
                    .name("tailcut-index".into())
                    .spawn_scoped(scope, work);
            }
            work();
        });
        drop(intake);

        let mut done = std::mem::take(&mut *done.locked());
        done.sort_unstable_by_key(|&(object, _)| object);
        let done: Vec<_> = done.into_iter().map(|(_, shard)| shard).collect();
        let whole = done.len() as u64 == shards.objects();
        let manifest = ManifestBuilder::of_shards(done, about, reading, passed_over)?;
        if whole {
            return Ok(manifest);
        }
        // The next try begins where this one ended.
        if let Some(tier) = self.tier.as_ref().filter(|_| manifest.objects() > 0) {
            tier.save_manifest(self.store.name(), crate::format::short(&realm), &manifest, false);
        }
        Err(failure
            .locked()
            .take()
            .unwrap_or_else(|| Error::new(ErrorKind::Io, "indexing was given up")))
    }
}

/// Two entries of the same bytes are equal in this form.
fn as_cached(entry: Entry<'_>) -> Entry<'_> {
    Entry { version: crate::format::version::of_contents(entry.version), ..entry }
}

/// As in `train-00003-of-00128`.
fn is_numbered(key: &str) -> bool {
    key.contains("-of-")
}
