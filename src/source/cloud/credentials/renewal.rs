//! Credentials that are renewed in the background, and serve meanwhile for as long as they are valid.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use object_store::CredentialProvider;

use super::{super::transport::Transport, denied};
use crate::{Error, ErrorKind, Result, sys::Lock};

/// Credentials are renewed this long before they expire, to allow for clocks and slow requests.
const MARGIN: Duration = Duration::from_secs(120);
/// The least time between two searches while there are none to use.
const PAUSE: Duration = Duration::from_secs(1);
/// The same while there are. A source may keep answering with the same ones until they do expire.
const PAUSE_WHILE_VALID: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(in crate::source::cloud) enum Expiry {
    /// They serve until the store refuses them.
    Never,
    At(SystemTime),
    /// Their source knows, and is cheap to ask.
    Unknown,
}

pub(in crate::source::cloud) struct Found<C>(pub Arc<C>, pub Expiry);

impl<C> Clone for Found<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

/// Shared, so that hundreds of refused reads make one search, and a cancelled one loses nothing.
type Search<C> = Shared<BoxFuture<'static, Result<Found<C>>>>;

#[derive(derive_more::Debug)]
#[debug("Renewing")]
pub(in crate::source::cloud) struct Renewing<C> {
    find: Box<dyn Fn() -> BoxFuture<'static, Result<Found<C>>> + Send + Sync>,
    state: Mutex<Searches<C>>,
}

struct Searches<C> {
    last_found: Option<Found<C>>,
    latest: Option<(Instant, Search<C>)>,
}

#[async_trait::async_trait]
pub(in crate::source::cloud) trait Renewable: Send + Sync {
    /// Looks for other credentials than those that a request made at `sent` had.
    async fn renew(&self, sent: Instant) -> Result<()>;
}

impl<C: Send + Sync + 'static> Renewing<C> {
    pub fn new<F>(find: impl Fn() -> F + Send + Sync + 'static) -> Arc<Self>
    where
        F: Future<Output = Result<Found<C>>> + Send + 'static,
    {
        let state = Mutex::new(Searches { last_found: None, latest: None });
        Arc::new(Self { find: Box::new(move || find().boxed()), state })
    }

    /// Around one of `object_store`'s, which fail from five minutes before the expiry on if their
    /// service does. Their messages are not passed on, because they may quote secrets.
    pub fn around(
        provider: Arc<dyn CredentialProvider<Credential = C>>,
        transport: &Transport,
        sources: &'static str,
    ) -> Arc<Self> {
        let transport = transport.clone();
        Self::new(move || {
            let (provider, transport) = (provider.clone(), transport.clone());
            async move {
                let found = provider.get_credential().await.map_err(|_| {
                    let cause = transport.credential_failure();
                    denied(format_args!("no credentials were found{cause}; {sources}"))
                })?;
                Ok(Found(found, Expiry::Unknown))
            }
        })
    }

    pub async fn current(&self) -> Result<Arc<C>> {
        let search = {
            let mut state = self.state.locked();
            let now = SystemTime::now();
            let is_valid = |it: &Found<C>| !matches!(it.1, Expiry::At(at) if at <= now);
            let valid = state.settle().filter(is_valid);
            let pause = if valid.is_some() { PAUSE_WHILE_VALID } else { PAUSE };
            let search = self.search(&mut state, |began, outcome| {
                let is_due = outcome.as_ref().map_or(true, |found| match found.1 {
                    Expiry::Never => false,
                    Expiry::At(at) => at < now + MARGIN,
                    Expiry::Unknown => true,
                });
                is_due && began.elapsed() > pause
            });
            match valid {
                Some(found) => return Ok(found.0),
                None => search,
            }
        };
        self.outcome(search).await
    }

    /// The latest search, or a new one if that has ended and is `outdated`.
    fn search(
        &self,
        state: &mut Searches<C>,
        outdated: impl Fn(Instant, &Result<Found<C>>) -> bool,
    ) -> Search<C> {
        if let Some((began, search)) = &state.latest
            && !search.peek().is_some_and(|outcome| outdated(*began, outcome))
        {
            return search.clone();
        }
        state.settle();
        let search = (self.find)().shared();
        tokio::spawn(search.clone());
        state.latest.insert((Instant::now(), search)).1.clone()
    }

    /// Once credentials have been found, a failure to find them again is transient.
    async fn outcome(&self, search: Search<C>) -> Result<Arc<C>> {
        search.await.map(|found| found.0).map_err(|error| match self.state.locked().settle() {
            None => error,
            Some(_) => Error::new(
                ErrorKind::Unavailable,
                format_args!("the credentials could not be renewed: {error}"),
            ),
        })
    }
}

impl<C> Searches<C> {
    /// What was last found.
    fn settle(&mut self) -> Option<Found<C>> {
        if let Some(Ok(found)) = self.latest.as_ref().and_then(|(_, search)| search.peek()) {
            self.last_found = Some(found.clone());
        }
        self.last_found.clone()
    }
}

#[async_trait::async_trait]
impl<C: Send + Sync + 'static> Renewable for Renewing<C> {
    async fn renew(&self, sent: Instant) -> Result<()> {
        let search = self.search(&mut self.state.locked(), |began, _| began <= sent);
        self.outcome(search).await.map(drop)
    }
}

#[async_trait::async_trait]
impl<C: Send + Sync + 'static> CredentialProvider for Renewing<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        let wrap = |error| object_store::Error::Generic { store: "", source: Box::new(error) };
        self.current().await.map_err(wrap)
    }
}
