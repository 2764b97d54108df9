//! Saving: the draft that a checkpoint's files are written to.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{
    Checkpoints, SaveOptions, Shared,
    area::make_folder,
    commit, copying,
    drafting::{Drafting, Saved, unwritable},
    file::DraftFile,
    order::{Began, micros},
    refusal, staged, survey,
    waiting::{Interrupt, on_a_thread, wait_for},
};
use crate::{
    Error, Result,
    format::stored::{
        bundle::INCOMING,
        checkpoint::{Head, LAST_ORDER},
    },
    message::spelling::option,
    policy::retention,
    sys::Lock,
};

/// How long a save of a name that was committed asks the store whether it still is. Past that it
/// goes ahead, and its upload finds out.
const ASKING: Duration = Duration::from_secs(5);

/// A checkpoint, or one rank's part of it, that is being written.
///
/// Several files may be written at once. Dropping it without [`stage`](Self::stage) leaves nothing.
#[must_use = "nothing is saved until the draft is staged"]
pub struct Draft(pub(super) Arc<Drafting>);

impl Checkpoints {
    /// Begins a checkpoint. This is its place in the order of saving.
    ///
    /// If an earlier upload has failed, that error is returned, once, and nothing is begun. A name
    /// that is known to be committed is an error of kind
    /// [`AlreadyExists`](crate::ErrorKind::AlreadyExists); where only the store knows, that error
    /// is the upload's.
    pub async fn save(&self, options: impl Into<SaveOptions>) -> Result<Draft> {
        let (shared, options) = (self.0.shared.clone(), options.into());
        on_a_thread(move || Draft::begin(&shared, options)).await
    }
}

impl Draft {
    pub(super) fn begin(shared: &Arc<Shared>, options: SaveOptions) -> Result<Self> {
        options.check()?;
        shared.queue.take_error()?;
        let (mut head, interrupt) = (options.head(shared.digest()), options.interrupt);
        if !shared.uploads {
            staged::sweep(&shared.area);
        }
        let (newest, newest_here) = check_against_the_disk(shared, &head, interrupt.as_ref())?;
        let mut known = shared.known.locked();
        let now = micros(SystemTime::now()) as u64;
        head.order = retention::next_order(now, known.newest_here.max(newest_here)).min(LAST_ORDER);
        let after = retention::next_order(0, known.newest.max(newest));
        (known.newest, known.newest_here) = (after, head.order);
        let was_committed = known.remember(&head.name);
        drop(known);
        let began = Began::now(after);
        if was_committed && !head.overwrite {
            wait_for(check_against_the_store(shared, &head), interrupt.as_ref())?;
        }
        Ok(Self(Arc::new(Drafting::begin(shared.clone(), head, began, interrupt)?)))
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
        on_a_thread(move || write(&draft, &path, &bytes)).await
    }

    /// Copies each file under its own name, and each folder's files under their paths within it.
    pub async fn copy(&self, sources: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        let (draft, sources) = (self.0.clone(), owned(sources));
        on_a_thread(move || copy(&draft, &sources)).await
    }

    /// An empty local folder, for a library that writes to paths. What is in it when the draft is
    /// staged is moved in, and counts against the cache's capacity only from then on. A file
    /// that is still open for writing then is an error.
    pub fn folder(&self) -> Result<PathBuf> {
        self.0.check_open()?;
        let folder = self.0.folder.as_ref().map(|slot| slot.join(INCOMING));
        let folder = folder.ok_or_else(|| {
            Error::invalid(format_args!(
                "a checkpoint has no folder without a disk; give a {} or a {}",
                option("cache_size"),
                option("staging_dir")
            ))
        })?;
        make_folder(&folder).map_err(|error| unwritable(&folder, &error))?;
        Ok(folder)
    }

    /// Returns when every file is synced to the local disk; the upload goes on.
    pub async fn stage(self) -> Result<Saved> {
        on_a_thread(move || self.stage_here()).await
    }

    pub(super) fn stage_here(self) -> Result<Saved> {
        self.0.check_open()?;
        copying::adopt(&self.0).map_err(|error| self.0.fail(&error))?;
        self.0.stage()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.0.give_up();
    }
}

impl std::fmt::Debug for Draft {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Draft").field("name", &self.0.head.name).finish_non_exhaustive()
    }
}

pub(super) fn write(draft: &Arc<Drafting>, path: &str, bytes: &[u8]) -> Result<()> {
    let mut file = DraftFile::create(draft, path, None)?;
    file.append(bytes)?;
    file.close()
}

/// A copy that fails half-way has left files out, or cut one short.
pub(super) fn copy(draft: &Arc<Drafting>, sources: &[PathBuf]) -> Result<()> {
    copying::add(draft, sources).inspect_err(|error| drop(draft.fail(error)))
}

pub(super) fn owned(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<PathBuf> {
    paths.into_iter().map(|path| path.as_ref().to_owned()).collect()
}

/// Refuses a save that clashes with a staged one. Gives the newest order that any on this disk had
/// to come after, and the newest by this node's clock.
fn check_against_the_disk(
    shared: &Shared,
    head: &Head,
    interrupt: Option<&Interrupt>,
) -> Result<(u64, u64)> {
    let (mut after, mut newest) = (0, 0);
    for part in staged::parts(&shared.area, &shared.prefix)?.filter_map(|(_, part)| part.ok()) {
        let theirs = &part.record.head;
        (after, newest) = (after.max(part.target.began.after), newest.max(theirs.order));
        if theirs.name != head.name || part.target.store != shared.store.name() {
            continue;
        }
        if part.is_sent() {
            shared.known.locked().remember(&head.name);
        } else if (&theirs.attempt, theirs.rank) == (&head.attempt, head.rank) {
            let refuse = async {
                Ok(tokio::time::timeout(ASKING, commit::refuse_reuse(&shared.store, head, theirs))
                    .await)
            };
            return Err(
                wait_for(refuse, interrupt)?.unwrap_or_else(|_| refusal::attempt_is_used(head))
            );
        } else if theirs.world_size == 1 && !head.overwrite {
            // One part of several may never commit, so it does not hold the name.
            refusal::check_ranks(head, theirs)?;
            return Err(refusal::name_is_taken(&shared.store, &head.name, "staged"));
        }
    }
    Ok((after, newest))
}

async fn check_against_the_store(shared: &Shared, head: &Head) -> Result<()> {
    let found = tokio::time::timeout(ASKING, survey::look_up(&shared.store, &head.name)).await;
    let Some(standing) = found.iter().flatten().find_map(|named| named.standing()) else {
        return Ok(());
    };
    standing.head().map_or(Ok(()), |theirs| refusal::check_ranks(head, theirs))?;
    Err(refusal::name_is_taken(&shared.store, &head.name, "committed"))
}
