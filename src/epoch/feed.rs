//! Carries out an epoch's schedule.
//!
//! Reads run in the background and leave word in an inbox; decisions are made only when the
//! consumer asks for a sample. So nothing is swapped or replaced that would have arrived in time,
//! and the loader's state never runs ahead of the training.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use tokio::{runtime::Runtime, time::Sleep};

use super::{
    Setup,
    lookup::{Ahead, Event, Inbox, Lookup, Misses},
};
use crate::{
    Error, ErrorKind, Result,
    cache::stand_ins::Pool,
    fetch::{Flight, News, Shelf, URGENT},
    format::state::Standing,
    policy::{
        plan::{Order, Plan},
        progress::{Progress, Turn},
        random::Random,
        replay::Script,
        schedule::{Next, Schedule},
    },
    sync::{Lock, runtime},
};

/// One thread looks up this many samples, or bytes, at a time.
const LOOKUP_SAMPLES: usize = 64;
const LOOKUP_BYTES: u64 = 4 << 20;
/// Memory for served samples that the disk did not take, so that they can stand in.
const RECENT_BYTES: u64 = 32 << 20;
/// How soon to look again for a stand-in after there was none.
const REDRAW: Duration = Duration::from_millis(500);

/// A sample on its way to the consumer.
pub(super) struct Taken {
    pub turn: Turn,
    /// The item served, and the one that was planned.
    pub item: u64,
    pub planned: u64,
    pub size: u64,
    pub hit: bool,
    /// `None` only where another process is to read them.
    pub bytes: Option<Bytes>,
}

/// The batch that a sample is taken for.
pub(super) struct Filling<'a> {
    /// Samples still to be taken for it.
    pub room: usize,
    /// The items that a stand-in may not repeat.
    pub items: &'a dyn Fn() -> Vec<u64>,
}

#[derive(Default)]
struct Slot {
    flight: Option<Flight>,
    /// `Some` once it has arrived.
    content: Option<Result<Option<Bytes>>>,
    size: u64,
    hit: bool,
}

pub(super) struct Start<'a> {
    pub standing: &'a Standing,
    pub plan: Plan,
    pub script: Option<Script>,
    /// The next epoch's plan, to read ahead into.
    pub next: Option<Plan>,
    pub allowance: u64,
    pub carried: Arc<Mutex<Ahead>>,
    pub ahead: Arc<Mutex<Ahead>>,
    pub for_other_process: bool,
}

pub(super) struct Feed {
    setup: Arc<Setup>,
    runtime: &'static Runtime,
    epoch: u64,
    plan: Plan,
    /// In a replay, the schedule's positions count the samples served, and this says which they are.
    script: Option<Script>,
    schedule: Schedule,
    slots: HashMap<u64, Slot>,
    inbox: Arc<Inbox>,
    /// Samples that are being looked up, and samples taken since the window was last topped up.
    looking: usize,
    taken: usize,
    timed_out: Vec<(u64, Error)>,
    timer: Option<Pin<Box<Sleep>>>,
    for_other_process: bool,

    allowance: u64,
    stand_ins: BTreeSet<u64>,
    /// Stand-ins that were drawn for the batch being filled.
    drawn: VecDeque<Taken>,
    redraw_at: Duration,
    recent: Shelf,
    /// The distinct items of an order that the user gave.
    candidates: Option<Vec<u64>>,

    carried: Arc<Mutex<Ahead>>,
    ahead: Arc<Mutex<Ahead>>,
    /// The next epoch's plan, with the samples and bytes of it that have been asked for.
    next: Option<(Plan, u64, u64)>,
}

impl Feed {
    pub fn new(setup: Arc<Setup>, start: Start<'_>) -> Result<Self> {
        let Start { standing, plan, script, next, allowance, carried, ahead, for_other_process } =
            start;
        let counted = Progress { cursor: standing.progress.served(), ..Progress::default() };
        let from = if script.is_some() { &counted } else { &standing.progress };
        let mut feed = Self {
            schedule: Schedule::new(plan.len(), from, setup.window, setup.on_late),
            setup,
            runtime: runtime()?,
            epoch: standing.epoch,
            plan,
            script,
            slots: HashMap::new(),
            inbox: Arc::default(),
            looking: 0,
            taken: 0,
            timed_out: Vec::new(),
            timer: None,
            for_other_process,
            allowance,
            stand_ins: standing.progress.stand_ins.clone(),
            drawn: VecDeque::new(),
            redraw_at: Duration::ZERO,
            recent: Shelf::new(RECENT_BYTES),
            candidates: None,
            carried,
            ahead,
            next: next.map(|plan| (plan, 0, 0)),
        };
        feed.top_up();
        Ok(feed)
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The next sample, or `None` at the end of the epoch.
    pub fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        batch: &Filling<'_>,
    ) -> Poll<Result<Option<Taken>>> {
        loop {
            if let Some(taken) = self.drawn.pop_front() {
                return Poll::Ready(Ok(Some(taken)));
            }
            if let Some(error) = self.setup.verdict.locked().take() {
                return Poll::Ready(Err(error));
            }
            // The time first: whatever had arrived by then is in the inbox.
            let now = self.setup.data.fetcher().store.clock.now();
            for (position, event) in self.inbox.take(cx.waker()) {
                self.note(position, event);
            }
            let mut next = self.schedule.next(now, self.allowance, deadline(&self.setup));
            let mut wake = None;
            if let Next::Replace(late) = &next {
                if now >= self.redraw_at && self.replace(late, batch) {
                    continue;
                }
                self.redraw_at = if now >= self.redraw_at { now + REDRAW } else { self.redraw_at };
                (next, wake) = (Next::Blocked(late[0]), Some(self.redraw_at));
            }
            self.retry_timed_out(matches!(next, Next::Blocked(_)))?;
            match next {
                Next::Done => return Poll::Ready(Ok(None)),
                Next::Serve(position) => {
                    self.schedule.settle(position);
                    return Poll::Ready(self.take(position).map(Some));
                }
                Next::Blocked(position)
                    if self.for_other_process
                        && self.slots.get(&position).is_some_and(|slot| slot.flight.is_some()) =>
                {
                    self.schedule.force(position);
                    return Poll::Ready(self.take(position).map(Some));
                }
                Next::Soon(at) => wake = at,
                Next::Blocked(_) | Next::Replace(_) => {}
            }
            self.mark_late();
            self.top_up();
            let _timers = self.runtime.enter();
            let clock = self.setup.data.fetcher().store.clock;
            self.timer = wake.map(|at| Box::pin(tokio::time::sleep_until(clock.instant(at))));
            if self.timer.as_mut().is_none_or(|timer| timer.as_mut().poll(cx).is_pending()) {
                return Poll::Pending;
            }
        }
    }

    fn note(&mut self, position: u64, event: Event) {
        let Some(slot) = self.slots.get_mut(&position) else { return };
        self.looking -= usize::from(slot.flight.is_none());
        let (at, content) = match event {
            Event::Miss(flight) => return slot.flight = Some(flight),
            Event::News(News::Started(at, shared)) => {
                shared.into_iter().for_each(|size| self.schedule.shares_a_read(position, size));
                return self.schedule.started(position, at);
            }
            Event::News(News::Ended(_, Err(error))) if error.kind() == ErrorKind::Timeout => {
                return self.timed_out.push((position, error));
            }
            Event::News(News::Ended(at, result)) => {
                slot.size = result.as_ref().map_or(0, |bytes| bytes.len() as u64);
                (at, result.map(Some))
            }
            Event::Local { size, bytes, hit } => {
                (slot.size, slot.hit) = (size, hit);
                (Duration::ZERO, Ok(bytes))
            }
            Event::Failed(error) => (Duration::ZERO, Err(error)),
        };
        slot.content = Some(content);
        self.schedule.arrived(position, slot.size, at, deadline(&self.setup));
    }

    /// A read that timed out is only late, until the epoch has to wait for it.
    fn retry_timed_out(&mut self, blocked: bool) -> Result<()> {
        for (position, error) in std::mem::take(&mut self.timed_out) {
            if !self.slots.contains_key(&position) {
                continue;
            }
            if blocked && self.schedule.is_due(position) && !self.for_other_process {
                return Err(error);
            }
            let (flight, _) = self.setup.data.fetcher().fly(self.index(position), URGENT)?;
            flight.mark_late();
            Inbox::follow(&Arc::downgrade(&self.inbox), position, flight);
        }
        Ok(())
    }

    fn mark_late(&mut self) {
        for position in self.schedule.newly_late() {
            self.slots
                .get(&position)
                .and_then(|slot| slot.flight.as_ref())
                .inspect(|flight| flight.mark_late());
        }
    }

    /// Takes a position that the schedule has settled.
    fn take(&mut self, position: u64) -> Result<Taken> {
        self.mark_late();
        let Slot { flight, content, size, hit } = self.slots.remove(&position).unwrap_or_default();
        let turn = turn_at(self.script.as_ref(), position);
        let planned = self.plan.item(turn.position);
        let item = turn.stand_in.unwrap_or(planned);
        let index = self.setup.items.index(item);
        let hit = hit && turn.stand_in.is_none();
        let (size, bytes) = match (content, &flight) {
            (Some(Ok(bytes)), _) => (size, bytes),
            (Some(Err(error)), _) if !self.for_other_process => return Err(error),
            (None, Some(flight)) => {
                self.setup.data.carry_on(flight.clone());
                (self.setup.data.size(index).unwrap_or(0), flight.hand_over())
            }
            // The process that reads the sample will meet the error itself, where it can be handled.
            _ => (0, None),
        };
        if let Some(bytes) = bytes
            .as_ref()
            .filter(|_| self.allowance > 0 && flight.is_some_and(|flight| !flight.is_on_disk()))
        {
            self.recent.put(index, bytes.clone());
        }
        self.taken += 1;
        if self.taken >= (self.slots.len() / 8).min(LOOKUP_SAMPLES) {
            self.top_up();
        }
        Ok(Taken { turn, item, planned, size, hit, bytes })
    }

    /// Draws stand-ins for as many of `late` as the batch has room for, or for none.
    fn replace(&mut self, late: &[u64], batch: &Filling<'_>) -> bool {
        let setup = self.setup.clone();
        if let (Order::Given(order), None) = (&self.plan.order, &self.candidates) {
            self.candidates =
                Some(order.iter().copied().collect::<BTreeSet<_>>().into_iter().collect());
        }
        let pool = Pool {
            fetcher: setup.data.fetcher(),
            items: &setup.items,
            only: self.candidates.as_deref(),
            classes: setup.classes.as_ref(),
            shelf: Some(&self.recent),
        };
        let in_batch = (batch.items)().into_iter().map(|item| setup.items.index(item));
        let mut barred: HashSet<u64> =
            in_batch.chain(late.iter().map(|&position| self.index(position))).collect();
        let mut drawn = VecDeque::new();
        for &position in late.iter().take(batch.room) {
            let planned = self.plan.item(position);
            let mut random = Random::new(
                "tailcut stand-in",
                &[setup.run.seed, self.epoch, setup.run.share.rank, position],
            );
            let found = pool.draw(
                planned,
                &mut random,
                |index| barred.contains(&index),
                |item| self.stand_ins.contains(&item),
            );
            let Some((item, bytes)) = found else { return false };
            barred.insert(setup.items.index(item));
            let turn = Turn { position, stand_in: Some(item) };
            drawn.push_back(Taken {
                turn,
                item,
                planned,
                size: bytes.len() as u64,
                hit: false,
                bytes: Some(bytes),
            });
        }
        for taken in &drawn {
            self.allowance -= 1;
            self.stand_ins.insert(taken.item);
            self.schedule.settle(taken.turn.position);
            if let Some(flight) =
                self.slots.remove(&taken.turn.position).and_then(|slot| slot.flight)
            {
                let verdict = setup.verdict.clone();
                flight.watch(move |news| {
                    if let News::Ended(_, Err(error)) = news
                        && !matches!(
                            error.kind(),
                            ErrorKind::Timeout | ErrorKind::Unavailable | ErrorKind::Throttled
                        )
                    {
                        *verdict.locked() = Some(error);
                    }
                });
                setup.data.carry_on_late(flight);
            }
        }
        self.drawn = drawn;
        true
    }

    /// Fills the window: from this epoch, and when that is all asked for, from the next.
    fn top_up(&mut self) {
        self.taken = 0;
        let setup = self.setup.clone();
        let fetcher = setup.data.fetcher();
        let (step, step_bytes) = setup.step;
        let new_misses = || {
            Arc::new(Misses {
                fetcher: fetcher.clone(),
                inbox: Arc::downgrade(&self.inbox),
                found: Mutex::default(),
            })
        };
        let mut together = None;
        loop {
            let (mut samples, mut bytes) = (Vec::new(), 0);
            while samples.len() < LOOKUP_SAMPLES
                && bytes < LOOKUP_BYTES
                && self.schedule.has_room_for_a_step(step, step_bytes)
            {
                let mut index = 0;
                let size_of = |position| {
                    index = index_at(&setup, &self.plan, self.script.as_ref(), position);
                    bytes = fetcher.size(index).saturating_add(bytes);
                    fetcher.size(index)
                };
                let Some(position) = self.schedule.admit(size_of) else { break };
                self.slots.insert(position, Slot::default());
                samples.push((position, index));
            }
            if samples.is_empty() {
                break;
            }
            self.looking += samples.len();
            let lookup = Lookup {
                misses: if step > 1 {
                    together.get_or_insert_with(new_misses).clone()
                } else {
                    new_misses()
                },
                carried: self.carried.clone(),
                want_bytes: !self.for_other_process,
                first_priority: fetcher.priorities(samples.len() as u64),
                samples,
            };
            self.runtime.spawn_blocking(move || lookup.run());
        }
        drop(together);
        // Not before this epoch's own reads have started, or they would count as the next one's.
        let (Some((plan, samples, bytes)), Some(spare), 0) =
            (&mut self.next, self.schedule.spare(), self.looking)
        else {
            return;
        };
        let mut indices = Vec::new();
        let room = if step > 1 {
            (spare.samples / step).min(spare.bytes / step_bytes.max(1)) * step
        } else {
            spare.samples
        };
        while *samples < plan.len().min(room) {
            let index = setup.items.index(plan.item(*samples));
            if fetcher.size(index).saturating_add(*bytes) > spare.bytes {
                break;
            }
            (*samples, *bytes) = (*samples + 1, *bytes + fetcher.size(index));
            indices.push(index);
        }
        if !indices.is_empty() {
            let (ahead, fetcher, priority) = (
                Arc::downgrade(&self.ahead),
                fetcher.clone(),
                fetcher.priorities(indices.len() as u64),
            );
            self.runtime.spawn_blocking(move || Ahead::start(&ahead, &fetcher, indices, priority));
        }
    }

    fn index(&self, position: u64) -> u64 {
        index_at(&self.setup, &self.plan, self.script.as_ref(), position)
    }
}

fn turn_at(script: Option<&Script>, position: u64) -> Turn {
    script.map_or(Turn { position, stand_in: None }, |script| script.turn(position))
}

fn index_at(setup: &Setup, plan: &Plan, script: Option<&Script>, position: u64) -> u64 {
    let turn = turn_at(script, position);
    setup.items.index(turn.stand_in.unwrap_or_else(|| plan.item(turn.position)))
}

fn deadline(setup: &Setup) -> impl Fn(u64) -> Duration {
    let sizes_known = setup.data.size(0).is_some();
    move |size| {
        setup.deadline.unwrap_or_else(|| {
            setup.data.fetcher().store.pace(|pace| pace.deadline(sizes_known.then_some(size)))
        })
    }
}
