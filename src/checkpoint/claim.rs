//! Settles who writes, uploads or deletes a slot.
//!
//! A claim is a POSIX lock, which ends with its process and is not inherited by forked workers.
//! Such a lock does not hold within a process, and closing any descriptor of the file drops it, so
//! this process keeps a list of its own claims and never opens a file on that list.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use rustix::{fs::FlockOperation, io::Errno};

use crate::sync::Lock;

const FILE: &str = "claim";
/// A writer that made its slot this long ago, and has not claimed it, never will.
const UNCLAIMED: Duration = Duration::from_secs(60);
/// Where locks do not work, only age tells a dead writer from a live one.
const UNLOCKABLE: Duration = Duration::from_secs(86_400);

/// With the process, since a forked child gets a copy.
static HELD: Mutex<BTreeSet<(u32, PathBuf)>> = Mutex::new(BTreeSet::new());

pub(super) struct Claim {
    file: File,
    locks_work: bool,
    /// After `file`, so that the file is closed by the time that it leaves the list.
    _listed: Listed,
}

struct Listed((u32, PathBuf));

impl Claim {
    /// `None` while another has it.
    pub fn take(slot: &Path) -> io::Result<Option<Self>> {
        let entry = (std::process::id(), slot.canonicalize()?);
        if !HELD.locked().insert(entry.clone()) {
            return Ok(None);
        }
        let listed = Listed(entry);
        let file = File::options().append(true).create(true).mode(0o600).open(slot.join(FILE))?;
        Ok(match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => None,
            locked => Some(Self { file, locks_work: locked.is_ok(), _listed: listed }),
        })
    }

    /// Whether holding this shows that the slot's writer is gone, and not merely slow to start.
    /// `has_begun` is whether the writer has had the claim.
    pub fn outlives_the_writer(&self, has_begun: bool) -> bool {
        let Ok(found) = self.file.metadata() else { return false };
        let age = found.modified().ok().and_then(|at| at.elapsed().ok()).unwrap_or_default();
        if self.locks_work { has_begun || age > UNCLAIMED } else { age > UNLOCKABLE }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        HELD.locked().remove(&self.0);
    }
}
