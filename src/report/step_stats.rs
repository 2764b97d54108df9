//! What the steps say: the stragglers, the time lost, and the run in few enough parts to draw.

use serde::Serialize;

use super::step_grid::{StepLayout, StepPosition};
use crate::policy::{
    stragglers::{self, Straggler},
    timeline::{RankStep, Timeline, Typical, median, spread, variation},
};

/// The most parts that a run is drawn in, and the most bands that its ranks are.
const PARTS: usize = 160;
const BANDS: usize = 64;

#[derive(Debug, Clone, Serialize)]
pub(super) struct StepStats {
    pub stragglers: Vec<StragglerRow>,
    /// Of the longest rank, and how many of them are judged as one.
    pub steps: u64,
    pub resolution_steps: u64,
    /// Of the rank that took longest.
    pub seconds: f64,
    pub compute_marked: bool,
    /// The coefficient of variation of the ranks' own times: over the run, and in its worst part.
    pub cv: Option<f64>,
    pub peak_cv: Option<f64>,
    pub time_lost: TimeLost,
    pub by_rank: Vec<RankMeans>,
    #[serde(skip)]
    pub parts: Vec<Interval>,
    /// Rows in a band.
    #[serde(skip)]
    pub band: usize,
    #[serde(skip)]
    pub layout: StepLayout,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct StragglerRow {
    pub rank: u64,
    #[serde(flatten)]
    pub found: Straggler,
    pub from: StepPosition,
    pub to: StepPosition,
    #[serde(skip)]
    pub steps: std::ops::Range<u64>,
}

/// The three do not overlap.
#[derive(Debug, Clone, Serialize)]
pub(super) struct TimeLost {
    /// The sum of the others.
    pub seconds: f64,
    /// The typical rank's waits for each epoch's first batch, and for all others.
    pub starting_seconds: f64,
    pub waiting_seconds: f64,
    /// What the slowest rank of each step took beyond the typical one.
    pub uneven_seconds: f64,
}

/// Means over a rank's steps.
#[derive(Debug, Clone, Serialize)]
pub(super) struct RankMeans {
    pub rank: u64,
    pub steps: u64,
    pub iteration_seconds: f64,
    pub own_seconds: f64,
    pub wait_seconds: f64,
    pub compute_seconds: Option<f64>,
}

/// Means over a stretch of the run.
#[derive(Debug, Clone)]
pub(super) struct Interval {
    pub steps: std::ops::Range<u64>,
    pub iteration: f64,
    /// The own times of the typical rank and the slowest.
    pub typical: f64,
    pub slowest: f64,
    pub cv: Option<f64>,
    /// The own time of each band's slowest rank, as a multiple of the typical one.
    pub bands: Vec<Option<f64>>,
}

impl StepStats {
    pub fn of(timeline: &Timeline, layout: StepLayout) -> Self {
        let (grid, columns) = (&timeline.grid, &timeline.columns);
        let straggler = |found: Straggler| {
            let [start, end] = [found.columns.start, found.columns.end]
                .map(|column| layout.steps.min(column as u64 * grid.width));
            let place = |step| match layout.place(step) {
                place if start == end => StepPosition { step: 0, ..place },
                place => place,
            };
            let (from, to) = (place(start), place(end.saturating_sub(1)));
            StragglerRow { rank: layout.ranks[found.row], found, from, to, steps: start..end }
        };
        let total = |of: fn(&Typical) -> f64| -> f64 {
            columns.iter().fold(0.0, |sum, column| sum + of(column) * column.steps)
        };
        let starting_seconds = median(grid.starts.iter().copied());
        let first_steps = grid.first_steps.iter().copied().fold(0.0, f64::max);
        let waiting_seconds = total(|column| column.wait);
        let by_rank: Vec<_> = (0..grid.rows)
            .filter_map(|row| RankMeans::of(timeline, row, layout.ranks[row]))
            .collect();
        let longest = by_rank.iter().map(|rank| rank.iteration_seconds * rank.steps as f64);
        let stepping = longest.fold(total(|column| column.iteration), f64::max);
        // Ranks that do not wait for each other lose only what the last of them ends later.
        let uneven_seconds = total(|column| column.slowest - column.own)
            .min((stepping - total(|column| column.own)).max(0.0));
        let band = grid.rows.div_ceil(BANDS).max(1);
        let parts = parts(timeline, band, layout.steps);
        Self {
            stragglers: stragglers::find(timeline).into_iter().map(straggler).collect(),
            steps: layout.steps + layout.passes.len() as u64,
            resolution_steps: grid.width,
            seconds: starting_seconds + first_steps + stepping,
            compute_marked: 2 * columns.iter().filter(|at| at.marked).count() > columns.len(),
            cv: variation(&by_rank.iter().map(|rank| rank.own_seconds).collect::<Vec<_>>()),
            peak_cv: parts.iter().filter_map(|part| part.cv).reduce(f64::max),
            time_lost: TimeLost {
                seconds: starting_seconds + waiting_seconds + uneven_seconds,
                starting_seconds,
                waiting_seconds,
                uneven_seconds,
            },
            by_rank,
            parts,
            band,
            layout,
        }
    }
}

impl RankMeans {
    fn of(timeline: &Timeline, row: usize, rank: u64) -> Option<Self> {
        let [mut steps, mut own_time, mut wait, mut busy, mut compute] = [0.0; 5];
        for RankStep { at, own, .. } in timeline.row(row) {
            let cell = timeline.grid.cell(row, at)?;
            steps += own.steps;
            own_time += own.time * own.steps;
            wait += f64::from(cell.wait);
            busy += f64::from(cell.busy);
            compute += f64::from(cell.compute);
        }
        (steps > 0.0).then(|| Self {
            rank,
            steps: steps as u64,
            iteration_seconds: (wait + busy) / steps,
            own_seconds: own_time / steps,
            wait_seconds: wait / steps,
            compute_seconds: (compute > 0.0).then_some(compute / steps),
        })
    }
}

fn parts(timeline: &Timeline, band: usize, steps: u64) -> Vec<Interval> {
    let grid = &timeline.grid;
    let each = grid.columns.div_ceil(PARTS).max(1);
    // Each rank's seconds and steps in each part.
    let mut sums = vec![vec![(0.0, 0.0); grid.rows]; grid.columns.div_ceil(each)];
    let all = (0..grid.rows).flat_map(|row| timeline.row(row).map(move |step| (row, step)));
    for (row, RankStep { at, own, .. }) in all {
        let (seconds, steps) = &mut sums[at / each][row];
        (*seconds, *steps) = (*seconds + own.time * own.steps, *steps + own.steps);
    }
    let part = |(nth, columns): (usize, &[Typical])| {
        let sums = &sums[nth];
        let mean = |&(seconds, steps): &(f64, f64)| (steps > 0.0).then(|| seconds / steps);
        let own: Vec<f64> = sums.iter().filter_map(mean).collect();
        let typical = median(own.iter().copied());
        let columns = || columns.iter().filter(|column| column.ranks > 0);
        let scale = spread(columns().map(Typical::scale)).0.max(typical);
        let slowest = |band: &[(f64, f64)]| band.iter().filter_map(mean).reduce(f64::max);
        let [start, end] = [nth, nth + 1].map(|nth| steps.min((nth * each) as u64 * grid.width));
        Interval {
            steps: start..end,
            iteration: spread(columns().map(|column| column.iteration)).0,
            typical,
            slowest: slowest(sums).unwrap_or(0.0),
            cv: variation(&own),
            bands: (sums.chunks(band).map(slowest))
                .map(|own| own.map(|own| 1.0 + (own - typical) / scale))
                .collect(),
        }
    };
    timeline.columns.chunks(each).enumerate().map(part).collect()
}
