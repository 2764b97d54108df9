//! The bytes of a request: the memory that holds them, and the rate at which they are handed over.
//!
//! A file is read as the connection takes it, so a request holds two chunks whatever its size.

use std::{
    fs::File,
    io,
    ops::Range,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use futures::{StreamExt, TryStreamExt, stream};
use rustix::{buffer::spare_capacity, io::pread};
use tokio::sync::Semaphore;

use crate::{
    BoxStream, Error, ErrorKind, Result,
    policy::request::upload::{RateLimit, STREAM_MEMORY},
    source::Progress,
    sys::{self, Buffers, Lock, Quota, Reservation, unblock},
};

/// Large enough to hide the hand-over between threads, small enough to stay in a core's cache.
const CHUNK: usize = 512 << 10;
/// What a connection is handed at once, and so the steps in which its progress is seen.
const NETWORK_PIECE: usize = 128 << 10;
/// Threads that read local files. The local tier needs the runtime's others.
const READERS: usize = 4;
/// After this long with all the room taken by streams that nobody writes to, one more is let in.
const STANDSTILL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) enum Payload {
    Memory(Vec<Bytes>),
    File(Arc<File>, Range<u64>),
}

/// What all of an uploader's payloads share.
pub(super) struct Bodies {
    pub rate: Option<Mutex<RateLimit>>,
    /// The most bytes that are handed over at once.
    piece: usize,
    buffers: Buffers,
    readers: Semaphore,
}

/// The bytes of one request, which can be sent any number of times.
pub(super) struct RequestBody {
    pub payload: Payload,
    pub key: String,
    pub bodies: Arc<Bodies>,
    /// Why the local file could not be read. A connection reports that as its own failure.
    pub unreadable: OnceLock<Error>,
}

impl Bodies {
    pub fn new(rate: Option<RateLimit>, is_remote: bool) -> Self {
        let most = if is_remote { NETWORK_PIECE } else { CHUNK };
        let piece = rate.as_ref().map_or(most, |rate| rate.portion().min(most as u64) as usize);
        let (buffers, readers) = (Buffers::default(), Semaphore::new(READERS));
        Self { rate: rate.map(Mutex::new), piece, buffers, readers }
    }

    /// The first chunk of `range`.
    fn read(&self, file: &File, range: Range<u64>) -> io::Result<Bytes> {
        let len = (range.end - range.start).min(CHUNK as u64) as usize;
        let mut buffer = self.buffers.take(len).ok_or(io::ErrorKind::OutOfMemory)?;
        while buffer.len() < len {
            let at = range.start + buffer.len() as u64;
            if rustix::io::retry_on_intr(|| pread(file, spare_capacity(&mut buffer), at))? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        buffer.truncate(len);
        Ok(self.buffers.lend(buffer))
    }

    /// Waits until the rate limit lets these bytes go.
    async fn pay(&self, bytes: usize) {
        let now = sys::now();
        let due = self.rate.as_ref().map_or(now, |rate| rate.locked().pay(bytes as u64, now));
        if due > now {
            sys::sleep_until(due).await;
        }
    }
}

impl RequestBody {
    pub fn len(&self) -> u64 {
        match &self.payload {
            Payload::Memory(chunks) => chunks.iter().map(|chunk| chunk.len() as u64).sum(),
            Payload::File(_, range) => range.end - range.start,
        }
    }

    /// The checksum goes before the body, so a file is read twice. The second time it is cached.
    pub fn crc32c(self: Arc<Self>) -> impl Future<Output = Result<u32>> {
        self.off_thread(|this| {
            let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
            match &this.payload {
                Payload::Memory(chunks) => chunks.iter().for_each(|chunk| digest.update(chunk)),
                Payload::File(file, range) => {
                    for start in range.clone().step_by(CHUNK) {
                        digest.update(&this.bodies.read(file, start..range.end)?);
                    }
                }
            }
            Ok(digest.finalize() as u32)
        })
    }

    /// From the start, as fast as the rate limit allows.
    pub fn pieces(self: &Arc<Self>, progress: Progress) -> BoxStream<'static, Result<Bytes>> {
        let (this, bodies, most) = (self.clone(), self.bodies.clone(), self.bodies.piece);
        let chunks = match self.payload.clone() {
            Payload::Memory(chunks) => stream::iter(chunks).map(Ok).boxed(),
            Payload::File(file, Range { start, end }) => {
                let read = move |start| {
                    let file = file.clone();
                    this.clone().off_thread(move |this| this.bodies.read(&file, start..end))
                };
                stream::iter((start..end).step_by(CHUNK)).then(read).boxed()
            }
        };
        let cut = move |chunk: Bytes| {
            let starts = stream::iter((0..chunk.len()).step_by(most));
            starts.map(move |start| Ok(chunk.slice(start..chunk.len().min(start + most))))
        };
        let hand_over = move |piece: Bytes| {
            let (bodies, progress) = (bodies.clone(), progress.clone());
            async move {
                bodies.pay(piece.len()).await;
                progress.advance(piece.len());
                Ok(piece)
            }
        };
        chunks.map_ok(cut).try_flatten().and_then(hand_over).boxed()
    }

    async fn off_thread<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (this, _reader) = (self.clone(), self.bodies.readers.acquire().await);
        unblock(move || work(&this)).await?.map_err(|cause| {
            let cause = match cause.kind() {
                io::ErrorKind::UnexpectedEof => {
                    "it is shorter than it was; save it again".to_owned()
                }
                _ => format!("{cause}; check the local disk"),
            };
            let message = format!("cannot read the local file for {}: {cause}", self.key);
            self.unreadable.get_or_init(|| Error::new(ErrorKind::Io, message)).clone()
        })
    }
}

/// The memory that an uploader's streams share. A part's share is taken before its first byte.
pub(super) struct StreamMemory {
    bytes: Arc<Quota>,
    /// Grows whenever a stream is written to.
    pub writes: AtomicU64,
    /// Each part on its way holds a clone.
    pub leaving: Arc<()>,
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
    pub async fn take(&self, size: u64) -> Option<Reservation> {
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
