//! One rank's way through an epoch, against reads that arrive whenever they like.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::ms;
use crate::policy::{
    order::{
        plan::SampleId,
        progress::{EpochProgress, Turn},
    },
    schedule::{
        OnLate, Window,
        ahead::ReadAhead,
        driver::{Action, Consumer, Driver, Options},
        reads::{PartId, Reads, Update, Wanted},
        spacing::Displaced,
    },
};

use proptest::{collection::vec, prelude::*};

pub const DEADLINE: Duration = Duration::from_millis(100);
pub const LARGEST: u64 = 400;

/// What becomes of a position's read. Times are in milliseconds.
#[derive(Debug, Clone, Copy)]
pub enum Fate {
    Hit,
    /// It waits for its turn at the store, and then for the store.
    Read {
        queued: u64,
        takes: u64,
    },
    Hang,
}

pub fn timely() -> impl Strategy<Value = Fate> + Clone {
    let read = (0..300_u64, 0..100_u64).prop_map(|(queued, takes)| Fate::Read { queued, takes });
    prop_oneof![1 => Just(Fate::Hit), 3 => read]
}

pub fn late() -> impl Strategy<Value = Fate> + Clone {
    let takes = prop_oneof![100..400_u64, 400..60_000_u64];
    (0..300_u64, takes).prop_map(|(queued, takes)| Fate::Read { queued, takes })
}

/// Every read ends, however late.
pub fn arriving() -> impl Strategy<Value = Fate> + Clone {
    prop_oneof![4 => timely(), 1 => late()]
}

pub fn any_fate() -> impl Strategy<Value = Fate> + Clone {
    prop_oneof![12 => arriving(), 1 => Just(Fate::Hang)]
}

pub fn any_window() -> impl Strategy<Value = Window> + Clone {
    (1..40_u64, prop_oneof![0..4000_u64, Just(u64::MAX)])
        .prop_map(|(samples, bytes)| Window { samples, bytes })
}

pub fn size_of(position: u64) -> u64 {
    position.wrapping_mul(0x9e37_79b9) % (LARGEST + 1)
}

/// Everything that happens to a rank between a start, or a resume, and a stop.
#[derive(Debug, Clone)]
pub struct Conditions {
    /// By position, over and over.
    pub fates: Vec<Fate>,
    pub on_late: OnLate,
    pub batch: usize,
    pub step: u64,
    /// As a sampler does: a read that blocks is handed on for another process to wait for.
    pub is_sampler: bool,
}

pub fn conditions(fate: impl Strategy<Value = Fate>) -> impl Strategy<Value = Conditions> {
    let on_late = prop_oneof![
        1 => Just(OnLate::Wait),
        2 => Just(OnLate::Swap),
        3 => Just(OnLate::Replace)
    ];
    (vec(fate, 1..50), on_late, 1..9_usize, 0..80_u64, prop::bool::weighted(0.2)).prop_map(
        |(fates, on_late, batch, step, is_sampler)| Conditions {
            fates,
            on_late,
            batch,
            step,
            is_sampler,
        },
    )
}

/// A turn, and how things stood just before it.
#[derive(Debug, Clone)]
pub struct Served {
    pub turn: Turn,
    pub arrived: bool,
    /// The positions that were asked for and not settled, its own included.
    pub held: Vec<u64>,
    /// Those of them whose reads had lasted the deadline, whether or not they had ended since.
    pub late: BTreeSet<u64>,
}

#[derive(Debug, Default)]
struct Read {
    started: Option<Duration>,
    ended: Option<Duration>,
}

/// Notes what a driver asks for, and leaves the reports to the test.
#[derive(Default)]
pub struct Asked {
    pub wanted: Vec<Wanted<PartId>>,
    pub retried: Vec<SampleId>,
}

impl Reads for Asked {
    type Pending = ();
    type Content = ();
    type Error = &'static str;

    fn size(&self, sample: SampleId) -> u64 {
        size_of(sample.index)
    }

    fn deadline(&self, _: u64) -> Duration {
        DEADLINE
    }

    fn start(&mut self, wanted: Vec<Wanted<PartId>>, _: bool, _: Duration) {
        self.wanted.extend(wanted);
    }

    fn start_ahead(&mut self, _: Vec<Wanted<u64>>, _: Duration) {
        unreachable!("no epoch is to come");
    }

    fn retry(&mut self, _: PartId, sample: SampleId) {
        self.retried.push(sample);
    }

    fn hurry(&mut self, _: &()) {}

    fn mark_late(&mut self, _: SampleId, _: &()) {}
}

struct Rank<'a> {
    conditions: &'a Conditions,
    driver: Driver<Vec<u64>, Asked>,
    now: Duration,
    /// By time, position and their order for one read.
    reports: BTreeMap<(Duration, u64, u8), Update<Asked>>,
    held: BTreeMap<u64, Read>,
    served: Vec<Served>,
}

/// A plan of `len` positions, and what a rank may spend on it.
#[derive(Debug, Clone, Copy)]
pub struct Epoch {
    pub len: u64,
    pub window: Window,
    pub allowance: u64,
}

impl Epoch {
    /// Serves from `from` on, until the epoch ends, `most` are served, or only a hung read could help.
    pub fn serve(self, from: &EpochProgress, conditions: &Conditions, most: usize) -> Vec<Served> {
        self.serve_after(&Displaced::default(), from, conditions, most)
    }

    /// The same, where the samples `before` were out of their place.
    pub fn serve_after(
        self,
        before: &Displaced,
        from: &EpochProgress,
        conditions: &Conditions,
        most: usize,
    ) -> Vec<Served> {
        let consumer = if conditions.is_sampler { Consumer::Sampler } else { Consumer::Batches };
        let options = Options {
            on_late: conditions.on_late,
            allowance: self.allowance,
            from: from.clone(),
            displaced: before.clone(),
            ..Options::new(consumer, self.window)
        };
        let (plan, now) = ((0..self.len).collect(), Duration::ZERO);
        let driver = Driver::new(plan, ReadAhead::new([]), options, Asked::default(), now);
        let (reports, held, served) = Default::default();
        let (mut rank, mut idle) = (Rank { conditions, driver, now, reports, held, served }, 0);
        rank.start_reads();
        while rank.served.len() < most {
            rank.report();
            match rank.driver.next(rank.now) {
                Some(Action::Done) => break,
                Some(Action::Serve(item)) => rank.take(item.position, None),
                Some(Action::Replace(late)) => {
                    let room = conditions.batch - rank.served.len() % conditions.batch;
                    let batch = (room.min(most - rank.served.len()), Vec::new());
                    let drawn = rank.driver.replace(&late, batch, rank.now, |draw| {
                        Some((draw.late * 7 % self.len, ()))
                    });
                    drawn
                        .into_iter()
                        .for_each(|(late, item, ())| rank.take(late.position, Some(item)));
                }
                None => {
                    rank.start_reads();
                    let report = rank.reports.keys().next().map(|&(at, ..)| at);
                    let Some(wake) = rank.driver.wake_at.into_iter().chain(report).min() else {
                        break;
                    };
                    rank.now = rank.now.max(wake);
                    idle += 1;
                    assert!(idle <= 8 * self.len + 8, "the driver spins");
                }
            }
            rank.start_reads();
        }
        rank.served
    }

    pub fn serve_all(self, conditions: &Conditions) -> Vec<Served> {
        self.serve(&EpochProgress::default(), conditions, usize::MAX)
    }
}

impl Rank<'_> {
    fn start_reads(&mut self) {
        for Wanted { id: PartId { position, .. }, size, .. } in self.driver.reads.wanted.drain(..) {
            assert!(self.held.insert(position, Read::default()).is_none(), "asked for twice");
            let fates = &self.conditions.fates;
            let (started, arrived) = match fates[position as usize % fates.len()] {
                Fate::Hit => (None, Some(0)),
                Fate::Read { queued, takes } => (Some(queued), Some(queued + takes)),
                Fate::Hang => (Some(0), None),
            };
            if let Some(at) = started.map(|after| self.now + ms(after)) {
                self.reports.insert((Duration::ZERO, position, 0), Update::Missed(()));
                self.reports.insert((at, position, 1), Update::Started(at, None));
            }
            if let Some(at) = arrived.map(|after| self.now + ms(after)) {
                self.reports.insert((at, position, 2), Update::Arrived(at, size, Ok(())));
            }
        }
    }

    fn report(&mut self) {
        while let Some(first) = self.reports.first_entry().filter(|first| first.key().0 <= self.now)
        {
            let ((at, position, _), report) = first.remove_entry();
            let Some(read) = self.held.get_mut(&position) else { continue };
            match report {
                Update::Started(..) => read.started = Some(at),
                Update::Arrived(..) => read.ended = Some(at),
                _ => {}
            }
            self.driver.report(PartId { position, nth: 0 }, report);
        }
    }

    fn take(&mut self, position: u64, stand_in: Option<u64>) {
        let is_late = |read: &Read| {
            read.started.is_some_and(|since| read.ended.unwrap_or(self.now) - since >= DEADLINE)
        };
        let held = self.held.keys().copied().collect();
        let late = self.held.iter().filter(|(_, read)| is_late(read)).map(|(&p, _)| p).collect();
        let read = self.held.remove(&position).expect("it was never asked for, or served twice");
        let turn = Turn { position, stand_in };
        self.served.push(Served { turn, arrived: read.ended.is_some(), held, late });
        if self.served.len().is_multiple_of(self.conditions.batch) {
            self.now += ms(self.conditions.step);
        }
    }
}

/// Moves `progress` on by what was served.
pub fn advance(progress: &mut EpochProgress, served: &[Served]) {
    for served in served {
        progress.advance(served.turn);
    }
}

pub fn positions(served: &[Served]) -> Vec<u64> {
    served.iter().map(|served| served.turn.position).collect()
}
