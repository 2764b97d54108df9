//! The report in words, for a terminal and for the page.

use std::fmt;

use super::{
    Report,
    epochs::{Diagnosis, EpochRow},
    reads::{Percentile, SlowObject},
    sources::SourceRow,
    step_stats::StragglerRow,
};
use crate::{
    message::{
        error::one_line,
        words::{count, number, percent, some_of, time},
    },
    policy::stragglers::{Cause, Persistence},
};

/// The most lines of a list in the terminal.
const LINES: usize = 10;
const MAX_NAME: usize = 1024;

impl Report {
    /// `8 ranks, 300 steps in 20.1 s`.
    pub(super) fn extent(&self) -> String {
        let ranks = count(self.ranks, "rank");
        match self.timing.steps {
            0 => ranks,
            steps => format!("{ranks}, {} in {}", count(steps, "step"), time(self.timing.seconds)),
        }
    }

    pub(super) fn verdict(&self) -> String {
        let stragglers: Vec<u64> = self.timing.stragglers.iter().map(|found| found.rank).collect();
        match stragglers.len() as u64 {
            0 if self.timing.by_rank.len() < 2 => {
                let cause = self.bottleneck.as_ref().map(|it| it.cause.headline());
                cause.unwrap_or("Stragglers cannot be told").to_owned()
            }
            0 if !self.timing.compute_marked => "No straggler in what was timed".to_owned(),
            0 => "No straggler".to_owned(),
            many => format!("{}: {}", count(many, "straggler"), ranks(&stragglers)),
        }
    }

    /// How long the rank waited, and what to do about it.
    pub(super) fn why(&self) -> Option<String> {
        let Diagnosis { rank, waiting, advice, .. } = self.bottleneck.as_ref()?;
        let who = if self.ranks > 1 {
            format!("Rank {rank}, which waited longest,")
        } else {
            "It".to_owned()
        };
        Some(format!("{who} waited for data for {} of the time. {advice}", percent(*waiting)))
    }

    pub(super) fn lost_share(&self) -> String {
        percent((self.timing.time_lost.seconds / self.timing.seconds.max(1e-9)).min(1.0))
    }

    pub(super) fn losses(&self) -> [(f64, &'static str); 3] {
        let lost = &self.timing.time_lost;
        [
            (lost.uneven_seconds, "waiting for the slowest rank"),
            (lost.waiting_seconds, "waiting for data on the typical rank"),
            (lost.starting_seconds, "waiting for each epoch's first batch"),
        ]
    }

    pub(super) fn hedging(&self) -> String {
        let reads = &self.reads;
        format!(
            "{} of the store, {}, {} answered by a hedge, {} failed",
            count(reads.count, "read"),
            count(reads.hedges, "hedge"),
            number(reads.rescued),
            number(reads.failed)
        )
    }

    pub(super) fn substitution(&self) -> String {
        let all = &self.replacements;
        let allowed = all.allowed.map(|allowed| format!(" of {} allowed", number(allowed)));
        let spent = match &all.spent_ranks[..] {
            [] => String::new(),
            spent => format!("; no allowance is left on {}", ranks(spent)),
        };
        let (replaced, swapped) = (number(all.replaced), number(all.swapped));
        format!("{replaced} replaced{}, {swapped} swapped{spent}", allowed.unwrap_or_default())
    }
}

impl StragglerRow {
    /// Its kind, its cause, how slow it was, what that lost, and when.
    pub(super) fn words(&self) -> [String; 5] {
        let Self { found, from, to, .. } = self;
        let when = match found.kind {
            Persistence::Persistent => "throughout".to_owned(),
            _ if self.steps.is_empty() => "in the first batches of epochs".to_owned(),
            _ if from.epoch != to.epoch => format!(
                "epoch {}, step {} to epoch {}, step {}",
                from.epoch, from.step, to.epoch, to.step
            ),
            _ if from.step == to.step => format!("epoch {}, step {}", from.epoch, from.step),
            _ => format!("epoch {}, steps {} to {}", from.epoch, from.step, to.step),
        };
        let kind = if found.kind == Persistence::Persistent { "persistent" } else { "transient" };
        let cause = match found.cause {
            Cause::Storage => "storage",
            Cause::Compute => "compute",
            Cause::Unknown => "cause cannot be told",
        };
        let slower = format!("{}% slower", number((found.slower * 100.0).round() as u64));
        [kind.to_owned(), cause.to_owned(), slower, time(found.lost_seconds), when]
    }
}

impl EpochRow {
    pub(super) const TITLES: [&str; 7] =
        ["Epoch", "Samples", "Hits", "Time", "Waiting", "Samples/s", "Bytes/s"];

    pub(super) fn words(&self) -> [String; 7] {
        [
            self.epoch.to_string(),
            number(self.samples),
            percent(self.hits as f64 / self.samples.max(1) as f64),
            time(self.seconds),
            time(self.wait_seconds),
            number(self.samples_per_second.round() as u64),
            bytesize::ByteSize(self.bytes_per_second as u64).to_string(),
        ]
    }
}

impl SourceRow {
    /// Its name, its share, its weight, its passes, and how often and how long it was waited for.
    pub(super) fn words(&self) -> [String; 6] {
        let (share, weight, passes) = (percent(self.share), percent(self.weight), self.passes);
        let (waits, waited) = (number(self.waits), time(self.wait_seconds));
        [name(&self.name), share, weight, format!("{passes:.2}"), waits, waited]
    }
}

impl Percentile {
    /// Its name, and its time with hedges and without.
    pub(super) fn words(&self) -> [String; 3] {
        let name = if self.percent < 100.0 { format!("p{}", self.percent) } else { "max".into() };
        [name, time(self.seconds), at_least(!self.same_without_hedges, self.seconds)]
    }
}

pub(super) fn at_least(bound: bool, seconds: f64) -> String {
    format!("{}{}", if bound { "≥ " } else { "" }, time(seconds))
}

/// `rank 3`, `ranks 0, 8-15`, with the first few of many.
pub(super) fn ranks(ranks: &[u64]) -> String {
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    let run = |run: &[u64]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", some_of(sorted.chunk_by(|a, b| b - a == 1).map(run), 8))
}

/// A key or a class, on one line of a bounded length.
pub(super) fn name(text: &str) -> String {
    match text.char_indices().nth(MAX_NAME) {
        _ if text.is_empty() => "(none)".to_owned(),
        Some((end, _)) => one_line(&text[..end]) + "…",
        None => one_line(text),
    }
}

fn list(f: &mut fmt::Formatter<'_>, lines: impl ExactSizeIterator<Item = String>) -> fmt::Result {
    let more = lines.len().saturating_sub(LINES) as u64;
    let more = (more > 0).then(|| format!("and {} more, which the JSON lists", number(more)));
    lines.take(LINES).chain(more).try_for_each(|line| write!(f, "\n  {line}"))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timing = &self.timing;
        write!(f, "{}\n\n{}", self.extent(), self.verdict())?;
        let straggler = |found: &StragglerRow| {
            let [kind, cause, slower, lost, when] = found.words();
            format!("rank {}: {kind}, {cause}; {slower}, {when}; lost {lost}", found.rank)
        };
        list(f, timing.stragglers.iter().map(straggler))?;
        if let (Some(cv), Some(peak)) = (timing.cv, timing.peak_cv) {
            write!(f, "\nCoefficient of variation across ranks: {cv:.2}, and {peak:.2} at worst")?;
        }
        if let Some((found, why)) = self.bottleneck.as_ref().zip(self.why()) {
            if found.cause.headline() != self.verdict() {
                write!(f, "\n\n{}", found.cause.headline())?;
            }
            let row = |words: [String; 7]| words.map(|word| format!("{word:>11}")).concat();
            write!(f, "\n  {why}\n\n  {}", row(EpochRow::TITLES.map(str::to_owned)))?;
            list(f, self.epochs.iter().map(|epoch| row(epoch.words())))?;
        }
        if timing.steps > 0 {
            write!(f, "\n\nTime lost: {} ({})", time(timing.time_lost.seconds), self.lost_share())?;
            list(f, self.losses().iter().map(|(lost, how)| format!("{:>9}  {how}", time(*lost))))?;
        }
        if let Some(lead) = self.lead {
            let (latest, median) = (time(lead.latest_seconds), time(lead.median_seconds));
            write!(
                f,
                "\n\nLead over the store: {latest} at last (rank {}), and {median} usually",
                lead.latest_rank
            )?;
        }
        if !self.sources.is_empty() {
            write!(f, "\n\nSources")?;
        }
        let source = |source: &SourceRow| {
            let [name, share, weight, passes, _, waited] = source.words();
            let waits = count(source.waits, "wait");
            format!("{name}: share {share} (weight {weight}), {passes} passes, {waits} ({waited})")
        };
        list(f, self.sources.iter().map(source))?;
        write!(f, "\n\n{}", self.hedging())?;
        if self.reads.count > 0 {
            let line = |(nth, title): (usize, &&str)| {
                let cells =
                    self.reads.percentiles.iter().map(|at| format!("{:>11}", at.words()[nth]));
                format!("{title:14}{}", cells.collect::<String>())
            };
            list(f, ["", "with hedges", "without hedges"].iter().enumerate().map(line))?;
        }
        if self.reads.rescued > 0 {
            write!(f, "\n  {CANCELLED}")?;
        }
        if !self.slowest_objects.is_empty() {
            write!(f, "\n\nSlowest objects")?;
            let line = |slow: &SlowObject| {
                let took = at_least(slow.at_least, slow.seconds);
                format!("{took:>9}  {} (rank {})", name(&slow.key), slow.rank)
            };
            list(f, self.slowest_objects.iter().take(5).map(line))?;
        }
        write!(f, "\n\n{}", self.substitution())?;
        list(
            f,
            self.replacements.by_class.iter().map(|class| {
                let (missed, stood_in) = (number(class.missed), number(class.stood_in));
                format!("class {}: {missed} missed, {stood_in} stood in", name(&class.class))
            }),
        )?;
        if !self.notes.is_empty() {
            write!(f, "\n\nNotes")?;
        }
        list(f, self.notes.iter().cloned())
    }
}

pub(super) const CANCELLED: &str = "A request that a hedge beat was cancelled, so it is only known to be at least as slow as it got.";
