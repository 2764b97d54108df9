//! A node's share of a dataset. While one is in force, other nodes' samples are guests: they are
//! served, but take none of the room that the share needs.

use std::sync::{Arc, OnceLock, Weak};

use super::Fetcher;
use crate::{disk::View, policy::order::partition::NodeAssignment, sys::Lock};

pub(crate) struct NodeShare {
    members: Members,
    /// Whether guests from before were evicted, once the share has run out of room.
    cleared: OnceLock<bool>,
}

enum Members {
    All {
        shares: NodeAssignment,
        node: u64,
    },
    /// Each index of a subset, in rising order, and whether it is a guest.
    Subset(Vec<(u64, bool)>),
}

impl NodeShare {
    /// `shares` are of the places in `subset`, if there is one.
    pub fn new(shares: NodeAssignment, node: u64, subset: Option<&[u64]>) -> Arc<Self> {
        let members = match subset {
            None => Members::All { shares, node },
            Some(subset) => {
                let mut members: Vec<_> =
                    (0..).zip(subset).map(|(item, &at)| (at, shares.of(item) != node)).collect();
                members.sort_unstable();
                members.dedup_by_key(|(index, _)| *index);
                Members::Subset(members)
            }
        };
        Arc::new(Self { members, cleared: OnceLock::new() })
    }

    pub fn has(&self, index: u64) -> bool {
        self.is_guest(index) == Some(false)
    }

    pub fn has_evicted(&self) -> bool {
        self.cleared.get() == Some(&true)
    }

    /// `None` for a sample outside the subset, which another loader may want kept.
    fn is_guest(&self, index: u64) -> Option<bool> {
        match &self.members {
            Members::All { shares, node } => Some(shares.of(index) != *node),
            Members::Subset(members) => {
                let found = members.binary_search_by_key(&index, |&(index, _)| index);
                found.ok().map(|at| members[at].1)
            }
        }
    }
}

impl Fetcher {
    /// Puts a share in force until it is dropped.
    pub fn use_share(&self, share: &Arc<NodeShare>) {
        let mut shares = self.shares.locked();
        shares.retain(|share| share.strong_count() > 0);
        shares.push(Arc::downgrade(share));
    }

    pub(super) fn is_guest(&self, index: u64) -> bool {
        is_guest_of_all(&self.active_shares(), index)
    }

    /// Evicts the guests that indexing or another job left, the first time that a share runs out of
    /// room: a dataset in use would keep them for good. Says whether to ask for room again.
    pub(super) fn evict_guests(&self, view: &View, index: u64) -> bool {
        let shares = self.active_shares();
        let Some(share) = shares.iter().find(|share| share.has(index)) else { return false };
        let was_cleared = share.cleared.get().is_some();
        share.cleared.get_or_init(|| view.evict_where(|index| is_guest_of_all(&shares, index)));
        !was_cleared
    }

    fn active_shares(&self) -> Vec<Arc<NodeShare>> {
        self.shares.locked().iter().filter_map(Weak::upgrade).collect()
    }
}

fn is_guest_of_all(shares: &[Arc<NodeShare>], index: u64) -> bool {
    shares.iter().filter_map(|share| share.is_guest(index)).min() == Some(true)
}
