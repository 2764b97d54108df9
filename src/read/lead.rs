//! The thread that keeps a loader's lead. It goes on between steps and between epochs, and nobody
//! waits for it, so it may wait for the disk.

use std::{
    sync::{Arc, Mutex, Weak},
    thread::{self, Thread},
    time::Duration,
};

use super::{
    Fetcher,
    lead_reads::{DiskReads, Plans, Sizing},
    origins::{LeadFetches, Origins},
};
use crate::{
    disk::{LeadSlot, UNUSED_AFTER},
    policy::{
        order::plan::Plan,
        request::breaker::Breaker,
        schedule::lead::{Bounds, Consumption, Course, Lead, Place},
    },
    sys::{self, Lock},
};

/// Between looks, while reads are in flight and while none are.
const BUSY: Duration = Duration::from_millis(10);
const IDLE: Duration = Duration::from_millis(50);
/// Steps of the lead between two looks at its reads.
const STEPS: usize = 64;
/// How often it is checked that nothing was evicted.
const CHECK: Duration = Duration::from_secs(1);
/// After this many hits in a row, the whole table is looked at: the cache may hold everything.
const LIKELY_COMPLETE: u64 = 32;
/// That is repeated after this long, or so many times as long as it took.
const COMPLETE_FOR: (Duration, u32) = (Duration::from_secs(5), 200);
/// A late sample may be served this far behind the cursor and still be known to be no hit.
const ORIGINS_KEPT: u64 = 1 << 16;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct LeadStatus {
    /// All before the first has been asked for, and all before the second is on the disk.
    pub frontier: Place,
    pub ready: Place,
    /// The cache holds all the data.
    pub is_complete: bool,
}

struct Epoch<P> {
    course: Course,
    plans: Plans<P>,
    /// It is the one that the lead was reading into.
    follows: bool,
}

/// What the loader and the thread tell each other.
struct Board<P> {
    begun: Option<Epoch<P>>,
    is_wanted: bool,
    is_closed: bool,
    at: Consumption,
    /// No position before this one will be read from the disk any more.
    passed: u64,
    status: LeadStatus,
}

impl<P> Board<P> {
    /// `at` and `passed`, unless they are of an epoch that the thread has yet to take up.
    fn standing(&self) -> Option<(Consumption, u64)> {
        (self.is_wanted && self.begun.is_none()).then_some((self.at, self.passed))
    }
}

/// The thread ends soon after this is dropped.
pub(crate) struct LeadThread<P> {
    board: Arc<Mutex<Board<P>>>,
    origins: Arc<Mutex<Origins>>,
    thread: Thread,
}

impl<P: Plan + 'static> LeadThread<P> {
    /// `None` without a disk, or a thread.
    pub fn start(sources: &[Arc<Fetcher>], bounds: Bounds, sizing: Sizing) -> Option<Self> {
        sources.iter().find_map(|it| it.disk.tier()).filter(|_| !bounds.lookahead.is_zero())?;
        let (at, status, origins) = (Consumption::default(), LeadStatus::default(), Arc::default());
        let board = Arc::new(Mutex::new(Board {
            begun: None,
            is_wanted: false,
            is_closed: false,
            at,
            passed: 0,
            status,
        }));
        let sources: Vec<_> = sources.iter().map(Arc::downgrade).collect();
        let (shared, noted) = (board.clone(), Arc::clone(&origins));
        let keep = move || keep(&shared, &sources, bounds, &sizing, &noted);
        let thread = thread::Builder::new().name("tailcut-lead".into()).spawn(keep).ok()?;
        Some(Self { board, origins, thread: thread.thread().clone() })
    }

    pub fn begin(&self, course: Course, plans: Plans<P>, follows: bool) {
        let mut board = self.board.locked();
        let follows = follows && board.is_wanted;
        if !follows {
            (board.status, *self.origins.locked()) = Default::default();
        }
        let follows = follows && board.begun.as_ref().is_none_or(|unseen| unseen.follows);
        (board.begun, board.is_wanted) = (Some(Epoch { course, plans, follows }), true);
        (board.at, board.passed) = (Consumption::default(), 0);
        self.thread.unpark();
    }

    /// Cancels its reads, and gives its room back.
    pub fn stop(&self) {
        let mut board = self.board.locked();
        (board.begun, board.is_wanted) = (None, false);
        self.thread.unpark();
    }

    pub fn follow(&self, at: Consumption, passed: u64) -> LeadStatus {
        let mut board = self.board.locked();
        if board.at.served == 0 && at.served > 0 {
            self.thread.unpark();
        }
        (board.at, board.passed) = (at, passed);
        board.status
    }

    pub fn fetches(&self, epoch: u64) -> LeadFetches {
        LeadFetches { origins: self.origins.clone(), epoch }
    }
}

impl<P> Drop for LeadThread<P> {
    fn drop(&mut self) {
        let mut board = self.board.locked();
        (board.begun, board.is_closed) = (None, true);
        self.thread.unpark();
    }
}

fn keep<P: Plan>(
    shared: &Mutex<Board<P>>,
    sources: &[Weak<Fetcher>],
    bounds: Bounds,
    sizing: &Sizing,
    origins: &Arc<Mutex<Origins>>,
) {
    let (mut keeper, mut waiting): (Option<Keeper<P>>, Option<Epoch<P>>) = (None, None);
    loop {
        let mut board = shared.locked();
        if board.is_closed {
            return;
        }
        let (begun, is_wanted) = (board.begun.take(), board.is_wanted);
        drop(board);
        if !is_wanted || begun.as_ref().is_some_and(|epoch| !epoch.follows) {
            (keeper, waiting) = (None, None);
        }
        match (&mut keeper, begun.or(waiting.take())) {
            (Some(keeper), Some(epoch)) => keeper.go_on(epoch),
            // The dataset may get its place in the cache only later.
            (None, Some(epoch)) => match take_slot(sources) {
                Some(place) => keeper = Some(Keeper::new(place, epoch, bounds, sizing, origins)),
                None => waiting = Some(epoch),
            },
            (_, None) => {}
        }
        let pause =
            keeper.as_mut().map_or(IDLE, |keeper| keeper.work(|| shared.locked().standing()));
        let mut board = shared.locked();
        if let (Some(keeper), None) = (&keeper, &board.begun) {
            board.status = keeper.status();
        }
        drop(board);
        if is_wanted { thread::park_timeout(pause) } else { thread::park() }
    }
}

fn take_slot(sources: &[Weak<Fetcher>]) -> Option<(Vec<Arc<Fetcher>>, LeadSlot)> {
    let sources: Vec<_> = sources.iter().map(Weak::upgrade).collect::<Option<_>>()?;
    let slot = LeadSlot::take(sources.iter().find_map(|source| source.disk.view().ok())?);
    Some((sources, slot))
}

/// A lead, from an epoch on through those that follow it.
struct Keeper<P: Plan> {
    lead: Lead<DiskReads<P>>,
    reads: DiskReads<P>,
    /// Rests the lead while the disk has no place for what it reads.
    refusals: Breaker,
    check_at: Duration,
    /// What had been served, and since when.
    served: (u64, Duration),
    /// Whether the cache held everything, and until when that is believed.
    complete: (bool, Duration),
}

impl<P: Plan> Keeper<P> {
    fn new(
        place: (Vec<Arc<Fetcher>>, LeadSlot),
        Epoch { course, plans, .. }: Epoch<P>,
        bounds: Bounds,
        sizing: &Sizing,
        origins: &Arc<Mutex<Origins>>,
    ) -> Self {
        let reads =
            DiskReads::new(place, sizing.clone(), (plans, course.end.epoch), origins.clone());
        let (refusals, check_at, served, complete) = Default::default();
        Self { lead: Lead::new(bounds, course), reads, refusals, check_at, served, complete }
    }

    fn go_on(&mut self, Epoch { course, plans, .. }: Epoch<P>) {
        (self.lead.course, self.reads.plans, self.reads.epoch) = (course, plans, course.end.epoch);
    }

    fn status(&self) -> LeadStatus {
        LeadStatus {
            frontier: self.lead.frontier(),
            ready: self.lead.ready(),
            is_complete: self.complete.0,
        }
    }

    /// Returns how long to pause.
    fn work(&mut self, standing: impl Fn() -> Option<(Consumption, u64)>) -> Duration {
        let Some((at, passed)) = standing() else { return Duration::ZERO };
        let (now, end) = (sys::now(), self.lead.course.end);
        let place = |position| Place { position, ..end };
        let Self { lead, reads, refusals, .. } = self;
        reads.areas().for_each(|it| it.segments.locked().pass(place(passed), lead.last_pending()));
        lead.collect(at, |place, read| reads.fate(place, read));
        if std::mem::take(&mut reads.was_refused) {
            refusals.trip(now, now);
        }
        if at.served != self.served.0 {
            self.served = (at.served, now);
        } else if now >= self.served.1 + UNUSED_AFTER {
            // By now other datasets may evict this one, and it must not take its room back.
            return IDLE;
        }
        if now >= self.check_at || at.served == 0 {
            reads.share_processors();
        }
        if now >= self.check_at {
            self.check_at = now + CHECK;
            reads.share_room();
            reads.origins.locked().forget_before(place(at.cursor.saturating_sub(ORIGINS_KEPT)));
            if reads.areas().filter(|area| area.has_lost_any(place(at.admitted))).count() > 0 {
                lead.rewind();
            }
        }
        if now >= self.complete.1 && reads.hits_in_a_row >= LIKELY_COMPLETE {
            let is_complete = reads.is_complete();
            self.complete =
                (is_complete, now + COMPLETE_FOR.0.max((sys::now() - now) * COMPLETE_FOR.1));
        }
        if self.complete.0 || refusals.is_paused(now) {
            return IDLE;
        }
        for _ in 0..STEPS {
            // Afresh, or it would read again what the window has read meanwhile.
            let Some((at, _)) = standing() else { break };
            if !lead.advance(at, reads, now) {
                return if lead.is_reading() { BUSY } else { IDLE };
            }
            if now >= self.complete.1 && reads.hits_in_a_row >= LIKELY_COMPLETE {
                break;
            }
        }
        Duration::ZERO
    }
}
