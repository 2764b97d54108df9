//! Stores that can be written to, behind one trait.

use std::{
    hash::{BuildHasher, RandomState},
    time::SystemTime,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

use super::{Object, Progress, Source};
use crate::{Result, policy::request::upload::PartRule};

/// A store that takes writes. As a [`Source`] does, it makes one attempt at each call.
///
/// An object appears whole or not at all, and is durable when the call returns. An upload that the
/// store does not know is an error of kind [`NotFound`](crate::ErrorKind::NotFound).
#[async_trait]
pub(crate) trait Sink: Source {
    /// Whether a [`Body`] should come with its checksum.
    fn wants_checksums(&self) -> bool {
        false
    }

    fn parts(&self) -> PartRule {
        PartRule::Any
    }

    /// Stores a whole object, and says whether it did.
    async fn put(&self, object: NewObject<'_>, body: Body, existing: Existing) -> Result<bool>;

    /// An absent object is no error. A link, and what lies behind one, stays.
    async fn delete(&self, key: &str) -> Result<()>;

    /// The objects at any depth below `folder`, under their whole keys, leftovers included.
    async fn tree(&self, folder: &str, progress: Progress) -> Result<Vec<Object>>;

    async fn children(&self, folder: &str, progress: Progress) -> Result<Children>;

    /// Starts an upload in parts, and names it. The name is no secret.
    async fn begin(&self, object: NewObject<'_>) -> Result<String>;

    /// Stores a part, and gives its tag. A part may be sent again, but only with the same bytes.
    async fn part(&self, part: UploadPart<'_>, body: Body) -> Result<String>;

    /// Makes the object of all the parts. It succeeds again if this upload has made it already.
    async fn finish(&self, whole: Whole<'_>, progress: Progress) -> Result<()>;

    /// Discards an upload's parts. An unknown upload is no error.
    async fn abort(&self, key: &str, upload: &str) -> Result<()>;

    /// What the store's own clock says, if it tells. `key` need not exist, and is not made.
    async fn time(&self, key: &str) -> Result<Option<Time>>;

    /// Whether `key`, or a folder on the way to it, is a link. A bucket has none.
    async fn is_linked(&self, _key: &str) -> Result<bool> {
        Ok(false)
    }

    /// The keys and folders that the links at the store's top lead to, if they lie in it.
    async fn link_targets(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The permissions that a copy of this object may have at most. A bucket has none.
    async fn mode(&self, _key: &str) -> Result<Option<u32>> {
        Ok(None)
    }
}

/// An object that is to be written. A key alone converts into this.
#[derive(Debug, Clone, Copy)]
pub struct NewObject<'a> {
    /// Below the store's location.
    pub key: &'a str,
    /// The permissions that it may have at most, on a file system.
    pub mode: Option<u32>,
}

impl<'a, Key: AsRef<str> + ?Sized> From<&'a Key> for NewObject<'a> {
    fn from(key: &'a Key) -> Self {
        Self { key: key.as_ref(), mode: None }
    }
}

/// A reading of a store's clock, in microseconds since 1970.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Time {
    pub micros: i64,
    /// How much later it may have been, as the clock moves in steps.
    pub tick: i64,
    /// This node's clock before and after the reading.
    pub between: [SystemTime; 2],
}

/// What becomes of an object that has the key already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Existing {
    Replace,
    Keep,
    /// The same, where a listing has just shown that there is none.
    KeepUnlikely,
}

/// The bytes of one request.
pub(crate) struct Body {
    pub len: u64,
    pub crc32c: Option<u32>,
    /// Of the attempt. The pieces report to it.
    pub progress: Progress,
    /// Gives them from the start, each time that it is called.
    pub pieces: Box<dyn Fn() -> BoxStream<'static, Result<Bytes>> + Send + Sync>,
}

#[derive(Clone, Copy)]
pub(crate) struct UploadPart<'a> {
    pub key: &'a str,
    pub upload: &'a str,
    /// From 0.
    pub number: u32,
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Whole<'a> {
    pub key: &'a str,
    pub upload: &'a str,
    /// Of every part, in order.
    pub tags: &'a [String],
    pub size: u64,
    /// As in [`NewObject`].
    pub mode: Option<u32>,
}

/// One level of a folder.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Children {
    /// Bare names.
    pub folders: Vec<String>,
    /// Under bare names.
    pub objects: Vec<Object>,
}

const MARK_DIGITS: usize = 32;

/// Hexadecimal digits that no other call gives, on any node.
pub(crate) fn new_mark() -> String {
    // A forked child inherits the hasher's random keys.
    let unique =
        |half: u8| RandomState::new().hash_one((half, std::process::id(), SystemTime::now()));
    format!("{:016x}{:016x}", unique(0), unique(1))
}

pub(super) fn is_mark(text: &str) -> bool {
    text.len() == MARK_DIGITS && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// An upload is named `MARK-REST`, where the rest is the store's own. Names come back from
/// journals, so they are checked before they go into a path or a request.
pub(super) fn split_upload(upload: &str) -> Option<(&str, &str)> {
    upload.split_once('-').filter(|(mark, rest)| is_mark(mark) && rest.len() < 4096)
}
