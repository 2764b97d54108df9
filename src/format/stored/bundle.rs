//! What is in a folder of whole files: a fetched copy, or a checkpoint's part on the local disk.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::checkpoint::{Record, split_line};

/// How the folders' own names start.
pub(crate) const FETCHED: &str = "fetched-";
pub(crate) const CHECKPOINT: &str = "checkpoint-";

/// The folder that users are given.
pub(crate) const FILES: &str = "files";
pub(crate) const CONTENTS: &str = "contents.json";
pub(crate) const STAGED: &str = "staged.jsonl";
pub(crate) const SENT: &str = "sent.jsonl";
pub(crate) const DISCARDED: &str = "discarded.jsonl";
/// The files that name what is in [`FILES`].
pub(crate) const RECORDS: [&str; 4] = [CONTENTS, STAGED, SENT, DISCARDED];

pub(crate) const UNFINISHED: &str = "staged.tmp";
pub(crate) const CLAIM: &str = "claim";
pub(crate) const JOURNAL: &str = "uploads.jsonl";
pub(crate) const SILENCE: &str = "silence";
/// The folder of a draft that other libraries may write to.
pub(crate) const INCOMING: &str = "incoming";
pub(crate) const TURN: &str = "turn-";

/// The files by which a bundle in the cache folder says what it is.
pub(crate) mod mark {
    /// It is the only copy.
    pub const STAGED: &str = "bundle.staged";
    /// It is being filled, and is worth nothing once nobody pins it.
    pub const PARTIAL: &str = "bundle.partial";
    /// It was removed while others had it pinned.
    pub const REMOVED: &str = "bundle.removed";
    /// It counts as pinned until this file's modification time.
    pub const KEPT: &str = "bundle.kept";
    pub const NAME: &str = "bundle.name";
    pub const CHARGE: &str = "bundle.charge";
}

/// A file to download.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WantedFile {
    /// In the store.
    pub key: String,
    /// Relative, with `/` between folders.
    pub path: String,
    pub size: u64,
    /// May be empty. It counts only where there is no `blake3`.
    pub version: String,
    pub blake3: Option<[u8; 32]>,
    /// A copy on this node, which is linked or copied if it is sound.
    #[serde(skip)]
    pub local: Option<PathBuf>,
}

/// Where a copy came from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CopyOrigin {
    /// The source's name, which has its endpoint.
    pub store: String,
    /// For all that a URL held: the patterns that picked the files. A later such copy replaces it.
    pub include: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SummedFile {
    pub file: WantedFile,
    pub sum: String,
}

/// What [`CONTENTS`] holds.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub version: u32,
    pub origin: CopyOrigin,
    /// In the order of their paths.
    pub entries: Vec<SummedFile>,
}

/// Whether tailcut would give a folder this name.
pub(crate) fn is_id(id: &str) -> bool {
    let has = |start: &str, lengths: &[usize]| {
        id.strip_prefix(start).is_some_and(|numbers| {
            numbers.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-'))
                && numbers.split('-').map(str::len).eq(lengths.iter().copied())
        })
    };
    has(FETCHED, &[16, 32]) || has(CHECKPOINT, &[16, 16, 16])
}

/// Whether this is one of the files that tailcut keeps beside [`FILES`] and the records.
pub(crate) fn is_bookkeeping(name: &str) -> bool {
    let marks = [mark::NAME, mark::CHARGE, mark::STAGED, mark::PARTIAL, mark::REMOVED, mark::KEPT];
    [UNFINISHED, CLAIM, JOURNAL, SILENCE].contains(&name) || marks.contains(&name)
}

/// Whether this is a folder of unfinished work. In version 1, [`INCOMING`] became `adopted`.
pub(crate) fn is_scratch(name: &str) -> bool {
    [INCOMING, "adopted"].contains(&name)
        || name.strip_prefix(TURN).is_some_and(|number| number.parse::<u64>().is_ok())
}

/// The paths below [`FILES`] that one of the [`RECORDS`] names, unless it is damaged.
pub(crate) fn files_named(record: &str, bytes: &[u8]) -> Option<Vec<String>> {
    Some(if record == CONTENTS {
        let contents: Contents = serde_json::from_slice(bytes).ok()?;
        contents.entries.into_iter().map(|entry| entry.file.path).collect()
    } else {
        Record::parse(split_line(bytes).1).ok()?.files.into_iter().map(|file| file.path).collect()
    })
}
