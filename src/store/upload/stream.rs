//! Sends an object of unknown size as it is written, with no local file.

use std::sync::{Arc, atomic::Ordering};

use bytes::Bytes;

use super::{Journal, Uploader, payload::Payload, send::ObjectUpload};
use crate::{
    Error, ErrorKind, Result, policy::request::upload::streamed_part, source::NewObject,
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
    upload: ObjectUpload,
    open: Option<OpenPart>,
    /// The parts that have left, and their bytes.
    parts: u32,
    sent: u64,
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
        let upload = ObjectUpload::new(self.clone(), object.into(), journal);
        Stream { upload, open: None, parts: 0, sent: 0, broken: None }
    }
}

impl Stream {
    /// Appends bytes, which it keeps until the store has them. It waits while the uploader's memory is full.
    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.check_is_whole()?;
        self.broken =
            Some(self.upload.error(ErrorKind::Io, "a write was interrupted; write it again"));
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
        self.upload.abort().await;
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
            self.upload.uploader.stream_memory.writes.fetch_add(1, Ordering::Relaxed);
            if open.len == open.size {
                self.dispatch(open).await?;
            } else {
                self.open = Some(open);
            }
        }
        Ok(())
    }

    async fn next_part(&mut self) -> Result<OpenPart> {
        let size =
            streamed_part(self.parts, self.upload.uploader.sink.parts()).ok_or_else(|| {
                let limit = bytesize::ByteSize(self.sent);
                let cause = format!(
                    "a file that is not on the local disk may have {limit} at most; split it"
                );
                self.upload.error(ErrorKind::InvalidInput, cause)
            })?;
        let memory = self.upload.uploader.stream_memory.take(size).await;
        // A part that has failed ends the stream now.
        self.upload.wait_for_parts(usize::MAX).await?;
        Ok(OpenPart { size, len: 0, chunks: Vec::new(), memory })
    }

    async fn dispatch(&mut self, OpenPart { len, chunks, memory, .. }: OpenPart) -> Result<()> {
        let held = (memory, self.upload.uploader.stream_memory.leaving.clone());
        self.upload.start_part(self.parts, self.sent, Payload::Memory(chunks), held).await?;
        (self.parts, self.sent) = (self.parts + 1, self.sent + len);
        Ok(())
    }

    async fn conclude(&mut self) -> Result<()> {
        self.check_is_whole()?;
        if self.parts == 0 {
            let _leaving = self.upload.uploader.stream_memory.leaving.clone();
            let chunks = self.open.iter().flat_map(|open| open.chunks.clone());
            return self.upload.send_whole(Payload::Memory(chunks.collect())).await;
        }
        if let Some(last) = self.open.take() {
            self.dispatch(last).await?;
        }
        self.upload.finish(self.sent).await
    }

    fn check_is_whole(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }
}
