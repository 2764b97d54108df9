//! Drives writes to a store: their turns, their rate, their hedges and their retries.

mod payload;
mod requests;
mod send;
mod stream;

use std::{ops::Range, sync::Arc, time::SystemTime};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt};

use self::{
    payload::{Bodies, Payload},
    requests::{Requests, UploadPermit},
};
pub use self::{
    send::{Journal, Unfinished},
    stream::Stream,
};
use super::Limits;
use crate::{
    Content, Error, ErrorKind, Object, Result,
    message::spelling::option,
    policy::request::{
        attempts::{Attempts, RequestKind},
        limiter::MAX_UPLOADS,
    },
    source::{Children, Existing, Location, NewObject, Settings, Sink, Time},
    sys,
};

/// A `put` up to this size is a record, which must not queue behind parts.
const RECORD: u64 = 64 << 10;
/// What a connection is handed at once, and so the steps in which its progress is seen.
const NETWORK_PIECE: usize = 128 << 10;

/// A store that is written to. Keys are relative to its location.
///
/// Every call must be made on a Tokio runtime. It retries errors that may pass until it has made no
/// progress for the timeout, and stops when its future is dropped. All calls share one bound on
/// requests and one on memory.
pub struct Uploader {
    sink: Arc<dyn Sink>,
    requests: Arc<Requests>,
    bodies: Arc<Bodies>,
    room: stream::StreamMemory,
}

impl Uploader {
    /// Touches neither the network nor credentials. While `yield_to` is true, few parts are sent.
    pub(crate) fn open(
        location: &Location,
        settings: &Settings,
        limits: Limits,
        bytes_a_second: Option<u64>,
        yield_to: Arc<dyn Fn() -> bool + Send + Sync>,
    ) -> Result<Self> {
        if bytes_a_second == Some(0) {
            return Err(Error::invalid(format_args!(
                "nothing would reach {location} at 0 bytes a second; raise {} or leave it out",
                option("upload_rate")
            )));
        }
        let sink = location.open_for_writing(settings)?;
        let requests = Arc::new(Requests::new(sink.name(), limits, bytes_a_second, yield_to));
        let piece = if location.as_path().is_some() { usize::MAX } else { NETWORK_PIECE };
        let bodies = Arc::new(Bodies::new(requests.clone(), piece, sink.wants_checksums()));
        Ok(Self { sink, requests, bodies, room: stream::StreamMemory::default() })
    }

    /// Names the store, without credentials.
    pub fn name(&self) -> &str {
        self.sink.name()
    }

    /// An object, or a range of it. `None` if it is absent.
    pub async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        Ok(self.read(key, range).await?.map(|content| content.bytes))
    }

    /// The same, with what the store says of it.
    pub(crate) async fn read(
        &self,
        key: &str,
        range: Option<Range<u64>>,
    ) -> Result<Option<Content>> {
        let permit = self.requests.control_permit().await;
        let attempts = Attempts::new(None, sys::now()).of_kind(RequestKind::Untimed);
        let read = self.requests.send(&permit, "read", key, attempts, |progress| {
            self.sink.read(progress.read(key, range.clone()))
        });
        match read.await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }

    /// Stores an object in one request, in place of any that has its key.
    pub async fn put<'a>(&self, object: impl Into<NewObject<'a>>, bytes: Bytes) -> Result<()> {
        self.store(object.into(), bytes, Existing::Replace).await.map(drop)
    }

    /// Stores an object only if its key is free, and says whether it did. It also says no when a
    /// retry finds its own first try, so a caller that must know reads the object back.
    pub async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.store(key.into(), bytes, Existing::Keep).await
    }

    /// Deletes objects, several at once and in no order. An absent one is no error.
    pub async fn delete(&self, keys: &[String]) -> Result<()> {
        let delete = |nth: usize| {
            let key = keys[nth].as_str();
            self.requests.control("delete", key, move |_| self.sink.delete(key))
        };
        let all = futures::stream::iter(0..keys.len()).map(delete).buffer_unordered(MAX_UPLOADS);
        all.try_collect().boxed().await
    }

    /// The objects at any depth in `folder`, sorted by their whole keys. On a file system these
    /// include the temporary files of writes that have not finished.
    pub async fn list(&self, folder: &str) -> Result<Vec<Object>> {
        let folder = folder.trim_end_matches('/');
        let mut objects = (self.requests)
            .control("list", folder, |progress| self.sink.tree(folder, progress))
            .await?;
        objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(objects)
    }

    /// One level of `folder`, sorted; `""` is the top. An absent folder is empty, but an absent
    /// bucket is an error.
    pub async fn children(&self, folder: &str) -> Result<Children> {
        let folder = folder.trim_end_matches('/');
        let listed =
            self.requests.control("list", folder, |progress| self.sink.children(folder, progress));
        let mut children = listed.await?;
        children.objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        children.folders.sort_unstable();
        children.folders.dedup();
        Ok(children)
    }

    /// Discards the parts of an upload. An unknown one is no error.
    pub async fn abort(&self, key: &str, upload: &str) -> Result<()> {
        let verb = "discard the upload of";
        self.requests.control(verb, key, |_| self.sink.abort(key, upload)).await
    }

    /// One reading of the store's clock, if it tells, with this node's before and after it.
    pub(crate) async fn time(&self, key: &str) -> Result<Option<(SystemTime, Time, SystemTime)>> {
        let read = |_| {
            let read = async move {
                let (before, time) = (SystemTime::now(), self.sink.time(key).await?);
                Ok(time.map(|time| (before, time, SystemTime::now())))
            };
            read.boxed()
        };
        self.requests.control("read", key, read).await
    }

    /// Whether `key`, or a folder on the way to it, is a link.
    pub(crate) async fn is_linked(&self, key: &str) -> Result<bool> {
        self.requests.control("read", key, |_| self.sink.is_linked(key)).await
    }

    /// The keys and folders that the links at the store's top lead to, if they lie in it.
    pub(crate) async fn link_targets(&self) -> Result<Vec<String>> {
        self.requests.control("list", "", |_| self.sink.link_targets()).await
    }

    /// The permissions that a copy of this object may have at most, if the store has any.
    pub(crate) async fn mode(&self, key: &str) -> Result<Option<u32>> {
        self.requests.control("read", key, |_| self.sink.mode(key)).await
    }

    async fn store(&self, object: NewObject<'_>, bytes: Bytes, existing: Existing) -> Result<bool> {
        let is_record = bytes.len() as u64 <= RECORD;
        let permit = if is_record {
            self.requests.control_permit().await
        } else {
            self.requests.upload_permit().await
        };
        self.put_in_turn(&permit, object, Payload::Memory(Arc::new([bytes])), existing).await
    }

    async fn put_in_turn(
        &self,
        permit: &UploadPermit<'_>,
        object: NewObject<'_>,
        payload: Payload,
        existing: Existing,
    ) -> Result<bool> {
        let key = object.key;
        let load = self.bodies.load(key, payload).await?;
        let attempts = match existing {
            Existing::Replace => self.requests.body(load.len),
            Existing::Keep => Attempts::new(None, sys::now()).of_kind(RequestKind::Exclusive),
        };
        (self.requests)
            .send(permit, "write", key, attempts, |progress| {
                load.blame(self.sink.put(object, load.body(progress), existing))
            })
            .await
    }
}
