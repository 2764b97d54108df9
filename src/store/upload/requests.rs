//! An uploader's requests: their turns at the endpoint, their rate, and their attempts.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{
    Error, ErrorKind, Result,
    message::spelling::option,
    policy::request::{
        attempts::{Attempts, RequestKind},
        limiter::{Lane, MAX_UPLOADS},
        stats::StoreStats,
        upload::RateLimit,
    },
    source::{
        Progress,
        retry::{GaveUp, NewAttempt, retry},
    },
    store::{Limits, Permit, SharedLimiter},
    sys::{self, Lock, unblock},
};

/// Attempts that run beside an older one, in all.
pub(super) const MAX_SPARE: usize = 8;
/// How often the first in the queue asks whether reads are still due.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

pub(super) struct Requests {
    store: String,
    limiter: Arc<SharedLimiter>,
    stats: Mutex<StoreStats>,
    rate: Option<Mutex<RateLimit>>,
    /// The uploads that the rate can keep moving.
    within_rate: Semaphore,
    /// It may look at the disk.
    yield_to: Arc<dyn Fn() -> bool + Send + Sync>,
    /// Its holder is the next upload to go.
    queue: tokio::sync::Mutex<()>,
    spares: Semaphore,
}

/// A request's place in flight, until it is dropped.
pub(super) struct UploadPermit<'a> {
    permit: Permit,
    _within_rate: Option<SemaphorePermit<'a>>,
}

impl Requests {
    pub fn new(
        store: &str,
        limits: Limits,
        bytes_a_second: Option<u64>,
        yield_to: Arc<dyn Fn() -> bool + Send + Sync>,
    ) -> Self {
        let rate = bytes_a_second.map(RateLimit::new);
        Self {
            store: store.to_owned(),
            limiter: SharedLimiter::of(store, limits.concurrency),
            stats: limits.new_stats(),
            within_rate: Semaphore::new(
                rate.as_ref().map_or(MAX_UPLOADS, RateLimit::most_in_flight),
            ),
            rate: rate.map(Mutex::new),
            yield_to,
            queue: tokio::sync::Mutex::default(),
            spares: Semaphore::new(MAX_SPARE),
        }
    }

    /// Waits until a part or a file may go.
    pub async fn upload_permit(&self) -> UploadPermit<'_> {
        let _first = self.queue.lock().await;
        let _within_rate = self.within_rate.acquire().await.ok();
        self.give_way_to_reads().await;
        let permit = self.limiter.permit(Lane::Upload, sys::now(), 0);
        while tokio::time::timeout(LOOK_AGAIN, permit.granted()).await.is_err() {
            self.give_way_to_reads().await;
        }
        UploadPermit { permit, _within_rate }
    }

    /// Waits until a request that carries little may go.
    pub async fn control_permit(&self) -> UploadPermit<'_> {
        let permit = self.limiter.permit(Lane::Control, sys::now(), 0);
        permit.granted().await;
        UploadPermit { permit, _within_rate: None }
    }

    async fn give_way_to_reads(&self) {
        let yield_to = self.yield_to.clone();
        let are_due = unblock(move || yield_to()).await.unwrap_or(false);
        self.limiter.update(|limiter| are_due.then(|| limiter.give_way(sys::now())));
    }

    /// The most bytes to send at once, under a rate limit.
    pub fn portion(&self) -> Option<u64> {
        self.rate.as_ref().map(|rate| rate.locked().portion())
    }

    /// Waits until the rate limit lets these bytes go.
    pub async fn pay(&self, bytes: usize) {
        let now = sys::now();
        let due = self.rate.as_ref().map_or(now, |rate| rate.locked().pay(bytes as u64, now));
        if due > now {
            sys::sleep_until(due).await;
        }
    }

    /// The attempts at a body of this size.
    pub fn body(&self, size: u64) -> Attempts {
        let kind = if self.rate.is_some() { RequestKind::Untimed } else { RequestKind::Upload };
        Attempts::new(Some(size), sys::now()).of_kind(kind)
    }

    /// Makes a request that carries little and that is not hedged, in its turn.
    pub async fn control<'a, T: Send + 'a>(
        &self,
        verb: &str,
        key: &str,
        request: impl Fn(Progress) -> BoxFuture<'a, Result<T>> + Send + Sync,
    ) -> Result<T> {
        let permit = self.control_permit().await;
        let attempts = Attempts::new(None, sys::now()).of_kind(RequestKind::Exclusive);
        self.send(&permit, verb, key, attempts, request).await
    }

    /// Tries `request` until it succeeds, cannot, or has made no progress for the timeout.
    pub async fn send<'a, T: Send + 'a>(
        &self,
        UploadPermit { permit, .. }: &UploadPermit<'_>,
        verb: &str,
        key: &str,
        attempts: Attempts,
        request: impl Fn(Progress) -> BoxFuture<'a, Result<T>> + Send + Sync,
    ) -> Result<T> {
        let send = |it: NewAttempt| request(it.progress).map_ok(|value| (value, Duration::ZERO));
        let sent = retry(attempts, &self.stats, Some(&self.spares), |it| permit.report(it), send);
        sent.boxed().await.map_err(|why| match why {
            GaveUp::Failed(error) => error,
            GaveUp::TimedOut(last_error) => self.timed_out(verb, key, last_error),
        })
    }

    fn timed_out(&self, verb: &str, key: &str, last_error: Option<Error>) -> Error {
        let (store, timeout) =
            (&self.store, humantime::format_duration(self.stats.locked().timeout));
        let what = if key.is_empty() { store.clone() } else { format!("{key} in {store}") };
        let why = last_error.map_or_else(
            || format!("check the store, or raise {}", option("timeout")),
            |error| format!("the last error was: {error}"),
        );
        Error::new(
            ErrorKind::Timeout,
            format_args!("cannot {verb} {what}: no progress for {timeout}; {why}"),
        )
    }
}
