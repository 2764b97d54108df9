//! Slow stores behind one trait.

// Some fields are read only by the remote stores.
#![cfg_attr(not(feature = "cloud"), allow(dead_code))]

mod address;
#[cfg(feature = "cloud")]
mod cloud;
mod hub_url;
mod links;
mod local;
mod location;
mod mirror;
pub(crate) mod names;
mod posix;
mod reservation;
pub(crate) mod retry;
mod rules;
mod settings;
mod sink;

use std::{
    ops::Range,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{Stream, StreamExt};

pub(crate) use self::{
    links::Links,
    location::locate,
    posix::{is_temporary, widest_mode},
    reservation::ReadReservation,
    rules::{as_unreadable, flaw},
    sink::{Body, Existing, Sink, Time, UploadPart, Whole, new_mark},
};
pub use self::{
    local::{is_url, local_path},
    location::Location,
    mirror::Mirror,
    settings::Settings,
    sink::{Children, NewObject},
};
use crate::{Error, Result, format::stored::manifest::Entry, sys::Buffers};

/// The largest single read. A sample is held in memory whole.
pub(crate) const MAX_READ: u64 = 2 << 30;

/// Whether a location, or the name of a source, is that of a web server.
pub(crate) fn is_on_the_web(name: &str) -> bool {
    ["http://", "https://"].iter().any(|scheme| name.starts_with(scheme))
}

/// The same for the Hugging Face Hub.
pub(crate) fn is_on_the_hub(name: &str) -> bool {
    name.starts_with("hf://")
}

/// What [`Source::read`] returns: `Box::pin(async move { … })`.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// What [`Source::list`] returns: `Box::pin(stream)`.
pub type BoxStream<'a, T> = Pin<Box<dyn Stream<Item = T> + Send + 'a>>;

/// A store that holds a dataset's objects.
///
/// A source makes one attempt at each call; tailcut adds hedges, retries and timeouts. Its futures
/// run on tailcut's own Tokio runtime, must not block, and are dropped when a hedge wins. Errors of
/// kind [`Unavailable`](crate::ErrorKind::Unavailable) and
/// [`Throttled`](crate::ErrorKind::Throttled) are retried, and all others reach the caller.
///
/// ```
/// use tailcut::{BoxFuture, Content, Request, Result, Source, blocking::Cache};
///
/// struct Greetings;
///
/// impl Source for Greetings {
///     fn name(&self) -> &str {
///         "greetings"
///     }
///
///     fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
///         Box::pin(async move { Ok(Content::new(format!("hello, {}", request.key))) })
///     }
/// }
///
/// # let folder = tempfile::tempdir().unwrap();
/// let cache = Cache::builder(folder.path()).open()?;
/// let data = cache.dataset_from(Greetings).keys(["moon", "world"]).open()?;
/// assert_eq!(data.get("world")?.data(), "hello, world");
/// # Ok::<(), tailcut::Error>(())
/// ```
pub trait Source: Send + Sync + 'static {
    /// Names the store in messages and in the cache. Two stores with different contents must have
    /// different names, and a name must hold no credentials.
    fn name(&self) -> &str;

    /// Every object, in any order. A store that cannot list is opened with a key list.
    fn list(&self) -> BoxStream<'_, Result<Object>> {
        let error =
            Error::invalid(format_args!("{} cannot be listed; give a key list", self.name()));
        futures::stream::iter([Err(error)]).boxed()
    }

    /// The same, for a store that may answer without naming an object.
    #[doc(hidden)]
    fn list_with_progress(&self, _: Progress) -> BoxStream<'_, Result<Object>> {
        self.list()
    }

    /// The bytes that `request` asks for.
    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>>;
}

/// One object of a listing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Object {
    /// The path below the store's root, with `/` between folders. A folder marker ends in `/`.
    pub key: String,
    /// The length in bytes.
    pub size: u64,
    /// Text that changes whenever the content does, such as an ETag. Empty if it never does.
    pub version: String,
}

impl Object {
    /// Describes one object.
    pub fn new(key: impl Into<String>, size: u64, version: impl Into<String>) -> Self {
        Self { key: key.into(), size, version: version.into() }
    }
}

impl<'a> From<&'a Object> for Entry<'a> {
    fn from(object: &'a Object) -> Self {
        Self { key: &object.key, size: Some(object.size), version: &object.version }
    }
}

/// One attempt to read an object or a part of it.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Request {
    /// The object's key.
    pub key: String,
    /// The version that was listed. Any other is an error of kind
    /// [`Changed`](crate::ErrorKind::Changed).
    pub version: Option<String>,
    /// The bytes wanted, or `None` for the whole object.
    pub range: Option<Range<u64>>,
    /// The whole object's size, as it was listed.
    pub(crate) object_size: Option<u64>,
    pub(crate) allowance: Option<Arc<ReadReservation>>,
    /// Where the memory for the answer comes from, if not from the allocator.
    pub(crate) buffers: Option<Buffers>,
    received: Progress,
}

impl Request {
    /// Asks for the whole of `key`, in any version.
    pub fn new(key: impl Into<String>) -> Self {
        Self { key: key.into(), ..Self::default() }
    }

    /// Asks for as little of `key` as shows its size and version.
    pub(crate) fn first_byte(key: &str) -> Self {
        Self { range: Some(0..1), ..Self::new(key) }
    }

    /// Asks for the whole of an object, in the version that was listed.
    pub(crate) fn of(entry: &Entry<'_>) -> Self {
        let version = Some(entry.version.to_owned()).filter(|version| !version.is_empty());
        Self { version, object_size: entry.size, ..Self::new(entry.key) }
    }

    /// Reports that `bytes` more have arrived. A long read that reports progress does not time out.
    pub fn advance(&self, bytes: u64) {
        self.received.0.moved.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Fails if there is no memory for an answer of this length yet.
    fn admit(&self, length: u64) -> Result<()> {
        self.allowance.as_ref().map_or(Ok(()), |allowance| allowance.admit(length))
    }

    pub(crate) fn range_len(&self) -> Option<u64> {
        self.range.as_ref().map(|range| range.end - range.start)
    }

    /// The same request for these bytes alone.
    pub(crate) fn part(&self, range: Range<u64>) -> Self {
        Self { range: Some(range), ..self.clone() }
    }
}

/// How far one attempt has got, in bytes or entries. One that moves does not time out.
#[derive(Debug, Clone, Default)]
pub struct Progress(Arc<ProgressCounts>);

#[derive(Debug, Default)]
struct ProgressCounts {
    moved: AtomicU64,
    /// In milliseconds of tailcut's clock.
    told_to_wait_until: AtomicU64,
}

impl Progress {
    pub fn advance(&self, amount: usize) {
        self.0.moved.fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub fn moved(&self) -> u64 {
        self.0.moved.load(Ordering::Relaxed)
    }

    /// The store has asked for no request before this time.
    pub(crate) fn told_to_wait(&self, until: Duration) {
        self.0.told_to_wait_until.fetch_max(until.as_millis() as u64, Ordering::Relaxed);
    }

    pub(crate) fn told_to_wait_until(&self) -> Duration {
        Duration::from_millis(self.0.told_to_wait_until.load(Ordering::Relaxed))
    }

    /// An attempt at `request` that reports here.
    pub(crate) fn of(self, request: &Request) -> Request {
        Request { received: self, ..request.clone() }
    }

    /// A read that reports here.
    pub fn read(self, key: &str, range: Option<Range<u64>>) -> Request {
        Request { range, received: self, ..Request::new(key) }
    }
}

/// The answer to a [`Request`].
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Content {
    /// Exactly the bytes asked for.
    pub bytes: Bytes,
    /// The version that they came from, spelled as a listing spells it. Empty if unknown: the
    /// files of a key list are then read again in each run.
    pub version: String,
    /// The whole object's size, if the store said.
    pub object_size: Option<u64>,
    /// The version is a date so recent that the next change could have it too.
    pub(crate) is_recent: bool,
    /// When the object was written, in nanoseconds since 1970.
    pub(crate) modified: Option<i128>,
}

impl Content {
    /// Bytes of an unknown version.
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self { bytes: bytes.into(), ..Self::default() }
    }

    /// The version, unless other bytes may yet have it.
    pub(crate) fn firm_version(&self) -> &str {
        if self.is_recent { "" } else { &self.version }
    }

    /// Says how large the whole object is. A shard that is named and not listed is otherwise read
    /// whole to find that out.
    pub fn with_object_size(mut self, size: Option<u64>) -> Self {
        self.object_size = size;
        self
    }

    /// Says which version the bytes came from.
    pub fn with_version(mut self, version: impl Into<String>) -> Self {
        self.version = version.into();
        self
    }
}
