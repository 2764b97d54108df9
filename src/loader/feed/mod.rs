//! Carries out an epoch's schedule.
//!
//! Reads run in the background and leave word in an inbox; decisions are made only when the
//! consumer asks for a sample. So nothing is swapped or replaced that would have arrived in time,
//! and the loader's state never runs ahead of the training.

mod late;
mod replace;
mod top_up;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    pin::Pin,
    sync::{Arc, Mutex, atomic::AtomicU64},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use tokio::{runtime::Runtime, time::Sleep};

use super::{
    Setup,
    lookup::{Ahead, Event, Inbox},
};
use crate::{
    Error, ErrorKind, Result,
    format::stored::state::Standing,
    policy::{
        order::{
            progress::{EpochProgress, Turn},
            rank::RankOrder,
        },
        schedule::{
            ahead::ReadAhead,
            ladder::{Next, OnLate, Schedule},
            replay::Script,
            spacing::{Displaced, Spacing},
        },
    },
    read::{MemoryCache, PendingRead, ReadEvent},
    sys::{self, Lock, Quota, Reservation, reserve_window, runtime},
};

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
    pub group_hit: bool,
    /// `None` only where another process is to read them.
    pub bytes: Option<Bytes>,
}

/// The batch that a sample is taken for.
pub(super) struct OpenBatch<'a> {
    /// Samples still to be taken for it.
    pub room: usize,
    /// The items that a stand-in may not repeat.
    pub items: &'a dyn Fn() -> Vec<u64>,
}

#[derive(Default)]
struct WindowEntry {
    pending: Option<PendingRead>,
    /// `Some` once it has arrived.
    content: Option<Result<Option<Bytes>>>,
    size: u64,
    hit: bool,
}

pub(super) struct Start<'a> {
    pub standing: &'a Standing,
    pub plan: RankOrder,
    pub script: Option<Script>,
    pub next: ReadAhead,
    pub on_late: OnLate,
    pub allowance: u64,
    pub displaced: &'a Displaced,
    pub carried: Arc<Mutex<Ahead>>,
    pub ahead: Arc<Mutex<Ahead>>,
    pub for_other_process: bool,
}

pub(super) struct Feed {
    setup: Arc<Setup>,
    runtime: &'static Runtime,
    epoch: u64,
    plan: RankOrder,
    /// In a replay, the schedule's positions count the samples served, and this says which they are.
    script: Option<Script>,
    schedule: Schedule,
    slots: HashMap<u64, WindowEntry>,
    inbox: Arc<Inbox>,
    /// Samples that are being looked up, and samples taken since the window was last topped up.
    looking: usize,
    taken: usize,
    /// The pending reads of those, which hold the last of their bytes. Freeing them is left to another
    /// thread, since the consumer's is the training's.
    spent: Vec<PendingRead>,
    /// Positions, each with when it timed out.
    timed_out: Vec<(u64, Duration, Error)>,
    /// When the consumer began to wait for the sample that it has yet to get.
    waiting_since: Option<Duration>,
    window: Arc<Quota>,
    _memory: Reservation,
    _loader: Arc<()>,
    timer: Option<Pin<Box<Sleep>>>,
    for_other_process: bool,
    /// Samples that came from the group after they were left to another process.
    pub later_group_hits: Arc<AtomicU64>,

    allowance: u64,
    stand_ins: BTreeSet<u64>,
    /// Stand-ins that were drawn for the batch being filled.
    drawn: VecDeque<Taken>,
    redraw_at: Duration,
    recent: MemoryCache,
    /// The distinct items of an order that the user gave.
    candidates: Option<Vec<u64>>,
    /// The keys of the latest late samples, until a folder has been named.
    late_keys: Option<Vec<String>>,

    carried: Arc<Mutex<Ahead>>,
    ahead: Arc<Mutex<Ahead>>,
    next: ReadAhead,
}

impl Feed {
    pub fn new(setup: Arc<Setup>, start: Start<'_>) -> Result<Self> {
        let Start {
            standing,
            plan,
            script,
            next,
            on_late,
            allowance,
            displaced,
            carried,
            ahead,
            for_other_process,
        } = start;
        let counted =
            EpochProgress { cursor: standing.progress.served(), ..EpochProgress::default() };
        let from = if script.is_some() { &counted } else { &standing.progress };
        let span = setup.run.mixing.map(|mixing| mixing.span);
        let spacing = Spacing::new(plan.len(), from, span, displaced);
        let room = setup.window.bytes.max(1).saturating_mul(2);
        let mut feed = Self {
            // For the window, and the list of late samples.
            window: Quota::prepaid(room),
            _memory: reserve_window(room),
            _loader: setup.data.fetcher().loaders.clone(),
            waiting_since: None,
            schedule: Schedule::new(plan.len(), from, setup.window, on_late, spacing),
            setup,
            runtime: runtime()?,
            epoch: standing.epoch,
            plan,
            script,
            slots: HashMap::new(),
            inbox: Arc::default(),
            looking: 0,
            taken: 0,
            spent: Vec::new(),
            timed_out: Vec::new(),
            timer: None,
            later_group_hits: Arc::default(),
            for_other_process,
            allowance,
            stand_ins: standing.progress.stand_ins.clone(),
            drawn: VecDeque::new(),
            redraw_at: Duration::ZERO,
            recent: MemoryCache::new(RECENT_BYTES),
            candidates: None,
            late_keys: Some(Vec::new()),
            carried,
            ahead,
            next,
        };
        feed.top_up();
        Ok(feed)
    }

    pub fn plan(&self) -> &RankOrder {
        &self.plan
    }

    /// The next sample, or `None` at the end of the epoch.
    pub fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        batch: &OpenBatch<'_>,
    ) -> Poll<Result<Option<Taken>>> {
        loop {
            if let Some(taken) = self.drawn.pop_front() {
                return Poll::Ready(Ok(Some(taken)));
            }
            if let Some(error) = self.setup.verdict.locked().take() {
                return Poll::Ready(Err(error));
            }
            // The time first: whatever had arrived by then is in the inbox.
            let now = sys::now();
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
                        && self.slots.get(&position).is_some_and(|slot| slot.pending.is_some()) =>
                {
                    self.schedule.force(position);
                    return Poll::Ready(self.take(position).map(Some));
                }
                Next::Soon(at) => wake = at,
                Next::Blocked(_) | Next::Replace(_) => {}
            }
            self.waiting_since.get_or_insert(now);
            self.schedule
                .overdue()
                .filter_map(|position| self.slots.get(&position)?.pending.as_ref())
                .for_each(PendingRead::hurry);
            self.mark_late();
            self.top_up();
            let _timers = self.runtime.enter();
            self.timer = wake.map(|at| Box::pin(sys::sleep_until(at)));
            if self.timer.as_mut().is_none_or(|timer| timer.as_mut().poll(cx).is_pending()) {
                return Poll::Pending;
            }
        }
    }

    fn note(&mut self, position: u64, event: Event) {
        let Some(slot) = self.slots.get_mut(&position) else { return };
        self.looking -= usize::from(slot.pending.is_none());
        let (at, content) = match event {
            Event::Miss(pending) => return slot.pending = Some(pending),
            Event::ReadEvent(ReadEvent::Started(at, shared)) => {
                shared.into_iter().for_each(|size| self.schedule.shares_a_read(position, size));
                return self.schedule.started(position, at);
            }
            Event::ReadEvent(ReadEvent::Ended(at, Err(error)))
                if error.kind() == ErrorKind::Timeout =>
            {
                return self.timed_out.push((position, at, error));
            }
            Event::ReadEvent(ReadEvent::Ended(at, result)) => {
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

    /// Takes a position that the schedule has settled.
    fn take(&mut self, position: u64) -> Result<Taken> {
        self.mark_late();
        self.waiting_since = None;
        let WindowEntry { pending, content, size, hit } =
            self.slots.remove(&position).unwrap_or_default();
        let turn = turn_at(self.script.as_ref(), position);
        let planned = self.plan.item(turn.position);
        let item = turn.stand_in.unwrap_or(planned);
        let index = self.setup.items.index(item);
        let hit = (hit || pending.as_ref().is_some_and(PendingRead::was_cached))
            && turn.stand_in.is_none();
        let group_hit =
            pending.as_ref().is_some_and(|pending| pending.came_from_group(&self.later_group_hits));
        let (size, bytes) = match (content, &pending) {
            (Some(Ok(_)), Some(pending))
                if self.for_other_process && self.setup.data.fetcher().is_within_reach(pending) =>
            {
                (size, None)
            }
            (Some(Ok(bytes)), _) => (size, bytes),
            (Some(Err(error)), _) if !self.for_other_process => return Err(error),
            (None, Some(pending)) => {
                self.setup.data.finish_in_background(pending.clone());
                (self.setup.data.size(index).unwrap_or(0), pending.hand_over())
            }
            // The process that reads the sample will meet the error itself, where it can be handled.
            _ => (0, None),
        };
        if let Some(bytes) = bytes.as_ref().filter(|_| {
            self.allowance > 0 && pending.as_ref().is_some_and(|pending| !pending.is_on_disk())
        }) {
            self.recent.put(index, bytes.clone());
        }
        self.spent.extend(pending.filter(|_| self.for_other_process));
        self.made_room();
        Ok(Taken { turn, item, planned, size, hit, group_hit, bytes })
    }

    fn index(&self, position: u64) -> u64 {
        index_at(&self.setup, &self.plan, self.script.as_ref(), position)
    }
}

fn turn_at(script: Option<&Script>, position: u64) -> Turn {
    script.map_or(Turn { position, stand_in: None }, |script| script.turn(position))
}

fn index_at(setup: &Setup, plan: &RankOrder, script: Option<&Script>, position: u64) -> u64 {
    let turn = turn_at(script, position);
    setup.items.index(turn.stand_in.unwrap_or_else(|| plan.item(turn.position)))
}

fn deadline(setup: &Setup) -> impl Fn(u64) -> Duration {
    let sizes_known = setup.data.size(0).is_some();
    move |size| {
        setup.deadline.unwrap_or_else(|| {
            setup.data.fetcher().store.stats(|stats| stats.deadline(sizes_known.then_some(size)))
        })
    }
}
