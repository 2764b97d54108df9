//! Writes to a store, and the reads and listings that go with them.

mod growing;
mod payload;
mod requests;
mod send;
mod stream;

use std::ops::Range;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt};

pub(crate) use self::growing::{Growth, PartRoom};
use self::payload::Payload;
pub use self::{
    requests::Uploader,
    send::{Journal, Unfinished},
    stream::Stream,
};
use crate::{
    Content, ErrorKind, Object, Result,
    policy::request::{
        attempts::{Attempts, RequestKind},
        limiter::{Lane, MAX_UPLOADS},
    },
    source::{Children, Existing, NewObject, Time},
    sys,
};

/// A `put` up to this size is a record, which must not queue behind parts.
const RECORD: usize = 64 << 10;

impl Uploader {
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
        let permit = self.permit(Lane::Control).await;
        let attempts = Attempts::new(None, sys::now()).of_kind(RequestKind::Untimed);
        let read = self.retry(&permit, "read", key, attempts, |progress| {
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

    /// The same with one request less, for a key that a listing has just shown to be free.
    pub(crate) async fn create_unlisted(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.store(key.into(), bytes, Existing::KeepUnlikely).await
    }

    /// Deletes objects, several at once and in no order. An absent one is no error.
    pub async fn delete(&self, keys: &[String]) -> Result<()> {
        let delete = |nth: usize| {
            let key = keys[nth].as_str();
            self.control("delete", key, move |_| self.sink.delete(key))
        };
        let all = futures::stream::iter(0..keys.len()).map(delete).buffer_unordered(MAX_UPLOADS);
        all.try_collect().boxed().await
    }

    /// The objects at any depth in `folder`, sorted by their whole keys. On a file system these
    /// include the temporary files of writes that have not finished.
    pub async fn list(&self, folder: &str) -> Result<Vec<Object>> {
        let folder = folder.trim_end_matches('/');
        let mut objects =
            self.control("list", folder, |progress| self.sink.tree(folder, progress)).await?;
        objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(objects)
    }

    /// One level of `folder`, sorted; `""` is the top. An absent folder is empty, but an absent
    /// bucket is an error.
    pub async fn children(&self, folder: &str) -> Result<Children> {
        let folder = folder.trim_end_matches('/');
        let listed = self.control("list", folder, |progress| self.sink.children(folder, progress));
        let mut children = listed.await?;
        children.objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        children.folders.sort_unstable();
        children.folders.dedup();
        Ok(children)
    }

    /// Discards the parts of an upload. An unknown one is no error.
    pub async fn abort(&self, key: &str, upload: &str) -> Result<()> {
        self.control("discard the upload of", key, |_| self.sink.abort(key, upload)).await
    }

    /// One reading of the store's clock, if it tells.
    pub(crate) async fn time(&self, key: &str) -> Result<Option<Time>> {
        self.control("read", key, |_| self.sink.time(key)).await
    }

    /// Whether `key`, or a folder on the way to it, is a link.
    pub(crate) async fn is_linked(&self, key: &str) -> Result<bool> {
        self.control("read", key, |_| self.sink.is_linked(key)).await
    }

    /// The keys and folders that the links at the store's top lead to, if they lie in it.
    pub(crate) async fn link_targets(&self) -> Result<Vec<String>> {
        self.control("list", "", |_| self.sink.link_targets()).await
    }

    /// The permissions that a copy of this object may have at most, if the store has any.
    pub(crate) async fn mode(&self, key: &str) -> Result<Option<u32>> {
        self.control("read", key, |_| self.sink.mode(key)).await
    }

    async fn store(&self, object: NewObject<'_>, bytes: Bytes, existing: Existing) -> Result<bool> {
        let lane = if bytes.len() <= RECORD { Lane::Control } else { Lane::Upload };
        let put = |body| self.sink.put(object, body, existing);
        self.write(lane, object.key, Payload::Memory(vec![bytes]), existing, put).await
    }
}
