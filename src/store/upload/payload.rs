//! The bytes of a request, handed over piece by piece at the rate that is allowed.
//!
//! A file is read as the connection takes it, so a request holds two chunks whatever its size.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex, OnceLock},
};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use futures::{FutureExt, StreamExt, future::BoxFuture};
use tokio::sync::Semaphore;

use super::requests::{MAX_SPARE, Requests};
use crate::{
    Error, ErrorKind, Result,
    policy::request::limiter::MAX_UPLOADS,
    source::{Body, Progress},
    sys::{Lock, unblock},
};

/// Large enough to hide the hand-over between threads, small enough to stay in a core's cache.
pub(super) const CHUNK: usize = 512 << 10;
/// Idle buffers that are kept.
const KEPT: usize = (MAX_UPLOADS + MAX_SPARE) / 4;
/// Threads that read local files. The local tier needs the runtime's others.
const READERS: usize = 4;

#[derive(Clone)]
pub(super) enum Payload {
    Memory(Arc<[Bytes]>),
    File(Arc<File>, Range<u64>),
}

/// What all of an uploader's payloads share.
pub(super) struct Bodies {
    requests: Arc<Requests>,
    piece: usize,
    checksums: bool,
    idle: Mutex<Vec<Vec<u8>>>,
    readers: Semaphore,
}

/// A chunk of memory that is used again.
pub(super) struct Buffer {
    pub bytes: Vec<u8>,
    home: Arc<Bodies>,
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut idle = self.home.idle.locked();
        if idle.len() < KEPT {
            idle.push(std::mem::take(&mut self.bytes));
        }
    }
}

/// A payload that is ready to be sent, any number of times.
#[derive(Clone)]
pub(super) struct PreparedBody {
    pub len: u64,
    crc32c: Option<u32>,
    payload: Payload,
    key: Arc<str>,
    bodies: Arc<Bodies>,
    /// Why the local file could not be read. A connection reports that as its own failure.
    unreadable: Arc<OnceLock<Error>>,
}

impl Bodies {
    pub fn new(requests: Arc<Requests>, piece: usize, checksums: bool) -> Self {
        let piece = requests.portion().map_or(piece, |most| most.min(piece as u64) as usize);
        Self {
            requests,
            piece,
            checksums,
            idle: Mutex::default(),
            readers: Semaphore::new(READERS),
        }
    }

    /// It has room for a chunk, and holds whatever it last held.
    pub fn buffer(self: &Arc<Self>) -> Buffer {
        let bytes = self.idle.locked().pop().unwrap_or_else(|| Vec::with_capacity(CHUNK));
        Buffer { bytes, home: self.clone() }
    }

    pub async fn load(self: &Arc<Self>, key: &str, payload: Payload) -> Result<PreparedBody> {
        let len = match &payload {
            Payload::Memory(chunks) => chunks.iter().map(|chunk| chunk.len() as u64).sum(),
            Payload::File(_, range) => range.end - range.start,
        };
        let crc32c = if self.checksums { Some(self.checksum(key, &payload).await?) } else { None };
        Ok(PreparedBody {
            len,
            crc32c,
            payload,
            key: key.into(),
            bodies: self.clone(),
            unreadable: Arc::default(),
        })
    }

    /// The checksum goes before the body, so a file is read twice. The second time it is cached.
    async fn checksum(self: &Arc<Self>, key: &str, payload: &Payload) -> Result<u32> {
        let (payload, this) = (payload.clone(), self.clone());
        let sum = move || {
            let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
            match payload {
                Payload::Memory(chunks) => chunks.iter().for_each(|chunk| digest.update(chunk)),
                Payload::File(file, range) => {
                    for start in range.clone().step_by(CHUNK) {
                        digest.update(&this.read(&file, start..range.end)?.bytes);
                    }
                }
            }
            Ok(digest.finalize() as u32)
        };
        self.off_thread(key, sum).await
    }

    /// The first chunk of `range`.
    fn read(self: &Arc<Self>, file: &File, range: Range<u64>) -> io::Result<Buffer> {
        let mut buffer = self.buffer();
        buffer.bytes.resize((range.end - range.start).min(CHUNK as u64) as usize, 0);
        file.read_exact_at(&mut buffer.bytes, range.start).map(|()| buffer)
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let _reader = self.readers.acquire().await;
        unblock(work).await?.map_err(|cause| {
            let cause = match cause.kind() {
                io::ErrorKind::UnexpectedEof => {
                    "it is shorter than it was; save it again".to_owned()
                }
                _ => format!("{cause}; check the local disk"),
            };
            Error::new(ErrorKind::Io, format_args!("cannot read the local file for {key}: {cause}"))
        })
    }
}

impl PreparedBody {
    pub fn body(&self, progress: Progress) -> Body {
        let load = self.clone();
        let pieces = move || {
            let start = Cursor {
                load: load.clone(),
                progress: progress.clone(),
                next: 0,
                rest: Bytes::new(),
            };
            futures::stream::try_unfold(start, Cursor::advance).boxed()
        };
        Body { len: self.len, crc32c: self.crc32c, pieces: Box::new(pieces) }
    }

    /// Has `request` fail with the local file's error, if that is what broke it.
    pub fn blame<'a, T: 'a>(&self, request: BoxFuture<'a, Result<T>>) -> BoxFuture<'a, Result<T>> {
        let unreadable = self.unreadable.clone();
        request
            .map(move |outcome| outcome.map_err(|error| unreadable.get().cloned().unwrap_or(error)))
            .boxed()
    }
}

struct Cursor {
    load: PreparedBody,
    progress: Progress,
    /// The number of the next chunk.
    next: usize,
    rest: Bytes,
}

impl Cursor {
    async fn advance(mut self) -> Result<Option<(Bytes, Self)>> {
        while self.rest.is_empty() {
            let Some(chunk) = self.chunk().await? else { return Ok(None) };
            (self.rest, self.next) = (chunk, self.next + 1);
        }
        let bodies = &self.load.bodies;
        let piece = self.rest.split_to(self.rest.len().min(bodies.piece).min(CHUNK));
        bodies.requests.pay(piece.len()).await;
        self.progress.advance(piece.len());
        Ok(Some((piece, self)))
    }

    async fn chunk(&self) -> Result<Option<Bytes>> {
        let PreparedBody { payload, bodies, key, unreadable, .. } = &self.load;
        let (file, left) = match payload {
            Payload::Memory(chunks) => return Ok(chunks.get(self.next).cloned()),
            Payload::File(file, range) => {
                (file.clone(), range.start + self.next as u64 * CHUNK as u64..range.end)
            }
        };
        if left.is_empty() {
            return Ok(None);
        }
        let reader = bodies.clone();
        match bodies.off_thread(key, move || reader.read(&file, left)).await {
            Ok(buffer) => Ok(Some(Bytes::from_owner(buffer))),
            Err(error) => Err(unreadable.get_or_init(|| error).clone()),
        }
    }
}
