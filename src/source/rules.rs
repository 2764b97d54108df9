//! What every built-in source refuses, in the same words.

use std::{fmt::Display, ops::Range};

use super::{MAX_READ, Object, Request};
use crate::{Error, ErrorKind, Result, format::keys::is_litter};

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

/// Starts the version of a marker that stands for data which cannot be read. Its flaw follows.
const FLAW: &str = "\0";

/// What a listing has in place of data that cannot be read.
pub(super) fn unreadable(key: &str, flaw: &str) -> Object {
    let version = if is_litter(key) { String::new() } else { [FLAW, flaw].concat() };
    Object::new(format!("{key}/"), 0, version)
}

/// The key and the flaw of data that a listing had to leave out. That is an error if it is wanted.
pub(crate) fn as_unreadable(object: &Object) -> Option<(&str, &str)> {
    object.key.strip_suffix('/').zip(object.version.strip_prefix(FLAW))
}
