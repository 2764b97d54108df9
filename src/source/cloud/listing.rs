//! Lists a bucket, with the requests that `policy` calls for.

use std::time::Duration;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, FuturesUnordered},
};
use object_store::list::PaginatedListOptions;

use super::{
    bucket::Bucket,
    page::{self, Page},
    refusal::{Refusal, cannot},
    transport::{Handover, broken},
};
use crate::{
    Error, ErrorKind, Result,
    message::spelling::option,
    policy::request::split::{Answer, PageRequest, Split, Start},
    source::{Object, Progress, Source},
    sys::unblock,
};

/// Before each new attempt at a page, in milliseconds.
const PAUSES: [u64; 3] = [50, 250, 1000];
/// Attempts beyond those, once the store has answered, if only to ask for fewer requests. A store
/// that is busy for a while is not down.
const LATE_PAUSES: [u64; 30] = [2000; 30];
/// A page that takes this long is asked for again. The first request stays, as it may only be slow.
const HEDGE_AFTER: Duration = Duration::from_secs(15);
const MAX_HEDGES: usize = 2;
/// Several times Azure's 5,000 entries with the longest names.
const LARGEST_PAGE: usize = 64 << 20;

impl Bucket {
    /// Every object whose key starts with `prefix`, in no order. The caller watches `progress`.
    pub(super) fn objects(
        &self,
        prefix: &str,
        progress: Progress,
    ) -> BoxStream<'_, Result<Object>> {
        let start = (Split::new(prefix), FuturesUnordered::new(), progress);
        stream::try_unfold(start, move |(mut split, mut in_flight, progress)| async move {
            if split.is_done() {
                return Ok(None);
            }
            while let Some(request) = split.next() {
                let progress = progress.clone();
                in_flight.push(async move { (self.page(&request, &progress).await, request) });
            }
            let objects = match in_flight.next().await {
                Some((Ok(Page { mut objects, folders, token }), request)) => {
                    let keys = objects.iter().map(|object| object.key.as_str()).collect();
                    let mut new =
                        split.answered(&request, Answer { keys, folders, token }).into_iter();
                    objects.retain(|_| new.next() == Some(true));
                    objects
                }
                Some((Err(_), request)) if split.failed(&request) => Vec::new(),
                Some((Err(error), _)) => return Err(error),
                None => return Err(self.invalid_listing()),
            };
            Ok(Some((stream::iter(objects).map(Ok), (split, in_flight, progress))))
        })
        .try_flatten()
        .boxed()
    }

    /// One page, with retries. It has no time limit.
    pub(super) async fn page(&self, request: &PageRequest, progress: &Progress) -> Result<Page> {
        let mut pauses = PAUSES.iter().chain(&LATE_PAUSES).enumerate();
        loop {
            let result = self.hedged_page(request, progress).await;
            let is_up = match result.as_ref().map_err(Error::kind) {
                Err(ErrorKind::Throttled) => true,
                Err(ErrorKind::Unavailable) => progress.moved() > 0,
                _ => return result,
            };
            let is_needed = !matches!(request.start, Start::After(_));
            match pauses.next().filter(|&(nth, _)| is_needed && (is_up || nth < PAUSES.len())) {
                Some((_, &pause)) => tokio::time::sleep(Duration::from_millis(pause)).await,
                None => return result,
            }
        }
    }

    async fn hedged_page(&self, request: &PageRequest, progress: &Progress) -> Result<Page> {
        let mut attempts = FuturesUnordered::new();
        loop {
            if attempts.len() <= MAX_HEDGES {
                attempts.push(self.with_renewal(|| self.page_once(request, progress)));
            }
            if let Ok(Some(result)) = tokio::time::timeout(HEDGE_AFTER, attempts.next()).await {
                return result;
            }
        }
    }

    async fn page_once(&self, request: &PageRequest, progress: &Progress) -> Result<Page> {
        let fail = |cause: Error| cannot("list", self.name(), &cause);
        let (offset, token) = match &request.start {
            Start::First => (None, None),
            Start::After(key) => (Some(key.clone()), None),
            Start::Token(token) => (None, Some(token)),
        };
        let handover = Handover::default();
        let mut options = PaginatedListOptions {
            offset,
            page_token: token.cloned(),
            delimiter: request.one_level.then_some("/".into()),
            ..Default::default()
        };
        options.extensions.insert(handover.clone());
        let prefix = Some(request.prefix.as_str()).filter(|prefix| !prefix.is_empty());
        let error = self.account.signer.list_paginated(prefix, options).await.err();
        let mut answer = self.answer(&handover, error).map_err(fail)?;
        if !answer.status().is_success() {
            let remedy =
                format!("{}, or give a key list with {}", self.remedy("list it"), option("keys"));
            return Err(Refusal::read(answer).await.error("list", self.name(), &remedy));
        }
        let mut body = Vec::new();
        while body.len() < LARGEST_PAGE
            && let Some(chunk) = answer.chunk().await.map_err(|cause| fail(broken(cause)))?
        {
            progress.advance(chunk.len());
            body.extend_from_slice(&chunk);
        }
        let cloud = self.address.cloud;
        // Pages that arrive together are parsed together.
        (unblock(move || page::parse(cloud, &body)).await?)
            // A store that ignores the token would be listed for ever.
            .filter(|page| token.is_none() || page.token.as_ref() != token)
            .filter(|page| page.token.as_ref().is_none_or(|token| token.len() < 16_384))
            .ok_or_else(|| self.invalid_listing())
    }

    fn invalid_listing(&self) -> Error {
        let cause = Error::corrupt("the answer is not a valid listing; check the endpoint");
        cannot("list", self.name(), &cause)
    }
}
