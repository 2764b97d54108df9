//! What this process has seen of a store, so that a save need not ask, and what it has saved there.

use std::{collections::BTreeSet, num::NonZeroUsize};

use lru::LruCache;

use super::{
    index::Index,
    scan::{Commit, NameState, StoreScan},
};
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

struct OwnSave {
    order: u64,
    world_size: u64,
    /// Once it has been seen as the checkpoint of its name.
    commit: Option<Box<Commit>>,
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

    pub fn learn(&mut self, index: &Index) {
        for (name, bound) in index.names.iter().filter_map(|name| Some((name, index.bound(name)?)))
        {
            self.newest = self.newest.max(bound);
            self.remember(name);
        }
    }

    pub fn learn_from(&mut self, scan: &StoreScan) {
        for named in scan.names.values() {
            self.learn_of(named);
        }
    }

    pub fn learn_of(&mut self, named: &NameState) {
        let Some(commit) = named.current() else { return };
        self.newest = self.newest.max(commit.order);
        self.remember(&named.name);
        let own = self.own.peek_mut(&(named.name.clone(), commit.attempt.clone()));
        if let Some(own) = own.filter(|_| commit.summary.is_ok()) {
            own.commit = Some(commit.clone().into());
        }
    }

    pub fn seen_committed(&self, name: &str, attempt: &str) -> Option<Commit> {
        self.own.peek(&(name.to_owned(), attempt.to_owned()))?.commit.as_deref().cloned()
    }

    /// The names of the last few saves with several writers before this one that were not seen committed.
    pub fn unconfirmed_before(&self, head: &Head) -> Vec<String> {
        let order = self.own(&head.name, &head.attempt);
        let earlier =
            self.own.iter().filter(|(_, own)| Some(own.order) < order).take(OVERTAKEN as usize);
        let unconfirmed = earlier.filter(|(_, own)| own.world_size > 1 && own.commit.is_none());
        unconfirmed.map(|((name, _), _)| name.clone()).collect()
    }

    /// The names that this program has saved in the series of one of its saves since. They are none
    /// if it takes `count` of them to matter and there are fewer, and else those likeliest to be committed.
    pub fn later_names(&self, name: &str, attempt: &str, count: u64) -> BTreeSet<String> {
        let (Some(order), series) = (self.own(name, attempt), pattern(name)) else {
            return BTreeSet::new();
        };
        let later =
            self.own.iter().filter(|((name, _), own)| own.order > order && pattern(name) == series);
        let later: Vec<_> = later.map(|((name, _), own)| (name, own.commit.is_some())).collect();
        let count = if later.len() as u64 >= count { count as usize } else { 0 };
        let committed = later.iter().filter(|(_, is_committed)| *is_committed).take(count);
        let newest = later.iter().take(if count > 0 { count + OVERTAKEN as usize } else { 0 });
        let overwrites = later.iter().filter(|(other, _)| *other == name).take(1);
        committed.chain(newest).chain(overwrites).map(|(name, _)| (*name).clone()).collect()
    }

    pub fn add_own(&mut self, head: &Head) {
        let own = OwnSave { order: head.order, world_size: head.world_size, commit: None };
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
