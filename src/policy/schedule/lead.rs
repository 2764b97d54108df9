//! The lead: what is read onto the disk beyond the window, so that a stall of the store is not felt.
//!
//! It goes through the plan ahead of the consumer, and on through the coming epochs. It is measured
//! in time, at the consumer's pace, and is built only from what the store has to spare.

use std::{collections::BTreeMap, time::Duration};

use super::{Window, reads::Wanted};
use crate::policy::order::plan::{Companions, Plan, SampleId};

pub(crate) const LOOKAHEAD: Duration = Duration::from_secs(120);
/// With what has been served, that is four times as much: a run that stops early wastes little.
const PER_ITEM_SERVED: u64 = 3;
/// No more is asked for while this much is on its way.
const IN_FLIGHT: Window = Window { samples: 256, bytes: 32 << 20 };
/// Files are asked for a few at a time, so that little is queued when a more urgent read comes.
const FILES_AT_A_TIME: Window = Window { samples: 32, bytes: 4 << 20 };
/// Enough to keep a fast disk busy.
const OF_HITS: u64 = 1024;
const SMALL_HIT: u64 = 32 << 10;

/// A position in an epoch's plan.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub epoch: u64,
    pub position: u64,
}

/// The epochs that a consumer will go through.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Course {
    /// The end of the epoch under way.
    pub end: Place,
    /// How many more may follow, and the length of each.
    pub coming: u64,
    pub coming_len: u64,
}

impl Course {
    /// Items from the start of the epoch under way.
    pub fn offset(&self, place: Place) -> u64 {
        match place.epoch.checked_sub(self.end.epoch) {
            None => 0,
            Some(0) => place.position,
            Some(later) => self.end.position + (later - 1) * self.coming_len + place.position,
        }
    }

    /// The last place of all, if that is less than `offset` items from the start.
    fn place(&self, offset: u64) -> Place {
        let Self { end, coming_len: len, .. } = *self;
        let coming = if len == 0 { 0 } else { self.coming.min(u64::MAX - end.epoch) };
        match offset.checked_sub(end.position) {
            None => Place { position: offset, ..end },
            Some(_) if coming == 0 => end,
            Some(rest) if rest / len >= coming => {
                Place { epoch: end.epoch + coming, position: len }
            }
            Some(rest) => Place { epoch: end.epoch + 1 + rest / len, position: rest % len },
        }
    }

    pub fn is_at_the_end(&self, place: Place) -> bool {
        self.offset(self.place(self.offset(place) + 1)) == self.offset(place)
    }
}

/// Where the consumer stands in the epoch under way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Consumption {
    /// What the training is given next.
    pub cursor: u64,
    /// The window has looked up the positions before the first, and admitted those before the second.
    pub loaded: u64,
    pub admitted: u64,
    /// Items that the training has been given since the run began.
    pub served: u64,
    /// The time that one item lasts, or zero while that is not known.
    pub interval: Duration,
}

/// How much is read ahead, and in what steps.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Bounds {
    pub lookahead: Duration,
    pub window: Window,
    /// The window's, if samples lie in shards.
    pub step: Window,
    /// A step is a span of the block shuffle, whose parts would each need all its bytes.
    pub is_span: bool,
    /// An item's [`Plan::companions`] are read with the first of them.
    pub with_companions: bool,
}

/// The lead's part of the disk, in bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Space {
    /// For samples that the cache has no room to keep, and how much of that they take now.
    pub room: u64,
    pub taken: u64,
    /// How far the lead may run, counting all samples.
    pub reach: u64,
}

impl Space {
    pub const AMPLE: Self = Self { room: u64::MAX, taken: 0, reach: u64::MAX };

    /// For a lead that has `taken` so much of its `room`.
    pub fn new(cache: CacheUse, room: u64, taken: u64) -> Self {
        let space = Self { room, taken, ..Self::AMPLE };
        if cache.is_crowded {
            space
        } else if cache.data > cache.capacity {
            // When the cache fills, the oldest samples make way, which must be behind the consumer.
            let (all, half) = (cache.room_for_leads().max(1), u128::from(cache.capacity / 2));
            Self { reach: (half * u128::from(room) / u128::from(all)) as u64, ..space }
        } else if cache.passes_samples {
            space
        } else {
            Self::AMPLE
        }
    }
}

/// How a node's part of the data fits its cache.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CacheUse {
    pub capacity: u64,
    pub data: u64,
    /// It has refused a sample.
    pub is_crowded: bool,
    /// Some of what the lead reads is not kept, though the data would fit.
    pub passes_samples: bool,
    pub lookahead_is_given: bool,
}

impl CacheUse {
    /// The bytes that a node's leads may take together of a cache that cannot hold all the data.
    ///
    /// What they take is lost to hits. By default that costs 2.5 points of the hit rate: a twentieth
    /// of a cache with room for half the data, and more of one that has few hits to lose.
    pub fn room_for_leads(self) -> u64 {
        match self.lookahead_is_given {
            // With the room for gaps, that is half.
            true => self.capacity / 5 * 2,
            false => (self.data / 40).clamp(self.capacity / 20, self.capacity / 4),
        }
    }
}

/// What the lead asks of whoever carries its reads out.
pub(crate) trait LeadReads {
    type Plan: Plan;
    /// A read in flight, which is cancelled by dropping it.
    type Pending;

    fn plan(&self, epoch: u64) -> Self::Plan;

    /// A sample's size, or a guess at it.
    fn size(&self, sample: SampleId) -> u64;

    /// `None` while the store or the disk has nothing to spare.
    fn space(&self) -> Option<Space>;

    /// Starts to read those that are not on the disk, and returns them.
    fn start(&mut self, wanted: Vec<Wanted<Place>>) -> Vec<(Wanted<Place>, Self::Pending)>;
}

/// How a read of the lead is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    UnderWay,
    /// It is on the disk, or failed for good, which the window will find out.
    Settled,
    /// It has to be asked for again.
    Lost,
}

pub(crate) struct Lead<R: LeadReads> {
    bounds: Bounds,
    /// It is replaced when an epoch begins that follows the last as was foreseen.
    pub course: Course,
    /// Of the epoch that is being gone through.
    plan: Option<(u64, R::Plan)>,
    /// All before this has been asked for.
    next: Place,
    /// The furthest that it has been.
    furthest: Place,
    /// Each with its size, and the position that it was asked for with.
    pending: BTreeMap<(Place, SampleId), (u64, u64, R::Pending)>,
    pending_bytes: u64,
}

impl<R: LeadReads> Lead<R> {
    pub fn new(bounds: Bounds, course: Course) -> Self {
        let (plan, next, furthest, pending, pending_bytes) = Default::default();
        Self { bounds, course, plan, next, furthest, pending, pending_bytes }
    }

    pub fn is_reading(&self) -> bool {
        !self.pending.is_empty()
    }

    /// All before this has been asked for.
    pub fn frontier(&self) -> Place {
        self.next
    }

    /// The furthest that is on its way.
    pub fn last_pending(&self) -> Option<Place> {
        self.pending.keys().next_back().map(|&(place, _)| place)
    }

    /// All before this is on the disk.
    pub fn ready(&self) -> Place {
        self.pending.keys().next().map_or(self.next, |&(place, _)| place.min(self.next))
    }

    /// Something that was on the disk is gone, so all is looked at again.
    pub fn rewind(&mut self) {
        self.next = Place::default();
    }

    /// Takes stock of the reads in flight.
    pub fn collect(&mut self, at: Consumption, mut fate: impl FnMut(Place, &R::Pending) -> Fate) {
        let cursor = Place { position: at.cursor, ..self.course.end };
        self.pending.retain(|&(place, _), (size, position, pending)| {
            let fate = fate(place, pending);
            if fate == Fate::Lost {
                self.next = self.next.min(Place { position: *position, ..place });
            }
            let goes_on = fate == Fate::UnderWay && place >= cursor;
            self.pending_bytes -= if goes_on { 0 } else { *size };
            goes_on
        });
    }

    /// Asks for the next few samples if it is time to, and says whether it did.
    pub fn advance(&mut self, at: Consumption, reads: &mut R, now: Duration) -> bool {
        let (course, Bounds { lookahead, window, step, is_span, with_companions }) =
            (self.course, self.bounds);
        // This epoch's reads must have started, or they would count as the next one's.
        if course.offset(self.next).max(at.loaded) < at.admitted
            && at.admitted == course.end.position
        {
            return false;
        }
        let from = course.offset(self.next).max(at.admitted);
        self.next = course.place(from);
        let Place { epoch, position } = self.next;
        let is_busy =
            self.pending.len() as u64 >= IN_FLIGHT.samples || self.pending_bytes >= IN_FLIGHT.bytes;
        if is_busy || at.served == 0 || course.is_at_the_end(self.next) {
            return false;
        }
        self.plan.take_if(|(of, _)| *of != epoch);
        let (_, plan) = self.plan.get_or_insert_with(|| (epoch, reads.plan(epoch)));
        let size = plan.samples(plan.item(position)).map(|it| reads.size(it)).sum::<u64>().max(1);
        let count = match step.samples {
            ..=1 => (FILES_AT_A_TIME.bytes / size).clamp(1, FILES_AT_A_TIME.samples),
            step => step - position % step,
        };
        let ahead = from.saturating_sub(at.cursor);
        // The last eighth is left for hedges.
        let in_window = window.samples.min(window.bytes / size) / 8 * 7;
        let earned = in_window.saturating_add(at.served.saturating_mul(PER_ITEM_SERVED));
        if lasts(ahead, at.interval) >= lookahead || ahead >= earned {
            return false;
        }
        let Some(Space { room, taken, reach }) = reads.space() else { return false };
        let is_gap = self.next < self.furthest;
        let mut count = count.min(plan.len() - position);
        if !is_span {
            count = count.min((room / 4 / size).max(1));
        }
        if is_gap && self.furthest.epoch == epoch {
            count = count.min(self.furthest.position - position);
        }
        // A gap gets a little more room, since what lies beyond it is of no use in an outage.
        let room = room.saturating_add(if is_gap { room / 4 } else { 0 });
        let companions =
            |at| if with_companions { plan.companions(at) } else { Companions::none(at) };
        // The others were asked for with their first, here or by the window.
        let groups = (position..position + count)
            .filter_map(|at| Some(companions(at)).filter(|group| group.first == at));
        let items: u64 = groups.clone().map(|group| group.count).sum();
        let needed = (taken + self.pending_bytes).saturating_add(size.saturating_mul(items));
        if ahead + count > earned.min(reach / size) || needed > room {
            return false;
        }
        let mut wanted = Vec::new();
        for nth in groups.flat_map(Companions::positions).map(|at| at - position) {
            let id = Place { epoch, position: position + nth };
            let needed_at = now + lasts(ahead + nth, at.interval) + Duration::from_nanos(nth);
            let samples = plan.samples(plan.item(id.position));
            let new = samples.filter(|&sample| !self.pending.contains_key(&(id, sample)));
            wanted.extend(new.map(|sample| Wanted {
                id,
                sample,
                size: reads.size(sample),
                needed_at,
            }));
        }
        self.next.position += count;
        self.furthest = self.furthest.max(self.next);
        for (Wanted { id, sample, size, .. }, pending) in reads.start(wanted) {
            self.pending_bytes += size;
            self.pending.insert((id, sample), (size, companions(id.position).first, pending));
        }
        true
    }
}

/// How long a consumer takes over these items.
pub(crate) fn lasts(items: u64, interval: Duration) -> Duration {
    interval.saturating_mul(items.try_into().unwrap_or(u32::MAX))
}

/// How much of the `window` is filled while the lead is ahead of it. The rest is the memory of the
/// lead's reads in flight.
pub(crate) fn window_behind(window: Window, batch: Window, step: Window) -> Window {
    let part = |whole: u64, batch: u64| (whole / 4 * 3).max(batch.saturating_mul(2)).min(whole);
    let (samples, bytes) = (part(window.samples, batch.samples), part(window.bytes, batch.bytes));
    Window { samples, bytes }.holding(step)
}

/// The part of the `window` that is filled while the cache holds everything, and its step, if samples
/// are small. They are then read shortly before they are taken, by few threads at a time.
pub(crate) fn window_of_hits(window: Window, batch: Window) -> Option<(Window, Window)> {
    let samples = OF_HITS.max(batch.samples.saturating_mul(4)).min(window.samples);
    let step = Window { samples: (OF_HITS.min(samples) / 4).max(1), bytes: 0 };
    (batch.bytes / batch.samples.max(1) <= SMALL_HIT)
        .then_some((Window { samples, ..window }, step))
}
