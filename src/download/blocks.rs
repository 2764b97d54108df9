//! Moves blocks from the store to the disk. Each is read, summed and written by itself, so a slow
//! one holds up no other.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, Mutex, OnceLock, atomic::Ordering},
};

use bytes::Bytes;
use futures::{TryFutureExt, TryStreamExt, stream::FuturesUnordered};
use tokio::sync::Semaphore;

use super::{
    BLOCK, Download, DownloadError, WantedFile, copy, part,
    sum::{self, BlockSum},
    unwritable,
};
use crate::{
    Error, ErrorKind, Request, Result,
    policy::request::{
        concurrency::Concurrency,
        group::{BULK, Cut},
    },
    read::{
        ranges::{RangeReader, ReadFrom},
        through_group::{GroupRead, Received, Via},
    },
    sys::{self, Lock, Quota, may_block, unblock},
};

/// Whole blocks between the store and the disk at one time. They become more for as long as that
/// makes none of them slower. Hedges come on top, within their budget.
const FIRST_BLOCKS: usize = 20;
const MAX_BLOCKS: usize = 256;
/// So many small files take the place of one block, which bounds the connections and open files.
const SMALL_FILES: u64 = 3;
/// Blocks that are being summed or written. The other blocking threads are left to the samples.
const WRITERS: usize = 4;

// Smaller blocks would not keep pace with a group's writes, and most would never be shared.
const _: () = assert!(BLOCK >= BULK);

/// A folder for parts. It is held until the last write has ended, even after a cancellation.
pub(super) type PartFolder = Arc<dyn AsRef<Path> + Send + Sync>;

/// One file on its way.
struct Transfer {
    download: Arc<Download>,
    nth: usize,
    folder: PartFolder,
    /// File systems let one write into a file at a time, and have the others spin.
    written: Mutex<Written>,
    /// Set once the part is whole and verified.
    sum: OnceLock<String>,
}

#[derive(Default)]
struct Written {
    file: Option<File>,
    pieces: Vec<(u64, BlockSum)>,
}

/// Closing a file that has been deleted frees its blocks.
impl Drop for Written {
    fn drop(&mut self) {
        self.file.take().into_iter().for_each(|file| may_block(|| drop(file)));
    }
}

impl Download {
    /// Makes a verified part of each file that is `missing`, and returns their sums in that order.
    pub(super) async fn move_files(
        self: &Arc<Self>,
        missing: Vec<usize>,
        folder: PartFolder,
    ) -> Result<Vec<String>, DownloadError> {
        let advance = |bytes: u64| self.report(self.counts.done.load(Ordering::Relaxed) + bytes);
        self.report(self.bytes - missing.iter().map(|&nth| self.files[nth].size).sum::<u64>());
        let mut transfers = Vec::new();
        for nth in missing {
            let (download, folder, file) = (self.clone(), folder.clone(), &self.files[nth]);
            let (written, sum) = Default::default();
            let transfer = Arc::new(Transfer { download, nth, folder, written, sum });
            transfers.push(transfer.clone());
            if file.local.is_some() && unblock(move || transfer.copy_local()).await?.is_some() {
                advance(file.size);
            }
        }

        let (memory, writers) = (&Quota::new(MAX_BLOCKS as u64 * BLOCK), &Semaphore::new(WRITERS));
        let (mut from_store, mut window) = (0, Concurrency::at_least(FIRST_BLOCKS, MAX_BLOCKS));
        // What fails its blake3 with the help of the group or a mirror is read again without.
        for via in [Via::Group, Via::StoreAlone] {
            let unfinished = transfers.iter().filter(|it| it.sum.get().is_none()).cloned();
            let mut blocks = Vec::from_iter(unfinished).into_iter().flat_map(Transfer::blocks);
            let (mut moving, mut held) = (FuturesUnordered::new(), 0);
            let room = |bytes: u64| bytes.max(BLOCK / SMALL_FILES);
            loop {
                while held < window.limit() as u64 * BLOCK
                    && moving.len() < MAX_BLOCKS
                    && let Some((transfer, range)) = blocks.next()
                {
                    held += room(range.end - range.start);
                    let sent = sys::now();
                    moving.push(
                        transfer.block(range, via, memory, writers).map_ok(move |it| (it, sent)),
                    );
                }
                // While blocks wait for the disk, more of them would only take memory.
                if held >= window.limit() as u64 * BLOCK && writers.available_permits() > 0 {
                    window.queued();
                }
                let Some(((bytes, from_group), sent)) = moving.try_next().await? else { break };
                held -= room(bytes);
                window.answered(sent, sys::now(), false);
                match from_group {
                    true => _ = self.counts.from_group.fetch_add(bytes, Ordering::Relaxed),
                    false => from_store += bytes,
                }
                advance(bytes);
            }
        }
        self.counts.from_store.store(from_store, Ordering::Relaxed);
        Ok(transfers.iter().filter_map(|transfer| transfer.sum.get().cloned()).collect())
    }
}

impl Transfer {
    fn wanted(&self) -> &WantedFile {
        &self.download.files[self.nth]
    }

    fn blocks(self: Arc<Self>) -> impl Iterator<Item = (Arc<Self>, Range<u64>)> {
        self.wanted().blocks().map(move |range| (self.clone(), range))
    }

    fn path(&self) -> std::path::PathBuf {
        part((*self.folder).as_ref(), self.nth)
    }

    fn copy_local(&self) -> Option<()> {
        let (file, path) = (self.wanted(), self.path());
        let local = file.local.as_ref()?;
        local.metadata().ok().filter(|found| found.is_file() && found.len() == file.size)?;
        let sum = copy(local, &path).ok().and_then(|()| sum::of_copy(file, &path));
        if sum.is_none() {
            let _ = fs::remove_file(path);
        }
        self.sum.set(sum?).ok()
    }

    /// Returns the block's size, and whether it came from the group.
    async fn block(
        self: Arc<Self>,
        range: Range<u64>,
        via: Via,
        memory: &Arc<Quota>,
        writers: &Semaphore,
    ) -> Result<(u64, bool), DownloadError> {
        let (offset, len) = (range.start, range.end - range.start);
        let _memory = memory.take(len).await;
        let read = self.read(range, via).await.map_err(|error| self.explain(error));
        let (bytes, from_group) = read.map_err(DownloadError::Store)?;
        let _writer = writers.acquire().await;
        unblock(move || self.write(offset, bytes, via)).await?.map(|()| (len, from_group))
    }

    /// An object of another size or version is an error of kind `Changed`.
    async fn read(&self, range: Range<u64>, via: Via) -> Result<(Bytes, bool)> {
        let (store, file) = (self.download.store.clone(), self.wanted());
        let (bytes, size, from_group) = if range.is_empty() {
            // An empty range is answered without asking, whether the object is there or not.
            (Bytes::new(), Some(store.describe(file.key.clone()).await?.size), false)
        } else {
            let mut request = Request::new(&file.key);
            request.version = Some(file.version.clone()).filter(|version| !version.is_empty());
            request.object_size = Some(file.size);
            request.buffers = Some(self.download.buffers.clone());
            let version = file.blake3.map(|sum| blake3::Hash::from(sum).to_string());
            let copies = match request.version.is_some() || version.is_some() {
                true => {
                    ReadFrom::WithGroup(GroupRead { version, ..GroupRead::new(Cut::Whole, via) })
                }
                // Nothing would tell another node's copy from a later file of this name.
                false => ReadFrom::WithMirrors,
            };
            let reader = RangeReader { store, request, needed_at: sys::now(), watch: None, copies };
            let Received { content, from_group } = Arc::new(reader).read(Some(range)).await?;
            (content.bytes, content.object_size, from_group)
        };
        match size {
            Some(size) if size != file.size => Err(Error::changed("another size")),
            _ => Ok((bytes, from_group)),
        }
    }

    fn write(&self, offset: u64, bytes: Bytes, via: Via) -> Result<(), DownloadError> {
        let (wanted, failed) = (self.wanted(), |error: io::Error| unwritable(&self.path(), &error));
        let piece = sum::piece(wanted, offset, &bytes[..]).map_err(failed)?;
        let mut written = self.written.locked();
        let file = written.file.take().map_or_else(|| File::create_new(self.path()), Ok);
        written.file.insert(file.map_err(failed)?).write_all_at(&bytes, offset).map_err(failed)?;
        written.pieces.push((offset, piece));
        if (written.pieces.len() as u64) < wanted.size.div_ceil(BLOCK) {
            return Ok(());
        }
        written.pieces.sort_unstable();
        let pieces: Vec<_> = written.pieces.drain(..).map(|(_, piece)| piece).collect();
        if let Some(sum) = sum::total(wanted, &pieces) {
            *written = Written::default();
            self.sum.get_or_init(|| sum);
        } else if !self.download.store.doubt(&wanted.key) || via == Via::StoreAlone {
            return Err(DownloadError::Store(self.damaged("its blake3 is not the one recorded")));
        }
        Ok(())
    }

    /// A store speaks of samples and their index, which a download has none of.
    fn explain(&self, error: Error) -> Error {
        let WantedFile { key, size, version, .. } = self.wanted();
        let about = |what| self.download.store.about(key, &Error::new(error.kind(), what));
        match error.kind() {
            ErrorKind::Changed if version.is_empty() => {
                self.damaged(format_args!("it does not have the {size} bytes recorded"))
            }
            ErrorKind::Changed => about("changed while it was being fetched; fetch it again"),
            ErrorKind::NotFound => about("is missing"),
            _ => error,
        }
    }

    fn damaged(&self, why: impl std::fmt::Display) -> Error {
        let error = Error::corrupt(format_args!("is damaged: {why}"));
        self.download.store.about(&self.wanted().key, &error)
    }
}
