//! The one loop that hedges and retries. It lies here, below `store`, because a bucket's listing
//! is made of many requests.

use std::{sync::Mutex, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::sync::Semaphore;

use super::Progress;
use crate::{
    Error, ErrorKind, Result,
    message::{error::Hint, spelling::option},
    policy::request::{
        attempts::{Attempts, Failure, Step},
        copies::PRIMARY,
        limiter::Feedback,
        stats::StoreStats,
    },
    sys::{self, Lock},
};

/// An attempt that is to be made now.
pub(crate) struct NewAttempt {
    pub number: u32,
    pub hedge: bool,
    pub copy: usize,
    pub progress: Progress,
}

pub(crate) enum GaveUp {
    Failed(Error),
    /// With the last error, if there was any.
    TimedOut(Option<Error>),
}

impl GaveUp {
    pub fn of_read(self, key: &str, store: &str, timeout: Duration) -> Error {
        let timeout = humantime::format_duration(timeout);
        let why = match self {
            Self::Failed(error) => return error,
            Self::TimedOut(Some(error)) => {
                format!("could not be read for {timeout}; the last error was: {error}")
            }
            Self::TimedOut(None) => {
                format!(
                    "made no progress for {timeout}; check the store, or raise {}",
                    option("timeout")
                )
            }
        };
        Error::new(ErrorKind::Timeout, format_args!("{key} in {store} {why}"))
    }
}

/// Makes attempts until one succeeds, none can, or none has made progress for the timeout.
///
/// An attempt answers with its value, and the time at which its request left if it had to wait for
/// that. `report` returns the earliest time for a retry. One that runs beside another takes one of the `spares`, if those are limited.
pub(crate) async fn retry<T, F: Future<Output = Result<(T, Duration)>>>(
    mut attempts: Attempts,
    stats: &Mutex<StoreStats>,
    spares: Option<&Semaphore>,
    mut report: impl FnMut(Feedback) -> Duration,
    mut send: impl FnMut(NewAttempt) -> F,
) -> Result<T, GaveUp> {
    let mut watched: Vec<(u32, Progress)> = Vec::new();
    let (mut under_way, mut held_spares) = (FuturesUnordered::new(), Vec::new());
    let mut last_error: Option<Error> = None;
    loop {
        let now = sys::now();
        for (number, progress) in &watched {
            let moved = attempts.progress(&mut stats.locked(), *number, progress.moved(), now);
            moved.map(&mut report);
        }
        let late = attempts.is_late(&stats.locked(), now).then_some(Feedback::Late);
        late.into_iter().chain(attempts.stalled(now)).for_each(|it| _ = report(it));
        let spare = spares.filter(|_| !watched.is_empty()).map(Semaphore::try_acquire);
        attempts.may_overlap = spare.as_ref().is_none_or(Result::is_ok);
        let step = attempts.step(&mut stats.locked(), now);
        held_spares.extend(spare.filter(|_| matches!(step, Step::Send { .. })));
        let until = match step {
            Step::Send { attempt: number, hedge } => {
                let (copy, progress) = (attempts.copy_of(number), Progress::default());
                watched.push((number, progress.clone()));
                let attempt = send(NewAttempt { number, hedge, copy, progress });
                under_way.push(attempt.map(move |result| (number, result)));
                continue;
            }
            Step::Wait(until) => until,
            Step::Fail => return Err(last_error.map_or(GaveUp::TimedOut(None), GaveUp::Failed)),
            Step::TimeOut => return Err(GaveUp::TimedOut(last_error)),
        };
        let (number, result) = tokio::select! {
            biased;
            Some(ended) = under_way.next() => ended,
            () = sys::sleep_until(until) => continue,
        };
        let error = match result {
            Ok((value, left_at)) => {
                attempts.left_at(number, left_at);
                let feedback = attempts.succeeded(&mut stats.locked(), number, sys::now());
                feedback.map(report);
                return Ok(value);
            }
            Err(error) => error,
        };
        watched.retain(|(other, _)| *other != number);
        held_spares.pop();
        let is_primary = attempts.copy_of(number) == PRIMARY;
        let feedback = attempts.failed(&mut stats.locked(), number, failure(&error), sys::now());
        attempts.hold_until(feedback.map_or(now, &mut report));
        if let Some(&Hint::RetryAfter(wait)) = error.hint().filter(|_| is_primary) {
            attempts.told_to_wait(sys::now() + wait);
        }
        // The verdict of one attempt is not drowned by another's broken connection.
        if is_primary && last_error.as_ref().is_none_or(Error::is_transient) {
            last_error = Some(error);
        }
    }
}

fn failure(error: &Error) -> Failure {
    match error.kind() {
        ErrorKind::Throttled => Failure::Throttled,
        _ if error.is_transient() => Failure::Transient,
        _ if error.is_absent() => Failure::Absent,
        _ => Failure::Final,
    }
}
