//! Runs a schedule over a plan: keeps the window full, and says what its consumer gets next.
//!
//! Decisions are made only when the consumer asks for an item. So nothing is swapped or replaced
//! that would have arrived in time, and a loader's state never runs ahead of the training.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    time::Duration,
};

use smallvec::SmallVec;

use super::{
    Next, OnLate, Schedule, Window,
    ahead::ReadAhead,
    lead::Consumption,
    pace::Pace,
    reads::{PartId, Reads, Update, Wanted},
    spacing::{Displaced, Spacing},
};
use crate::policy::{
    order::{
        plan::{Plan, SampleId},
        progress::EpochProgress,
    },
    random::Random,
};

/// How soon to look again for a stand-in after there was none.
const REDRAW: Duration = Duration::from_millis(500);
/// The window is topped up when an eighth of it has been taken, or this many items.
const TOP_UP: usize = 64;
/// A consumer of batches whose items last this long can afford a pause before each top-up.
const LEISURELY: Duration = Duration::from_micros(100);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Consumer {
    /// Takes the bytes, and waits for them if it must.
    #[default]
    Batches,
    /// Takes indices for other processes to read. They wait in its place, and meet the errors.
    Sampler,
    /// Only fills the cache, so the order does not matter and no read is late.
    Cache,
}

pub(crate) struct Options {
    pub consumer: Consumer,
    pub window: Window,
    /// How much is admitted at a time.
    pub step: Window,
    /// An item's [`Plan::companions`] are read when it is, beyond the window.
    pub with_companions: bool,
    /// A sampler waits for its items too, so as to hear of those that cannot be read.
    pub awaits_errors: bool,
    /// How many items the consumer takes together.
    pub batch: u64,
    pub on_late: OnLate,
    /// How many items may be replaced.
    pub allowance: u64,
    pub from: EpochProgress,
    pub displaced: Displaced,
    /// The block shuffle's.
    pub span: Option<u64>,
    /// For stand-ins: the seed, the epoch and the rank.
    pub seed: [u64; 3],
    pub pace: Pace,
}

impl Options {
    /// For a whole plan, with nothing swapped or replaced.
    pub fn new(consumer: Consumer, window: Window) -> Self {
        let (allowance, from, displaced, span, seed, pace) = Default::default();
        let (step, on_late) = (window.step(None, None), OnLate::Wait);
        Self {
            consumer,
            window,
            step,
            with_companions: false,
            awaits_errors: false,
            batch: 1,
            on_late,
            allowance,
            from,
            displaced,
            span,
            seed,
            pace,
        }
    }
}

/// One sample of an item in the window.
pub(crate) struct Part<R: Reads> {
    pub sample: SampleId,
    pub size: u64,
    /// `None` for a hit.
    pub pending: Option<R::Pending>,
    /// `None` until it arrives.
    pub result: Option<Result<R::Content, R::Error>>,
    started: Option<Duration>,
    /// The size of the read that brings it, where that is not its own.
    shared: Option<u64>,
}

impl<R: Reads> Part<R> {
    fn is_looked_up(&self) -> bool {
        self.pending.is_some() || self.result.is_some()
    }
}

/// An item that has left the window.
pub(crate) struct Settled<R: Reads> {
    pub position: u64,
    pub item: u64,
    pub parts: SmallVec<[Part<R>; 1]>,
}

impl<R: Reads> Settled<R> {
    fn new(plan: &impl Plan, reads: &R, position: u64) -> Self {
        let item = plan.item(position);
        let part = |sample| {
            let size = reads.size(sample);
            Part { sample, size, pending: None, result: None, started: None, shared: None }
        };
        Self { position, item, parts: plan.samples(item).map(part).collect() }
    }

    fn size(&self) -> u64 {
        self.parts.iter().map(|part| part.size).fold(0, u64::saturating_add)
    }

    fn wanted(&self, needed_at: Duration) -> impl Iterator<Item = Wanted<PartId>> {
        self.parts.iter().enumerate().map(move |(nth, &Part { sample, size, .. })| Wanted {
            id: PartId { position: self.position, nth },
            sample,
            size,
            needed_at,
        })
    }

    /// Tells the schedule how far its reads had got at the time `at`.
    fn tell(&self, schedule: &mut Schedule, reads: &R, at: Duration) {
        let Self { position, ref parts, .. } = *self;
        if parts.iter().all(|part| part.result.is_some()) {
            return schedule.arrived(position, self.size(), at, |size| reads.deadline(size));
        }
        parts.iter().filter_map(|it| it.shared).for_each(|it| schedule.shares_a_read(position, it));
        if parts.iter().all(|part| part.result.is_some() || part.started.is_some()) {
            let last = parts.iter().filter_map(|part| part.started).max();
            schedule.started(position, last.unwrap_or(at));
        }
    }
}

pub(crate) enum Action<R: Reads> {
    /// It has arrived, unless the consumer is a sampler.
    Serve(Settled<R>),
    /// Call [`Driver::replace`] with these positions.
    Replace(Vec<u64>),
    Done,
}

/// What a stand-in is wanted for.
pub(crate) struct Draw<'a> {
    pub late: u64,
    pub random: Random,
    /// Whether an item has a sample that is late, or in the batch already.
    pub barred: &'a dyn Fn(u64) -> bool,
    /// The items that have stood in during this epoch.
    pub used: &'a BTreeSet<u64>,
}

pub(crate) struct Driver<P, R: Reads> {
    pub plan: P,
    pub reads: R,
    pub options: Options,
    /// When `next` had nothing: the time to ask again if no report comes.
    pub wake_at: Option<Duration>,
    schedule: Schedule,
    coming: ReadAhead<P>,
    /// By position.
    window: BTreeMap<u64, Settled<R>>,
    /// How many of those are companions that the schedule has yet to admit.
    early: u64,
    /// Samples that are being looked up, and items taken since the window was last topped up.
    looking: usize,
    taken: usize,
    /// The positions before this one have been looked up.
    loaded: u64,
    /// What `next` last had to wait for, and up to where reads have been hurried.
    blocked_by: Option<u64>,
    hurried: u64,
    /// `None` just after a draw found nothing. A draw may outlast `REDRAW`, which counts from its end.
    redraw_at: Option<Duration>,
}

impl<P: Plan, R: Reads> Driver<P, R> {
    /// Starts to read: from `plan`, and when that is all asked for, from the `coming` ones.
    pub fn new(plan: P, coming: ReadAhead<P>, options: Options, reads: R, now: Duration) -> Self {
        let Options { window, on_late, from, displaced, span, .. } = &options;
        let spacing = Spacing::new(plan.len(), from, *span, displaced);
        let mut schedule = Schedule::new(plan.len(), from, *window, *on_late, spacing);
        schedule.in_any_order = options.consumer == Consumer::Cache;
        let mut driver = Self {
            plan,
            reads,
            options,
            wake_at: None,
            schedule,
            coming,
            window: Default::default(),
            early: 0,
            looking: 0,
            taken: 0,
            loaded: 0,
            blocked_by: None,
            hurried: 0,
            redraw_at: Some(Duration::ZERO),
        };
        driver.top_up(now, Duration::ZERO);
        driver
    }

    pub fn resize(&mut self, window: Window, step: Window) {
        (self.schedule.limit, self.schedule.fill, self.options.step) = (window, window, step);
    }

    /// Fills only this much of the window from now on.
    pub fn fill_to(&mut self, part: Window) {
        self.schedule.fill = part;
    }

    /// Admits so much at a time from now on.
    pub fn step_by(&mut self, step: Window, with_companions: bool) {
        (self.options.step, self.options.with_companions) = (step, with_companions);
    }

    /// Where the consumer stands, after it was `served` so many items in all.
    pub fn consumption(&self, served: u64) -> Consumption {
        let (cursor, interval) = (self.schedule.span().start, self.options.pace.interval());
        Consumption {
            cursor,
            loaded: self.loaded.max(cursor),
            admitted: self.schedule.span().end,
            served,
            interval,
        }
    }

    pub fn is_done(&self) -> bool {
        self.schedule.left() == 0
    }

    /// The first position ahead for which the store has yet to answer, if there is one in the window.
    pub fn first_missing(&self) -> Option<u64> {
        let is_read =
            |position: &u64| self.window[position].parts.iter().any(|it| it.pending.is_some());
        self.schedule.missing().find(is_read)
    }

    /// When `next` had nothing: a sample that it is waiting for.
    pub fn awaited(&self) -> Option<&Part<R>> {
        let item = self.window.get(&self.blocked_by.or_else(|| self.schedule.awaited())?)?;
        item.parts.iter().find(|part| part.result.is_none())
    }

    /// The samples of the next so many items in the plan's order.
    pub fn upcoming(&self, items: usize) -> impl Iterator<Item = &Part<R>> {
        self.window.range(self.schedule.span()).take(items).flat_map(|(_, item)| &item.parts)
    }

    /// The part of the window that the plan no longer needs.
    pub fn spare(&self) -> Option<Window> {
        self.schedule.spare()
    }

    pub fn report(&mut self, id: PartId, report: Update<R>) {
        let PartId { position, nth } = id;
        let Some(item) = self.window.get_mut(&position) else { return };
        let part = &mut item.parts[nth];
        // A hit that was late and the read that was to stand in for it may both report.
        if part.result.is_some() {
            return;
        }
        self.looking -= usize::from(!part.is_looked_up());
        if self.looking == 0 {
            self.loaded = self.schedule.span().end;
        }
        let at = match report {
            Update::Missed(pending) => return part.pending = Some(pending),
            Update::Started(at, shared) => {
                part.shared = shared.or(part.shared);
                *part.started.insert(at)
            }
            Update::TimedOut(at, error) if self.options.consumer == Consumer::Cache => {
                return self.report(id, Update::Arrived(at, 0, Err(error)));
            }
            // That is only late. Whoever waits for it decides when to give up.
            Update::TimedOut(..) => return self.reads.retry(id, part.sample),
            Update::Arrived(at, size, result) => {
                (part.size, part.result) = (size, Some(result));
                at
            }
        };
        item.tell(&mut self.schedule, &self.reads, at);
    }

    /// What the consumer gets at the time `now`, once all reports up to then are in.
    pub fn next(&mut self, now: Duration) -> Option<Action<R>> {
        let redraw_at = *self.redraw_at.get_or_insert(now + REDRAW);
        let deadline = |size| self.reads.deadline(size);
        let (blocked_by, wake_at) = match self.schedule.next(now, self.options.allowance, deadline)
        {
            Next::Done => return Some(Action::Done),
            Next::Serve(position) => {
                self.schedule.settle(position);
                return self.take(position, now).map(Action::Serve);
            }
            Next::Replace(late) if now >= redraw_at => return Some(Action::Replace(late)),
            Next::Replace(late) => (Some(late[0]), Some(redraw_at)),
            Next::Blocked(position) => (Some(position), None),
            Next::Soon(at) => (None, at),
        };
        let is_sampler = self.options.consumer == Consumer::Sampler && !self.options.awaits_errors;
        if let Some(Settled { position, parts, .. }) =
            blocked_by.and_then(|it| self.window.get(&it))
            && is_sampler
            && parts.iter().all(Part::is_looked_up)
        {
            let position = *position;
            self.hurry();
            self.schedule.force(position);
            return self.take(position, now).map(Action::Serve);
        }
        (self.wake_at, self.blocked_by) = (wake_at, blocked_by);
        if self.options.consumer != Consumer::Cache {
            self.hurry();
            self.mark_late();
        }
        self.top_up(now, Duration::ZERO);
        None
    }

    /// Has stand-ins drawn for all of `late` that the batch has `room` for, or else for none. They
    /// repeat none of the items `in_batch`. Returns each with the item that it replaces.
    pub fn replace<T>(
        &mut self,
        late: &[u64],
        (room, in_batch): (usize, Vec<u64>),
        now: Duration,
        mut draw: impl FnMut(Draw<'_>) -> Option<(u64, T)>,
    ) -> Vec<(Settled<R>, u64, T)> {
        let (plan, [seed, epoch, rank]) = (&self.plan, self.options.seed);
        let items = in_batch.into_iter().chain(late.iter().map(|&position| plan.item(position)));
        let mut barred: BTreeSet<SampleId> = items.flat_map(|item| plan.samples(item)).collect();
        let draw_for = |&position: &u64| {
            let (item, content) = draw(Draw {
                late: plan.item(position),
                random: Random::new("tailcut stand-in", &[seed, epoch, rank, position]),
                barred: &|item| plan.samples(item).any(|sample| barred.contains(&sample)),
                used: &self.options.from.stand_ins,
            })?;
            barred.extend(plan.samples(item));
            Some((position, item, content))
        };
        let Some(drawn) = late.iter().take(room).map(draw_for).collect::<Option<Vec<_>>>() else {
            self.redraw_at = None;
            return Vec::new();
        };
        let settle = |(position, item, content)| {
            self.options.allowance -= 1;
            self.options.from.stand_ins.insert(item);
            self.mark_one_late(position);
            self.schedule.settle(position);
            Some((self.take(position, now)?, item, content))
        };
        drawn.into_iter().filter_map(settle).collect()
    }

    /// The consumer waits, so its next batches go before all that is only expected to be needed.
    /// Another loader's estimates may be long overdue, and would keep it waiting for good.
    fn hurry(&mut self) {
        let (cursor, next) = (self.schedule.span().start, 2 * self.options.batch);
        let is_new = self.looking == 0 && self.hurried != cursor + next;
        for position in self.schedule.overdue(if is_new { next as usize } else { 1 }) {
            let parts = self.window.get(&position).into_iter().flat_map(|item| &item.parts);
            parts.flat_map(|part| &part.pending).for_each(|pending| self.reads.hurry(pending));
        }
        self.hurried = if is_new { cursor + next } else { self.hurried };
    }

    fn mark_late(&mut self) {
        for position in self.schedule.newly_late().collect::<Vec<_>>() {
            self.mark_one_late(position);
        }
    }

    fn mark_one_late(&mut self, position: u64) {
        for part in self.window.get(&position).into_iter().flat_map(|item| &item.parts) {
            part.pending.iter().for_each(|pending| self.reads.mark_late(part.sample, pending));
        }
    }

    /// Takes out a position that the schedule has settled.
    fn take(&mut self, position: u64, now: Duration) -> Option<Settled<R>> {
        if self.options.consumer != Consumer::Cache {
            self.mark_late();
        }
        self.options.pace.took_an_item(now);
        self.taken += 1;
        let item = self.window.remove(&position);
        if self.taken >= (self.admitted() as usize / 8).min(TOP_UP) {
            let has_time = self.options.consumer == Consumer::Sampler
                || self.options.pace.interval() >= LEISURELY;
            let pause = has_time.then(|| pause_before_top_up(self.admitted()));
            self.top_up(now, pause.unwrap_or_default());
        }
        item
    }

    /// The items in the window that count against it.
    fn admitted(&self) -> u64 {
        self.window.len() as u64 - self.early
    }

    fn top_up(&mut self, now: Duration, pause: Duration) {
        let Self { plan, reads, schedule, window, early, options, .. } = self;
        let (Options { step, pace, with_companions, .. }, mut wanted) = (options, Vec::new());
        while schedule.has_room_for_a_step(step.samples, step.bytes) {
            let mut new = None;
            let size_of = |position| match (*early > 0).then(|| window.get(&position)).flatten() {
                Some(known) => known.size(),
                None => new.insert(Settled::new(plan, reads, position)).size(),
            };
            let Some(position) = schedule.admit(size_of) else { break };
            let Some(item) = new.filter(|item| item.position == position) else {
                *early -= 1;
                window[&position].tell(schedule, reads, now);
                continue;
            };
            let before = window.len() as u64 - *early;
            wanted.extend(item.wanted(pace.needed_at(now, before)));
            window.insert(position, item);
            let companions = with_companions.then(|| plan.companions(position).positions());
            for later in companions.into_iter().flatten().filter(|&it| it >= schedule.span().end) {
                if let Entry::Vacant(place) = window.entry(later) {
                    let item = place.insert(Settled::new(plan, reads, later));
                    wanted.extend(item.wanted(pace.needed_at(now, before + later - position)));
                    *early += 1;
                }
            }
        }
        (self.taken, self.looking) = (0, self.looking + wanted.len());
        if self.looking == 0 {
            self.loaded = schedule.span().end;
        }
        reads.start(wanted, step.samples > 1, pause);
        // Not before this epoch's own reads have started, or they would count as the next one's.
        if let (Some(room), 0) = (self.schedule.spare(), self.looking) {
            self.read_into_coming_epochs(room, now, pause);
        }
    }

    fn read_into_coming_epochs(&mut self, mut room: Window, now: Duration, pause: Duration) {
        let Options { step, pace, .. } = &mut self.options;
        if step.samples > 1 {
            let steps = (room.samples / step.samples).min(room.bytes / step.bytes.max(1));
            room.samples = steps * step.samples;
        }
        let (mut wanted, before) = (Vec::new(), self.window.len() as u64 + self.coming.items());
        while let Some((id, plan, item)) = self.coming.admit(room, |it| self.reads.size(it)) {
            let needed_at = pace.needed_at(now, before);
            let want = |sample| Wanted { id, sample, size: self.reads.size(sample), needed_at };
            wanted.extend(plan.samples(item).map(want));
        }
        if !wanted.is_empty() {
            self.reads.start_ahead(wanted, pause);
        }
    }
}

/// How long new reads wait after the consumer has made room for them. They start in a burst,
/// which would take the core from the training's thread just as it hands over a batch. The pause is
/// short beside the time that the `in_window` samples last, even at 100,000 a second.
fn pause_before_top_up(in_window: u64) -> Duration {
    Duration::from_millis((in_window / 256).min(3))
}
