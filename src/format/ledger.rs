//! The ledger: one JSON line for each epoch begun and each departure from the planned order.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::state::{Run, Standing};
use crate::{
    Error, Result,
    policy::{plan::Tail, progress::Turn, replay::Recording},
};

pub(crate) const VERSION: u32 = 1;
/// How every ledger begins.
pub(crate) const START: &[u8] = br#"{"event":"epoch","#;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Line {
    /// An epoch is begun or resumed.
    Epoch {
        version: u32,
        #[serde(flatten)]
        run: Run,
        #[serde(flatten)]
        standing: Standing,
    },
    /// A late sample is overtaken.
    Late(Event),
    /// It is served after all.
    Swap(Event),
    /// Another is served in its place.
    Replace {
        #[serde(flatten)]
        late: Event,
        stand_in: u64,
        stand_in_key: String,
    },
    /// Something that a later release records, and that does not bear on the order.
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Event {
    pub rank: u64,
    pub epoch: u64,
    /// Samples served before it.
    pub at: u64,
    /// The late sample's position in the rank's plan.
    pub position: u64,
    pub index: u64,
    pub key: String,
}

#[derive(Debug, Clone)]
pub(crate) struct RecordedEpoch {
    pub standing: Standing,
    pub recording: Recording,
}

#[derive(Debug, Clone)]
pub(crate) struct RecordedRank {
    pub run: Run,
    pub epochs: BTreeMap<u64, RecordedEpoch>,
}

/// What a ledger says of each rank's runs, in the order in which they last began an epoch.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub ranks: BTreeMap<u64, Vec<RecordedRank>>,
    lines: u64,
    /// The number of a line that was cut short, and the ranks that have not begun anew since.
    cut: Option<(u64, Vec<u64>)>,
}

impl Ledger {
    /// Takes in the next line. The error leaves it to the caller to name the file.
    pub fn read(&mut self, text: &[u8]) -> Result<()> {
        self.lines += 1;
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        let line = match serde_json::from_slice(text) {
            _ if text.is_empty() => return Ok(()),
            Ok(line) => line,
            // A kill can cut the last line. What follows must then be a new start.
            Err(error) if error.is_eof() && self.lines > 1 => {
                self.cut = Some((self.lines, self.ranks.keys().copied().collect()));
                return Ok(());
            }
            Err(error) => return Err(self.damaged(self.lines, error)),
        };
        match line {
            Line::Epoch { version, .. } if version != VERSION => Err(Error::corrupt(format_args!(
                "is a ledger of version {version}, and this tailcut reads version {VERSION}; upgrade tailcut"
            ))),
            Line::Epoch { run, standing, .. } => {
                self.begin(run, standing);
                Ok(())
            }
            Line::Late(event) => {
                self.recording(&event).map(|r| r.overtaken.push((event.at, event.position)))
            }
            Line::Swap(event) => self.turn(&event, None),
            Line::Replace { late, stand_in, .. } => self.turn(&late, Some(stand_in)),
            Line::Other => Ok(()),
        }
    }

    fn begin(&mut self, run: Run, standing: Standing) {
        if let Some((_, ranks)) = &mut self.cut {
            ranks.retain(|&rank| rank != run.share.rank);
        }
        let runs = self.ranks.entry(run.share.rank).or_default();
        let mut rank = match runs.iter().position(|known| known.run == run) {
            Some(known) => runs.remove(known),
            None => RecordedRank { run, epochs: BTreeMap::new() },
        };
        // The run has started over or gone back, so what came after is another run's.
        rank.epochs.retain(|&epoch, _| epoch <= standing.epoch);
        let progress = standing.progress.clone();
        match rank.epochs.get_mut(&standing.epoch) {
            Some(known)
                if (&known.standing.rest, &known.standing.order)
                    == (&standing.rest, &standing.order) =>
            {
                known.recording.resume(progress);
            }
            _ => {
                let recording = Recording { start: progress, ..Recording::default() };
                rank.epochs.insert(standing.epoch, RecordedEpoch { standing, recording });
            }
        }
        runs.push(rank);
    }

    fn turn(&mut self, event: &Event, stand_in: Option<u64>) -> Result<()> {
        self.recording(event)
            .map(|r| r.turns.push((event.at, Turn { position: event.position, stand_in })))
    }

    fn recording(&mut self, event: &Event) -> Result<&mut Recording> {
        if let Some((line, _)) = self.cut.as_ref().filter(|(_, ranks)| ranks.contains(&event.rank))
        {
            return Err(self.damaged(*line, "it is cut short"));
        }
        let error = self.damaged(self.lines, "its epoch was never begun");
        // An evaluation may have begun in the middle of a training epoch, but has no events.
        let mut runs = self.ranks.get_mut(&event.rank).into_iter().flatten();
        let training = runs.rfind(|rank| rank.run.share.tail != Tail::Keep);
        let epoch = training.and_then(|rank| rank.epochs.get_mut(&event.epoch));
        epoch.map(|epoch| &mut epoch.recording).ok_or(error)
    }

    fn damaged(&self, line: u64, why: impl std::fmt::Display) -> Error {
        Error::corrupt(format_args!("is not a whole tailcut ledger: line {line}: {why}"))
    }
}
