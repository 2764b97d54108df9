//! What the user said of a dataset's format.

use super::{LeftOut, Recognised, names::find_split};
use crate::{
    Error, Format, Result,
    format::{shard::Reading, stored::manifest::Manifest},
    message::spelling::option,
};

/// The serialised fields name a saved listing. Those of the first release keep their bytes.
#[derive(Debug, Clone, Default, serde::Serialize)]
pub(crate) struct FolderRequest {
    pub format: Option<Format>,
    pub columns: Option<Vec<String>>,
    pub dtype: Option<String>,
    pub sequence_length: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stride: Option<u64>,
    #[serde(skip_serializing_if = "is_no_one_split")]
    pub split: Option<String>,
    /// The objects were named one by one, by braces, so all are meant.
    #[serde(skip)]
    pub named: bool,
    /// The objects are those of a key list.
    #[serde(skip)]
    pub keyed: bool,
    /// It names no listing, so that a job finds the one that warming saved.
    #[serde(skip)]
    pub purpose: Intent,
}

/// What a dataset is opened for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Intent {
    #[default]
    Reading,
    /// Takes every split, and shards whose columns differ.
    Warming,
    /// Takes every file, for a caller that has rules of its own.
    Everything,
}

fn is_no_one_split(split: &Option<String>) -> bool {
    split.as_ref().is_none_or(|split| split.eq_ignore_ascii_case("all"))
}

impl FolderRequest {
    /// `partitions` are the columns that the names of folders give.
    pub fn reading(&self, format: Format, partitions: Vec<String>) -> Result<Reading> {
        let Self { columns, dtype, sequence_length, stride, .. } = self.clone();
        let stride = stride.filter(|_| stride != sequence_length);
        let reading = Reading { format, columns, dtype, sequence_length, stride, partitions };
        reading.check().map(|()| reading)
    }

    /// Whether it has an option that only tokens have.
    pub fn is_of_tokens(&self) -> bool {
        self.dtype.is_some() || self.sequence_length.or(self.stride).is_some()
    }

    /// The one split that is asked for.
    pub fn one_split(&self) -> Option<&str> {
        self.split.as_deref().filter(|_| !is_no_one_split(&self.split))
    }

    /// What is left to ask of a manifest, which may be of the split already. Only the names of its
    /// shards can tell their splits.
    pub fn within(self, manifest: &Manifest) -> Result<Self> {
        let Recognised { split, splits, declared, .. } =
            manifest.about().recognised.clone().unwrap_or_default();
        let Some(asked) = &self.split else { return Ok(self) };
        let own = split.as_ref().or(splits.first().filter(|_| splits.len() == 1 && declared));
        let is_it = |own: &String| find_split(asked, &splits) == find_split(own, &splits);
        let why = match (own, self.one_split()) {
            (Some(own), _) if is_it(own) || split.is_none() && self.one_split().is_none() => {
                return Ok(Self { split: None, ..self });
            }
            (Some(own), _) => format!("has only the split {own}"),
            (None, Some(_)) if declared => "has its splits together".to_owned(),
            (None, _) => return Ok(self),
        };
        Err(Error::invalid(format_args!(
            "the manifest of {} {why}; leave out {}, or index the folder with it",
            manifest.about().root,
            option("split")
        )))
    }

    /// Whether `manifest` was made as this asks.
    pub fn is_met_by(&self, manifest: &Manifest) -> bool {
        let made = manifest.reading().cloned().unwrap_or_else(|| Reading::new(Format::Files));
        let format = self.format.unwrap_or(made.format);
        manifest.is_current()
            && self.one_split().is_none()
            && (self.over(manifest).reading(format, made.partitions.clone()))
                .is_ok_and(|preferred| preferred == made)
    }

    /// This, with what it leaves open taken from `manifest`.
    pub fn over(&self, manifest: &Manifest) -> Self {
        let is_asked_for = |made: &&Reading| self.format.is_none_or(|it| it == made.format);
        let Some(made) = manifest.reading().filter(is_asked_for).cloned() else {
            return Self { format: self.format.or(Some(Format::Files)), ..self.clone() };
        };
        Self {
            format: Some(made.format),
            columns: self.columns.clone().or(made.columns),
            dtype: self.dtype.clone().or(made.dtype),
            sequence_length: self.sequence_length.or(made.sequence_length),
            // A manifest's stride goes with its length.
            stride: self.stride.or(made.stride.filter(|_| {
                self.sequence_length.is_none_or(|length| made.sequence_length == Some(length))
            })),
            ..self.clone()
        }
    }

    /// Whether a listing that was saved for some purpose will do for this one.
    pub fn suits(&self, saved: &Recognised) -> bool {
        match self.purpose {
            Intent::Reading => !saved.lenient && (!saved.mixed || self.split.is_some()),
            Intent::Warming => true,
            Intent::Everything => saved.left_out.iter().all(|it| it.why != LeftOut::HIDDEN),
        }
    }
}
