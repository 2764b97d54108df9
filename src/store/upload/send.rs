//! Sends one object, in parts if it is large.

use std::{collections::BTreeMap, fs::File, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use tokio::task::JoinSet;

use super::{Uploader, payload::Payload};
use crate::{
    Error, ErrorKind, Result,
    policy::request::{
        limiter::{Lane, MAX_UPLOADS},
        upload::{LARGEST_FILE, PartRule, Parts},
    },
    source::{Existing, NewObject, UploadPart, Whole},
};

/// Discarding an upload is a courtesy, which must not double the wait for a store that is down.
const DISCARD_LIMIT: Duration = Duration::from_secs(20);

/// An upload in parts that an earlier `send` of the same file began.
#[derive(Clone, Debug)]
pub struct Unfinished {
    /// As [`Journal::begun`] was told.
    pub upload: String,
    /// Each part's number, from 0, and its tag.
    pub parts: Vec<(u32, String)>,
}

/// Where an upload in parts is noted, so that it can be resumed or discarded after a kill.
pub trait Journal: Send + Sync {
    /// Awaited before any part is sent. A second call for one key means that the upload started
    /// over, and that the parts noted so far are void.
    fn begun<'a>(&'a self, upload: &'a str) -> BoxFuture<'a, Result<()>>;

    /// The store has this part for good.
    fn sent(&self, part: u32, tag: &str);
}

/// One object on its way. Dropping it stops its parts.
pub(super) struct ObjectUpload {
    pub uploader: Arc<Uploader>,
    key: Arc<str>,
    mode: Option<u32>,
    journal: Arc<dyn Journal>,
    /// The store's name for it, from its first part on.
    id: Option<Arc<str>>,
    /// Of the parts that have arrived.
    tags: BTreeMap<u32, String>,
    in_flight: JoinSet<Result<(u32, String)>>,
}

impl Uploader {
    /// Stores the first `size` bytes of `file`, which must not change meanwhile. After a failure
    /// the parts stay in the store, for `resume` or [`abort`](Self::abort).
    pub async fn send<'a>(
        self: &Arc<Self>,
        object: impl Into<NewObject<'a>>,
        file: Arc<File>,
        size: u64,
        resume: Option<Unfinished>,
        journal: Arc<dyn Journal>,
    ) -> Result<()> {
        let object @ NewObject { key, .. } = object.into();
        let cut = Parts::of(size).ok_or_else(|| {
            Error::invalid(format_args!(
                "{key} has {size} bytes, and a file in {} may have {} at most; split it",
                self.name(),
                bytesize::ByteSize(LARGEST_FILE)
            ))
        })?;
        let mut upload = ObjectUpload::new(self.clone(), object, journal);
        if cut.parts() == 1 || self.sink.parts() == PartRule::Avoided {
            return upload.send_whole(Payload::File(file, 0..size)).await;
        }
        // A store that loses two fresh uploads in a row would lose a third.
        let mut restarts = 0..if resume.is_some() { 2 } else { 1 };
        if let Some(Unfinished { upload: id, mut parts }) = resume {
            parts.retain(|(number, tag)| *number < cut.parts() && !tag.is_empty());
            (upload.id, upload.tags) = (Some(id.into()), parts.into_iter().collect());
        }
        loop {
            let sent = upload.send_rest(&file, cut).await;
            let is_lost = sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
            if !is_lost || upload.id.is_none() || restarts.next().is_none() {
                return sent;
            }
            upload.abort().await;
        }
    }
}

impl ObjectUpload {
    pub fn new(uploader: Arc<Uploader>, object: NewObject<'_>, journal: Arc<dyn Journal>) -> Self {
        let (key, mode, in_flight) = (object.key.into(), object.mode, JoinSet::new());
        Self { uploader, key, mode, journal, id: None, tags: BTreeMap::new(), in_flight }
    }

    /// In one request.
    pub async fn send_whole(&self, payload: Payload) -> Result<()> {
        let (uploader, object) = (&self.uploader, NewObject { key: &self.key, mode: self.mode });
        let put = |body| uploader.sink.put(object, body, Existing::Replace);
        uploader.write(Lane::Upload, object.key, payload, Existing::Replace, put).await.map(drop)
    }

    /// Sends the parts of a file that have not arrived, and finishes.
    async fn send_rest(&mut self, file: &Arc<File>, cut: Parts) -> Result<()> {
        for (number, range) in (0..cut.parts()).map(|number| (number, cut.range(number))) {
            if !self.tags.contains_key(&number) {
                self.wait_for_parts(MAX_UPLOADS - 1).await?;
                self.start_part(number, range.start, Payload::File(file.clone(), range), ())
                    .await?;
            }
        }
        self.finish(cut.range(cut.parts() - 1).end).await
    }

    /// Sends a part in the background, and drops `held` when that has ended.
    pub async fn start_part(
        &mut self,
        number: u32,
        offset: u64,
        payload: Payload,
        held: impl Send + 'static,
    ) -> Result<()> {
        let (id, key) = (self.begin().await?, self.key.clone());
        let (uploader, journal) = (self.uploader.clone(), self.journal.clone());
        self.in_flight.spawn(async move {
            let (_held, part) = (held, UploadPart { key: &key, upload: &id, number, offset });
            let send = |body| uploader.sink.part(part, body);
            let tag = uploader.write(Lane::Upload, &key, payload, Existing::Replace, send).await?;
            journal.sent(number, &tag);
            Ok((number, tag))
        });
        Ok(())
    }

    /// Its id. If it has none yet, the store and the journal are told of it.
    pub async fn begin(&mut self) -> Result<Arc<str>> {
        if let Some(id) = &self.id {
            return Ok(id.clone());
        }
        let (uploader, object) = (&self.uploader, NewObject { key: &self.key, mode: self.mode });
        let id = uploader.control("write", object.key, |_| uploader.sink.begin(object)).await?;
        let id = self.id.insert(id.into()).clone();
        if let Err(error) = self.journal.begun(&id).await {
            self.abort().await;
            return Err(error);
        }
        Ok(id)
    }

    /// Takes the tags of the parts that have arrived, and waits until `most` or fewer are in flight.
    pub async fn wait_for_parts(&mut self, most: usize) -> Result<()> {
        loop {
            let ended = match self.in_flight.len() > most {
                true => self.in_flight.join_next().await,
                false => self.in_flight.try_join_next(),
            };
            let Some(ended) = ended else { return Ok(()) };
            let (number, tag) = ended.map_err(|cause| self.error(ErrorKind::Io, cause))??;
            self.tags.insert(number, tag);
        }
    }

    /// Makes the object of all its parts, which have `size` bytes.
    pub async fn finish(&mut self, size: u64) -> Result<()> {
        self.wait_for_parts(0).await?;
        let (id, tags) = (self.begin().await?, Vec::from_iter(self.tags.values().cloned()));
        let whole = Whole { key: &self.key, upload: &id, tags: &tags, size, mode: self.mode };
        let finish = |progress| self.uploader.sink.finish(whole, progress);
        self.uploader.control("write", whole.key, finish).await
    }

    /// Discards its parts, as far as the store can be reached. The next part starts it over.
    pub async fn abort(&mut self) {
        self.in_flight.shutdown().await;
        self.tags.clear();
        if let Some(id) = self.id.take() {
            let _ = tokio::time::timeout(DISCARD_LIMIT, self.uploader.abort(&self.key, &id)).await;
        }
    }

    pub fn error(&self, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
        let (key, store) = (&self.key, self.uploader.name());
        Error::new(kind, format_args!("cannot write {key} in {store}: {cause}"))
    }
}
