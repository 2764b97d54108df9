//! Looks the window's samples up in the tier, off the consumer's thread, and starts the misses.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    task::Waker,
};

use bytes::Bytes;
use futures::task::AtomicWaker;

use crate::{
    Error,
    fetch::{Fetcher, Flight, News},
    sync::Lock,
};

pub(super) enum Event {
    /// With its bytes, unless another process is to read them.
    Hit {
        size: u64,
        bytes: Option<Bytes>,
    },
    Miss(Flight),
    Failed(Error),
    News(News),
}

/// What has happened since the consumer last looked: at most three events for each sample in the window.
#[derive(Default)]
pub(super) struct Inbox {
    events: Mutex<Vec<(u64, Event)>>,
    waker: AtomicWaker,
}

impl Inbox {
    pub fn take(&self, waker: &Waker) -> Vec<(u64, Event)> {
        self.waker.register(waker);
        std::mem::take(&mut self.events.locked())
    }

    fn send(inbox: &Weak<Self>, events: impl IntoIterator<Item = (u64, Event)>) {
        if let Some(inbox) = inbox.upgrade() {
            inbox.events.locked().extend(events);
            inbox.waker.wake();
        }
    }

    /// Reports the flight of the sample at `position`, and all that becomes of it.
    pub fn follow(inbox: &Weak<Self>, position: u64, flight: Flight) {
        Self::send(inbox, [(position, Event::Miss(flight.clone()))]);
        let inbox = inbox.clone();
        flight.watch(move |news| Self::send(&inbox, [(position, Event::News(news))]));
    }
}

/// Reads that were started for the next epoch, by index, and whether for that epoch alone.
pub(super) struct Ahead {
    epoch: u64,
    flights: HashMap<u64, (Flight, bool)>,
    /// Its epoch has begun, and starts its own reads from now on.
    closed: bool,
}

impl Ahead {
    pub fn new(epoch: u64) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { epoch, flights: HashMap::new(), closed: false }))
    }

    pub fn keep_only_for(&mut self, epoch: u64) {
        self.closed = true;
        if epoch != self.epoch {
            self.flights.clear();
        }
    }

    pub fn start(
        ahead: &Weak<Mutex<Self>>,
        fetcher: &Arc<Fetcher>,
        indices: Vec<u64>,
        first_priority: u64,
    ) {
        for (priority, index) in
            (first_priority..).zip(indices).filter(|&(_, index)| fetcher.resident(index).is_none())
        {
            let Some(ahead) = ahead.upgrade() else { return };
            let mut ahead = ahead.locked();
            if !ahead.closed
                && let Ok(started) = fetcher.fly(index, priority)
            {
                ahead.flights.entry(index).or_insert(started);
            }
        }
    }
}

/// A run of the window's samples, for one thread to look up.
pub(super) struct Lookup {
    pub fetcher: Arc<Fetcher>,
    pub inbox: Weak<Inbox>,
    pub carried: Arc<Mutex<Ahead>>,
    pub want_bytes: bool,
    pub first_priority: u64,
    /// Positions and indices.
    pub samples: Vec<(u64, u64)>,
}

impl Lookup {
    pub fn run(self) {
        let mut hits = Vec::with_capacity(self.samples.len());
        for (priority, &(position, index)) in (self.first_priority..).zip(&self.samples) {
            if self.inbox.strong_count() == 0 {
                return;
            }
            let carried = self.carried.locked().flights.remove(&index);
            // What was fetched for this epoch is no hit, however early that was.
            let hit = if matches!(carried, Some((_, true))) { None } else { self.hit(index) };
            match hit.ok_or_else(|| carried.map_or_else(|| self.fetcher.fly(index, priority), Ok)) {
                Ok(hit) => hits.push((position, hit)),
                Err(Ok((flight, _))) => Inbox::follow(&self.inbox, position, flight),
                Err(Err(error)) => hits.push((position, Event::Failed(error))),
            }
        }
        Inbox::send(&self.inbox, hits);
    }

    fn hit(&self, index: u64) -> Option<Event> {
        if !self.want_bytes
            && let Some(size) = self.fetcher.resident(index)
        {
            return Some(Event::Hit { size, bytes: None });
        }
        self.fetcher
            .local(index)
            .map(|bytes| Event::Hit { size: bytes.len() as u64, bytes: Some(bytes) })
    }
}
