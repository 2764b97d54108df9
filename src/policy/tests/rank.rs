//! One rank's way through an epoch, against reads that arrive whenever they like.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::ms;
use crate::policy::{
    order::progress::{EpochProgress, Turn},
    schedule::{
        ladder::{Next, OnLate, Schedule, Window},
        spacing::{Displaced, Spacing},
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
pub struct Weather {
    /// By position, over and over.
    pub fates: Vec<Fate>,
    pub on_late: OnLate,
    pub batch: usize,
    pub step: u64,
    /// The window is topped up after this many samples, and before any wait.
    pub top_up: usize,
    /// As a sampler does: a read that blocks is handed on for another process to wait for.
    pub hands_on: bool,
}

pub fn weather(fate: impl Strategy<Value = Fate>) -> impl Strategy<Value = Weather> {
    let on_late = prop_oneof![
        1 => Just(OnLate::Wait),
        2 => Just(OnLate::Swap),
        3 => Just(OnLate::Replace)
    ];
    (vec(fate, 1..50), on_late, 1..9_usize, 0..80_u64, 1..5_usize, prop::bool::weighted(0.2))
        .prop_map(|(fates, on_late, batch, step, top_up, hands_on)| Weather {
            fates,
            on_late,
            batch,
            step,
            top_up,
            hands_on,
        })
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

#[derive(Debug, Clone, Copy)]
enum News {
    Started,
    Arrived,
}

#[derive(Debug, Default)]
struct Read {
    started: Option<Duration>,
    ended: Option<Duration>,
}

struct Rank<'a> {
    weather: &'a Weather,
    schedule: Schedule,
    now: Duration,
    news: BTreeMap<(Duration, u64, u8), News>,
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
    pub fn serve(self, from: &EpochProgress, weather: &Weather, most: usize) -> Vec<Served> {
        self.serve_after(&Displaced::default(), from, weather, most)
    }

    /// The same, where the samples `before` were out of their place.
    pub fn serve_after(
        self,
        before: &Displaced,
        from: &EpochProgress,
        weather: &Weather,
        most: usize,
    ) -> Vec<Served> {
        let spacing = Spacing::new(self.len, from, None, before);
        let mut rank = Rank {
            weather,
            schedule: Schedule::new(self.len, from, self.window, weather.on_late, spacing),
            now: Duration::ZERO,
            news: BTreeMap::new(),
            held: BTreeMap::new(),
            served: Vec::new(),
        };
        let (mut allowance, mut idle) = (self.allowance, 0);
        rank.top_up();
        while rank.served.len() < most {
            rank.hear();
            match rank.schedule.next(rank.now, allowance, |_| DEADLINE) {
                Next::Done => break,
                Next::Serve(position) => {
                    rank.schedule.settle(position);
                    rank.take(position, None);
                }
                Next::Replace(late) => {
                    let room = weather.batch - rank.served.len() % weather.batch;
                    for position in late.into_iter().take(room.min(most - rank.served.len())) {
                        allowance = allowance.saturating_sub(1);
                        rank.schedule.settle(position);
                        rank.take(position, Some(position * 7 % self.len));
                    }
                }
                Next::Blocked(position) if weather.hands_on => {
                    rank.schedule.force(position);
                    rank.take(position, None);
                }
                waiting => {
                    rank.top_up();
                    let timer = if let Next::Soon(at) = waiting { at } else { None };
                    let news = rank.news.keys().next().map(|&(at, ..)| at);
                    let Some(wake) = timer.into_iter().chain(news).min() else { break };
                    rank.now = rank.now.max(wake);
                    idle += 1;
                    assert!(idle <= 8 * self.len + 8, "the schedule spins on {waiting:?}");
                }
            }
        }
        rank.served
    }

    pub fn serve_all(self, weather: &Weather) -> Vec<Served> {
        self.serve(&EpochProgress::default(), weather, usize::MAX)
    }
}

impl Rank<'_> {
    fn top_up(&mut self) {
        while let Some(position) = self.schedule.admit(size_of) {
            assert!(self.held.insert(position, Read::default()).is_none(), "asked for twice");
            let fates = &self.weather.fates;
            let (started, arrived) = match fates[position as usize % fates.len()] {
                Fate::Hit => (None, Some(0)),
                Fate::Read { queued, takes } => (Some(queued), Some(queued + takes)),
                Fate::Hang => (Some(0), None),
            };
            for (after, news) in [(started, News::Started), (arrived, News::Arrived)] {
                let key = after.map(|after| (self.now + ms(after), position, news as u8));
                self.news.extend(key.map(|key| (key, news)));
            }
        }
    }

    fn hear(&mut self) {
        while let Some(first) = self.news.first_entry().filter(|first| first.key().0 <= self.now) {
            let ((at, position, _), news) = first.remove_entry();
            let Some(read) = self.held.get_mut(&position) else { continue };
            match news {
                News::Started => {
                    read.started = Some(at);
                    self.schedule.started(position, at);
                }
                News::Arrived => {
                    read.ended = Some(at);
                    self.schedule.arrived(position, size_of(position), at, |_| DEADLINE);
                }
            }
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
        if self.served.len().is_multiple_of(self.weather.top_up) {
            self.top_up();
        }
        if self.served.len().is_multiple_of(self.weather.batch) {
            self.now += ms(self.weather.step);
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
