//! Manifest files that users keep.

use std::{
    fmt,
    fs::File,
    hash::{BuildHasher, RandomState},
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;

use crate::{
    Error, ErrorKind, Result,
    format::{
        short,
        stored::manifest::{MAGIC, Manifest},
    },
    source::is_url,
    store::Uploader,
    sys::{
        files::{read_start, write_atomically},
        snapshot::load_file,
        unblock,
    },
};

/// Starts the names of drafts and parts. They are named like litter, so that no release takes them for
/// samples.
const OWN: &str = "._tailcut-";

pub(super) fn parse(name: &dyn fmt::Display, bytes: Bytes) -> Result<Manifest> {
    Manifest::parse(bytes).map_err(|error| Error::new(error.kind(), format_args!("{name} {error}")))
}

fn starts_like_a_manifest(path: &Path) -> std::io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    Ok(start == MAGIC)
}

/// `None` if the file is something else.
pub(crate) fn read_local(path: &Path) -> Result<Option<Manifest>> {
    let failed = |error| Error::io(format_args!("cannot read {}", path.display()), &error);
    if !starts_like_a_manifest(path).map_err(failed)? {
        return Ok(None);
    }
    parse(&path.display(), load_file(path).map_err(failed)?).map(Some)
}

/// A place that a manifest is written to. Call its methods on tailcut's runtime.
#[derive(Clone)]
pub(crate) enum ManifestFile {
    Local(PathBuf),
    /// With its key.
    Remote(Arc<Uploader>, String),
}

impl ManifestFile {
    /// A file of our own in the same folder, which only this one's writers have a use for.
    pub fn beside(&self, ending: &str) -> Self {
        let own = |name: &[u8]| format!("{OWN}{:016x}-{ending}", short(&blake3::hash(name)));
        match self {
            Self::Local(path) => Self::Local(
                path.with_file_name(own(path.file_name().unwrap_or_default().as_bytes())),
            ),
            Self::Remote(store, key) => Self::Remote(store.clone(), own(key.as_bytes())),
        }
    }

    /// Its first bytes, up to so many, if it is there.
    pub async fn start(&self, most: usize) -> Result<Option<Bytes>> {
        match self.clone() {
            Self::Local(path) => {
                unblock(move || read_start(&path, most as u64).map(Bytes::from)).await
            }
            Self::Remote(store, key) => match store.get(&key, Some(0..most as u64)).await {
                // It is shorter than that.
                Err(error) if error.kind() == ErrorKind::Changed => store.get(&key, None).await,
                start => start,
            },
        }
    }

    /// `None` unless a sound manifest can be read there.
    pub async fn read(&self) -> Option<Manifest> {
        match self.clone() {
            Self::Local(path) => unblock(move || read_local(&path)).await.ok()?.ok()?,
            Self::Remote(store, key) => Manifest::parse(store.get(&key, None).await.ok()??).ok(),
        }
    }

    /// Fails if it cannot take the manifest of the dataset at `root`, or if anything but a manifest
    /// is there.
    pub async fn check(&self, root: &str) -> Result<()> {
        match self.clone() {
            Self::Local(path) => unblock(move || check_local(&path)).await?,
            Self::Remote(..) if !root.is_empty() && !is_url(root) => Err(is_local(root)),
            Self::Remote(..) => match self.start(MAGIC.len()).await? {
                Some(start) if !start.is_empty() && start != MAGIC[..] => Err(is_no_manifest(self)),
                _ => Ok(()),
            },
        }
    }

    /// It [checks](Self::check) first, since another file may have come while the manifest was made.
    pub async fn write(&self, manifest: Manifest) -> Result<()> {
        self.check(&manifest.about().root).await?;
        self.overwrite(manifest).await
    }

    /// In one step, so that no job reads half of it. Only a file that was made
    /// [`beside`](Self::beside) another may be written unchecked.
    pub async fn overwrite(&self, manifest: Manifest) -> Result<()> {
        match self.clone() {
            Self::Local(path) => unblock(move || write_local(&manifest, &path)).await?,
            Self::Remote(store, key) => store.put(&key, manifest.bytes().clone()).await,
        }
    }

    /// For a file that was made [`beside`](Self::beside) another.
    pub async fn remove(&self) {
        match self.clone() {
            Self::Local(path) => drop(unblock(move || std::fs::remove_file(path)).await),
            Self::Remote(store, key) => drop(store.delete(&[key]).await),
        }
    }
}

impl fmt::Display for ManifestFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Remote(store, key) => write!(f, "{key} in {}", store.name()),
        }
    }
}

/// Whether a listed object is a manifest in the making, which is there only for a while.
pub(super) fn is_a_draft(key: &str) -> bool {
    key.rsplit('/').next().is_some_and(|name| name.starts_with(OWN))
}

fn is_local(root: &str) -> Error {
    Error::invalid(format_args!(
        "a manifest in a store may not describe the local folder {root}; write it to a file, or index the folder's URL"
    ))
}

fn is_no_manifest(file: impl fmt::Display) -> Error {
    Error::invalid(format_args!(
        "{file} exists and is not a manifest; remove it, or choose another name"
    ))
}

fn cannot_write(path: &Path, error: &std::io::Error) -> Error {
    Error::io(format_args!("cannot write {}", path.display()), error)
}

fn check_local(path: &Path) -> Result<()> {
    if let Ok(found) = path.symlink_metadata()
        && (!found.is_file()
            || (found.len() > 0
                && !starts_like_a_manifest(path).map_err(|it| cannot_write(path, &it))?))
    {
        return Err(is_no_manifest(path.display()));
    }
    Ok(())
}

fn write_local(manifest: &Manifest, path: &Path) -> Result<()> {
    // Processes of several nodes may write at once, and have one number.
    let draft = path.with_file_name(format!("{OWN}{:x}", RandomState::new().hash_one(path)));
    write_atomically(path, &draft, manifest.bytes()).map_err(|error| cannot_write(path, &error))
}
