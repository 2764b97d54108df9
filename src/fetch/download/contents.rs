//! The record of what a fetched bundle holds, which is written last.
//!
//! Nothing is fsynced, which would make a download wait for the disk. Instead a file is taken on
//! trust only while it is as it was left and the node has not started again. Otherwise it is read
//! and compared with its sum.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::{WantedFile, boot, sum};
use crate::{
    format::{short, version::of_contents},
    tier::{Bundle, Tier},
};

const VERSION: u32 = 1;
const RECORD: &str = "contents.json";
const FILES: &str = "files";
/// The most files with the longest keys and paths stay under this.
const LARGEST: u64 = 1 << 30;

/// Where a copy came from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// The source's name, which has its endpoint.
    pub store: String,
    /// For all that a URL held: the patterns that picked the files. A later such copy replaces it.
    pub include: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub file: WantedFile,
    pub sum: String,
    pub stamp: Stamp,
}

/// What changes when a file is written to or replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn of(path: &Path) -> io::Result<Self> {
        let found = path.symlink_metadata()?;
        let modified = (found.mtime(), found.mtime_nsec());
        Ok(Self { inode: found.ino(), size: found.len(), modified })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Contents {
    version: u32,
    pub origin: Origin,
    /// Under which the files were last known to be sound; `None` if they were fsynced instead.
    boot: Option<String>,
    /// In the order of their paths.
    pub(super) entries: Vec<Entry>,
    #[serde(skip)]
    is_of_this_boot: bool,
}

impl Contents {
    /// What the ids of all copies of `name` start with.
    pub(super) fn prefix(name: &str) -> String {
        format!("fetched-{:016x}-", short(&blake3::hash(name.as_bytes())))
    }

    /// The folder that users are given.
    pub fn folder(bundle: &Bundle) -> PathBuf {
        bundle.path().join(FILES)
    }

    /// Every finished copy of `name`, the one that was last asked for first.
    pub fn of_all(tier: &Arc<Tier>, name: &str) -> Vec<(Bundle, Self)> {
        let ids = tier.bundles(&Self::prefix(name)).unwrap_or_default();
        let copies = ids.iter().filter_map(|id| {
            let bundle = tier.peek_at_bundle(id).ok()??;
            Self::read(&bundle).map(|contents| (bundle, contents))
        });
        let mut copies: Vec<_> = copies.collect();
        copies.sort_by_cached_key(|(bundle, _)| {
            let asked = bundle.path().join(RECORD).metadata().and_then(|found| found.modified());
            std::cmp::Reverse(asked.ok())
        });
        copies
    }

    pub fn into_files(self) -> Vec<WantedFile> {
        self.entries.into_iter().map(|entry| entry.file).collect()
    }

    pub(super) fn read(bundle: &Bundle) -> Option<Self> {
        let path = bundle.path().join(RECORD);
        path.metadata().ok().filter(|found| found.len() <= LARGEST)?;
        let mut contents: Self = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        contents.is_of_this_boot = contents.boot.is_none() || contents.boot == boot();
        (contents.version == VERSION).then_some(contents)
    }

    /// `draft` is a free name on the same disk.
    pub(super) fn write(
        bundle: &Bundle,
        draft: &Path,
        origin: Origin,
        entries: Vec<Entry>,
    ) -> io::Result<()> {
        let boot = boot();
        if boot.is_none() {
            for entry in &entries {
                File::open(Self::folder(bundle).join(&entry.file.path))?.sync_all()?;
            }
        }
        let contents = Self { version: VERSION, origin, boot, entries, is_of_this_boot: true };
        fs::write(draft, serde_json::to_vec(&contents)?)?;
        fs::rename(draft, bundle.path().join(RECORD))
    }

    pub(super) fn note_use(bundle: &Bundle) {
        let record = File::open(bundle.path().join(RECORD));
        let _ = record.and_then(|record| record.set_modified(SystemTime::now()));
    }

    /// Whether all of `files` are in `folder`, as far as can be told without reading them.
    pub(super) fn is_untouched(&self, folder: &Path, files: &[WantedFile]) -> bool {
        self.entries.len() == files.len()
            && self.entries.iter().zip(files).all(|(entry, file)| {
                is_same(&entry.file, file) && self.trusts(entry, &folder.join(&file.path))
            })
    }

    /// The entry of `file`, if `folder` has a sound copy of it. This may read the copy.
    pub(super) fn sound_entry(&self, folder: &Path, file: &WantedFile) -> Option<Entry> {
        let at = self.entries.binary_search_by(|entry| entry.file.path.cmp(&file.path)).ok()?;
        let (entry, path) = (&self.entries[at], folder.join(&file.path));
        let stamp = Stamp::of(&path).ok().filter(|_| is_same(&entry.file, file))?;
        let is_sound = self.trusts(entry, &path)
            || (!path.is_symlink() && sum::of_copy(file, &path).is_some_and(|s| s == entry.sum));
        is_sound.then(|| Entry { stamp, ..entry.clone() })
    }

    fn trusts(&self, entry: &Entry, path: &Path) -> bool {
        self.is_of_this_boot && Stamp::of(path).is_ok_and(|stamp| stamp == entry.stamp)
    }
}

fn is_same(a: &WantedFile, b: &WantedFile) -> bool {
    (&a.key, &a.path, a.size, of_contents(&a.version), a.blake3)
        == (&b.key, &b.path, b.size, of_contents(&b.version), b.blake3)
}
