//! What the saves, uploads and loads of one store of checkpoints share.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use tokio::sync::OnceCell;

use super::{
    area::Area,
    claim::SlotClaim,
    index::Index,
    layout::Attempt,
    order::{self, SaveStart},
    queue::UploadQueue,
    scan::{self, NameState, StoreScan},
    staged::{self, StagedPart},
    tracker::SaveTracker,
};
use crate::{
    Cache, Mirror, Result,
    format::stored::checkpoint::{Head, LAST_ORDER, digest},
    policy::clock,
    source::Location,
    store::Uploader,
    sys::meters::{self, Metered},
    sys::{Lock, Task},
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
    /// The names that the survey has found without an entry in the index, until a commit enters them.
    pub unindexed: OnceCell<Mutex<Vec<NameState>>>,
    /// By slot, until a sender takes each over.
    pub handovers: Mutex<HashMap<String, Handover>>,
}

/// The uploads that a draft began, and its claim, which keeps other processes from repeating them.
pub(super) struct Handover {
    pub uploads: Vec<Task<Result<()>>>,
    pub claim: SlotClaim,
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
        self.tracker.locked().learn_from(&scan);
        Ok(scan)
    }

    /// Learns, once, which names are taken and how far the order has come.
    pub async fn survey(&self) -> Result<&Mutex<Vec<NameState>>> {
        let survey = || async {
            let index = Index::read(&self.store).await?;
            self.tracker.locked().learn(&index);
            let missing = index.names.iter().filter(|name| index.bound(name).is_none()).cloned();
            let scan = scan::of(&self.store, missing.collect()).await?;
            self.tracker.locked().learn_from(&scan);
            Ok(Mutex::new(scan.names.into_values().collect()))
        };
        self.unindexed.get_or_try_init(survey).await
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
    pub async fn has_replaced(&self, attempt: Attempt<'_>) -> Result<bool> {
        let later = self.later_saves(attempt, self.options.keep.unwrap_or(u64::MAX)).await?;
        Ok(self.tracker.locked().has_replaced(&later, attempt.name, attempt.id))
    }

    /// Enough of this program's saves after one of its own to tell whether `count` are committed.
    pub async fn later_saves(&self, attempt: Attempt<'_>, count: u64) -> Result<StoreScan> {
        let names = self.tracker.locked().later_names(attempt.name, attempt.id, count);
        let scan = scan::of(&self.store, names.into_iter().collect()).await?;
        self.tracker.locked().learn_from(&scan);
        Ok(scan)
    }
}

impl Metered for StoreContext {
    fn refresh(&self) {
        if self.options.uploads {
            meters::PENDING
                .with(&[("store", self.location.as_str())])
                .set(self.queue.count() as f64);
        }
    }
}
