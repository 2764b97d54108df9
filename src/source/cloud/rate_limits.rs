//! The waits that servers ask for, with `Retry-After` and `RateLimit`.

use std::{
    num::NonZeroUsize,
    sync::Mutex,
    time::{Duration, Instant},
};

use http::{HeaderMap, header};
use lru::LruCache;
use url::Url;

use crate::{Error, ErrorKind, Result, message::error::Hint, sys::Lock};

/// Twice the Hub's window.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// A 503 is no promise of when the store is back, and MinIO asks for a minute with every one.
const LONGEST_WAIT_WHEN_DOWN: Duration = Duration::from_secs(10);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// The servers whose quota is used up, and until when. A request before then would only be refused.
#[derive(Debug)]
pub(super) struct RateLimits(Mutex<LruCache<String, Instant>>);

impl RateLimits {
    pub(super) fn new() -> Self {
        Self(Mutex::new(LruCache::new(REMEMBERED)))
    }

    pub(super) fn check(&self, url: &Url) -> Result<()> {
        let mut closed = self.0.locked();
        if closed.is_empty() {
            return Ok(());
        }
        let quota = quota(url);
        let Some(wait) =
            closed.peek(&quota).and_then(|at| at.checked_duration_since(Instant::now()))
        else {
            closed.pop(&quota);
            return Ok(());
        };
        let seconds = wait.as_secs() + 1;
        let why = format!(
            "its rate limit asks for a wait of {seconds} s; make fewer requests, or log in if that raises it"
        );
        Err(Error::new(ErrorKind::Throttled, why).with(Hint::RetryAfter(wait)))
    }

    pub(super) fn note(&self, url: &Url, status: u16, headers: &HeaderMap) {
        let wait = if status == 429 { told_wait(status, headers) } else { until_refill(headers) };
        if let Some(wait) = wait {
            self.0.locked().put(quota(url), Instant::now() + wait.min(LONGEST_WAIT));
        }
    }
}

/// The Hub counts calls of its API apart from downloads.
fn quota(url: &Url) -> String {
    let is_api = url.path().starts_with("/api/") && !url.path().starts_with("/api/resolve");
    format!("{} {is_api}", url.origin().ascii_serialization())
}

/// How long a refusal says to wait before the request is made again.
pub(super) fn told_wait(status: u16, headers: &HeaderMap) -> Option<Duration> {
    let longest = match status {
        429 => LONGEST_WAIT,
        503 => LONGEST_WAIT_WHEN_DOWN,
        _ => return None,
    };
    let date = |name| chrono::DateTime::parse_from_rfc2822(text(headers, name)?).ok();
    let after = text(headers, header::RETRY_AFTER.as_str()).and_then(seconds).or_else(|| {
        (date(header::RETRY_AFTER.as_str())? - date(header::DATE.as_str())?).to_std().ok()
    });
    Some(after.max(until_refill(headers))?.min(longest))
}

/// If no request is left: from `"name";r=0;t=55`, or the forms of that standard's earlier drafts.
fn until_refill(headers: &HeaderMap) -> Option<Duration> {
    let value = |item: &str, name: &str| {
        let mut pairs = item.split([';', ',']).filter_map(|pair| pair.split_once('='));
        seconds(pairs.find(|(key, _)| key.trim() == name)?.1)
    };
    let apart = ["ratelimit-remaining", "ratelimit-reset"].map(|it| seconds(text(headers, it)?));
    let fields = headers.get_all("ratelimit").iter().filter_map(|field| field.to_str().ok());
    let quotas = fields.flat_map(|field| {
        let items = field.split(',').map(move |item| ["r", "t"].map(|name| value(item, name)));
        items.chain([["remaining", "reset"].map(|name| value(field, name))])
    });
    quotas
        .chain([apart])
        .filter_map(|[left, wait]| wait.filter(|_| left == Some(Duration::ZERO)))
        .max()
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_in_every_form_and_bounded() {
        let wait = |status, lines: &[(&'static str, &str)]| {
            let pairs =
                lines.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            told_wait(status, &pairs.collect()).map(|wait| wait.as_secs())
        };
        let (now, then) = ("Thu, 01 Jan 2026 00:00:00 GMT", "Thu, 01 Jan 2026 00:00:07 GMT");
        assert_eq!(wait(429, &[("retry-after", "3")]), Some(3));
        assert_eq!(wait(503, &[("retry-after", then), ("date", now)]), Some(7));
        assert_eq!(wait(429, &[("ratelimit", "\"a\";r=5;t=99, \"api\";r=0;t=55")]), Some(55));
        assert_eq!(wait(429, &[("ratelimit", "limit=9, remaining=0, reset=4")]), Some(4));
        assert_eq!(wait(429, &[("ratelimit-remaining", "0"), ("ratelimit-reset", "2")]), Some(2));
        assert_eq!([429, 503].map(|it| wait(it, &[("retry-after", "1e9")])), [Some(600), Some(10)]);
        for nonsense in ["-1", "NaN", "1e99", "soon", now] {
            assert_eq!(wait(429, &[("retry-after", nonsense), ("date", then)]), None);
        }
        assert_eq!(wait(403, &[("retry-after", "3")]), None);
    }
}
