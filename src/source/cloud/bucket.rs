//! A prefix in an object store.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};
use http::{Extensions, HeaderMap};
use object_store::{GetOptions, path::Path};
use reqwest::Response;
use url::Url;

use super::{
    account::{CloudAccount, Signature, shared},
    answer, aws, azure, google,
    refusal::{HttpRefusal, cannot},
    transport::Capture,
    variables::Variables,
};
use crate::{
    Error, ErrorKind, Result,
    message::error::Hint,
    source::{
        Content, Object, Progress, Request, Settings, Source, Time,
        address::{BucketUrl, Cloud},
        rules,
    },
    sys::{Lock, may_block},
};

/// A refusal of credentials may pass, as while new keys spread, so the request is made again after
/// the first of these. If the store has taken them before, it is after the second too.
const PAUSES_AFTER_REFUSAL: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

pub(in crate::source) struct Bucket {
    name: String,
    pub(super) address: BucketUrl,
    variables: Variables,
    idle_connections: usize,
    first_account: Arc<CloudAccount>,
    /// For the region that the store has redirected to.
    moved_account: OnceLock<Arc<CloudAccount>>,
    /// Once credentials have been found, a failure to renew them is transient.
    has_signed: AtomicBool,
    has_been_served: AtomicBool,
    /// When it was last listed, and what its clock said then, unless that has been used.
    pub(super) last_time: Mutex<Option<(Instant, Option<Time>)>>,
}

impl Bucket {
    pub(in crate::source) fn open(address: BucketUrl, settings: &Settings) -> Result<Self> {
        let (variables, idle_connections) = (Variables::new(settings), settings.threads);
        let (prefix, account): (_, fn(&_, &_, _) -> _) = match address.cloud {
            Cloud::S3 => ("AWS_", aws::account),
            Cloud::Google => ("GOOGLE_", google::account),
            Cloud::Azure => ("AZURE_", azure::account),
        };
        variables.check_file_names(prefix)?;
        let first_account = shared((&address, &variables, idle_connections), account)?;
        let name = match &first_account.at {
            Some(at) => format!("{} at {at}", address.url),
            None => address.url.clone(),
        };
        let (moved_account, has_signed, has_been_served, last_time) = Default::default();
        Ok(Self {
            name,
            address,
            variables,
            idle_connections,
            first_account,
            moved_account,
            has_signed,
            has_been_served,
            last_time,
        })
    }

    pub(super) fn account(&self) -> &CloudAccount {
        self.moved_account.get().unwrap_or(&self.first_account)
    }

    /// An object's URL for a message, with the endpoint if there is one.
    pub(super) fn shown(&self, key: &str) -> String {
        let (url, at) = self.name.split_at(self.address.url.len());
        format!("{url}/{key}{at}")
    }

    /// What to do when the store refuses to let the caller do `what`.
    pub(super) fn remedy(&self, what: &str) -> String {
        match self.account().credentials.is_none() {
            true => format!(
                "no credentials were sent, so give some that may {what}: for a mirror, with profile= or env="
            ),
            false => format!("check that the credentials are valid and may {what}"),
        }
    }

    /// Makes `attempt`, and again if the bucket is in another region or the credentials were refused.
    pub(super) async fn with_renewal<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let (mut refusals, mut renewed) = (0, Ok(()));
        loop {
            let (sent, had_moved) = (Instant::now(), self.moved_account.get().is_some());
            let error = match attempt().await {
                Ok(value) => {
                    self.has_been_served.store(true, Ordering::Relaxed);
                    return Ok(value);
                }
                Err(error) => error,
            };
            if let Some(Hint::Region(region)) = error.hint().filter(|_| !had_moved) {
                self.move_to(region)?;
                continue;
            }
            let is_refused = error.kind() == ErrorKind::PermissionDenied
                && self.has_signed.load(Ordering::Relaxed);
            let Some(credentials) = self.account().credentials.as_ref().filter(|_| is_refused)
            else {
                return Err(error);
            };
            if refusals > usize::from(self.has_been_served.load(Ordering::Relaxed)) {
                let both = |cause: Error| cause.reworded(format_args!("{error}; {cause}"));
                return renewed.map_err(both).and(Err(error.clone()));
            }
            tokio::time::sleep(PAUSES_AFTER_REFUSAL[refusals]).await;
            (refusals, renewed) = (refusals + 1, credentials.renew(sent).await);
        }
    }

    fn move_to(&self, region: &str) -> Result<()> {
        if self.moved_account.get().is_none() {
            let mut variables = self.variables.clone();
            variables.0.insert("AWS_REGION".into(), region.into());
            let moved = may_block(|| {
                shared((&self.address, &variables, self.idle_connections), aws::account)
            })?;
            let _ = self.moved_account.set(moved);
        }
        Ok(())
    }

    /// The error for what the store has refused. A redirect to another region is followed, and so
    /// is any other word of one unless the user has named it.
    pub(super) fn refused(
        &self,
        refusal: &HttpRefusal,
        verb: &str,
        object: &str,
        remedy: &str,
    ) -> Error {
        let error = refusal.error(verb, object, remedy);
        let is_followed = self.address.cloud == Cloud::S3
            && (refusal.status < 400 || !self.first_account.has_a_region);
        match refusal.other_region().filter(|_| is_followed) {
            Some(region) => error.with(Hint::Region(region.to_owned())),
            None => error,
        }
    }

    /// The URL and headers of the request that `make` has `object_store` address and sign. That
    /// crate's own messages are not passed on, because they quote URLs and bodies that may hold
    /// secrets.
    pub(super) async fn sign<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        make: impl FnOnce(Extensions) -> F,
    ) -> Result<(Url, HeaderMap)> {
        let (capture, mut extensions) = (Capture::default(), Extensions::new());
        extensions.insert(capture.clone());
        let error = make(extensions).await.err();
        if let Some((url, mut headers)) = capture.locked().take() {
            self.has_signed.store(true, Ordering::Relaxed);
            if let Signature::Bearer { project: Some(project) } = &self.account().signature {
                headers.insert("x-goog-user-project", project.clone());
            }
            return Ok((url, headers));
        }
        if let Some(object_store::Error::Generic { source, .. }) = &error
            && let Some(error) = source.downcast_ref::<Error>()
        {
            return Err(error.clone());
        }
        // Only S3 Express asks for more than the credentials.
        let cause = self.account().transport.credential_failure();
        let kind = match self.has_signed.load(Ordering::Relaxed) {
            true => ErrorKind::Unavailable,
            false => ErrorKind::PermissionDenied,
        };
        let remedy = "check the region, and that the credentials may call s3express:CreateSession";
        Err(Error::new(kind, format_args!("no session could be made{cause}; {remedy}")))
    }

    /// The path of a key, or why no request can name it: URLs drop or fold such parts.
    pub(super) fn path(&self, key: &str) -> Result<Path, &'static str> {
        rules::flaw(key).map_or(Ok(()), Err)?;
        let path = Path::parse(format!("{}{key}", self.address.prefix));
        path.map_err(|_| "it holds a control character")
    }

    fn path_to_read(&self, key: &str) -> Result<Path> {
        self.path(key).map_err(|flaw| {
            Error::invalid(format_args!(
                "{} cannot be read, because of its key: {}; rename the object, or give a key list \
                 without it",
                self.shown(key),
                if key.starts_with('/') { "it holds \"//\"" } else { flaw }
            ))
        })
    }

    /// The answer to a read, whatever its status. The error is only a cause.
    pub(super) async fn ask_for(&self, path: &Path, request: &Request) -> Result<Response> {
        let signed = self.sign(|extensions| {
            let (if_match, range) = (answer::condition(request), request.range.clone());
            let options = GetOptions { if_match, extensions, ..GetOptions::default() };
            self.account().signer.get_opts(path, options.with_range(range))
        });
        let (url, headers) = signed.await?;
        self.account().transport.get(url, headers).await
    }

    async fn get(&self, path: &Path, request: &Request, object: &str) -> Result<Content> {
        let asked = self.ask_for(path, request).await;
        let found = asked.map_err(|cause| cannot("read", object, &cause))?;
        let refused = |refusal: &_| self.refused(refusal, "read", object, &self.remedy("read it"));
        answer::content(found, request, object, false, refused).await
    }

    /// Puts a listed object under its key below the prefix. One that could never be read fails the
    /// listing, which is kinder than failing an epoch hours later.
    fn below(&self, mut object: Object) -> Option<Result<Object>> {
        let key = object.key.strip_prefix(&self.address.prefix).filter(|key| !key.is_empty())?;
        object.key = key.to_owned();
        if object.key.ends_with('/') {
            return Some(Ok(object));
        }
        Some(self.path_to_read(&object.key).map(|_| object))
    }
}

impl Source for Bucket {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        self.list_with_progress(Progress::default())
    }

    fn list_with_progress(&self, progress: Progress) -> BoxStream<'_, Result<Object>> {
        let objects = self.objects(&self.address.prefix, progress);
        objects.try_filter_map(|object| ready(self.below(object).transpose())).boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            let (path, object) = (self.path_to_read(&request.key)?, self.shown(&request.key));
            match answer::without_asking(&request, &object)? {
                Some(content) => Ok(content),
                None => self.with_renewal(|| self.get(&path, &request, &object)).await,
            }
        })
    }
}
