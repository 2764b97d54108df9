//! A consumer's wait for a sample: it is told why it waits, and not left waiting for good.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::Sleep;

use super::{Asker, Fetcher, PendingRead};
use crate::{
    Error, ErrorKind, Result,
    message::error::printable,
    policy::patience::{Verdict, Wait},
    source::retry::GaveUp,
    store::{Sighting, URGENT},
    sys,
};

/// A read that has a copy to fall back on needs this long after its own timeout to find that the
/// store is down.
const FALLING_BACK: Duration = Duration::from_secs(2);
/// Bytes that came within this time are still coming.
const MOVING: Duration = Duration::from_secs(2);

pub(crate) struct Waiting {
    wait: Wait,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Waiting {
    pub fn new(patience: Duration) -> Self {
        Self { wait: Wait::new(patience, sys::now()), timer: None }
    }

    /// Some of what is waited for has come.
    pub fn moved(&mut self) {
        self.wait.moved(sys::now());
    }

    /// Ready when it is time to give up on this sample, whose read may not have been started yet.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        fetcher: &Fetcher,
        index: u64,
        read: Option<&PendingRead>,
    ) -> Poll<Error> {
        loop {
            if let Some(timer) = &mut self.timer {
                ready!(timer.as_mut().poll(cx));
            }
            let (own, all) = (read.and_then(PendingRead::sighting), fetcher.store.watch.look());
            // One that is queued gets closer with every read that ends before it.
            let seen = own.as_ref().unwrap_or(&all);
            self.wait.moved(seen.moved_at);
            let (now, grace) =
                (sys::now(), if seen.has_a_copy { FALLING_BACK } else { Duration::ZERO });
            let key = || {
                fetcher.spot(index).map_or_else(|_| index.to_string(), |it| it.entry.key.to_owned())
            };
            let (store, is_queued) = (fetcher.store.name(), own.is_none());
            let last_error = || {
                let waits_for_the_disk = read.is_none_or(PendingRead::has_arrived);
                let disk_error = fetcher
                    .disk
                    .tier()
                    .filter(|_| waits_for_the_disk)
                    .map(|it| it.watchdog.error());
                disk_error.or(seen.last_error.clone()).or(all.last_error.clone())
            };
            match self.wait.verdict(now, grace) {
                Verdict::Wait(until) => match sys::sleep(until - now) {
                    Ok(timer) => self.timer = Some(Box::pin(timer)),
                    Err(error) => return Poll::Ready(error),
                },
                Verdict::Remind(waited) if !fetcher.store.is_reminder_due(waited) => {
                    self.timer = None
                }
                Verdict::Remind(waited) => {
                    let why = match now < seen.moved_at + MOVING {
                        true if is_queued => {
                            "other reads are ahead of it, and the store is slow".to_owned()
                        }
                        true => "its bytes are arriving slowly".to_owned(),
                        false => {
                            Sighting { last_error: last_error(), ..Sighting::default() }.cause()
                        }
                    };
                    let (seconds, patience) = (
                        waited.as_secs(),
                        humantime::format_duration(fetcher.store.limits.patience),
                    );
                    let message = format!(
                        "waiting for {} in {store} for {seconds} s, and giving up after {patience} without progress; {why}",
                        key()
                    );
                    tracing::warn!("{}", printable(&message));
                    self.timer = None;
                }
                Verdict::GiveUp => {
                    let patience = fetcher.store.limits.patience;
                    return Poll::Ready(GaveUp::TimedOut(last_error()).of_read(
                        &key(),
                        store,
                        patience,
                    ));
                }
            }
        }
    }
}

impl Fetcher {
    /// Reads samples that a caller is waiting for, side by side.
    pub async fn read_now(self: &Arc<Self>, indices: &[u64]) -> Result<Vec<Bytes>> {
        let wanted: Vec<_> = indices.iter().map(|&index| (index, URGENT)).collect();
        let reads = self.start_reads(&wanted, &Asker::default())?;
        self.wait_for(indices, reads.into_iter().map(|(read, _)| read).collect()).await
    }

    /// The bytes of these reads. One that times out is started again while there is patience.
    pub async fn wait_for(
        self: &Arc<Self>,
        indices: &[u64],
        mut reads: Vec<PendingRead>,
    ) -> Result<Vec<Bytes>> {
        let end_of = |nth: usize, read: PendingRead| async move { (nth, read.bytes().await) };
        let mut ends: FuturesUnordered<_> =
            reads.iter().enumerate().map(|(nth, read)| end_of(nth, read.clone())).collect();
        let (mut arrived, mut first) = (vec![None; reads.len()], 0);
        let mut waiting = Waiting::new(self.store.limits.patience);
        poll_fn(|cx| {
            while let Poll::Ready(end) = ends.poll_next_unpin(cx) {
                match end {
                    None => return Poll::Ready(Ok(arrived.drain(..).flatten().collect())),
                    Some((nth, Err(error))) if error.kind() == ErrorKind::Timeout => {
                        reads[nth] = self.start_read(indices[nth])?;
                        ends.push(end_of(nth, reads[nth].clone()));
                    }
                    Some((nth, bytes)) => {
                        arrived[nth] = Some(bytes?);
                        waiting.moved();
                    }
                }
            }
            first += arrived[first..].iter().take_while(|bytes| bytes.is_some()).count();
            waiting.poll(cx, self, indices[first], Some(&reads[first])).map(Err)
        })
        .await
    }
}
