//! One rank's epoch: what to read ahead, and what to serve next.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::progress::Progress;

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
    /// Swap, and when only late samples are left let resident ones stand in, within the allowance.
    Replace,
}

/// The bound on samples read ahead. The list of late samples has the same bound again.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Window {
    pub samples: u64,
    pub bytes: u64,
}

impl Window {
    /// One sample always fits, however large.
    pub fn holds(&self, samples: u64, bytes: u64) -> bool {
        samples <= 1 || (samples <= self.samples && bytes <= self.bytes)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Next {
    /// This position has arrived. Settle it.
    Serve(u64),
    /// Only these are left, all late and within the allowance. Settle those that get a stand-in.
    Replace(Vec<u64>),
    /// A read is not late yet. Ask again at the next event, or at this time.
    Soon(Option<Duration>),
    /// The last rung: nothing but an arrival helps, such as this position's.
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
struct Slot {
    size: u64,
    /// The size of the read that brings it, where that brings its neighbours too.
    shared: Option<u64>,
    read: Read,
}

#[derive(Debug)]
pub(crate) struct Schedule {
    len: u64,
    limit: Window,
    on_late: OnLate,
    /// The position at the front of `ahead`.
    cursor: u64,
    ahead: VecDeque<Slot>,
    ahead_bytes: u64,
    late: BTreeMap<u64, Slot>,
    late_bytes: u64,
    late_arrivals: VecDeque<u64>,
    /// Late positions from this one on have not been reported yet.
    reported: u64,
    /// Late when the epoch was resumed, and not asked for again yet.
    owed: Vec<u64>,
    /// The latest reads by their start, and for those that ended whether they were late.
    recent: VecDeque<(u64, Option<bool>)>,
}

impl Schedule {
    pub fn new(len: u64, from: &Progress, limit: Window, on_late: OnLate) -> Self {
        Self {
            len,
            limit,
            on_late,
            cursor: from.cursor,
            ahead: VecDeque::new(),
            ahead_bytes: 0,
            late: BTreeMap::new(),
            late_bytes: 0,
            late_arrivals: VecDeque::new(),
            reported: 0,
            owed: from.late.iter().rev().copied().collect(),
            recent: VecDeque::new(),
        }
    }

    /// The next position to start reading, while the window has room.
    pub fn admit(&mut self, size_of: impl FnOnce(u64) -> u64) -> Option<u64> {
        if let Some(position) = self.owed.pop() {
            self.set_aside(
                position,
                Slot { size: size_of(position), shared: None, read: Read::Queued },
            );
            return Some(position);
        }
        let count = self.ahead.len() as u64;
        let position = self.cursor + count;
        if position == self.len || !self.limit.holds(count + 1, self.ahead_bytes) {
            return None;
        }
        let size = size_of(position);
        self.limit.holds(count + 1, self.ahead_bytes.saturating_add(size)).then(|| {
            self.ahead.push_back(Slot { size, shared: None, read: Read::Queued });
            self.ahead_bytes += size;
            position
        })
    }

    /// The part of the window that this epoch no longer needs, and the next may use.
    pub fn spare(&self) -> Option<Window> {
        let count = self.ahead.len() as u64;
        (self.cursor + count == self.len).then(|| Window {
            samples: self.limit.samples.saturating_sub(count),
            bytes: self.limit.bytes.saturating_sub(self.ahead_bytes),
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
        let count = self.ahead.len() as u64;
        let fits = self.limit.holds(count + step, self.ahead_bytes.saturating_add(step_bytes));
        fits || count == 0 || !(self.cursor + count).is_multiple_of(step) || !self.owed.is_empty()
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
        let before = std::mem::replace(slot, Slot { size, read: Read::Arrived, ..*slot });
        if let Read::Since(since) = before.read {
            self.conclude(
                position,
                at.saturating_sub(since) >= deadline(before.shared.unwrap_or(size)),
            );
        }
        if position < self.cursor {
            self.late_arrivals.push_back(position);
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
        // Only a resumed epoch has these, and timing must not decide where they go.
        if let (OnLate::Wait, Some((&owed, slot))) = (self.on_late, self.late.first_key_value()) {
            return if slot.read == Read::Arrived {
                Next::Serve(owed)
            } else {
                Next::Blocked(owed)
            };
        }
        if let Some(&position) = self.late_arrivals.front() {
            return Next::Serve(position);
        }
        let late_at = |slot: &Slot| match slot.read {
            Read::Since(since) => {
                Some(since.saturating_add(deadline(slot.shared.unwrap_or(slot.size))))
            }
            _ => None,
        };
        while let Some(&head) = self.ahead.front() {
            if head.read == Read::Arrived {
                return Next::Serve(self.cursor);
            }
            if self.on_late == OnLate::Wait {
                return Next::Blocked(self.cursor);
            }
            match late_at(&head) {
                Some(at) if at <= now => {}
                later => return Next::Soon(later),
            }
            if !self.limit.holds(self.late.len() as u64 + 1, self.late_bytes + head.size) {
                return Next::Blocked(self.late.keys().next().copied().unwrap_or(self.cursor));
            }
            self.set_aside(self.cursor, head);
            self.pop_head();
        }
        if self.cursor < self.len {
            return Next::Soon(Some(now));
        }
        let Some(&oldest) = self.late.keys().next() else { return Next::Done };
        // Replacing only some of them would spend the allowance and still leave a wait.
        if self.on_late != OnLate::Replace || self.late.len() as u64 > allowance {
            return Next::Blocked(oldest);
        }
        match self.late.values().map(late_at).try_fold(now, |latest, at| Some(latest.max(at?))) {
            Some(at) if at <= now && self.slow_for_everyone() => Next::Blocked(oldest),
            Some(at) if at <= now => Next::Replace(self.late.keys().copied().collect()),
            later => Next::Soon(later),
        }
    }

    /// The positions that the consumer is waiting for, and that the store has not been asked for.
    pub fn overdue(&self) -> impl Iterator<Item = u64> {
        let head = self.ahead.front().map(|slot| (&self.cursor, slot));
        self.late
            .iter()
            .chain(head)
            .filter(|(_, slot)| slot.read == Read::Queued)
            .map(|(&position, _)| position)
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
            if slot.read == Read::Arrived {
                self.late_arrivals.retain(|&arrival| arrival != position);
            }
        } else if position == self.cursor {
            self.pop_head();
        }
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

    /// Whether `position` has been passed over, or is the next in line.
    pub fn is_due(&self, position: u64) -> bool {
        position <= self.cursor
    }

    /// Asked only when every read that has not ended is late.
    fn slow_for_everyone(&self) -> bool {
        let late = self.recent.iter().filter(|(_, late)| late.unwrap_or(true)).count();
        late >= MIN_EVIDENCE && late * 2 > self.recent.len()
    }

    fn conclude(&mut self, position: u64, late: bool) {
        if let Some(entry) = self.recent.iter_mut().find(|entry| entry.0 == position) {
            entry.1 = Some(late);
        }
    }

    /// A position's slot, and the count of bytes that it is part of.
    fn slot(&mut self, position: u64) -> Option<(&mut Slot, &mut u64)> {
        match position.checked_sub(self.cursor) {
            Some(offset) => Some((self.ahead.get_mut(offset as usize)?, &mut self.ahead_bytes)),
            None => Some((self.late.get_mut(&position)?, &mut self.late_bytes)),
        }
    }

    fn set_aside(&mut self, position: u64, slot: Slot) {
        self.late_bytes += slot.size;
        self.late.insert(position, slot);
    }

    fn pop_head(&mut self) {
        if let Some(head) = self.ahead.pop_front() {
            self.ahead_bytes -= head.size;
            self.cursor += 1;
        }
    }
}
