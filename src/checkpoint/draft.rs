//! Saving: the options of a save, and the draft that its files are written to.

use std::{
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{
    Checkpoints, Shared,
    area::make_folder,
    commit, copying,
    drafting::{Drafting, Saved, unwritable},
    file::DraftFile,
    staged, survey,
    waiting::{Interrupt, on_a_thread, wait_for},
};
use crate::{
    Error, Result,
    format::checkpoint::{self, Head, LAST_ORDER, MAX_WORLD_SIZE},
    policy::retention::{self, Verdict},
    spelling::option,
    sync::Lock,
};

/// How long a save of a name that was committed asks the store whether it still is. Past that it
/// goes ahead, and its upload finds out.
const ASKING: Duration = Duration::from_secs(5);

/// What to save as. A name alone converts into this.
#[derive(Clone)]
#[must_use]
pub struct SaveOptions {
    name: String,
    overwrite: bool,
    rank: u64,
    world_size: u64,
    attempt: Option<String>,
    interrupt: Option<Interrupt>,
}

impl SaveOptions {
    /// A checkpoint with one writer. Its name has at most 128 bytes and no `/`.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self { name, overwrite: false, rank: 0, world_size: 1, attempt: None, interrupt: None }
    }

    /// Replaces a committed checkpoint of this name, which stays whole until this one commits.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Saves one part of a checkpoint that commits when all `world_size` ranks have saved theirs.
    /// That needs an [`attempt`](Self::attempt).
    pub fn rank(mut self, rank: u64, world_size: u64) -> Self {
        (self.rank, self.world_size) = (rank, world_size);
        self
    }

    /// Names this try. Every rank gives the same, and no other try at this name may have it.
    pub fn attempt(mut self, attempt: impl Into<String>) -> Self {
        self.attempt = Some(attempt.into());
        self
    }

    /// Asked on the waiting thread, twenty times a second, whether a wait should fail instead.
    #[doc(hidden)]
    pub fn interrupt(mut self, interrupt: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.interrupt = Some(Arc::new(interrupt));
        self
    }

    fn check(&self) -> Result<()> {
        let Self { rank, world_size, .. } = self;
        checkpoint::check_name(&self.name)?;
        if rank >= world_size || *world_size > MAX_WORLD_SIZE {
            return Err(Error::invalid(format_args!(
                "rank {rank} of {world_size} is wrong: ranks count from 0, and there may be {MAX_WORLD_SIZE}"
            )));
        }
        match &self.attempt {
            Some(attempt) => checkpoint::check_attempt(attempt),
            None if *world_size == 1 => Ok(()),
            None => Err(Error::invalid(format_args!(
                "checkpoint {} has {world_size} writers, so it needs an attempt; give every rank the same {}, and a new one for each try",
                self.name,
                option("attempt")
            ))),
        }
    }
}

impl<Name: AsRef<str>> From<Name> for SaveOptions {
    fn from(name: Name) -> Self {
        Self::new(name.as_ref())
    }
}

impl std::fmt::Debug for SaveOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SaveOptions").field("name", &self.name).finish_non_exhaustive()
    }
}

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
        let SaveOptions { name, overwrite, rank, world_size, attempt, interrupt } = options;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let writer = format!("{:016x}", RandomState::new().hash_one((now, std::process::id())));
        let attempt = attempt.unwrap_or_else(|| {
            let time =
                chrono::DateTime::from_timestamp(now.as_secs() as i64, 0).unwrap_or_default();
            format!("{}-{}", time.format("%Y%m%dT%H%M%SZ"), &writer[..8])
        });
        let mut head = Head { name, attempt, order: 0, world_size, rank, writer, overwrite };
        let newest_here = check_against_the_disk(shared, &head)?;
        let mut known = shared.known.locked();
        head.order = retention::next_order(now.as_micros() as u64, known.newest.max(newest_here))
            .min(LAST_ORDER);
        known.newest = head.order;
        let was_committed = known.remember(&head.name);
        drop(known);
        if was_committed && !overwrite {
            wait_for(check_against_the_store(shared, &head), interrupt.as_ref())?;
        }
        Ok(Self(Arc::new(Drafting::begin(shared.clone(), head, interrupt)?)))
    }

    /// The folder of its files in the store is named after this.
    pub fn attempt(&self) -> &str {
        &self.0.head.attempt
    }

    /// Starts a file, to be written from a thread that may block. `path` has `/` between folders.
    pub fn create(&self, path: &str) -> Result<DraftFile> {
        DraftFile::create(&self.0, path)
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
    /// staged is moved in, and counts against the cache's capacity only from then on.
    pub fn folder(&self) -> Result<PathBuf> {
        self.0.check_open()?;
        let folder = self.0.folder.as_ref().map(|slot| slot.join(copying::INCOMING));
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
        copying::adopt(&self.0)?;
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
    let mut file = DraftFile::create(draft, path)?;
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

/// Refuses a save that clashes with a staged one, and returns the newest order on this disk.
fn check_against_the_disk(shared: &Shared, head: &Head) -> Result<u64> {
    let mut newest = 0;
    for part in staged::parts(&shared.area, &shared.prefix)?.filter_map(|(_, part)| part.ok()) {
        let theirs = &part.record.head;
        newest = newest.max(theirs.order);
        if theirs.name != head.name || part.target.store != shared.store.name() {
            continue;
        }
        if part.is_sent() {
            shared.known.locked().remember(&head.name);
        } else if (&theirs.attempt, theirs.rank) == (&head.attempt, head.rank) {
            return Err(commit::attempt_is_used(head));
        } else if theirs.world_size == 1 && !head.overwrite {
            // One part of several may never commit, so it does not hold the name.
            return Err(commit::name_is_taken(&shared.store, &head.name, "staged"));
        }
    }
    Ok(newest)
}

async fn check_against_the_store(shared: &Shared, head: &Head) -> Result<()> {
    let found = tokio::time::timeout(ASKING, survey::look_up(&shared.store, &head.name)).await;
    let Ok(Ok((named, horizon))) = found else { return Ok(()) };
    match named.judge(head, horizon) {
        Verdict::Open | Verdict::Pruned => Ok(()),
        _ => Err(commit::name_is_taken(&shared.store, &head.name, "committed")),
    }
}
