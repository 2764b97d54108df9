//! What pruning and overwriting have deleted from a store. It tells a checkpoint that was put back
//! from one that is due for pruning, and tells a late rank that the other parts are gone.
//!
//! A pruner writes a new object with all that it has read and its own entries, and then deletes
//! those that it has read. So pruners that run at once lose nothing of each other's.

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::{
    layout::{self, HORIZON},
    scan::{self, MAX_RESCANS},
};
use crate::{
    Error, Result,
    format::stored::checkpoint::{self, Head, RECORDS, Summary, digest},
    source::new_mark,
    store::Uploader,
};

/// Older entries are forgotten.
const MAX_ENTRIES: usize = 65_536;
const LARGEST: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct HistoryLine {
    pruned: Vec<String>,
}

#[derive(Default)]
pub(super) struct History {
    /// Oldest first.
    entries: IndexSet<String>,
    /// The objects that they came from.
    keys: Vec<String>,
    horizon: u64,
    floor: u64,
}

/// The entry of a checkpoint that was committed.
pub(super) fn committed(head: &Head) -> String {
    digest(&[&head.name, &head.attempt, &head.writer])
}

/// The entry of an attempt that some of its ranks never finished.
pub(super) fn abandoned(name: &str, attempt: &str) -> String {
    digest(&[name, attempt])
}

/// A generation that is past those of all commits that were pruned.
pub(super) async fn floor(store: &Uploader) -> Result<u64> {
    let objects = store.children(RECORDS).await?.objects;
    let floors =
        objects.iter().filter_map(|it| layout::floor_of(&it.key).or(HORIZON.number_in(&it.key)));
    Ok(floors.max().unwrap_or(0))
}

/// Adds entries whose commits, if they had any, have made way for a later generation.
pub(super) async fn add(store: &Uploader, entries: Vec<String>) -> Result<()> {
    if entries.is_empty() {
        return Ok(());
    }
    History::read(store).await?.write(store, entries, 0).await
}

impl History {
    pub async fn read(store: &Uploader) -> Result<Self> {
        'again: for _ in 0..MAX_RESCANS {
            let mut history = Self::default();
            for object in store.children(RECORDS).await?.objects {
                history.horizon = history.horizon.max(HORIZON.number_in(&object.key).unwrap_or(0));
                let Some(floor) = layout::floor_of(&object.key) else { continue };
                let key = format!("{RECORDS}/{}", object.key);
                let range = (object.size > LARGEST).then_some(0..LARGEST);
                let Some(bytes) = store.get(&key, range).await? else { continue 'again };
                let line = checkpoint::unseal::<HistoryLine>(&bytes).map_err(|error| {
                    let cause = format_args!("{error}; delete it, though checkpoints that were put back are then pruned again");
                    scan::bad_record(&key, &Error::new(error.kind(), cause))
                })?;
                history.entries.extend(line.pruned);
                history.floor = history.floor.max(floor);
                history.keys.push(key);
            }
            return Ok(history);
        }
        Err(scan::changes_too_fast(store))
    }

    /// Damage stops pruning, but no save.
    pub async fn read_unless_damaged(store: &Uploader) -> Result<Self> {
        scan::unless_damaged(Self::read(store).await)
    }

    pub fn has_committed(&self, head: &Head) -> bool {
        self.entries.contains(&committed(head))
    }

    pub fn has_pruned(&self, record: &Summary) -> bool {
        self.has_committed(&record.head)
            || (record.version == 1 && record.files > 0 && record.head.order < self.horizon)
    }

    pub fn has_abandoned(&self, name: &str, attempt: &str) -> bool {
        self.entries.contains(&abandoned(name, attempt))
    }

    /// Adds these entries in the store. `generation` is the highest of their commits'.
    pub async fn write(
        mut self,
        store: &Uploader,
        entries: Vec<String>,
        generation: u64,
    ) -> Result<()> {
        let before = self.entries.len();
        self.entries.extend(entries);
        if self.entries.len() == before {
            return Ok(());
        }
        let pruned = self.entries.drain(self.entries.len().saturating_sub(MAX_ENTRIES)..).collect();
        let key = layout::history(self.floor.max(generation.saturating_add(1)), &new_mark());
        store.put(&key, checkpoint::seal(&HistoryLine { pruned }).into()).await?;
        store.delete(&self.keys).await
    }
}
