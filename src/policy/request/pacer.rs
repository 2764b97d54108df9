//! How many reads a second to send to a store that has refused some.
//!
//! A cap on requests may leave each rank of a large job two a second, which is less than one in
//! flight. So after refusals reads are spaced out in time. Each refusal cuts the rate, and answers
//! raise it: slowly at first, which keeps refusals rare, and then ever faster.

use std::time::Duration;

/// Healthy stores refuse a request now and then. Pacing begins with two that are closer than this.
const SPORADIC: u32 = 32;
/// What a refusal leaves of the rate, and of the rate at which answers have been coming at least.
const CUT: f64 = 0.9;
/// The same when the request before it was refused too.
const DEEP_CUT: f64 = 0.7;
/// Reads a second that a whole job keeps sending, and that each of its ranks does.
const LEAST_IN_ALL: f64 = 8.0;
const LEAST: f64 = 0.25;
/// A rank at one read a second makes a cut up in this many answers. Faster ranks take more, which
/// evens the ranks out.
const ANSWERS: f64 = 40.0;
/// Nor is a cut made up in fewer seconds than this, since a store tells of an excess only later.
const SECONDS: f64 = 4.0;
/// The most that one answer adds to the rate.
const GAIN: f64 = 0.1;
/// A job of this many ranks overruns a store by starting. While it is this young, its ranks divide
/// what a bucket is sure to take, since each has seen too little to judge by.
const CROWD: u64 = 64;
const YOUNG: Duration = Duration::from_secs(3);
const A_BUCKET_TAKES: f64 = 4500.0;
/// The same for a smaller job, in which a rank whose first requests were all refused would starve.
const ANY_STORE_TAKES: f64 = 300.0;
/// At this rate there is no more pacing.
const UNPACED: f64 = 50_000.0;
/// A store that refuses so many in a row for so long is down, which says nothing of its cap.
const OUTAGE: (u32, Duration) = (8, Duration::from_millis(1500));
/// Time that a sender may make up, since timers fire late.
const CATCH_UP: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_secs(4);

/// Refusals with no answer between them.
#[derive(Debug, Clone, Copy)]
struct Refusals {
    since: Duration,
    count: u32,
    pace_before: Option<Paced>,
}

#[derive(Debug, Clone, Copy)]
struct Paced {
    /// Reads a second.
    rate: f64,
    /// What the store took before, and may soon take again.
    earlier_rate: f64,
    cuts: u32,
    cut_at: Duration,
    answers_since_cut: u32,
}

#[derive(Debug, Default)]
pub(super) struct Pacer {
    /// How many processes are thought to share the store's cap.
    pub ranks: u64,
    paced: Option<Paced>,
    next_at: Duration,
    first_heard_at: Option<Duration>,
    /// Answers in about the last second, and when that was.
    answers: (f64, Duration),
    answers_since_refusal: Option<u32>,
    refusals: Option<Refusals>,
}

impl Pacer {
    /// When the next read may go.
    pub fn next_at(&self) -> Duration {
        self.next_at
    }

    /// Gives a request the next turn, and says when that is.
    pub fn take_turn(&mut self, now: Duration) -> Duration {
        let Some(Paced { rate, .. }) = self.paced else { return now };
        let turn = self.next_at.clamp(now.saturating_sub(CATCH_UP), now + LONGEST_WAIT);
        self.next_at = turn + Duration::from_secs_f64(1.0 / rate);
        turn
    }

    pub fn answered(&mut self, now: Duration) {
        self.first_heard_at.get_or_insert(now);
        self.answers = (self.answer_rate(now) + 1.0, now);
        self.answers_since_refusal = self.answers_since_refusal.map(|it| it.saturating_add(1));
        let was_down = |it: &Refusals| it.count >= OUTAGE.0 && now >= it.since + OUTAGE.1;
        if let Some(outage) = self.refusals.take().filter(was_down) {
            (self.paced, self.next_at) = (outage.pace_before, now);
        }
        if let Some(paced) = &mut self.paced {
            paced.answers_since_cut = paced.answers_since_cut.saturating_add(1);
            paced.rate *= 1.0 + paced.gain(self.ranks >= CROWD, now);
        }
        self.paced.take_if(|paced| paced.rate >= UNPACED);
    }

    /// A request that was `sent` then has been refused.
    pub fn refused(&mut self, sent: Duration, now: Duration) {
        let first = Refusals { since: now, count: 0, pace_before: self.paced };
        let refusals = self.refusals.get_or_insert(first);
        refusals.count = refusals.count.saturating_add(1);
        let cut = if refusals.count > 1 { DEEP_CUT } else { CUT };
        let is_sporadic = self.answers_since_refusal.replace(0).is_none_or(|it| it >= SPORADIC);
        let (answered, ranks) = (self.answer_rate(now), self.ranks.max(1) as f64);
        let is_young = now < *self.first_heard_at.get_or_insert(now) + YOUNG;
        let (rate, earlier_rate, cuts) = match self.paced {
            None if is_sporadic => return,
            // Requests that were on their way at the last cut say nothing of the new rate.
            Some(paced) if sent <= paced.cut_at => return,
            _ if is_young && self.ranks >= CROWD => (A_BUCKET_TAKES / ranks, 0.0, 1),
            None if is_young && self.ranks > 1 => {
                (answered.max(ANY_STORE_TAKES / ranks), answered, 1)
            }
            None => (answered, answered, 1),
            Some(Paced { rate, earlier_rate, cuts, answers_since_cut, .. }) => {
                // The rate may have been raised while fewer reads were wanted.
                let lower = (rate.min(2.0 * answered + 4.0) * cut).max(rate.min(answered * CUT));
                let went_back_in_vain = answers_since_cut >= SPORADIC;
                let earlier_rate =
                    if went_back_in_vain { earlier_rate / 4.0 } else { earlier_rate };
                (lower, earlier_rate, cuts.saturating_add((cut == CUT).into()))
            }
        };
        let rate = rate.max(LEAST_IN_ALL / ranks).max(LEAST);
        self.paced = Some(Paced { rate, earlier_rate, cuts, cut_at: now, answers_since_cut: 0 });
        self.next_at = self.next_at.max(now + Duration::from_secs_f64(1.0 / rate));
    }

    fn answer_rate(&self, now: Duration) -> f64 {
        let (rate, at) = self.answers;
        rate * (-now.saturating_sub(at).as_secs_f64()).exp()
    }
}

impl Paced {
    /// The share by which one answer raises the rate.
    fn gain(&self, is_crowd: bool, now: Duration) -> f64 {
        let (step, run) = (-CUT.ln(), ANSWERS * self.rate.powf(0.25));
        if self.answers_since_cut >= SPORADIC && self.rate < self.earlier_rate * DEEP_CUT {
            return GAIN;
        }
        let runs = f64::from(self.answers_since_cut) / run;
        let by_count = step / run * (1.0 + (runs / 2.0).powi(6));
        let time = now.saturating_sub(self.cut_at).as_secs_f64() / SECONDS;
        let by_time = step / SECONDS * (0.5 + 2.0 * time.powi(3)) / self.rate;
        // The first rate is a guess, and may be too low: a crowd's by little, another's by far.
        let searching = match is_crowd {
            true => step / run * f64::from(self.cuts == 1) / 2.0,
            false => GAIN / f64::from(self.cuts).powi(2) / (self.rate / 5.0).max(1.0),
        };
        (by_count.min(by_time) + searching).min(GAIN)
    }
}
