//! The record of what a fetched bundle holds, which is written last.
//!
//! Nothing is fsynced, which would make a download wait for the disk. Instead a file is compared
//! with its sum whenever it is asked for, which finds a flipped bit too.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use super::{WantedFile, sum};
use crate::{
    Result, Verified,
    disk::{Bundle, DiskTier},
    format::{
        short,
        stored::bundle::{CONTENTS as RECORD, Contents, FETCHED, FILES},
    },
    sys::files::read_start,
};

/// Version 1 has more fields, which are not needed.
pub(super) const VERSION: u32 = 2;
/// The most files with the longest keys and paths stay under this.
const LARGEST: u64 = 1 << 30;

impl Contents {
    /// What the ids of all copies of `name` start with.
    pub(super) fn prefix(name: &str) -> String {
        format!("{FETCHED}{:016x}-", short(&blake3::hash(name.as_bytes())))
    }

    /// The folder that users are given.
    pub fn folder(bundle: &Bundle) -> PathBuf {
        bundle.path().join(FILES)
    }

    /// Every finished copy of `name`, the one that was last asked for first.
    pub fn of_all(tier: &Arc<DiskTier>, name: &str) -> Vec<(Bundle, Self)> {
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

    pub(super) fn read(bundle: &Bundle) -> Option<Self> {
        let record = read_start(&bundle.path().join(RECORD), LARGEST)?;
        let contents: Self = serde_json::from_slice(&record).ok()?;
        (1..=VERSION).contains(&contents.version).then_some(contents)
    }

    /// `draft` is a free name on the same disk.
    pub(super) fn write(&self, bundle: &Bundle, draft: &Path) -> io::Result<()> {
        fs::write(draft, serde_json::to_vec(self)?)?;
        fs::rename(draft, bundle.path().join(RECORD))
    }

    pub(super) fn note_use(bundle: &Bundle) {
        let record = File::open(bundle.path().join(RECORD));
        let _ = record.and_then(|record| record.set_modified(SystemTime::now()));
    }

    /// Whether `folder` has a sound copy of each of `files`. This reads them.
    pub(super) fn is_whole(&self, folder: &Path, files: &[WantedFile]) -> bool {
        self.entries.len() == files.len()
            && files.iter().all(|file| self.sound_sum(folder, file).is_some())
    }

    /// The sum of `file`, if `folder` has a sound copy of it. This reads the copy.
    pub(super) fn sound_sum(&self, folder: &Path, file: &WantedFile) -> Option<String> {
        let at = self.entries.binary_search_by(|entry| entry.file.path.cmp(&file.path)).ok()?;
        let (entry, path) = (&self.entries[at], folder.join(&file.path));
        let may_be = entry.file.identity() == file.identity() && !path.is_symlink();
        may_be.then(|| sum::of_copy(file, &path)).flatten().filter(|sum| *sum == entry.sum)
    }

    /// Checks the files of every fetched copy whose name is `wanted`, and deletes the damaged ones,
    /// which the next fetch downloads again.
    pub fn verify(tier: &Arc<DiskTier>, wanted: &dyn Fn(&str) -> bool) -> Result<Verified> {
        let mut found = Verified::default();
        for id in tier.bundles(FETCHED)? {
            let Some(bundle) = tier.peek_at_bundle(&id)? else { continue };
            let Some(contents) = Self::read(&bundle).filter(|_| wanted(&bundle.name())) else {
                continue;
            };
            let folder = Self::folder(&bundle);
            let files = contents.entries.iter().map(|entry| &entry.file);
            for file in files.filter(|file| folder.join(&file.path).exists()) {
                found.checked += 1;
                if contents.sound_sum(&folder, file).is_none() {
                    found.damaged += 1;
                    found.evicted += u64::from(bundle.remove_file(&file.path));
                }
            }
        }
        Ok(found)
    }
}
