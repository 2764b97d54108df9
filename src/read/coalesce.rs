//! Puts wanted samples on journeys: on one that is under way, or with their neighbours on a new one.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::sync::Notify;

use super::{Fetcher, Flight, News, pending::State, task::Journey};
use crate::{
    Result,
    format::stored::shard_map::Extent,
    policy::request::merging::{Leg, What},
    store::URGENT,
    sys::{Lock, Task, runtime},
};

/// What is in flight.
#[derive(Default)]
pub(super) struct Traffic {
    pub flights: HashMap<u64, Weak<State>>,
    /// Journeys that decode blocks, under the first sample of each of their blocks, oldest first.
    pub decoding: HashMap<u64, Vec<Arc<Cabin>>>,
}

/// The flights on one journey. Where both are locked, `Traffic` is locked first.
#[derive(Default)]
pub(super) struct Cabin {
    pub seats: Mutex<Seats>,
    pub hurry: Arc<Notify>,
}

#[derive(Default)]
pub(super) struct Seats {
    pub waiting: BTreeMap<u64, Weak<State>>,
    /// Samples below this have gone by.
    pub next: u64,
    /// Once it has started: the time that is not held against it, and the size of its read.
    pub started: Option<(Duration, Option<u64>)>,
    /// It has left its task for a thread, and cannot be cancelled by being dropped.
    pub detached: bool,
    pub task: Weak<Task<()>>,
}

/// A journey that is being made up.
struct Departure {
    leg: Leg,
    priority: u64,
    aboard: Vec<(u64, Flight)>,
    blocks: Vec<u64>,
    cabin: Arc<Cabin>,
}

impl Cabin {
    /// `None` if the journey has gone past `index`, or was cancelled.
    fn board(&self, index: u64, now: Duration) -> Option<Flight> {
        let mut seats = self.seats.locked();
        let task = seats.task.upgrade();
        if index < seats.next || (task.is_none() && !seats.detached) {
            return None;
        }
        let flight = Flight::new(self.hurry.clone());
        task.into_iter().for_each(|task| drop(flight.0.task.set(task)));
        if let Some((grace, shared)) = seats.started {
            flight.tell(News::Started(now + grace, shared), None);
        }
        seats.waiting.insert(index, Arc::downgrade(&flight.0));
        Some(flight)
    }
}

impl Fetcher {
    /// Joins the flight of a sample, or starts it, and says whether it is new.
    pub fn fly(self: &Arc<Self>, index: u64, priority: u64) -> Result<(Flight, bool)> {
        self.fly_many(&[(index, priority)])?.pop().ok_or_else(|| self.no_sample(index))
    }

    /// The same for each index and its priority, with neighbours in a shard sharing a read.
    pub fn fly_many(self: &Arc<Self>, wanted: &[(u64, u64)]) -> Result<Vec<(Flight, bool)>> {
        let runtime = runtime()?;
        let mut order: Vec<usize> = (0..wanted.len()).collect();
        order.sort_unstable_by_key(|&place| wanted[place]);
        let legs: Vec<Leg> =
            order.iter().map(|&place| self.leg(wanted[place].0)).collect::<Result<_>>()?;

        let mut flights = vec![None; wanted.len()];
        let mut new: Vec<Departure> = Vec::new();
        let mut traffic = self.traffic.locked();
        for (place, leg) in order.into_iter().zip(legs) {
            let (index, priority) = wanted[place];
            let known = traffic.flights.get(&index).and_then(Weak::upgrade).map(Flight);
            let is_new = known.is_none();
            let joined = known.or_else(|| {
                traffic
                    .decoding
                    .get(&leg.samples.start)?
                    .iter()
                    .find_map(|cabin| cabin.board(index, self.store.clock.now()))
            });
            let flight = match joined {
                Some(flight) if priority == URGENT => {
                    flight.hurry();
                    flight
                }
                Some(flight) => flight,
                None => {
                    if !new.last_mut().is_some_and(|last| last.leg.absorb(&leg)) {
                        let (aboard, blocks, cabin) = Default::default();
                        new.push(Departure { leg: leg.clone(), priority, aboard, blocks, cabin });
                    }
                    let last = new.len() - 1;
                    let Departure { priority: first_priority, aboard, blocks, cabin, .. } =
                        &mut new[last];
                    if matches!(leg.what, What::Blocks { .. })
                        && blocks.last() != Some(&leg.samples.start)
                    {
                        blocks.push(leg.samples.start);
                    }
                    *first_priority = priority.min(*first_priority);
                    let flight = Flight::new(cabin.hurry.clone());
                    aboard.push((index, flight.clone()));
                    flight
                }
            };
            traffic.flights.insert(index, Arc::downgrade(&flight.0));
            flights[place] = Some((flight, is_new));
        }
        new.sort_unstable_by_key(|departure| departure.priority);
        for Departure { leg, priority, aboard, blocks, cabin } in new {
            blocks
                .iter()
                .for_each(|&first| traffic.decoding.entry(first).or_default().push(cabin.clone()));
            let ticket = if blocks.is_empty() {
                self.store.ticket(priority)
            } else {
                self.decoders.ticket(priority)
            };
            let mut seats = cabin.seats.locked();
            seats
                .waiting
                .extend(aboard.iter().map(|(index, flight)| (*index, Arc::downgrade(&flight.0))));
            let journey =
                Journey { fetcher: self.clone(), cabin: cabin.clone(), leg, blocks, priority };
            let task = Arc::new(Task(runtime.spawn(journey.run(ticket))));
            seats.task = Arc::downgrade(&task);
            aboard.iter().for_each(|(_, flight)| drop(flight.0.task.set(task.clone())));
        }
        Ok(flights.into_iter().flatten().collect())
    }

    /// The smallest read that brings a sample.
    fn leg(&self, index: u64) -> Result<Leg> {
        let spot = self.spot(index)?;
        let (samples, what) = match spot.map.map(|map| map.extent(spot.row)) {
            None => (index..index + 1, What::File(spot.entry.size)),
            Some(Some(Extent::Bytes { range, .. })) => (index..index + 1, What::Bytes(range)),
            Some(Some(Extent::Block { first, block })) => {
                let first = index - (spot.row - first);
                (
                    first..first.saturating_add(block.rows),
                    What::Blocks { stored: block.stored_bytes, decoded: block.decoded_bytes },
                )
            }
            Some(None) => return Err(self.no_sample(index)),
        };
        Ok(Leg { object: spot.object, samples, what })
    }
}
