//! Looks the window's samples up in the tier, off the consumer's thread, and starts the misses.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    task::Waker,
    time::Duration,
};

use bytes::Bytes;
use futures::task::AtomicWaker;

use crate::{
    Error,
    read::{Fetcher, Hit, PendingRead, ReadEvent},
    sys::{self, Lock, Quota},
};

pub(super) enum Event {
    /// With its bytes, unless another process is to read them.
    Local {
        size: u64,
        bytes: Option<Bytes>,
        hit: bool,
    },
    Miss(PendingRead),
    Failed(Error),
    ReadEvent(ReadEvent),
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

    /// Reports the pending read of the sample at `position`, and all that becomes of it.
    pub fn follow(inbox: &Weak<Self>, position: u64, pending: PendingRead) {
        Self::send(inbox, [(position, Event::Miss(pending.clone()))]);
        let inbox = inbox.clone();
        pending.watch(move |event| Self::send(&inbox, [(position, Event::ReadEvent(event))]));
    }
}

/// Reads that were started for `epoch` and those after it.
pub(super) struct Ahead {
    epoch: u64,
    /// By index: the first epoch that wants it, and whether it was started for that alone.
    reads: HashMap<u64, (u64, (PendingRead, bool))>,
    /// Its epoch has begun, and starts its own reads from now on.
    closed: bool,
}

impl Ahead {
    pub fn new(epoch: u64) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { epoch, reads: HashMap::new(), closed: false }))
    }

    /// Returns the reads for the epochs after `epoch`, which has begun.
    pub fn keep_only_for(&mut self, epoch: u64) -> Arc<Mutex<Self>> {
        self.closed = true;
        if epoch != self.epoch {
            self.reads.clear();
        }
        let later = Self::new(epoch.wrapping_add(1));
        later.locked().reads.extend(self.reads.extract_if(|_, (first, _)| *first != epoch));
        later
    }

    /// Each index comes after its epoch.
    pub fn start(ahead: &Weak<Mutex<Self>>, fetcher: &Arc<Fetcher>, indices: Vec<(u64, u64)>) {
        let mut missing: Vec<_> = (indices.into_iter().zip(std::iter::repeat(sys::now())))
            .filter(|&((_, index), _)| fetcher.resident(index).is_none())
            .collect();
        let Some(ahead) = ahead.upgrade() else { return };
        let mut ahead = ahead.locked();
        missing.retain(|((_, index), _)| !ahead.closed && !ahead.reads.contains_key(index));
        let wanted: Vec<_> =
            missing.iter().map(|&((_, index), priority)| (index, priority)).collect();
        let started = fetcher.start_reads(&wanted, None).unwrap_or_default();
        for (((epoch, index), _), started) in missing.into_iter().zip(started) {
            ahead.reads.entry(index).or_insert((epoch, started));
        }
    }
}

/// Misses that are started together, when the last lookup that shares this is done, so that
/// neighbours in a shard share a read.
pub(super) struct Misses {
    pub fetcher: Arc<Fetcher>,
    pub inbox: Weak<Inbox>,
    /// Positions, each with its index and priority.
    pub found: Mutex<Vec<(u64, (u64, Duration))>>,
    pub window: Arc<Quota>,
}

impl Drop for Misses {
    fn drop(&mut self) {
        let (positions, wanted): (Vec<_>, Vec<_>) = self.found.locked().drain(..).unzip();
        if wanted.is_empty() || self.inbox.strong_count() == 0 {
            return;
        }
        match self.fetcher.start_reads(&wanted, Some(&self.window)) {
            Ok(reads) => positions
                .into_iter()
                .zip(reads)
                .for_each(|(position, (pending, _))| Inbox::follow(&self.inbox, position, pending)),
            Err(error) => Inbox::send(
                &self.inbox,
                positions.into_iter().map(|position| (position, Event::Failed(error.clone()))),
            ),
        }
    }
}

/// A run of the window's samples, for one thread to look up.
pub(super) struct Lookup {
    pub misses: Arc<Misses>,
    pub carried: Arc<Mutex<Ahead>>,
    pub want_bytes: bool,
    pub needed_at: Duration,
    /// Positions and indices.
    pub samples: Vec<(u64, u64)>,
}

impl Lookup {
    pub fn run(self) {
        let Misses { inbox, found, .. } = &*self.misses;
        let mut local = Vec::with_capacity(self.samples.len());
        let to_read = self.samples.iter().filter(|_| self.want_bytes).map(|&(_, index)| index);
        let mut hits = self.misses.fetcher.hits(&to_read.collect::<Vec<_>>()).into_iter();
        for (priority, &(position, index)) in std::iter::repeat(self.needed_at).zip(&self.samples) {
            let hit = hits.next().flatten();
            if inbox.strong_count() == 0 {
                return;
            }
            let carried = self.carried.locked().reads.remove(&index).map(|(_, pending)| pending);
            // What was fetched for this epoch is no hit, however early that was. It may be
            // fetched while it is looked up.
            let is_ours = || matches!(&carried, Some((pending, true)) if pending.was_fetched());
            let event =
                if is_ours() { None } else { self.local(index, hit).filter(|_| !is_ours()) };
            match (event, carried) {
                (Some(event), _) => local.push((position, event)),
                (None, Some((pending, _))) => Inbox::follow(inbox, position, pending),
                (None, None) => found.locked().push((position, (index, priority))),
            }
        }
        Inbox::send(inbox, local);
    }

    fn local(&self, index: u64, hit: Option<Hit<'_>>) -> Option<Event> {
        let fetcher = &self.misses.fetcher;
        let with_bytes = |hit| {
            move |bytes: Bytes| Event::Local { size: bytes.len() as u64, bytes: Some(bytes), hit }
        };
        let on_disk = match self.want_bytes {
            true => hit.and_then(|hit| hit.read()).map(with_bytes(true)),
            false => {
                fetcher.resident(index).map(|size| Event::Local { size, bytes: None, hit: true })
            }
        };
        on_disk.or_else(|| fetcher.in_memory(index).map(with_bytes(false)))
    }
}
