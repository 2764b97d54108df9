//! Where parts are staged: in the cache folder, within its capacity, or in a folder of the user's.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    Error, Result,
    tier::{Bundle, FolderLock, Room, Tier},
};

/// How the id of every slot starts.
pub(super) const SLOT: &str = "checkpoint-";
/// What a staging folder leaves free on its disk for everything else.
const SPARE: u64 = 64 << 20;

#[derive(Clone)]
pub(super) enum Area {
    Cache(Arc<Tier>),
    Folder(PathBuf),
    /// The user wants no disk used.
    Nowhere,
    /// Saving fails with this. Loading needs no area.
    Broken(Error),
}

/// The folder of one part, which stays while this is held.
pub(super) enum Slot {
    Cache(Bundle),
    /// With a shared lock on it, where locks work.
    Folder(PathBuf, Option<FolderLock>),
}

impl Area {
    /// `None` if there is nowhere to stage. `name` is for `tailcut status`.
    pub fn create(&self, id: &str, name: &str) -> Result<Option<Slot>> {
        let root = match self {
            Self::Cache(tier) => {
                let bundle = tier.stage(id)?;
                let _ = bundle.set_name(name);
                return Ok(Some(Slot::Cache(bundle)));
            }
            Self::Nowhere => return Ok(None),
            Self::Broken(error) => return Err(error.clone()),
            Self::Folder(root) => root,
        };
        let path = root.join(id);
        make_folder(&path)
            .and_then(|()| sync_folder(root))
            // Those above it may be new too, but need not be ours to open.
            .map(|()| root.ancestors().skip(1).for_each(|above| drop(sync_folder(above))))
            .and_then(|()| pin(path.clone()))
            .map(Some)
            .map_err(|error| Error::io(format_args!("cannot make {}", path.display()), &error))
    }

    pub fn open(&self, id: &str) -> Result<Option<Slot>> {
        match self {
            Self::Cache(tier) => Ok(tier.peek_at_bundle(id)?.map(Slot::Cache)),
            Self::Nowhere | Self::Broken(_) => Ok(None),
            Self::Folder(root) => match pin(root.join(id)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                found => found.map(Some).map_err(|error| unreadable(&root.join(id), &error)),
            },
        }
    }

    /// The ids that start with `prefix`, in order.
    pub fn ids(&self, prefix: &str) -> Result<Vec<String>> {
        let mut ids = match self {
            Self::Cache(tier) => tier.bundles(prefix)?,
            Self::Nowhere | Self::Broken(_) => Vec::new(),
            Self::Folder(root) => match fs::read_dir(root) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
                entries => (entries.map_err(|error| unreadable(root, &error))?.flatten())
                    .filter_map(|entry| entry.file_name().into_string().ok())
                    .collect(),
            },
        };
        // A staging folder may hold the user's own `checkpoint-500`.
        ids.retain(|id| id.starts_with(prefix) && order_of(id).is_some());
        ids.sort_unstable();
        Ok(ids)
    }
}

impl Slot {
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
        let disk = rustix::fs::statvfs(path).map_err(|error| unreadable(path, &error.into()))?;
        let (free, all) = (
            disk.f_bavail.saturating_mul(disk.f_frsize),
            disk.f_blocks.saturating_mul(disk.f_frsize),
        );
        let fits = total.saturating_sub(written).saturating_add(SPARE.min(all / 20)) <= free;
        // Some file systems do not count their blocks.
        Ok(if fits || all == 0 { Room::Granted } else { Room::Later })
    }

    /// Its part is in the store, so it may be evicted.
    pub fn release(&self) -> Result<()> {
        match self {
            Self::Cache(bundle) if bundle.is_staged() => bundle.release(),
            _ => Ok(()),
        }
    }

    /// Deletes it, unless someone is reading it. `first` is the file that makes it count.
    pub fn remove(self, first: &str) {
        match self {
            Self::Cache(bundle) => drop(bundle.remove()),
            Self::Folder(path, pin) => {
                drop(pin);
                if let Ok(Some(_)) | Err(_) = &FolderLock::exclusive(&path) {
                    let _ = fs::remove_file(path.join(first));
                    let _ = fs::remove_dir_all(path);
                }
            }
        }
    }
}

/// How the ids of one store's slots start.
pub(super) fn prefix(url: &str) -> String {
    format!("{SLOT}{}-", &blake3::hash(url.as_bytes()).to_hex()[..16])
}

/// Ids sort in the order of saving.
pub(super) fn id(prefix: &str, order: u64, writer: &str) -> String {
    format!("{prefix}{order:016x}-{writer}")
}

pub(super) fn order_of(id: &str) -> Option<u64> {
    let numbers: Vec<_> = id.strip_prefix(SLOT)?.split('-').collect();
    let number = |hex: &str| u64::from_str_radix(hex, 16).ok().filter(|_| hex.len() == 16);
    let [store, order, writer] = numbers[..] else { return None };
    number(store).and(number(writer)).and(number(order))
}

/// Only this user may look inside, as with samples.
pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub(super) fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn pin(path: PathBuf) -> io::Result<Slot> {
    path.metadata()?;
    match FolderLock::shared(&path) {
        // It is being deleted.
        Ok(None) => Err(io::ErrorKind::NotFound.into()),
        locked => Ok(Slot::Folder(path, locked.ok().flatten())),
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::io(format_args!("cannot read the staging folder {}", path.display()), error)
}
