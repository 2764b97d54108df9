//! Settles who writes, uploads or deletes a slot.
//!
//! A [`sys::Claim`] does not hold within a process, and closing any descriptor of the file drops it, so
//! this process keeps a list of its own claims and never opens a file on that list.
//!
//! Nor need it hold between nodes that share a staging folder. There, whoever keeps a claim writes
//! its node into the file, and touches that for as long as it lives.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::area::{self, StagingSlot};
use crate::{
    format::stored::bundle::CLAIM,
    sys::{self, Heartbeat, Lock, files::private},
};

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

pub(super) struct SlotClaim {
    heartbeat: Option<Heartbeat>,
    file: Arc<File>,
    lock: sys::Claim,
    /// After `file`, so that the file is closed by the time that it leaves the list.
    registered: Registered,
}

struct Registered((u32, PathBuf));

impl SlotClaim {
    /// For a moment. `None` while another has it.
    pub fn take(slot: &StagingSlot) -> io::Result<Option<Self>> {
        let entry = (std::process::id(), slot.path().canonicalize()?);
        if !HELD.locked().insert(entry.clone()) {
            return Ok(None);
        }
        let registered = Registered(entry);
        let file = Arc::new(private().create(true).open(slot.path().join(CLAIM))?);
        let Some(lock) = sys::Claim::take(&file, 0..0) else { return Ok(None) };
        let mut holder = [0; 8];
        let is_anothers = file.read_exact_at(&mut holder, 0).is_ok()
            && slot.node().is_some_and(|node| node.as_bytes() != holder)
            && slot.age(CLAIM) < LAPSED;
        Ok((!is_anothers).then(|| Self { heartbeat: None, file, lock, registered }))
    }

    /// The same, for as long as a draft or an upload takes.
    pub fn take_for_long(slot: &StagingSlot) -> io::Result<Option<Self>> {
        let Some(mut claim) = Self::take(slot)? else { return Ok(None) };
        if let Some(node) = slot.node() {
            let (file, mut node) = (claim.file.clone(), Some(node));
            let beat = move || {
                let _ = match node.take() {
                    Some(node) => {
                        file.write_all_at(node.as_bytes(), 0).and_then(|()| file.sync_data())
                    }
                    None => area::touch(&file),
                };
            };
            claim.heartbeat = Some(Heartbeat::start(BEAT, beat)?);
        }
        Ok(Some(claim))
    }

    /// Whether holding this shows that the slot's writer is gone, and not merely slow to start.
    /// `has_begun` is whether the writer has had the claim.
    pub fn outlives_the_writer(&self, slot: &StagingSlot, has_begun: bool) -> bool {
        match (self.lock.is_exclusive, slot.is_of_this_node()) {
            (false, _) => slot.age(CLAIM) > UNLOCKABLE,
            (true, false) => slot.age(CLAIM) > DEAD,
            (true, true) => has_begun || slot.age(CLAIM) > UNCLAIMED,
        }
    }
}

impl Drop for SlotClaim {
    fn drop(&mut self) {
        if self.heartbeat.take().map(drop).is_some() && self.registered.0.0 == std::process::id() {
            let _ = self.file.set_len(0);
        }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        HELD.locked().remove(&self.0);
    }
}
