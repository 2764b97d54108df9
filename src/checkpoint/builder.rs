//! The options of a store of checkpoints, and opening it.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    marker::PhantomData,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Duration,
};

use super::{
    Checkpoints, StoreContext, Uploads,
    area::{self, Area},
    queue::Queue,
    sender, staged,
    tracker::SaveTracker,
};
use crate::{
    Cache, Error, Mirror, Result,
    format::stored::bundle::CHECKPOINT,
    message::spelling::option,
    source::{Location, local_path},
    store::Uploader,
    sys::{Lock, Task, runtime, spawn, unblock},
};

/// How long opening waits to learn which names are taken and how far the order has come. A store
/// that is slower is not waited for, since saving must work without it.
const FIRST_SCAN_TIMEOUT: Duration = Duration::from_secs(2);

/// What `tailcut checkpoint flush` may do to staged parts.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct FlushOptions {
    pub overwrite: bool,
    pub any_endpoint: bool,
}

/// The options of [`Checkpoints`], or of [`blocking::Checkpoints`](crate::blocking::Checkpoints).
#[must_use]
pub struct CheckpointsBuilder<C = Checkpoints> {
    cache: Cache,
    store: OsString,
    keep: Option<u64>,
    mirrors: Vec<Mirror>,
    staging_dir: Option<PathBuf>,
    upload_rate: Option<u64>,
    uploads: bool,
    flush: Option<FlushOptions>,
    opens: PhantomData<fn() -> C>,
}

impl Cache {
    /// Starts to open the checkpoints under a path or a `file://`, `s3://`, `gs://` or `az://` URL.
    pub fn checkpoints(&self, store: impl AsRef<OsStr>) -> CheckpointsBuilder {
        CheckpointsBuilder::new(self, store.as_ref())
    }

    /// The stores that staged checkpoints are waiting for, and what is wrong with those whose
    /// record cannot be read. This blocks.
    #[doc(hidden)]
    pub fn staged_stores(&self, staging_dir: Option<&Path>) -> Result<(Vec<String>, Vec<Error>)> {
        let area = area_of(self, staging_dir)?;
        match &area {
            Area::Broken(error) => return Err(error.clone()),
            Area::Nowhere => {
                return Err(Error::invalid(format_args!(
                    "with a cache size of 0 there is no folder to flush; give the {} or the {} that the save had",
                    option("cache_size"),
                    option("staging_dir")
                )));
            }
            Area::Folder(folder) if !folder.exists() => {
                tracing::warn!("the staging folder {} does not exist", folder.display());
            }
            _ => {}
        }
        staged::sweep(&area);
        let (mut stores, mut errors) = (BTreeSet::new(), Vec::new());
        for (_, part) in staged::parts(&area, CHECKPOINT)? {
            match part {
                Ok(part) if part.is_sent() => {}
                Ok(part) => drop(stores.insert(part.target.url)),
                Err(error) => errors.push(error),
            }
        }
        Ok((stores.into_iter().collect(), errors))
    }
}

impl<C> CheckpointsBuilder<C> {
    pub(super) fn new(cache: &Cache, store: &OsStr) -> Self {
        Self {
            cache: cache.clone(),
            store: store.to_owned(),
            keep: None,
            mirrors: Vec::new(),
            staging_dir: None,
            upload_rate: None,
            uploads: true,
            flush: None,
            opens: PhantomData,
        }
    }

    /// After each commit of this program's, keeps `count` of the checkpoints whose names differ
    /// from its only in their numbers, and deletes those before them, abandoned attempts included.
    /// Copies, links and checkpoints that were put back stay. By default nothing is deleted.
    pub fn keep(mut self, count: u64) -> Self {
        self.keep = Some(count);
        self
    }

    /// Stages in this folder, within its disk's free space, and not in the cache folder. It may
    /// outlive the job's scratch space.
    pub fn staging_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.staging_dir = Some(folder.into());
        self
    }

    /// Adds a copy of the store from which files may be loaded. Each is checked against its sum,
    /// so the copy may be made in any way. Saves, records and `latest` stay with the store.
    pub fn mirror(mut self, mirror: impl Into<Mirror>) -> Self {
        self.mirrors.push(mirror.into());
        self
    }

    /// The most bytes a second that uploads may take.
    pub fn upload_rate(mut self, bytes: u64) -> Self {
        self.upload_rate = Some(bytes);
        self
    }

    /// With `false`, saves are only staged, and those that earlier processes staged are left alone.
    pub fn uploads(mut self, uploads: bool) -> Self {
        self.uploads = uploads;
        self
    }

    /// What earlier processes staged is this one's business: its refusals are errors, and may be
    /// overruled, and `keep` applies to it.
    #[doc(hidden)]
    pub fn flush(mut self, overwrite: bool, any_endpoint: bool) -> Self {
        self.flush = Some(FlushOptions { overwrite, any_endpoint });
        self
    }

    pub(super) async fn open_checkpoints(self) -> Result<Checkpoints> {
        let Self { cache, store, keep, mirrors, staging_dir, upload_rate, uploads, flush, .. } =
            self;
        if keep == Some(0) {
            return Err(Error::invalid("keeping 0 checkpoints would leave none; keep 1 or more"));
        }
        if upload_rate == Some(0) {
            return Err(Error::invalid(format_args!(
                "at an upload rate of 0 nothing would arrive; raise {}",
                option("upload_rate")
            )));
        }
        let open = move || {
            let location = Location::parse(store.to_str().ok_or_else(|| {
                Error::invalid(format_args!("{} is not UTF-8; rename it", store.display()))
            })?)?;
            let reading = cache.clone();
            let yield_to = Arc::new(move || reading.reads_are_waiting());
            let store =
                Uploader::open(&location, cache.settings(), cache.limits(), upload_rate, yield_to)?;
            let context = StoreContext {
                area: area_of(&cache, staging_dir.as_deref())?,
                prefix: area::prefix(location.as_str()),
                store: Arc::new(store),
                tracker: Mutex::new(SaveTracker::new()),
                queue: Queue::new(),
                cache,
                location,
                keep,
                mirrors,
                uploads,
                flush,
            };
            if uploads {
                staged::sweep(&context.area);
                // A job may open one store to start from, and then the one that it resumes.
                staged::drop_old_copies(&context.area, &context.prefix, 1);
                for (id, part) in staged::parts(&context.area, &context.prefix)? {
                    if !part.as_ref().is_ok_and(|part| part.is_sent()) {
                        if let (Ok(part), Some(_)) = (&part, flush) {
                            context.tracker.locked().add_own(&part.record.head);
                        }
                        context.queue.add(id, part.as_ref().ok().map(|it| &it.record.head), false);
                    }
                }
            }
            Ok::<_, Error>(Arc::new(context))
        };
        let context = unblock(open).await??;
        let (runtime, mut tasks) = (runtime()?, Vec::new());
        if uploads {
            tasks.extend(
                (0..sender::SENDERS).map(|_| Task(runtime.spawn(sender::run(context.clone())))),
            );
        }
        // A flush saves nothing, and may have little time.
        if uploads && flush.is_none() {
            let (looking, (done, looked)) =
                (context.clone(), tokio::sync::oneshot::channel::<()>());
            tasks.push(Task(runtime.spawn(async move {
                let _ = looking.scan().await;
                drop(done);
            })));
            spawn(async { Ok(tokio::time::timeout(FIRST_SCAN_TIMEOUT, looked).await.is_ok()) })
                .await?;
        }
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

fn area_of(cache: &Cache, staging_dir: Option<&Path>) -> Result<Area> {
    Ok(match (staging_dir, cache.tier()) {
        (Some(folder), _) => {
            Area::Folder(std::path::absolute(local_path(folder)?).map_err(|error| {
                Error::invalid(format_args!(
                    "\"{}\" cannot be a staging folder: {error}",
                    folder.display()
                ))
            })?)
        }
        (None, Ok(tier)) => Area::Cache(tier),
        (None, Err(_)) if cache.wants_no_disk() => Area::Nowhere,
        (None, Err(error)) => Area::Broken(Error::new(
            error.kind(),
            format_args!(
                "checkpoints cannot be staged: {error}; mend that, or give a {}",
                option("staging_dir")
            ),
        )),
    })
}
