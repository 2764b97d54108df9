//! Asks for one page of a listing until it has come.

use std::{sync::Mutex, time::Duration};

use super::rate_limits::LONGEST_WAIT;
use crate::{
    Result,
    message::error::Hint,
    policy::request::{
        attempts::{Attempts, RequestKind},
        stats::StoreStats,
    },
    source::{
        Progress,
        retry::{GaveUp, NewAttempt, retry},
    },
    sys::{self, Lock},
};

/// A page that has only failed for this long is given up. A silent one is asked for again after a
/// third of it, and the first request stays, as it may only be slow.
const PATIENCE: Duration = Duration::from_secs(60);

/// Silence has no time limit: the caller watches `progress`. Each attempt is given one of its own too.
pub(super) async fn with_retries<T, F: Future<Output = Result<T>>>(
    progress: &Progress,
    ask: impl Fn(Progress) -> F,
) -> Result<T> {
    let mut stats = StoreStats::new(0.0, 1, PATIENCE);
    stats.patience = LONGEST_WAIT;
    let (stats, ask) = (&Mutex::new(stats), &ask);
    let send = |attempt: NewAttempt| async move {
        let page = ask(attempt.progress).await.inspect_err(|error| {
            // A store that has answered and is busy for a while is not down.
            stats.locked().reached |= progress.moved() > 0;
            if let Some(Hint::RetryAfter(wait)) = error.hint() {
                progress.told_to_wait(sys::now() + *wait);
            }
        });
        Ok((page?, Duration::ZERO))
    };
    loop {
        let attempts = Attempts::new(None, sys::now()).of_kind(RequestKind::Page);
        match retry(attempts, stats, None, |_| Duration::ZERO, send).await {
            Ok(page) => return Ok(page),
            Err(GaveUp::Failed(error) | GaveUp::TimedOut(Some(error))) => return Err(error),
            Err(GaveUp::TimedOut(None)) => {}
        }
    }
}
