//! Sends an object of unknown size as it is written, with no local file.

use std::sync::{Arc, atomic::Ordering};

use bytes::Bytes;
use tokio::task::{JoinError, JoinSet};

use super::{Journal, Uploader, payload::Payload};
use crate::{
    Error, ErrorKind, Result,
    policy::request::upload::streamed_part,
    source::{NewObject, UploadPart, Whole},
    sys::Reservation,
};

/// The part that is being written.
struct OpenPart {
    size: u64,
    len: u64,
    chunks: Vec<Bytes>,
    memory: Option<Reservation>,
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
    in_flight: JoinSet<Result<(u32, String)>>,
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
            in_flight: JoinSet::new(),
            broken: None,
        }
    }
}

impl Stream {
    /// Appends bytes, which it keeps until the store has them. It waits while the uploader's memory is full.
    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.check_is_whole()?;
        self.broken = Some(self.error(ErrorKind::Io, "a write was interrupted; write it again"));
        self.broken = self.append(bytes).await.err();
        self.check_is_whole()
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
        self.in_flight.shutdown().await;
        if let Some(upload) = &self.upload {
            self.uploader.discard(&self.key, upload).await;
        }
    }

    async fn append(&mut self, mut bytes: Bytes) -> Result<()> {
        while !bytes.is_empty() {
            let mut open = match self.open.take() {
                Some(open) => open,
                None => self.next_part().await?,
            };
            let chunk = bytes.split_to(bytes.len().min((open.size - open.len) as usize));
            open.len += chunk.len() as u64;
            open.chunks.push(chunk);
            self.uploader.stream_memory.writes.fetch_add(1, Ordering::Relaxed);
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
        let memory = self.uploader.stream_memory.take(size).await;
        while let Some(ended) = self.in_flight.try_join_next() {
            self.arrived(ended)?;
        }
        Ok(OpenPart { size, len: 0, chunks: Vec::new(), memory })
    }

    async fn dispatch(&mut self, open: OpenPart) -> Result<()> {
        let leaving = self.uploader.stream_memory.leaving.clone();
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
        self.in_flight.spawn(async move {
            let part = UploadPart { key: &key, upload: &upload, number, offset };
            let sent = uploader.send_part(part, Payload::Memory(open.chunks), &*journal).await;
            drop((open.memory, leaving));
            Ok((number, sent?))
        });
        Ok(())
    }

    async fn conclude(&mut self) -> Result<()> {
        self.check_is_whole()?;
        let mut last = self.open.take();
        let Some(upload) = self.upload.clone() else {
            let _leaving = self.uploader.stream_memory.leaving.clone();
            let chunks = last.as_mut().map(|last| std::mem::take(&mut last.chunks));
            let whole = Payload::Memory(chunks.unwrap_or_default());
            return self.uploader.send_whole(self.object(), whole).await;
        };
        if let Some(last) = last {
            self.dispatch(last).await?;
        }
        while let Some(ended) = self.in_flight.join_next().await {
            self.arrived(ended)?;
        }
        let (NewObject { key, mode }, size) = (self.object(), self.sent);
        self.uploader.finish(Whole { key, upload: &upload, tags: &self.tags, size, mode }).await
    }

    fn check_is_whole(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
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
