//! A job's steps by rank over time, and how much of each step was the rank's own doing.
//!
//! Under an all-reduce every rank's step takes equally long: the fast ones spend the difference
//! waiting for the slowest. So ranks are compared by their *own time*, which leaves that out.

/// Differences that are small beside this, or beside this share of a whole step, slow nobody.
const MIN_SCALE: f64 = 0.002;
const MIN_SHARE: f64 = 0.1;

/// The sums over one rank's steps in one column, in seconds.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Cell {
    pub steps: u32,
    pub wait: f32,
    /// Everything but the wait.
    pub busy: f32,
    /// The marked part of that, or 0.
    pub compute: f32,
}

/// A row for each rank, and a column for each `width` steps.
#[derive(Debug)]
pub(crate) struct Grid {
    pub rows: usize,
    pub columns: usize,
    pub width: u64,
    /// Each rank's waits for the first batch of an epoch, in all. Those steps are in no column.
    pub starts: Vec<f64>,
    /// The rest of those steps.
    pub first_steps: Vec<f64>,
    cells: Vec<Cell>,
}

/// A rank's mean step in one column.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Own {
    pub steps: f64,
    /// The sum of the next three.
    pub time: f64,
    pub wait: f64,
    /// As marked, or else as the ranks' steps suggest.
    pub compute: f64,
    /// How much longer than its peers' the whole step took, beyond what those two explain.
    pub unexplained: f64,
}

/// A rank's steps in the column with the number `at`.
pub(crate) struct RankStep<'a> {
    pub at: usize,
    pub column: &'a Typical,
    pub own: Own,
}

/// What the typical rank did in one column, as means over its steps.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Typical {
    /// The ranks that have steps in it, and the most steps that any has.
    pub ranks: usize,
    pub steps: f64,
    /// Whether all of them marked their compute.
    pub marked: bool,
    pub wait: f64,
    pub compute: f64,
    pub iteration: f64,
    /// The lower median of own times, the next one up, and the longest.
    pub own: f64,
    next_own: f64,
    pub slowest: f64,
}

#[derive(Debug)]
pub(crate) struct Timeline {
    pub grid: Grid,
    pub columns: Vec<Typical>,
}

impl Grid {
    pub fn new(rows: usize, columns: usize, width: u64) -> Self {
        let (starts, cells) = (vec![0.0; rows], vec![Cell::default(); rows * columns]);
        Self { rows, columns, width, first_steps: starts.clone(), starts, cells }
    }

    pub fn add(&mut self, row: usize, step: u64, wait: f64, busy: f64, compute: f64) {
        let column = (step / self.width) as usize;
        if row < self.rows && column < self.columns {
            let cell = &mut self.cells[row * self.columns + column];
            cell.steps = cell.steps.saturating_add(1);
            cell.wait += wait as f32;
            cell.busy += busy as f32;
            cell.compute += compute as f32;
        }
    }

    pub fn cell(&self, row: usize, column: usize) -> Option<&Cell> {
        Some(&self.cells[row * self.columns + column]).filter(|cell| cell.steps > 0)
    }
}

impl Cell {
    fn mean(&self, sum: f32) -> f64 {
        f64::from(sum) / f64::from(self.steps)
    }
}

impl Typical {
    fn of(cells: &[&Cell]) -> Self {
        let each = |value: fn(&Cell) -> f32| cells.iter().map(move |cell| cell.mean(value(cell)));
        let mut column = Self {
            ranks: cells.len(),
            steps: cells.iter().map(|cell| cell.steps).max().unwrap_or(0).into(),
            marked: !cells.is_empty() && cells.iter().all(|cell| cell.compute > 0.0),
            wait: median(each(|cell| cell.wait)),
            iteration: median(each(|cell| cell.wait + cell.busy)),
            ..Self::default()
        };
        column.compute = if column.marked {
            median(each(|cell| cell.compute))
        } else {
            // The rank that got its batch last kept the others waiting, and waited for none.
            let least_busy = each(|cell| cell.busy).reduce(f64::min).unwrap_or(0.0);
            least_busy.max(column.iteration - each(|cell| cell.wait).fold(0.0, f64::max))
        };
        let mut own: Vec<f64> = cells.iter().map(|cell| column.own_of(cell).time).collect();
        if !own.is_empty() {
            let (_, middle, above) =
                own.select_nth_unstable_by((cells.len() - 1) / 2, f64::total_cmp);
            column.own = *middle;
            column.next_own = above.iter().copied().reduce(f64::min).unwrap_or(*middle);
            column.slowest = above.iter().copied().fold(*middle, f64::max);
        }
        column
    }

    fn own_of(&self, cell: &Cell) -> Own {
        let wait = cell.mean(cell.wait);
        let compute = if self.marked { cell.mean(cell.compute) } else { self.compute };
        let explained = (wait - self.wait).max(0.0) + (compute - self.compute).max(0.0);
        let unexplained = (wait + cell.mean(cell.busy) - self.iteration - explained).max(0.0);
        let time = wait + compute + unexplained;
        Own { steps: cell.steps.into(), time, wait, compute, unexplained }
    }

    /// The typical own time of the ranks other than the one that took `time`.
    pub fn peers_of(&self, time: f64) -> f64 {
        if time <= self.own { self.next_own } else { self.own }
    }

    /// What a difference in own time is measured against.
    pub fn scale(&self) -> f64 {
        self.own.max(MIN_SCALE).max(self.iteration * MIN_SHARE)
    }
}

impl Timeline {
    pub fn new(grid: Grid) -> Self {
        let column = |at| {
            Typical::of(&(0..grid.rows).filter_map(|row| grid.cell(row, at)).collect::<Vec<_>>())
        };
        Self { columns: (0..grid.columns).map(column).collect(), grid }
    }

    /// A rank's steps.
    pub fn row(&self, row: usize) -> impl Iterator<Item = RankStep<'_>> {
        let columns = self.columns.iter().enumerate();
        columns.filter_map(move |(at, column)| {
            Some(RankStep { at, column, own: column.own_of(self.grid.cell(row, at)?) })
        })
    }
}

/// The lower one of two, and 0 of none.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    match values.len() {
        0 => 0.0,
        len => *values.select_nth_unstable_by((len - 1) / 2, f64::total_cmp).1,
    }
}

/// The mean and the standard deviation.
pub(crate) fn spread(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let (count, sum, squares) = values.fold((0.0, 0.0, 0.0), |(count, sum, squares), value| {
        (count + 1.0, sum + value, squares + value * value)
    });
    let mean = sum / f64::max(count, 1.0);
    (mean, (squares / f64::max(count, 1.0) - mean * mean).max(0.0).sqrt())
}

/// The coefficient of variation, where there are two values or more.
pub(crate) fn variation(values: &[f64]) -> Option<f64> {
    let (mean, deviation) = spread(values.iter().copied());
    (values.len() > 1 && mean > 0.0).then(|| deviation / mean)
}
