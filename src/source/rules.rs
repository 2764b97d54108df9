//! What every built-in source refuses, in the same words.

use std::{fmt::Display, ops::Range};

use super::{MAX_READ, Request};
use crate::{Error, ErrorKind, Result};

/// `PATH_MAX` on Linux, and four times what an object store allows.
const LONGEST_KEY: usize = 4096;

/// Why `key` cannot name an object below a root, if it cannot.
pub(crate) fn flaw(key: &str) -> Option<&'static str> {
    if key.is_empty() {
        Some("it is empty")
    } else if key.len() > LONGEST_KEY {
        Some("it is longer than 4096 bytes")
    } else if key.contains('\0') {
        Some("it holds a NUL byte")
    } else if key.contains("//") {
        Some("it holds \"//\"")
    } else if key.starts_with('/') || key.ends_with('/') {
        Some("it starts or ends with \"/\"")
    } else if key.split('/').any(|name| name == ".." || name == ".") {
        Some("it holds \"..\" or \".\" as a name")
    } else {
        None
    }
}

/// Refuses what can be refused without asking the store.
pub(super) fn check(request: &Request, object: impl Display) -> Result<()> {
    if let Some(flaw) = flaw(&request.key) {
        return Err(Error::invalid(format_args!(
            "{object} cannot be read, because of its key: {flaw}; give a plain path below the root"
        )));
    }
    match &request.range {
        Some(Range { start, end }) if start > end => Err(Error::invalid(format_args!(
            "the range {start}..{end} of {object} ends before it starts"
        ))),
        Some(range) => check_length(range.end - range.start, object),
        None => Ok(()),
    }
}

/// For a key that cannot be written.
pub(super) fn bad_key(object: impl Display, flaw: &str) -> Error {
    Error::invalid(format_args!(
        "{object} is not a name that a store takes: {flaw}; give a plain path below the root"
    ))
}

pub(super) fn lost_upload(object: impl Display) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format_args!("the store has lost parts of {object}, or they were discarded; send it again"),
    )
}

pub(super) fn check_length(length: u64, object: impl Display) -> Result<()> {
    if length <= MAX_READ {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "{object} is too large for one read: {length} bytes, and the limit is {MAX_READ}; split it \
         or leave it out"
    )))
}

pub(super) fn changed(object: impl Display) -> Error {
    Error::changed(format_args!(
        "{object} changed after it was indexed; run \"tailcut index\" again"
    ))
}

/// Ranges come from an index, so one that does not fit means that the index is out of date.
pub(super) fn too_short(object: impl Display, range: &Range<u64>) -> Error {
    Error::changed(format_args!(
        "{object} ends before byte {}; run \"tailcut index\" again",
        range.end
    ))
}
