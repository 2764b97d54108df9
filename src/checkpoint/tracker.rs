//! What this process has seen of a store, so that a save need not ask, and what it has saved there.

use std::{collections::BTreeSet, num::NonZeroUsize};

use lru::LruCache;

use super::scan::{Commit, StoreScan};
use crate::{format::stored::checkpoint::Head, policy::retention::pattern};

/// A save of a name that has been forgotten is refused later, by its upload.
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(65_536).unwrap();

/// A save that this many more than `keep` have overtaken is taken for one that a rank gave up.
const OVERTAKEN: u64 = 4;

pub(super) struct SaveTracker {
    keep: Option<u64>,
    /// The newest order in the store, and the newest by this node's clock.
    pub newest: u64,
    pub newest_here: u64,
    /// How far the store's clock was last found to be ahead, in microseconds.
    pub offset: i64,
    /// Names that are or may be committed.
    names: LruCache<String, ()>,
    /// This program's saves by name and attempt, each with its order on this node.
    own: LruCache<(String, String), OwnSave>,
}

#[derive(Clone, Copy)]
struct OwnSave {
    order: u64,
    world_size: u64,
}

impl SaveTracker {
    pub fn new(keep: Option<u64>) -> Self {
        let (names, own) = (LruCache::sparse(REMEMBERED), LruCache::sparse(REMEMBERED));
        Self { keep, newest: 0, newest_here: 0, offset: 0, names, own }
    }

    /// Says whether it was known before.
    pub fn remember(&mut self, name: &str) -> bool {
        self.names.put(name.to_owned(), ()).is_some()
    }

    pub fn add_own(&mut self, head: &Head) {
        let own = OwnSave { order: head.order, world_size: head.world_size };
        self.own.put((head.name.clone(), head.attempt.clone()), own);
    }

    /// The order on this node of a save of this program's.
    pub fn own(&self, name: &str, attempt: &str) -> Option<u64> {
        self.own.peek(&(name.to_owned(), attempt.to_owned())).map(|own| own.order)
    }

    pub fn own_patterns(&self) -> BTreeSet<String> {
        self.own.iter().map(|((name, _), _)| pattern(name)).collect()
    }

    /// Whether other ranks may still be sending their parts of a save of this program's.
    pub fn is_under_way(&self, scan: &StoreScan, name: &str, attempt: &str, keep: u64) -> bool {
        let newest = self.own.iter().next().map(|(_, own)| own.world_size);
        let own = self.own.peek(&(name.to_owned(), attempt.to_owned()));
        own.is_some_and(|own| own.world_size > 1 && newest == Some(own.world_size))
            && self.saves_since(scan, name, attempt) < keep.saturating_add(OVERTAKEN)
    }

    /// How many saves in its series this program made after this one, up to the last that is current.
    fn saves_since(&self, scan: &StoreScan, name: &str, attempt: &str) -> u64 {
        let is_current = |name, attempt| scan.current(name).is_some_and(|it| it.attempt == attempt);
        let (order, series) = (self.own(name, attempt), pattern(name));
        let later = self.own.iter().take_while(|(_, own)| Some(own.order) > order);
        let later = later.map(|(save, _)| save).filter(|(name, _)| pattern(name) == series);
        later.skip_while(|(name, attempt)| !is_current(name, attempt.as_str())).count() as u64
    }

    /// How many later saves of this program's are current in the series of one of its saves.
    pub fn successors(&self, scan: &StoreScan, name: &str, attempt: &str) -> u64 {
        let Some(order) = self.own(name, attempt) else { return 0 };
        let later = scan.names.values().filter(|named| {
            pattern(&named.name) == pattern(name)
                && named.current().and_then(|it| self.own(&named.name, &it.attempt)) > Some(order)
        });
        later.count() as u64
    }

    /// Whether this program has itself asked for one of its saves to go: by a later overwrite that
    /// is committed, or by `keep`.
    pub fn has_replaced(&self, scan: &StoreScan, name: &str, attempt: &str) -> bool {
        let Some(order) = self.own(name, attempt) else { return false };
        let current = scan.current(name).and_then(Commit::head);
        current.is_some_and(|head| head.overwrite && self.own(name, &head.attempt) > Some(order))
            || self.keep.is_some_and(|keep| self.successors(scan, name, attempt) >= keep)
    }
}
