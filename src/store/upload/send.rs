//! Sends a local file, in parts if it is large.

use std::{fs::File, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, future::BoxFuture};

use super::{Uploader, payload::Payload};
use crate::{
    Error, ErrorKind, Result,
    policy::request::{
        limiter::{Lane, MAX_UPLOADS},
        upload::{LARGEST_FILE, Parts},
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

impl Uploader {
    /// Stores the first `size` bytes of `file`, which must not change meanwhile. After a failure
    /// the parts stay in the store, for `resume` or [`abort`](Self::abort).
    pub async fn send<'a>(
        &self,
        object: impl Into<NewObject<'a>>,
        file: Arc<File>,
        size: u64,
        mut resume: Option<Unfinished>,
        journal: &dyn Journal,
    ) -> Result<()> {
        let object @ NewObject { key, .. } = object.into();
        let cut = Parts::of(size).ok_or_else(|| {
            Error::invalid(format_args!(
                "{key} has {size} bytes, and a file in {} may have {} at most; split it",
                self.name(),
                bytesize::ByteSize(LARGEST_FILE)
            ))
        })?;
        if cut.parts() == 1 {
            return self.send_whole(object, Payload::File(file, 0..size)).await;
        }
        // A store that loses two fresh uploads in a row would lose a third.
        let mut fresh = 0;
        loop {
            let unfinished = match resume.take() {
                Some(unfinished) => unfinished,
                None => {
                    fresh += 1;
                    Unfinished { upload: self.begin(object, journal).await?, parts: Vec::new() }
                }
            };
            match self.send_rest(object, &file, cut, &unfinished, journal).await {
                Err(error) if error.kind() == ErrorKind::NotFound && fresh < 2 => {
                    self.discard(key, &unfinished.upload).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn send_rest(
        &self,
        NewObject { key, mode }: NewObject<'_>,
        file: &Arc<File>,
        cut: Parts,
        Unfinished { upload, parts }: &Unfinished,
        journal: &dyn Journal,
    ) -> Result<()> {
        let mut tags = vec![String::new(); cut.parts() as usize];
        for (number, tag) in parts.iter().filter(|(number, _)| *number < cut.parts()) {
            tags[*number as usize].clone_from(tag);
        }
        let missing: Vec<_> = (0..cut.parts()).filter(|&n| tags[n as usize].is_empty()).collect();
        let send = |number: u32| async move {
            let range = cut.range(number);
            let part = UploadPart { key, upload, number, offset: range.start };
            let tag = self.send_part(part, Payload::File(file.clone(), range), journal).await?;
            Ok::<_, Error>((number, tag))
        };
        let mut sent =
            futures::stream::iter(missing).map(send).buffer_unordered(MAX_UPLOADS).boxed();
        while let Some((number, tag)) = sent.try_next().await? {
            tags[number as usize] = tag;
        }
        self.finish(Whole { key, upload, tags: &tags, size: cut.range(cut.parts() - 1).end, mode })
            .await
    }

    pub(super) async fn send_whole(&self, object: NewObject<'_>, payload: Payload) -> Result<()> {
        let put = |body| self.sink.put(object, body, Existing::Replace);
        self.write(Lane::Upload, object.key, payload, Existing::Replace, put).await.map(drop)
    }

    pub(super) async fn begin(
        &self,
        object: NewObject<'_>,
        journal: &dyn Journal,
    ) -> Result<String> {
        let key = object.key;
        let upload = self.control("write", key, |_| self.sink.begin(object)).await?;
        if let Err(error) = journal.begun(&upload).await {
            self.discard(key, &upload).await;
            return Err(error);
        }
        Ok(upload)
    }

    pub(super) async fn send_part(
        &self,
        part: UploadPart<'_>,
        payload: Payload,
        journal: &dyn Journal,
    ) -> Result<String> {
        let send = |body| self.sink.part(part, body);
        let sent = self.write(Lane::Upload, part.key, payload, Existing::Replace, send);
        sent.await.inspect(|tag| journal.sent(part.number, tag))
    }

    pub(super) async fn finish(&self, whole: Whole<'_>) -> Result<()> {
        self.control("write", whole.key, |progress| self.sink.finish(whole, progress)).await
    }

    pub(super) async fn discard(&self, key: &str, upload: &str) {
        let _ = tokio::time::timeout(DISCARD_LIMIT, self.abort(key, upload)).await;
    }
}
