//! A prefix in an object store.

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};
use object_store::{GetOptions, path::Path};
use reqwest::Response;

use super::{
    account::Account,
    answer, aws, azure, google,
    refusal::cannot,
    transport::{Handover, Transport},
    variables::Variables,
};
use crate::{
    Error, ErrorKind, Result,
    source::{
        Content, Object, Progress, Request, Settings, Source,
        address::{Address, Cloud},
        rules,
    },
};

pub(in crate::source) struct Bucket {
    name: String,
    pub(super) address: Address,
    pub(super) account: Account,
    pub(super) transport: Transport,
    is_anonymous: bool,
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
        let prefix = match address.cloud {
            Cloud::S3 => "AWS_",
            Cloud::Google => "GOOGLE_",
            Cloud::Azure => "AZURE_",
        };
        variables.check_file_names(prefix)?;
        let is_anonymous = variables.is_on(&format!("{prefix}SKIP_SIGNATURE"));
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
        Ok(Self {
            name,
            address,
            account,
            transport,
            is_anonymous,
            has_signed: AtomicBool::new(false),
        })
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

    pub(super) fn answer(
        &self,
        handover: &Handover,
        error: Option<object_store::Error>,
    ) -> Result<Response> {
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
        let remedy =
            if found.status().is_success() { String::new() } else { self.remedy("read it") };
        answer::content(found, request, &object, false, &remedy).await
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
        self.list_with_progress(Progress::default())
    }

    fn list_with_progress(&self, progress: Progress) -> BoxStream<'_, Result<Object>> {
        let objects = self.objects(&self.address.prefix, progress);
        objects.try_filter_map(|object| ready(self.below(object).transpose())).boxed()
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
