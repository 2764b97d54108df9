//! Where parts are staged: in the cache folder, within its capacity, or in a folder of the user's.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

use super::threads::poll;
use crate::{
    Cache, Error, Result,
    disk::{Bundle, DiskTier, Room, clear, files::disk},
    download::boot,
    format::stored::{
        bundle::{CHECKPOINT, DISCARDED, SENT, is_id},
        checkpoint::{Head, digest},
    },
    message::spelling::option,
    source::local_path,
    sys::{
        FolderLock,
        files::{create_private_dir, sync},
        mounts::network_kind,
    },
};

/// What a staging folder leaves free on its disk for everything else.
const SPARE: u64 = 64 << 20;

#[derive(Clone)]
pub(crate) enum Area {
    Cache(Arc<DiskTier>),
    Folder(PathBuf),
    /// The user wants no disk used.
    Nowhere,
    /// Saving fails with this. Loading needs no area.
    Broken(Error),
}

/// The folder of one part, which stays while this is held.
pub(crate) enum StagingSlot {
    Cache(Bundle),
    /// With a shared lock on it, where locks work.
    Folder(PathBuf, Option<FolderLock>),
}

impl Area {
    pub fn of(cache: &Cache, staging_dir: Option<&Path>) -> Result<Self> {
        Ok(match (staging_dir, cache.tier()) {
            (Some(folder), _) => Self::Folder(check_folder(folder)?),
            (None, Ok(tier)) => Self::Cache(tier),
            (None, Err(_)) if cache.wants_no_disk() => Self::Nowhere,
            (None, Err(error)) => Self::Broken(Error::new(
                error.kind(),
                format_args!(
                    "checkpoints cannot be staged: {error}; mend that, or give a {}",
                    option("staging_dir")
                ),
            )),
        })
    }

    /// `None` if there is nowhere to stage. `name` is for `tailcut status`. Ids sort in the order
    /// of saving.
    pub fn create(&self, prefix: &str, head: &Head, name: &str) -> Result<Option<StagingSlot>> {
        let start = format!("{prefix}{:016x}-", head.order);
        let root = match self {
            Self::Cache(tier) => {
                let bundle = tier.stage(&format!("{start}{}", head.writer))?;
                let _ = bundle.set_name(name);
                return Ok(Some(StagingSlot::Cache(bundle)));
            }
            Self::Nowhere => return Ok(None),
            Self::Broken(error) => return Err(error.clone()),
            Self::Folder(root) => root,
        };
        let made = create_private_dir(root);
        let path = root.join(format!("{start}{}{}", &head.writer[..8], node(root)));
        made.and_then(|()| create_private_dir(&path))
            .and_then(|()| sync(root))
            // Those above it may be new too, but need not be ours to open.
            .map(|()| root.ancestors().skip(1).for_each(|above| drop(sync(above))))
            .and_then(|()| pin(path.clone()))
            .map(Some)
            .map_err(|error| Error::io(format_args!("cannot make {}", path.display()), &error))
    }

    pub fn open(&self, id: &str) -> Result<Option<StagingSlot>> {
        match self {
            Self::Cache(tier) => Ok(tier.peek_at_bundle(id)?.map(StagingSlot::Cache)),
            Self::Nowhere | Self::Broken(_) => Ok(None),
            Self::Folder(root) => match pin(root.join(id)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                found => found.map(Some).map_err(|error| unreadable_area(&root.join(id), &error)),
            },
        }
    }

    /// The folder that holds the slots, with whatever else tailcut keeps there.
    pub fn root(&self) -> Option<&Path> {
        match self {
            Self::Cache(tier) => Some(tier.path()),
            Self::Folder(root) => Some(root),
            Self::Nowhere | Self::Broken(_) => None,
        }
    }

    /// The ids that start with `prefix`, in order.
    pub fn ids(&self, prefix: &str) -> Result<Vec<String>> {
        let mut ids = match self {
            Self::Cache(tier) => tier.bundles(prefix)?,
            Self::Nowhere | Self::Broken(_) => Vec::new(),
            Self::Folder(root) => match fs::read_dir(root) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
                entries => (entries.map_err(|error| unreadable_area(root, &error))?.flatten())
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .filter_map(|entry| entry.file_name().into_string().ok())
                    .collect(),
            },
        };
        // A staging folder may hold the user's own `checkpoint-500`.
        ids.retain(|id| id.starts_with(prefix) && is_id(id));
        ids.sort_unstable();
        Ok(ids)
    }
}

impl StagingSlot {
    pub fn id(&self) -> String {
        self.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Cache(bundle) => bundle.path(),
            Self::Folder(path, _) => path,
        }
    }

    /// Asks for `total` bytes in all, of which `written` are on the disk.
    pub fn reserve(&self, total: u64, written: u64) -> Result<Room> {
        let path = match self {
            Self::Cache(bundle) => return bundle.reserve(total),
            Self::Folder(path, _) => path,
        };
        let disk = disk(path).map_err(|error| unreadable_area(path, &error))?;
        let needed = total.saturating_sub(written).saturating_add(SPARE.min(disk.total / 20));
        // Some file systems do not count their blocks.
        Ok(if needed <= disk.available || disk.total == 0 { Room::Granted } else { Room::Later })
    }

    /// Its part is in the store, so it may be evicted.
    pub fn release(&self) -> Result<()> {
        match self {
            Self::Cache(bundle) if bundle.is_staged() => bundle.release(),
            _ => Ok(()),
        }
    }

    /// Whether it was made where this process's locks are seen. Nodes that share a staging folder
    /// may not see each other's, and the cache folder is never shared.
    pub fn is_of_this_node(&self) -> bool {
        self.node().is_none_or(|node| self.id().ends_with(&node))
    }

    /// This node, if the slot is in a folder that others may share.
    pub fn node(&self) -> Option<String> {
        let Self::Folder(path, _) = self else { return None };
        path.parent().map(node)
    }

    /// How long ago a file in it, or else the slot itself, was written, by the file system's clock.
    pub fn age(&self, name: &str) -> Duration {
        let modified = |path: &Path| path.metadata().and_then(|found| found.modified());
        let Some(root) = self.path().parent() else { return Duration::ZERO };
        let now = File::open(root).and_then(|root| touch(&root)).and_then(|()| modified(root));
        let then = modified(&self.path().join(name)).or_else(|_| modified(self.path()));
        let age = then.map(|then| now.unwrap_or_else(|_| SystemTime::now()).duration_since(then));
        age.ok().and_then(Result::ok).unwrap_or_default()
    }

    /// Deletes it, unless someone is reading it.
    pub fn remove(self) {
        match self {
            Self::Cache(bundle) => drop(bundle.remove()),
            Self::Folder(path, pin) => {
                drop(pin);
                // Whoever looks through the slots pins each for a moment.
                let lock = || FolderLock::exclusive(&path).transpose();
                if let Some(_lock) = poll(20, Duration::from_millis(1), lock) {
                    retire(&path, SENT);
                    clear(&path);
                }
            }
        }
    }
}

/// Its absolute path, unless its mount cannot stage.
fn check_folder(given: &Path) -> Result<PathBuf> {
    let wrong = |cause: &dyn std::fmt::Display| {
        Error::invalid(format_args!("\"{}\" cannot be a staging folder: {cause}", given.display()))
    };
    let folder = std::path::absolute(local_path(given)?).map_err(|error| wrong(&error))?;
    let device =
        folder.ancestors().find_map(|above| above.metadata().ok()).map(|found| found.dev());
    match device.and_then(network_kind) {
        Some(mount) if mount.is_a_bucket() => Err(wrong(&format_args!(
            "it is on a mount of a bucket ({mount}), which is no safe place for the only copy; choose a folder on a disk"
        ))),
        Some(mount) => {
            tracing::warn!(
                "the staging folder {} is on a network file system ({mount}), so each save waits for that",
                folder.display()
            );
            Ok(folder)
        }
        None => Ok(folder),
    }
}

/// Makes a slot's record count for nothing but the names of its files.
pub(super) fn retire(slot: &Path, record: &str) {
    let _ = fs::rename(slot.join(record), slot.join(DISCARDED));
}

/// Eight hexadecimal digits that are the same for all who see each other's locks in this folder.
fn node(folder: &Path) -> String {
    let device = folder.metadata().map_or(0, |found| found.dev()).to_string();
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    digest(&[&host, &boot().unwrap_or_default(), &device])[..8].to_owned()
}

/// Sets a file's time to its file system's.
pub(super) fn touch(file: &File) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    Ok(rustix::fs::futimens(file, &Timestamps { last_access: now, last_modification: now })?)
}

/// How the ids of one store's slots start.
pub(super) fn prefix(url: &str) -> String {
    format!("{CHECKPOINT}{}-", &blake3::hash(url.as_bytes()).to_hex()[..16])
}

fn pin(path: PathBuf) -> io::Result<StagingSlot> {
    path.metadata()?;
    match FolderLock::shared(&path) {
        // It is being deleted.
        Ok(None) => Err(io::ErrorKind::NotFound.into()),
        locked => Ok(StagingSlot::Folder(path, locked.ok().flatten())),
    }
}

fn unreadable_area(path: &Path, error: &io::Error) -> Error {
    Error::io(format_args!("cannot read the staging folder {}", path.display()), error)
}

pub(super) fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::io(format_args!("cannot read {}", path.display()), error)
}

pub(super) fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::io(format_args!("cannot write to {}", path.display()), error)
}
