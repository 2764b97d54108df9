//! Uploads a draft's large files while they are written, so that the commit follows soon after the save.
//!
//! This only saves time. Whatever it leaves undone, the sender does, from the same journal.

use std::{
    collections::BTreeSet,
    fs::File,
    io::Write,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread::{self, ThreadId},
    time::Duration,
};

use tokio::sync::{OnceCell, watch};

use super::{
    StoreContext, area::StagingSlot, commit, conflict, delete, layout::Attempt, order::SaveStart,
    unstaged::AnnouncedDraft, upload::UploadNotes,
};
use crate::{
    Result,
    format::stored::{
        bundle::JOURNAL,
        checkpoint::{self, Head},
    },
    policy::request::{limiter::MAX_UPLOADS, upload::EarlyPace},
    source::NewObject,
    store::{Growth, PartRoom},
    sys::{self, Lock, Task, files::private, runtime, unblock},
};

/// Each has its file open.
const MAX_UNDER_WAY: usize = 32;

pub(super) struct EarlyUploads {
    start: Arc<Start>,
    uploads: Mutex<Vec<Upload>>,
}

/// The file's growth, and the task that follows it.
struct Upload(watch::Sender<Growth>, Task<Result<()>>);

struct Start {
    context: Arc<StoreContext>,
    head: Head,
    began: SaveStart,
    slot: PathBuf,
    announced: OnceCell<Result<Announced>>,
    pace: Mutex<EarlyPace>,
    room: PartRoom,
}

struct Announced {
    head: Head,
    in_store: BTreeSet<String>,
    journal: Option<Arc<File>>,
}

/// Tells an upload how its file grows. Dropping it before the file is whole gives the upload up.
pub(super) struct GrowingFile {
    growth: watch::Sender<Growth>,
    start: Arc<Start>,
    last: WriterTimes,
}

/// The time, and how long a thread has been kept from running by then.
struct WriterTimes(ThreadId, Duration, Duration);

impl WriterTimes {
    fn now() -> Self {
        Self(thread::current().id(), sys::now(), sys::time_kept_from_running())
    }
}

impl GrowingFile {
    /// The thread that writes it calls this after each part.
    pub fn has_grown(&mut self, len: u64) {
        let WriterTimes(writer, then, delayed) =
            std::mem::replace(&mut self.last, WriterTimes::now());
        if writer == self.last.0 {
            let (took, delayed) = (self.last.1 - then, self.last.2.saturating_sub(delayed));
            self.start.room.set(self.start.pace.locked().wrote(took, delayed));
        }
        self.tell(Growth::Growing(len));
    }

    pub fn has_ended_at(self, len: u64) {
        self.tell(Growth::Whole(len));
    }

    fn tell(&self, growth: Growth) {
        self.growth.send_if_modified(|it| {
            matches!(it, Growth::Growing(_)) && std::mem::replace(it, growth) != growth
        });
    }
}

impl Drop for GrowingFile {
    fn drop(&mut self) {
        self.tell(Growth::Abandoned);
    }
}

impl EarlyUploads {
    pub fn new(context: Arc<StoreContext>, head: Head, began: SaveStart, slot: PathBuf) -> Self {
        let (announced, pace, room) = Default::default();
        let start = Start { context, head, began, slot, announced, pace, room };
        Self { start: start.into(), uploads: Mutex::default() }
    }

    /// Starts on a file that has `len` bytes so far, unless earlier saves or too many files are on their way.
    pub fn begin(
        &self,
        path: &str,
        mode: Option<u32>,
        file: Arc<File>,
        len: u64,
    ) -> Option<GrowingFile> {
        let mut uploads = self.uploads.locked();
        uploads.retain(|upload| !upload.1.0.is_finished());
        if uploads.len() == MAX_UNDER_WAY || self.start.context.queue.count() > 0 {
            return None;
        }
        let (teller, growth) = watch::channel(Growth::Growing(len));
        let upload = self.start.clone().send(path.to_owned(), mode, file, growth);
        uploads.push(Upload(teller.clone(), Task(runtime().ok()?.spawn(upload))));
        Some(GrowingFile { growth: teller, start: self.start.clone(), last: WriterTimes::now() })
    }

    pub fn have_begun(&self) -> bool {
        self.start.announced.initialized() || !self.uploads.locked().is_empty()
    }

    /// Those that may still be under way, which now go as fast as they can.
    pub fn hand_over(&self) -> Vec<Task<Result<()>>> {
        self.start.room.set(MAX_UPLOADS);
        self.uploads.locked().drain(..).map(|upload| upload.1).collect()
    }

    /// Ends them all, and says whether the store has been told of the draft.
    pub async fn give_up(&self) -> bool {
        let uploads = std::mem::take(&mut *self.uploads.locked());
        uploads.iter().for_each(|upload| _ = upload.0.send_replace(Growth::Abandoned));
        for upload in uploads {
            let _ = upload.1.join().await;
        }
        self.start.announced.get().is_some_and(Result::is_ok)
    }
}

impl Start {
    async fn send(
        self: Arc<Self>,
        path: String,
        mode: Option<u32>,
        file: Arc<File>,
        growth: watch::Receiver<Growth>,
    ) -> Result<()> {
        let announced = self.announced.get_or_init(|| self.announce()).await;
        let Announced { head, in_store, journal } = announced.as_ref().map_err(Clone::clone)?;
        let (store, key) = (self.context.store.clone(), Attempt::of(head).file(&path));
        if in_store.contains(&path) {
            return Err(conflict::file_is_there(&store, head, &path));
        }
        let (head, journal) = (head.clone(), journal.clone());
        let notes = UploadNotes { store: store.clone(), head, path, journal, is_early: true };
        store
            .send_growing(
                NewObject { key: &key, mode },
                file,
                growth,
                self.room.clone(),
                Arc::new(notes),
            )
            .await
    }

    /// The journal starts with the head, for whoever finds the draft after a kill.
    async fn announce(&self) -> Result<Announced> {
        let (head, in_store) =
            commit::announce_draft(&self.context, &self.head, &self.began).await?;
        let (url, store) =
            (self.context.location.as_str().into(), self.context.store.name().into());
        let line = checkpoint::seal(&AnnouncedDraft { url, store, head: head.clone() });
        let path = self.slot.join(JOURNAL);
        let open = move || {
            let mut journal = private().append(true).create(true).open(path).ok()?;
            journal.write_all(line.as_bytes()).ok().map(|()| Arc::new(journal))
        };
        Ok(Announced { head, in_store, journal: unblock(open).await? })
    }
}

/// Deletes what a draft that was never staged has sent, and then its slot.
pub(super) async fn clear(context: &StoreContext, id: Option<String>, head: &Head) -> Result<()> {
    delete::abandon(&context.store, head).await?;
    let area = context.area.clone();
    unblock(move || id.and_then(|id| area.open(&id).ok()?).map(StagingSlot::remove)).await.map(drop)
}
