//! Lines up the ranks' steps. One reading lays the job's passes end to end, and the next
//! fills a grid whose size does not grow with the run.

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;

use crate::{
    format::stored::timings::{Pass, Steps, seconds},
    policy::timeline::Grid,
};

/// 64 MiB. At 2,048 ranks, a run of over 2,048 steps has several in each column.
const MAX_CELLS: usize = 1 << 22;
const MAX_COLUMNS: usize = 1 << 18;
/// More than any pass has, and few enough to add up.
const MAX_STEPS: u64 = 1 << 36;
/// The loaders of one rank that can share a ledger.
const OPEN_PASSES: usize = 4;

/// What the same pass has in common on every rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PassId {
    eval: bool,
    /// How often the run had gone back, as it does when it is resumed from a checkpoint.
    attempt: u64,
    epoch: u64,
    from: u64,
    world_size: u64,
}

/// Each rank's latest passes, by rank and whether they evaluate.
#[derive(Default)]
struct Passes(BTreeMap<(u64, u64, bool), VecDeque<(u64, PassId)>>);

/// The first reading.
#[derive(Default)]
pub(super) struct StepCounter {
    passes: Passes,
    /// When each began, and its steps.
    lengths: BTreeMap<PassId, (u64, u64)>,
}

/// The second reading.
pub(super) struct GridFiller {
    passes: Passes,
    /// Where each pass starts among the job's steps, and how many it has there.
    places: BTreeMap<PassId, (u64, u64)>,
    pub layout: StepLayout,
    pub grid: Grid,
}

/// A pass's first step waits for the loader to start, and has no place among these steps.
#[derive(Debug, Clone, Default)]
pub(super) struct StepLayout {
    /// The rank of each row.
    pub ranks: Vec<u64>,
    /// Each pass's first step here, and its epoch.
    pub passes: Vec<(u64, u64)>,
    pub steps: u64,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct StepPosition {
    pub epoch: u64,
    /// From where the epoch was begun or resumed.
    pub step: u64,
}

impl Passes {
    fn id(&mut self, pass: &Pass) -> PassId {
        let Pass { rank, world_size, epoch, from, eval, began_us } = *pass;
        let latest = self.0.entry((rank, world_size, eval)).or_default();
        if let Some((_, id)) =
            latest.iter().find(|(began, id)| (*began, id.epoch, id.from) == (began_us, epoch, from))
        {
            return *id;
        }
        let attempt = latest.front().map_or(0, |(_, last)| {
            last.attempt + u64::from((epoch, from) <= (last.epoch, last.from))
        });
        let id = PassId { eval, attempt, epoch, from, world_size };
        latest.push_front((began_us, id));
        latest.truncate(OPEN_PASSES);
        id
    }
}

impl StepCounter {
    pub fn add(&mut self, steps: &Steps) {
        let id = self.passes.id(&steps.pass);
        let (began, count) = self.lengths.entry(id).or_insert((u64::MAX, 0));
        *began = steps.pass.began_us.min(*began);
        *count = steps.first.saturating_add(steps.wait_us.len() as u64).clamp(*count, MAX_STEPS);
    }

    pub fn lay_out(self) -> GridFiller {
        // Evaluation has no all-reduce and a pace of its own, so it counts only where it is all.
        let eval = self.lengths.keys().all(|id| id.eval);
        let mut passes: Vec<_> =
            self.lengths.into_iter().filter(|(id, _)| id.eval == eval).collect();
        passes.sort_by_key(|&(_, (began, _))| began);
        let ranks = self.passes.0.keys().filter(|key| key.2 == eval).map(|key| key.0);
        let (mut layout, mut places) =
            (StepLayout { ranks: ranks.collect(), ..StepLayout::default() }, BTreeMap::new());
        layout.ranks.dedup();
        for (id, (_, count)) in passes {
            places.insert(id, (layout.steps, count.saturating_sub(1)));
            layout.passes.push((layout.steps, id.epoch));
            layout.steps += count.saturating_sub(1);
        }
        let most = (MAX_CELLS / layout.ranks.len().max(1)).clamp(1, MAX_COLUMNS);
        let width = layout.steps.div_ceil(most as u64).max(1);
        let grid = Grid::new(layout.ranks.len(), layout.steps.div_ceil(width) as usize, width);
        GridFiller { passes: Passes::default(), places, layout, grid }
    }
}

impl GridFiller {
    /// Passes over what a running job has written since the first reading.
    pub fn add(&mut self, steps: &Steps) {
        let place = self.places.get(&self.passes.id(&steps.pass));
        let (Some(&(start, count)), Ok(row)) =
            (place, self.layout.ranks.binary_search(&steps.pass.rank))
        else {
            return;
        };
        for (nth, (&wait, &busy)) in steps.wait_us.iter().zip(&steps.busy_us).enumerate() {
            let compute = seconds(steps.compute_us.get(nth).copied().unwrap_or(0));
            match steps.first.saturating_add(nth as u64) {
                0 => {
                    self.grid.starts[row] += seconds(wait);
                    self.grid.first_steps[row] += seconds(busy);
                }
                step if step > count => return,
                step => self.grid.add(row, start + step - 1, seconds(wait), seconds(busy), compute),
            }
        }
    }
}

impl StepLayout {
    pub fn place(&self, step: u64) -> StepPosition {
        let step = step.min(self.steps.saturating_sub(1));
        let passes = &self.passes[..self.passes.partition_point(|&(start, _)| start <= step)];
        let (start, epoch) = passes.last().copied().unwrap_or_default();
        StepPosition { epoch, step: step - start + 1 }
    }
}
