//! An epoch as a stream of item numbers, for a sampler whose workers read the samples themselves.

use std::{
    collections::VecDeque,
    task::{Context, Poll, ready},
};

use super::{
    epoch::{Epoch, superseded},
    hand_over::HandOver,
    lead::Drawing,
    reader::Taken,
};
use crate::{
    Error, LoaderState, Result,
    policy::order::{plan::Plan, progress::Turn},
    sys::Lock,
};

/// How far behind the sampler a consumer's state can be asked for.
const MAX_BEHIND: usize = 1 << 18;
/// Without a batch size, a stand-in repeats none of this many of the latest samples.
const ASSUMED_BATCH: u64 = 4096;

/// Where a loader would wait, the index is yielded all the same and its reader waits: a data
/// loader asks for indices before it hands over a finished batch, so waiting here would stall that.
pub struct Indices {
    epoch: Option<Epoch>,
    len: u64,
    /// The state before the oldest of `turns`.
    before: LoaderState,
    turns: VecDeque<(Turn, u64)>,
    /// The last state that was asked for, from which the next is usually a batch away.
    latest: LoaderState,
    yielded: u64,
    hand_over: HandOver,
    /// The item that ends a batch, while that is being handed over.
    last_of_batch: Option<Taken>,
}

impl Indices {
    pub(super) fn new(epoch: Epoch) -> Self {
        let state = epoch.record.locked().state.clone();
        Self {
            len: epoch.reader.order().len(),
            epoch: Some(epoch),
            before: state.clone(),
            latest: state,
            turns: VecDeque::new(),
            yielded: 0,
            hand_over: HandOver::default(),
            last_of_batch: None,
        }
    }

    /// The next item, or `None` at the end of the epoch.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<u64>>> {
        let epoch = self.epoch.as_mut().ok_or_else(superseded)?;
        let setup = &epoch.setup;
        let (room, in_batch) = match setup.batch_size as u64 {
            1 => (1, ASSUMED_BATCH.min(self.yielded / 2)),
            size => (size - self.yielded % size, self.yielded % size),
        };
        let items =
            || self.turns.iter().rev().take(in_batch as usize).map(|&(_, item)| item).collect();
        let taken = match self.last_of_batch.take() {
            Some(taken) => taken,
            None => {
                let Some(taken) = ready!(epoch.reader.poll_take(cx, room as usize, items))? else {
                    return Poll::Ready(Ok(None));
                };
                self.hand_over.add(&taken.payloads);
                taken
            }
        };
        let Drawing { batch, ahead, .. } = epoch.reader.lead.drawing;
        let is_last = self.before.served() + self.turns.len() as u64 + 1 >= self.len;
        // A loader with no workers draws nothing ahead, and a claim does not hold up its own process.
        let (fetchers, may_go_on) = (&setup.sources.fetchers, ahead > batch && !is_last);
        if (is_last || (self.yielded + 1).is_multiple_of(batch))
            && self
                .hand_over
                .poll_batch(cx, fetchers, (self.yielded, ahead), may_go_on)
                .is_pending()
        {
            self.last_of_batch = Some(taken);
            return Poll::Pending;
        }
        epoch.commit(std::slice::from_ref(&taken))?;
        if self.turns.len() == MAX_BEHIND
            && let Some((turn, _)) = self.turns.pop_front()
        {
            self.before.advance(turn);
        }
        self.turns.push_back((taken.turn, taken.item));
        self.yielded += 1;
        Poll::Ready(Ok(Some(taken.item)))
    }

    /// After `poll_next` had nothing: the time until the next call is not spent waiting.
    pub fn stop_waiting(&mut self) {
        self.epoch.iter_mut().for_each(|epoch| epoch.reader.stop_waiting());
    }

    /// Cancels the reads ahead, and yields nothing more.
    pub fn stop(&mut self) {
        (self.epoch, self.hand_over, self.last_of_batch) = Default::default();
    }

    /// The state when the first `consumed` of the items that this has yielded had been trained on,
    /// and whether that is the end of the epoch.
    pub fn state_at(&mut self, consumed: u64) -> Result<(LoaderState, bool)> {
        self.epoch.iter().for_each(|epoch| epoch.record.locked().flush_for_a_state());
        // Steps times the batch size overshoots at a last batch that is short.
        let all_yielded = self.before.served() + self.turns.len() as u64 == self.len;
        let consumed = if all_yielded { consumed.min(self.yielded) } else { consumed };
        let forgotten = self.yielded - self.turns.len() as u64;
        if !(forgotten..=self.yielded).contains(&consumed) {
            return Err(Error::invalid(format_args!(
                "consumed is {consumed}, but must be from {forgotten} to {}, the samples drawn since this pass over the sampler began",
                self.yielded
            )));
        }
        let (first, wanted) = (self.before.served(), self.before.served() + consumed - forgotten);
        if !(first..=wanted).contains(&self.latest.served()) {
            self.latest = self.before.clone();
        }
        for &(turn, _) in
            self.turns.range((self.latest.served() - first) as usize..(wanted - first) as usize)
        {
            self.latest.advance(turn);
        }
        Ok((self.latest.clone(), wanted == self.len))
    }
}
