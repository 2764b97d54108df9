//! Tells apart the runs that wrote to a job's ledgers. A resume goes on with its run.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::ledgers::LinePlace;
use crate::{
    format::stored::{ledger::Line, timings::Allowed},
    policy::order::share::Tail,
};

/// One rank's lines in one file.
type Stream = (usize, u64);

/// A pass as it begins.
struct Begun {
    line: u64,
    fingerprint: String,
    epoch: u64,
    is_at_the_top: bool,
    is_eval: bool,
    world_size: u64,
    /// From the line that follows.
    allowed: Allowed,
}

/// What one process wrote of one run.
struct Stretch {
    line: u64,
    began_us: u64,
    process: Option<u64>,
    world_size: u64,
    /// Its first training pass: the dataset, the epoch, and whether it began a run.
    training: Option<(String, u64, bool)>,
}

#[derive(Default)]
pub(super) struct RunFinder {
    begun: BTreeMap<Stream, Begun>,
    stretches: BTreeMap<Stream, Vec<Stretch>>,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct RunRow {
    /// From 1.
    pub run: u64,
    /// In seconds since 1970.
    pub began: u64,
    pub world_size: u64,
}

pub(super) struct Runs {
    pub all: Vec<RunRow>,
    /// The run of each stretch, by its first line.
    starts: BTreeMap<(Stream, u64), u64>,
}

impl RunFinder {
    pub fn add(&mut self, LinePlace { file, line: number }: LinePlace, line: Line) {
        match line {
            Line::Epoch { run, standing, .. } => {
                let begun = Begun {
                    line: number,
                    epoch: standing.epoch,
                    is_at_the_top: standing.progress.cursor == 0 && standing.rest.is_whole(),
                    is_eval: run.share.tail == Tail::Keep,
                    world_size: run.share.world_size,
                    fingerprint: run.fingerprint,
                    allowed: Allowed::default(),
                };
                let stream = (file, run.share.rank);
                self.begun
                    .insert(stream, begun)
                    .into_iter()
                    .for_each(|last| self.place(stream, last));
            }
            Line::Allowance(allowed) => {
                let stream = (file, allowed.pass.rank);
                let begun = self.begun.remove(&stream);
                begun.into_iter().for_each(|begun| self.place(stream, Begun { allowed, ..begun }));
            }
            _ => {}
        }
    }

    fn place(&mut self, stream: Stream, pass: Begun) {
        let (stretches, Allowed { process, anew, .. }) =
            (self.stretches.entry(stream).or_default(), pass.allowed);
        let earlier = stretches.last().and_then(|last| last.training.as_ref());
        let goes_back = earlier
            .is_some_and(|(data, epoch, _)| *data == pass.fingerprint && pass.epoch <= *epoch);
        // The first release does not say where a run begins.
        let anew = if process.is_some() {
            anew
        } else {
            pass.is_at_the_top && (goes_back || pass.epoch == 0)
        };
        if stretches.last().is_none_or(|last| last.process != process)
            || anew && goes_back && !pass.is_eval
        {
            let (line, began_us) = (pass.line, pass.allowed.pass.began_us);
            stretches.push(Stretch {
                line,
                began_us,
                process,
                world_size: pass.world_size,
                training: None,
            });
        }
        if let Some(last) =
            stretches.last_mut().filter(|last| last.training.is_none() && !pass.is_eval)
        {
            (last.training, last.world_size) =
                (Some((pass.fingerprint, pass.epoch, anew)), pass.world_size);
        }
    }

    /// The ranks' stretches in the order of time: one that begins anew opens a run, if the last has
    /// its rank already or is of another size.
    pub fn runs(mut self) -> Runs {
        std::mem::take(&mut self.begun).into_iter().for_each(|(stream, it)| self.place(stream, it));
        let each = self
            .stretches
            .iter()
            .flat_map(|(&stream, all)| (0..).zip(all).map(move |(nth, it)| (nth, stream, it)));
        let mut all: Vec<(u64, Stream, &Stretch)> = each.collect();
        all.sort_by_key(|&(nth, stream, it)| (it.began_us, nth, stream));
        let only_evaluates = all.iter().all(|(.., it)| it.training.is_none());
        let (mut runs, mut ranks) =
            (Runs { all: Vec::new(), starts: BTreeMap::new() }, BTreeSet::new());
        let mut processes = BTreeMap::new();
        for (_, stream @ (file, rank), stretch) in all {
            let Stretch { process, world_size, .. } = *stretch;
            // One process may keep a ledger for each of its loaders.
            let is_beside = process.is_some()
                && processes.insert((process, rank), file).is_some_and(|it| it != file);
            let anew =
                !is_beside && stretch.training.as_ref().map_or(only_evaluates, |(.., anew)| *anew);
            if runs.all.last().is_none_or(|last| {
                anew && (ranks.contains(&rank)
                    || last.world_size != world_size && !ranks.is_empty())
            }) {
                let (run, began) = (runs.all.len() as u64 + 1, stretch.began_us / 1_000_000);
                runs.all.push(RunRow { run, began, world_size });
                ranks.clear();
            }
            ranks.extend((only_evaluates || stretch.training.is_some()).then_some(rank));
            runs.starts.insert((stream, stretch.line), runs.all.len() as u64);
        }
        runs
    }
}

impl Runs {
    /// A ledger that lost its head begins with lines of the first run.
    pub fn of(&self, LinePlace { file, line }: LinePlace, rank: u64) -> u64 {
        let stream = (file, rank);
        self.starts.range((stream, 0)..=(stream, line)).next_back().map_or(1, |(_, &run)| run)
    }
}
