//! What the operating system gives: threads, locks, forks, mounts and the environment.

mod buffers;
mod claim;
pub(crate) mod files;
mod folder_lock;
pub(crate) mod guarded_map;
pub(crate) mod launcher;
mod memory;
pub(crate) mod meters;
pub(crate) mod mounts;
pub(crate) mod mutex;
pub(crate) mod page_cache;
pub(crate) mod panics;
pub(crate) mod pool;
pub(crate) mod prefetch;
mod process;
pub(crate) mod removal;
mod runtime;
pub(crate) mod snapshot;
#[cfg(feature = "cloud")]
pub(crate) mod sockets;

pub(crate) use self::{
    buffers::Buffers,
    claim::{Claim, Heartbeat},
    folder_lock::FolderLock,
    memory::{Quota, Reservation, reserve_window},
    process::{
        check_descriptors, descriptor_limit, give_memory_back, raise_descriptor_limit,
        time_kept_from_running,
    },
    runtime::{
        Task, block_on, cores, may_block, now, sleep, sleep_until, spawn, unblock, unix_millis,
    },
};
pub use self::{
    mutex::Lock,
    process::{OWN_ALLOCATORS_TRIM, PerProcess, free_large_buffers_at_once, process_id},
    runtime::runtime,
};
