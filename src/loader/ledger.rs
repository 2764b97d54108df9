//! The ledger's file.

use std::{
    fs::{File, OpenOptions},
    io::{BufRead, BufReader, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{ledger_writer::Writer, served::PassMeter, sources::Sources, stats::Stats};
use crate::{
    Error, Result,
    format::stored::{
        ledger::{Ledger, Line, MAX_LINE, START, trim},
        timings::{Lead, SourceCounts, Steps, micros},
    },
};

/// Steps are written when there are this many, or they are this old. A kill loses no more.
const MAX_STEPS: usize = 512;
const STEPS_EVERY: Duration = Duration::from_secs(5);
/// A line of reads is as long as a hundred steps.
const READS_EVERY: Duration = Duration::from_secs(30);

/// What a ledger has yet to be told of the latest pass.
pub(super) struct Unwritten {
    pub sources: Arc<Sources>,
    pub steps: Steps,
    pub steps_written: Instant,
    pub reads_written: Instant,
    pub lead: Option<Duration>,
    pub lead_written: Instant,
    pub meter: PassMeter,
}

pub(super) struct LedgerFile {
    pub writer: Writer,
    pub unwritten: Option<Unwritten>,
}

/// `{rank}` in a path stands for the rank.
pub fn for_rank(path: &Path, rank: u64) -> PathBuf {
    path.to_str()
        .map_or_else(|| path.to_owned(), |text| text.replace("{rank}", &rank.to_string()).into())
}

impl LedgerFile {
    /// Opens a ledger to add to it. Any other file is left alone.
    pub fn open(path: &Path, rank: u64) -> Result<Self> {
        let path = for_rank(path, rank);
        let failed =
            |error| Error::io(format_args!("cannot write the ledger {}", path.display()), &error);
        path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(failed)?;
        let file =
            OpenOptions::new().read(true).append(true).create(true).open(&path).map_err(failed)?;
        let len = file.metadata().map_err(failed)?.len();
        let mut torn = false;
        if len > 0 {
            let (mut start, mut end) = (vec![0; len.min(64) as usize], [0]);
            file.read_exact_at(&mut start, 0)
                .and_then(|()| file.read_exact_at(&mut end, len - 1))
                .map_err(failed)?;
            if trim(&start).is_empty() || !trim(&start).iter().zip(START).all(|(a, b)| a == b) {
                return Err(Error::invalid(format_args!(
                    "{} exists and is not a ledger; choose another name",
                    path.display()
                )));
            }
            torn = end != *b"\n";
        }
        let writer = Writer::start(file, path.clone(), torn).map_err(failed)?;
        Ok(Self { writer, unwritten: None })
    }

    /// Writes what is due, or `all`.
    pub fn write_timings(
        &mut self,
        all: bool,
        stats: &Stats,
        counts: impl FnOnce() -> Option<SourceCounts>,
    ) {
        let Some(Unwritten {
            sources,
            steps,
            steps_written,
            reads_written,
            lead,
            lead_written,
            meter,
        }) = &mut self.unwritten
        else {
            return;
        };
        let (now, count, mut lines) = (Instant::now(), steps.wait_us.len(), Vec::new());
        if count > 0 && (all || count >= MAX_STEPS || now - *steps_written >= STEPS_EVERY) {
            let (pass, first) = (steps.pass, steps.first + count as u64);
            let next = Steps { pass, first, ..Steps::default() };
            lines.push(Line::Steps(std::mem::replace(steps, next)));
            *steps_written = now;
        }
        if all || !lines.is_empty() || now - *reads_written >= READS_EVERY {
            lines.extend(meter.line(sources, stats).map(Line::Served));
        }
        if all || now - *reads_written >= READS_EVERY {
            for (source, store) in sources.stores().enumerate() {
                let Some(mut reads) = store.timings.take(steps.pass.rank) else { continue };
                for slow in &mut reads.slowest {
                    slow.key = sources.in_source(source, std::mem::take(&mut slow.key));
                }
                lines.push(Line::Reads(reads));
            }
            lines.extend(counts().map(Line::Sources));
            *reads_written = now;
        }
        if let Some(lead) = lead.take_if(|_| all || now - *lead_written >= STEPS_EVERY) {
            lines.push(Line::Lead(Lead { rank: steps.pass.rank, us: micros(lead) }));
            *lead_written = now;
        }
        self.writer.append(lines);
    }
}

pub(super) fn read(path: &Path) -> Result<Ledger> {
    let failed =
        |error| Error::io(format_args!("cannot read the ledger {}", path.display()), &error);
    let mut file = BufReader::new(File::open(path).map_err(failed)?);
    let (mut ledger, mut line) = (Ledger::default(), Vec::new());
    while (&mut file).take(MAX_LINE).read_until(b'\n', &mut line).map_err(failed)? > 0 {
        ledger.read(&line).map_err(|error| {
            Error::new(error.kind(), format_args!("{} {error}", path.display()))
        })?;
        line.clear();
    }
    Ok(ledger)
}
