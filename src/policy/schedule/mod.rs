//! What is read ahead, and what is served next when a read is late. [`Schedule`] decides by
//! positions, and [`driver::Driver`] runs it over a plan.

pub(crate) mod ahead;
pub(crate) mod allowance;
pub(crate) mod driver;
pub(crate) mod late_folder;
pub(crate) mod lead;
pub(crate) mod lead_segments;
pub(crate) mod pace;
pub(crate) mod reads;
pub(crate) mod replay;
pub(crate) mod spacing;
pub(crate) mod stand_in;
mod window;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use self::spacing::Spacing;
pub(crate) use self::window::Window;
use crate::policy::order::progress::EpochProgress;

/// The store counts as slow for everyone when over half of this many of the latest reads were late.
const RECENT_READS: usize = 64;
/// Fewer late reads than this may all be sick objects, as in a cache that holds everything else.
const MIN_EVIDENCE: usize = 16;

/// How far a loader goes when a read outlasts its deadline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnLate {
    /// Keep the exact order.
    Wait,
    /// Serve the samples behind it first. Every sample still comes exactly once.
    Swap,
    /// Swap, and where that would mean a wait let resident samples stand in, within the allowance.
    Replace,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Next {
    /// This position has arrived. Settle it.
    Serve(u64),
    /// These are late, within the allowance, and can be put off no longer. Settle those that get a
    /// stand-in.
    Replace(Vec<u64>),
    /// A read is not late yet. Ask again at the next event, or at this time.
    Soon(Option<Duration>),
    /// Nothing but an arrival helps, such as this position's.
    Blocked(u64),
    Done,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Read {
    /// Being looked up, or waiting for its turn at the store. It cannot be late yet.
    Queued,
    Since(Duration),
    Arrived,
}

#[derive(Debug, Clone, Copy)]
struct ScheduledRead {
    size: u64,
    /// The size of the read that brings it, where that brings its neighbours too.
    shared: Option<u64>,
    read: Read,
}

impl ScheduledRead {
    /// `None` unless the store is being waited for.
    fn late_at(&self, deadline: impl Fn(u64) -> Duration) -> Option<Duration> {
        let Read::Since(since) = self.read else { return None };
        Some(since.saturating_add(deadline(self.shared.unwrap_or(self.size))))
    }
}

#[derive(Debug)]
pub(crate) struct Schedule {
    len: u64,
    pub limit: Window,
    /// How far the window is filled, which is less while something else reads ahead of it.
    pub fill: Window,
    /// Every position is set aside when it is admitted, and served when it arrives.
    pub in_any_order: bool,
    on_late: OnLate,
    spacing: Spacing,
    /// No position from this one on is settled, so it is the one whose place comes next.
    in_place: u64,
    /// The position at the front of `ahead`.
    cursor: u64,
    ahead: VecDeque<ScheduledRead>,
    ahead_bytes: u64,
    /// Set aside. Those from `in_place` on have not been overtaken yet.
    late: BTreeMap<u64, ScheduledRead>,
    late_bytes: u64,
    late_arrivals: BTreeSet<u64>,
    /// Late positions from this one on have not been reported yet.
    reported: u64,
    /// Late when the epoch was resumed, and not asked for again yet. The oldest is last.
    unasked: Vec<u64>,
    /// The latest reads by their start, and for those that ended whether they were late.
    recent: VecDeque<(u64, Option<bool>)>,
}

impl Schedule {
    pub fn new(
        len: u64,
        from: &EpochProgress,
        limit: Window,
        on_late: OnLate,
        spacing: Spacing,
    ) -> Self {
        Self {
            len,
            limit,
            fill: limit,
            in_any_order: false,
            on_late,
            spacing,
            in_place: from.cursor,
            cursor: from.cursor,
            ahead: VecDeque::new(),
            ahead_bytes: 0,
            late: BTreeMap::new(),
            late_bytes: 0,
            late_arrivals: BTreeSet::new(),
            reported: 0,
            unasked: from.late.iter().rev().copied().collect(),
            recent: VecDeque::new(),
        }
    }

    /// The next position to start reading, while the window has room.
    pub fn admit(&mut self, mut size_of: impl FnMut(u64) -> u64) -> Option<u64> {
        if let Some(&position) = self.unasked.last().filter(|_| self.late_list_holds(0)) {
            let size = size_of(position);
            if self.late_list_holds(size) {
                self.set_aside(position, ScheduledRead { size, shared: None, read: Read::Queued });
                return self.unasked.pop();
            }
        }
        let (Window { samples, bytes }, position) = (self.held(), self.admitted());
        if position == self.len || !self.fill.holds(samples + 1, bytes) {
            return None;
        }
        let size = size_of(position);
        self.fill.holds(samples + 1, bytes.saturating_add(size)).then(|| {
            self.ahead.push_back(ScheduledRead { size, shared: None, read: Read::Queued });
            self.ahead_bytes += size;
            if self.in_any_order {
                self.set_head_aside();
            }
            position
        })
    }

    /// The part of the window that this epoch no longer needs, and the next may use.
    pub fn spare(&self) -> Option<Window> {
        (self.admitted() == self.len).then(|| Window {
            samples: self.fill.samples.saturating_sub(self.held().samples),
            bytes: self.fill.bytes.saturating_sub(self.held().bytes),
        })
    }

    /// The store was asked for `position` at the time `at`.
    pub fn started(&mut self, position: u64, at: Duration) {
        let Some((slot, _)) = self.slot(position).filter(|(slot, _)| slot.read == Read::Queued)
        else {
            return;
        };
        slot.read = Read::Since(at);
        if self.recent.len() == RECENT_READS {
            self.recent.pop_front();
        }
        self.recent.push_back((position, None));
    }

    /// The read of `position` is one of `size` bytes, and is given the time of such a read.
    pub fn shares_a_read(&mut self, position: u64, size: u64) {
        if let Some((slot, _)) = self.slot(position) {
            slot.shared = Some(size);
        }
    }

    /// Whether to admit more now, if positions are to be admitted `step` at a time so that
    /// neighbours can share a read. `step_bytes` is what a step is expected to weigh.
    pub fn has_room_for_a_step(&self, step: u64, step_bytes: u64) -> bool {
        let Window { samples, bytes } = self.held();
        let fits = self.fill.holds(samples + step, bytes.saturating_add(step_bytes));
        let owed_fits = !self.unasked.is_empty() && self.late_list_holds(0);
        fits || samples == 0 || !self.admitted().is_multiple_of(step) || owed_fits
    }

    /// The read of `position` ended at the time `at`, with `size` bytes or with an error to raise.
    pub fn arrived(
        &mut self,
        position: u64,
        size: u64,
        at: Duration,
        deadline: impl Fn(u64) -> Duration,
    ) {
        let Some((slot, total)) = self.slot(position) else { return };
        *total = *total - slot.size + size;
        let before = std::mem::replace(slot, ScheduledRead { size, read: Read::Arrived, ..*slot });
        if let Read::Since(since) = before.read {
            self.conclude(
                position,
                at.saturating_sub(since) >= deadline(before.shared.unwrap_or(size)),
            );
        }
        if position < self.cursor {
            self.late_arrivals.insert(position);
        }
    }

    /// What to do at the time `now`, when `allowance` more samples may be replaced. Call `admit`
    /// until it has nothing more first.
    pub fn next(
        &mut self,
        now: Duration,
        allowance: u64,
        deadline: impl Fn(u64) -> Duration,
    ) -> Next {
        if self.in_any_order {
            return match self.late_arrivals.first() {
                Some(&position) => Next::Serve(position),
                None if self.left() == 0 => Next::Done,
                None => Next::Soon(None),
            };
        }
        // Only a resumed epoch owes anything, and timing must not decide where that goes.
        if self.on_late == OnLate::Wait && self.owed() > 0 && self.owed_may_go() {
            return match self.late.first_key_value() {
                Some((&oldest, slot)) if slot.read == Read::Arrived => Next::Serve(oldest),
                Some((&oldest, _)) => Next::Blocked(oldest),
                None => Next::Soon(Some(now)),
            };
        }
        loop {
            let from = if self.owed_may_go() { 0 } else { self.in_place };
            if let Some(&position) = self.late_arrivals.range(from..).next() {
                return Next::Serve(position);
            }
            if self.owed_must_go() {
                break;
            }
            let Some(&head) = self.ahead.front() else { return Next::Soon(Some(now)) };
            if head.read == Read::Arrived {
                return Next::Serve(self.cursor);
            }
            if self.on_late == OnLate::Wait {
                return Next::Blocked(self.cursor);
            }
            match head.late_at(&deadline) {
                Some(at) if at <= now => {}
                later => return Next::Soon(later),
            }
            let has_room = self.unasked.is_empty()
                && self.late_list_holds(head.size)
                && self.spacing.has_room(self.owed() + 1, self.left());
            if !has_room {
                return self.replace_or_wait(vec![self.in_place], now, allowance, deadline);
            }
            self.set_head_aside();
        }
        let due = match self.late.keys().next() {
            None if self.unasked.is_empty() => return Next::Done,
            None => return Next::Soon(Some(now)),
            // Replacing only some of them would spend the allowance and still leave a wait.
            Some(_) if self.cursor == self.len => self.late.keys().copied().collect(),
            Some(_) if self.in_place < self.cursor => vec![self.in_place],
            Some(&oldest) => vec![oldest],
        };
        self.replace_or_wait(due, now, allowance, deadline)
    }

    /// For positions that can be put off no longer, and have not arrived.
    fn replace_or_wait(
        &self,
        due: Vec<u64>,
        now: Duration,
        allowance: u64,
        deadline: impl Fn(u64) -> Duration,
    ) -> Next {
        if self.on_late != OnLate::Replace || due.len() as u64 > allowance {
            return Next::Blocked(due[0]);
        }
        let late_at = |position| self.get(position)?.late_at(&deadline);
        match due.iter().try_fold(now, |latest, &position| Some(latest.max(late_at(position)?))) {
            Some(at) if at <= now => {}
            later => return Next::Soon(later),
        }
        // Reads that are about to start, or still have time, may yet show that the store is slow.
        if self.recent.len() < RECENT_READS
            && self.ahead.iter().any(|slot| slot.read == Read::Queued)
        {
            return Next::Soon(None);
        }
        let pending = self.recent.iter().filter(|(_, late)| late.is_none());
        let young: Vec<Duration> =
            pending.filter_map(|&(position, _)| late_at(position)).filter(|&at| at > now).collect();
        let at_worst = self.recent.iter().filter(|(_, late)| late.unwrap_or(true)).count();
        let slow_for_everyone = |late| late >= MIN_EVIDENCE && late * 2 > self.recent.len();
        if !slow_for_everyone(at_worst) {
            Next::Replace(due)
        } else if slow_for_everyone(at_worst - young.len()) {
            Next::Blocked(due[0])
        } else {
            Next::Soon(young.into_iter().min())
        }
    }

    /// The positions that are set aside or among the `next` few, and that the store has not been
    /// asked for.
    pub fn overdue(&self, next: usize) -> impl Iterator<Item = u64> {
        let late = self.late.iter().map(|(&position, slot)| (position, slot));
        late.chain((self.cursor..).zip(&self.ahead).take(next))
            .filter(|(_, slot)| slot.read == Read::Queued)
            .map(|(position, _)| position)
    }

    /// The position that a consumer who has to wait is most likely waiting for.
    pub fn awaited(&self) -> Option<u64> {
        let mut missing = self.late.iter().filter(|(_, slot)| slot.read != Read::Arrived);
        let head =
            self.ahead.front().filter(|slot| slot.read != Read::Arrived).map(|_| self.cursor);
        head.or_else(|| Some(*missing.next()?.0))
    }

    /// From the cursor to the first position that has not been admitted.
    pub fn span(&self) -> std::ops::Range<u64> {
        self.cursor..self.admitted()
    }

    /// The positions ahead that have not arrived.
    pub fn missing(&self) -> impl Iterator<Item = u64> {
        (self.cursor..).zip(&self.ahead).filter(|(_, it)| it.read != Read::Arrived).map(|it| it.0)
    }

    /// The positions that have been set aside as late since this was last asked.
    pub fn newly_late(&mut self) -> impl Iterator<Item = u64> {
        let from = std::mem::replace(&mut self.reported, self.cursor);
        self.late.range(from..).map(|(&position, _)| position)
    }

    /// Takes out a position that `next` named.
    pub fn settle(&mut self, position: u64) {
        if let Some(slot) = self.late.remove(&position) {
            self.late_bytes -= slot.size;
            self.late_arrivals.remove(&position);
        } else if position == self.cursor {
            self.pop_head();
        }
        if position < self.in_place {
            self.spacing.spend();
        }
        self.in_place = self.in_place.max(position + 1);
        // Reads that ended have their verdict already, so this one was given up on.
        if self.recent.iter().any(|entry| *entry == (position, None)) {
            self.conclude(position, true);
        }
    }

    /// Settles a position that has not arrived, for someone else to wait for. At the end of an
    /// epoch nothing is replaced after that, since it would no longer spare a wait.
    pub fn force(&mut self, position: u64) {
        self.settle(position);
        if self.cursor == self.len && self.on_late == OnLate::Replace {
            self.on_late = OnLate::Swap;
        }
    }

    /// The first position that has not been admitted.
    fn admitted(&self) -> u64 {
        self.cursor + self.ahead.len() as u64
    }

    /// What counts against the window.
    fn held(&self) -> Window {
        match self.in_any_order {
            true => Window { samples: self.late.len() as u64, bytes: self.late_bytes },
            false => Window { samples: self.ahead.len() as u64, bytes: self.ahead_bytes },
        }
    }

    /// The samples that are set aside, arrived or not.
    fn owed(&self) -> u64 {
        (self.late.len() + self.unasked.len()) as u64
    }

    fn left(&self) -> u64 {
        self.len - self.cursor + self.owed()
    }

    fn owed_must_go(&self) -> bool {
        self.cursor == self.len || self.spacing.is_overdue(self.owed(), self.left())
    }

    fn owed_may_go(&self) -> bool {
        self.spacing.is_turn(self.left()) || self.owed_must_go()
    }

    /// Whether it has room for one more sample, of this size.
    fn late_list_holds(&self, size: u64) -> bool {
        self.limit.holds(self.late.len() as u64 + 1, self.late_bytes.saturating_add(size))
    }

    fn get(&self, position: u64) -> Option<&ScheduledRead> {
        match position.checked_sub(self.cursor) {
            Some(offset) => self.ahead.get(offset as usize),
            None => self.late.get(&position),
        }
    }

    fn conclude(&mut self, position: u64, late: bool) {
        if let Some(entry) = self.recent.iter_mut().find(|entry| entry.0 == position) {
            entry.1 = Some(late);
        }
    }

    /// A position's slot, and the count of bytes that it is part of.
    fn slot(&mut self, position: u64) -> Option<(&mut ScheduledRead, &mut u64)> {
        match position.checked_sub(self.cursor) {
            Some(offset) => Some((self.ahead.get_mut(offset as usize)?, &mut self.ahead_bytes)),
            None => Some((self.late.get_mut(&position)?, &mut self.late_bytes)),
        }
    }

    fn set_aside(&mut self, position: u64, slot: ScheduledRead) {
        self.late_bytes += slot.size;
        self.late.insert(position, slot);
    }

    fn set_head_aside(&mut self) {
        self.set_aside(self.cursor, self.ahead[0]);
        self.pop_head();
    }

    fn pop_head(&mut self) {
        if let Some(head) = self.ahead.pop_front() {
            self.ahead_bytes -= head.size;
            self.cursor += 1;
        }
    }
}
