//! A node's share of a dataset. While one is in force, other nodes' samples are guests: they are
//! served, but take none of the room that the share needs.

use std::sync::{Arc, OnceLock, Weak};

use super::Fetcher;
use crate::{disk::View, policy::order::partition::Homes, sys::Lock};

pub(crate) struct Home {
    members: Members,
    /// Whether guests from before were evicted, once the share has run out of room.
    cleared: OnceLock<bool>,
}

enum Members {
    All {
        homes: Homes,
        node: u64,
    },
    /// Each index of a subset, in rising order, and whether it is a guest.
    Subset(Vec<(u64, bool)>),
}

impl Home {
    /// `homes` are of the places in `subset`, if there is one.
    pub fn new(homes: Homes, node: u64, subset: Option<&[u64]>) -> Arc<Self> {
        let members = match subset {
            None => Members::All { homes, node },
            Some(subset) => {
                let mut members: Vec<_> =
                    (0..).zip(subset).map(|(item, &at)| (at, homes.of(item) != node)).collect();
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
            Members::All { homes, node } => Some(homes.of(index) != *node),
            Members::Subset(members) => {
                let found = members.binary_search_by_key(&index, |&(index, _)| index);
                found.ok().map(|at| members[at].1)
            }
        }
    }
}

impl Fetcher {
    /// Puts a share in force until it is dropped.
    pub fn settle_in(&self, home: &Arc<Home>) {
        let mut homes = self.homes.locked();
        homes.retain(|home| home.strong_count() > 0);
        homes.push(Arc::downgrade(home));
    }

    pub(super) fn is_guest(&self, index: u64) -> bool {
        is_guest_of_all(&self.homes_in_force(), index)
    }

    /// Evicts the guests that indexing or another job left, the first time that a share runs out of
    /// room: a dataset in use would keep them for good. Says whether to ask for room again.
    pub(super) fn make_room_at_home(&self, view: &View, index: u64) -> bool {
        let homes = self.homes_in_force();
        let Some(home) = homes.iter().find(|home| home.has(index)) else { return false };
        let was_cleared = home.cleared.get().is_some();
        home.cleared.get_or_init(|| view.evict_where(|index| is_guest_of_all(&homes, index)));
        !was_cleared
    }

    fn homes_in_force(&self) -> Vec<Arc<Home>> {
        self.homes.locked().iter().filter_map(Weak::upgrade).collect()
    }
}

fn is_guest_of_all(homes: &[Arc<Home>], index: u64) -> bool {
    homes.iter().filter_map(|home| home.is_guest(index)).min() == Some(true)
}
