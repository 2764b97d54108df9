//! A prefix in an object store.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures::{
    StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use object_store::{
    GetOptions, ObjectStore,
    list::{PaginatedListOptions, PaginatedListStore},
    path::Path,
};
use reqwest::Response;

use super::{
    answer, aws,
    aws_keys::Keys,
    azure,
    call::Signature,
    google,
    page::{self, Page},
    refusal::{Refusal, cannot},
    transport::{Handover, Transport, broken},
    variables::Variables,
};
use crate::{
    Error, ErrorKind, Result,
    source::{Content, Object, Request, Settings, Source, location::Cloud, rules},
};

/// Before each new attempt at a page. A listing of millions should not start again for one 503.
const PAGE_PAUSES: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(1)];
/// A page has no hedge, so silence has to end by itself.
const PAGE_SILENCE: Duration = Duration::from_secs(20);
/// Several times Azure's 5,000 entries with the longest names.
const LARGEST_PAGE: usize = 64 << 20;

pub(in crate::source) struct Address {
    pub(in crate::source) cloud: Cloud,
    pub(in crate::source) url: String,
    pub(in crate::source) bucket: String,
    /// Empty, or ending in `/`.
    pub(in crate::source) prefix: String,
}

pub(super) trait Signer: ObjectStore + PaginatedListStore {}

impl<T: ObjectStore + PaginatedListStore> Signer for T {}

/// What differs between the clouds.
pub(super) struct Account {
    pub(super) signer: Box<dyn Signer>,
    /// The endpoint or account, where the URL alone does not say which store is meant.
    pub(super) at: Option<String>,
    /// Credentials that can be read again.
    pub(super) keys: Option<Arc<Keys>>,
    /// How to give credentials.
    pub(super) sources: &'static str,
    pub(super) signature: Signature,
    /// Whether bodies are sent with their CRC-32C.
    pub(super) checksums: bool,
}

pub(in crate::source) struct Bucket {
    name: String,
    pub(super) address: Address,
    pub(super) account: Account,
    pub(super) transport: Transport,
    /// Once credentials have been found, failing to renew them may pass.
    has_signed: AtomicBool,
}

impl Bucket {
    pub(in crate::source) fn open(
        address: Address,
        sas: Option<&str>,
        settings: &Settings,
    ) -> Result<Self> {
        let variables = Variables::new(settings);
        let transport = Transport::new(settings.threads, &variables)?;
        let account = match address.cloud {
            Cloud::S3 => aws::account(&address, &variables, &transport),
            Cloud::Google => google::account(&address, &variables, &transport),
            Cloud::Azure => azure::account(&address, sas, &variables, &transport),
        }?;
        let name = match &account.at {
            Some(at) => format!("{} at {at}", address.url),
            None => address.url.clone(),
        };
        Ok(Self { name, address, account, transport, has_signed: AtomicBool::new(false) })
    }

    /// Makes `attempt`, and once more if it was refused and there are other credentials by now.
    pub(super) async fn with_renewal<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let Some(keys) = &self.account.keys else { return attempt().await };
        // If there are none, the attempt says so and names its object.
        let used = keys.current().await;
        let sent = Instant::now();
        match (attempt().await, used) {
            (Err(error), Ok(used))
                if error.kind() == ErrorKind::PermissionDenied
                    && keys.renewed(&used, sent).await =>
            {
                attempt().await
            }
            (result, _) => result,
        }
    }

    fn answer(&self, handover: &Handover, error: Option<object_store::Error>) -> Result<Response> {
        self.signed(handover.take(), error)?
    }

    /// What came of a request, or why `object_store` made none. Its own messages are not passed on,
    /// because they quote URLs and bodies that may hold secrets.
    pub(super) fn signed<T>(
        &self,
        made: Option<T>,
        error: Option<object_store::Error>,
    ) -> Result<T> {
        if let Some(made) = made {
            self.has_signed.store(true, Ordering::Relaxed);
            return Ok(made);
        }
        if let Some(object_store::Error::Generic { source, .. }) = &error
            && let Some(error) = source.downcast_ref::<Error>()
        {
            return Err(error.clone());
        }
        let cause = self.transport.credential_failure().map(|cause| format!(" ({cause})"));
        let cause = cause.unwrap_or_default();
        Err(if self.has_signed.load(Ordering::Relaxed) {
            let message =
                format!("the credentials could not be renewed{cause}; check their source");
            Error::new(ErrorKind::Unavailable, message)
        } else {
            let message = format!("no credentials were found{cause}; {}", self.account.sources);
            Error::new(ErrorKind::PermissionDenied, message)
        })
    }

    /// Refuses a key that no request can name, as URLs drop or fold such parts.
    fn path(&self, key: &str) -> Result<Path> {
        let unusable = |flaw| {
            Error::invalid(format_args!(
                "{} cannot be read, because of its key: {flaw}; rename the object, or give a key \
                 list without it",
                Named(self, key)
            ))
        };
        if let Some(flaw) = rules::flaw(key) {
            return Err(unusable(if key.starts_with('/') { "it holds \"//\"" } else { flaw }));
        }
        Path::parse(format!("{}{key}", self.address.prefix))
            .map_err(|_| unusable("it holds a control character"))
    }

    async fn get(&self, path: &Path, request: &Request) -> Result<Content> {
        let (object, handover) = (Named(self, &request.key), Handover::default());
        let mut options = GetOptions {
            if_match: answer::condition(request),
            range: request.range.clone().map(Into::into),
            ..GetOptions::default()
        };
        options.extensions.insert(handover.clone());
        let error = self.account.signer.get_opts(path, options).await.err();
        let found = self.answer(&handover, error).map_err(|e| cannot("read", &object, &e))?;
        let remedy = "check that the credentials are valid and may read it";
        answer::content(found, request, &object, false, remedy).await
    }

    pub(super) async fn page(
        &self,
        prefix: &str,
        one_level: bool,
        token: Option<&str>,
    ) -> Result<Page> {
        let mut pauses = PAGE_PAUSES.into_iter();
        loop {
            let result = self.with_renewal(|| self.page_once(prefix, one_level, token)).await;
            let kind = result.as_ref().err().map(Error::kind);
            match (kind, pauses.next()) {
                (Some(ErrorKind::Unavailable | ErrorKind::Throttled), Some(pause)) => {
                    tokio::time::sleep(pause).await;
                }
                _ => return result,
            }
        }
    }

    async fn page_once(&self, prefix: &str, one_level: bool, token: Option<&str>) -> Result<Page> {
        let fail = |cause: Error| cannot("list", &self.name, &cause);
        let silent = |_| fail(Error::new(ErrorKind::Unavailable, "no answer; check the network"));
        let handover = Handover::default();
        let mut options = PaginatedListOptions {
            page_token: token.map(str::to_owned),
            delimiter: one_level.then_some("/".into()),
            ..Default::default()
        };
        options.extensions.insert(handover.clone());
        let prefix = Some(prefix).filter(|prefix| !prefix.is_empty());
        let asked = self.account.signer.list_paginated(prefix, options);
        let error = tokio::time::timeout(PAGE_SILENCE, asked).await.map_err(silent)?.err();
        let mut answer = self.answer(&handover, error).map_err(fail)?;
        if !answer.status().is_success() {
            let remedy = "check that the credentials are valid and may list it, or give a key list";
            return Err(Refusal::read(answer).await.error("list", &self.name, remedy));
        }
        let mut body = Vec::new();
        while body.len() < LARGEST_PAGE {
            let chunk = tokio::time::timeout(PAGE_SILENCE, answer.chunk()).await.map_err(silent)?;
            let Some(chunk) = chunk.map_err(|cause| fail(broken(cause)))? else { break };
            body.extend_from_slice(&chunk);
        }
        page::parse(self.address.cloud, &body)
            // A store that ignores the token would be listed for ever.
            .filter(|page| token.is_none() || page.token.as_deref() != token)
            .filter(|page| page.token.as_ref().is_none_or(|token| token.len() < 16_384))
            .ok_or_else(|| {
                fail(Error::corrupt("the answer is not a valid listing; check the endpoint"))
            })
    }

    /// Puts a listed object under its key below the prefix. One that could never be read fails the
    /// listing, which is kinder than failing an epoch hours later.
    fn below(&self, mut object: Object) -> Option<Result<Object>> {
        let key = object.key.strip_prefix(&self.address.prefix).filter(|key| !key.is_empty())?;
        object.key = key.to_owned();
        if object.key.ends_with('/') {
            return Some(Ok(object));
        }
        Some(self.path(&object.key).map(|_| object))
    }
}

impl Source for Bucket {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        stream::try_unfold(Some(None), move |next: Option<Option<String>>| async move {
            let Some(token) = next else { return Ok::<_, Error>(None) };
            let page = self.page(&self.address.prefix, false, token.as_deref()).await?;
            let objects = page.objects.into_iter().filter_map(move |object| self.below(object));
            Ok(Some((stream::iter(objects), page.token.map(Some))))
        })
        .try_flatten()
        .boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            let path = self.path(&request.key)?;
            match answer::without_asking(&request, Named(self, &request.key))? {
                Some(content) => Ok(content),
                None => self.with_renewal(|| self.get(&path, &request)).await,
            }
        })
    }
}

/// An object's URL, with the endpoint if there is one.
pub(super) struct Named<'a>(pub(super) &'a Bucket, pub(super) &'a str);

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.0.address.url, self.1)?;
        self.0.account.at.iter().try_for_each(|at| write!(f, " at {at}"))
    }
}
