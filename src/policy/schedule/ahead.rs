//! When the window is topped up, and what is read ahead beyond the end of an epoch.
//!
//! In a large job a rank's epoch is far shorter than its window: at 2,048 ranks, ImageNet's is 626
//! samples. Reading only the next epoch would leave a late sample a second to arrive in.

use std::{collections::VecDeque, time::Duration};

use super::ladder::Window;
use crate::policy::order::rank::RankOrder;

/// Each costs a plan to draw and go through in every epoch, which would tell in tiny epochs.
const MAX_EPOCHS: u64 = 8;

/// How long new reads wait after a sampler has made room for them. They start in a burst, which
/// would take the core from the training's thread just as it hands over a batch. The pause is short
/// beside the time that the `in_window` samples last, even at 100,000 a second.
pub(crate) fn pause_before_top_up(in_window: u64) -> Duration {
    Duration::from_millis((in_window / 256).min(3))
}

/// How many more epochs of `len` samples to read into, for a rank that has `planned` so many, this
/// epoch's included, in a run that was `declared` to have so many in all.
///
/// It is no more than have been begun: early on, what is missing is mostly about to be brought by
/// the node's other ranks, and a short run would read much in vain.
pub(crate) fn epochs(len: u64, planned: u64, declared: Option<u64>) -> u64 {
    // After a change of world size the counts are off by the padding, hence the rounding.
    let whole = |samples: u64| samples.saturating_add(len / 2) / len.max(1);
    let to_come = declared.map_or(MAX_EPOCHS, |declared| whole(declared.saturating_sub(planned)));
    whole(planned).clamp(1, MAX_EPOCHS).min(to_come)
}

/// The coming epochs' plans, and how much of them has been asked for.
#[derive(Debug, Default)]
pub(crate) struct ReadAhead {
    plans: VecDeque<(u64, RankOrder)>,
    /// In the first plan.
    position: u64,
    samples: u64,
    bytes: u64,
}

impl ReadAhead {
    /// For `count` epochs after `epoch`.
    pub fn new(epoch: u64, count: u64, plan: impl Fn(u64) -> RankOrder) -> Self {
        let epochs = (1..=count).map(|further| epoch.wrapping_add(further));
        Self { plans: epochs.map(|epoch| (epoch, plan(epoch))).collect(), ..Self::default() }
    }

    /// The next item to read, and its epoch, if that keeps all so far within `room`.
    pub fn admit(&mut self, room: Window, size_of: impl FnOnce(u64) -> u64) -> Option<(u64, u64)> {
        while self.plans.front()?.1.len() == self.position {
            self.plans.pop_front();
            self.position = 0;
        }
        let (epoch, plan) = self.plans.front().filter(|_| self.samples < room.samples)?;
        let item = plan.item(self.position);
        let bytes = size_of(item).saturating_add(self.bytes);
        (bytes <= room.bytes).then(|| {
            (self.position, self.samples, self.bytes) =
                (self.position + 1, self.samples + 1, bytes);
            (*epoch, item)
        })
    }
}
