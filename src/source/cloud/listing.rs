//! Lists a bucket, with the requests that `policy` calls for.

use std::time::{Instant, SystemTime};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, FuturesUnordered},
};
use object_store::{list::PaginatedListOptions, path::Path};

use super::{
    answer,
    bucket::Bucket,
    page::{self, Page},
    page_retry::with_retries,
    refusal::{HttpRefusal, cannot},
    transport::read_body,
};
use crate::{
    Error, Result,
    message::spelling::option,
    policy::request::split::{Answer, PageRequest, Split, Start},
    source::{Object, Progress, Request, Source, rules},
    sys::{Lock, unblock},
};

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
                in_flight.push(async move {
                    (self.page_of_samples(&request, &progress).await, request)
                });
            }
            let objects = match in_flight.next().await {
                Some((Ok(Page { mut objects, folders, token, archived }), request)) => {
                    let keys = objects.iter().map(|object| object.key.as_str()).collect();
                    let mut new =
                        split.answered(&request, Answer { keys, folders, token }).into_iter();
                    objects.retain(|_| new.next() == Some(true));
                    for object in objects.iter_mut().filter(|it| archived.contains(&it.key)) {
                        *object = rules::unreadable(&object.key, "is archived; restore it");
                    }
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
        let is_a_guess = matches!(request.start, Start::After(_));
        let ask = |attempt: Progress| async move {
            match self.with_renewal(|| self.page_once(request, [progress, &attempt])).await {
                Err(error) if !is_a_guess => Err(error),
                result => Ok(result),
            }
        };
        with_retries(progress, ask).await?
    }

    /// The same for a dataset. Some stores serve a class that they call an archive, so one object
    /// of it is tried.
    async fn page_of_samples(&self, request: &PageRequest, progress: &Progress) -> Result<Page> {
        let mut page = self.page(request, progress).await?;
        if let Some(Ok(path)) = page.archived.first().map(Path::parse)
            && !with_retries(progress, |_| self.is_archived(&path)).await?
        {
            page.archived.clear();
        }
        Ok(page)
    }

    async fn is_archived(&self, path: &Path) -> Result<bool> {
        let asked = self.ask_for(path, &Request::first_byte(path.as_ref())).await;
        let answer = asked.map_err(|cause| cannot("list", self.name(), &cause))?;
        if answer.status().is_success() {
            return Ok(false);
        }
        // Whoever may list and not read has only the listing's word.
        let refusal = HttpRefusal::read(answer).await;
        let error = refusal.error("list", self.name(), "");
        if error.is_transient() { Err(error) } else { Ok(refusal.status != 416) }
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
            self.account().signer.list_paginated(prefix, options)
        });
        let (url, headers) = signed.await.map_err(fail)?;
        let (url, headers) = self.with_attributes(url, headers).await.map_err(fail)?;
        let (sent, asked) = (Instant::now(), SystemTime::now());
        let mut answer = self.account().transport.get(url, headers).await.map_err(fail)?;
        *self.last_time.locked() = Some((sent, answer::time(&answer, asked)));
        if !answer.status().is_success() {
            let remedy =
                format!("{}, or give a key list with {}", self.remedy("list it"), option("keys"));
            return Err(self.refused(
                &HttpRefusal::read(answer).await,
                "list",
                self.name(),
                &remedy,
            ));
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
