//! Which ranks held a job up, when, and why.
//!
//! A rank is compared with its peers in the same steps, so what slows everyone accuses nobody. It
//! can stand out in three ways: all along, in a spell, or by a few long stalls. Each test measures
//! the job's own noise first, and asks for more than the unluckiest of that many ranks would show.

use std::{collections::BTreeSet, ops::Range};

use serde::Serialize;

use super::timeline::{RankStep, Timeline, Typical, median, spread};

/// Stragglers run 50% slower or more, and healthy accelerators differ by a tenth.
const SLOWER: f64 = 0.3;
/// A persistent one is at least half that much slower in this share of the parts of its run.
const MOSTLY: f64 = 0.8;
/// Standard errors by which it stands out, with room for tails heavier than the normal one.
const SURE: f64 = 7.0;
/// A spell's score gains what each step is slower by, less this, and a step counts as twice as
/// slow at most. So chance stalls do not add up to one.
const DRIFT: f64 = 0.25;
/// The least score, in a job without noise: 5 steps that are twice as slow, or 13 at 50%.
const MIN_SCORE: f64 = 3.05;
/// The log of the odds against a spell by chance anywhere in the job.
const ODDS: f64 = 7.0;
/// Seconds lost below which a spell, and stalls, are any machine's hiccups.
const MIN_SPELL: f64 = 0.1;
const MIN_STALLS: f64 = 0.5;
/// A stall loses this many steps' time, and a rank's stalls together this many.
const STALL_STEPS: f64 = 2.0;
const STALLS_STEPS: f64 = 3.5;
/// And this many standard deviations of what the typical rank's steps lose.
const STALLS_SURE: f64 = 30.0;
/// Stalls accuse at most a node's ranks, which lost this many times as much as any other.
const MAX_STALLED: usize = 8;
const STALL_LEAD: f64 = 3.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Persistence {
    Persistent,
    Transient,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Storage,
    Compute,
    /// Not the wait for data, and nothing that was marked.
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Straggler {
    #[serde(skip)]
    pub row: usize,
    pub kind: Persistence,
    pub cause: Cause,
    /// While it was slow: 0.5 is 50% slower than its peers.
    pub slower: f64,
    pub lost_seconds: f64,
    /// From the first in which it was slow to the last. Empty if it was slow only to start.
    #[serde(skip)]
    pub columns: Range<usize>,
}

/// How much longer a rank's mean step took than the typical rank's, and what to set that against.
type Measure = fn(&RankStep<'_>) -> (f64, f64);

/// Own time, and compute alone: a rank that computes slowly has longer to read ahead, and on a
/// restless store the waits that it is spared would hide it.
const MEASURES: [Measure; 2] = [
    |step| (step.own.time - step.column.own, step.column.scale()),
    |step| {
        let Typical { compute, .. } = *step.column;
        (step.own.compute - compute, compute.max(step.column.scale() / 2.0))
    },
];

/// What the tests need to know of every rank before they can judge one.
struct RankSummary {
    /// By each of the `MEASURES`: its excess, and the standard error of that.
    excess: [(f64, f64); 2],
    /// How much longer than the typical rank it waited in a step.
    waited: f64,
    best_spell: f64,
    /// Seconds lost in stalls, and in its worst column.
    stalled: f64,
    worst: f64,
    /// The standard deviation of the seconds lost in a column.
    jitter: f64,
    scale: f64,
}

/// The stragglers, the one that lost most time first.
pub(crate) fn find(timeline: &Timeline) -> Vec<Straggler> {
    // Only columns in which it has peers.
    let steps_of = |row| Vec::from_iter(timeline.row(row).filter(|step| step.column.ranks > 1));
    let ranks: Vec<(usize, RankSummary)> =
        (0..timeline.grid.rows).filter_map(|row| Some((row, summary(&steps_of(row))?))).collect();
    let typical = |of: fn(&RankSummary) -> f64| median(ranks.iter().map(|(_, rank)| of(rank)));
    let usual = [0, 1].map(|nth| {
        let of_ranks = || ranks.iter().map(move |(_, rank)| rank.excess[nth]);
        (median(of_ranks().map(|(excess, _)| excess)), median(of_ranks().map(|(_, error)| error)))
    });

    // A column of many steps says more than one step does, but one column is never a spell.
    let least = (MIN_SCORE / (timeline.grid.width as f64).sqrt()).max(1.05 - DRIFT);
    let calm = least.max(typical(|rank| rank.best_spell));
    let noise = (ranks.iter().filter(|(_, rank)| rank.best_spell <= calm))
        .flat_map(|(row, _)| steps_of(*row).into_iter().map(|step| step.score()));
    let tries = timeline.grid.rows * timeline.grid.columns;
    let by_chance = chance_score(noise, tries).max(least);

    // Stalls leave a step's median wait alone, so every rank waits longer than that on average.
    let waited = typical(|rank| rank.waited).max(0.0);
    let (mut found, mut others) = (Vec::new(), Vec::new());
    for (row, rank) in &ranks {
        let steps = steps_of(*row);
        if (0..2).any(|nth| is_persistent(&steps, MEASURES[nth], rank.excess[nth].0, usual[nth])) {
            found.push(accuse(*row, Persistence::Persistent, &Vec::from_iter(&steps), waited));
            continue;
        }
        let slow = if rank.best_spell >= by_chance {
            in_spells(&steps, by_chance, tries)
        } else {
            Vec::new()
        };
        if slow.iter().map(|step| step.lost()).sum::<f64>() < MIN_SPELL {
            others.push((*row, rank));
        } else if slow.len() as f64 >= MOSTLY * steps.len() as f64 {
            found.push(accuse(*row, Persistence::Persistent, &slow, waited));
        } else {
            found.push(accuse(*row, Persistence::Transient, &slow, waited));
        }
    }
    for row in stalled(others, MIN_STALLS.max(STALLS_SURE * typical(|rank| rank.jitter))) {
        let steps = steps_of(row);
        let stalls: Vec<_> = steps.iter().filter(|step| step.is_stall()).collect();
        found.push(accuse(row, Persistence::Transient, &stalls, waited));
    }
    let accused: BTreeSet<usize> = found.iter().map(|straggler| straggler.row).collect();
    found.extend(slow_starters(timeline).filter(|starter| !accused.contains(&starter.row)));
    found.sort_by(|a, b| b.lost_seconds.total_cmp(&a.lost_seconds));
    found
}

impl RankStep<'_> {
    /// Seconds more than the typical rank took.
    fn lost(&self) -> f64 {
        (self.own.time - self.column.own) * self.own.steps
    }

    fn score(&self) -> f64 {
        let more = self.own.time - self.column.peers_of(self.own.time);
        (more / self.column.scale()).clamp(-1.0, 1.0) - DRIFT
    }

    fn is_stall(&self) -> bool {
        self.lost() >= self.column.scale() * STALL_STEPS.max(SLOWER * self.own.steps)
    }
}

/// How much longer than the typical rank it took over these steps, as a share.
fn excess(steps: &[RankStep<'_>], measure: Measure) -> f64 {
    let (more, scale) = steps.iter().fold((0.0, 0.0), |(all_more, all_scale), step| {
        let (more, scale) = measure(step);
        (all_more + more * step.own.steps, all_scale + scale * step.own.steps)
    });
    more / f64::max(scale, f64::MIN_POSITIVE)
}

/// The rank's excess is `whole`, and the typical rank's is `usual`, give or take `error`.
fn is_persistent(
    steps: &[RankStep<'_>],
    measure: Measure,
    whole: f64,
    (usual, error): (f64, f64),
) -> bool {
    let slower = |excess: f64| (excess - usual) / (1.0 + usual.max(0.0));
    let parts = (steps.len() / 5).clamp(4, 8);
    let part = |nth| &steps[steps.len() * nth / parts..steps.len() * (nth + 1) / parts];
    let slow_parts = (0..parts).filter(|&nth| slower(excess(part(nth), measure)) >= SLOWER / 2.0);
    slower(whole) >= SLOWER
        && whole - usual >= SURE * error
        && slow_parts.count() as f64 >= MOSTLY * parts as f64
}

/// The steps in spells that neither the job's noise explains, nor the rank's own outside them.
fn in_spells<'a>(steps: &'a [RankStep<'a>], by_chance: f64, tries: usize) -> Vec<&'a RankStep<'a>> {
    let mut spells = spells(steps);
    spells.retain(|(score, _)| *score >= by_chance);
    let mut is_calm = vec![true; steps.len()];
    spells.iter().for_each(|(_, range)| is_calm[range.clone()].fill(false));
    let calm = steps.iter().zip(is_calm).filter(|(_, is_calm)| *is_calm);
    let scores: Vec<f64> = calm.map(|(step, _)| step.score()).collect();
    // Of a rank that is mostly slow, the rest says nothing of its noise.
    if 2 * scores.len() >= steps.len() {
        let by_chance = chance_score(scores.into_iter(), tries);
        spells.retain(|(score, _)| *score >= by_chance);
    }
    spells.into_iter().flat_map(|(_, range)| &steps[range]).collect()
}

fn summary(steps: &[RankStep<'_>]) -> Option<RankSummary> {
    let worst = steps.iter().map(RankStep::lost).reduce(f64::max)?;
    let scale = spread(steps.iter().map(|step| step.column.scale())).0;
    let error = |measure: Measure| {
        let deviation = spread(steps.iter().map(|step| measure(step).0)).1;
        deviation / spread(steps.iter().map(|step| measure(step).1)).0 / (steps.len() as f64).sqrt()
    };
    Some(RankSummary {
        excess: MEASURES.map(|measure| (excess(steps, measure), error(measure))),
        waited: spread(steps.iter().map(|step| step.own.wait - step.column.wait)).0,
        best_spell: spells(steps).iter().map(|(score, _)| *score).fold(0.0, f64::max),
        stalled: steps.iter().filter(|step| step.is_stall()).map(RankStep::lost).sum(),
        worst,
        jitter: spread(steps.iter().map(RankStep::lost)).1,
        scale,
    })
}

/// Each stretch over which the running score rises from zero to a peak, with that peak.
fn spells(steps: &[RankStep<'_>]) -> Vec<(f64, Range<usize>)> {
    let (mut spells, mut sum) = (Vec::<(f64, Range<usize>)>::new(), 0.0);
    for (at, step) in steps.iter().enumerate() {
        let before = sum;
        sum = f64::max(sum + step.score(), 0.0);
        match spells.last_mut() {
            _ if before == 0.0 && sum > 0.0 => spells.push((sum, at..at + 1)),
            Some((peak, range)) if sum > *peak => (*peak, range.end) = (sum, at + 1),
            _ => {}
        }
    }
    spells
}

/// The score that no spell reaches by chance in `tries` steps that score as `noise` does.
///
/// The chance that such a walk climbs to `h` falls as `exp(-rate * h)`, where `rate` is the one
/// above zero at which the mean of `exp(rate * score)` is 1 (Lundberg's inequality).
fn chance_score(noise: impl Iterator<Item = f64>, tries: usize) -> f64 {
    const BINS: usize = 50;
    let mut counts = [0.0; 2 * BINS + 1];
    noise.for_each(|score| counts[((score + DRIFT + 1.0) * BINS as f64).round() as usize] += 1.0);
    let growth = |rate: f64| -> f64 {
        let score = |bin: usize| bin as f64 / BINS as f64 - 1.0 - DRIFT;
        counts.iter().enumerate().map(|(bin, count)| count * (rate * score(bin)).exp_m1()).sum()
    };
    let (mut low, mut high) = (0.0, 100.0);
    for _ in 0..30 {
        let rate = (low + high) / 2.0;
        *(if growth(rate) > 0.0 { &mut high } else { &mut low }) = rate;
    }
    ((tries as f64).ln() + ODDS) / high
}

/// The few rows whose stalls dwarf all others'. Stalls that strike many ranks are the store's.
fn stalled(mut ranks: Vec<(usize, &RankSummary)>, least: f64) -> Vec<usize> {
    ranks.sort_by(|a, b| b.1.stalled.total_cmp(&a.1.stalled));
    let leads = |&count: &usize| {
        let last = ranks[count - 1].1;
        let rest = ranks[count..].iter().map(|(_, rank)| rank.stalled.max(rank.worst));
        let bar = (STALL_LEAD * rest.fold(0.0, f64::max)).max(STALLS_STEPS * last.scale);
        last.stalled >= bar.max(least)
    };
    let most = ranks.len().div_ceil(4).min(ranks.len() / 2).min(MAX_STALLED);
    let count = (1..=most).rev().find(leads).unwrap_or(0);
    ranks[..count].iter().map(|(row, _)| *row).collect()
}

/// Workers and connections start unevenly, so first batches accuse a rank only where they took
/// several times its peers' and a second more, and made its whole run much longer.
fn slow_starters(timeline: &Timeline) -> impl Iterator<Item = Straggler> {
    let usual = median(timeline.grid.starts.iter().copied());
    let run = usual + timeline.columns.iter().map(|at| at.own * at.steps).sum::<f64>();
    let starts = timeline.grid.starts.iter().enumerate();
    starts.filter_map(move |(row, start)| {
        let (kind, cause, lost) = (Persistence::Transient, Cause::Storage, start - usual);
        let slower = lost / run.max(1e-6);
        let straggler = Straggler { row, kind, cause, slower, lost_seconds: lost, columns: 0..0 };
        (lost >= STALL_LEAD * usual + 1.0 && slower >= SLOWER).then_some(straggler)
    })
}

fn accuse(row: usize, kind: Persistence, slow: &[&RankStep<'_>], usual_wait: f64) -> Straggler {
    let sum = |of: fn(&RankStep<'_>) -> f64| -> f64 {
        slow.iter().map(|step| of(step) * step.own.steps).sum()
    };
    let excused = usual_wait * sum(|_| 1.0);
    let storage = sum(|step| step.own.wait - step.column.wait) - excused;
    let compute = sum(|step| step.own.compute - step.column.compute);
    let cause = match sum(|step| step.own.unexplained) {
        unexplained if unexplained > storage.max(compute) => Cause::Unknown,
        _ if storage >= compute => Cause::Storage,
        _ => Cause::Compute,
    };
    let lost = (sum(|step| step.own.time - step.column.own) - excused).max(compute).max(0.0);
    let columns = slow.first().zip(slow.last()).map_or(0..0, |(a, b)| a.at..b.at + 1);
    let slower = lost / sum(|step| step.column.own.max(1e-6));
    Straggler { row, kind, cause, slower, lost_seconds: lost, columns }
}
