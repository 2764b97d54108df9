//! Follows redirects, and remembers where they led, so that a file's ranges cost its server one request.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{HeaderMap, Method, header};
use lru::LruCache;
use reqwest::Response;
use url::Url;

use super::{sign_in::place, transport::Transport};
use crate::{Error, Result, sys::Lock};

const MOST_REDIRECTS: usize = 10;
/// A signed URL takes a kilobyte or two.
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// How long a read waits for another to find where their file is, before it asks by itself.
const WAIT_FOR_ANOTHER: Duration = Duration::from_secs(2);

/// Where an answer to a request for `url` redirects to, after `count` others have.
pub(super) fn target(answer: &Response, url: &Url, count: usize) -> Result<Option<Url>> {
    let target = (answer.headers().get(header::LOCATION))
        .filter(|_| answer.status().is_redirection())
        .and_then(|target| url.join(target.to_str().ok()?).ok());
    let Some(target) = target else { return Ok(None) };
    if count == MOST_REDIRECTS {
        return Err(Error::invalid(format_args!(
            "the server redirects without end, by way of {}; check the URL",
            place(&target)
        )));
    }
    if target.scheme() != "https" && target.scheme() != url.scheme() {
        return Err(Error::invalid(format_args!(
            "the server redirects to an address without TLS, {}; give that one if you trust it",
            place(&target)
        )));
    }
    Ok(Some(target))
}

/// The answer to a GET, and whether it came from elsewhere. Redirects are followed here, since one
/// may lead from the plain client to the one with TLS. `prepare` gives each request its headers,
/// and credentials if its URL may have them.
pub(super) async fn follow(
    transport: &Transport,
    mut url: Url,
    prepare: impl Fn(&mut Url) -> HeaderMap,
) -> Result<(Response, bool)> {
    for count in 0.. {
        let headers = prepare(&mut url);
        let answer = transport.ask(Method::GET, url.clone(), headers).await.map_err(|error| {
            let cause = format_args!("the server redirects to {}: {error}", place(&url));
            if count > 0 { error.reworded(cause) } else { error.clone() }
        })?;
        match target(&answer, &url, count)? {
            Some(next) => url = next,
            None => return Ok((answer, count > 0)),
        }
    }
    unreachable!("`target` ends the loop")
}

/// What is known of where one file is.
type Known<T> = Arc<tokio::sync::Mutex<Option<Arc<T>>>>;

/// By the URL that redirects.
pub(super) struct Targets<T>(Mutex<LruCache<Url, Known<T>>>);

impl<T> Targets<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.locked().is_empty()
    }

    pub(super) fn insert(&self, url: &Url, target: T) {
        self.0.locked().put(url.clone(), Arc::new(Some(Arc::new(target)).into()));
    }

    /// Where `url` leads, unless that is only known to be `stale`. Otherwise the caller is to find
    /// out, and gets a place for what it finds, for which other reads wait meanwhile.
    pub(super) async fn look_up(
        &self,
        url: &Url,
        stale: Option<&Arc<T>>,
    ) -> Result<Arc<T>, Vacancy<T>> {
        let known = self.0.locked().get_or_insert_ref(url, Known::default).clone();
        let Ok(known) = tokio::time::timeout(WAIT_FOR_ANOTHER, known.lock_owned()).await else {
            return Err(Vacancy(None));
        };
        match known.as_ref().filter(|it| stale.is_none_or(|stale| !Arc::ptr_eq(it, stale))) {
            Some(target) => Ok(target.clone()),
            None => Err(Vacancy(Some(known))),
        }
    }
}

pub(super) struct Vacancy<T>(Option<tokio::sync::OwnedMutexGuard<Option<Arc<T>>>>);

impl<T> Vacancy<T> {
    pub(super) fn fill(self, target: T) -> Arc<T> {
        let target = Arc::new(target);
        self.0.into_iter().for_each(|mut known| *known = Some(target.clone()));
        target
    }
}

/// Whether an answer from a remembered target may be one to a signature that has expired.
pub(super) fn may_have_expired(answer: &Result<Response>) -> bool {
    answer.as_ref().map_or_else(
        |error| error.hint().is_none(),
        |answer| answer.status().is_client_error() && answer.status() != 429,
    )
}
