//! Makes a report from three readings of the ledgers: for the runs, the totals and the steps.

use std::{collections::BTreeSet, path::Path};

use super::{
    Report, epochs::EpochCollector, lead::LeadCollector, ledgers::Ledgers, reads::ReadCollector,
    replacements::ReplacementCollector, runs::RunFinder, sources::SourceCollector,
    step_grid::StepCounter, step_stats::StepStats, summary,
};
use crate::{
    Error, Result,
    format::stored::{ledger::Line, timings::Allowed},
    message::words::{count, number},
    policy::{order::share::Tail, stragglers::Cause, timeline::Timeline},
};

const MAX_RANKS: usize = 1 << 16;
/// The most missing ranks that are named.
const MAX_MISSING: usize = 4096;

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
    epochs: EpochCollector,
    reads: ReadCollector,
    lead: LeadCollector,
    sources: SourceCollector,
    replacements: ReplacementCollector,
}

impl Report {
    /// Reads the latest run of some ledgers, which may still be growing. Each path is a ledger, a
    /// folder of them, or a name in which `{rank}` stands for any rank. Lines that are cut short are
    /// counted and passed over.
    pub fn read(ledgers: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        Self::read_run(ledgers, None)
    }

    /// The same for one of the runs that wrote to them, counted from 1. A resume is no new run.
    pub fn read_run(
        ledgers: impl IntoIterator<Item = impl AsRef<Path>>,
        run: impl Into<Option<u64>>,
    ) -> Result<Self> {
        let (ledgers, mut finder, mut ranks) =
            (Ledgers::find(ledgers)?, RunFinder::default(), BTreeSet::new());
        let damaged_lines = ledgers.each_line(|place, line| {
            ranks.extend(line.rank());
            finder.add(place, line);
            check_ranks(ranks.len())
        })?;
        let runs = finder.runs();
        let latest = (runs.all.len() as u64).max(1);
        let run = run.into().unwrap_or(latest);
        if !(1..=latest).contains(&run) {
            let runs = count(latest, "run");
            return Err(Error::invalid(format_args!(
                "there is no run {run}: the ledgers have {runs}, numbered from 1"
            )));
        }
        let each_line = |each: &mut dyn FnMut(Line)| {
            ledgers.each_line(|place, line| {
                if line
                    .rank()
                    .is_some_and(|rank| ranks.contains(&rank) && runs.of(place, rank) == run)
                {
                    each(line);
                }
                Ok(())
            })
        };
        let mut totals = Totals::default();
        each_line(&mut |line| totals.add(line))?;
        let Totals { ranks, world_size: (_, world_size), mixed, .. } = totals;
        if ranks.is_empty() {
            return Err(Error::corrupt("the ledgers are empty; no rank has begun an epoch yet"));
        }
        let mut filler = totals.steps.lay_out();
        each_line(&mut |line| {
            if let Line::Steps(steps) = line {
                filler.add(&steps);
            }
        })?;
        let missing = (0..world_size).filter(|rank| !ranks.contains(rank));
        let reads = totals.reads.reads();
        let mut report = Self {
            run,
            runs: runs.all.clone(),
            bottleneck: totals.epochs.diagnosis(&reads),
            epochs: totals.epochs.rows(),
            ranks: ranks.len() as u64,
            world_size,
            missing_ranks: missing.take(MAX_MISSING).collect(),
            timing: StepStats::of(&Timeline::new(filler.grid), filler.layout),
            reads,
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
                "No step was timed, so stragglers cannot be found. Under a loader other than \
                 PyTorch's, loop over sampler.timed(loader)."
                    .to_owned(),
            );
        } else if timed < self.ranks {
            let untimed = count(self.ranks - timed, "rank");
            notes.push(format!("No step was timed on {untimed}, which cannot be judged."));
        }
        if timed == 1 && self.world_size > 1 {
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
        if self.runs.len() > 1 {
            let (run, runs) = (self.run, self.runs.len());
            notes.push(format!(
                "This is run {run} of the {runs} in the ledgers. {} chooses another.",
                crate::message::spelling::option("run")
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
    fn add(&mut self, line: Line) {
        self.ranks.extend(line.rank().filter(|_| !matches!(line, Line::Late(_))));
        match line {
            Line::Epoch { run, standing, cut_short, .. } => {
                self.cut_short.extend(cut_short.then_some(run.share.rank));
                if run.share.tail != Tail::Keep {
                    let served = standing.progress.served();
                    self.replacements.begin(run.share.rank, standing.epoch, served);
                    let first = self.dataset.get_or_insert_with(|| run.fingerprint.clone());
                    self.mixed |= *first != run.fingerprint;
                }
                self.world_size = self.world_size.max((0, run.share.world_size));
            }
            Line::Allowance(allowed @ Allowed { pass, .. }) if !pass.eval => {
                self.world_size = self.world_size.max((pass.began_us, pass.world_size));
                self.replacements.allow(allowed);
            }
            Line::Steps(steps) => {
                self.steps.add(&steps);
                self.epochs.stepped(&steps);
            }
            Line::Served(served) => self.epochs.served(served),
            Line::Reads(reads) => self.reads.add(reads),
            Line::Lead(lead) => self.lead.add(lead),
            Line::Sources(counts) => self.sources.add(counts),
            Line::Swap(_) => self.replacements.swapped += 1,
            Line::Replace { late, stand_in_key, labels, .. } => {
                self.replacements.replace(&late, &stand_in_key, labels);
            }
            Line::Allowance(_) | Line::Late(_) | Line::Other => {}
        }
    }
}

fn check_ranks(ranks: usize) -> Result<()> {
    if ranks > MAX_RANKS {
        return Err(Error::invalid(format_args!(
            "the ledgers have over {} ranks, the most that a report takes; name fewer",
            number(MAX_RANKS as u64)
        )));
    }
    Ok(())
}
