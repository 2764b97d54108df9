//! What a job's ledgers say of it: who held it up, what that cost, and what was replaced.

mod advice;
mod build;
mod charts;
mod epochs;
mod lead;
mod ledgers;
mod page;
mod reads;
mod replacements;
mod runs;
mod sources;
mod step_grid;
mod step_stats;
mod summary;

use serde::Serialize;

pub use self::ledgers::is_ledger;

/// What held a run back: its stragglers, hits, read latencies, time lost and replacements, from its ranks' ledgers.
///
/// It displays as a summary, serializes as `tailcut report --json` prints it, and makes a page.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let report = tailcut::Report::read(["ledgers/{rank}.jsonl"])?;
/// println!("{report}");
/// std::fs::write("report.html", report.to_html())?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    /// Which of the `runs` it is of, from 1.
    run: u64,
    runs: Vec<runs::RunRow>,
    bottleneck: Option<epochs::Diagnosis>,
    epochs: Vec<epochs::EpochRow>,
    ranks: u64,
    world_size: u64,
    missing_ranks: Vec<u64>,
    #[serde(flatten)]
    timing: step_stats::StepStats,
    reads: reads::ReadStats,
    lead: Option<lead::LeadStats>,
    /// Of a mixture.
    sources: Vec<sources::SourceRow>,
    slowest_objects: Vec<reads::SlowObject>,
    replacements: replacements::Replacements,
    damaged_lines: u64,
    /// What the reader should know before trusting the rest.
    notes: Vec<String>,
}
