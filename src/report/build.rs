//! Makes a report from two readings of the ledgers.

use std::{collections::BTreeSet, path::Path};

use super::{
    Report, lead::LeadCollector, ledgers::Ledgers, reads::ReadCollector,
    replacements::ReplacementCollector, sources::SourceCollector, step_grid::StepCounter,
    step_stats::StepStats, summary,
};
use crate::{
    Error, Result,
    format::stored::ledger::Line,
    message::words::{count, number},
    policy::{order::share::Tail, stragglers::Cause, timeline::Timeline},
};

const MAX_RANKS: usize = 1 << 16;
/// The most missing ranks that are named.
const MAX_MISSING: usize = 4096;

/// The first reading of the ledgers.
#[derive(Default)]
struct Totals {
    ranks: BTreeSet<u64>,
    /// The latest, and when its pass began where the ledger says.
    world_size: (u64, u64),
    /// The dataset of the first training pass, and whether another had another.
    dataset: Option<String>,
    mixed: bool,
    /// The ranks whose ledgers say that lines are missing.
    cut_short: BTreeSet<u64>,
    steps: StepCounter,
    reads: ReadCollector,
    lead: LeadCollector,
    sources: SourceCollector,
    replacements: ReplacementCollector,
}

impl Report {
    /// Reads ledgers, which may still be growing. Each path is a ledger, a folder of them, or a
    /// name in which `{rank}` stands for any rank. Lines that are cut short are counted and passed
    /// over.
    pub fn read(ledgers: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let (ledgers, mut totals) = (Ledgers::find(ledgers)?, Totals::default());
        let damaged_lines = ledgers.each_line(|line| totals.add(line))?;
        let Totals { ranks, world_size: (_, world_size), mixed, .. } = totals;
        if ranks.is_empty() {
            return Err(Error::corrupt("the ledgers are empty; no rank has begun an epoch yet"));
        }
        let mut filler = totals.steps.lay_out();
        ledgers.each_line(|line| {
            if let Line::Steps(steps) = line {
                filler.add(&steps);
            }
            Ok(())
        })?;
        let missing = (0..world_size).filter(|rank| !ranks.contains(rank));
        let mut report = Self {
            ranks: ranks.len() as u64,
            world_size,
            missing_ranks: missing.take(MAX_MISSING).collect(),
            timing: StepStats::of(&Timeline::new(filler.grid), filler.layout),
            reads: totals.reads.reads(),
            lead: totals.lead.lead(),
            sources: totals.sources.rows(),
            slowest_objects: totals.reads.slowest,
            replacements: totals.replacements.replacements(world_size),
            damaged_lines,
            notes: Vec::new(),
        };
        report.notes = report.caveats(mixed);
        if !totals.cut_short.is_empty() {
            report.notes.push(format!(
                "The ledger of {} is cut short, as its disk was full or slow. Steps, swaps and \
                 replacements are missing.",
                summary::ranks(&Vec::from_iter(totals.cut_short))
            ));
        }
        Ok(report)
    }

    fn caveats(&self, mixed: bool) -> Vec<String> {
        let (timing, mut notes) = (&self.timing, Vec::new());
        let timed = timing.layout.ranks.len() as u64;
        if timed == 0 {
            notes.push(
                "No step was timed, so stragglers cannot be found. Under a DataLoader, loop over \
                 sampler.timed(loader)."
                    .to_owned(),
            );
        } else if timed < self.ranks {
            let untimed = count(self.ranks - timed, "rank");
            notes.push(format!("No step was timed on {untimed}, which cannot be judged."));
        }
        if timed == 1 {
            notes.push("With one rank's steps there is nobody to compare it with.".to_owned());
        } else if timed > 1 && timing.parts.is_empty() {
            notes.push("An epoch's first step is not judged, and there was no other.".to_owned());
        } else if !timing.parts.is_empty() && !timing.compute_marked {
            notes.push(
                "Compute was not marked on every rank. An all-reduce makes every step as long as \
                 the slowest rank's, so slow storage shows, but a rank with slow compute cannot be \
                 told from those that wait for it. Mark it with sampler.compute() or \
                 Loader::mark_compute."
                    .to_owned(),
            );
        }
        if timing.stragglers.iter().any(|it| it.found.cause == Cause::Unknown) {
            notes.push(
                "Where the cause cannot be told, the time went neither to waiting for data nor to \
                 anything that was marked."
                    .to_owned(),
            );
        }
        if !self.missing_ranks.is_empty() {
            notes.push(format!(
                "There is no ledger for {} of {}, and a straggler may be among them.",
                summary::ranks(&self.missing_ranks),
                number(self.world_size)
            ));
        }
        if timing.resolution_steps > 1 {
            let steps = number(timing.resolution_steps);
            notes.push(format!(
                "Steps are judged {steps} at a time, so a shorter spell may be missed, and the \
                 time lost to uneven ranks is at least what is shown."
            ));
        }
        if mixed {
            notes.push("The ledgers are of several datasets, and may be of several jobs.".into());
        }
        if self.damaged_lines > 0 {
            let lines = count(self.damaged_lines, "line");
            notes
                .push(format!("Passed over {lines} that a kill cut short or that cannot be read."));
        }
        notes
    }
}

impl Totals {
    fn add(&mut self, line: Line) -> Result<()> {
        let rank = match line {
            Line::Epoch { run, standing, cut_short, .. } => {
                self.cut_short.extend(cut_short.then_some(run.share.rank));
                if run.share.tail != Tail::Keep {
                    let served = standing.progress.served();
                    self.replacements.begin(run.share.rank, standing.epoch, served);
                    let first = self.dataset.get_or_insert_with(|| run.fingerprint.clone());
                    self.mixed |= *first != run.fingerprint;
                }
                self.world_size = self.world_size.max((0, run.share.world_size));
                run.share.rank
            }
            Line::Allowance(allowed) => {
                let pass = allowed.pass;
                if !pass.eval {
                    self.world_size = self.world_size.max((pass.began_us, pass.world_size));
                    self.replacements.allow(allowed);
                }
                pass.rank
            }
            Line::Steps(steps) => {
                self.steps.add(&steps);
                steps.pass.rank
            }
            Line::Reads(reads) => {
                let rank = reads.rank;
                self.reads.add(reads);
                rank
            }
            Line::Lead(lead) => {
                self.lead.add(lead);
                lead.rank
            }
            Line::Sources(counts) => {
                let rank = counts.rank;
                self.sources.add(counts);
                rank
            }
            Line::Swap(event) => {
                self.replacements.swapped += 1;
                event.rank
            }
            Line::Replace { late, stand_in_key, labels, .. } => {
                self.replacements.replace(&late, &stand_in_key, labels);
                late.rank
            }
            Line::Late(_) | Line::Other => return Ok(()),
        };
        if self.ranks.insert(rank) && self.ranks.len() > MAX_RANKS {
            return Err(Error::invalid(format_args!(
                "the ledgers have over {} ranks, the most that a report takes; name fewer",
                number(MAX_RANKS as u64)
            )));
        }
        Ok(())
    }
}
