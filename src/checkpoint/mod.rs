//! Checkpoints that are whole or absent.
//!
//! A save is a [`draft`] in a slot of the staging [`area`], until its record makes it [`staged`].
//! The [`sender`] then takes it through [`upload`], [`commit`] and [`prune`], each of which can be
//! run again after a kill. Large files start on their way [`early`]. Readers go by a [`scan`] of
//! the store's commit records alone, and the [`index`] says where to look first.

mod area;
mod builder;
mod checksum;
mod claim;
mod commit;
mod conflict;
mod context;
mod delete;
mod draft;
mod draft_state;
mod early;
mod file;
mod history;
mod import;
mod index;
mod latest;
mod layout;
mod listing;
mod load;
mod open_files;
mod order;
mod pending;
mod prune;
mod queue;
mod restore;
mod save_options;
mod scan;
mod sender;
mod staged;
mod threads;
mod tracker;
mod unstaged;
mod upload;
mod verify;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use self::context::StoreContext;
pub(crate) use self::{area::Area, verify::verify};
pub use self::{
    builder::CheckpointsBuilder,
    draft::Draft,
    draft_state::Saved,
    file::DraftFile,
    listing::{Checkpoint, CheckpointState},
    load::LoadOptions,
    save_options::SaveOptions,
    threads::{INTERRUPT, wait_for},
};
use crate::sys::{Lock, Task};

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
#[derive(Clone, derive_more::Debug)]
#[debug("Checkpoints {{ store: {:?}, .. }}", self.store())]
pub struct Checkpoints(Arc<Uploads>);

/// Held by callers alone, so that it is never dropped on the runtime that it waits for.
struct Uploads {
    context: Arc<StoreContext>,
    tasks: Vec<Task<()>>,
    detached: AtomicBool,
    process: u32,
}

impl Checkpoints {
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
}

impl Drop for Uploads {
    fn drop(&mut self) {
        let StoreContext { queue, store, .. } = &*self.context;
        if self.process != std::process::id() {
            // A forked child has none of the threads that these belong to.
            return std::mem::forget((std::mem::take(&mut self.tasks), self.context.clone()));
        }
        if !self.detached.load(Ordering::Relaxed) {
            if queue.count() > 0 {
                tracing::warn!("waiting until {} in {}", are(queue.count()), store.name());
            }
            if let Err(error) = wait_for(queue.drain()) {
                tracing::error!("{error}");
            }
        }
        self.context.handovers.locked().clear();
    }
}

fn are(count: usize) -> String {
    match count {
        1 => "1 staged checkpoint is".to_owned(),
        _ => format!("{count} staged checkpoints are"),
    }
}
