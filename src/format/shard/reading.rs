//! The formats by name, and the settings that decide what a shard's samples are.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{
    dtype::{ArrayType, NUMBERS, dtype_named, is_a_number},
    limits,
};
use crate::{
    Error, Result,
    message::{spelling::option, words},
};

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
    /// `csv`: tables as text, with commas, tabs or semicolons. A header names the fields.
    Csv,
    /// `text`: one sample a line, blank ones too.
    Text,
    /// `zip`: archives, in which each member is a sample.
    Zip,
}

impl Format {
    /// With their names, in the order of their declaration.
    pub(crate) const ALL: [(Self, &str); 13] = [
        (Self::Files, "files"),
        (Self::WebDataset, "webdataset"),
        (Self::TfRecord, "tfrecord"),
        (Self::FfRecord, "ffrecord"),
        (Self::Arrow, "arrow"),
        (Self::Parquet, "parquet"),
        (Self::Mds, "mds"),
        (Self::JsonLines, "jsonl"),
        (Self::Npy, "npy"),
        (Self::Tokens, "tokens"),
        (Self::Csv, "csv"),
        (Self::Text, "text"),
        (Self::Zip, "zip"),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// Whether a sample's payload is its one field, as it is.
    pub(crate) fn is_plain(self) -> bool {
        matches!(self, Self::Files | Self::Zip | Self::TfRecord | Self::FfRecord)
            || matches!(self, Self::JsonLines | Self::Text)
    }

    /// Whether a shard is a plain run of records, which indexing reads through.
    pub(crate) fn is_sequential(self) -> bool {
        matches!(self, Self::WebDataset | Self::TfRecord) || self.is_text()
    }

    pub(crate) fn is_text(self) -> bool {
        matches!(self, Self::JsonLines | Self::Csv | Self::Text)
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
        let found = Self::ALL.into_iter().find(|(_, known)| known.eq_ignore_ascii_case(name));
        found.map(|(format, _)| format).ok_or_else(|| {
            let names = Self::ALL.map(|(_, name)| name).join(", ");
            Error::invalid(format_args!("{name:?} is not a format; choose from {names}"))
        })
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
    /// How many tokens apart samples start, if that is not their length. It is left out otherwise,
    /// since the encoded settings name what is cached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stride: Option<u64>,
    /// Columns that a shard need not have, since its folders' names give them.
    #[serde(skip)]
    pub(crate) partitions: Vec<String>,
}

impl Reading {
    /// Rises whenever a payload would come out differently, or an earlier index can no longer be used.
    pub(crate) const DECODER_VERSION: u32 = 1;

    pub(crate) fn new(format: Format) -> Self {
        let (columns, dtype, sequence_length, stride, partitions) = Default::default();
        Self { format, columns, dtype, sequence_length, stride, partitions }
    }

    /// That of large files in chunks of so many bytes, which no dataset has.
    pub(crate) fn of_chunks(bytes: u64) -> Self {
        Self { stride: Some(bytes), ..Self::new(Format::Files) }
    }

    /// Refuses settings that the format has no use for.
    pub(crate) fn check(&self) -> Result<()> {
        let format = self.format;
        let columnar = matches!(format, Format::Arrow | Format::Parquet);
        if columnar && !cfg!(feature = "arrow") {
            return Err(format.not_built());
        }
        if format == Format::Tokens {
            self.check_tokens()?;
        } else if self.dtype.is_some() || self.sequence_length.or(self.stride).is_some() {
            return Err(Error::invalid(format_args!(
                "{}, {} and {} are for {}, not {format}",
                option("dtype"),
                option("sequence_length"),
                option("stride"),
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
        if columnar
            || matches!(format, Format::WebDataset | Format::Mds | Format::Csv)
            || columns.iter().all(|name| name == "data" || self.partitions.contains(name))
        {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "a sample of format {format} has the one field \"data\"; leave out {}",
            option("columns")
        )))
    }

    fn check_tokens(&self) -> Result<()> {
        let dtype = self.token_dtype().unwrap_or("|u1");
        if !is_a_number(dtype) {
            let names = NUMBERS.map(|(name, _)| name).join(", ");
            return Err(Error::invalid(format_args!(
                "{dtype:?} is not a type of token; choose from {names}, or give a NumPy type \
                 string such as >u2"
            )));
        }
        match (self.sequence_length, self.stride) {
            (_, Some(0)) => Err(Error::invalid(format_args!(
                "{} is 0, but samples must start at least one token apart",
                option("stride")
            ))),
            (None, Some(_)) => Err(Error::invalid(format_args!(
                "{} says how far apart samples start; say how long they are with {}",
                option("stride"),
                option("sequence_length")
            ))),
            (length, _) => length.map_or(Ok(()), |length| sequence(dtype, length).map(drop)),
        }
    }

    /// The type string of the type that the user gave.
    pub(super) fn token_dtype(&self) -> Option<&str> {
        self.dtype.as_deref().map(|name| dtype_named(name).unwrap_or(name))
    }

    /// The positions among `names` of the columns to read, in the order to give them.
    pub(super) fn choose(&self, names: &[impl AsRef<str>]) -> Result<Vec<usize>> {
        let names: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
        let find = |column: &String| match names.iter().position(|name| name == column) {
            None if self.partitions.contains(column) => None,
            found => Some(found.ok_or_else(|| {
                let all = names.iter().copied().chain(self.partitions.iter().map(|it| &**it));
                let all = words::some_of(all, 100);
                Error::invalid(format_args!("has no column {column:?}; it has {all}"))
            })),
        };
        match &self.columns {
            Some(columns) => columns.iter().filter_map(find).collect(),
            None => Ok((0..names.len()).collect()),
        }
    }
}

/// A sample of so many tokens, and its size.
pub(super) fn sequence(dtype: &str, length: u64) -> Result<(ArrayType, u64)> {
    let row = ArrayType { dtype: dtype.to_owned(), shape: vec![length] };
    match row.bytes() {
        Some(bytes) if (1..=limits::SAMPLE.most).contains(&bytes) => Ok((row, bytes)),
        _ => Err(Error::invalid(format_args!(
            "{} must be from one token to 2 GiB of them",
            option("sequence_length")
        ))),
    }
}
