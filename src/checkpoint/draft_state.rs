//! A part while it is written: its files, its room on the disk, and its end. Every call may block.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::{
    StoreContext,
    area::{StagingSlot, retire, unwritable},
    claim::SlotClaim,
    commit::{self, Delivery},
    conflict,
    context::Handover,
    early::{self, EarlyUploads},
    order::SaveStart,
    queue::Whose,
    sender,
    staged::{self, StagedPart, UploadTarget},
    threads::{TICK, poll, wait_for},
    unstaged,
};
use crate::{
    Error, ErrorKind, Result,
    disk::Room,
    format::stored::{
        bundle::{FILES, STAGED},
        checkpoint::{self, FileSum, Head, Paths, Record},
    },
    sys::{
        Lock,
        files::{create_private_dir, sync},
    },
};

/// Each may have a thread and a buffer.
const MAX_OPEN: usize = 256;
pub(super) const MAX_FILES: usize = 100_000;
/// What a slot's own files and folders take up, and what each file adds to its bytes.
const SLOT_COST: u64 = 64 << 10;
pub(super) const FILE_COST: u64 = 8 << 10;
/// Room is asked for a quarter ahead, within these bounds, so that asking is rare.
const RESERVE_AHEAD: (u64, u64) = (256 << 10, 64 << 20);
/// An uploader has no claim for a moment between two parts, so it is looked for this often.
const MAX_IDLE_POLLS: u32 = 4;
/// How long giving up may spend on deleting what went straight to the store. Pruning does the rest.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a draft is when [`stage`](super::Draft::stage) returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Saved {
    /// On the local disk.
    Staged,
    /// In the store, because it did not fit on the local disk.
    Uploaded,
}

pub(crate) struct DraftState {
    pub(super) context: Arc<StoreContext>,
    pub head: Head,
    began: SaveStart,
    /// The slot's folder, unless there is no disk.
    pub folder: Option<PathBuf>,
    /// Why there is none, if that is a full disk.
    pub(super) no_room: Option<Error>,
    pub(super) early: Option<EarlyUploads>,
    space: Mutex<StagingSpace>,
    state: Mutex<DraftFiles>,
    /// Whether new bytes go straight to the store, which has been told of the attempt.
    direct: AtomicBool,
    ended: AtomicBool,
    process: u32,
}

struct StagingSpace {
    slot: Option<(StagingSlot, SlotClaim)>,
    used: u64,
    reserved: u64,
}

#[derive(Default)]
struct DraftFiles {
    paths: Paths,
    files: Vec<FileSum>,
    /// What the attempt's folder in the store held when files began to go straight there.
    in_store: BTreeSet<String>,
    /// The first error of any write. A draft that lacks bytes must never be staged.
    failure: Option<Error>,
}

impl DraftState {
    /// Its files may go to the store `early` only if no other try has its attempt.
    pub(super) fn begin(
        context: Arc<StoreContext>,
        head: Head,
        began: SaveStart,
        early: bool,
    ) -> Result<Self> {
        let slot = context.area.create(&context.prefix, &head, &context.label(&head.name));
        let (slot, no_room) = match slot.and_then(|slot| slot.map(claim_new_slot).transpose()) {
            Err(error) if error.is_disk_full() => (None, Some(error)),
            slot => (slot?, None),
        };
        let folder = slot.as_ref().map(|(slot, _)| slot.path().to_owned());
        let early = (folder.clone())
            .filter(|_| early && context.options.uploads && context.store.takes_growing_files())
            .map(|slot| EarlyUploads::new(context.clone(), head.clone(), began.clone(), slot));
        Ok(Self {
            space: Mutex::new(StagingSpace { slot, used: SLOT_COST, reserved: 0 }),
            context,
            head,
            began,
            folder,
            no_room,
            early,
            state: Mutex::default(),
            direct: AtomicBool::new(false),
            ended: AtomicBool::new(false),
            process: std::process::id(),
        })
    }

    pub fn check_open(&self) -> Result<()> {
        let name = &self.head.name;
        if self.process != std::process::id() {
            Err(Error::invalid(format_args!(
                "checkpoint {name} is being saved by the parent process"
            )))
        } else if self.ended.load(Ordering::Acquire) {
            Err(Error::invalid(format_args!("the save of checkpoint {name} has ended")))
        } else {
            Ok(())
        }
    }

    /// Enters a path, which `closed` must follow.
    pub fn opened(&self, path: &str) -> Result<()> {
        self.check_open()?;
        checkpoint::check_path(path)?;
        let mut state = self.state.locked();
        let name = &self.head.name;
        let refuse = |cause: &str| {
            Error::invalid(format_args!("{path} cannot be added to checkpoint {name}: {cause}"))
        };
        if state.paths.count() >= MAX_FILES {
            return Err(refuse("a rank may save 100,000 files; pack them into fewer"));
        }
        if state.paths.count() - state.files.len() >= MAX_OPEN {
            return Err(refuse("256 files are open; close some first"));
        }
        state.paths.add(path).map_err(|other| refuse(&format!("it has {other} already")))
    }

    pub fn closed(&self, path: &str, size: u64, sum: blake3::Hash, mode: Option<u32>) {
        let (path, blake3) = (path.to_owned(), checkpoint::Sum(sum));
        self.state.locked().files.push(FileSum { path, size, blake3, rank: self.head.rank, mode });
    }

    /// Refuses to send a file straight to the store over one that is there.
    pub fn check_is_free(&self, path: &str) -> Result<()> {
        match self.state.locked().in_store.contains(path) {
            true => Err(conflict::file_is_there(&self.context.store, &self.head, path)),
            false => Ok(()),
        }
    }

    /// Fails the draft, and returns the error to pass on, which is the first that it had.
    pub fn fail(&self, error: &Error) -> Error {
        let failure = &mut self.state.locked().failure;
        failure.get_or_insert_with(|| self.not_saved(error.kind(), error)).clone()
    }

    fn not_saved(&self, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
        Error::new(kind, format_args!("checkpoint {} is not saved: {cause}", self.head.name))
    }

    /// Makes room for `bytes` more, and `ahead` after those. False if they must go to the store.
    pub fn make_room(&self, bytes: u64, ahead: u64) -> Result<bool> {
        self.check_open()?;
        let mut space = self.space.locked();
        if self.direct.load(Ordering::Acquire) {
            return Ok(false);
        }
        let needed = space.used.saturating_add(bytes).saturating_add(ahead);
        if needed > space.reserved {
            let granted = match &space.slot {
                Some((slot, _)) => match self.reserve(slot, needed, space.used) {
                    Err(error) if error.is_disk_full() => None,
                    granted => granted?,
                },
                None => None,
            };
            let Some(granted) = granted else { return self.go_direct().map(|()| false) };
            space.reserved = granted;
        }
        space.used += bytes;
        Ok(true)
    }

    /// Samples are evicted first, then earlier uploads are waited for. `None` if that is not enough.
    fn reserve(&self, slot: &StagingSlot, needed: u64, written: u64) -> Result<Option<u64>> {
        let preferred =
            needed.saturating_add((written / 4).clamp(RESERVE_AHEAD.0, RESERVE_AHEAD.1));
        if matches!(slot.reserve(preferred, written)?, Room::Granted) {
            return Ok(Some(preferred));
        }
        let (context, mut idle, mut warned) = (&self.context, 0, false);
        loop {
            match slot.reserve(needed, written)? {
                Room::Granted => return Ok(Some(needed)),
                Room::Never => return Ok(None),
                Room::Later if idle == MAX_IDLE_POLLS => return Ok(None),
                Room::Later => {}
            }
            staged::drop_copies(&context.area);
            // Drafts do not count: ranks that wait for each other's room would wait for ever.
            let uploading = staged::sweep(&context.area) || context.queue.can_progress();
            idle = if uploading { 0 } else { idle + 1 };
            if uploading && !std::mem::replace(&mut warned, true) {
                tracing::warn!(
                    "checkpoint {} waits for earlier uploads to free staging space",
                    self.head.name
                );
            }
            wait_for(async {
                tokio::time::sleep(TICK * 2).await;
                self.check_open()
            })?;
        }
    }

    /// Has new bytes go straight to the store if `error` is a full disk's, and else returns it.
    pub fn get_around(&self, error: Error) -> Result<()> {
        let _space = self.space.locked();
        match error.is_disk_full() {
            false => Err(error),
            true if self.direct.load(Ordering::Acquire) => Ok(()),
            true => self.go_direct(),
        }
    }

    fn go_direct(&self) -> Result<()> {
        let (store, head) = (&*self.context.store, &self.head);
        if self.folder.is_some() || self.no_room.is_some() {
            tracing::warn!(
                "checkpoint {} does not fit in the staging space, and goes straight to {}",
                head.name,
                store.name()
            );
        }
        let (_, there) = wait_for(commit::announce_draft(&self.context, head, &self.began))?;
        self.state.locked().in_store = there;
        self.direct.store(true, Ordering::Release);
        Ok(())
    }

    /// Makes the part count. If some of it went straight to the store, the rest follows now.
    pub fn stage(&self) -> Result<Saved> {
        self.check_open()?;
        let record = self.record()?;
        let context = &self.context;
        let began = self.began.clone();
        context.tracker.locked().add_own(&self.head);
        let Some(folder) = &self.folder else {
            self.ended.store(true, Ordering::Release);
            return self.send(Delivery {
                record,
                began,
                local: None,
                is_own: true,
                early: Mutex::default(),
            });
        };
        let files = folder.join(FILES);
        let above = record.files.iter().flat_map(|file| Path::new(&file.path).ancestors().skip(1));
        for folder in above.collect::<BTreeSet<_>>().into_iter().map(|above| files.join(above)) {
            // A file that went straight to the store may have made no folder.
            match sync(&folder) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                synced => synced.map_err(|error| self.fail(&unwritable(&folder, &error)))?,
            }
        }
        let mut space = self.space.locked();
        self.ended.store(true, Ordering::Release);
        let (slot, claim) =
            space.slot.take().ok_or_else(|| self.not_saved(ErrorKind::Io, "it was given up"))?;
        let _ = slot.reserve(space.used, space.used);
        let (id, url) = (slot.id(), context.location.as_str().to_owned());
        let target = UploadTarget { url, store: context.store.name().to_owned(), began };
        let part = StagedPart::stage(slot, target, record).map_err(|error| self.fail(&error))?;
        crate::sys::meters::STAGED.add(1);
        let uploads = self.early.as_ref().map(EarlyUploads::hand_over).unwrap_or_default();
        let is_durable = part.is_durable;
        let saved = if self.direct.load(Ordering::Acquire) || !is_durable {
            let saved = self.send(Delivery::of(part, true, uploads));
            drop(claim);
            saved
        } else {
            let handover = (!uploads.is_empty()).then_some(Handover { uploads, claim });
            context.handovers.locked().extend(handover.map(|it| (id.clone(), it)));
            Ok(Saved::Staged)
        };
        let is_left =
            saved.as_ref().map_or_else(|e| !conflict::is_final(e), |it| *it == Saved::Staged);
        if !is_durable {
            context.area.open(&id).into_iter().flatten().for_each(staged::discard);
        } else if context.options.uploads && is_left {
            context.queue.add(id, Some(&self.head), Whose::Own);
        }
        saved
    }

    fn send(&self, part: Delivery) -> Result<Saved> {
        wait_for(sender::send(&self.context, part)).map(|()| Saved::Uploaded)
    }

    fn record(&self) -> Result<Record> {
        let state = self.state.locked();
        let refuse = |cause: &str| Err(self.not_saved(ErrorKind::InvalidInput, cause));
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        if state.files.len() < state.paths.count() {
            return refuse("a file of it is still open; close each one first");
        }
        // It would count as a checkpoint, and push one that loads out of those that are kept.
        if state.files.is_empty() && self.head.world_size == 1 {
            return refuse("it has no files");
        }
        let mut files = state.files.clone();
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(Record { head: self.head.clone(), files })
    }

    /// Leaves nothing of a draft that was not staged.
    pub fn abort(&self) {
        if self.process != std::process::id() || self.ended.swap(true, Ordering::AcqRel) {
            return;
        }
        let id = self.space.locked().slot.take().map(|(slot, _claim)| {
            let id = slot.id();
            retire(slot.path(), STAGED);
            unstaged::give_up(slot);
            id
        });
        let clear = async {
            let is_announced = match &self.early {
                Some(early) => early.give_up().await,
                None => false,
            };
            match is_announced || self.direct.load(Ordering::Acquire) {
                true => early::clear(&self.context, id, &self.head).await,
                false => Ok(()),
            }
        };
        if self.direct.load(Ordering::Acquire)
            || self.early.as_ref().is_some_and(EarlyUploads::have_begun)
        {
            let _ = wait_for(async { Ok(tokio::time::timeout(CLEANUP_TIMEOUT, clear).await) });
        }
    }
}

/// Claims a new slot, and only then makes its folder of files. It is deleted if that fails.
fn claim_new_slot(slot: StagingSlot) -> Result<(StagingSlot, SlotClaim)> {
    // Whoever sweeps the area holds each claim for a moment.
    let claim =
        poll(6000, Duration::from_millis(2), || SlotClaim::take_for_long(&slot).transpose())
            .unwrap_or_else(|| Err(io::Error::other("another process has locked it")));
    match claim.and_then(|claim| create_private_dir(&slot.path().join(FILES)).map(|()| claim)) {
        Ok(claim) => Ok((slot, claim)),
        Err(error) => {
            let error = unwritable(slot.path(), &error);
            staged::discard(slot);
            Err(error)
        }
    }
}
