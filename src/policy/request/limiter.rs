//! Which of the requests to one endpoint go now: those whose bytes are needed soonest, as many as
//! the endpoint has shown that it can take.

use std::{collections::BTreeMap, time::Duration};

use super::{
    concurrency::{Concurrency, FirstBatch},
    pacer::Pacer,
    pressure::{Pressure, PressureClock},
    stats::CALM,
};

/// When a read is needed that a caller is waiting for.
pub(crate) const URGENT: Duration = Duration::ZERO;
/// The most bytes of reads in flight, late ones included. An urgent read goes all the same.
const MAX_BYTES: u64 = 1 << 30;
/// One connection to an object store carries about 80 MB/s.
pub(crate) const MAX_UPLOADS: usize = 32;
/// While reads are due, or the store has asked for fewer requests. Never none, so that a checkpoint
/// always arrives.
const FEW_UPLOADS: usize = 2;
/// A read is due when it is needed within this time, in which the parts in flight can end.
pub(crate) const DUE: Duration = Duration::from_secs(5);
/// Reads are due in bursts, so giving way outlasts the moment at which they were seen to be.
const GIVE_WAY: Duration = Duration::from_millis(250);

/// Requests of one lane never queue behind those of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Read,
    /// Parts and whole files.
    Upload,
    /// An uploader's requests that carry little, which stalled parts must not hold up.
    Control,
}

/// What a request's attempts have shown of the endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Feedback {
    /// It should no longer hold up the reads behind it.
    Late,
    /// It has got further than before.
    Moved,
    /// It has not for this long.
    Stalled(Duration),
    /// When the attempt was sent, and whether its body trickled in.
    Answered(Duration, bool),
    Throttled(Duration),
}

/// Names a request from when it is queued until it is released.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RequestId {
    lane: Lane,
    /// When it is needed, and a serial number to tell equals apart.
    key: (Duration, u64),
    /// It is a read ahead of a consumer of whose pace the limiter is told.
    pub is_for_a_loader: bool,
}

struct Queue<T> {
    /// Each with its bytes. Bounded by those who ask: a prefetcher by its window, `get` by its callers.
    waiting: BTreeMap<(Duration, u64), (u64, T)>,
    /// Each with its bytes, and whether it is late.
    in_flight: BTreeMap<(Duration, u64), (u64, bool)>,
    bytes: u64,
    /// These count only against the ceiling.
    late: usize,
}

/// `T` is what the caller needs to start a request that is granted.
pub(crate) struct Limiter<T> {
    concurrency: Concurrency,
    pacer: Pacer,
    ceiling: usize,
    lanes: [Queue<T>; 3],
    serial: u64,
    few_uploads_until: Duration,
    pressure: PressureClock,
}

impl<T> Limiter<T> {
    pub fn new(ceiling: usize) -> Self {
        let lanes = [(); 3].map(|()| Queue {
            waiting: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            bytes: 0,
            late: 0,
        });
        let (concurrency, pacer) = (Concurrency::new(ceiling, None), Pacer::default());
        let (serial, few_uploads_until, pressure) = Default::default();
        Self { concurrency, pacer, ceiling, lanes, serial, few_uploads_until, pressure }
    }

    /// A loader is about to read. Unless others are reading, the limit starts from what it needs.
    pub fn start_with(&mut self, first: FirstBatch) {
        self.pacer.ranks = first.ranks;
        if self.lanes[Lane::Read as usize].in_flight.is_empty() {
            self.concurrency = Concurrency::new(self.ceiling, Some(first));
        }
    }

    /// A loader's consumer has taken so many more samples.
    pub fn took(&mut self, samples: u64, now: Duration) {
        self.concurrency.took(samples, now);
    }

    /// The node has so many `cores` for so many `ranks`, which read ahead.
    pub fn share_processors(&mut self, cores: u64, ranks: u64) {
        self.concurrency.share_processors(cores, ranks);
    }

    /// How many requests that are not late may be in flight.
    pub fn limit(&self, lane: Lane, now: Duration) -> usize {
        match lane {
            Lane::Read => self.concurrency.limit(),
            Lane::Upload if now < self.few_uploads_until => self.ceiling.min(FEW_UPLOADS),
            Lane::Upload | Lane::Control => self.ceiling.min(MAX_UPLOADS),
        }
    }

    pub fn enqueue(&mut self, lane: Lane, needed_at: Duration, bytes: u64, start: T) -> RequestId {
        self.serial += 1;
        let id = RequestId { lane, key: (needed_at, self.serial), is_for_a_loader: false };
        self.lanes[lane as usize].waiting.insert(id.key, (bytes.min(MAX_BYTES), start));
        id
    }

    /// Sends a request that is still queued to the front.
    pub fn hurry(&mut self, id: &mut RequestId) {
        let waiting = &mut self.lanes[id.lane as usize].waiting;
        if let Some(request) = waiting.remove(&id.key) {
            id.key.0 = URGENT;
            waiting.insert(id.key, request);
        }
    }

    /// A request that may go now. Ask until there is none, after every change.
    pub fn grant(&mut self, now: Duration) -> Option<T> {
        let reads = &self.lanes[Lane::Read as usize];
        self.pressure
            .note(now, self.has_queued_reads().then_some(reads.in_flight.len() >= self.ceiling));
        [Lane::Read, Lane::Upload, Lane::Control].into_iter().find_map(|lane| {
            let (limit, queue) = (self.limit(lane, now), &mut self.lanes[lane as usize]);
            let (count, next) = (queue.in_flight.len(), queue.waiting.first_entry()?);
            if lane == Lane::Read && now < self.pacer.next_at() {
                return None;
            }
            if count - queue.late >= limit || count >= self.ceiling {
                if lane == Lane::Read {
                    self.concurrency.queued();
                }
                return None;
            }
            let fits = queue.bytes + next.get().0 <= MAX_BYTES || next.key().0 == URGENT;
            let (key, (bytes, start)) = fits.then(|| next.remove_entry())?;
            queue.in_flight.insert(key, (bytes, false));
            queue.bytes += bytes;
            if lane == Lane::Read {
                self.pacer.take_turn(now);
            }
            Some(start)
        })
    }

    /// When to ask for a grant again, if only the time holds a read back.
    pub fn wake_at(&self, now: Duration) -> Option<Duration> {
        Some(self.pacer.next_at()).filter(|&at| at > now && self.has_queued_reads())
    }

    /// Returns the earliest time for the request's next attempt.
    pub fn report(&mut self, id: RequestId, feedback: Feedback, now: Duration) -> Duration {
        let (queue, is_read) = (&mut self.lanes[id.lane as usize], id.lane == Lane::Read);
        match feedback {
            Feedback::Late => {
                if let Some((_, late @ false)) = queue.in_flight.get_mut(&id.key) {
                    (*late, queue.late) = (true, queue.late + 1);
                }
            }
            Feedback::Answered(sent, trickled) if is_read => {
                if !id.is_for_a_loader || id.key.0 == URGENT {
                    self.concurrency.pressed();
                }
                self.concurrency.answered(sent, now, trickled);
                self.pacer.answered(now);
            }
            Feedback::Throttled(sent) => {
                self.few_uploads_until = self.few_uploads_until.max(now + CALM);
                if is_read {
                    self.pressure.sum.throttled += 1;
                    self.pacer.refused(sent, now);
                    return self.pacer.take_turn(now);
                }
            }
            Feedback::Answered(..) | Feedback::Moved | Feedback::Stalled(_) => {}
        }
        now
    }

    /// Ends a request, whether it was granted or not.
    pub fn release(&mut self, id: RequestId) {
        let queue = &mut self.lanes[id.lane as usize];
        queue.waiting.remove(&id.key);
        if let Some((bytes, late)) = queue.in_flight.remove(&id.key) {
            (queue.bytes, queue.late) = (queue.bytes - bytes, queue.late - usize::from(late));
        }
    }

    pub fn pressure(&self, now: Duration) -> Pressure {
        self.pressure.at(now)
    }

    pub fn has_queued_reads(&self) -> bool {
        !self.lanes[Lane::Read as usize].waiting.is_empty()
    }

    /// Whether a read that has not arrived is needed soon.
    pub fn has_due_reads(&self, now: Duration) -> bool {
        let Queue { waiting, in_flight, .. } = &self.lanes[Lane::Read as usize];
        waiting.keys().take(1).chain(in_flight.keys().take(1)).any(|key| key.0 <= now + DUE)
    }

    /// Reads that share the node's link are due, so few uploads go for a while.
    pub fn give_way(&mut self, now: Duration) {
        self.few_uploads_until = self.few_uploads_until.max(now + GIVE_WAY);
    }
}
