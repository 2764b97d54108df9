//! The formats by name, and the settings that decide what a shard's samples are.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::array;
use crate::{Error, Result, spelling::option};

/// How a dataset's objects hold its samples. `docs/formats.md` describes each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// `files`: each object is one sample.
    Files,
    /// `webdataset`: tar archives, in which neighbouring members of one name make a sample.
    WebDataset,
    /// `tfrecord`: TensorFlow's record files.
    TfRecord,
    /// `ffrecord`: FFRecord files.
    FfRecord,
    /// `arrow`: Arrow IPC files and streams.
    Arrow,
    /// `parquet`: Parquet files.
    Parquet,
    /// `mds`: Mosaic's MDS shards.
    Mds,
    /// `jsonl`: one sample a line.
    #[serde(rename = "jsonl")]
    JsonLines,
    /// `npy`: NumPy arrays, one sample for each row of the first axis.
    Npy,
    /// `tokens`: flat files of integers, cut into sequences of one length.
    Tokens,
}

impl Format {
    pub(crate) const ALL: [Self; 10] = [
        Self::Files,
        Self::WebDataset,
        Self::TfRecord,
        Self::FfRecord,
        Self::Arrow,
        Self::Parquet,
        Self::Mds,
        Self::JsonLines,
        Self::Npy,
        Self::Tokens,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Files => "files",
            Self::WebDataset => "webdataset",
            Self::TfRecord => "tfrecord",
            Self::FfRecord => "ffrecord",
            Self::Arrow => "arrow",
            Self::Parquet => "parquet",
            Self::Mds => "mds",
            Self::JsonLines => "jsonl",
            Self::Npy => "npy",
            Self::Tokens => "tokens",
        }
    }

    pub(super) fn not_built(self) -> Error {
        Error::invalid(format_args!(
            "cannot be read as {self}: build tailcut with the cargo feature \"arrow\""
        ))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let names = Self::ALL.map(Self::name).join(", ");
                Error::invalid(format_args!("{name:?} is not a format; choose from {names}"))
            },
        )
    }
}

/// Everything besides a shard's bytes that decides its payloads.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub(crate) format: Format,
    /// The fields to read, in the order to give them; otherwise all, as stored.
    pub(crate) columns: Option<Vec<String>>,
    /// The type of a token.
    pub(crate) dtype: Option<String>,
    /// How many tokens make a sample.
    pub(crate) sequence_length: Option<u64>,
}

impl Reading {
    pub(crate) const DECODER_VERSION: u32 = super::DECODER_VERSION;

    pub(crate) fn new(format: Format) -> Self {
        Self { format, columns: None, dtype: None, sequence_length: None }
    }

    /// Refuses settings that the format has no use for, or cannot do without.
    pub(crate) fn check(&self) -> Result<()> {
        let format = self.format;
        let columnar = matches!(format, Format::Arrow | Format::Parquet);
        if columnar && !cfg!(feature = "arrow") {
            return Err(format.not_built());
        }
        if format == Format::Tokens {
            array::Row::of_tokens(self)?;
        } else if self.dtype.is_some() || self.sequence_length.is_some() {
            return Err(Error::invalid(format_args!(
                "{} and {} are for {}, not {format}",
                option("dtype"),
                option("sequence_length"),
                option("format").choice("tokens")
            )));
        }
        let Some(columns) = &self.columns else { return Ok(()) };
        if columns.is_empty() {
            return Err(Error::invalid(format_args!(
                "the list of columns is empty; leave out {} to read all",
                option("columns")
            )));
        }
        if let Some(at) = (1..columns.len()).find(|&at| columns[..at].contains(&columns[at])) {
            return Err(Error::invalid(format_args!("column {:?} is named twice", columns[at])));
        }
        if columnar || matches!(format, Format::WebDataset | Format::Mds) || columns == &["data"] {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "a sample of format {format} has the one field \"data\"; leave out {}",
            option("columns")
        )))
    }

    /// The positions among `names` of the columns to read, in the order to give them.
    pub(super) fn choose(&self, names: &[impl AsRef<str>]) -> Result<Vec<usize>> {
        const SHOWN: usize = 100;
        let Some(columns) = &self.columns else { return Ok((0..names.len()).collect()) };
        let find = |column: &String| {
            names.iter().position(|name| name.as_ref() == column).ok_or_else(|| {
                let shown: Vec<_> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
                let more = if names.len() > SHOWN { " and more" } else { "" };
                let shown = shown.join(", ");
                Error::invalid(format_args!("has no column {column:?}; it has {shown}{more}"))
            })
        };
        columns.iter().map(find).collect()
    }
}
