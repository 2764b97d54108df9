//! Samples as files that can be sought in. A large one is read and cached in chunks.

use std::{ops::Range, sync::Arc};

use bytes::{Buf, Bytes};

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
    /// Neither, if it is all `held`.
    chunks: Option<Chunks>,
    cached: Option<Cached>,
    /// Runs of its object that follow each other, and where the first starts.
    held: (u64, Vec<Bytes>),
    run: SequentialRun,
}

/// Where a large file lies among the chunks of a dataset's objects.
struct Chunks {
    data: Dataset,
    /// Those of its object.
    all: Range<u64>,
    /// Where it starts in that: in a zip archive, after its header.
    start: u64,
}

/// A large sample that is cached whole.
struct Cached {
    record: Arc<ChunkedRecord>,
    data: Dataset,
    index: u64,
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
            let cached = Some(Cached { record, data: self.clone(), index });
            return Ok(OpenFile { len, cached, ..OpenFile::whole(Bytes::new()) });
        }
        self.open_uncached(index).await
    }

    async fn open_uncached(&self, index: u64) -> Result<OpenFile> {
        let (fetcher, size, whole) = (self.fetcher(), self.file_size(index), OpenFile::whole);
        let chunks = if size.is_none_or(|size| size > LARGE) { self.chunks().await? } else { None };
        let large = |data: Dataset| Some((self.large(&data.fetcher().manifest, index)?, data));
        let Some((Large { chunks: all, len, header }, data)) = chunks.and_then(large) else {
            return Ok(whole(fetcher.read_now(&[index]).await?.remove(0)));
        };
        let chunks = Chunks { data, all, start: header.unwrap_or(0) };
        let mut file = OpenFile { len, chunks: Some(chunks), ..whole(Bytes::new()) };
        if let Some(offset) = header {
            let header = file.read_at(0, zip::HEADER).await?.concat();
            let skipped = zip::header_len(offset, &header).map_err(|error| {
                fetcher.store.about(fetcher.spot(index).map_or("", |it| it.entry.key), &error)
            })?;
            file.chunks.iter_mut().for_each(|chunks| chunks.start += skipped);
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
    fn whole(bytes: Bytes) -> Self {
        let (len, run) = (bytes.len() as u64, SequentialRun::default());
        Self { len, chunks: None, cached: None, held: (0, vec![bytes]), run }
    }

    /// Its length.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// So many bytes from `offset` on, in pieces: fewer at its end, and 64 MiB at most unless it is whole.
    pub async fn read_at(&mut self, offset: u64, count: u64) -> Result<Vec<Bytes>> {
        let is_whole = self.chunks.is_none() && self.cached.is_none();
        let most = if is_whole { count } else { count.min(MAX_READ) };
        let (start, count) = (offset.min(self.len), most.min(self.len.saturating_sub(offset)));
        let base = self.chunks.as_ref().map_or(0, |chunks| chunks.start);
        let wanted = base + start..base + start + count;
        let until = self.run.read(wanted.clone()).min(base + self.len);
        let held =
            self.held.0..self.held.0 + self.held.1.iter().map(|it| it.len() as u64).sum::<u64>();
        let is_lacking = count > 0 && (wanted.start < held.start || held.end < wanted.end);
        let chunks = wanted.start / CHUNK..until.div_ceil(CHUNK);
        if let Some(Cached { record, data, index }) = self.cached.as_ref().filter(|_| is_lacking) {
            let (record, at) = (record.clone(), chunks.start * CHUNK);
            let read = data.fetcher().disk.read(until - at, move || record.read(chunks));
            let Some(bytes) = read.await.flatten() else {
                *self = Box::pin(data.open_uncached(*index)).await?;
                return Box::pin(self.read_at(offset, count)).await;
            };
            self.held = (at, vec![bytes]);
        } else if let Some(Chunks { data, all, .. }) = self.chunks.as_ref().filter(|_| is_lacking) {
            let indices: Vec<u64> =
                chunks.clone().map(|nth| all.start + nth).filter(|it| all.contains(it)).collect();
            let read = data.get_many(&indices).await?;
            self.held = (chunks.start * CHUNK, read.iter().map(|it| it.data().clone()).collect());
        }
        let (mut at, mut pieces) = (self.held.0, Vec::new());
        for piece in &self.held.1 {
            let (from, end) = (at.max(wanted.start), at + piece.len() as u64);
            if from < end.min(wanted.end) {
                let mut piece = piece.slice(..(end.min(wanted.end) - at) as usize);
                piece.advance((from - at) as usize);
                pieces.push(piece);
            }
            at = end;
        }
        Ok(pieces)
    }
}
