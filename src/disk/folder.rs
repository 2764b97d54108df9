//! The names in a cache folder. Nothing else in it is ever touched.

use std::{
    ffi::OsStr,
    fmt,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::{Engine, files};
use crate::{
    Error, ErrorKind, Result,
    format::stored::bundle::is_id,
    message::spelling::option,
    policy::eviction::Disk,
    source::local_path,
    sys::{
        files::{create_private_dir, private},
        mounts,
    },
};

/// An empty file: it appears in one step, and has no content to damage. Its name holds the version.
const MARKER: &str = "tailcut-cache.v1";
const ANY_MARKER: &str = "tailcut-cache.v";
const CLAIMS: &str = "claims.lock";
/// The dataset of the local values. No store's name hashes to this.
pub(super) const VALUES: u64 = 0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
pub(super) enum Kind {
    Segment,
    Table,
    Manifest,
    /// A manifest that is being written.
    Draft,
}

const KINDS: [Kind; 4] = [Kind::Segment, Kind::Table, Kind::Manifest, Kind::Draft];

/// A file under `data/`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
#[display("{dataset:016x}-{id:016x}.{kind}")]
pub(super) struct Name {
    pub dataset: u64,
    pub kind: Kind,
    pub id: u64,
}

impl Name {
    pub fn segment(dataset: u64, id: u64) -> Self {
        Self { dataset, kind: Kind::Segment, id }
    }

    fn parse(text: &str) -> Option<Self> {
        let (numbers, ending) = text.split_once('.')?;
        let (dataset, id) = numbers.split_once('-')?;
        let name = Self {
            dataset: u64::from_str_radix(dataset, 16).ok()?,
            kind: KINDS.into_iter().find(|kind| kind.to_string() == ending)?,
            id: u64::from_str_radix(id, 16).ok()?,
        };
        (name.to_string() == text).then_some(name)
    }
}

#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    /// The one asked for, which a new folder gets.
    engine: Option<Engine>,
}

impl Folder {
    /// Makes `path` a cache folder if it is new or empty, and refuses one that is someone else's.
    pub fn open(path: &Path, engine: Option<Engine>) -> Result<Self> {
        let shown = path.display();
        let failed = |error: io::Error| cannot_use(path, &error);
        let path = check_path(path, engine)?;
        create_private_dir(&path).map_err(failed)?;
        let path = path.canonicalize().map_err(failed)?;
        if let Some(kind) = mounts::network_kind(path.metadata().map_err(failed)?.dev()) {
            return Err(unusable(format_args!(
                "the cache folder {shown} is on a network file system ({kind}), which nodes cannot share safely; choose a folder on a local disk"
            )));
        }
        let marker = path.join(MARKER);
        if !is_marked(&path)? {
            private().create(true).open(&marker).map_err(failed)?;
        }
        check_user(&path, marker.metadata().map_err(failed)?.uid())?;
        let folder = Self { path, engine };
        match (folder.engine_in_use(), engine) {
            (Some(found), Some(asked)) if found != asked => Err(Error::invalid(format_args!(
                "the cache folder {shown} uses the {found} engine, not {asked}; leave out {}, or choose another folder",
                option("engine")
            ))),
            _ => folder.engine().check_built().map(|()| folder),
        }
    }

    /// Whether `path` is a cache folder already, or what is left of one. It is not changed.
    pub fn exists(path: &Path, engine: Option<Engine>) -> Result<bool> {
        let path = check_path(path, engine)?;
        Ok(path.exists()
            && (is_marked(&path)?
                || ["data", "bundles"].iter().any(|name| path.join(name).exists())))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn engine(&self) -> Engine {
        self.engine_in_use().or(self.engine).unwrap_or_default()
    }

    fn engine_in_use(&self) -> Option<Engine> {
        let exists = |path: PathBuf| path.is_dir() || path.with_extension("old").is_dir();
        [Engine::Sled, Engine::RocksDb].into_iter().find(|&engine| exists(self.catalogue(engine)))
    }

    pub fn catalogue(&self, engine: Engine) -> PathBuf {
        self.path.join(format!("catalogue-{engine}"))
    }

    pub fn data(&self) -> PathBuf {
        self.path.join("data")
    }

    pub fn bundles(&self) -> PathBuf {
        self.path.join("bundles")
    }

    pub fn marker(&self) -> PathBuf {
        self.path.join(MARKER)
    }

    pub fn lock(&self) -> PathBuf {
        self.path.join("owner.lock")
    }

    pub fn file(&self, name: Name) -> PathBuf {
        self.path.join(format!("data/{name}"))
    }

    pub fn list(&self) -> io::Result<Vec<Name>> {
        let entries = fs::read_dir(self.data())?.flatten();
        Ok(entries.filter_map(|entry| Name::parse(entry.file_name().to_str()?)).collect())
    }

    /// Deletes all that tailcut made, and the folder if that leaves it empty. Bundles are the
    /// caller's to delete, and the marker stays with any that are left.
    pub fn remove(&self) {
        let files = self.list().unwrap_or_default().into_iter().map(|name| self.file(name));
        let _ = fs::remove_dir_all(self.catalogue(self.engine()));
        let has_no_bundles = fs::remove_dir(self.bundles()).is_ok() || !self.bundles().exists();
        let marker = has_no_bundles.then(|| self.marker());
        for file in files.chain([self.lock(), self.path.join(CLAIMS)]).chain(marker) {
            let _ = fs::remove_file(file);
        }
        let _ = fs::remove_dir(self.data()).and_then(|()| fs::remove_dir(&self.path));
    }

    pub fn open_claims(&self) -> io::Result<File> {
        private().create(true).open(self.path.join(CLAIMS))
    }

    /// Calls `using` with a path to the socket that is short enough, however long the folder's is.
    pub fn with_socket<T>(&self, using: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        const SOCKET: &str = "owner.socket";
        let path = self.path.join(SOCKET);
        if path.as_os_str().len() < 100 || !cfg!(target_os = "linux") {
            return using(&path);
        }
        let folder = File::open(&self.path)?;
        using(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())))
    }

    pub fn disk(&self) -> io::Result<Disk> {
        files::disk(&self.path)
    }

    pub fn error(&self, cause: &dyn fmt::Display) -> Error {
        unusable(format_args!("cannot write to the cache folder {}: {cause}", self.path.display()))
    }
}

fn check_path(path: &Path, engine: Option<Engine>) -> Result<PathBuf> {
    engine.map_or(Ok(()), Engine::check_built)?;
    let path = local_path(path)?;
    if path.as_os_str().is_empty() || path.metadata().is_ok_and(|found| !found.is_dir()) {
        return Err(Error::invalid(format_args!(
            "the cache folder \"{}\" is not a folder; choose another",
            path.display()
        )));
    }
    Ok(path)
}

/// Whether the folder has its marker. One that has none must hold nothing of anyone else's.
fn is_marked(path: &Path) -> Result<bool> {
    let shown = path.display();
    let entries = fs::read_dir(path).or_else(|error| {
        path.metadata().map_or(Ok(()), |found| check_user(path, found.uid()))?;
        Err(cannot_use(path, &error))
    });
    let names = entries?.flatten().map(|entry| entry.file_name());
    let names: Vec<_> =
        names.filter(|name| name != "lost+found" && name != MARKER).take(64).collect();
    // The marker is made first, so it is there by now unless the folder is being deleted.
    if path.join(MARKER).exists() {
        return Ok(true);
    }
    if names.iter().any(|name| name.to_string_lossy().starts_with(ANY_MARKER)) {
        return Err(Error::invalid(format_args!(
            "the cache folder {shown} was made by a newer tailcut; upgrade, or choose another folder"
        )));
    }
    match names.iter().find(|name| !is_left_over(path, name)) {
        Some(other) => Err(Error::invalid(format_args!(
            "{shown} holds files that tailcut did not make, such as {}; choose a new or empty cache folder",
            other.display()
        ))),
        None => Ok(false),
    }
}

pub(super) fn unusable(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Io, message)
}

fn cannot_use(path: &Path, cause: &io::Error) -> Error {
    unusable(format_args!("cannot use the cache folder {}: {cause}", path.display()))
}

/// Whether tailcut made this. A folder that is deleted while in use may keep or regain such files
/// without its marker.
fn is_left_over(folder: &Path, name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    let catalogue = name.trim_end_matches(".old").trim_end_matches(".new");
    let holds_only = |ours: fn(&str) -> bool| match fs::read_dir(folder.join(&*name)) {
        Ok(entries) => entries.flatten().all(|entry| ours(&entry.file_name().to_string_lossy())),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    match &*name {
        "data" => holds_only(|name| Name::parse(name).is_some()),
        "bundles" => holds_only(|name| name.split('.').next().is_some_and(is_id)),
        "owner.lock" | "owner.socket" | CLAIMS => true,
        _ => ["catalogue-sled", "catalogue-rocksdb"].contains(&catalogue),
    }
}

fn check_user(path: &Path, user: u32) -> Result<()> {
    if user == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "the cache folder {} belongs to another user (uid {user}); give each user a cache folder of their own",
        path.display()
    )))
}
