//! Copies one object, and reads it back.
//!
//! The mirror's version of an object is taken from a read that brought the primary's bytes. So a
//! row is true even if another refresh, or anyone else, writes the same key at the same time.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use blake3::{Hash, Hasher};
use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};

use super::uploads::UploadNote;
use crate::{
    Content, Error, ErrorKind, Object, Request, Result,
    format::stored::{manifest::Manifest, mirror_record::Row},
    message::spelling::option,
    policy::request::merging::split,
    read::ranges::{RangeReader, ReadFrom},
    source::NewObject,
    store::{StoreClient, Uploader},
    sys::{self, Quota},
};

/// A larger object is read in parts of this size, `READ_AHEAD` at a time.
const PART: u64 = 8 << 20;
const READ_AHEAD: usize = 3;
/// For all bytes between the primary and the uploader, which has a bound of its own.
pub(super) const MEMORY: u64 = 128 << 20;
/// Another refresh may discard an upload, or replace an object while it is read back.
const TRIES: u32 = 3;

/// What a mirror has under an object's key.
#[derive(Clone, Copy)]
pub(super) enum InMirror {
    /// Or nothing that need be kept.
    Nothing,
    Copy(Row),
    /// An object of this size, which is the user's unless a refresh was killed before it noted it.
    Unrecorded(u64),
}

pub(super) struct Copier {
    pub primary: Arc<StoreClient>,
    /// The primary again, if it is on a file system, for its permissions.
    pub folder: Option<Arc<Uploader>>,
    pub manifest: Manifest,
    pub mirror: Arc<StoreClient>,
    pub uploader: Arc<Uploader>,
    pub memory: Arc<Quota>,
    /// Sent to the mirror so far.
    pub bytes: AtomicU64,
}

impl Copier {
    /// The object's new row, or `None` if the one that it has is right.
    pub async fn copy(&self, number: u64, held: InMirror) -> Result<Option<Row>> {
        let entry = self.manifest.entry(number).ok_or_else(|| {
            let name = self.primary.name();
            Error::corrupt(format_args!("the manifest of {name} is damaged; index it again"))
        })?;
        let object = match entry.size {
            Some(size) => Object::new(entry.key, size, entry.version),
            None => self.primary.describe_to_keep(entry.key.to_owned()).await?,
        };
        if matches!(held, InMirror::Copy(row) if row.copies(&object.key, &object.version)) {
            return Ok(None);
        }
        let in_memory = object.size.min(PART * (READ_AHEAD as u64 + 1));
        let _memory = self.memory.take(in_memory).await;
        if let InMirror::Unrecorded(size) = held {
            return self.adopt(&object, size).await.map(Some);
        }
        for _ in 0..TRIES {
            let Some(sum) = self.send(&object).await? else { continue };
            match self.read_back(&object, sum).await {
                Ok(None) => {}
                Err(error) if error.is_absent() => {}
                row => return row,
            }
        }
        let cause = "is not what was written to it; check the store, and what else writes there";
        Err(self.mirror.about(entry.key, &Error::corrupt(cause)))
    }

    /// The row of what the mirror holds already, if that has the primary's bytes.
    async fn adopt(&self, object: &Object, size: u64) -> Result<Row> {
        if size == object.size {
            let (mut parts, mut sum) = (parts(&self.primary, object), Hasher::new());
            while let Some(content) = parts.try_next().await? {
                sum.update(&content.bytes);
            }
            if let Some(row) = self.read_back(object, sum.finalize()).await? {
                return Ok(row);
            }
        }
        let cause = format_args!(
            "is not tailcut's copy, and differs from the primary's; move it away, or replace it with {}",
            option("overwrite").on()
        );
        Err(self.mirror.about(&object.key, &Error::new(ErrorKind::AlreadyExists, cause)))
    }

    /// The sum of what was sent, or `None` if the mirror has lost the upload.
    async fn send(&self, object: &Object) -> Result<Option<Hash>> {
        let mode = match &self.folder {
            Some(folder) => folder.mode(&object.key).await?,
            None => None,
        };
        let copy = NewObject { key: &object.key, mode };
        let (mut parts, mut sum) = (parts(&self.primary, object), Hasher::new());
        if object.size <= PART {
            let bytes = parts.try_next().await?.map_or_else(Bytes::new, |content| content.bytes);
            sum.update(&bytes);
            self.uploader.put(copy, bytes).await?;
            self.bytes.fetch_add(object.size, Ordering::Relaxed);
            return Ok(Some(sum.finalize()));
        }
        let note = Arc::new(UploadNote::new(self.uploader.clone(), &object.key));
        let mut upload = self.uploader.stream(copy, note.clone());
        while let Some(part) = parts.next().await {
            let bytes = match part {
                Ok(content) => content.bytes,
                Err(error) => {
                    upload.abort().await;
                    return Err(error);
                }
            };
            sum.update(&bytes);
            self.bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            // Finishing returns this error again, and discards the parts.
            if upload.write(bytes).await.is_err() {
                break;
            }
        }
        drop(parts);
        // After a failure the note stays, in case the store could not be told.
        match upload.finish().await {
            Ok(()) => note.remove().await.map(|()| Some(sum.finalize())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The row of what the mirror holds under the object's key, if its bytes have this sum.
    async fn read_back(&self, object: &Object, expected: Hash) -> Result<Option<Row>> {
        let own = match object.size <= PART {
            true => Object::new(&object.key, object.size, ""),
            false => self.mirror.describe(object.key.clone()).await?,
        };
        // The checksum is for readers. Whether two copies are the same is left to the stronger sum.
        let (mut sum, mut checksum) = (Hasher::new(), Digest::new(CrcAlgorithm::Crc32Iscsi));
        let (mut parts, mut version) = (parts(&self.mirror, &own), own.version);
        while let Some(content) = parts.try_next().await? {
            sum.update(&content.bytes);
            checksum.update(&content.bytes);
            version = content.version;
        }
        if sum.finalize() != expected {
            return Ok(None);
        }
        if version.is_empty() {
            let cause =
                "has no ETag, so it cannot be recorded; copy it another way and vouch for it";
            return Err(self.mirror.about(&object.key, &Error::corrupt(cause)));
        }
        Ok(Some(Row::new(&object.key, &object.version, &version, checksum.finalize() as u32)))
    }
}

/// An object's bytes in order, all of its one version.
fn parts(store: &Arc<StoreClient>, object: &Object) -> BoxStream<'static, Result<Content>> {
    let (request, size) = (Request::of(&object.into()), object.size);
    let reader = RangeReader {
        store: store.clone(),
        request,
        needed_at: sys::now(),
        watch: None,
        copies: ReadFrom::Primary,
    };
    let ranges = split(0..size.max(1), PART).map(move |range| (size > PART).then_some(range));
    reader.read_all(ranges, READ_AHEAD).map_ok(|received| received.content).boxed()
}
