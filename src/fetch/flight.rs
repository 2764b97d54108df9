//! The one read of a sample that all who want it share.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::Notify;

use super::{Fetcher, URGENT, gate::Ticket};
use crate::{
    Content, Request, Result,
    policy::eviction::Purpose,
    sync::{Lock, Task, runtime},
    tier::{Claim, Stored},
};

/// A sample is normally on disk by the time that it is handed out, but not if that takes longer.
const WRITE_GRACE: Duration = Duration::from_millis(50);
/// How long another process's claim is honoured, besides the time that the bytes take at `LEASE_RATE`.
const LEASE: Duration = Duration::from_secs(3);
const LEASE_RATE: f64 = 10e6;
const MAX_POLL: Duration = Duration::from_millis(20);

/// What a watcher is told, with the time on the store's clock.
#[derive(Debug, Clone)]
pub(crate) enum News {
    Started(Duration),
    Ended(Duration, Result<Bytes>),
}

type Watcher = Box<dyn Fn(News) + Send>;

#[derive(Default)]
struct Stage {
    started: Option<Duration>,
    ended: Option<(Duration, Result<Bytes>)>,
    stored: Option<Stored>,
    watchers: Vec<Watcher>,
    late: bool,
    /// Nobody holds the bytes, but somebody will come for them.
    awaited: bool,
    for_other_process: bool,
}

#[derive(Default)]
struct State {
    stage: Mutex<Stage>,
    changed: Notify,
    hurry: Notify,
}

pub(super) struct Handle {
    state: Arc<State>,
    _task: Task<()>,
}

/// The read is cancelled when the last of these is dropped.
#[derive(Clone)]
pub(crate) struct Flight(Arc<Handle>);

impl Fetcher {
    /// Joins the flight of a sample, or starts it, and says whether it is new.
    pub fn fly(self: &Arc<Self>, index: u64, priority: u64) -> Result<(Flight, bool)> {
        let runtime = runtime()?;
        let mut flights = self.flights.locked();
        if let Some(handle) = flights.get(&index).and_then(Weak::upgrade) {
            drop(flights);
            if priority == URGENT {
                handle.state.hurry.notify_one();
            }
            return Ok((Flight(handle), false));
        }
        let state = Arc::new(State::default());
        let journey = Journey { fetcher: self.clone(), index, state: state.clone() };
        let handle = Arc::new(Handle {
            state,
            _task: Task(runtime.spawn(journey.run(self.store.ticket(priority)))),
        });
        flights.insert(index, Arc::downgrade(&handle));
        Ok((Flight(handle), true))
    }
}

impl Flight {
    pub async fn bytes(&self) -> Result<Bytes> {
        self.0.state.until(|stage| Some(stage.ended.as_ref()?.1.clone())).await
    }

    /// What the tier made of the sample.
    pub async fn stored(&self) -> Result<Stored> {
        self.bytes().await?;
        Ok(self.0.state.until(|stage| stage.stored.clone()).await)
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.0.state.stage.locked().stored, Some(Stored::Kept))
    }

    /// Calls `watcher` with what has happened and what will. It must not block.
    pub fn watch(&self, watcher: impl Fn(News) + Send + 'static) {
        let mut stage = self.0.state.stage.locked();
        stage.started.into_iter().for_each(|at| watcher(News::Started(at)));
        match &stage.ended {
            Some((at, result)) => watcher(News::Ended(*at, result.clone())),
            None => stage.watchers.push(Box::new(watcher)),
        }
    }

    /// Has the sample kept ahead of others, so that it is not late epoch after epoch.
    pub fn mark_late(&self) {
        self.0.state.stage.locked().late = true;
    }

    /// Has the sample kept for a while even if the cache is full.
    pub fn mark_awaited(&self) {
        self.0.state.stage.locked().awaited = true;
    }

    /// Has the sample handed over to another process. If it is too late for that, returns the
    /// bytes for the caller to hand over.
    pub fn hand_over(&self) -> Option<Bytes> {
        let mut stage = self.0.state.stage.locked();
        stage.for_other_process = true;
        stage.stored.as_ref().and(stage.ended.as_ref()?.1.clone().ok())
    }
}

impl State {
    async fn until<T>(&self, look: impl Fn(&Stage) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&self.stage.locked()) {
                return found;
            }
            changed.await;
        }
    }

    fn tell(&self, stage: &mut Stage, news: News) {
        match &news {
            News::Started(at) => stage.started = Some(*at),
            News::Ended(..) if stage.ended.is_some() => {}
            News::Ended(at, result) => stage.ended = Some((*at, result.clone())),
        }
        stage.watchers.iter().for_each(|watcher| watcher(news.clone()));
        if stage.ended.is_some() {
            stage.watchers.clear();
            self.changed.notify_waiters();
        }
    }
}

/// The flight as its task sees it. Dropping this takes it off the list.
struct Journey {
    fetcher: Arc<Fetcher>,
    index: u64,
    state: Arc<State>,
}

enum Found {
    InStore(Content, Option<Claim>),
    /// Another process, or an earlier flight, brought it.
    Locally(Bytes),
}

impl Journey {
    async fn run(self, mut ticket: Ticket) {
        let (state, clock) = (self.state.clone(), self.fetcher.store.clock);
        ticket.wait(&state.hurry).await;
        state.tell(&mut state.stage.locked(), News::Started(clock.now()));
        let found = self.find(&mut ticket).await;
        let at = clock.now();
        let bytes = match &found {
            Ok(Found::InStore(Content { bytes, .. }, _) | Found::Locally(bytes)) => {
                Ok(bytes.clone())
            }
            Err(error) => Err(error.clone()),
        };
        if let Ok(found) = found {
            let writing = self.fetcher.writing.clone().read_owned().await;
            // The ticket is held through the write, which bounds the bytes that wait for the disk.
            let write = tokio::task::spawn_blocking(move || {
                self.keep(found, at);
                drop((ticket, self, writing));
            });
            let _ = tokio::time::timeout(WRITE_GRACE, write).await;
        } else {
            // Whoever hears of the error and asks again must get a new flight.
            drop(self);
        }
        state.tell(&mut state.stage.locked(), News::Ended(at, bytes));
    }

    async fn find(&self, ticket: &mut Ticket) -> Result<Found> {
        let Self { fetcher, index, .. } = self;
        let entry = fetcher.entry(*index)?;
        let mut request = Request::new(entry.key);
        request.version = Some(entry.version.to_owned()).filter(|version| !version.is_empty());
        let read = fetcher.store.read(ticket, &request, entry.size);
        let Ok(view) = &fetcher.view else { return Ok(Found::InStore(read.await?, None)) };

        let lease = LEASE + Duration::from_secs_f64(entry.size.unwrap_or(0) as f64 / LEASE_RATE);
        let (began, mut read) = (fetcher.store.clock.now(), std::pin::pin!(read));
        loop {
            let claim = view.claim(*index);
            if let Some(bytes) = fetcher.local(*index) {
                return Ok(Found::Locally(bytes));
            }
            if claim.is_some() {
                return Ok(Found::InStore(read.await?, claim));
            }
            // Past the lease the holder may be stopped, so our own read races it.
            let waited = fetcher.store.clock.now() - began;
            tokio::select! {
                content = &mut read, if waited >= lease => return Ok(Found::InStore(content?, None)),
                () = tokio::time::sleep((waited / 8).min(MAX_POLL)) => {}
            }
        }
    }

    fn keep(&self, found: Found, at: Duration) {
        let Self { fetcher, index, state } = self;
        let (late, awaited) = {
            let stage = state.stage.locked();
            (stage.late, stage.awaited)
        };
        let (bytes, stored, _claim) = match found {
            Found::Locally(bytes) if fetcher.resident(*index).is_some() => {
                (bytes, Stored::Kept, None)
            }
            Found::Locally(bytes) => (bytes, Stored::NoRoom, None),
            Found::InStore(Content { bytes, version }, claim) => {
                let wanted =
                    [(late, Purpose::Late), (true, Purpose::Sample), (awaited, Purpose::Window)];
                let purposes: Vec<_> = wanted
                    .into_iter()
                    .filter_map(|(wanted, purpose)| wanted.then_some(purpose))
                    .collect();
                fetcher.saw(*index, bytes.len() as u64);
                let stored = fetcher.keep(*index, &version, &bytes, &purposes);
                (bytes, stored, claim)
            }
        };
        if awaited && !matches!(stored, Stored::Kept) {
            fetcher.shelf.locked().put(*index, bytes.clone());
        }
        let for_other_process = {
            let mut stage = state.stage.locked();
            stage.stored = Some(stored);
            state.tell(&mut stage, News::Ended(at, Ok(bytes.clone())));
            stage.for_other_process
        };
        // Before the claim is dropped, since that is what the other process waits on.
        if for_other_process {
            fetcher.hand_over(*index, &bytes);
        }
    }
}

impl Drop for Journey {
    fn drop(&mut self) {
        let mut flights = self.fetcher.flights.locked();
        let listed = flights.get(&self.index).map(Weak::upgrade);
        if listed.as_ref().is_some_and(|handle| {
            handle.as_ref().is_none_or(|handle| Arc::ptr_eq(&handle.state, &self.state))
        }) {
            flights.remove(&self.index);
        }
        // `listed` may be the last handle of a newer flight, whose end takes this lock.
        drop(flights);
    }
}
