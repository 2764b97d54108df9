//! Puts a batch's samples that are only in memory where a data loader's workers will find them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{FutureExt, future::join_all};

use crate::{
    BoxFuture,
    policy::order::plan::SampleId,
    read::Fetcher,
    sys::{Claim, runtime},
};

/// The kernel goes through all of a file's locks to take one.
const MAX_CLAIMS: usize = 1024;

#[derive(Default)]
pub(super) struct HandOver {
    /// Of this batch. No worker looks before the batch is whole.
    unwritten: Vec<(SampleId, Bytes)>,
    /// The write that is under way, and whether it is behind claims.
    writing: Option<(BoxFuture<'static, ()>, bool)>,
    /// Samples that were written behind claims, each with how many had been yielded by then. A worker
    /// may read one that was on the disk already before it is pinned, and then nobody would end that pin.
    behind: VecDeque<(u64, SampleId)>,
}

impl HandOver {
    pub fn add(&mut self, samples: &[(SampleId, Bytes)]) {
        self.unwritten.extend_from_slice(samples);
    }

    /// Ready when the batch may be given out. With `may_go_on`, that is as soon as its samples are
    /// claimed: other processes then wait for the write, and the training does not. So many samples
    /// have been `yielded`, of which all but the last `ahead` have been read.
    pub fn poll_batch(
        &mut self,
        cx: &mut Context<'_>,
        fetchers: &[Arc<Fetcher>],
        (yielded, ahead): (u64, u64),
        may_go_on: bool,
    ) -> Poll<()> {
        loop {
            if let Some((write, is_claimed)) = &mut self.writing {
                if *is_claimed && may_go_on && self.unwritten.is_empty() {
                    return Poll::Ready(());
                }
                ready!(write.as_mut().poll(cx));
                self.writing = None;
            }
            if self.unwritten.is_empty() {
                return Poll::Ready(());
            }
            let samples = std::mem::take(&mut self.unwritten);
            let claims = may_go_on.then(|| claim_all(fetchers, &samples)).flatten();
            // Twice that, for a loader whose batches overtake each other.
            let read = self.behind.partition_point(|&(at, _)| at + 2 * ahead < yielded);
            let read = self.behind.drain(..read).map(|(_, sample)| sample).collect();
            self.behind
                .extend(samples.iter().filter(|_| claims.is_some()).map(|it| (yielded, it.0)));
            let write = write(fetchers, samples, read);
            self.writing = Some(match claims.zip(runtime().ok()) {
                // It goes on if this is dropped, since the workers have been told of the batch.
                Some((claims, runtime)) => {
                    (runtime.spawn(write.map(|()| drop(claims))).map(drop).boxed(), true)
                }
                None => (write, false),
            });
        }
    }
}

/// `None` unless every other process would wait for each of them.
fn claim_all(fetchers: &[Arc<Fetcher>], samples: &[(SampleId, Bytes)]) -> Option<Vec<Claim>> {
    let claim = |&(SampleId { source, index }, _): &(SampleId, Bytes)| {
        fetchers[source].disk.view().ok()?.claim(index..index + 1).filter(|it| it.is_exclusive)
    };
    (samples.len() <= MAX_CLAIMS).then(|| samples.iter().map(claim).collect())?
}

fn write(
    fetchers: &[Arc<Fetcher>],
    samples: Vec<(SampleId, Bytes)>,
    read: Vec<SampleId>,
) -> BoxFuture<'static, ()> {
    let mut by_source = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (SampleId { source, index }, bytes) in samples {
        by_source.entry(source).or_default().0.push((index, bytes));
    }
    read.iter().for_each(|it| by_source.entry(it.source).or_default().1.push(it.index));
    let writes = (by_source.into_iter())
        .map(|(source, (samples, read))| fetchers[source].clone().hand_over_apart(samples, read));
    join_all(writes).map(drop).boxed()
}
