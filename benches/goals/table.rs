//! One line of the report: a figure from each seed, set against a goal and a baseline.

use std::fmt;

pub const HEAD: &str =
    "| case | measure | goal | measured | verdict | baseline |\n|---|---|---|---|---|---|";

#[derive(Clone, Copy)]
pub enum Unit {
    Ratio,
    /// Of a share between 0 and 1.
    Percent,
    Count,
    /// These three are of a time in seconds.
    Seconds,
    Millis,
    Micros,
    /// Of a number of bytes.
    MiB,
}

impl Unit {
    fn show(self, value: f64) -> String {
        let (scale, digits, name) = match self {
            Self::Ratio => (1.0, 3, ""),
            Self::Percent => (100.0, 1, "%"),
            Self::Count => (1.0, 0, ""),
            Self::Seconds => (1.0, 2, " s"),
            Self::Millis => (1e3, 0, " ms"),
            Self::Micros => (1e6, 2, " µs"),
            Self::MiB => (1.0 / f64::from(1 << 20), 1, " MiB"),
        };
        format!("{:.digits$}{name}", value * scale)
    }
}

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// A promise, which every seed has to keep and not only the median.
    NeverOver(f64),
    /// The figure is there to explain the others.
    None,
}

/// Sorted, and never empty.
struct Figures(Vec<f64>);

impl Figures {
    fn of<T>(runs: &[T], figure: impl Fn(&T) -> f64) -> Self {
        let mut figures: Vec<f64> = runs.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        Self(figures)
    }

    fn median(&self) -> f64 {
        (self.0[(self.0.len() - 1) / 2] + self.0[self.0.len() / 2]) / 2.0
    }

    fn most(&self) -> f64 {
        self.0[self.0.len() - 1]
    }

    fn show(&self, unit: Unit) -> String {
        let [least, median, most] = [self.0[0], self.median(), self.most()].map(|x| unit.show(x));
        if least == most { median } else { format!("{median} ({least} to {most})") }
    }
}

pub struct Row {
    measure: String,
    unit: Unit,
    goal: Goal,
    measured: Figures,
    baseline: Option<(&'static str, Figures)>,
}

impl Row {
    pub fn new<T>(
        measure: impl Into<String>,
        unit: Unit,
        goal: Goal,
        runs: &[T],
        figure: impl Fn(&T) -> f64,
    ) -> Self {
        let measured = Figures::of(runs, figure);
        Self { measure: measure.into(), unit, goal, measured, baseline: None }
    }

    pub fn beside<T>(self, name: &'static str, runs: &[T], figure: impl Fn(&T) -> f64) -> Self {
        Self { baseline: Some((name, Figures::of(runs, figure))), ..self }
    }

    pub fn is_met(&self) -> Option<bool> {
        match self.goal {
            Goal::AtLeast(goal) => Some(self.measured.median() >= goal),
            Goal::AtMost(goal) => Some(self.measured.median() <= goal),
            Goal::NeverOver(goal) => Some(self.measured.most() <= goal),
            Goal::None => None,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { measure, unit, goal, measured, baseline } = self;
        let goal = match *goal {
            Goal::AtLeast(goal) => format!("≥ {}", unit.show(goal)),
            Goal::AtMost(goal) => format!("≤ {}", unit.show(goal)),
            Goal::NeverOver(goal) => format!("never over {}", unit.show(goal)),
            Goal::None => String::new(),
        };
        let verdict = self.is_met().map_or("", |met| if met { "met" } else { "**missed**" });
        let baseline = (baseline.as_ref())
            .map_or(String::new(), |(name, figures)| format!("{name}: {}", figures.show(*unit)));
        write!(f, "| {measure} | {goal} | {} | {verdict} | {baseline} |", measured.show(*unit))
    }
}
