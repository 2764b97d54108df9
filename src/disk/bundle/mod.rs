//! Folders of ordinary files in the cache folder: staged checkpoints, and copies that were fetched.
//!
//! A bundle is charged against the capacity and evicted whole. A handle pins it, and a staged one
//! is never evicted. Every call here may block.

mod account;
mod clearing;
mod dir;

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

pub(crate) use self::clearing::clear;
use self::dir::NEW;
pub(super) use self::{
    account::{Account, DISK_MARGIN},
    dir::{BundleDir, LARGEST},
};
use super::{
    DiskTier,
    files::BLOCK,
    folder::unusable,
    protocol::{Reply, Request},
};
use crate::{
    Error, Result,
    format::stored::bundle::{
        FILES, is_id,
        mark::{KEPT, PARTIAL, REMOVED, STAGED},
    },
    policy::eviction::{self, Room},
    sys::{FolderLock, files::sync, may_block, removal},
};

/// For the marks, and for the rounding of a file or two that are yet to be made.
const OVERHEAD: u64 = 4 * BLOCK;

/// Pins a bundle until it is dropped.
pub(crate) struct Bundle {
    pub tier: Arc<DiskTier>,
    dir: BundleDir,
    pin: FolderLock,
    /// Whether this handle counts for which bundle was used least recently.
    is_a_use: bool,
}

impl DiskTier {
    /// Makes an empty, staged bundle that outlasts a power cut.
    pub fn stage(self: &Arc<Self>, id: &str) -> Result<Bundle> {
        let made = self.make_bundle(id, |dir| dir.mark(STAGED)?.sync_all().and(sync(&dir.0)))?;
        let bundle = made.ok_or_else(|| {
            unusable(format_args!("{} holds {id} already", self.folder.bundles().display()))
        })?;
        for path in [&self.folder.bundles(), &self.folder.marker(), self.path()] {
            if let Err(error) = sync(path) {
                let _ = bundle.remove();
                return Err(self.folder.error(&error));
            }
        }
        // The cache folder may be new too. Those above it need not be ours to open.
        self.rooted.call_once(|| self.path().ancestors().skip(1).for_each(|above| _ = sync(above)));
        Ok(bundle)
    }

    /// Pins a bundle, if it exists.
    pub fn bundle(self: &Arc<Self>, id: &str) -> Result<Option<Bundle>> {
        Ok(self.peek_at_bundle(id)?.map(Bundle::used))
    }

    /// The same, without putting off its eviction.
    pub fn peek_at_bundle(self: &Arc<Self>, id: &str) -> Result<Option<Bundle>> {
        let dir = self.dir(id)?;
        let pin = dir.pin().map_err(|error| self.folder.error(&error))?;
        let bundle = pin.map(|pin| Bundle { tier: self.clone(), dir, pin, is_a_use: false });
        Ok(bundle.filter(|bundle| !bundle.dir.has(REMOVED)))
    }

    /// Pins a bundle, which is made if need be. A new one goes with its last handle, unless it is
    /// [released](Bundle::release) first.
    pub fn bundle_to_fill(self: &Arc<Self>, id: &str, name: &str) -> Result<Bundle> {
        // Others may be making it, or evicting it, at the same moment.
        for _ in 0..16 {
            if let Some(bundle) = self.bundle(id)? {
                if !bundle.dir.is_a_bundle() {
                    bundle.set_name(name)?;
                }
                return Ok(bundle);
            }
            let prepare = |dir: &BundleDir| dir.mark(PARTIAL).and_then(|_| dir.set_name(name));
            if let Some(bundle) = self.make_bundle(id, prepare)? {
                return Ok(bundle);
            }
        }
        Err(self.folder.error(&format_args!("{id} can be neither made nor opened")))
    }

    /// The ids that start with `prefix`, in order. This needs no owner.
    pub fn bundles(&self, prefix: &str) -> Result<Vec<String>> {
        let mut ids = BundleDir::ids(&self.folder).map_err(|error| {
            Error::io(format_args!("cannot list {}", self.folder.bundles().display()), &error)
        })?;
        ids.retain(|id| id.starts_with(prefix) && !BundleDir::of(&self.folder, id).has(REMOVED));
        Ok(ids)
    }

    /// Evicts the bundles of this name, or all, and returns the bytes freed; `None` if there are
    /// no such. Those that are staged or pinned stay, with a warning.
    pub fn evict_bundles(&self, name: Option<&str>) -> Result<Option<u64>> {
        let mut freed = None;
        for id in self.bundles("")? {
            let dir = BundleDir::of(&self.folder, &id);
            let own = dir.name();
            if name.is_some_and(|name| name != own) {
                continue;
            }
            let (bytes, freed) = (dir.weigh().footprint, freed.get_or_insert(0));
            if evict_with_retries(&dir) {
                *freed += bytes.saturating_sub(dir.weigh().footprint);
            } else if dir.is_staged() {
                tracing::warn!(
                    "{own} stays, as it is not in its store yet; \"tailcut checkpoint flush\" uploads it"
                );
            } else if dir.0.exists() {
                tracing::warn!("{own} stays, as a process is using it");
            }
        }
        Ok(freed)
    }

    /// `None` if the id is taken. The folder gets its name only when it is marked and pinned.
    fn make_bundle(
        self: &Arc<Self>,
        id: &str,
        prepare: impl FnOnce(&BundleDir) -> io::Result<()>,
    ) -> Result<Option<Bundle>> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let dir = self.dir(id)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let serial = MADE.fetch_add(1, Ordering::Relaxed);
        let new = BundleDir(
            dir.0.with_extension(format!("{now:x}-{}-{serial}-{NEW}", std::process::id())),
        );
        let make = || {
            let create = |path: &Path| DirBuilder::new().mode(0o700).create(path);
            match create(&self.folder.bundles()) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => create(&new.0)?,
            }
            let pin = new.pin()?.ok_or(io::ErrorKind::NotFound)?;
            prepare(&new)?;
            fs::rename(&new.0, &dir.0).map(|()| pin)
        };
        match make().inspect_err(|_| clear(&new.0)) {
            Ok(pin) => Ok(Some(Bundle { tier: self.clone(), dir, pin, is_a_use: false }.used())),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTEMPTY | libc::EEXIST)) => {
                Ok(None)
            }
            Err(error) => Err(self.folder.error(&error)),
        }
    }

    fn dir(&self, id: &str) -> Result<BundleDir> {
        match is_id(id) {
            true => Ok(BundleDir::of(&self.folder, id)),
            false => Err(Error::invalid(format_args!("\"{id}\" is not the id of a bundle"))),
        }
    }
}

impl Bundle {
    /// What it may hold is in [`crate::format::stored::bundle`].
    pub fn path(&self) -> &Path {
        &self.dir.0
    }

    pub fn name(&self) -> String {
        self.dir.name()
    }

    /// Deletes one of the files that its record names, and says whether it did.
    pub fn remove_file(&self, path: &str) -> bool {
        removal::remove(self.path(), Path::new(FILES).join(path)).unwrap_or(false)
    }

    /// What `status` shows and `evict` takes, in place of the id.
    pub fn set_name(&self, name: &str) -> Result<()> {
        self.dir.set_name(name).map_err(self.error())
    }

    /// Sets its charge to what files of `total_bytes` in all take, up or down, and evicts for that.
    /// Nothing is evicted unless the answer is [`Room::Granted`]. If the owner is silent, a staged
    /// bundle goes by the disk's free space, and for any other that is an error.
    pub fn reserve(&self, total_bytes: u64) -> Result<Room> {
        let weight = self.dir.weigh();
        let bytes =
            weight.footprint + total_bytes.min(LARGEST).saturating_sub(weight.content) + OVERHEAD;
        if bytes > LARGEST || total_bytes > LARGEST {
            return Ok(Room::Never);
        }
        let request = Request::Reserve { id: self.dir.id(), bytes, written: weight.written };
        match self.tier.owner.call(request) {
            Ok(Reply::Room(room)) => Ok(room),
            _ if self.is_staged() => {
                self.reserve_alone(bytes, weight.written).map_err(self.error())
            }
            other => Err(other?.into_error()),
        }
    }

    fn reserve_alone(&self, bytes: u64, written: u64) -> io::Result<Room> {
        let (folder, mut room) = (&self.tier.folder, Room::Granted);
        let short =
            (bytes.saturating_sub(written) + DISK_MARGIN).saturating_sub(folder.disk()?.available);
        if short > 0 && self.dir.charge().is_none_or(|charge| charge < bytes) {
            let staged = Account::open(folder.clone()).staged_besides(&self.dir.id());
            room = eviction::make_way::<()>(&[], short, staged).0;
        }
        if room == Room::Granted {
            self.dir.set_charge(bytes)?;
        }
        Ok(room)
    }

    pub fn is_staged(&self) -> bool {
        self.dir.is_staged()
    }

    /// Whether it was made to be filled, and has not been released.
    pub fn is_partial(&self) -> bool {
        self.dir.has(PARTIAL)
    }

    /// Makes it an ordinary copy, which is charged for what it holds and may be evicted.
    pub fn release(&self) -> Result<()> {
        // Without a valid charge it is weighed, so a full disk need not stop this.
        let own_record = if self.dir.charge().is_some() { 0 } else { BLOCK };
        let _ = self.dir.set_charge(self.dir.weigh().footprint + own_record);
        let unmarked = self.dir.unmark(STAGED).and_then(|()| self.dir.unmark(PARTIAL));
        unmarked.map_err(self.error())
    }

    /// Keeps it from being evicted for room during this time, with or without a handle.
    pub fn keep_for(&self, time: Duration) -> Result<()> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        let until = SystemTime::now() + time.min(CENTURY);
        let keep = |mark: File| mark.set_modified(until.max(mark.metadata()?.modified()?));
        self.dir.mark(KEPT).and_then(keep).map_err(self.error())
    }

    /// Deletes it: now, or when its last handle is dropped. Nobody finds it after this.
    pub fn remove(self) -> Result<()> {
        // In one step, so that a kill leaves it either staged or on its way out.
        let marked = fs::rename(self.path().join(STAGED), self.path().join(REMOVED))
            .or_else(|_| self.dir.mark(REMOVED).and_then(|_| self.dir.unmark(STAGED)));
        self.pin.unlock();
        match marked {
            _ if evict_with_retries(&self.dir) || !self.path().exists() => Ok(()),
            marked => marked.map_err(self.error()),
        }
    }

    /// Evicts it now, unless somebody has asked for it to stay.
    pub fn evict_if_unused(self) {
        self.pin.unlock();
        let _ = !self.dir.is_kept() && self.dir.evict();
    }

    fn used(mut self) -> Self {
        self.pin.touch();
        self.is_a_use = true;
        self
    }

    fn error(&self) -> impl Fn(io::Error) -> Error {
        |cause| self.tier.folder.error(&cause)
    }
}

impl Drop for Bundle {
    fn drop(&mut self) {
        may_block(|| {
            if self.is_a_use {
                self.pin.touch();
            }
            self.pin.unlock();
            let _ = !self.pin.is_inherited() && self.dir.is_worthless() && self.dir.evict();
        });
    }
}

/// Whoever looks whether a bundle is pinned locks it for a moment, which must not pass for a pin.
fn evict_with_retries(dir: &BundleDir) -> bool {
    [0, 1, 4].into_iter().any(|pause| {
        std::thread::sleep(Duration::from_millis(pause));
        dir.evict()
    })
}
