//! A dataset's own store, watched so that checks of a key list's files know when it is down.

use std::{
    sync::{Arc, Mutex, Once, atomic::AtomicBool},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{StoreClient, limiter::Permit};
use crate::{
    Content, Error, ErrorKind, Request, Result, Source,
    format::stored::manifest::Manifest,
    policy::request::{
        breaker::{Breaker, OUTAGE},
        copies::CopySet,
    },
    sys::{self, Lock},
};

const POLL: Duration = Duration::from_millis(100);
/// While the store is down, one trial at a time finds out whether it is back. That may take this
/// long, and reads wait for the first tenth of it.
const TRIAL: Duration = Duration::from_secs(10);

/// Until when it is waited for, and its end.
type Trial = (Instant, Shared<BoxFuture<'static, ()>>);

pub(crate) struct Primary {
    source: Arc<dyn Source>,
    /// Otherwise it is waited for even then.
    may_be_down: bool,
    /// The first and the last key.
    probe_keys: Vec<String>,
    outage: Mutex<Breaker>,
    trial: Mutex<Option<Trial>>,
    /// Its last answer had no version, so the next is not asked for one first.
    pub versionless: AtomicBool,
    warning: Once,
}

impl Primary {
    pub fn new(source: Arc<dyn Source>, manifest: &Manifest, may_be_down: bool) -> Arc<Self> {
        let ends = [0, manifest.objects().saturating_sub(1)].map(|object| manifest.entry(object));
        let probe_keys = ends.iter().flatten().map(|entry| entry.key.to_owned()).collect();
        let (outage, trial, versionless) = Default::default();
        Arc::new(Self {
            source,
            may_be_down,
            probe_keys,
            outage,
            trial,
            versionless,
            warning: Once::new(),
        })
    }

    pub fn warn_of_outage(&self) {
        let store = self.name();
        self.warning.call_once(|| {
            tracing::warn!(
                "{store} is down, so copies of its files serve unchecked until it is back"
            );
        });
    }

    /// Reads through `store`, whose source this is, and never from a mirror. `None` if it is down.
    pub(crate) async fn ask(
        self: &Arc<Self>,
        store: &StoreClient,
        permit: &Permit,
        request: &Request,
    ) -> Result<Option<Content>> {
        if self.proves_down(&request.key).await {
            return Ok(None);
        }
        let began = sys::now();
        let goes_down = async {
            while !self.proves_down(&request.key).await {
                sleep(POLL).await;
            }
        };
        let answer = tokio::select! {
            biased;
            () = goes_down => return Ok(None),
            answer = Box::pin(store.read_from(CopySet::PRIMARY, permit, request, None)) => answer,
        };
        if answer.as_ref().is_err_and(Error::is_transient) {
            self.outage.locked().gave_up(began, sys::now());
            if self.proves_down(&request.key).await {
                return Ok(None);
            }
        }
        answer.map(Some)
    }

    /// Whether it seems down, and a trial does not soon show otherwise.
    async fn proves_down(self: &Arc<Self>, key: &str) -> bool {
        let seems_down = || self.may_be_down && self.outage.locked().is_open();
        if seems_down() {
            let (until, trial) = self.trial(key);
            let _ = timeout_at(until, trial).await;
        }
        seems_down()
    }

    /// The trial that is under way, or a new one. It asks for other files too, since a store that
    /// fails only `key` is not down.
    fn trial(self: &Arc<Self>, key: &str) -> Trial {
        let start = || {
            let keys = self.probe_keys.iter().map(String::as_str).chain([key]);
            let (primary, requests): (_, Vec<_>) =
                (self.clone(), keys.map(Request::first_byte).collect());
            let task = tokio::spawn(async move {
                let _ =
                    timeout(TRIAL, join_all(requests.into_iter().map(|it| primary.read(it)))).await;
                *primary.trial.locked() = None;
            });
            (Instant::now() + TRIAL / 10, task.map(drop).boxed().shared())
        };
        self.trial.locked().get_or_insert_with(start).clone()
    }
}

impl Source for Primary {
    fn name(&self) -> &str {
        self.source.name()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            let answer = self.source.read(request).await;
            let (mut outage, now) = (self.outage.locked(), sys::now());
            match &answer {
                // It is up, but only an answer ends an outage that its timeout has shown.
                Err(error) if error.kind() == ErrorKind::Throttled => {}
                Err(error) if error.is_transient() => _ = outage.failed(OUTAGE, now),
                _ => outage.answered(now),
            }
            answer
        })
    }
}
