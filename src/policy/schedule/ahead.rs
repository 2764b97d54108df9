//! What is read ahead beyond the end of an epoch.
//!
//! In a large job a rank's epoch is far shorter than its window: at 2,048 ranks, ImageNet's is 626
//! samples. Reading only the next epoch would leave a late sample a second to arrive in.

use std::collections::{BTreeMap, VecDeque};

use super::Window;
use crate::policy::order::plan::{Plan, SampleId};

/// Each costs a plan to draw and go through in every epoch, which would tell in tiny epochs.
const MAX_EPOCHS: u64 = 8;

/// How many more epochs of `len` samples to read into, for a rank that has `planned` so many, this
/// epoch's included, in a run that was `declared` to have so many in all.
///
/// It is no more than have been begun: early on, what is missing is mostly about to be brought by
/// the node's other ranks, and a short run would read much in vain.
pub(crate) fn epochs(len: u64, planned: u64, declared: Option<u64>) -> u64 {
    whole(planned, len).clamp(1, MAX_EPOCHS).min(to_come(len, planned, declared))
}

/// How many more epochs such a run may have.
pub(crate) fn to_come(len: u64, planned: u64, declared: Option<u64>) -> u64 {
    declared.map_or(u64::MAX, |declared| whole(declared.saturating_sub(planned), len))
}

/// After a change of world size the counts are off by the padding, hence the rounding.
fn whole(samples: u64, len: u64) -> u64 {
    samples.saturating_add(len / 2) / len.max(1)
}

/// The coming epochs' plans, and how much of them has been asked for.
pub(crate) struct ReadAhead<P> {
    plans: VecDeque<(u64, P)>,
    /// In the first plan.
    position: u64,
    asked: Window,
}

impl<P: Plan> ReadAhead<P> {
    pub fn new(plans: impl IntoIterator<Item = (u64, P)>) -> Self {
        Self { plans: plans.into_iter().collect(), position: 0, asked: Window::default() }
    }

    /// How many have been asked for.
    pub fn items(&self) -> u64 {
        self.asked.samples
    }

    /// The next item to read, with its epoch and plan, if that keeps all so far within `room`.
    pub fn admit(
        &mut self,
        room: Window,
        size_of: impl Fn(SampleId) -> u64,
    ) -> Option<(u64, &P, u64)> {
        while self.plans.front()?.1.len() == self.position {
            self.plans.pop_front();
            self.position = 0;
        }
        let (epoch, plan) = self.plans.front().filter(|_| self.asked.samples < room.samples)?;
        let item = plan.item(self.position);
        let bytes = plan.samples(item).map(size_of).fold(self.asked.bytes, u64::saturating_add);
        (bytes <= room.bytes).then(|| {
            self.asked = Window { samples: self.asked.samples + 1, bytes };
            self.position += 1;
            (*epoch, plan, item)
        })
    }
}

/// Reads that were started for `epoch` and those after it, and are carried into them.
pub(crate) struct Carried<R> {
    epoch: u64,
    /// Each with the first epoch that wants it.
    reads: BTreeMap<SampleId, (u64, R)>,
    /// Its epoch has begun, and starts its own reads from now on.
    closed: bool,
}

impl<R> Carried<R> {
    pub fn new(epoch: u64) -> Self {
        Self { epoch, reads: BTreeMap::new(), closed: false }
    }

    /// Keeps the reads for `epoch`, which has begun, and returns those for later ones.
    pub fn begin(&mut self, epoch: u64) -> Self {
        let reads = std::mem::take(&mut self.reads).into_iter().filter(|_| epoch == self.epoch);
        let (own, later) = reads.partition(|(_, (first, _))| *first == epoch);
        (self.reads, self.closed) = (own, true);
        Self { reads: later, ..Self::new(epoch.wrapping_add(1)) }
    }

    pub fn wants(&self, sample: SampleId) -> bool {
        !self.closed && !self.reads.contains_key(&sample)
    }

    #[cfg(test)]
    pub fn has(&self, sample: SampleId, epoch: u64) -> bool {
        self.reads.get(&sample).is_some_and(|(first, _)| *first == epoch)
    }

    pub fn add(&mut self, sample: SampleId, epoch: u64, read: R) {
        self.reads.entry(sample).or_insert((epoch, read));
    }

    pub fn take(&mut self, sample: SampleId) -> Option<R> {
        self.reads.remove(&sample).map(|(_, read)| read)
    }
}
