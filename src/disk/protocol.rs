//! What a process asks of a folder's owner, and how it travels.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Engine,
    catalogue::Reindexed,
    folder::{Name, unusable},
};
use crate::{
    Error,
    format::stored::{codec, segment::Note, table::RecordLocation},
    policy::eviction::{Purpose, Room},
};

/// Each side sends this first, in every version, so that a mismatch can be named.
const MAGIC: &[u8; 8] = b"TAILCUTP";
pub(super) const VERSION: u32 = 1;
/// What a status calls them.
pub(super) const LOCAL_VALUES: &str = "local values";

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct CapacityRequest {
    pub capacity: Option<u64>,
    /// It is a setting that was inherited, and counts only for a folder that has no capacity.
    pub inherited: bool,
}

/// All that a process wants kept. It is sent whole and lapses unless it is sent again, so a new
/// owner needs nothing from the old one, and a stopped process holds nothing for long.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Hold {
    pub process: u32,
    /// Tables that are open, and segments that a reader is about to come for.
    pub files: Vec<Name>,
    /// Datasets that were read lately.
    pub datasets: Vec<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Request {
    SetCapacity(CapacityRequest),
    Hold(Hold),
    /// Make sure that this table exists, and say which segments it should look at.
    Attach {
        table: Name,
        store: String,
        samples: u64,
        sample_bytes: u64,
    },
    /// Only the first release sends this and the next. Given no notes, it reads the segment.
    Notes(Name),
    Describe(Name, Vec<Note>),
    Reindexed {
        table: Name,
        news: Reindexed,
    },
    /// A new segment with room for at least `needed` bytes. `previous` is the writer's last size.
    Grant {
        dataset: u64,
        table: u64,
        purpose: Purpose,
        needed: u64,
        previous: u64,
    },
    /// Nothing more will be written to this segment.
    Seal(Name, Vec<Note>),
    /// Room for a manifest, under a draft's name.
    Draft {
        dataset: u64,
        bytes: u64,
    },
    Publish {
        draft: Name,
        manifest: Name,
    },
    /// Only the first release sends this. Unless it is told yes, it lists the dataset itself.
    Shared(u64),
    GetValue([u8; 16]),
    SetValue([u8; 16], Option<RecordLocation>),
    Remove(Vec<Name>),
    Status,
    /// Set a bundle's charge. The disk has given it `written` bytes so far.
    Reserve {
        id: String,
        bytes: u64,
        written: u64,
    },
    /// An owner of the first release hangs up at this.
    History,
}

/// What the catalogue remembers of a dataset.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct History {
    /// In milliseconds since 1970.
    pub last_used: Option<u64>,
    pub evicted_bytes: u64,
}

/// A segment that a table should look at.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Unseen {
    pub segment: Name,
    pub sealed: bool,
    /// It was written under another table. Only an owner of the first release names others.
    pub foreign: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Reply {
    Done,
    Attached(Vec<Unseen>),
    Notes(Option<Vec<Note>>),
    Granted {
        name: Name,
        size: u64,
    },
    /// There is no room, and nothing that may be evicted for it.
    Full,
    Yes(bool),
    Value(Option<RecordLocation>),
    Removed(u64),
    Status(Status),
    Failed(String),
    Room(Room),
    /// The bytes evicted in all, and each dataset's by its number.
    History(u64, Vec<(u64, History)>),
}

impl Reply {
    /// For a reply that is not the one hoped for.
    pub fn into_error(self) -> Error {
        match self {
            Self::Failed(message) => unusable(message),
            Self::Full => unusable("the cache has no room"),
            _ => unusable("the cache folder's owner gave an answer that does not fit the question"),
        }
    }
}

/// What a cache folder holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The folder.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// The engine of its catalogue.
    pub engine: Engine,
    /// The process that owns it, or 0 if the folder is yet to be made.
    pub owner: u32,
    /// Bytes on disk, index included.
    pub bytes: u64,
    /// The limit on them.
    pub capacity: u64,
    /// Its datasets, by name.
    pub datasets: Vec<DatasetStatus>,
    /// Its fetched files and checkpoints, by name.
    pub bundles: Vec<BundleStatus>,
    /// The bytes that it has ever evicted for room. Unknown while an earlier release owns it.
    // Fields like this are `None` in the owner's answer, and so no part of the protocol.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub evicted_bytes: Option<u64>,
}

/// What a dataset, or something that was fetched, lost to make room.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Evicted {
    /// As a [`Status`] has it.
    pub name: String,
    /// The bytes that went.
    pub bytes: u64,
    /// Those that are left.
    pub left: u64,
}

impl Status {
    /// What has shrunk since `before`, besides the datasets that are `spared`.
    #[doc(hidden)]
    pub fn evicted_since(&self, before: &Self, spared: &[&str]) -> Vec<Evicted> {
        let datasets =
            before.datasets.iter().filter(|it| !spared.contains(&&*it.name)).filter_map(|old| {
                let now = self.datasets.iter().find(|it| it.name == old.name);
                // A segment shrinks when it is sealed, too.
                let has_lost = now.map_or(0, |it| it.samples) < old.samples;
                has_lost.then(|| (&old.name, old.bytes, now.map_or(0, |it| it.bytes)))
            });
        let is_gone =
            |old: &&BundleStatus| !old.staged && self.bundles.iter().all(|it| it.name != old.name);
        let bundles = before.bundles.iter().filter(is_gone).map(|old| (&old.name, old.bytes, 0));
        let evicted = |(name, had, left): (&String, u64, u64)| Evicted {
            name: name.clone(),
            bytes: had.saturating_sub(left),
            left,
        };
        datasets.chain(bundles).map(evicted).collect()
    }
}

impl std::fmt::Display for Evicted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (name, bytes) =
            (crate::message::error::one_line(&self.name), bytesize::ByteSize(self.bytes));
        if self.left == 0 {
            write!(f, "all of {name} ({bytes})")
        } else {
            write!(f, "{bytes} of {name}")
        }
    }
}

/// Whole files that are kept and evicted together: something fetched, or a checkpoint.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BundleStatus {
    /// Where it came from, or is going.
    pub name: String,
    /// Bytes on disk, or set aside for it.
    pub bytes: u64,
    /// Whether it is the only copy, which nothing evicts.
    pub staged: bool,
    /// Whether a process has it open, or has asked for it to be kept.
    pub in_use: bool,
}

/// One dataset's part of a cache folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DatasetStatus {
    /// The store that it came from.
    pub name: String,
    /// Records held, counting old versions that are not evicted yet.
    pub samples: u64,
    /// Bytes on disk.
    pub bytes: u64,
    /// Whether a process has been reading it lately.
    pub in_use: bool,
    /// When one last was, in seconds since 1970.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub last_used: Option<u64>,
    /// The bytes that it has lost to make room, since it was last absent.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub evicted_bytes: Option<u64>,
}

/// serde refuses a path that is not UTF-8.
fn lossy<S: serde::Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&path.to_string_lossy())
}

/// Sends our version and returns the other side's.
pub(super) fn greet(stream: &mut (impl Read + Write)) -> io::Result<u32> {
    stream.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
    let (mut magic, mut version) = ([0; 8], [0; 4]);
    stream.read_exact(&mut magic)?;
    stream.read_exact(&mut version)?;
    Ok(if magic == *MAGIC { u32::from_le_bytes(version) } else { 0 })
}

pub(super) fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = codec::encode(message);
    stream.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())
}

pub(super) fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut len = [0; 4];
    stream.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > codec::LIMIT {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; len];
    stream.read_exact(&mut body)?;
    codec::decode(&body).ok_or_else(|| io::ErrorKind::InvalidData.into())
}
