//! JSON Lines. Lines are found, not parsed.

use bytes::Bytes;
use serde::de::IgnoredAny;

use super::{
    cut_short, damaged,
    input::Input,
    limits,
    sequential::{Found, Visit},
};
use crate::Result;

pub(super) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Whether the line is the start of a JSON value but not all of it.
fn is_unfinished(line: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof())
}

/// The next line with its newline, if it has one.
fn line(input: &mut Input) -> Result<Bytes> {
    let start = input.place();
    let mut earlier = Vec::new();
    loop {
        let ready = input.peek(1)?;
        let stop = memchr::memchr2(b'\n', 0, ready).map(|at| (at + 1, ready[at]));
        let len = stop.map_or(ready.len(), |(len, _)| len);
        if let Some((_, 0)) = stop {
            input.skip(len as u64 - 1)?;
            return Err(damaged(input.place(), "it has a NUL byte, so it is not JSON in UTF-8"));
        }
        limits::LINE.check((earlier.len() + len) as u64, start)?;
        let piece = input.take(len as u64)?;
        if stop.is_some() && earlier.is_empty() {
            return Ok(piece);
        }
        earlier.extend_from_slice(&piece);
        if stop.is_some() || len == 0 {
            return Ok(earlier.into());
        }
    }
}

pub(super) fn walk(input: &mut Input, visit: Visit) -> Result<()> {
    let mut first = true;
    while !input.is_done()? {
        let at = input.place();
        let line = line(input)?;
        // Files that were joined with `cat` have a mark at the start of each part.
        let marked = if line.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        let text = &line[marked..];
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        if text.trim_ascii().is_empty() {
            continue;
        }
        if !line.ends_with(b"\n") && is_unfinished(text) {
            return Err(cut_short(input.place()));
        }
        if std::mem::take(&mut first) && is_unfinished(text) {
            return Err(damaged(at, "its first JSON value does not end on the line it starts on"));
        }
        let start = at.offset + marked as u64;
        let range = start..start + text.len() as u64;
        if !visit(Found { range, name: None, payload: line.slice_ref(text) })? {
            break;
        }
    }
    Ok(())
}
