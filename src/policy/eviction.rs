//! What is admitted to a full cache, and what leaves for it.
//!
//! Under a fresh shuffle each epoch, every sample is as likely to be needed as any other, and one
//! that was just read is not needed again until the next epoch. Evicting the least recently used
//! would throw out just what is about to be read. So a dataset in use keeps what it has.

use serde::{Deserialize, Serialize};

/// Why a segment's contents are kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Ordinary samples.
    Sample,
    /// Samples that were late, and are likely to be late again.
    Late,
    /// Samples that were read ahead, or are on their way to another process. This area is recycled.
    Window,
    /// Local values.
    Value,
}

impl Purpose {
    /// The part of the capacity that this purpose may take from the samples of datasets in use.
    fn claim(self, capacity: u64) -> u64 {
        match self {
            Self::Late | Self::Value => capacity / 8,
            Self::Window => capacity / 2,
            Self::Sample => 0,
        }
    }
}

/// Who may still want something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Demand {
    /// Nobody: old versions of objects, or a window that was left behind.
    Gone,
    /// Its dataset is not in use, and last was at this time.
    Idle(u64),
    /// Its dataset is in use, but under keys that leave this out.
    Unlisted,
    InUse,
    /// It is being written, or a reader is about to come for it.
    Pinned,
}

/// Something in the cache folder that can be deleted whole.
#[derive(Debug, Clone)]
pub(crate) struct Holding<Id> {
    pub id: Id,
    pub bytes: u64,
    /// `None` for a bundle, and for a table or a manifest, which outlast their dataset's samples.
    pub purpose: Option<Purpose>,
    pub demand: Demand,
    /// Lower is older.
    pub born: u64,
}

/// What to delete to free `needed` bytes for `purpose`, first to last. `None`, and nothing is to be
/// deleted, if that much cannot be freed.
pub(crate) fn choose<Id: Clone>(
    holdings: &[Holding<Id>],
    needed: u64,
    purpose: Purpose,
    capacity: u64,
) -> Option<Vec<Id>> {
    let held: u64 = holdings.iter().filter(|h| h.purpose == Some(purpose)).map(|h| h.bytes).sum();
    let may_grow = held.saturating_add(needed) <= purpose.claim(capacity);
    let rank = |holding: &Holding<Id>| match (holding.demand, holding.purpose) {
        (Demand::Gone, _) => Some((0, 0)),
        (Demand::Idle(used), _) => Some((1, used)),
        (Demand::Unlisted, _) => Some((2, 0)),
        (Demand::InUse, Some(Purpose::Window)) if purpose != Purpose::Sample => Some((3, 0)),
        (Demand::InUse, Some(Purpose::Sample)) if may_grow => Some((4, 0)),
        (Demand::InUse, Some(other)) if other == purpose && purpose != Purpose::Sample => {
            Some((5, 0))
        }
        _ => None,
    };
    take(holdings, needed, rank)
}

/// Whether a bundle may have the bytes that it asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Room {
    Granted,
    /// Once other staged bundles are released.
    Later,
    /// Not even then.
    Never,
}

/// What to delete to free `needed` bytes for a bundle, which comes before any sample that is not
/// pinned, and at last before what was read ahead. `staged` bytes are other bundles' that cannot go yet. Nothing goes unless it is granted.
pub(crate) fn make_way<Id: Clone>(
    holdings: &[Holding<Id>],
    needed: u64,
    staged: u64,
) -> (Room, Vec<Id>) {
    let rank = |holding: &Holding<Id>| match (holding.demand, holding.purpose) {
        (Demand::Pinned, Some(Purpose::Window)) => Some((4, 0)),
        (Demand::Pinned, _) => None,
        _ => by_demand(holding),
    };
    match take(holdings, needed, rank) {
        Some(victims) => (Room::Granted, victims),
        None if take(holdings, needed.saturating_sub(staged), rank).is_some() => {
            (Room::Later, Vec::new())
        }
        None => (Room::Never, Vec::new()),
    }
}

/// What to delete when the capacity has been lowered by `excess`. Nothing is safe from this.
pub(crate) fn shrink<Id: Clone>(holdings: &[Holding<Id>], excess: u64) -> Vec<Id> {
    take(holdings, excess, by_demand)
        .unwrap_or_else(|| holdings.iter().map(|holding| holding.id.clone()).collect())
}

/// A disk's bytes, as Kubernetes counts them: what is not available is used.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Disk {
    pub available: u64,
    pub total: u64,
}

impl Disk {
    /// The capacity of a cache that was given none, and has `held` bytes on this disk.
    ///
    /// It leaves a fifth of the disk available, because a kubelet deletes images and evicts pods
    /// from 85% used. On a disk that is that full already it keeps a sliver, in which processes can
    /// still share an index and hand samples to each other.
    pub fn default_capacity(self, held: u64) -> u64 {
        let room = held.saturating_add(self.available);
        room.saturating_sub(self.total / 5).max((self.total / 256).min(room / 2))
    }

    /// Whether such a cache should shrink to that capacity, as others have filled the disk since.
    /// The gap to a fifth keeps it from losing samples to every temporary file.
    pub fn is_crowded(self) -> bool {
        self.available < self.total / 100 * 17
    }

    /// Whether other programs are why a cache of `held` bytes has no more room. `before` is the
    /// disk when it was opened.
    pub fn was_filled(self, before: Self, held: u64) -> bool {
        self.is_crowded() || before.available > self.available + held + self.total / 20
    }
}

fn by_demand<Id>(holding: &Holding<Id>) -> Option<(u8, u64)> {
    Some(match holding.demand {
        Demand::Gone => (0, 0),
        Demand::Idle(used) => (1, used),
        Demand::Unlisted => (2, 0),
        Demand::InUse | Demand::Pinned => (3, 0),
    })
}

fn take<Id: Clone>(
    holdings: &[Holding<Id>],
    needed: u64,
    rank: impl Fn(&Holding<Id>) -> Option<(u8, u64)>,
) -> Option<Vec<Id>> {
    let worth = |holding: &Holding<Id>| match holding.purpose {
        Some(Purpose::Window) => 0,
        Some(Purpose::Sample | Purpose::Value) => 1,
        Some(Purpose::Late) => 2,
        None => 3,
    };
    let mut ranked: Vec<_> =
        holdings.iter().filter_map(|h| Some(((rank(h)?, worth(h), h.born), h))).collect();
    ranked.sort_by_key(|(order, _)| *order);
    let (mut freed, mut victims) = (0, Vec::new());
    for (_, holding) in ranked {
        if freed >= needed {
            break;
        }
        freed += holding.bytes;
        victims.push(holding.id.clone());
    }
    (freed >= needed).then_some(victims)
}

/// Whether a segment is worth evicting from a node whose share needs the room, when `foreign` of
/// its `records` are other nodes'. The rest must then be fetched again, but only once.
pub(crate) fn is_wasted(foreign: u64, records: u64) -> bool {
    foreign * 8 > records
}

/// The size of a writer's next segment. A writer starts small, since each segment is charged in
/// full and a node may have dozens of writers, and ends at a size whose eviction costs little.
pub(crate) fn segment_size(previous: u64, capacity: u64, purpose: Purpose) -> u64 {
    // Smaller ones would lose too much to the rounding up of each to whole blocks.
    // A window's are made and deleted all the time, which costs more than their space.
    let least = (capacity / 32).min(if purpose == Purpose::Window { 16 << 20 } else { 512 << 10 });
    // A lead asks for small ones, to keep close to its part of a small cache.
    let first = if purpose == Purpose::Window && previous > 0 { 64 << 10 } else { 1 << 20 };
    previous.saturating_mul(2).max(first).min((capacity / 256).clamp(least, 1 << 30))
}

/// The slots of a table: one for each sample, unless that would take over an eighth of the cache,
/// or be over 64 times as many as it can hold. `sample_bytes` is 0 if unknown.
pub(crate) fn table_slots(samples: u64, sample_bytes: u64, slot_bytes: u64, capacity: u64) -> u64 {
    samples.min(capacity / (sample_bytes / 64).max(8 * slot_bytes)).max(1)
}

/// The most bytes for one more table, beside the `held` bytes of those in use: half of what they
/// leave of a quarter of the cache, or a sliver, so that a mixture's thousand sources all get one.
pub(crate) fn table_room(held: u64, capacity: u64) -> u64 {
    ((capacity / 4).saturating_sub(held) / 2).max(capacity / 4096)
}

/// Whether samples that are read at this `rate` are worth evicting those of the `other` for. The gap
/// keeps sources that are about alike from trading room for nothing.
pub(crate) fn outranks(rate: f64, other: f64) -> bool {
    rate > 0.0 && other * 2.0 <= rate
}

/// Whether a cache can keep so many samples and bytes, with their headers and slots.
pub(crate) fn fits(samples: u64, bytes: u64, capacity: u64) -> bool {
    bytes.saturating_add(samples.saturating_mul(64)) <= capacity / 10 * 9
}
