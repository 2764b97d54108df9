//! The owner's account of the bundles. Processes make and remove bundles without telling it, so
//! this is only a recent look at the disk.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::dir::BundleDir;
use crate::{
    disk::{BundleStatus, files::footprint, folder::Folder},
    format::stored::bundle::mark::PARTIAL,
    policy::eviction::{Demand, Holding},
};

/// Left free on the disk, for the file system's own records.
pub(crate) const DISK_MARGIN: u64 = 1 << 20;
/// How long a charge that was taken while the owner was silent may go unnoticed.
const FRESH: Duration = Duration::from_secs(1);
/// A bundle that is this near to its charge is not weighed again each time.
const NEARLY_FULL: u64 = 1 << 20;

struct Charged {
    dir: BundleDir,
    bytes: u64,
    staged: bool,
    /// Much of its charge was still to be written.
    growing: bool,
    /// It would not go, and is passed over until the next look.
    stuck: bool,
}

pub(crate) struct Account {
    folder: Arc<Folder>,
    entries: BTreeMap<String, Charged>,
    /// Of the folder that holds them.
    own_bytes: u64,
    looked: Instant,
}

impl Account {
    pub fn open(folder: Arc<Folder>) -> Self {
        let mut account =
            Self { folder, entries: BTreeMap::new(), own_bytes: 0, looked: Instant::now() };
        account.rescan();
        account
    }

    /// Looks at the disk again, and clears away what killed processes left.
    pub fn rescan(&mut self) {
        BundleDir::sweep(&self.folder);
        let Ok(ids) = BundleDir::ids(&self.folder) else { return };
        self.entries.clear();
        for id in ids {
            let dir = BundleDir::of(&self.folder, &id);
            if dir.is_worthless() && dir.evict() {
                continue;
            }
            let (staged, charge) = (dir.is_staged(), dir.charge());
            let (mut bytes, mut growing) = (charge.unwrap_or(0), false);
            // A charge is not fsynced, so after a power cut it may be behind the files.
            if charge.is_none() || staged || dir.has(PARTIAL) {
                let weight = dir.weigh();
                bytes = bytes.max(weight.footprint);
                growing = bytes > weight.written + NEARLY_FULL;
            }
            self.entries.insert(id, Charged { dir, bytes, staged, growing, stuck: false });
        }
        self.own_bytes = self.folder.bundles().metadata().map_or(0, |found| footprint(&found));
        self.looked = Instant::now();
    }

    pub fn keep_fresh(&mut self) {
        if self.looked.elapsed() > FRESH {
            self.rescan();
        }
    }

    pub fn bytes(&self) -> u64 {
        self.entries.values().map(|entry| entry.bytes).sum::<u64>() + self.own_bytes
    }

    pub fn bytes_of(&self, id: &str) -> u64 {
        self.entries.get(id).map_or(0, |entry| entry.bytes)
    }

    /// Of the staged bundles other than this one.
    pub fn staged_besides(&self, id: &str) -> u64 {
        let others = self.entries.iter().filter(|(other, entry)| entry.staged && *other != id);
        others.map(|(_, entry)| entry.bytes).sum()
    }

    /// What has been charged for but still counts as free on the disk, but for one bundle's part.
    pub fn unwritten_besides(&self, id: &str) -> u64 {
        let growing = self.entries.iter().filter(|(other, entry)| entry.growing && *other != id);
        growing.map(|(_, entry)| entry.bytes.saturating_sub(entry.dir.weigh().written)).sum()
    }

    pub fn set_charge(&mut self, id: &str, bytes: u64) -> std::io::Result<()> {
        let dir = BundleDir::of(&self.folder, id);
        dir.set_charge(bytes)?;
        let entry = Charged { bytes, staged: dir.is_staged(), dir, growing: true, stuck: false };
        self.entries.insert(id.to_owned(), entry);
        Ok(())
    }

    /// Those that may be evicted at all: neither staged nor pinned.
    pub fn holdings<Id>(&self, id: impl Fn(String) -> Id) -> impl Iterator<Item = Holding<Id>> {
        let evictable = self.entries.values().filter(|it| !it.staged && !it.stuck);
        evictable.filter(|it| !it.dir.is_pinned()).map(move |Charged { dir, bytes, .. }| {
            let used = dir.last_used().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let demand =
                if dir.is_kept() { Demand::Pinned } else { Demand::Idle(used.as_millis() as u64) };
            Holding { id: id(dir.id()), bytes: *bytes, purpose: None, demand, born: 0 }
        })
    }

    /// False if it has been pinned meanwhile.
    pub fn evict(&mut self, id: &str) -> bool {
        let Some(entry) = self.entries.get_mut(id) else { return true };
        entry.stuck = !entry.dir.evict() && entry.dir.0.exists();
        !entry.stuck && self.entries.remove(id).is_some()
    }

    pub fn status(&self) -> Vec<BundleStatus> {
        let describe = |&Charged { ref dir, bytes, staged, .. }| {
            let in_use = dir.is_pinned() || dir.is_kept();
            BundleStatus { name: dir.name(), bytes, staged, in_use }
        };
        let mut bundles: Vec<_> = self.entries.values().map(describe).collect();
        bundles.sort_by(|a, b| a.name.cmp(&b.name));
        bundles
    }
}
