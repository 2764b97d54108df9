//! Lists a bucket, with the requests that `policy` calls for.

use std::{sync::Mutex, time::Duration};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, FuturesUnordered},
};
use object_store::list::PaginatedListOptions;

use super::{
    bucket::Bucket,
    page::{self, Page},
    refusal::{HttpRefusal, cannot},
    transport::read_body,
};
use crate::{
    Error, Result,
    message::spelling::option,
    policy::request::{
        attempts::{Attempts, RequestKind},
        split::{Answer, PageRequest, Split, Start},
        stats::StoreStats,
    },
    source::{
        Object, Progress, Source,
        retry::{GaveUp, NewAttempt, retry},
    },
    sys::{self, mutex::Lock, unblock},
};

/// A page that has only failed for this long is given up. A silent one is asked for again after a
/// third of it, and the first request stays, as it may only be slow.
const PATIENCE: Duration = Duration::from_secs(60);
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

    /// One page, with retries. Silence has no time limit.
    pub(super) async fn page(&self, request: &PageRequest, progress: &Progress) -> Result<Page> {
        let stats = Mutex::new(StoreStats::new(0.0, 1, PATIENCE));
        // A store that has answered and is busy for a while is not down.
        let note_answers = || stats.locked().reached |= progress.moved() > 0;
        let is_a_guess = matches!(request.start, Start::After(_));
        let send = |attempt: NewAttempt| async move {
            let progress = [progress, &attempt.progress];
            match self.with_renewal(|| self.page_once(request, progress)).await {
                Err(error) if !is_a_guess => Err(error).inspect_err(|_| note_answers()),
                result => Ok((result, Duration::ZERO)),
            }
        };
        loop {
            let attempts = Attempts::new(None, sys::now()).of_kind(RequestKind::Page);
            match retry(attempts, &stats, None, |_| Duration::ZERO, send).await {
                Ok(result) => return result,
                Err(GaveUp::Failed(error) | GaveUp::TimedOut(Some(error))) => return Err(error),
                Err(GaveUp::TimedOut(None)) => {}
            }
        }
    }

    async fn page_once(&self, request: &PageRequest, progress: [&Progress; 2]) -> Result<Page> {
        let fail = |cause: Error| cannot("list", self.name(), &cause);
        let (offset, token) = match &request.start {
            Start::First => (None, None),
            Start::After(key) => (Some(key.clone()), None),
            Start::Token(token) => (None, Some(token)),
        };
        let prefix = Some(request.prefix.as_str()).filter(|prefix| !prefix.is_empty());
        let signed = self.sign(|extensions| {
            let options = PaginatedListOptions {
                offset,
                page_token: token.cloned(),
                delimiter: request.one_level.then_some("/".into()),
                extensions,
                ..Default::default()
            };
            self.account.signer.list_paginated(prefix, options)
        });
        let (url, headers) = signed.await.map_err(fail)?;
        let mut answer = self.transport.get(url, headers).await.map_err(fail)?;
        if !answer.status().is_success() {
            let remedy =
                format!("{}, or give a key list with {}", self.remedy("list it"), option("keys"));
            return Err(HttpRefusal::read(answer).await.error("list", self.name(), &remedy));
        }
        let mut body = Vec::new();
        let arrived = |len| progress.iter().for_each(|progress| progress.advance(len));
        read_body(&mut answer, &mut body, LARGEST_PAGE, arrived).await.map_err(fail)?;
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
