//! The options of a store of checkpoints, and opening it.

use std::{
    ffi::{OsStr, OsString},
    marker::PhantomData,
    path::PathBuf,
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Duration,
};

use tokio::{sync::oneshot, time::timeout};

use super::{
    Checkpoints, Uploads,
    area::{self, Area},
    context::{FlushOptions, StoreContext, StoreOptions},
    early,
    queue::{SENDERS, UploadQueue, Whose},
    sender, staged,
    tracker::SaveTracker,
    unstaged::{self, AnnouncedDraft},
};
use crate::{
    Cache, Error, Mirror, Result,
    source::Location,
    store::Uploader,
    sys::{Task, runtime, spawn, unblock},
};

/// How long opening waits to learn which names are taken and how far the order has come. A store
/// that is slower is not waited for, since saving must work without it.
const FIRST_SCAN_TIMEOUT: Duration = Duration::from_secs(2);

/// The options of [`Checkpoints`], or of [`blocking::Checkpoints`](crate::blocking::Checkpoints).
#[must_use]
pub struct CheckpointsBuilder<C = Checkpoints> {
    cache: Cache,
    store: OsString,
    options: StoreOptions,
    opens: PhantomData<fn() -> C>,
}

impl Cache {
    /// Starts to open the checkpoints under a path or a `file://`, `s3://`, `gs://` or `az://` URL.
    pub fn checkpoints(&self, store: impl AsRef<OsStr>) -> CheckpointsBuilder {
        CheckpointsBuilder::new(self, store.as_ref())
    }
}

impl<C> CheckpointsBuilder<C> {
    pub(crate) fn new(cache: &Cache, store: &OsStr) -> Self {
        let options = StoreOptions { uploads: true, ..StoreOptions::default() };
        Self { cache: cache.clone(), store: store.to_owned(), options, opens: PhantomData }
    }

    /// After each commit of this program's, keeps `count` of the checkpoints whose names differ
    /// from its only in their numbers, and deletes those before them, abandoned attempts included.
    /// Copies, links and checkpoints that were put back stay. By default nothing is deleted.
    pub fn keep(mut self, count: u64) -> Self {
        self.options.keep = Some(count);
        self
    }

    /// Stages in this folder, within its disk's free space, and not in the cache folder. It may
    /// outlive the job's scratch space.
    pub fn staging_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.staging_dir = Some(folder.into());
        self
    }

    /// Adds a copy of the store from which files may be loaded. Each is checked against its sum,
    /// so the copy may be made in any way. Saves, records and `latest` stay with the store.
    pub fn mirror(mut self, mirror: impl Into<Mirror>) -> Self {
        self.options.mirrors.push(mirror.into());
        self
    }

    /// The most bytes a second that uploads may take.
    pub fn upload_rate(mut self, bytes: u64) -> Self {
        self.options.upload_rate = Some(bytes);
        self
    }

    /// With `false`, saves are only staged, and those that earlier processes staged are left alone.
    pub fn uploads(mut self, uploads: bool) -> Self {
        self.options.uploads = uploads;
        self
    }

    /// What earlier processes staged is this one's business: its refusals are errors, and may be
    /// overruled, and `keep` applies to it.
    #[doc(hidden)]
    pub fn flush(mut self, overwrite: bool, any_endpoint: bool) -> Self {
        self.options.flush = Some(FlushOptions { overwrite, any_endpoint });
        self
    }

    pub(crate) async fn open_checkpoints(self) -> Result<Checkpoints> {
        let Self { cache, store, options, .. } = self;
        let (context, abandoned) =
            unblock(move || open_context(cache, parse_store(&store)?, options)).await??;
        let context = Arc::new(context);
        let (runtime, mut tasks) = (runtime()?, Vec::new());
        if context.options.uploads {
            tasks.extend((0..SENDERS).map(|_| Task(runtime.spawn(sender::run(context.clone())))));
            let (context, (done, scanned)) = (context.clone(), oneshot::channel());
            tasks.push(Task(runtime.spawn(async move {
                // A flush saves nothing, and may have little time.
                if context.options.flush.is_none() {
                    let _ = context.survey().await;
                }
                for (id, draft) in abandoned {
                    let _ = early::clear(&context, Some(id), &draft.head).await;
                }
                let _ = done.send(());
            })));
            spawn(async { Ok(timeout(FIRST_SCAN_TIMEOUT, scanned).await.is_ok()) }).await?;
        }
        crate::sys::meters::watch(Arc::<StoreContext>::downgrade(&context));
        let (detached, process) = (AtomicBool::new(false), std::process::id());
        Ok(Checkpoints(Arc::new(Uploads { context, tasks, detached, process })))
    }
}

impl CheckpointsBuilder {
    /// Opens the store, and goes on with the uploads that an earlier process left. This works
    /// while the store is down.
    pub async fn open(self) -> Result<Checkpoints> {
        self.open_checkpoints().await
    }
}

fn parse_store(store: &OsStr) -> Result<Location> {
    Location::parse(store.to_str().ok_or_else(|| {
        Error::invalid(format_args!("{} is not UTF-8; rename it", store.display()))
    })?)
}

/// With what earlier processes staged in its queue, and the drafts that they were uploading when
/// they were killed. This blocks.
pub(super) fn open_context(
    cache: Cache,
    location: Location,
    options: StoreOptions,
) -> Result<(StoreContext, Vec<(String, AnnouncedDraft)>)> {
    if options.keep == Some(0) {
        return Err(Error::invalid("keeping 0 checkpoints would leave none; keep 1 or more"));
    }
    let (reading, rate) = (cache.clone(), options.upload_rate);
    let reads_are_due = Arc::new(move || reading.reads_are_waiting());
    let store = Uploader::open(&location, cache.settings(), cache.limits(), rate, reads_are_due)?;
    if let Ok(tier) = cache.tier() {
        store.on_sending.get_or_init(|| Box::new(move || tier.tell_of_uploads()));
    }
    let area = Area::of(&cache, options.staging_dir.as_deref())?;
    let prefix = area::prefix(location.as_str());
    let (queue, mut tracker) = (UploadQueue::default(), SaveTracker::new(options.keep));
    let mut abandoned = Vec::new();
    if options.uploads {
        staged::sweep(&area);
        abandoned = unstaged::find(&area, &prefix);
        abandoned.retain(|(_, draft)| draft.store == store.name());
        // A job may open one store to start from, and then the one that it resumes.
        staged::drop_old_copies(&area, &prefix, 1);
        for (id, part) in staged::parts(&area, &prefix)? {
            let head = match part {
                Ok(part) if part.sent => continue,
                part => part.ok().map(|part| part.record.head),
            };
            if let (Some(head), Some(_)) = (&head, options.flush) {
                tracker.add_own(head);
            }
            queue.add(
                id,
                head.as_ref(),
                if options.flush.is_some() { Whose::Flushed } else { Whose::Leftover },
            );
        }
    }
    let (tracker, (unindexed, handovers)) = (Mutex::new(tracker), Default::default());
    let context = StoreContext {
        cache,
        location,
        store,
        area,
        prefix,
        options,
        queue,
        tracker,
        unindexed,
        handovers,
    };
    Ok((context, abandoned))
}
