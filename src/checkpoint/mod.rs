//! Checkpoints that are whole or absent.
//!
//! A save is a [`draft`] in a slot of the staging [`area`], until its record makes it [`staged`].
//! The [`sender`] then takes it through [`upload`], [`commit`] and [`prune`], each of which can be
//! run again after a kill. Readers go by a [`scan`] of the store's commit records alone.

mod area;
pub(crate) mod blocking;
mod builder;
mod checksum;
mod claim;
mod commit;
mod conflict;
mod delete;
mod draft;
mod draft_state;
mod file;
mod history;
mod import;
mod layout;
mod listing;
mod load;
mod open_files;
mod order;
mod prune;
mod queue;
mod restore;
mod save_options;
mod scan;
mod sender;
mod staged;
mod threads;
mod tracker;
mod upload;
mod verify;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub(crate) use self::verify::{verify_cached, verify_staged};
use self::{area::Area, claim::Claim, queue::Queue, scan::StoreScan, tracker::SaveTracker};
pub use self::{
    builder::CheckpointsBuilder,
    draft::Draft,
    draft_state::Saved,
    file::DraftFile,
    listing::{Checkpoint, CheckpointState, SaveOutcome},
    load::LoadOptions,
    save_options::SaveOptions,
};
use crate::{
    Cache, Error, ErrorKind, Result,
    format::stored::checkpoint::{Head, digest},
    policy::retention::pattern,
    source::Location,
    store::Uploader,
    sys::{Lock, Task, spawn, unblock},
};

/// Files or records that one step has in flight.
const MAX_IN_FLIGHT: usize = 32;

/// The checkpoints in one store. Each is saved to the local disk, uploaded in the background, and
/// seen by readers only once all of it is there.
///
/// ```
/// # #[tokio::main] async fn main() -> tailcut::Result<()> {
/// # let scratch = tempfile::tempdir().unwrap();
/// # let (folder, store) = (scratch.path().join("cache"), scratch.path().join("run-7"));
/// let cache = tailcut::Cache::builder(folder).open().await?;
/// let checkpoints = cache.checkpoints(store).keep(3).open().await?;
///
/// let draft = checkpoints.save("step-1000").await?;
/// draft.write("model.bin", vec![7; 1000]).await?;
/// draft.stage().await?;
///
/// checkpoints.wait().await?;
/// let files = checkpoints.fetch("latest").await?;
/// assert_eq!(std::fs::read(files.path().join("model.bin")).unwrap(), [7; 1000]);
/// # Ok(())
/// # }
/// ```
///
/// Clones share it. Dropping the last one blocks until the uploads have ended, with a warning that
/// says so, unless it was [detached](Self::detach).
#[derive(Clone)]
pub struct Checkpoints(Arc<Uploads>);

/// Held by callers alone, so that it is never dropped on the runtime that it waits for.
struct Uploads {
    context: Arc<StoreContext>,
    tasks: Vec<Task<()>>,
    detached: AtomicBool,
    process: u32,
}

struct StoreContext {
    cache: Cache,
    location: Location,
    store: Arc<Uploader>,
    /// For files alone. Records are always the store's.
    mirrors: Vec<crate::Mirror>,
    area: Area,
    /// How the ids of this store's slots start.
    prefix: String,
    keep: Option<u64>,
    uploads: bool,
    flush: Option<builder::FlushOptions>,
    queue: Queue,
    tracker: Mutex<SaveTracker>,
}

impl StoreContext {
    /// What `tailcut status` calls a checkpoint's local copies.
    fn label(&self, name: &str) -> String {
        format!("{}/{name}", self.location)
    }

    /// Stands for the store in records.
    fn digest(&self) -> String {
        digest(&[self.location.as_str()])
    }

    async fn scan(&self) -> Result<StoreScan> {
        let scan = scan::scan(&self.store, |_| true).await?;
        let mut tracker = self.tracker.locked();
        for (name, commit) in scan.committed() {
            tracker.newest = tracker.newest.max(commit.order);
            tracker.remember(name);
        }
        Ok(scan)
    }

    /// Whether this program has asked for one of its own saves to go since.
    async fn has_replaced(&self, head: &Head) -> Result<bool> {
        if self.tracker.locked().own(&head.name, &head.attempt).is_none() {
            return Ok(false);
        }
        let series = pattern(&head.name);
        let scan = scan::scan(&self.store, |name| pattern(name) == series).await?;
        Ok(self.tracker.locked().has_replaced(&scan, &head.name, &head.attempt, self.keep))
    }
}

impl Checkpoints {
    /// Waits until every part that is staged here is in the store, or its upload has failed. A
    /// checkpoint with one writer is then committed; one with several is once every rank has waited.
    /// Only this program's own later saves, by an overwrite or by `keep`, take one's place before.
    ///
    /// After an error the part stays staged, and is tried again unless the store refused it.
    pub async fn wait(&self) -> Result<()> {
        self.wait_within(Duration::MAX).await
    }

    /// The same, or an error of kind [`Deadline`](ErrorKind::Deadline). The uploads go on.
    pub async fn wait_within(&self, timeout: Duration) -> Result<()> {
        let context = self.0.context.clone();
        spawn(async move {
            if !context.uploads {
                let mut staged = listing::staged(&context).await?;
                staged.retain(|it| context.tracker.locked().own(&it.name, &it.attempt).is_some());
                if !staged.is_empty() {
                    return Err(Error::invalid(format_args!(
                        "{} not in {}, and uploads are off; open it with them on, or run \"tailcut checkpoint flush\"",
                        are(staged.len()),
                        context.store.name()
                    )));
                }
            }
            tokio::time::timeout(timeout, context.queue.drain()).await.map_err(|_| {
                Error::new(
                    ErrorKind::Deadline,
                    format_args!(
                        "after {}, {} not in {} yet; wait again, or run \"tailcut checkpoint flush\" on this node later",
                        humantime::format_duration(timeout),
                        are(context.queue.count()),
                        context.store.name()
                    ),
                )
            })?
        })
        .await
    }

    /// How many staged checkpoints it has yet to upload.
    pub fn pending(&self) -> usize {
        self.0.context.queue.count()
    }

    /// The store's path or URL, without credentials.
    pub fn store(&self) -> &str {
        self.0.context.location.as_str()
    }

    /// Dropping it will not wait. What is not uploaded by then stays staged for the next process.
    pub fn detach(&self) {
        self.0.detached.store(true, Ordering::Relaxed);
    }

    /// Deletes the parts of this name that are staged on this node, and says how many there were.
    /// A committed checkpoint is never touched.
    pub async fn discard(&self, name: &str) -> Result<u64> {
        let (context, name) = (self.0.context.clone(), name.to_owned());
        unblock(move || {
            let mut count = 0;
            for (id, part) in staged::parts(&context.area, &context.prefix)? {
                let Ok(part) = part else { continue };
                let Some(staged) =
                    part.staged.as_ref().filter(|it| !it.sent && part.record.head.name == name)
                else {
                    continue;
                };
                let Ok(Some(_claim)) = Claim::take(&staged.slot) else {
                    return Err(Error::new(
                        ErrorKind::Io,
                        format_args!(
                            "checkpoint {name} is being uploaded; wait, or end that process"
                        ),
                    ));
                };
                context.queue.end(&id, queue::SendOutcome::Done);
                part.discard();
                count += 1;
            }
            Ok(count)
        })
        .await?
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        let StoreContext { queue, store, .. } = &*self.context;
        if self.process != std::process::id() {
            // A forked child has none of the threads that these belong to.
            std::mem::forget((std::mem::take(&mut self.tasks), self.context.clone()));
        } else if !self.detached.load(Ordering::Relaxed) {
            if queue.count() > 0 {
                tracing::warn!("waiting until {} in {}", are(queue.count()), store.name());
            }
            if let Err(error) = threads::wait_for(queue.drain(), None) {
                tracing::error!("{error}");
            }
        }
    }
}

fn are(count: usize) -> String {
    match count {
        1 => "1 staged checkpoint is".to_owned(),
        _ => format!("{count} staged checkpoints are"),
    }
}

impl std::fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Checkpoints").field("store", &self.store()).finish_non_exhaustive()
    }
}
