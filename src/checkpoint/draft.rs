//! Saving: the draft that a checkpoint's files are written to.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use tokio::time::timeout;

use super::{
    Checkpoints, SaveOptions, StoreContext,
    area::unwritable,
    commit, conflict,
    draft_state::{DraftState, Saved},
    file::DraftFile,
    import,
    order::{SaveStart, micros},
    scan, staged,
    threads::{on_a_thread, wait_for},
};
use crate::{
    Error, Result,
    format::stored::{
        bundle::INCOMING,
        checkpoint::{Head, LAST_ORDER},
    },
    message::spelling::option,
    policy::retention,
    sys::{Lock, files::create_private_dir},
};

/// How long a save of a name that was committed asks the store whether it still is. Past that it
/// goes ahead, and its upload finds out.
const NAME_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// A checkpoint, or one rank's part of it, that is being written.
///
/// Several files may be written at once. Dropping it without [`stage`](Self::stage) leaves nothing.
#[derive(derive_more::Debug)]
#[debug("Draft {{ name: {:?}, .. }}", _0.head.name)]
#[must_use = "nothing is saved until the draft is staged"]
pub struct Draft(pub(crate) Arc<DraftState>);

impl Checkpoints {
    /// Begins a checkpoint. This is its place in the order of saving.
    ///
    /// If an earlier upload has failed, that error is returned, once, and nothing is begun. A name
    /// that is known to be committed is an error of kind
    /// [`AlreadyExists`](crate::ErrorKind::AlreadyExists); where only the store knows, that error
    /// is the upload's.
    pub async fn save(&self, options: impl Into<SaveOptions>) -> Result<Draft> {
        let (context, options) = (self.0.context.clone(), options.into());
        on_a_thread(move || Draft::begin(&context, options)).await
    }

    pub(crate) fn save_blocking(&self, options: SaveOptions) -> Result<Draft> {
        Draft::begin(&self.0.context, options)
    }
}

impl Draft {
    fn begin(context: &Arc<StoreContext>, options: SaveOptions) -> Result<Self> {
        options.check()?;
        context.queue.take_error()?;
        let mut head = options.head(context.digest());
        if !context.options.uploads {
            staged::sweep(&context.area);
        }
        let (newest, newest_here) = check_against_the_disk(context, &head)?;
        let mut tracker = context.tracker.locked();
        let now = micros(SystemTime::now()) as u64;
        head.order =
            retention::next_order(now, tracker.newest_here.max(newest_here)).min(LAST_ORDER);
        let after = retention::next_order(0, tracker.newest.max(newest));
        (tracker.newest, tracker.newest_here) = (after, head.order);
        let was_committed = tracker.remember(&head.name);
        drop(tracker);
        let began = SaveStart::now(after);
        if was_committed && !head.overwrite {
            wait_for(check_against_the_store(context, &head))?;
        }
        Ok(Self(Arc::new(DraftState::begin(
            context.clone(),
            head,
            began,
            options.has_its_own_attempt(),
        )?)))
    }

    /// The folder of its files in the store is named after this.
    pub fn attempt(&self) -> &str {
        &self.0.head.attempt
    }

    /// Starts a file, to be written from a thread that may block. `path` has `/` between folders.
    pub fn create(&self, path: &str) -> Result<DraftFile> {
        DraftFile::create(&self.0, path, None)
    }

    /// Adds a file with these bytes.
    pub async fn write(&self, path: &str, bytes: impl Into<Bytes>) -> Result<()> {
        let (draft, path, bytes) = (self.0.clone(), path.to_owned(), bytes.into());
        on_a_thread(move || draft.write(&path, &bytes)).await
    }

    /// Copies each file under its own name, and each folder's files under their paths within it.
    pub async fn copy(&self, sources: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        let draft = self.0.clone();
        let sources: Vec<_> = sources.into_iter().map(|path| path.as_ref().to_owned()).collect();
        on_a_thread(move || draft.copy(sources)).await
    }

    /// An empty local folder, for a library that writes to paths. What is in it when the draft is
    /// staged is moved in, and counts against the cache's capacity only from then on. A file
    /// that is still open for writing then is an error.
    pub fn folder(&self) -> Result<PathBuf> {
        self.0.check_open()?;
        let folder = self.0.folder.as_ref().map(|slot| slot.join(INCOMING));
        let folder = folder.ok_or_else(|| {
            self.0.no_room.clone().unwrap_or_else(|| {
                Error::invalid(format_args!(
                    "a checkpoint has no folder without a disk; give a {} or a {}",
                    option("cache_size"),
                    option("staging_dir")
                ))
            })
        })?;
        create_private_dir(&folder).map_err(|error| unwritable(&folder, &error))?;
        Ok(folder)
    }

    /// Returns when every file is synced to the local disk; the upload goes on.
    pub async fn stage(self) -> Result<Saved> {
        on_a_thread(move || self.stage_blocking()).await
    }

    pub(crate) fn stage_blocking(self) -> Result<Saved> {
        self.0.check_open()?;
        import::adopt(&self.0).map_err(|error| self.0.fail(&error))?;
        self.0.stage()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Refuses a save that clashes with a staged one. Gives the newest order that any on this disk had
/// to come after, and the newest by this node's clock.
fn check_against_the_disk(context: &StoreContext, head: &Head) -> Result<(u64, u64)> {
    let (mut after, mut newest) = (0, 0);
    for part in context.local_parts()? {
        let theirs = &part.record.head;
        (after, newest) = (after.max(part.target.began.after), newest.max(theirs.order));
        if theirs.name != head.name || part.target.store != context.store.name() {
            continue;
        }
        if part.sent {
            context.tracker.locked().remember(&head.name);
        } else if (&theirs.attempt, theirs.rank) == (&head.attempt, head.rank) {
            let refuse = commit::refuse_reuse(&context.store, head, theirs);
            let refused = wait_for(async { Ok(timeout(NAME_CHECK_TIMEOUT, refuse).await) })?;
            return Err(refused.unwrap_or_else(|_| conflict::attempt_is_used(head)));
        } else if theirs.world_size == 1 && !head.overwrite {
            // One part of several may never commit, so it does not hold the name.
            conflict::check_ranks(head, theirs)?;
            return Err(conflict::name_is_taken(&context.store, &head.name, "staged"));
        }
    }
    Ok((after, newest))
}

async fn check_against_the_store(context: &StoreContext, head: &Head) -> Result<()> {
    let found = timeout(NAME_CHECK_TIMEOUT, scan::look_up(&context.store, &head.name)).await;
    let Some(current) = found.iter().flatten().find_map(|named| named.current()) else {
        return Ok(());
    };
    current.head().map_or(Ok(()), |theirs| conflict::check_ranks(head, theirs))?;
    Err(conflict::name_is_taken(&context.store, &head.name, "committed"))
}
