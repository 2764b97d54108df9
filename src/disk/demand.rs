//! Lets a node's processes know what the others need its link for: an upload gives way to samples
//! that are needed soon, and a lead gives way to an upload.
//!
//! Each leaves the time as one of the claims file's two times, which needs no owner and lapses by
//! itself.

use std::{
    fs::{FileTimes, Metadata},
    io,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use super::DiskTier;
use crate::sys::unix_millis;

/// In milliseconds: how often the time is left, and how long that counts.
const EVERY: u64 = 100;
const LASTS: u64 = 500;

impl DiskTier {
    /// A read of samples that are needed soon is about to go to a store.
    pub(super) fn tell_of_reads(&self) {
        self.tell(&self.told_of_reads, FileTimes::set_modified);
    }

    /// A part of a checkpoint is on its way.
    pub fn tell_of_uploads(&self) {
        self.tell(&self.told_of_uploads, FileTimes::set_accessed);
    }

    /// Whether another process has just sent a read of samples to a store.
    pub fn others_are_reading(&self) -> bool {
        self.heard(Metadata::modified)
            .is_some_and(|told| told != self.told_of_reads.load(Ordering::Relaxed))
    }

    /// Whether any process is uploading.
    pub fn uploads_are_running(&self) -> bool {
        self.told_of_uploads.load(Ordering::Relaxed).abs_diff(unix_millis()) < LASTS
            || self.heard(Metadata::accessed).is_some()
    }

    fn tell(&self, last: &AtomicU64, set: fn(FileTimes, SystemTime) -> FileTimes) {
        let now = unix_millis();
        if now.abs_diff(last.load(Ordering::Relaxed)) >= EVERY
            && let Some(file) = self.listing_claims.clone()
        {
            last.store(now, Ordering::Relaxed);
            let times = set(FileTimes::new(), SystemTime::UNIX_EPOCH + Duration::from_millis(now));
            self.watchdog.write_unawaited(move || drop(file.set_times(times)));
        }
    }

    fn heard(&self, time: fn(&Metadata) -> io::Result<SystemTime>) -> Option<u64> {
        let found = self.listing_claims.as_ref()?.metadata().ok()?;
        let told = time(&found).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?;
        // The kernel's own stamps, from the file's making or a listing, are not whole milliseconds.
        Some(told.as_millis() as u64).filter(|millis| {
            told.subsec_nanos() % 1_000_000 == 0 && millis.abs_diff(unix_millis()) < LASTS
        })
    }
}
