//! Samples as files that can be sought in. A large one is read and cached in chunks.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use super::{Dataset, dataset::Inner};
use crate::{
    Error, Format, Result,
    disk::ChunkedRecord,
    format::{
        folder::names::is_decoded_whole,
        shard::zip,
        stored::{manifest::Manifest, shard_map::Extent},
    },
    index,
    policy::request::chunks::{CHUNK, LARGE, SequentialRun},
    sys::{spawn, unblock},
};

/// The most that one read returns.
const MAX_READ: u64 = 64 << 20;
/// No larger sample can be read ahead whole.
const MAX_WHOLE: u64 = 1 << 30;

/// The dataset of another's chunks, and some of that one's samples with the chunk that each starts in.
pub(crate) type FirstChunks = (Dataset, Vec<(u64, u64)>);

/// A sample's bytes, of which only a part may be in memory.
pub struct OpenFile {
    len: u64,
    backing: Backing,
    /// Runs of its object that follow each other, and where the first starts.
    held: (u64, Vec<Bytes>),
    run: SequentialRun,
}

/// Where the bytes come from that are not held.
enum Backing {
    /// All are held.
    Whole,
    /// A dataset of chunks, with `all` of its object's. In that object the file begins at `start`: in a
    /// zip archive, after its header.
    Chunks { data: Dataset, all: Range<u64>, start: u64 },
    /// The record of a large sample that is cached whole.
    Cached { record: Arc<ChunkedRecord>, data: Dataset, index: u64 },
}

/// A sample that is read in chunks.
struct Large {
    chunks: Range<u64>,
    len: u64,
    /// Where its header starts, if it is in a zip archive.
    header: Option<u64>,
}

impl Dataset {
    pub(crate) async fn open_file(&self, index: u64) -> Result<OpenFile> {
        if !self.is_plain() {
            return Err(Error::invalid(format_args!(
                "{} is a sample of {} fields, and no file; read the sample, and take the field that you want",
                self.fetcher().spot(index)?.key(),
                self.format()
            )));
        }
        let fetcher = self.fetcher();
        let size = self.file_size(index).or_else(|| fetcher.resident(index));
        if size.is_none_or(|size| size <= LARGE) || is_decoded_whole(&fetcher.spot(index)?.key()) {
            if let Some(bytes) = fetcher.local_apart(index).await {
                return Ok(OpenFile::whole(bytes));
            }
        } else if let Some(record) = fetcher.local_in_chunks(index).await {
            let (len, record) = (record.len(), Arc::new(record));
            return Ok(OpenFile::new(len, Backing::Cached { record, data: self.clone(), index }));
        }
        self.open_uncached(index).await
    }

    async fn open_uncached(&self, index: u64) -> Result<OpenFile> {
        let (fetcher, size) = (self.fetcher(), self.file_size(index));
        let chunks = if size.is_none_or(|size| size > LARGE) { self.chunks().await? } else { None };
        let large = |data: Dataset| Some((self.large(&data.fetcher().manifest, index)?, data));
        let Some((Large { chunks: all, len, header }, data)) = chunks.and_then(large) else {
            return Ok(OpenFile::whole(fetcher.read_now(&[index]).await?.remove(0)));
        };
        let mut file =
            OpenFile::new(len, Backing::Chunks { data, all, start: header.unwrap_or(0) });
        if let Some(offset) = header {
            let header = file.read_at(0, zip::HEADER).await?.concat();
            let skipped = zip::header_len(offset, &header).map_err(|error| {
                fetcher.store.about(fetcher.spot(index).map_or("", |it| it.entry.key), &error)
            })?;
            if let Backing::Chunks { start, .. } = &mut file.backing {
                *start += skipped;
            }
        }
        Ok(file)
    }

    /// For the samples of which a reader may want only a part, unless they are cached whole.
    pub(crate) async fn first_chunks(&self) -> Result<Option<FirstChunks>> {
        let (data, looking) = (self.clone(), self.clone());
        let may_be_large = move |index| looking.file_size(index).is_none_or(|size| size > LARGE);
        let (has_files, len) = (matches!(self.format(), Format::Files | Format::Zip), self.len());
        let has_large = has_files && unblock(move || (0..len).any(may_be_large)).await?;
        let Some(chunks) = (if has_large { self.chunks().await? } else { None }) else {
            return Ok(None);
        };
        unblock(move || {
            let fetcher = data.fetcher();
            let first = |index| {
                let large = data.large(&chunks.fetcher().manifest, index)?;
                let is_wanted_whole = large.len <= MAX_WHOLE
                    && (is_decoded_whole(&data.key(index)?) || fetcher.resident(index).is_some());
                let chunk = large.chunks.start + large.header.unwrap_or(0) / CHUNK;
                (!is_wanted_whole).then_some((index, chunk))
            };
            let firsts: Vec<_> = (0..data.len()).filter_map(first).collect();
            (!firsts.is_empty()).then_some((chunks, firsts))
        })
        .await
    }

    fn member(&self, index: u64) -> Option<(zip::Member, u64)> {
        let spot = self.fetcher().manifest.spot(index).filter(|_| self.format() == Format::Zip)?;
        let Extent::Bytes { range, .. } = spot.map?.extent(spot.row)? else { return None };
        Some((zip::Member::at(spot.map?.detail, spot.row)?, range.start))
    }

    fn file_size(&self, index: u64) -> Option<u64> {
        self.member(index).map(|(member, _)| member.size).or_else(|| self.size(index))
    }

    fn large(&self, chunks: &Manifest, index: u64) -> Option<Large> {
        let member = self.member(index);
        if self.file_size(index).is_some_and(|size| size <= LARGE)
            || member.is_some_and(|(member, _)| member.is_deflated)
        {
            return None;
        }
        let object = chunks.find_object(self.fetcher().manifest.spot(index)?.entry.key)?;
        Some(Large {
            chunks: chunks.first_sample(object)..chunks.first_sample(object + 1),
            len: self.file_size(index).or(chunks.entry(object)?.size)?,
            header: member.map(|(_, header)| header),
        })
    }

    /// The chunks of its large objects as a dataset, if it has any that are files or hold some.
    async fn chunks(&self) -> Result<Option<Self>> {
        let open = || {
            let data = self.clone();
            spawn(async move {
                let (fetcher, context) = (data.fetcher(), data.cache().context());
                let mut objects = fetcher.manifest.clone();
                if objects.is_unversioned() {
                    let run = (data.0.refresh, data.0.run.began());
                    objects =
                        index::chunks::described(context, &fetcher.store, &objects, run).await?;
                }
                unblock(move || {
                    let manifest = index::chunks::of(&objects)?;
                    let (store, run) = (Arc::clone(&data.fetcher().store), data.0.run.clone());
                    let open =
                        || Inner::open(data.cache().clone(), store, manifest.clone(), None, run);
                    Ok((manifest.len() > 0).then(|| Self(Arc::new(open()))))
                })
                .await?
            })
        };
        match self.format() {
            Format::Files | Format::Zip => self.0.chunks.get_or_try_init(open).await.cloned(),
            _ => Ok(None),
        }
    }
}

impl OpenFile {
    fn new(len: u64, backing: Backing) -> Self {
        Self { len, backing, held: (0, Vec::new()), run: SequentialRun::default() }
    }

    fn whole(bytes: Bytes) -> Self {
        let mut file = Self::new(bytes.len() as u64, Backing::Whole);
        file.held.1.push(bytes);
        file
    }

    /// Its length.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// So many bytes from `offset` on, in pieces: fewer at its end, and 64 MiB at most unless it is whole.
    pub async fn read_at(&mut self, offset: u64, count: u64) -> Result<Vec<Bytes>> {
        let (base, most) = match self.backing {
            Backing::Whole => (0, count),
            Backing::Chunks { start, .. } => (start, count.min(MAX_READ)),
            Backing::Cached { .. } => (0, count.min(MAX_READ)),
        };
        let (start, count) = (offset.min(self.len), most.min(self.len.saturating_sub(offset)));
        let wanted = base + start..base + start + count;
        let until = self.run.read(wanted.clone()).min(base + self.len);
        let held =
            self.held.0..self.held.0 + self.held.1.iter().map(|it| it.len() as u64).sum::<u64>();
        if count > 0 && (wanted.start < held.start || held.end < wanted.end) {
            let chunks = wanted.start / CHUNK..until.div_ceil(CHUNK);
            let at = chunks.start * CHUNK;
            match &self.backing {
                Backing::Whole => {}
                Backing::Chunks { data, all, .. } => {
                    let indices = chunks.map(|nth| all.start + nth).filter(|it| all.contains(it));
                    let read = data.get_many(&Vec::from_iter(indices)).await?;
                    self.held = (at, read.iter().map(|it| it.data().clone()).collect());
                }
                Backing::Cached { record, data, index } => {
                    let record = record.clone();
                    let read = data.fetcher().disk.read(until - at, move || record.read(chunks));
                    let Some(bytes) = read.await.flatten() else {
                        *self = Box::pin(data.open_uncached(*index)).await?;
                        return Box::pin(self.read_at(offset, count)).await;
                    };
                    self.held = (at, vec![bytes]);
                }
            }
        }
        let (mut at, mut pieces) = (self.held.0, Vec::new());
        for piece in &self.held.1 {
            let end = at + piece.len() as u64;
            let (from, to) = (at.max(wanted.start), end.min(wanted.end));
            if from < to {
                pieces.push(piece.slice((from - at) as usize..(to - at) as usize));
            }
            at = end;
        }
        Ok(pieces)
    }
}
