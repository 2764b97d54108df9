//! How an order is dealt to the ranks.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::progress::EpochProgress;

/// What happens to the items that do not divide evenly among the ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Tail {
    /// Ranks that are one short start again from the top of the order.
    Pad,
    /// Every rank is cut to the same whole number of batches of this size.
    Drop(u64),
    /// Some ranks serve one item fewer.
    Keep,
}

/// The places of the order that are still to be dealt: all of them, unless the epoch was begun on
/// another world size.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Remainder {
    /// Single places: first the `late` ones and then the others, each in rising order.
    pub head: Vec<u64>,
    /// How many of them had been overtaken. The ranks that they are dealt to owe them.
    #[serde(default)]
    pub late: u64,
    /// And every place from this one on.
    pub from: u64,
    /// Under a partition, the number of nodes that the epoch was begun on and its order is for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<NonZeroU64>,
}

impl Remainder {
    pub fn is_whole(&self) -> bool {
        self.from == 0
    }

    pub fn fits(&self, items: u64) -> bool {
        let Some((late, others)) = self.head.split_at_checked(self.late as usize) else {
            return false;
        };
        self.from <= items
            && [late, others].iter().all(|places| places.is_sorted_by(|a, b| a < b))
            && late.iter().all(|place| others.binary_search(place).is_err())
            && self.head.iter().all(|&place| place < self.from)
    }

    /// Where a rank stands before it has served any of this.
    pub fn start(&self, items: u64, share: Share) -> EpochProgress {
        let dealt = self.late.saturating_sub(share.rank).div_ceil(share.world_size);
        let owed = dealt.min(share.len(items, self));
        EpochProgress { cursor: owed, late: (0..owed).collect(), ..EpochProgress::default() }
    }

    pub(super) fn len(&self, items: u64) -> u64 {
        self.head.len() as u64 + items - self.from
    }

    pub(super) fn place(&self, nth: u64) -> u64 {
        match nth.checked_sub(self.head.len() as u64) {
            None => self.head[nth as usize],
            Some(beyond) => self.from + beyond,
        }
    }

    /// What remains once each rank, in order, has got as far as `ranks` says. Padding is not owed.
    pub fn after(&self, items: u64, ranks: &[&EpochProgress]) -> Self {
        let (world, total) = (ranks.len() as u64, self.len(items));
        let furthest = ranks.iter().map(|progress| progress.cursor).max().unwrap_or(0);
        let (mut late, mut others) = (Vec::new(), Vec::new());
        for (rank, progress) in (0..).zip(ranks) {
            let place = |position: u64| {
                Some(position * world + rank).filter(|&nth| nth < total).map(|nth| self.place(nth))
            };
            late.extend(progress.late.iter().copied().filter_map(place));
            others.extend((progress.cursor..furthest).filter_map(place));
        }
        let dealt = (furthest * world).min(total);
        let head_len = self.head.len() as u64;
        others.extend((dealt..head_len).map(|nth| self.place(nth)));
        late.sort_unstable();
        others.sort_unstable();
        Self {
            late: late.len() as u64,
            head: [late, others].concat(),
            from: self.from + dealt.saturating_sub(head_len),
            nodes: self.nodes,
        }
    }
}

/// One rank's part of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Share {
    pub rank: u64,
    pub world_size: u64,
    pub tail: Tail,
}

impl Share {
    /// How many samples this rank serves of `items`, of which `rest` are still to be dealt.
    pub fn len(&self, items: u64, rest: &Remainder) -> u64 {
        let total = rest.len(items);
        match self.tail {
            Tail::Pad => total.div_ceil(self.world_size),
            Tail::Drop(batch) => total / self.world_size / batch * batch,
            Tail::Keep => total.saturating_sub(self.rank).div_ceil(self.world_size),
        }
    }
}
