//! The promises, checked from what was served and not from what the policy believes.

use std::{collections::VecDeque, time::Duration};

use crate::policy::{
    order::{
        progress::{EpochProgress, Turn},
        share::Tail,
    },
    request::stats::{HEDGE_BURST, RETRIES_A_SECOND, RETRY_BURST, RETRY_REWARD, RETRY_SHARE},
    schedule::replay::{Recording, Script},
    tests::store::Kind,
};

/// Promise 3, for one epoch: each sample is settled once, but for what is padded or dropped.
#[derive(Default)]
pub struct Tally {
    tail: Option<Tail>,
    settled: Vec<bool>,
    missing: u64,
    /// Repeats that the padding still allows, and the samples that may be dropped.
    padding: u64,
    dropped: u64,
}

impl Tally {
    pub fn new(items: u64, tail: Tail, ranks: u64) -> Self {
        let settled = vec![false; items as usize];
        let mut tally = Self { tail: Some(tail), settled, missing: items, ..Self::default() };
        tally.deal_again(ranks);
        // Only a whole epoch's padding is known exactly.
        tally.padding = tally.padding.min(items.next_multiple_of(ranks) - items);
        tally
    }

    /// What is left goes to this many ranks.
    pub fn deal_again(&mut self, ranks: u64) {
        match self.tail {
            Some(Tail::Pad) => self.padding += ranks - 1,
            Some(Tail::Drop(batch)) => self.dropped = self.missing % (ranks * batch),
            _ => {}
        }
    }

    pub fn settle(&mut self, item: u64) {
        if std::mem::replace(&mut self.settled[item as usize], true) {
            assert!(self.padding > 0, "promise 3: sample {item} came twice");
            self.padding -= 1;
        } else {
            self.missing -= 1;
        }
    }

    pub fn finish(&self) {
        assert_eq!(self.missing, self.dropped, "promise 3: samples never came");
    }
}

/// Promise 3, for one step: a rank with a batch more or less would hang the others.
pub fn all_reduce(tail: Tail, sizes: impl Iterator<Item = u64> + Clone) {
    let spread = sizes.clone().max().unwrap_or(0) - sizes.min().unwrap_or(0);
    assert!(spread <= u64::from(tail == Tail::Keep), "promise 3: the ranks' counts differ");
}

/// Promise 7, for one rank since its epoch was begun or resumed.
#[derive(Default)]
pub struct Ledger {
    recording: Recording,
    turns: Vec<Turn>,
}

impl Ledger {
    pub fn new(start: EpochProgress) -> Self {
        Self { recording: Recording { start, ..Recording::default() }, turns: Vec::new() }
    }

    pub fn record(&mut self, progress: &mut EpochProgress, turn: Turn) {
        let (at, was_overtaken) = (progress.served(), turn.position < progress.cursor);
        let overtaken = progress.advance(turn);
        self.recording.overtaken.extend(overtaken.map(|position| (at, position)));
        if was_overtaken || turn.stand_in.is_some() {
            self.recording.turns.push((at, turn));
        }
        self.turns.push(turn);
    }

    pub fn check(&self, len: u64) {
        let script = Script::new(&self.recording, len).expect("promise 7: the ledger is refused");
        let mut served = (script.start.served()..).zip(&self.turns);
        assert!(served.all(|(at, turn)| script.turn(at) == *turn), "promise 7: the replay differs");
    }
}

/// Promise 12, for one rank: which of its last 256 samples were out of their place.
#[derive(Default)]
pub struct Lumps {
    latest: VecDeque<bool>,
    count: u64,
}

impl Lumps {
    /// Returns how many were.
    pub fn serve(&mut self, is_displaced: bool) -> u64 {
        self.latest.push_back(is_displaced);
        self.count += u64::from(is_displaced);
        if self.latest.len() > 256 {
            self.count -= u64::from(self.latest.pop_front().unwrap());
        }
        self.count
    }
}

/// Promise 8, for one rank: how far extra requests have run ahead of what was earned.
#[derive(Default)]
pub struct Debts {
    hedges: f64,
    retries: f64,
    at: Duration,
}

impl Debts {
    pub fn retry_answered(&mut self) {
        self.retries = (self.retries - RETRY_REWARD).max(0.0);
    }

    pub fn request(&mut self, kind: Kind, at: Duration, hedge_budget: f64) {
        let waited = at.saturating_sub(std::mem::replace(&mut self.at, at)).as_secs_f64();
        let count = |of: Kind| f64::from(kind == of);
        let earned = count(Kind::First) * RETRY_SHARE + waited * RETRIES_A_SECOND;
        self.retries = (self.retries - earned).max(0.0) + count(Kind::Retry);
        self.hedges =
            (self.hedges - count(Kind::First) * hedge_budget).max(0.0) + count(Kind::Hedge);
        let burst = if hedge_budget > 0.0 { HEDGE_BURST } else { 0.0 };
        assert!(self.hedges <= burst + 1e-6, "promise 8: too many hedges");
        assert!(self.retries <= RETRY_BURST + 1e-6, "promise 8: too many retries");
    }
}
