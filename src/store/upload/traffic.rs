//! Lets requests through to a store that is written to, and makes the tries that `policy` calls for.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use crate::{
    Error, ErrorKind, Result,
    message::spelling::option,
    policy::request::{
        attempts::Failure,
        upload::{Flow, Hedging, MAX_IN_FLIGHT, Next, Tries},
    },
    source::Progress,
    store::{Limits, client::failure},
    sys::{Clock, Lock},
};

/// Tries that run beside an older one, in all.
pub(super) const MAX_SPARE: usize = 8;
/// How often the first in the queue asks whether samples are still waiting.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

pub(super) struct Traffic {
    store: String,
    flow: Mutex<Flow>,
    clock: Clock,
    timeout: Duration,
    yield_to: Arc<dyn Fn() -> bool + Send + Sync>,
    /// Its holder is the next body to go.
    queue: tokio::sync::Mutex<()>,
    bodies: AtomicUsize,
    body_ended: Notify,
    /// Requests that carry little have a lane of their own, so stalled parts do not hold them up.
    errands: Semaphore,
    spare: Semaphore,
}

/// A place in flight, until it is dropped.
pub(super) enum Turn<'a> {
    Body(&'a Traffic),
    Errand { _place: Option<SemaphorePermit<'a>> },
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Self::Body(traffic) = self {
            traffic.bodies.fetch_sub(1, Ordering::Relaxed);
            traffic.body_ended.notify_one();
        }
    }
}

impl Traffic {
    pub fn new(
        store: &str,
        limits: Limits,
        bytes_a_second: Option<u64>,
        yield_to: Arc<dyn Fn() -> bool + Send + Sync>,
    ) -> Self {
        let flow =
            Flow::new(limits.hedge_budget, limits.concurrency, limits.timeout, bytes_a_second);
        Self {
            store: store.to_owned(),
            flow: Mutex::new(flow),
            clock: Clock::start(),
            timeout: limits.timeout,
            yield_to,
            queue: tokio::sync::Mutex::default(),
            bodies: AtomicUsize::new(0),
            body_ended: Notify::new(),
            errands: Semaphore::new(limits.concurrency.clamp(1, MAX_IN_FLIGHT)),
            spare: Semaphore::new(MAX_SPARE),
        }
    }

    /// Waits until a part or a file may go.
    pub async fn turn(&self) -> Turn<'_> {
        let _first = self.queue.lock().await;
        loop {
            let samples_wait = (self.yield_to)();
            let limit = self.flow.locked().limit(samples_wait, self.clock.now());
            if self.bodies.load(Ordering::Relaxed) < limit {
                self.bodies.fetch_add(1, Ordering::Relaxed);
                return Turn::Body(self);
            }
            let _ = tokio::time::timeout(LOOK_AGAIN, self.body_ended.notified()).await;
        }
    }

    pub async fn errand_turn(&self) -> Turn<'_> {
        Turn::Errand { _place: self.errands.acquire().await.ok() }
    }

    /// The most bytes to send at once, under a rate limit.
    pub fn portion(&self) -> Option<u64> {
        self.flow.locked().portion()
    }

    /// Waits until the rate limit lets these bytes go.
    pub async fn pay(&self, bytes: usize) {
        let now = self.clock.now();
        let due = self.flow.locked().pay(bytes as u64, now);
        if due > now {
            tokio::time::sleep_until(self.clock.instant(due)).await;
        }
    }

    /// Makes a request that carries little, in its turn.
    pub async fn errand<'a, T: Send + 'a>(
        &self,
        verb: &str,
        key: &str,
        hedging: Hedging,
        request: impl Fn(Progress) -> BoxFuture<'a, Result<T>> + Send + Sync,
    ) -> Result<T> {
        let _turn = self.errand_turn().await;
        self.persist(verb, key, hedging, request).await
    }

    /// Tries `request` until it succeeds, cannot, or has made no progress for the timeout.
    pub async fn persist<'a, T: Send + 'a>(
        &self,
        verb: &str,
        key: &str,
        hedging: Hedging,
        request: impl Fn(Progress) -> BoxFuture<'a, Result<T>> + Send + Sync,
    ) -> Result<T> {
        let mut tries = Tries::new(hedging, &mut self.flow.locked(), self.clock.now());
        let mut watched: Vec<(u32, Progress)> = Vec::new();
        // One for each try but the first.
        let mut spares = Vec::new();
        let mut under_way = FuturesUnordered::new();
        let mut last_error: Option<Error> = None;
        loop {
            let now = self.clock.now();
            for (number, progress) in &watched {
                tries.progress(*number, progress.moved(), now);
            }
            let spare = if watched.is_empty() { None } else { self.spare.try_acquire().ok() };
            let next = tries.next(&mut self.flow.locked(), spare.is_some(), now);
            spares.extend(spare.filter(|_| matches!(next, Next::Send(_))));
            let until = match (next, &last_error) {
                (Next::Send(number), _) => {
                    let progress = Progress::default();
                    watched.push((number, progress.clone()));
                    under_way
                        .push(futures::future::join(std::future::ready(number), request(progress)));
                    continue;
                }
                (Next::Wait(until), _) => until,
                (Next::Fail, Some(error)) => return Err(error.clone()),
                (Next::Fail | Next::TimeOut, _) => {
                    return Err(self.timed_out(verb, key, last_error));
                }
            };
            let ended = tokio::select! {
                biased;
                Some(ended) = under_way.next() => ended,
                () = tokio::time::sleep_until(self.clock.instant(until)) => continue,
            };
            let (now, flow) = (self.clock.now(), &mut self.flow.locked());
            match ended {
                (number, Ok(answer)) => {
                    tries.succeeded(flow, number, now);
                    return Ok(answer);
                }
                (number, Err(error)) => {
                    watched.retain(|(other, _)| *other != number);
                    spares.pop();
                    tries.failed(flow, number, failure(&error), now);
                    if last_error.as_ref().is_none_or(|last| failure(last) != Failure::Final) {
                        last_error = Some(error);
                    }
                }
            }
        }
    }

    fn timed_out(&self, verb: &str, key: &str, last_error: Option<Error>) -> Error {
        let (store, timeout) = (&self.store, humantime::format_duration(self.timeout));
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
