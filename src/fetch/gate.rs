//! Lets reads through to a store in the order of their need, as many at once as its pace allows.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use tokio::sync::Notify;

use super::URGENT;
use crate::{policy::pace::Pace, sync::Lock};

/// A priority, and a serial number to tell equals apart.
type Place = (u64, u64);

pub(super) struct Gate {
    pub pace: Pace,
    ceiling: usize,
    /// Reads in flight that count against the pace's limit.
    ordinary: usize,
    /// Reads in flight that are late, and count only against the ceiling.
    stragglers: usize,
    /// Bounded by those who ask: loaders and `warm` by their windows, `get` by its callers.
    queue: BTreeMap<Place, Arc<Notify>>,
    serial: u64,
}

impl Gate {
    pub fn new(pace: Pace, ceiling: usize) -> Self {
        Self { pace, ceiling, ordinary: 0, stragglers: 0, queue: BTreeMap::new(), serial: 0 }
    }

    fn let_through(&mut self) {
        while self.ordinary < self.pace.limit() && self.ordinary + self.stragglers < self.ceiling {
            let Some((_, waiter)) = self.queue.pop_first() else { return };
            self.ordinary += 1;
            waiter.notify_one();
        }
        if !self.queue.is_empty() {
            self.pace.queued();
        }
    }
}

/// A read's place in the queue, and then its place in flight, until it is dropped.
pub(super) struct Ticket {
    gate: Arc<Mutex<Gate>>,
    place: Place,
    admitted: Arc<Notify>,
    straggler: bool,
}

impl Ticket {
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
            }
        }
        self.admitted.notified().await;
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

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut gate = self.gate.locked();
        if gate.queue.remove(&self.place).is_none() {
            *(if self.straggler { &mut gate.stragglers } else { &mut gate.ordinary }) -= 1;
            gate.let_through();
        }
    }
}

/// Lets a fixed number through at a time, in the order of their need.
pub(super) struct Turnstile(Arc<Mutex<Gate>>);

impl Turnstile {
    pub fn new(at_a_time: usize) -> Self {
        Self(Arc::new(Mutex::new(Gate::new(
            Pace::new(0.0, at_a_time, Default::default()),
            at_a_time,
        ))))
    }

    pub fn ticket(&self, priority: u64) -> Ticket {
        Ticket::take(&self.0, priority)
    }
}
