//! A prefix in an object store.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};
use http::{Extensions, HeaderMap};
use object_store::{GetOptions, path::Path};
use url::Url;

use super::{
    account::CloudAccount,
    answer, aws, aws_keys, azure, google,
    refusal::cannot,
    transport::{Capture, Transport},
    variables::Variables,
};
use crate::{
    Error, ErrorKind, Result,
    source::{
        Content, Object, Progress, Request, Settings, Source,
        address::{BucketUrl, Cloud},
        rules,
    },
    sys::Lock,
};

pub(in crate::source) struct Bucket {
    name: String,
    pub(super) address: BucketUrl,
    pub(super) account: CloudAccount,
    pub(super) transport: Transport,
    is_anonymous: bool,
    /// How to give credentials.
    sources: &'static str,
    /// Once credentials have been found, a failure to renew them is transient.
    has_signed: AtomicBool,
}

impl Bucket {
    pub(in crate::source) fn open(address: BucketUrl, settings: &Settings) -> Result<Self> {
        let variables = Variables::new(settings);
        let (prefix, sources, account): (_, _, fn(&_, &_, &_) -> _) = match address.cloud {
            Cloud::S3 => ("AWS_", aws_keys::SOURCES, aws::account),
            Cloud::Google => ("GOOGLE_", google::SOURCES, google::account),
            Cloud::Azure => ("AZURE_", azure::SOURCES, azure::account),
        };
        variables.check_file_names(prefix)?;
        let is_anonymous = variables.is_on(&format!("{prefix}SKIP_SIGNATURE"));
        let transport = Transport::new(settings.threads, &variables)?;
        let account = account(&address, &variables, &transport)?;
        let name = match &account.at {
            Some(at) => format!("{} at {at}", address.url),
            None => address.url.clone(),
        };
        let has_signed = AtomicBool::new(false);
        Ok(Self { name, address, account, transport, is_anonymous, sources, has_signed })
    }

    /// An object's URL for a message, with the endpoint if there is one.
    pub(super) fn shown(&self, key: &str) -> String {
        let (url, at) = self.name.split_at(self.address.url.len());
        format!("{url}/{key}{at}")
    }

    /// What to do when the store refuses to let the caller do `what`.
    pub(super) fn remedy(&self, what: &str) -> String {
        match self.is_anonymous {
            true => format!(
                "no credentials were sent, so give some that may {what}: for a mirror, with profile= or env="
            ),
            false => format!("check that the credentials are valid and may {what}"),
        }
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
        if let Some(request) = capture.locked().take() {
            self.has_signed.store(true, Ordering::Relaxed);
            return Ok(request);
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
            let message = format!("no credentials were found{cause}; {}", self.sources);
            Error::new(ErrorKind::PermissionDenied, message)
        })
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

    async fn get(&self, path: &Path, request: &Request, object: &str) -> Result<Content> {
        let fail = |cause| cannot("read", object, &cause);
        let signed = self.sign(|extensions| {
            let (if_match, range) = (answer::condition(request), request.range.clone());
            let options = GetOptions { if_match, extensions, ..GetOptions::default() };
            self.account.signer.get_opts(path, options.with_range(range))
        });
        let (url, headers) = signed.await.map_err(fail)?;
        let found = self.transport.get(url, headers).await.map_err(fail)?;
        let remedy =
            if found.status().is_success() { String::new() } else { self.remedy("read it") };
        answer::content(found, request, object, false, &remedy).await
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
