//! Lets reads through to a store in the order of their need, as many at once as its pace allows.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use tokio::sync::Notify;

use super::URGENT;
use crate::{policy::request::stats::StoreStats, sys::Lock};

/// For `warm` and `prefetch`, while no loader has said what it holds.
const DEFAULT_ROOM: u64 = 512 << 20;

/// A priority, and a serial number to tell equals apart.
type Place = (u64, u64);

pub(crate) struct Gate {
    pub stats: StoreStats,
    ceiling: usize,
    /// Reads in flight that count against the pace's limit.
    ordinary: usize,
    /// Reads in flight that are late, and count only against the ceiling.
    stragglers: usize,
    /// Bounded by those who ask: loaders and `warm` by their windows, `get` by its callers.
    queue: BTreeMap<Place, Arc<Notify>>,
    serial: u64,
    /// Bytes that arrived unannounced and are still held, and what their holders make room for.
    held: u64,
    pub room: u64,
}

impl Gate {
    pub fn new(stats: StoreStats, ceiling: usize) -> Self {
        Self {
            stats,
            ceiling,
            ordinary: 0,
            stragglers: 0,
            queue: BTreeMap::new(),
            serial: 0,
            held: 0,
            room: 0,
        }
    }

    fn let_through(&mut self) {
        while self.ordinary < self.stats.limit() && self.ordinary + self.stragglers < self.ceiling {
            let full = self.held > if self.room == 0 { DEFAULT_ROOM } else { self.room };
            let Some(next) =
                self.queue.first_entry().filter(|next| !full || next.key().0 == URGENT)
            else {
                return;
            };
            self.ordinary += 1;
            next.remove().notify_one();
        }
        if !self.queue.is_empty() {
            self.stats.queued();
        }
    }
}

/// A read's place in the queue, and then its place in flight, until it is dropped.
pub(crate) struct Permit {
    gate: Arc<Mutex<Gate>>,
    place: Place,
    admitted: Arc<Notify>,
    straggler: bool,
}

impl Permit {
    pub fn take(gate: &Arc<Mutex<Gate>>, priority: u64) -> Self {
        let (mut locked, admitted) = (gate.locked(), Arc::new(Notify::new()));
        locked.serial += 1;
        let place = (priority, locked.serial);
        locked.queue.insert(place, admitted.clone());
        locked.let_through();
        Self { gate: gate.clone(), place, admitted, straggler: false }
    }

    /// Waits for its turn, and goes to the front if `hurry` is notified meanwhile.
    pub async fn wait(&mut self, hurry: &Notify) {
        tokio::select! {
            biased;
            () = self.admitted.notified() => return,
            () = hurry.notified() => {}
        }
        {
            let mut gate = self.gate.locked();
            if let Some(waiter) = gate.queue.remove(&self.place) {
                self.place.0 = URGENT;
                gate.queue.insert(self.place, waiter);
                gate.let_through();
            }
        }
        self.admitted.notified().await;
    }

    /// Whether a caller is waiting for its read.
    pub fn is_urgent(&self) -> bool {
        self.place.0 == URGENT
    }

    /// A late read must not hold up the reads behind it.
    pub fn step_aside(&mut self, gate: &mut Gate) {
        if !std::mem::replace(&mut self.straggler, true) {
            gate.ordinary -= 1;
            gate.stragglers += 1;
            gate.let_through();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut gate = self.gate.locked();
        if gate.queue.remove(&self.place).is_none() {
            *(if self.straggler { &mut gate.stragglers } else { &mut gate.ordinary }) -= 1;
            gate.let_through();
        }
    }
}

/// Lets a fixed number through at a time, in the order of their need.
pub(crate) struct Turnstile(Arc<Mutex<Gate>>);

impl Turnstile {
    pub fn new(at_a_time: usize) -> Self {
        Self(Arc::new(Mutex::new(Gate::new(
            StoreStats::new(0.0, at_a_time, Default::default()),
            at_a_time,
        ))))
    }

    pub fn has_a_queue(&self) -> bool {
        !self.0.locked().queue.is_empty()
    }

    pub fn permit(&self, priority: u64) -> Permit {
        Permit::take(&self.0, priority)
    }
}

/// A key list has no sizes, so its windows are filled by guesswork. These keep count of what really
/// arrived, and the gate stops reads ahead while that is more than there is room for.
pub(crate) struct Weight {
    gate: Arc<Mutex<Gate>>,
    held: u64,
    room: u64,
}

impl Weight {
    pub(crate) fn new(gate: &Arc<Mutex<Gate>>, held: u64, room: u64) -> Self {
        let (mut locked, room) = (gate.locked(), room.min(1 << 48));
        (locked.held, locked.room) = (locked.held + held, locked.room + room);
        locked.let_through();
        Self { gate: gate.clone(), held, room }
    }
}

impl Drop for Weight {
    fn drop(&mut self) {
        let mut gate = self.gate.locked();
        (gate.held, gate.room) = (gate.held - self.held, gate.room - self.room);
        gate.let_through();
    }
}
