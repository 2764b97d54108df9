//! An uploader, and how its requests wait for the endpoint's limiter and are retried.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use tokio::sync::Semaphore;

use super::payload::{Bodies, Payload, RequestBody, StreamMemory};
use crate::{
    Error, ErrorKind, Result,
    message::spelling::option,
    policy::patience::Reminders,
    policy::request::{
        attempts::{Attempts, RequestKind},
        limiter::{Feedback, Lane},
        stats::StoreStats,
        upload::{PartRule, RateLimit},
    },
    source::{
        Body, Existing, Location, Progress, Settings, Sink,
        retry::{GaveUp, NewAttempt, retry},
    },
    store::{Limits, Permit, SharedLimiter},
    sys::{self, Lock, unblock},
};

/// Attempts that run beside an older one, in all.
const MAX_SPARE: usize = 8;
/// How often the first in the queue asks whether reads are still due.
const LOOK_AGAIN: Duration = Duration::from_millis(50);
/// How often a part says that it is on its way, and how long the buffers on the way may take to drain.
const TELL_AGAIN: Duration = Duration::from_millis(100);
const DRAINING: Duration = Duration::from_secs(40);

/// A store that is written to. Keys are relative to its location.
///
/// Every call must be made on a Tokio runtime. It retries transient errors until it has made no
/// progress for the timeout, and stops when its future is dropped. All calls share one bound on
/// requests and one on memory.
pub struct Uploader {
    pub(super) sink: Arc<dyn Sink>,
    pub(super) stream_memory: StreamMemory,
    bodies: Arc<Bodies>,
    limiter: Arc<SharedLimiter>,
    stats: Mutex<StoreStats>,
    /// The uploads that the rate can keep moving.
    within_rate: Semaphore,
    /// The limiter sees neither the reads of other endpoints nor those of other processes. Asking
    /// this may wait for the disk.
    reads_are_due: Arc<dyn Fn() -> bool + Send + Sync>,
    /// Called several times a second while parts go as fast as they can, so that leads give way.
    pub(crate) on_sending: OnceLock<Box<dyn Fn() + Send + Sync>>,
    reminders: Mutex<Reminders>,
    /// Its holder is the next upload to go.
    queue: tokio::sync::Mutex<()>,
    spares: Semaphore,
}

impl Uploader {
    /// Touches neither the network nor credentials. While `reads_are_due`, few parts are sent.
    pub fn open(
        location: &Location,
        settings: &Settings,
        limits: Limits,
        bytes_a_second: Option<u64>,
        reads_are_due: Arc<dyn Fn() -> bool + Send + Sync>,
    ) -> Result<Arc<Self>> {
        if bytes_a_second == Some(0) {
            return Err(Error::invalid(format_args!(
                "at an upload rate of 0 nothing would arrive; raise {}",
                option("upload_rate")
            )));
        }
        let (sink, rate) =
            (location.open_for_writing(settings)?, bytes_a_second.map(RateLimit::new));
        let most_in_flight =
            rate.as_ref().map_or(Semaphore::MAX_PERMITS, RateLimit::most_in_flight);
        Ok(Arc::new(Self {
            limiter: SharedLimiter::of(sink.name(), limits.concurrency),
            sink,
            stream_memory: StreamMemory::default(),
            bodies: Arc::new(Bodies::new(rate, location.as_path().is_none())),
            stats: limits.new_stats(),
            on_sending: OnceLock::new(),
            reminders: Mutex::default(),
            within_rate: Semaphore::new(most_in_flight),
            reads_are_due,
            queue: tokio::sync::Mutex::default(),
            spares: Semaphore::new(MAX_SPARE),
        }))
    }

    /// Names the store, without credentials.
    pub fn name(&self) -> &str {
        self.sink.name()
    }

    /// Makes a request that carries little and that is not hedged.
    pub(super) async fn control<'a, T: Send + 'a>(
        &self,
        verb: &str,
        key: &str,
        request: impl Fn(Progress) -> BoxFuture<'a, Result<T>> + Send + Sync,
    ) -> Result<T> {
        let permit = self.permit(Lane::Control).await;
        let attempts = Attempts::new(None, sys::now()).of_kind(RequestKind::Exclusive);
        self.retry(&permit, verb, key, attempts, request).await
    }

    /// Makes a request whose body is `payload`. One that must keep an existing object is not hedged.
    pub(super) async fn write<'a, T: Send + 'a>(
        &self,
        lane: Lane,
        key: &str,
        payload: Payload,
        existing: Existing,
        request: impl Fn(Body) -> BoxFuture<'a, Result<T>> + Send + Sync,
    ) -> Result<T> {
        let _within_rate =
            if lane == Lane::Upload { self.within_rate.acquire().await.ok() } else { None };
        let permit = self.permit(lane).await;
        let (bodies, unreadable) = (self.bodies.clone(), OnceLock::new());
        let body = Arc::new(RequestBody { payload, key: key.to_owned(), bodies, unreadable });
        let crc32c =
            if self.sink.wants_checksums() { Some(body.clone().crc32c().await?) } else { None };
        let (size, kind) = match existing {
            Existing::Keep | Existing::KeepUnlikely => (None, RequestKind::Exclusive),
            _ if self.sink.parts() == PartRule::Avoided => (None, RequestKind::Exclusive),
            _ if self.bodies.rate.is_some() => (Some(body.len()), RequestKind::Untimed),
            _ => (Some(body.len()), RequestKind::Upload),
        };
        let cause = |error| body.unreadable.get().cloned().unwrap_or(error);
        // Leads must not wait for good behind a store that fails every write.
        let tells = AtomicBool::new(lane == Lane::Upload && self.bodies.rate.is_none());
        let attempt = |progress: Progress| {
            let (len, body, watched) = (body.len(), body.clone(), progress.clone());
            let pieces = Box::new(move || body.pieces(progress.clone()));
            let (sent, tells) = (
                request(Body { len, crc32c, progress: watched.clone(), pieces }),
                tells.swap(false, Ordering::Relaxed),
            );
            Box::pin(async move {
                tokio::select! {
                    sent = sent => sent.map_err(cause),
                    never = self.tell_of_sending(watched), if tells => never,
                }
            }) as BoxFuture<'_, _>
        };
        let attempts = Attempts::new(size, sys::now()).of_kind(kind);
        self.retry(&permit, "write", key, attempts, attempt).await
    }

    async fn tell_of_sending<T>(&self, progress: Progress) -> T {
        let mut seen = (0, sys::now());
        loop {
            if progress.moved() != seen.0 {
                seen = (progress.moved(), sys::now());
            }
            self.on_sending.get().filter(|_| sys::now() < seen.1 + DRAINING).inspect(|tell| tell());
            tokio::time::sleep(TELL_AGAIN).await;
        }
    }

    /// Waits until a request may go.
    pub(super) async fn permit(&self, lane: Lane) -> Permit {
        if lane != Lane::Upload {
            let permit = self.limiter.permit(lane, sys::now(), 0);
            permit.granted().await;
            return permit;
        }
        let _first = self.queue.lock().await;
        self.give_way_to_reads().await;
        let permit = self.limiter.permit(lane, sys::now(), 0);
        while tokio::time::timeout(LOOK_AGAIN, permit.granted()).await.is_err() {
            self.give_way_to_reads().await;
        }
        permit
    }

    async fn give_way_to_reads(&self) {
        let reads_are_due = self.reads_are_due.clone();
        let are_due = unblock(move || reads_are_due()).await.unwrap_or(false);
        self.limiter.update(|limiter| are_due.then(|| limiter.give_way(sys::now())));
    }

    /// Tries `request` until it succeeds, cannot, or has made no progress for the timeout.
    pub(super) async fn retry<'a, T: Send + 'a>(
        &self,
        permit: &Permit,
        verb: &str,
        key: &str,
        attempts: Attempts,
        request: impl Fn(Progress) -> BoxFuture<'a, Result<T>> + Send + Sync,
    ) -> Result<T> {
        let send = |it: NewAttempt| request(it.progress).map_ok(|value| (value, Duration::ZERO));
        let what = || {
            if key.is_empty() {
                self.name().to_owned()
            } else {
                format!("{key} in {}", self.name())
            }
        };
        let report = |feedback| {
            if let Feedback::Stalled(time) = feedback
                && self.reminders.locked().is_due_among(time, sys::now())
            {
                tracing::warn!(
                    "waiting to {verb} {}: the store has taken nothing for {} s",
                    what(),
                    time.as_secs()
                );
            }
            permit.report(feedback)
        };
        let sent = retry(attempts, &self.stats, Some(&self.spares), report, send);
        let last_error = match sent.boxed().await {
            Ok(value) => return Ok(value),
            Err(GaveUp::Failed(error)) => return Err(error),
            Err(GaveUp::TimedOut(last_error)) => last_error,
        };
        let (what, timeout) = (what(), humantime::format_duration(self.stats.locked().timeout));
        let why = last_error.map_or_else(
            || format!("check the store, or raise {}", option("timeout")),
            |error| format!("the last error was: {error}"),
        );
        let message = format!("cannot {verb} {what}: no progress for {timeout}; {why}");
        Err(Error::new(ErrorKind::Timeout, message))
    }
}
