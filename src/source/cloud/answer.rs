//! Takes exactly the bytes that were asked for out of an answer to a GET, or fails.

use std::{
    fmt::Display,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering},
    time::SystemTime,
};

use http::{StatusCode, header};
use reqwest::Response;

use super::{
    refusal::{HttpRefusal, cannot, invalid_response},
    transport::broken,
};
use crate::{
    Error, ErrorKind, Result,
    message::{error::Hint, spelling::option},
    source::{Content, MAX_READ, Request, Time, rules},
    sys::Buffers,
};

/// Bytes to read past, before the wanted ones, that are worth a warning.
const WASTEFUL: u64 = 1 << 20;

/// Starts a version that is a date, where a store gives no ETag.
pub(super) const DATED: &str = "modified ";

/// Spells an ETag one way: Azure quotes it in a header but not in a listing.
pub(super) fn version_of(etag: &str) -> String {
    etag.trim().replace('"', "")
}

/// The `If-Match` value for a request. A weak ETag never matches one, by the standard, so it is
/// only compared afterwards.
pub(super) fn condition(request: &Request) -> Option<String> {
    let version = request.version.as_deref()?;
    let strong = !version.is_empty() && !version.starts_with("W/");
    (strong && version.chars().all(|c| c.is_ascii_graphic())).then(|| format!("\"{version}\""))
}

/// The answer to a request that needs none. HTTP has no way to ask for an empty range.
pub(super) fn without_asking(request: &Request, object: &str) -> Result<Option<Content>> {
    rules::check(request, object)?;
    let version = || request.version.clone().unwrap_or_default();
    let empty = request.range.as_ref().is_some_and(Range::is_empty);
    Ok(empty.then(|| Content::new(Vec::new()).with_version(version())))
}

/// Reads the body. `dated` says whether `Last-Modified` stands in for a missing ETag, and
/// `refused` makes the error for an answer that is no success.
pub(super) async fn content(
    mut answer: Response,
    request: &Request,
    object: &str,
    dated: bool,
    refused: impl FnOnce(&HttpRefusal) -> Error,
) -> Result<Content> {
    if !matches!(answer.status(), StatusCode::OK | StatusCode::PARTIAL_CONTENT) {
        let refusal = HttpRefusal::read(answer).await;
        return Err(match (refusal.status, &request.range) {
            (416, Some(range)) => rules::too_short(object, range),
            _ => refused(&refusal),
        });
    }
    let version = match (text(&answer, header::ETAG), text(&answer, header::LAST_MODIFIED)) {
        (Some(etag), _) => version_of(etag),
        (None, Some(date)) if dated => format!("{DATED}{date}"),
        _ => String::new(),
    };
    let [modified, now] = [header::LAST_MODIFIED, header::DATE].map(|name| date(&answer, name));
    // A date has whole seconds, so one of this very second does not show a second change within it.
    let is_recent =
        version.starts_with(DATED) && modified.zip(now).is_some_and(|(then, now)| now - then <= 1);
    let modified = modified.map(|seconds| i128::from(seconds) * 1_000_000_000);
    // Some stores ignore If-Match.
    let version = match request.version.as_deref() {
        None | Some("") => version,
        Some(wanted) if differ(wanted, &version) => return Err(rules::changed(object)),
        Some(wanted) => wanted.to_owned(),
    };

    let (sent, object_size) = extent(&answer, request, object)?;
    let stored_size = text(&answer, "x-goog-stored-content-length").and_then(|it| it.parse().ok());
    let is_transcoded = text(&answer, "x-goog-stored-content-encoding") == Some("gzip")
        && text(&answer, header::CONTENT_ENCODING) != Some("gzip");
    if is_transcoded && request.object_size.is_some() && request.object_size == stored_size {
        return Err(transcoded(object));
    }
    let wanted = request.range.clone().unwrap_or(0..object_size.unwrap_or(u64::MAX));
    if object_size.is_some_and(|size| size < wanted.end) {
        return Err(rules::too_short(object, &wanted));
    }
    if sent.start > wanted.start || sent.end < wanted.end {
        return Err(invalid_response("read", object, "other bytes than were asked for"));
    }
    // What is to be the end of the object must be the end of an answer that gives no length.
    let is_the_end = object_size.is_none() && request.object_size == Some(wanted.end);
    let (mut skip, more_follows) =
        (wanted.start - sent.start, sent.end > wanted.end && !is_the_end);
    let is_part = request.range.is_some() || answer.headers().contains_key(header::CONTENT_RANGE);
    let length = if is_part { Some(wanted.end - wanted.start) } else { object_size };
    static WARNED: AtomicBool = AtomicBool::new(false);
    if skip >= WASTEFUL && !WARNED.swap(true, Ordering::Relaxed) {
        tracing::warn!(
            "the server of {object} ignores byte ranges, so each part of a shard is read from the shard's start; use one that honours them"
        );
    }
    rules::check_length(length.unwrap_or(0), object)?;
    length.map(|length| request.admit(length)).transpose()?;
    let transient =
        |cause: &dyn Display| cannot("read", object, &Error::new(ErrorKind::Unavailable, cause));
    let buffers = request.buffers.as_ref().unwrap_or(Buffers::shared());
    let mut bytes = length.and_then(|length| buffers.take(length as usize)).unwrap_or_default();
    bytes.try_reserve_exact(length.unwrap_or(0) as usize).map_err(|cause| transient(&cause))?;
    // Reading to the end, where that is near, frees the connection for the next request.
    while !(more_follows && Some(bytes.len() as u64) == length) {
        let chunk = answer.chunk().await.map_err(|cause| cannot("read", object, &broken(cause)))?;
        let Some(chunk) = chunk else { break };
        request.advance(chunk.len() as u64);
        let skipped = skip.min(chunk.len() as u64);
        skip -= skipped;
        let chunk = &chunk[skipped as usize..];
        let room = (length.unwrap_or(MAX_READ) - bytes.len() as u64) as usize;
        if chunk.len() > room && is_the_end {
            return Err(transcoded(object));
        } else if chunk.len() > room && !more_follows {
            rules::check_length((bytes.len() + chunk.len()) as u64, object)?;
            return Err(invalid_response("read", object, "more bytes than it announced"));
        }
        bytes.extend_from_slice(&chunk[..chunk.len().min(room)]);
    }
    if length.is_some_and(|length| length != bytes.len() as u64) {
        // Chunks that are cut short are an error by themselves, so this was the whole object.
        if sent.end == u64::MAX && answer.headers().contains_key(header::TRANSFER_ENCODING) {
            return Err(rules::too_short(object, &wanted));
        }
        return Err(transient(&"the answer ended early; check the network"));
    }
    let bytes =
        if length.is_some() { buffers.lend(bytes) } else { bytes.into_boxed_slice().into() };
    Ok(Content { version, object_size, is_recent, modified, ..Content::new(bytes) })
}

fn transcoded(object: &str) -> Error {
    let error = Error::corrupt(format_args!(
        "{object} is stored with Content-Encoding: gzip, so its listed size is not that of its bytes; upload it uncompressed, or name it in a key list with {}",
        option("keys")
    ));
    error.with(Hint::Transcoded)
}

/// The store's clock, by an answer that has just come to a request made at `asked`.
pub(super) fn time(answer: &Response, asked: SystemTime) -> Option<Time> {
    let micros = date(answer, header::DATE)? * 1_000_000;
    Some(Time { micros, tick: 1_000_000, between: [asked, SystemTime::now()] })
}

/// In seconds since 1970.
fn date(answer: &Response, name: header::HeaderName) -> Option<i64> {
    Some(chrono::DateTime::parse_from_rfc2822(text(answer, name)?).ok()?.timestamp())
}

/// Which of the object's bytes the body has, and how many the object has.
fn extent(answer: &Response, request: &Request, object: &str) -> Result<(Range<u64>, Option<u64>)> {
    let (size, has) = (answer.content_length(), |name| answer.headers().contains_key(name));
    if answer.status() != StatusCode::OK || has(header::CONTENT_RANGE) {
        // Azurite answers so for a range that starts at the end.
        let total =
            text(answer, header::CONTENT_RANGE).and_then(|it| it.rsplit_once('/')?.1.parse().ok());
        if let Some(range) = request.range.as_ref().filter(|range| Some(range.start) == total) {
            return Err(rules::too_short(object, range));
        }
        return (text(answer, header::CONTENT_RANGE).and_then(content_range))
            .filter(|(sent, _)| size.is_none_or(|size| size == sent.end - sent.start))
            .ok_or_else(|| {
                invalid_response("read", object, "a part without a valid Content-Range")
            });
    }
    // Such a body ends when the connection does, so a cut one would look whole.
    if request.range.is_none() && size.is_none() && !has(header::TRANSFER_ENCODING) {
        return Err(invalid_response("read", object, "no Content-Length"));
    }
    // The whole object, even if a range was asked for.
    Ok((0..size.unwrap_or(u64::MAX), size))
}

/// Reads `bytes 100-149/1000`, where the total may be `*`.
fn content_range(text: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (span, total) = text.trim().strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = span.split_once('-')?;
    let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    (!range.is_empty()).then(|| (range, total.parse().ok()))
}

/// A proxy may weaken an ETag on the way, and a date says nothing about an ETag.
fn differ(wanted: &str, found: &str) -> bool {
    let comparable = !found.is_empty() && wanted.starts_with(DATED) == found.starts_with(DATED);
    comparable && wanted.trim_start_matches("W/") != found.trim_start_matches("W/")
}

pub(super) fn text(answer: &Response, name: impl header::AsHeaderName) -> Option<&str> {
    answer.headers().get(name)?.to_str().ok()
}
