//! A node's share of a dataset. While one is in force, other nodes' samples are foreign: they are
//! served, but take none of the room that the share needs.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::{disk::View, policy::order::partition::NodeAssignment, sys::Lock};

pub(crate) struct NodeShare {
    members: ShareMembers,
    /// Whether foreign samples from before were evicted, once the share has run out of room.
    cleared: OnceLock<bool>,
}

enum ShareMembers {
    All {
        shares: NodeAssignment,
        node: u64,
    },
    /// Each index of a subset, in rising order, and whether it is foreign.
    Subset(Vec<(u64, bool)>),
}

impl NodeShare {
    /// Of a whole dataset.
    pub fn new(shares: NodeAssignment, node: u64) -> Arc<Self> {
        Arc::new(Self { members: ShareMembers::All { shares, node }, cleared: OnceLock::new() })
    }

    /// Of these samples, each with whether it is foreign. One that is there both ways is not.
    pub fn of_subset(mut members: Vec<(u64, bool)>) -> Arc<Self> {
        members.sort_unstable();
        members.dedup_by_key(|(index, _)| *index);
        Arc::new(Self { members: ShareMembers::Subset(members), cleared: OnceLock::new() })
    }

    pub fn has(&self, index: u64) -> bool {
        self.is_foreign(index) == Some(false)
    }

    pub fn has_evicted(&self) -> bool {
        self.cleared.get() == Some(&true)
    }

    /// `None` for a sample outside the subset, which another loader may want kept.
    fn is_foreign(&self, index: u64) -> Option<bool> {
        match &self.members {
            ShareMembers::All { shares, node } => Some(shares.of(index) != *node),
            ShareMembers::Subset(members) => {
                let found = members.binary_search_by_key(&index, |&(index, _)| index);
                found.ok().map(|at| members[at].1)
            }
        }
    }
}

/// The shares that are in force for a dataset.
#[derive(Default)]
pub(crate) struct ActiveShares(Mutex<Vec<Weak<NodeShare>>>);

impl ActiveShares {
    /// Puts a share in force until it is dropped.
    pub fn add(&self, share: &Arc<NodeShare>) {
        let mut shares = self.0.locked();
        shares.retain(|share| share.strong_count() > 0);
        shares.push(Arc::downgrade(share));
    }

    pub(super) fn is_own(&self, index: u64) -> bool {
        self.all().iter().any(|share| share.has(index))
    }

    pub(super) fn is_foreign(&self, index: u64) -> bool {
        is_foreign_to_all(&self.all(), index)
    }

    /// Evicts the foreign samples that indexing or another job left, the first time that a share runs
    /// out of room: a dataset in use would keep them for good. Says whether to ask for room again.
    pub(super) fn evict_foreign(&self, view: &View, index: u64) -> bool {
        let shares = self.all();
        let Some(share) = shares.iter().find(|share| share.has(index)) else { return false };
        let was_cleared = share.cleared.get().is_some();
        share.cleared.get_or_init(|| view.evict_where(|index| is_foreign_to_all(&shares, index)));
        !was_cleared
    }

    fn all(&self) -> Vec<Arc<NodeShare>> {
        self.0.locked().iter().filter_map(Weak::upgrade).collect()
    }
}

fn is_foreign_to_all(shares: &[Arc<NodeShare>], index: u64) -> bool {
    shares.iter().filter_map(|share| share.is_foreign(index)).min() == Some(true)
}
