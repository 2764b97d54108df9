//! The one read of a sample that all who want it share.

use std::{
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::Notify;

use crate::{
    Result,
    disk::{LeadArea, Stored},
    store::{Sighting, Watch},
    sys::{Lock, Reservation, Task},
};

/// Is told the index of a sample that had to be fetched, before the cache has it.
pub(super) type OnFetch = Arc<dyn Fn(u64) + Send + Sync>;

/// What a watcher is told, with the time on the store's clock.
#[derive(Debug, Clone)]
pub(crate) enum ReadEvent {
    /// With the size of the read, where that is not the sample's own.
    Started(Duration, Option<u64>),
    /// With its marks, if the sample is on the disk by now.
    Ended(Duration, Result<Bytes>, Option<Marks>),
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Marks {
    pub late: bool,
    /// Nobody holds the bytes, but somebody will come for them.
    pub awaited: bool,
    pub for_other_process: bool,
    pub from_group: bool,
    /// Its sample came from a store, and was not found in the cache after all. This is true before
    /// the cache has the sample.
    pub fetched: bool,
    /// The consumer has overtaken the lead that asked for it, which so needs no copy.
    pub is_passed: bool,
    /// Its sample was on the disk, and the store was only asked for its version.
    pub cached: bool,
}

#[derive(Default)]
struct Stage {
    started: Option<ReadEvent>,
    ended: Option<(Duration, Result<Bytes>)>,
    stored: Option<Stored>,
    watchers: Vec<Box<dyn Fn(ReadEvent) + Send>>,
    marks: Marks,
    group_hits: Vec<Arc<AtomicU64>>,
}

impl Stage {
    fn on_disk(&self) -> Option<Marks> {
        matches!(self.stored, Some(Stored::Kept)).then_some(self.marks)
    }
}

pub(super) struct State {
    stage: Mutex<Stage>,
    changed: Notify,
    /// Sends the task to the front of the queue.
    pub hurry: Arc<Notify>,
    watch: Arc<Watch>,
    /// Where it goes if the cache has no room to keep it.
    pub lead: OnceLock<Weak<LeadArea>>,
    /// Of whoever started it.
    pub on_fetch: OnceLock<OnFetch>,
    /// The task, which ends when all that are on it have been dropped.
    pub task: OnceLock<Arc<Task<()>>>,
    /// What it took of a loader's window on arrival, where its size was not known beforehand.
    pub memory: OnceLock<Reservation>,
}

/// The read is cancelled when the last of these is dropped.
#[derive(Clone)]
pub(crate) struct PendingRead(pub(super) Arc<State>);

impl PendingRead {
    pub(super) fn new(hurry: Arc<Notify>, watch: Arc<Watch>) -> Self {
        Self(Arc::new(State {
            stage: Mutex::default(),
            changed: Notify::new(),
            hurry,
            watch,
            lead: OnceLock::new(),
            on_fetch: OnceLock::new(),
            task: OnceLock::new(),
            memory: OnceLock::new(),
        }))
    }

    /// Stands for a read whose sample is on the disk, without holding its bytes.
    pub(super) fn of_stored(marks: Marks) -> Self {
        let this = Self::new(Arc::default(), Arc::default());
        *this.0.stage.locked() = Stage { stored: Some(Stored::Kept), marks, ..Stage::default() };
        this
    }

    pub async fn bytes(&self) -> Result<Bytes> {
        self.until(|stage| Some(stage.ended.as_ref()?.1.clone())).await
    }

    /// What the tier made of the sample.
    pub async fn stored(&self) -> Result<Stored> {
        self.bytes().await?;
        Ok(self.until(|stage| stage.stored.clone()).await)
    }

    /// What became of it, once the tier is done with it.
    pub fn outcome(&self) -> Option<Result<Stored>> {
        let stage = self.0.stage.locked();
        stage.ended.as_ref()?.1.clone().map(|_| stage.stored.clone()).transpose()
    }

    pub fn has_arrived(&self) -> bool {
        self.0.stage.locked().ended.is_some()
    }

    /// How it is getting on, or `None` while it waits for its turn.
    pub fn sighting(&self) -> Option<Sighting> {
        let has_started = self.0.stage.locked().started.is_some();
        has_started.then(|| self.0.watch.look())
    }

    /// Sends it to the front of the queue: somebody is waiting for it.
    pub fn hurry(&self) {
        self.0.hurry.notify_one();
    }

    /// Whether it counts against a loader's window for as long as it is held.
    pub fn holds_room(&self) -> bool {
        self.0.memory.get().is_some()
    }

    pub fn is_on_disk(&self) -> bool {
        self.0.stage.locked().on_disk().is_some()
    }

    /// Whether the group had all of it, so that the store was not asked. If that turns out later,
    /// `later` is counted up instead.
    pub fn came_from_group(&self, later: &Arc<AtomicU64>) -> bool {
        let mut stage = self.0.stage.locked();
        if !stage.marks.from_group && stage.ended.is_none() {
            stage.group_hits.push(later.clone());
        }
        stage.marks.from_group
    }

    pub(super) fn mark_fetched(&self, index: u64) {
        self.mark(|marks| marks.fetched = true);
        self.0.on_fetch.get().inspect(|tell| tell(index));
    }

    pub(super) fn mark_from_group(&self) {
        let mut stage = self.0.stage.locked();
        stage.marks.from_group = true;
        for count in stage.group_hits.drain(..) {
            count.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Calls `watcher` with what has happened and what will. It must not block.
    pub fn watch(&self, watcher: impl Fn(ReadEvent) + Send + 'static) {
        let mut stage = self.0.stage.locked();
        stage.started.clone().into_iter().for_each(&watcher);
        match &stage.ended {
            Some((at, result)) => watcher(ReadEvent::Ended(*at, result.clone(), stage.on_disk())),
            None => stage.watchers.push(Box::new(watcher)),
        }
    }

    /// Has the sample kept ahead of others, so that it is not late epoch after epoch.
    pub fn mark_late(&self) {
        self.mark(|marks| marks.late = true);
    }

    /// Has the sample kept for a while even if the cache is full.
    pub fn mark_awaited(&self) {
        self.mark(|marks| marks.awaited = true);
    }

    /// Has the sample handed over to another process. If it is too late for that, returns the
    /// bytes for the caller to hand over.
    pub fn hand_over(&self) -> Option<Bytes> {
        let mut stage = self.0.stage.locked();
        stage.marks.for_other_process = true;
        stage.stored.as_ref().and(stage.ended.as_ref()?.1.clone().ok())
    }

    pub(super) fn mark(&self, change: impl FnOnce(&mut Marks)) {
        change(&mut self.0.stage.locked().marks);
    }

    pub fn marks(&self) -> Marks {
        self.0.stage.locked().marks
    }

    pub(super) fn start(&self, at: Duration, shared: Option<u64>) {
        let (mut stage, event) = (self.0.stage.locked(), ReadEvent::Started(at, shared));
        stage.watchers.iter().for_each(|watcher| watcher(event.clone()));
        stage.started = Some(event);
    }

    /// With what the tier made of the sample if that is known. Only the first end counts. Returns the
    /// marks as of this moment.
    pub(super) fn end(&self, at: Duration, result: Result<Bytes>, stored: Option<Stored>) -> Marks {
        let mut stage = self.0.stage.locked();
        stage.stored = stage.stored.take().or(stored);
        let event = ReadEvent::Ended(at, result.clone(), stage.on_disk());
        stage.ended.get_or_insert((at, result));
        stage.watchers.drain(..).for_each(|watcher| watcher(event.clone()));
        self.0.changed.notify_waiters();
        stage.marks
    }

    async fn until<T>(&self, look: impl Fn(&Stage) -> Option<T>) -> T {
        loop {
            let changed = self.0.changed.notified();
            if let Some(found) = look(&self.0.stage.locked()) {
                return found;
            }
            changed.await;
        }
    }
}
