//! A dataset's own store, watched so that checks of a key list's files know when it is down.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Store, gate::Ticket, store::failure};
use crate::{
    Content, Request, Result, Source,
    policy::{attempts::Failure, copies::Among, outage::Outage},
    sync::{Clock, Lock},
};

const POLL: Duration = Duration::from_millis(100);
/// While the store is down, one request at a time finds out whether it is back. That may take this
/// long, and reads wait for the first tenth of it.
const TRIAL: Duration = Duration::from_secs(10);

/// Until when it is waited for, and its end.
type Trial = (Instant, Shared<BoxFuture<'static, ()>>);

pub(crate) struct Primary {
    source: Arc<dyn Source>,
    /// Otherwise it is waited for even then.
    may_be_down: bool,
    clock: Clock,
    outage: Mutex<Outage>,
    trial: Mutex<Option<Trial>>,
}

impl Primary {
    pub fn new(source: Arc<dyn Source>, may_be_down: bool) -> Arc<Self> {
        let (outage, trial) = Default::default();
        Arc::new(Self { source, may_be_down, clock: Clock::start(), outage, trial })
    }

    /// Reads through `store`, whose source this is, and never from a mirror. `None` if it is down.
    pub(super) async fn ask(
        self: &Arc<Self>,
        store: &Store,
        ticket: &mut Ticket,
        request: &Request,
    ) -> Result<Option<Content>> {
        if self.is_down() {
            let (until, trial) = self.trial(&request.key);
            let _ = timeout_at(until, trial).await;
        }
        let began = self.clock.now();
        let goes_down = async {
            while !self.is_down() {
                sleep(POLL).await;
            }
        };
        let answer = tokio::select! {
            biased;
            () = goes_down => return Ok(None),
            answer = Box::pin(store.read_among(Among::PRIMARY, ticket, request, None)) => answer,
        };
        if answer.as_ref().is_err_and(|error| failure(error) != Failure::Final) {
            self.outage.locked().gave_up(began);
            if self.is_down() {
                return Ok(None);
            }
        }
        answer.map(Some)
    }

    fn is_down(&self) -> bool {
        self.may_be_down && self.outage.locked().is_down()
    }

    /// The trial that is under way, or a new one.
    fn trial(self: &Arc<Self>, key: &str) -> Trial {
        let start = || {
            let (primary, request) = (self.clone(), Request::first_byte(key));
            let task = tokio::spawn(async move {
                let _ = timeout(TRIAL, primary.read(request)).await;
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
            let (mut outage, now) = (self.outage.locked(), self.clock.now());
            match answer.as_ref().map_err(failure) {
                Ok(_) | Err(Failure::Final) => outage.answered(now),
                Err(_) => outage.failed(now),
            }
            answer
        })
    }
}
