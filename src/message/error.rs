//! The one error type.

use std::{fmt, io, sync::Arc, time::Duration};

use super::redaction::without_secrets;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in terms of what the caller can do about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or setting is wrong.
    InvalidInput,
    /// The key, object or dataset does not exist.
    NotFound,
    /// Credentials are missing or expired, or do not allow the read.
    PermissionDenied,
    /// An object changed after it was indexed.
    Changed,
    /// Bytes from a store or a file are not what their format says.
    Corrupt,
    /// The caller's deadline passed. The read goes on.
    Deadline,
    /// A read made no progress for the whole timeout.
    Timeout,
    /// The store failed with a transient error. Such reads are retried.
    Unavailable,
    /// The store asked for fewer requests. Such reads are retried at a lower rate.
    Throttled,
    /// A local file or the cache folder could not be used.
    Io,
    /// A checkpoint of that name, or a part of that attempt, exists.
    AlreadyExists,
}

/// An error whose message is one line that names the thing, the cause and the way out.
#[derive(Debug, Clone, derive_more::Display)]
#[display("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    hint: Option<Arc<Hint>>,
}

/// What the code that gets an error can do about it.
#[derive(Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "cloud"), allow(dead_code))]
pub(crate) enum Hint {
    /// The store has said how long to wait.
    RetryAfter(Duration),
    /// The bucket is in this region.
    Region(String),
    /// The store decompresses the object, so the size that it lists is not that of its bytes.
    Transcoded,
}

impl Error {
    /// Makes an error, as a [`Source`](crate::Source) does. Control characters in the message are
    /// escaped, so that a key cannot break the line or drive a terminal, and URLs lose their
    /// credentials.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: printable(&message.to_string()).into(), hint: None }
    }

    #[cfg_attr(not(feature = "cloud"), allow(dead_code))]
    pub(crate) fn with(self, hint: Hint) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub(crate) fn hint(&self) -> Option<&Hint> {
        self.hint.as_deref()
    }

    /// The same error in other words.
    #[cfg_attr(not(feature = "cloud"), allow(dead_code))]
    pub(crate) fn reworded(&self, message: impl fmt::Display) -> Self {
        Self { hint: self.hint.clone(), ..Self::new(self.kind, message) }
    }

    /// What the caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a retry may succeed. There is no other such list.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Throttled | ErrorKind::Timeout)
    }

    /// Whether the store works, but does not have the object in the version that was asked for.
    pub(crate) fn is_absent(&self) -> bool {
        matches!(self.kind, ErrorKind::NotFound | ErrorKind::Changed)
    }

    /// Whether a local disk had no room. Only the text tells, once an error has passed through an
    /// engine or come from the folder's owner.
    pub(crate) fn is_disk_full(&self) -> bool {
        let said = |code| self.message.contains(&io::Error::from_raw_os_error(code).to_string());
        [libc::ENOSPC, libc::EDQUOT, libc::EFBIG].into_iter().any(said)
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn corrupt(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Corrupt, message)
    }

    pub(crate) fn changed(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Changed, message)
    }

    /// A failure on a local file; `doing` reads like "cannot read /some/path".
    pub(crate) fn io(doing: impl fmt::Display, cause: &io::Error) -> Self {
        let kind = match cause.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            _ => ErrorKind::Io,
        };
        Self::new(kind, format_args!("{doing}: {cause}"))
    }
}

impl std::error::Error for Error {}

/// One line, with no credentials in its URLs.
pub fn printable(text: &str) -> String {
    one_line(&without_secrets(text))
}

/// Escapes control characters.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}
