//! Moves blocks from the store to the disk. Each is read, summed and written by itself, so a slow
//! one holds up no other.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::Semaphore;

use super::{
    BLOCK, Download, DownloadError, WantedFile, copy, part,
    sum::{self, Piece},
    unwritable,
};
use crate::{
    Error, ErrorKind, Request, Result,
    policy::request::group::{BULK, Cut},
    read::{
        ranges::{Copies, RangeReader},
        through_group::{GroupRead, Received, Via},
    },
    store::StoreClient,
    sys::{self, Lock, Quota, spawn, unblock},
};

/// Bytes between the store and the disk at one time. Hedges come on top, within their budget.
const IN_FLIGHT: u64 = 20 * BLOCK;
/// What a small block counts for, which bounds the connections and open files.
const LEAST_WEIGHT: u64 = IN_FLIGHT / 64;
/// Blocks that are being summed or written. The other blocking threads are left to the samples.
const WRITERS: usize = 4;

// Smaller blocks would not keep pace with a group's writes, and most would never be shared.
const _: () = assert!(BLOCK >= BULK);

/// A folder for parts. It is held until the last write has ended, even after a cancellation.
pub(super) type PartFolder = Arc<dyn AsRef<Path> + Send + Sync>;

/// What has become of a download's files.
#[derive(Default)]
pub(super) struct Moved {
    /// Each file's number and sum.
    pub sums: Vec<(usize, String)>,
    /// Bytes that came from the store.
    pub downloaded: u64,
}

/// One file on its way.
struct Transfer {
    download: Arc<Download>,
    nth: usize,
    folder: PartFolder,
    /// File systems let one write into a file at a time, and have the others spin.
    written: Mutex<Written>,
    /// Set once it has failed its blake3 with the help of the group or a mirror.
    store_alone: AtomicBool,
}

/// What follows from a block.
enum Then {
    More,
    /// It was the last, and the file has this number and sum.
    Done(usize, String),
    /// It was the last, and the file is wrong: its blocks must be read again, from the store alone.
    Again(Arc<Transfer>),
}

#[derive(Default)]
struct Written {
    file: Option<File>,
    pieces: Vec<(u64, Piece)>,
}

impl Download {
    /// Makes a verified part of each file that is `missing`. `done` counts the bytes that are here.
    pub(super) async fn move_files(
        self: &Arc<Self>,
        missing: Vec<usize>,
        folder: PartFolder,
        done: &AtomicU64,
    ) -> Result<Moved, DownloadError> {
        let (mut moved, mut remote) = (Moved::default(), VecDeque::new());
        let total = self.bytes();
        let advance = |bytes: u64| {
            let done = done.fetch_add(bytes, Ordering::Relaxed) + bytes;
            self.progress.iter().for_each(|progress| progress(done.min(total), total));
        };
        advance(total - missing.iter().map(|&nth| self.files[nth].size).sum::<u64>());
        for nth in missing {
            let (download, folder) = (self.clone(), folder.clone());
            let transfer = Arc::new(Transfer {
                download,
                nth,
                folder,
                written: Mutex::default(),
                store_alone: AtomicBool::new(false),
            });
            let copying = transfer.clone();
            let copied = match self.files[nth].local {
                Some(_) => unblock(move || copying.copy_local()).await?,
                None => None,
            };
            match copied {
                Some(sum) => {
                    moved.sums.push((nth, sum));
                    advance(self.files[nth].size);
                }
                None => remote.push_back(transfer),
            }
        }

        let writers = Arc::new(Semaphore::new(WRITERS));
        let (memory, mut under_way) = (Quota::new(IN_FLIGHT), FuturesUnordered::new());
        let (mut current, mut repeated) = (None, 0);
        loop {
            while memory.has_room(BLOCK) {
                let Some((transfer, blocks)) = &mut current else {
                    let Some(transfer) = remote.pop_front() else { break };
                    current = Some((transfer.clone(), transfer.wanted().blocks()));
                    continue;
                };
                let Some(range) = Iterator::next(blocks) else {
                    current = None;
                    continue;
                };
                let bytes = range.end - range.start;
                let held = memory.force(bytes.max(LEAST_WEIGHT));
                let block = Transfer::block(Arc::clone(transfer), range, writers.clone());
                under_way.push(spawn(async move { Ok((bytes, block.await, held)) }));
            }
            let Some(ended) = under_way.next().await else { return Ok(moved) };
            let (bytes, finished, _held) = ended?;
            let (then, from_group) = finished?;
            match from_group {
                true => _ = self.from_group.fetch_add(bytes, Ordering::Relaxed),
                false => moved.downloaded += bytes,
            }
            match then {
                Then::More => {}
                Then::Done(nth, sum) => moved.sums.push((nth, sum)),
                Then::Again(transfer) => {
                    repeated += transfer.wanted().size;
                    remote.push_back(transfer);
                }
            }
            // Progress stands still for as many bytes as are read twice.
            let owed = bytes.min(repeated);
            repeated -= owed;
            advance(bytes - owed);
        }
    }
}

impl Transfer {
    fn wanted(&self) -> &WantedFile {
        &self.download.files[self.nth]
    }

    fn path(&self) -> std::path::PathBuf {
        part((*self.folder).as_ref(), self.nth)
    }

    fn copy_local(&self) -> Option<String> {
        let (file, path) = (self.wanted(), self.path());
        let local = file.local.as_ref()?;
        local.metadata().ok().filter(|found| found.is_file() && found.len() == file.size)?;
        let sum = copy(local, &path).ok().and_then(|()| sum::of_copy(file, &path));
        if sum.is_none() {
            let _ = fs::remove_file(path);
        }
        sum
    }

    /// Also says whether the block came from the group.
    async fn block(
        self: Arc<Self>,
        range: Range<u64>,
        writers: Arc<Semaphore>,
    ) -> Result<(Then, bool), DownloadError> {
        let via =
            if self.store_alone.load(Ordering::Relaxed) { Via::StoreAlone } else { Via::Group };
        let read = read_block(&self.download.store, self.wanted(), range.clone(), via).await;
        let (bytes, from_group) =
            read.map_err(|error| DownloadError::Store(self.explain(error)))?;
        let _writer = writers.acquire().await;
        Ok((unblock(move || self.write(range.start, bytes)).await??, from_group))
    }

    fn write(self: &Arc<Self>, offset: u64, bytes: Bytes) -> Result<Then, DownloadError> {
        let wanted = self.wanted();
        let piece = sum::piece(wanted, offset, &bytes);
        let failed = |error: io::Error| unwritable(&self.path(), &error);
        let mut written = self.written.locked();
        let file = match written.file.take() {
            Some(file) => file,
            None => File::create_new(self.path()).map_err(failed)?,
        };
        written.file.insert(file).write_all_at(&bytes, offset).map_err(failed)?;
        written.pieces.push((offset, piece));
        if (written.pieces.len() as u64) < wanted.size.div_ceil(BLOCK) {
            return Ok(Then::More);
        }
        written.pieces.sort_unstable();
        let pieces: Vec<_> = written.pieces.drain(..).map(|(_, piece)| piece).collect();
        match sum::total(wanted, &pieces) {
            Some(sum) => Ok(Then::Done(self.nth, sum)),
            None if self.download.store.doubt(&wanted.key)
                && !self.store_alone.swap(true, Ordering::Relaxed) =>
            {
                Ok(Then::Again(self.clone()))
            }
            None => Err(DownloadError::Store(
                self.damaged(format_args!("its blake3 is not the one recorded")),
            )),
        }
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

    fn damaged(&self, why: std::fmt::Arguments<'_>) -> Error {
        let error = Error::corrupt(format_args!("is damaged: {why}"));
        self.download.store.about(&self.wanted().key, &error)
    }
}

/// One block of a file, and whether the group had it. An object of another size or version is an
/// error of kind `Changed`.
async fn read_block(
    store: &Arc<StoreClient>,
    file: &WantedFile,
    range: Range<u64>,
    via: Via,
) -> Result<(Bytes, bool)> {
    let (bytes, size, from_group) = if range.is_empty() {
        // An empty range is answered without asking, whether the object is there or not.
        (Bytes::new(), Some(store.describe(file.key.clone()).await?.size), false)
    } else {
        let mut request = Request::new(&file.key);
        request.version = Some(file.version.clone()).filter(|version| !version.is_empty());
        request.object_size = Some(file.size);
        let version = file.blake3.map(|sum| blake3::Hash::from(sum).to_string());
        let copies = match request.version.is_some() || version.is_some() {
            true => Copies::WithGroup(GroupRead { version, ..GroupRead::new(Cut::Whole, via) }),
            // Nothing would tell another node's copy from a later file of this name.
            false => Copies::WithMirrors,
        };
        let reader = RangeReader { store: store.clone(), request, needed_at: sys::now(), copies };
        let Received { content, from_group } = Arc::new(reader).read(Some(range)).await?;
        (content.bytes, content.object_size, from_group)
    };
    match size {
        Some(size) if size != file.size => Err(Error::new(ErrorKind::Changed, "another size")),
        _ => Ok((bytes, from_group)),
    }
}
