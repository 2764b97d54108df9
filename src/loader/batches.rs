//! An epoch as a stream of batches.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use futures::{Stream, stream::FusedStream};

use super::{epoch::Epoch, reader::Taken};
use crate::{Error, Result, Sample, policy::order::plan::Plan};

/// One epoch's batches, or a stream's. After an error there are no more, and the loader's state stands at the
/// last batch handed over. Dropping this cancels the reads ahead.
#[must_use = "an epoch serves nothing unless it is polled"]
pub struct Batches {
    epoch: Option<Result<Epoch, Error>>,
    filling: Vec<Taken>,
    items: Vec<u64>,
    /// When the batch that is being filled was first asked for.
    asked: Option<Instant>,
    /// The wait for the batch that is being trained on, and when it was handed over.
    step: Option<(Duration, Instant)>,
}

impl Batches {
    pub(super) fn new(epoch: Result<Epoch>) -> Self {
        Self { epoch: Some(epoch), filling: Vec::new(), items: Vec::new(), asked: None, step: None }
    }

    /// The last batch's samples, by their places in the subset or among all of a mixture's.
    #[doc(hidden)]
    pub fn items(&self) -> &[u64] {
        &self.items
    }

    /// The samples that are likely to be in the next batch, as far as they have arrived.
    #[doc(hidden)]
    pub fn upcoming(&self) -> Vec<Sample> {
        let Some(Ok(Epoch { reader, setup, .. })) = &self.epoch else { return Vec::new() };
        let payloads = reader.upcoming(setup.batch_size);
        payloads
            .filter_map(|(id, payload)| setup.sources.sample(id, payload.clone()).ok())
            .collect()
    }

    /// The next batch, or `None` at the end of the epoch. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Option<Result<Vec<Sample>>> {
        futures::StreamExt::next(self).await
    }

    /// Ends the step under way, and says when.
    fn end_step(&mut self) -> Instant {
        let now = Instant::now();
        if let (Some((wait, got)), Some(Ok(epoch))) = (self.step.take(), &self.epoch) {
            epoch.stepped(wait, now - got);
        }
        now
    }

    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Sample>>> {
        let epoch = match &mut self.epoch {
            None => return Poll::Ready(Ok(Vec::new())),
            Some(epoch) => epoch.as_mut().map_err(|error| error.clone())?,
        };
        while let room @ 1.. = epoch.setup.batch_size - self.filling.len() {
            let items = || self.filling.iter().map(|taken| taken.item).collect();
            let Some(taken) = ready!(epoch.reader.poll_take(cx, room, items))? else {
                break;
            };
            self.filling.push(taken);
        }
        let (sources, order) = (&epoch.setup.sources, epoch.reader.order());
        if !sources.is_a_mix() {
            let indices = self.filling.iter().flat_map(|it| &it.payloads).map(|(it, _)| it.index);
            sources.fetchers[0].manifest.preload(&Vec::from_iter(indices));
        }
        let batch = self.filling.iter_mut().map(|Taken { turn, item, size, payloads, .. }| {
            let (id, payload) =
                payloads.pop().unwrap_or_else(|| (sources.items.first(*item), Default::default()));
            let sample = sources.sample(id, payload)?;
            *size = sample.size();
            let instead_of = turn.stand_in.map(|_| sources.key(order.item(turn.position)));
            Ok(Sample { instead_of, ..sample })
        });
        let batch = batch.collect::<Result<_>>()?;
        epoch.commit(&self.filling)?;
        self.items.clear();
        self.items.extend(self.filling.drain(..).map(|taken| taken.item));
        Poll::Ready(Ok(batch))
    }
}

impl Stream for Batches {
    type Item = Result<Vec<Sample>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let asked = self.asked.unwrap_or_else(|| self.end_step());
        self.asked = Some(asked);
        let batch = ready!(self.poll_batch(cx));
        if batch.as_ref().is_ok_and(|batch| !batch.is_empty()) {
            let got = Instant::now();
            (self.asked, self.step) = (None, Some((got - asked, got)));
            return Poll::Ready(Some(batch));
        }
        (self.epoch, self.filling) = (None, Vec::new());
        Poll::Ready(batch.err().map(Err))
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        self.end_step();
    }
}

impl FusedStream for Batches {
    fn is_terminated(&self) -> bool {
        self.epoch.is_none()
    }
}
