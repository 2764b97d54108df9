//! The ledger: one JSON line for each epoch begun and each departure from the planned order, and
//! now and then one of timings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    digest::differ,
    state::{Run, Standing},
    timings::{Allowed, Lead, Reads, Served, SourceCounts, Steps},
};
use crate::{
    Error, Result,
    policy::{
        order::{progress::Turn, share::Tail},
        schedule::replay::Recording,
    },
};

pub(crate) const VERSION: u32 = 1;
/// How every ledger begins.
pub(crate) const START: &[u8] = br#"{"event":"epoch","#;
const STEPS: &[u8] = br#"{"event":"steps","#;
const READS: &[u8] = br#"{"event":"reads","#;
const SOURCES: &[u8] = br#"{"event":"sources","#;
const SERVED: &[u8] = br#"{"event":"served","#;
/// An epoch's line ends in spaces, so that this fits over its last brace when the disk is full.
pub(crate) const CUT_SHORT: &[u8] = br#","cut_short":true}"#;
/// The longest line is the start of an epoch that was resumed on another world size.
pub(crate) const MAX_LINE: u64 = 64 << 20;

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
        /// As in a loader's state.
        #[serde(default)]
        digest: String,
        #[serde(default)]
        paced: bool,
        /// Lines that should have followed could not be written.
        #[serde(default, skip_serializing)]
        cut_short: bool,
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
        /// The late sample's and the stand-in's, if the loader has labels.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        labels: Option<[u64; 2]>,
        /// Why it could not be read, if it was not merely late.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    Allowance(Allowed),
    Steps(Steps),
    Reads(Reads),
    Lead(Lead),
    Sources(SourceCounts),
    Served(Served),
    /// Something that a later release records, and that does not bear on the order.
    #[serde(other)]
    Other,
}

impl Line {
    /// A blank line is [`Line::Other`].
    pub fn parse(text: &[u8]) -> serde_json::Result<Self> {
        match trim(text) {
            [] => Ok(Self::Other),
            // Most lines are these, and finding the tag first would copy every number.
            text if text.starts_with(STEPS) => serde_json::from_slice(text).map(Self::Steps),
            text => serde_json::from_slice(text),
        }
    }

    /// Whose it is.
    pub fn rank(&self) -> Option<u64> {
        Some(match self {
            Self::Epoch { run, .. } => run.share.rank,
            Self::Late(event) | Self::Swap(event) | Self::Replace { late: event, .. } => event.rank,
            Self::Allowance(Allowed { pass, .. })
            | Self::Steps(Steps { pass, .. })
            | Self::Served(Served { pass, .. }) => pass.rank,
            Self::Reads(Reads { rank, .. })
            | Self::Lead(Lead { rank, .. })
            | Self::Sources(SourceCounts { rank, .. }) => *rank,
            Self::Other => return None,
        })
    }

    /// The error leaves it to the caller to name the file.
    pub fn check_version(&self) -> Result<()> {
        match self {
            Self::Epoch { version, .. } if *version != VERSION => {
                Err(Error::corrupt(format_args!(
                    "is a ledger of version {version}, and this tailcut reads version {VERSION}; upgrade tailcut"
                )))
            }
            _ => Ok(()),
        }
    }
}

/// Whether a ledger, or what is left of one that lost its head, can begin with these bytes.
pub(crate) fn may_begin(bytes: &[u8]) -> bool {
    let unspaced = trim(bytes).iter().filter(|byte| !byte.is_ascii_whitespace());
    unspaced.zip(br#"{"event":""#).all(|(byte, expected)| byte == expected)
}

/// Without a byte order mark and the line's end.
pub(crate) fn trim(text: &[u8]) -> &[u8] {
    text.strip_prefix(crate::format::text::BYTE_ORDER_MARK).unwrap_or(text).trim_ascii()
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
    pub digest: String,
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
        // Whole or cut short, timings do not bear on the order, unless another line ran into them.
        let is_timings =
            [STEPS, READS, SOURCES, SERVED].iter().any(|start| text.starts_with(start));
        if is_timings && memchr::memmem::find(&text[1..], br#"{"event":"#).is_none() {
            return Ok(());
        }
        let line = match Line::parse(text) {
            Ok(line) => line,
            // A kill can cut the last line. What follows must then be a new start.
            Err(error) if error.is_eof() && self.lines > 1 => {
                self.cut = Some((self.lines, self.ranks.keys().copied().collect()));
                return Ok(());
            }
            Err(error) => return Err(self.damaged(self.lines, error)),
        };
        line.check_version()?;
        match line {
            Line::Epoch { run, standing, digest, paced, cut_short, .. } => {
                let recording = self.begin(run, digest, standing);
                recording.paced = paced;
                recording.cut_short |= cut_short;
                Ok(())
            }
            Line::Late(event) => {
                self.recording(&event).map(|r| r.overtaken.push((event.at, event.position)))
            }
            Line::Swap(event) => self.turn(&event, None),
            Line::Replace { late, stand_in, .. } => self.turn(&late, Some(stand_in)),
            Line::Allowance(_) | Line::Steps(_) | Line::Reads(_) | Line::Lead(_) => Ok(()),
            Line::Sources(_) | Line::Served(_) | Line::Other => Ok(()),
        }
    }

    fn begin(&mut self, run: Run, digest: String, standing: Standing) -> &mut Recording {
        if let Some((_, ranks)) = &mut self.cut {
            ranks.retain(|&rank| rank != run.share.rank);
        }
        let runs = self.ranks.entry(run.share.rank).or_default();
        let known =
            runs.iter().position(|known| known.run == run && !differ(&known.digest, &digest));
        let epochs = known.map(|known| runs.remove(known).epochs).unwrap_or_default();
        let last = runs.len();
        runs.push(RecordedRank { run, digest, epochs });
        let epochs = &mut runs[last].epochs;
        // The run has started over or gone back, so what came after is another run's.
        epochs.retain(|&epoch, known| {
            let same_plan =
                (&known.standing.rest, &known.standing.order) == (&standing.rest, &standing.order);
            epoch < standing.epoch || epoch == standing.epoch && same_plan
        });
        let progress = standing.progress.clone();
        let recorded = epochs.entry(standing.epoch).and_modify(|known| {
            known.recording.resume(progress.clone());
        });
        let recording = Recording { start: progress, ..Recording::default() };
        &mut recorded.or_insert(RecordedEpoch { standing, recording }).recording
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
