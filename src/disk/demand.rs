//! Lets a process that uploads know that another is reading samples from a store.
//!
//! Readers leave the time as the claims file's modification time, which needs no owner and lapses
//! by itself.

use std::{
    sync::atomic::Ordering,
    time::{Duration, SystemTime},
};

use super::{DiskTier, files::unix_millis};
use crate::sys::may_block;

/// In milliseconds: how often a reader leaves the time, and how long that counts.
const EVERY: u64 = 100;
const LASTS: u64 = 500;

impl DiskTier {
    /// A read of samples that are needed soon is about to go to a store.
    pub(super) fn tell_of_reads(&self) {
        let now = unix_millis();
        if now.abs_diff(self.told_of_reads.load(Ordering::Relaxed)) >= EVERY
            && let Some(file) = &self.listing_claims
        {
            self.told_of_reads.store(now, Ordering::Relaxed);
            let _ = may_block(|| {
                file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_millis(now))
            });
        }
    }

    /// Whether another process has just sent a read of samples to a store.
    pub fn others_are_reading(&self) -> bool {
        let told = self.listing_claims.as_ref().and_then(|file| {
            file.metadata().ok()?.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()
        });
        // The kernel's own stamps, from the file's making or a listing, are not whole milliseconds.
        let told = told.filter(|told| told.subsec_nanos() % 1_000_000 == 0);
        told.map(|told| told.as_millis() as u64).is_some_and(|told| {
            told != self.told_of_reads.load(Ordering::Relaxed)
                && told.abs_diff(unix_millis()) < LASTS
        })
    }
}
