//! Says how new each name's checkpoint may be, so that the newest is found without reading all.
//!
//! An entry is an empty object that is written before its commit. It proves nothing: only records
//! say what is committed, and a name without an entry is always looked up.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    layout::{self, Attempt, BEGUN, PART},
    scan::{self, MAX_IN_FLIGHT, NameState},
};
use crate::{ErrorKind, Result, format::stored::checkpoint::Head, store::Uploader};

pub(super) struct Index {
    /// The orders of each name's entries.
    entries: BTreeMap<String, BTreeSet<u64>>,
    /// The store's folders.
    pub names: BTreeSet<String>,
}

impl Index {
    /// The entries come first, so one whose name has no folder is of a checkpoint that is gone.
    pub async fn read(store: &Uploader) -> Result<Self> {
        let mut entries = BTreeMap::<String, BTreeSet<u64>>::new();
        for object in store.children(&layout::index()).await?.objects {
            if let Some((name, order)) = layout::in_index_entry(&object.key) {
                entries.entry(name.to_owned()).or_default().insert(order);
            }
        }
        Ok(Self { entries, names: scan::names(store).await?.into_iter().collect() })
    }

    /// The highest order that a commit of this name may have, if the index knows.
    pub fn bound(&self, name: &str) -> Option<u64> {
        self.entries.get(name)?.last().copied()
    }
}

/// In a store that users share, the index may be another's. A name can do without an entry, but not
/// with a stale one.
pub(super) async fn add(store: &Uploader, name: &str, order: u64) -> Result<()> {
    match store.put(&layout::index_entry(name, order), "".into()).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Index::read(store).await?.bound(name).map_or(Ok(()), |_| Err(error))
        }
        added => added,
    }
}

/// Enters names that were saved without an index. Copies are left out, since the user may replace
/// them at any time. `here` is the store's digest.
pub(super) async fn add_missing(
    store: &Uploader,
    here: &str,
    missing: Vec<NameState>,
) -> Result<()> {
    let enter = |named: NameState| async move {
        let mut newest = named.current().map(|commit| (commit.order, commit.head().cloned()));
        for id in named.attempts.iter().filter(|_| named.current().is_none()) {
            let attempt = Attempt { name: &named.name, id };
            let found = scan::any_summary(store, attempt, &[BEGUN, PART]).await?;
            let found = found.map(|(order, summary)| (order, Some(summary.head)));
            newest = newest.into_iter().chain(found).max_by_key(|(order, _)| *order);
        }
        let is_original = |head: &Head| !head.is_a_copy(&named.name, here);
        match newest.filter(|(_, head)| head.as_ref().is_some_and(is_original)) {
            Some((order, _)) => add(store, &named.name, order).await,
            None => Ok(()),
        }
    };
    stream::iter(missing).map(enter).buffer_unordered(MAX_IN_FLIGHT).boxed().try_collect().await
}

/// Deletes the entries of names that are gone, and all but the highest of the others.
pub(super) async fn tidy(store: &Uploader) -> Result<()> {
    let Index { entries, names } = Index::read(store).await?;
    let idle = entries.iter().flat_map(|(name, orders)| {
        let lower = orders.iter().rev().skip(names.contains(name).into());
        lower.map(|&order| layout::index_entry(name, order))
    });
    match store.delete(&idle.collect::<Vec<_>>()).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        deleted => deleted,
    }
}
