//! What the saves, uploads and loads of one store of checkpoints share.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use super::{
    area::Area,
    layout::Attempt,
    order::{self, SaveStart},
    queue::UploadQueue,
    scan::{self, StoreScan},
    staged::{self, StagedPart},
    tracker::SaveTracker,
};
use crate::{
    Cache, Mirror, Result,
    format::stored::checkpoint::{Head, LAST_ORDER, digest},
    policy::{clock, retention::pattern},
    source::Location,
    store::Uploader,
    sys::Lock,
};

#[derive(Default)]
pub(super) struct StoreOptions {
    pub keep: Option<u64>,
    /// For files alone. Records are always the store's.
    pub mirrors: Vec<Mirror>,
    pub staging_dir: Option<PathBuf>,
    pub upload_rate: Option<u64>,
    pub uploads: bool,
    pub flush: Option<FlushOptions>,
}

/// What `tailcut checkpoint flush` may do to staged parts.
#[derive(Clone, Copy, Default)]
pub(super) struct FlushOptions {
    pub overwrite: bool,
    pub any_endpoint: bool,
}

pub(super) struct StoreContext {
    pub cache: Cache,
    pub location: Location,
    pub store: Arc<Uploader>,
    pub area: Area,
    /// How the ids of this store's slots start.
    pub prefix: String,
    pub options: StoreOptions,
    pub queue: UploadQueue,
    pub tracker: Mutex<SaveTracker>,
}

impl StoreContext {
    /// What `tailcut status` calls a checkpoint's local copies.
    pub fn label(&self, name: &str) -> String {
        format!("{}/{name}", self.location)
    }

    /// Stands for the store in records.
    pub fn digest(&self) -> String {
        digest(&[self.location.as_str()])
    }

    /// This store's parts on the local disk whose records can be read. This blocks.
    pub fn local_parts(&self) -> Result<impl Iterator<Item = StagedPart>> {
        Ok(staged::parts(&self.area, &self.prefix)?.filter_map(|(_, part)| part.ok()))
    }

    pub async fn scan(&self) -> Result<StoreScan> {
        let scan = scan::scan(&self.store, |_| true).await?;
        let mut tracker = self.tracker.locked();
        for (name, commit) in scan.committed() {
            tracker.newest = tracker.newest.max(commit.order);
            tracker.remember(name);
        }
        Ok(scan)
    }

    /// `head`, whose order is by the node's clock, as it goes to the store.
    pub async fn head_in_store(&self, head: &Head, began: &SaveStart) -> Result<Head> {
        let last = self.tracker.locked().offset;
        let measured = order::offset(&self.store, Attempt::of(head), last).await?;
        let mut tracker = self.tracker.locked();
        // Of two uploads that measure at once the first counts, so that their saves keep their order.
        if tracker.offset == last {
            tracker.offset = measured;
        }
        let (now, age) = (order::micros(SystemTime::now()), began.age());
        let order = clock::order(head.order as i64, now, age, tracker.offset, began.after);
        tracker.newest = tracker.newest.max(order);
        Ok(Head { order: order.min(LAST_ORDER), ..head.clone() })
    }

    /// Whether this program has asked for one of its own saves to go since.
    pub async fn has_replaced(&self, Head { name, attempt, .. }: &Head) -> Result<bool> {
        if self.tracker.locked().own(name, attempt).is_none() {
            return Ok(false);
        }
        let series = pattern(name);
        let scan = scan::scan(&self.store, |name| pattern(name) == series).await?;
        Ok(self.tracker.locked().has_replaced(&scan, name, attempt))
    }
}
