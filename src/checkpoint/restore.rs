//! Puts a checkpoint into a folder of the user's: never beside an earlier one's files, and at the
//! cost of none of the user's own.
//!
//! The folder holds nothing but the checkpoint's files, so the record of each is an extended
//! attribute of that file. Where there are none, the store's records tell a file by its sum.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs::{self, Metadata, Permissions},
    io::{
        self,
        ErrorKind::{PermissionDenied, Unsupported},
    },
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{
    StoreContext,
    area::unwritable,
    checksum, conflict,
    layout::Attempt,
    scan::{self, MAX_IN_FLIGHT},
    threads::poll,
};
use crate::{
    Error, Result,
    download::{Scratch, folders_of, has_blake3, put_in_place},
    format::stored::checkpoint::{self, FileSum, RECORDS, Record, digest},
    message::spelling::option,
    policy::restore::{Fate, FileOrigin, PathRole, fate},
    sys::{FolderLock, removal, unblock},
};

const ATTRIBUTE: &str = "user.tailcut";
/// How many names in the folder are looked at, those nearest its top first.
const MAX_LOOKED_AT: usize = 250_000;
/// How many of the store's newest checkpoints a file without a record is compared with.
const MAX_COMPARED: usize = 32;
/// How long another rank's lock on the folder is waited for.
const LOCK_WAIT: (u32, Duration) = (6000, Duration::from_millis(10));

/// The record of a file that was written here. Each field is a digest.
#[derive(Serialize, Deserialize)]
struct FileMark {
    store: String,
    save: String,
    /// So that a file which the user has moved is the user's.
    path: String,
    /// Its size and time.
    stamp: String,
}

/// A file or a link in the folder.
struct ExistingFile {
    found: Metadata,
    mark: Option<FileMark>,
}

pub(super) struct RestoreTarget {
    folder: PathBuf,
    /// Where to download the files to, on the same disk.
    pub scratch_in: PathBuf,
    name: String,
    /// As in a [`FileMark`].
    store: String,
    save: String,
    /// All of the checkpoint's files, and the permissions of those that are wanted.
    files: BTreeMap<String, FileSum>,
    wanted: BTreeMap<String, u32>,
    /// What other checkpoints in the store have under the paths of files that no mark vouches for.
    others: BTreeMap<String, Vec<FileSum>>,
    /// What comparing a file has shown, by its path and stamp.
    compared: BTreeMap<(String, String), FileOrigin>,
    overwrite: bool,
}

impl RestoreTarget {
    /// Refuses the folder now, if it would be refused after the download.
    pub async fn prepare(
        context: &StoreContext,
        folder: &Path,
        attempt: Attempt<'_>,
        record: Record,
        wanted: &[FileSum],
        overwrite: bool,
    ) -> Result<Self> {
        let mode = |file: FileSum| async move {
            let stored = context.store.mode(&attempt.file(&file.path)).await?;
            Ok::<_, Error>((file.path, file.mode.unwrap_or(0o666) & stored.unwrap_or(0o666)))
        };
        let restore = Self {
            scratch_in: PathBuf::new(),
            folder: std::path::absolute(folder).map_err(|error| {
                Error::invalid(format_args!("\"{}\" cannot be a folder: {error}", folder.display()))
            })?,
            name: attempt.name.to_owned(),
            store: context.digest(),
            save: digest(&[&record.head.attempt, &record.head.order.to_string()]),
            wanted: stream::iter(wanted.to_vec())
                .map(mode)
                .buffered(MAX_IN_FLIGHT)
                .try_collect()
                .await?,
            files: record.files.into_iter().map(|file| (file.path.clone(), file)).collect(),
            others: BTreeMap::new(),
            compared: BTreeMap::new(),
            overwrite,
        };
        let store = context.location.as_path().map(Path::to_owned);
        let look = move || {
            restore.check_is_outside(store.as_deref()).map(|()| (restore.present(), restore))
        };
        let (present, mut restore) = unblock(look).await??;
        let is_doubtful =
            |it: &ExistingFile| it.mark.as_ref().is_none_or(|mark| mark.stamp != stamp(&it.found));
        let doubtful = present.iter().filter(|(_, it)| is_doubtful(it));
        restore.others =
            files_of_others(context, attempt, doubtful.map(|(path, _)| path.as_str()).collect())
                .await?;
        unblock(move || {
            restore.plan(&present)?;
            let beside = restore.folder.parent().filter(|_| !restore.folder.exists());
            restore.scratch_in = beside.unwrap_or(&restore.folder).to_owned();
            Ok(restore)
        })
        .await?
    }

    /// A new folder appears whole. In one that exists, all of the old goes before any of the new
    /// comes. Small files, such as an index, go first and come last, so that a kill leaves nothing
    /// that loads. This blocks.
    pub fn install(mut self, scratch: &Scratch) -> Result<()> {
        let from = scratch.files();
        for (path, &mode) in &self.wanted {
            self.finish(&from.join(path), path, mode)
                .map_err(|error| unwritable(&self.folder.join(path), &error))?;
        }
        let folder = self.folder.clone();
        if folder.symlink_metadata().is_err() && fs::rename(&from, &folder).is_ok() {
            return Ok(());
        }
        fs::create_dir_all(&folder).map_err(|error| unwritable(&folder, &error))?;
        let _lock = poll(LOCK_WAIT.0, LOCK_WAIT.1, || FolderLock::exclusive(&folder).transpose());
        let present = self.present();
        let mut old = self.plan(&present)?;
        old.sort_by_key(|path| present[path].found.len());
        for path in old {
            removal::remove(&folder, &path)
                .map_err(|error| unwritable(&folder.join(&path), &error))?;
        }
        let mut new: Vec<_> = self.wanted.keys().collect();
        new.sort_by_key(|&path| std::cmp::Reverse(self.files[path].size));
        new.into_iter().try_for_each(|path| put_in_place(&from.join(path), &folder, path))
    }

    fn check_is_outside(&self, store: Option<&Path>) -> Result<()> {
        let real =
            self.folder.ancestors().find_map(|up| up.canonicalize().ok()).unwrap_or_default();
        let name =
            store.and_then(|store| Some(store.join(real.strip_prefix(store).ok()?.iter().next()?)));
        match name.filter(|name| name.join(RECORDS).is_dir()) {
            None => Ok(()),
            Some(name) => Err(Error::invalid(format_args!(
                "{} lies in the checkpoint {}; choose a folder outside it",
                self.folder.display(),
                name.display()
            ))),
        }
    }

    /// The files and links in the folder. No link is followed.
    fn present(&self) -> BTreeMap<String, ExistingFile> {
        let (mut paths, mut folders) = (BTreeSet::new(), VecDeque::from([String::new()]));
        let mut budget = 0..MAX_LOOKED_AT;
        while let Some(folder) = folders.pop_front().filter(|_| !budget.is_empty()) {
            let entries = fs::read_dir(self.folder.join(&folder)).into_iter().flatten().flatten();
            for (entry, _) in entries.zip(&mut budget) {
                let Ok(name) = entry.file_name().into_string() else { continue };
                if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    paths.insert(format!("{folder}{name}"));
                } else if !name.starts_with(".tailcut-") {
                    folders.push_back(format!("{folder}{name}/"));
                }
            }
        }
        let own = self.files.keys().flat_map(|path| folders_of(path).chain([path.as_str()]));
        paths.extend(own.map(str::to_owned));
        let look = |path: String| {
            let (whole, mut line) = (self.folder.join(&path), [0; 256]);
            let found = whole.symlink_metadata().ok().filter(|found| !found.is_dir())?;
            let length = rustix::fs::lgetxattr(&whole, ATTRIBUTE, &mut line).unwrap_or(0);
            let mark = checkpoint::unseal::<FileMark>(&line[..length]).ok();
            let mark = mark.filter(|mark| mark.path == digest(&[&path]));
            Some((path, ExistingFile { found, mark }))
        };
        paths.into_iter().filter_map(look).collect()
    }

    /// The files that must go, or why the checkpoint cannot be written here.
    fn plan(&mut self, present: &BTreeMap<String, ExistingFile>) -> Result<Vec<String>> {
        let folders: BTreeSet<_> =
            self.wanted.keys().flat_map(|path| folders_of(path)).map(str::to_owned).collect();
        // Another store's checkpoint may be meant to lie beside this one, unless they share a path.
        let marks = present.iter().filter_map(|(path, it)| Some((path, it.mark.as_ref()?)));
        let replaced =
            marks.filter(|(path, mark)| mark.store == self.store || self.files.contains_key(*path));
        let replaced: BTreeSet<_> = replaced.map(|(_, mark)| mark.save.as_str()).collect();
        let mut going = Vec::new();
        for (path, it) in present {
            let is_below = folders_of(path).any(|above| self.wanted.contains_key(above));
            let is_in_the_way = is_below || folders.contains(path);
            let place = match self.files.contains_key(path) {
                _ if is_in_the_way || self.wanted.contains_key(path) => PathRole::Wanted,
                true => PathRole::Others,
                false => PathRole::Free,
            };
            let origin = match &it.mark {
                Some(mark) if !replaced.contains(&*mark.save) => FileOrigin::LikeAnother,
                Some(mark) if mark.stamp == stamp(&it.found) && mark.save == self.save => {
                    FileOrigin::This
                }
                Some(mark) if mark.stamp == stamp(&it.found) => FileOrigin::Earlier,
                // Another rank may have gone on from its file.
                Some(mark) if mark.save == self.save && place != PathRole::Wanted => {
                    FileOrigin::This
                }
                Some(_) if self.compare(path, it) == FileOrigin::Unknown => FileOrigin::Changed,
                _ => self.compare(path, it),
            };
            let is_removable =
                it.found.is_file() || (it.found.is_symlink() && self.wanted.contains_key(path));
            let why = match fate(place, origin, self.overwrite && !is_below) {
                Fate::Stays => continue,
                Fate::Goes if is_removable => {
                    going.push(path.clone());
                    continue;
                }
                _ if is_below || !is_removable => {
                    "is in the way; move it, or choose another folder".to_owned()
                }
                _ => format!(
                    "{}; choose an empty folder, move that file, or give it up with {}",
                    match place {
                        PathRole::Wanted => "would be replaced, and may be your own",
                        _ => "seems to be of another checkpoint, and would make a mix",
                    },
                    option("overwrite").on()
                ),
            };
            return Err(self.refusal(path, &why));
        }
        let is_emptied =
            |path: &str| going.iter().any(|file| folders_of(file).any(|up| up == path));
        let is_a_folder =
            |path: &str| self.folder.join(path).symlink_metadata().is_ok_and(|it| it.is_dir());
        match self.wanted.keys().find(|path| is_a_folder(path) && !is_emptied(path)) {
            Some(path) => Err(self.refusal(path, "is a folder; move it, or choose another folder")),
            None => Ok(going),
        }
    }

    /// Tells a file by its bytes.
    fn compare(&mut self, path: &str, it: &ExistingFile) -> FileOrigin {
        let whole = self.folder.join(path);
        let is =
            |file: &FileSum| it.found.is_file() && has_blake3(&whole, file.size, file.blake3.0);
        *self.compared.entry((path.to_owned(), stamp(&it.found))).or_insert_with(|| {
            if self.files.get(path).is_some_and(is) {
                return FileOrigin::This;
            }
            let others = self.others.get(path).into_iter().flatten();
            let mut alike = others.filter(|file| it.found.is_file() && file.size == it.found.len());
            // Summed once at most, however many files it is compared with.
            let sum =
                LazyCell::new(|| checksum::sum(&fs::File::open(&whole).ok()?, it.found.len()).ok());
            match alike.any(|file| *sum == Some(file.blake3.0)) {
                true => FileOrigin::LikeAnother,
                false => FileOrigin::Unknown,
            }
        })
    }

    fn refusal(&self, path: &str, why: &str) -> Error {
        let (name, folder) = (&self.name, self.folder.display());
        conflict::taken(format_args!("cannot write checkpoint {name} to {folder}: {path} {why}"))
    }

    /// Gives a downloaded file its mark and its permissions.
    fn finish(&self, file: &Path, path: &str, mode: u32) -> io::Result<()> {
        let found = file.metadata()?;
        let mark = FileMark {
            store: self.store.clone(),
            save: self.save.clone(),
            path: digest(&[path]),
            stamp: stamp(&found),
        };
        let line = checkpoint::seal(&mark);
        let _ =
            rustix::fs::setxattr(file, ATTRIBUTE, line.as_bytes(), rustix::fs::XattrFlags::empty());
        if found.mode() & 0o777 & !mode == 0 {
            return Ok(());
        }
        match fs::set_permissions(file, Permissions::from_mode(found.mode() & mode)) {
            // Some mounts have no permissions to set.
            Err(error) if matches!(error.kind(), Unsupported | PermissionDenied) => Ok(()),
            set => set,
        }
    }
}

fn stamp(found: &Metadata) -> String {
    digest(&[&format!("{} {} {}", found.len(), found.mtime(), found.mtime_nsec())])
}

/// What the newest checkpoints in the store, other than `attempt`, have under these paths.
async fn files_of_others(
    context: &StoreContext,
    attempt: Attempt<'_>,
    paths: BTreeSet<&str>,
) -> Result<BTreeMap<String, Vec<FileSum>>> {
    let mut others = BTreeMap::<_, Vec<_>>::new();
    if paths.is_empty() {
        return Ok(others);
    }
    let scan = context.scan().await?;
    let mut commits = scan.committed();
    commits.retain(|(name, _)| *name != attempt.name);
    for (_, commit) in commits.split_off(commits.len().saturating_sub(MAX_COMPARED)) {
        let record =
            scan::unless_damaged(scan::record(&context.store, &commit.key, commit.size).await)?;
        let files = record.into_iter().flat_map(|it| it.files);
        for file in files.filter(|it| paths.contains(&*it.path)) {
            others.entry(file.path.clone()).or_default().push(file);
        }
    }
    Ok(others)
}
