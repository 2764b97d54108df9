//! Sends an object of unknown size as it is written, with no local file.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::task::{JoinError, JoinSet};

use super::{
    Journal, Uploader,
    payload::{Buffer, CHUNK, Payload},
};
use crate::{
    Error, ErrorKind, Result,
    policy::request::upload::{STREAM_MEMORY, streamed_part},
    source::{Existing, NewObject, UploadPart, Whole},
    sys::{Quota, Reservation},
};

/// After this long with all the room taken by streams that nobody writes to, one more is let in.
const STANDSTILL: Duration = Duration::from_secs(1);

/// The memory that an uploader's streams share. A part's share is taken before its first byte.
pub(super) struct StreamMemory {
    bytes: Arc<Quota>,
    /// Grows whenever a stream is written to.
    writes: AtomicU64,
    /// Each part on its way holds a clone.
    leaving: Arc<()>,
}

impl Default for StreamMemory {
    fn default() -> Self {
        let bytes = Quota::new(STREAM_MEMORY);
        Self { bytes, writes: AtomicU64::new(0), leaving: Arc::default() }
    }
}

impl StreamMemory {
    /// `None` if waiting would never end: one writer has many streams open, and a part that is not
    /// full cannot be sent.
    async fn take(&self, size: u64) -> Option<Reservation> {
        let mut taken = std::pin::pin!(self.bytes.take(size));
        loop {
            let seen = self.writes.load(Ordering::Relaxed);
            if let Ok(taken) = tokio::time::timeout(STANDSTILL, &mut taken).await {
                return Some(taken);
            }
            let first = || {
                self.writes.compare_exchange(seen, seen + 1, Ordering::Relaxed, Ordering::Relaxed)
            };
            if Arc::strong_count(&self.leaving) == 1 && first().is_ok() {
                return None;
            }
        }
    }
}

/// The part that is being written.
struct OpenPart {
    size: u64,
    len: u64,
    chunks: Vec<Buffer>,
    _room: Option<Reservation>,
}

impl OpenPart {
    fn payload(&mut self) -> Payload {
        Payload::Memory(self.chunks.drain(..).map(Bytes::from_owner).collect())
    }
}

/// An object on its way to a store, of about 570 GiB at most. Nothing appears there before
/// [`finish`](Self::finish). Dropping it stops the parts, and leaves the upload to its journal.
pub struct Stream {
    uploader: Arc<Uploader>,
    key: Arc<str>,
    mode: Option<u32>,
    journal: Arc<dyn Journal>,
    upload: Option<Arc<str>>,
    open: Option<OpenPart>,
    /// Bytes in the parts that have left.
    sent: u64,
    /// One for each part that has left; empty until it has arrived.
    tags: Vec<String>,
    under_way: JoinSet<Result<(u32, String)>>,
    /// After a write that failed or was dropped, the object would have a gap.
    broken: Option<Error>,
}

impl Uploader {
    /// Starts an object whose size is not known.
    pub fn stream<'a>(
        self: &Arc<Self>,
        object: impl Into<NewObject<'a>>,
        journal: Arc<dyn Journal>,
    ) -> Stream {
        let NewObject { key, mode } = object.into();
        Stream {
            uploader: self.clone(),
            key: key.into(),
            mode,
            journal,
            upload: None,
            open: None,
            sent: 0,
            tags: Vec::new(),
            under_way: JoinSet::new(),
            broken: None,
        }
    }
}

impl Stream {
    /// Appends bytes. It waits while the uploader's memory is full.
    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        self.broken = Some(self.error(ErrorKind::Io, "a write was interrupted; write it again"));
        self.broken = self.append(&bytes).await.err();
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// Makes the object appear. After a failure its parts are discarded.
    pub async fn finish(mut self) -> Result<()> {
        let outcome = self.conclude().await;
        if outcome.is_err() {
            self.abort().await;
        }
        outcome
    }

    /// Discards what was written, as far as the store can be reached.
    pub async fn abort(mut self) {
        self.open = None;
        self.under_way.shutdown().await;
        if let Some(upload) = &self.upload {
            self.uploader.discard(&self.key, upload).await;
        }
    }

    async fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let mut open = match self.open.take() {
                Some(open) => open,
                None => self.next_part().await?,
            };
            // A part is a whole number of chunks.
            if open.len.is_multiple_of(CHUNK as u64) {
                let mut buffer = self.uploader.bodies.buffer();
                buffer.bytes.clear();
                open.chunks.push(buffer);
            }
            if let Some(Buffer { bytes: chunk, .. }) = open.chunks.last_mut() {
                let (now, later) = bytes.split_at(bytes.len().min(CHUNK - chunk.len()));
                chunk.extend_from_slice(now);
                (open.len, bytes) = (open.len + now.len() as u64, later);
            }
            self.uploader.room.writes.fetch_add(1, Ordering::Relaxed);
            if open.len == open.size {
                self.dispatch(open).await?;
            } else {
                self.open = Some(open);
            }
        }
        Ok(())
    }

    async fn next_part(&mut self) -> Result<OpenPart> {
        let size = streamed_part(self.tags.len() as u32).ok_or_else(|| {
            let limit = bytesize::ByteSize(self.sent);
            let cause =
                format!("a file that is not on the local disk may have {limit} at most; split it");
            self.error(ErrorKind::InvalidInput, &cause)
        })?;
        let _room = self.uploader.room.take(size).await;
        while let Some(ended) = self.under_way.try_join_next() {
            self.arrived(ended)?;
        }
        Ok(OpenPart { size, len: 0, chunks: Vec::new(), _room })
    }

    async fn dispatch(&mut self, mut open: OpenPart) -> Result<()> {
        let leaving = self.uploader.room.leaving.clone();
        let upload = match self.upload.clone() {
            Some(upload) => upload,
            None => self.uploader.begin(self.object(), &*self.journal).await?.into(),
        };
        self.upload = Some(upload.clone());
        let (uploader, key, journal) =
            (self.uploader.clone(), self.key.clone(), self.journal.clone());
        let (number, offset) = (self.tags.len() as u32, self.sent);
        self.tags.push(String::new());
        self.sent += open.len;
        self.under_way.spawn(async move {
            let part = UploadPart { key: &key, upload: &upload, number, offset };
            let sent = uploader.send_part(part, open.payload(), &*journal).await;
            drop((open, leaving));
            Ok((number, sent?))
        });
        Ok(())
    }

    async fn conclude(&mut self) -> Result<()> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let mut last = self.open.take();
        let Some(upload) = self.upload.clone() else {
            let _leaving = self.uploader.room.leaving.clone();
            let whole = last.as_mut().map_or(Payload::Memory(Arc::new([])), OpenPart::payload);
            let permit = self.uploader.requests.upload_permit().await;
            return self
                .uploader
                .put_in_turn(&permit, self.object(), whole, Existing::Replace)
                .await
                .map(drop);
        };
        if let Some(last) = last {
            self.dispatch(last).await?;
        }
        while let Some(ended) = self.under_way.join_next().await {
            self.arrived(ended)?;
        }
        let whole = Whole {
            key: &self.key,
            upload: &upload,
            tags: &self.tags,
            size: self.sent,
            mode: self.mode,
        };
        self.uploader.finish(whole).await
    }

    fn object(&self) -> NewObject<'_> {
        NewObject { key: &self.key, mode: self.mode }
    }

    fn arrived(&mut self, ended: Result<Result<(u32, String)>, JoinError>) -> Result<()> {
        let (number, tag) =
            ended.map_err(|cause| self.error(ErrorKind::Io, &cause.to_string()))??;
        self.tags[number as usize] = tag;
        Ok(())
    }

    fn error(&self, kind: ErrorKind, cause: &str) -> Error {
        Error::new(
            kind,
            format_args!("cannot write {} in {}: {cause}", self.key, self.uploader.name()),
        )
    }
}
