//! What a read takes at this moment, when the link is full. Percentiles follow that too slowly, and
//! at the start of a run there are none.

use std::{collections::VecDeque, time::Duration};

/// So many answers that are all slow speak of the link, and not of their objects.
const ANSWERS: usize = 4;
/// Requests look at their progress twice in this time.
const MEMORY: Duration = Duration::from_millis(500);

/// A request whose bytes are arriving.
#[derive(Debug, Clone, Copy)]
pub(super) struct Transfer {
    pub request: u64,
    pub sent: Duration,
    pub moved_at: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Congestion {
    /// When each came, and what it took.
    answers: VecDeque<(Duration, Duration)>,
    /// The two requests that moved last. One that trickles alone is a slow object.
    transfers: [Option<Transfer>; 2],
}

impl Congestion {
    pub fn moved(&mut self, transfer: Transfer) {
        let [latest, other] = &mut self.transfers;
        if let Some(before) = latest.replace(transfer).filter(|it| it.request != transfer.request) {
            *other = Some(before);
        }
    }

    pub fn answered(&mut self, latency: Duration, now: Duration) {
        if self.answers.len() == ANSWERS {
            self.answers.pop_front();
        }
        self.answers.push_back((now, latency));
    }

    /// The least that a read is taking now, or zero if nothing shows that.
    pub fn latency(&self, now: Duration) -> Duration {
        let recent = self.answers.iter().filter(|&&(at, latency)| now < at + latency.max(MEMORY));
        let quickest = recent.clone().map(|&(_, latency)| latency).min().unwrap_or_default();
        match self.transfers {
            [Some(one), Some(other)] if now < other.moved_at + MEMORY => {
                let answered_at = self.answers.back().map_or(Duration::ZERO, |&(at, _)| at);
                quickest.max(now.saturating_sub(one.sent.min(other.sent).max(answered_at)))
            }
            _ if recent.count() == ANSWERS => quickest,
            _ => Duration::ZERO,
        }
    }
}
