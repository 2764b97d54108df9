//! Copies one object, and reads it back.
//!
//! The mirror's version of an object is taken from a read that brought the primary's bytes. So a
//! row is true even if another refresh, or anyone else, writes the same key at the same time.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};

use super::uploads::Note;
use crate::{
    Content, Error, ErrorKind, Object, Request, Result,
    format::stored::{manifest::Manifest, mirror_record::Row},
    message::spelling::option,
    read::ranges::{Copies, RangeReader, split},
    source::NewObject,
    store::{StoreClient, Uploader},
    sys::{self, Quota},
};

/// A larger object is read in parts of this size, `READ_AHEAD` at a time.
const PART: u64 = 8 << 20;
const READ_AHEAD: usize = 3;
/// For all bytes between the primary and the uploader, which has a bound of its own.
const MEMORY: u64 = 128 << 20;
/// Another refresh may discard an upload, or replace an object while it is read back.
const TRIES: u32 = 3;

/// What a mirror has under an object's key.
#[derive(Clone, Copy)]
pub(super) enum Held {
    /// Or nothing that need be kept.
    Nothing,
    Copy(Row),
    /// An object of this size, which is the user's unless a refresh was killed before it noted it.
    Unrecorded(u64),
}

pub(super) struct Copier {
    primary: Arc<StoreClient>,
    /// The primary again, if it is on a file system, for its permissions.
    folder: Option<Arc<Uploader>>,
    manifest: Manifest,
    mirror: Arc<StoreClient>,
    uploader: Arc<Uploader>,
    memory: Arc<Quota>,
    bytes: AtomicU64,
}

/// The checksum is for readers. Whether two copies are the same is left to the stronger sum.
struct Sums(blake3::Hasher, Digest);

impl Sums {
    fn new() -> Self {
        Self(blake3::Hasher::new(), Digest::new(CrcAlgorithm::Crc32Iscsi))
    }

    fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
        self.1.update(bytes);
    }
}

impl Copier {
    pub fn new(
        primary: Arc<StoreClient>,
        folder: Option<Arc<Uploader>>,
        manifest: Manifest,
        mirror: Arc<StoreClient>,
        uploader: Arc<Uploader>,
    ) -> Self {
        let (memory, bytes) = (Quota::new(MEMORY), AtomicU64::new(0));
        Self { primary, folder, manifest, mirror, uploader, memory, bytes }
    }

    /// Sent to the mirror so far.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// The object's new row, or `None` if the one that it has is right.
    pub async fn copy(&self, number: u64, held: Held) -> Result<Option<Row>> {
        let entry = self.manifest.entry(number).ok_or_else(|| {
            let name = self.primary.name();
            Error::corrupt(format_args!("the manifest of {name} is damaged; index it again"))
        })?;
        let object = match entry.size {
            Some(size) => Object::new(entry.key, size, entry.version),
            None => self.primary.describe_to_keep(entry.key.to_owned()).await?,
        };
        if matches!(held, Held::Copy(row) if row.copies(&object.key, &object.version)) {
            return Ok(None);
        }
        let in_memory = object.size.min(PART * (READ_AHEAD as u64 + 1));
        let _memory = self.memory.take(in_memory).await;
        if let Held::Unrecorded(size) = held {
            return self.adopt(&object, size).await.map(Some);
        }
        for _ in 0..TRIES {
            let mut sums = Sums::new();
            if !self.send(&object, &mut sums).await? {
                continue;
            }
            match self.read_back(&object).await {
                Ok((version, sum)) if sum == sums.0.finalize() => {
                    return self.row(&object, &version, sums.1.finalize() as u32).map(Some);
                }
                Err(error) if !error.is_absent() => return Err(error),
                _ => {}
            }
        }
        let cause = "is not what was written to it; check the store, and what else writes there";
        Err(self.mirror.about(entry.key, &Error::corrupt(cause)))
    }

    /// The row of what the mirror holds already, if that has the primary's bytes.
    async fn adopt(&self, object: &Object, size: u64) -> Result<Row> {
        if size == object.size {
            let (mut parts, mut sums) = (parts(&self.primary, object), Sums::new());
            while let Some(content) = parts.try_next().await? {
                sums.add(&content.bytes);
            }
            let (version, sum) = self.read_back(object).await?;
            if sum == sums.0.finalize() {
                return self.row(object, &version, sums.1.finalize() as u32);
            }
        }
        let cause = format_args!(
            "is not tailcut's copy, and differs from the primary's; move it away, or replace it with {}",
            option("overwrite").on()
        );
        Err(self.mirror.about(&object.key, &Error::new(ErrorKind::AlreadyExists, cause)))
    }

    fn row(&self, object: &Object, own_version: &str, checksum: u32) -> Result<Row> {
        if own_version.is_empty() {
            let cause =
                "has no ETag, so it cannot be recorded; copy it another way and vouch for it";
            return Err(self.mirror.about(&object.key, &Error::corrupt(cause)));
        }
        Ok(Row::new(&object.key, &object.version, own_version, checksum))
    }

    /// False if the mirror has lost the upload.
    async fn send(&self, object: &Object, sums: &mut Sums) -> Result<bool> {
        let mode = match &self.folder {
            Some(folder) => folder.mode(&object.key).await?,
            None => None,
        };
        let copy = NewObject { key: &object.key, mode };
        let mut parts = parts(&self.primary, object);
        if object.size <= PART {
            let bytes = parts.try_next().await?.map_or_else(Bytes::new, |content| content.bytes);
            sums.add(&bytes);
            self.uploader.put(copy, bytes).await?;
            self.bytes.fetch_add(object.size, Ordering::Relaxed);
            return Ok(true);
        }
        let note = Arc::new(Note::new(self.uploader.clone(), &object.key));
        let mut upload = self.uploader.stream(copy, note.clone());
        let lost = |error: Error| match error.kind() {
            ErrorKind::NotFound => Ok(false),
            _ => Err(error),
        };
        let stopped = loop {
            let bytes = match parts.try_next().await {
                Ok(Some(content)) => content.bytes,
                Ok(None) => break None,
                Err(error) => break Some(Err(error)),
            };
            sums.add(&bytes);
            self.bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            if let Err(error) = upload.write(bytes).await {
                break Some(lost(error));
            }
        };
        if let Some(outcome) = stopped {
            // The note stays, in case the store could not be told.
            upload.abort().await;
            return outcome;
        }
        if let Err(error) = upload.finish().await {
            return lost(error);
        }
        note.remove().await.map(|()| true)
    }

    /// The version of what the mirror holds under the object's key, and the sum of its bytes.
    async fn read_back(&self, object: &Object) -> Result<(String, blake3::Hash)> {
        let own = match object.size <= PART {
            true => Object::new(&object.key, object.size, ""),
            false => self.mirror.describe(object.key.clone()).await?,
        };
        let (mut version, mut sum) = (own.version.clone(), blake3::Hasher::new());
        let mut parts = parts(&self.mirror, &own);
        while let Some(content) = parts.try_next().await? {
            sum.update(&content.bytes);
            version = content.version;
        }
        Ok((version, sum.finalize()))
    }
}

/// An object's bytes in order, all of its one version.
fn parts(store: &Arc<StoreClient>, object: &Object) -> BoxStream<'static, Result<Content>> {
    let (request, size) = (Request::of(&object.into()), object.size);
    let reader = RangeReader {
        store: store.clone(),
        request,
        needed_at: sys::now(),
        copies: Copies::Primary,
    };
    let ranges = split(0..size.max(1), PART).map(move |range| (size > PART).then_some(range));
    reader.read_all(ranges, READ_AHEAD).map_ok(|received| received.content).boxed()
}
