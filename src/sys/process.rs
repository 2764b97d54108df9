//! This process: its id, its limits, and state that a forked child must not inherit.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicPtr, AtomicU32, Ordering},
    },
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Error, Result};

/// What a cache needs for its folder, its engine, and a few reads at a time.
const LEAST_DESCRIPTORS: u64 = 64;

/// This process's id, without a system call each time.
pub fn process_id() -> u32 {
    static KNOWN: AtomicU32 = AtomicU32::new(0);
    unsafe extern "C" fn forget() {
        KNOWN.store(0, Ordering::Relaxed);
    }
    if let known @ 1.. = KNOWN.load(Ordering::Acquire) {
        return known;
    }
    let id = std::process::id();
    // SAFETY: the handler only stores to an atomic, which a forked child may do.
    if unsafe { libc::pthread_atfork(None, None, Some(forget)) } == 0 {
        KNOWN.store(id, Ordering::Release);
    }
    id
}

/// How long this thread has waited for a processor in all. Only Linux says.
pub(crate) fn time_kept_from_running() -> Duration {
    let counts = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(counts.split(' ').nth(1).and_then(|it| it.parse().ok()).unwrap_or(0))
}

/// How many files and sockets this process may have open.
pub(crate) fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises that limit to `wanted` as far as the hard limit allows, and returns what it is then.
pub(crate) fn raise_descriptor_limit(wanted: u64) -> u64 {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let current = Some(wanted.min(maximum.unwrap_or(u64::MAX)).max(descriptor_limit()));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    descriptor_limit()
}

pub(crate) fn check_descriptors() -> Result<()> {
    match descriptor_limit() {
        limit @ ..LEAST_DESCRIPTORS => Err(Error::invalid(format_args!(
            "this process may open {limit} files, and a cache needs {LEAST_DESCRIPTORS} or more; raise \"ulimit -n\""
        ))),
        _ => Ok(()),
    }
}

/// How a program that has an allocator of its own gives that one's free memory back.
pub static OWN_ALLOCATORS_TRIM: OnceLock<fn()> = OnceLock::new();

/// glibc keeps freed memory in an arena for each thread, and as threads come and go the arenas
/// grow for a long time although no more is in use.
pub(crate) fn give_memory_back() {
    OWN_ALLOCATORS_TRIM.get().inspect(|trim| trim());
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has buffers of 1 MiB or more go back to the system when they are freed, where the arenas would
/// keep as much again as is in use. It holds for the whole process, so only the command calls it.
pub fn free_large_buffers_at_once() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own lock, and changes only where later blocks come from.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// A static of which each process has its own. A forked child has none of its parent's threads, so
/// it must not touch their locks or counts.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    /// With no value yet.
    #[allow(clippy::new_without_default, reason = "it is only of use as a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value, which is made when it is first asked for.
    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or comes from a box that is never freed.
            let known = unsafe { current.as_ref() };
            if let Some((_, value)) = known.filter(|(process, _)| *process == process_id()) {
                return value;
            }
            // The loser of a race leaks an empty value.
            let made = Box::into_raw(Box::new((process_id(), T::default())));
            let _ = self.0.compare_exchange(current, made, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}
