//! What the operating system gives: threads, locks, forks, mounts and the environment.

mod folder_lock;
pub(crate) mod launcher;
pub(crate) mod meters;
pub(crate) mod mounts;
pub(crate) mod page_cache;
pub(crate) mod panics;
pub(crate) mod removal;
mod runtime;
pub(crate) mod snapshot;

pub use self::runtime::{free_large_buffers_at_once, process_id};
pub(crate) use self::{
    folder_lock::FolderLock,
    runtime::{
        Clock, Lock, Task, block_on, descriptor_limit, give_memory_back, runtime, spawn, unblock,
    },
};
