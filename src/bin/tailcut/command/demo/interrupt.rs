//! Turns Ctrl-C into an ordinary early return, so that the demo's temporary folder is removed.

use std::sync::atomic::{AtomicBool, Ordering};

use super::super::failure::{Failure, Outcome};

/// What a shell reports for a program that SIGINT ended.
const STATUS: u8 = 130;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Puts the earlier handler back when it is dropped.
pub struct InterruptGuard(libc::sigaction);

extern "C" fn note(_: libc::c_int) {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

impl InterruptGuard {
    pub fn start() -> Self {
        INTERRUPTED.store(false, Ordering::Relaxed);
        // SAFETY: all zeroes is a valid `sigaction`, and the handler only stores to an atomic.
        unsafe {
            let [mut ours, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
            ours.sa_sigaction = note as extern "C" fn(libc::c_int) as libc::sighandler_t;
            // A second Ctrl-C ends the process at once.
            ours.sa_flags = libc::SA_RESETHAND | libc::SA_RESTART;
            libc::sigaction(libc::SIGINT, &ours, &mut earlier);
            Self(earlier)
        }
    }
}

impl Drop for InterruptGuard {
    fn drop(&mut self) {
        // SAFETY: this is the action that the system reported to be in force before.
        unsafe { libc::sigaction(libc::SIGINT, &self.0, std::ptr::null_mut()) };
    }
}

pub fn check() -> Outcome {
    if INTERRUPTED.load(Ordering::Relaxed) { Err(Failure::silent(STATUS)) } else { Ok(()) }
}
