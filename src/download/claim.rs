//! Settles who fills a bundle, among threads and processes.
//!
//! The claim is a lock on the bundle's highest-numbered `turn-N` folder, in which its holder keeps
//! its parts. A dead holder's lock is free. A stopped holder's is not, so those who wait make the
//! next folder; should it wake, it sees that folder and gives up.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    disk::Bundle,
    format::stored::bundle::{SILENCE, TURN},
    sys::{FolderLock, may_block},
};

const PULSE: &str = "pulse";

/// A holder's sign of life.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Beat {
    pub claim: u64,
    pub beat: u64,
    /// Bytes that it has.
    pub done: u64,
}

pub(super) struct DownloadClaim {
    number: u64,
    path: PathBuf,
    heartbeat: File,
    _lock: FolderLock,
    /// Last, so that an unfinished bundle goes only when nothing is written to it any more.
    pub bundle: Arc<Bundle>,
}

impl DownloadClaim {
    /// The claim, or else its holder's heartbeat.
    pub fn take(bundle: &Arc<Bundle>) -> io::Result<Result<Self, Beat>> {
        let number = (1..).take_while(|&next| folder(bundle, next).exists()).last().unwrap_or(0);
        let path = folder(bundle, number);
        make(&path)?;
        let Some(lock) = FolderLock::exclusive(&path)? else {
            let mut heartbeat = [[0; 8]; 2];
            let _ = File::open(path.join(PULSE))
                .and_then(|file| file.read_exact_at(heartbeat.as_flattened_mut(), 0));
            let [beat, done] = heartbeat.map(u64::from_le_bytes);
            return Ok(Err(Beat { claim: number, beat, done }));
        };
        (0..=number).for_each(|earlier| empty(&folder(bundle, earlier)));
        let heartbeat = File::create(path.join(PULSE))?;
        Ok(Ok(Self { number, path, heartbeat, _lock: lock, bundle: bundle.clone() }))
    }

    /// Ends the claim of a holder whose heartbeat has stopped.
    pub fn pass_over(bundle: &Bundle, stopped: Beat) -> io::Result<()> {
        make(&folder(bundle, stopped.claim + 1))
    }

    pub fn is_lost(&self) -> bool {
        folder(&self.bundle, self.number + 1).exists()
    }

    pub fn beat(&self, beat: u64, done: u64) {
        let _ = self.heartbeat.write_all_at([beat, done].map(u64::to_le_bytes).as_flattened(), 0);
    }

    /// Tells those who wait that the store is silent, or each would wait out the timeout in turn.
    pub fn record_timeout(&self, silence: Option<&str>) {
        let path = self.bundle.path().join(SILENCE);
        let _ = match silence {
            Some(message) => fs::write(path, message),
            None => fs::remove_file(path),
        };
    }

    pub fn recorded_timeout(&self) -> Option<String> {
        fs::read_to_string(self.bundle.path().join(SILENCE)).ok()
    }

    pub fn clear(&self) {
        empty(&self.path);
    }
}

impl AsRef<Path> for DownloadClaim {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl Drop for DownloadClaim {
    fn drop(&mut self) {
        may_block(|| self.clear());
    }
}

fn folder(bundle: &Bundle, number: u64) -> PathBuf {
    bundle.path().join(format!("{TURN}{number}"))
}

fn make(folder: &Path) -> io::Result<()> {
    match fs::create_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

fn empty(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let _ = fs::remove_file(entry.path());
    }
}
