//! Settles who writes, uploads or deletes a slot.
//!
//! A claim is a POSIX lock, which ends with its process and is not inherited by forked workers.
//! Such a lock does not hold within a process, and closing any descriptor of the file drops it, so
//! this process keeps a list of its own claims and never opens a file on that list.
//!
//! Nor need it hold between nodes that share a staging folder. There, whoever keeps a claim writes
//! its node into the file, and touches that for as long as it lives.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::{fs::FlockOperation, io::Errno};

use super::area::{self, StagingSlot};
use crate::{format::stored::bundle::CLAIM, sys::Lock};

/// A writer that made its slot this long ago, and has not claimed it, never will.
const UNCLAIMED: Duration = Duration::from_secs(60);
/// Where locks do not work, only age tells a dead writer from a live one.
const UNLOCKABLE: Duration = Duration::from_secs(86_400);
const BEAT: Duration = Duration::from_secs(2);
/// Another node's claim lapses after this silence. Two that upload one part do each other no harm.
const LAPSED: Duration = Duration::from_secs(15);
/// After this one, its draft is deleted.
const DEAD: Duration = Duration::from_secs(600);

/// With the process, since a forked child gets a copy.
static HELD: Mutex<BTreeSet<(u32, PathBuf)>> = Mutex::new(BTreeSet::new());

pub(super) struct Claim {
    /// Dropping the sender ends the thread.
    heartbeat: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    file: Arc<File>,
    locks_work: bool,
    /// After `file`, so that the file is closed by the time that it leaves the list.
    listed: Listed,
}

struct Listed((u32, PathBuf));

impl Claim {
    /// For a moment. `None` while another has it.
    pub fn take(slot: &StagingSlot) -> io::Result<Option<Self>> {
        let entry = (std::process::id(), slot.path().canonicalize()?);
        if !HELD.locked().insert(entry.clone()) {
            return Ok(None);
        }
        let (listed, mut options) = (Listed(entry), File::options());
        let file = options
            .read(true)
            .write(true)
            .create(true)
            .mode(0o600)
            .open(slot.path().join(CLAIM))?;
        let locks_work =
            match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
                locked => locked.is_ok(),
            };
        let mut holder = [0; 8];
        let is_anothers = file.read_exact_at(&mut holder, 0).is_ok()
            && node_of(slot).is_some_and(|node| node.as_bytes() != holder)
            && slot.age(CLAIM) < LAPSED;
        Ok((!is_anothers).then(|| Self {
            heartbeat: None,
            file: Arc::new(file),
            locks_work,
            listed,
        }))
    }

    /// The same, for as long as a draft or an upload takes.
    pub fn take_for_long(slot: &StagingSlot) -> io::Result<Option<Self>> {
        let Some(mut claim) = Self::take(slot)? else { return Ok(None) };
        if let Some(node) = node_of(slot) {
            let (file, (alive, ended)) = (claim.file.clone(), mpsc::channel());
            let beat = move || {
                let _ = file.write_all_at(node.as_bytes(), 0).and_then(|()| file.sync_data());
                while ended.recv_timeout(BEAT) == Err(mpsc::RecvTimeoutError::Timeout) {
                    let _ = area::touch(&file);
                }
                let _ = file.set_len(0);
            };
            let thread = thread::Builder::new().name("tailcut-claim".into()).spawn(beat)?;
            claim.heartbeat = Some((alive, thread));
        }
        Ok(Some(claim))
    }

    /// Whether holding this shows that the slot's writer is gone, and not merely slow to start.
    /// `has_begun` is whether the writer has had the claim.
    pub fn outlives_the_writer(&self, slot: &StagingSlot, has_begun: bool) -> bool {
        match (self.locks_work, slot.is_of_this_node()) {
            (false, _) => slot.age(CLAIM) > UNLOCKABLE,
            (true, false) => slot.age(CLAIM) > DEAD,
            (true, true) => has_begun || slot.age(CLAIM) > UNCLAIMED,
        }
    }
}

/// This node, if the slot is in a folder that others may share.
fn node_of(slot: &StagingSlot) -> Option<String> {
    let StagingSlot::Folder(path, _) = slot else { return None };
    path.parent().map(area::node)
}

impl Drop for Claim {
    fn drop(&mut self) {
        match self.heartbeat.take() {
            Some((alive, thread)) if self.listed.0.0 == std::process::id() => {
                drop(alive);
                let _ = thread.join();
            }
            // A forked child does not have the thread.
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        HELD.locked().remove(&self.0);
    }
}
