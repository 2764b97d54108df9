//! A bundle as it lies on the disk. All that is known of it is in its own folder, so any process
//! can read it, and neither the owner nor the catalogue has anything to lose.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant, SystemTime},
};

use super::clear;
use crate::{
    disk::{
        files::{Weight, measure},
        folder::Folder,
    },
    format::stored::{
        bundle::{
            is_id,
            mark::{CHARGE, KEPT, NAME, PARTIAL, REMOVED, STAGED},
        },
        write_preamble,
    },
    sys::{
        FolderLock,
        files::{private, read_start},
    },
};

/// No disk is larger, and sums of such charges do not overflow.
pub(crate) const LARGEST: u64 = 1 << 50;
const LONGEST_NAME: u64 = 8192;

/// The endings of a folder that is not yet a bundle, and of one that no longer is.
pub(super) const NEW: &str = "new";
const GONE: &str = "gone";
/// A new folder that its maker has not locked within this time never will be.
const UNCLAIMED: Duration = Duration::from_secs(60);
/// An exclusive lock is held for a few system calls, unless its process is stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub(crate) struct BundleDir(pub PathBuf);

impl BundleDir {
    pub fn of(folder: &Folder, id: &str) -> Self {
        Self(folder.bundles().join(id))
    }

    pub fn id(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Every bundle's id, in order.
    pub fn ids(folder: &Folder) -> io::Result<Vec<String>> {
        let mut ids = entries(folder)?;
        ids.retain(|id| is_id(id) && Self::of(folder, id).is_a_bundle());
        ids.sort_unstable();
        Ok(ids)
    }

    /// Deletes what a process left that was killed as it made or evicted a bundle.
    pub fn sweep(folder: &Folder) {
        for name in entries(folder).unwrap_or_default() {
            let dir = Self::of(folder, &name);
            let old = || dir.last_used().elapsed().is_ok_and(|age| age > UNCLAIMED);
            let Some((id, ending)) = name.split_once('.').filter(|(id, _)| is_id(id)) else {
                continue;
            };
            match ending.rsplit_once('-') {
                Some((_, NEW)) if old() && !dir.is_pinned() => clear(&dir.0),
                Some((_, GONE)) => dir.finish_eviction(&Self::of(folder, id)),
                _ => {}
            }
        }
    }

    /// Deletes every bundle that is neither staged nor pinned.
    pub fn evict_all(folder: &Folder) {
        for id in Self::ids(folder).unwrap_or_default() {
            Self::of(folder, &id).evict();
        }
        Self::sweep(folder);
    }

    /// What a user has put into it goes back to where it was.
    fn finish_eviction(&self, was: &Self) {
        clear(&self.0);
        if !self.is_a_bundle() {
            let _ = fs::rename(&self.0, &was.0);
        }
    }

    /// A folder with a bundle's name may hold only what a user had put into one that was evicted.
    pub fn is_a_bundle(&self) -> bool {
        !self.0.is_symlink()
            && [NAME, CHARGE, STAGED, PARTIAL, REMOVED].iter().any(|mark| self.has(mark))
    }

    pub fn has(&self, mark: &str) -> bool {
        self.0.join(mark).exists()
    }

    pub fn mark(&self, mark: &str) -> io::Result<File> {
        private().create(true).open(self.0.join(mark))
    }

    pub fn unmark(&self, mark: &str) -> io::Result<()> {
        match fs::remove_file(self.0.join(mark)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// In doubt, it is.
    pub fn is_staged(&self) -> bool {
        self.0.join(STAGED).try_exists().unwrap_or(true)
    }

    pub fn is_worthless(&self) -> bool {
        self.has(PARTIAL) || self.has(REMOVED)
    }

    pub fn is_pinned(&self) -> bool {
        !matches!(FolderLock::exclusive(&self.0), Ok(Some(_)))
    }

    pub fn is_kept(&self) -> bool {
        modified(&self.0.join(KEPT)) > SystemTime::now()
    }

    pub fn last_used(&self) -> SystemTime {
        modified(&self.0)
    }

    /// Its id, unless it was given one.
    pub fn name(&self) -> String {
        let name = read_start(&self.0.join(NAME), LONGEST_NAME).filter(|name| !name.is_empty());
        name.map_or_else(|| self.id(), |name| String::from_utf8_lossy(&name).into_owned())
    }

    pub fn set_name(&self, name: &str) -> io::Result<()> {
        let file = self.mark(NAME)?;
        file.write_all_at(name.as_bytes(), 0)?;
        file.set_len(name.len() as u64)
    }

    /// `None` if there is no such bundle.
    pub fn pin(&self) -> io::Result<Option<FolderLock>> {
        let began = Instant::now();
        while began.elapsed() < LOCK_TIMEOUT {
            match FolderLock::shared(&self.0) {
                Ok(None) => thread::sleep(Duration::from_millis(1) + began.elapsed() / 20),
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                pinned => return pinned,
            }
        }
        Err(io::Error::other(format!("a stopped process has locked {}", self.0.display())))
    }

    /// Deletes it, unless it is staged or pinned. It loses its name first, so that nobody finds a
    /// part of it.
    pub fn evict(&self) -> bool {
        let Ok(Some(lock)) = FolderLock::exclusive(&self.0) else { return false };
        let Ok(found) = self.0.metadata() else { return false };
        let gone = self.0.with_extension(format!("{:x}-{GONE}", found.ino()));
        if self.is_staged() || fs::rename(&self.0, &gone).is_err() {
            return false;
        }
        drop(lock);
        Self(gone).finish_eviction(self);
        true
    }

    /// The bytes that it was last granted, unless the record of that is damaged.
    pub fn charge(&self) -> Option<u64> {
        let record = read_start(&self.0.join(CHARGE), 24)?;
        let bytes = u64::from_le_bytes(*record.last_chunk()?);
        (bytes <= LARGEST && record == charge_record(bytes)).then_some(bytes)
    }

    pub fn set_charge(&self, bytes: u64) -> io::Result<()> {
        self.mark(CHARGE)?.write_all_at(&charge_record(bytes), 0)
    }

    pub fn weigh(&self) -> Weight {
        measure(&self.0)
    }
}

fn charge_record(bytes: u64) -> Vec<u8> {
    let mut record = [&[0; 16][..], &bytes.to_le_bytes()].concat();
    write_preamble(&mut record, b"TAILCUTB", 1);
    record
}

fn modified(path: &Path) -> SystemTime {
    path.metadata().and_then(|found| found.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

fn entries(folder: &Folder) -> io::Result<Vec<String>> {
    match fs::read_dir(folder.bundles()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().display().to_string())).collect(),
    }
}
