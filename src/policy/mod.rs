//! Every decision, as plain state machines. They are handed the time, as a `Duration` since any
//! fixed moment, and a seed. Nothing here does I/O or reads a clock.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub(crate) mod backlog;
pub(crate) mod bottleneck;
pub(crate) mod claim;
pub(crate) mod clock;
pub(crate) mod disk_health;
pub(crate) mod eviction;
pub(crate) mod indexing;
pub(crate) mod listing;
pub(crate) mod order;
pub(crate) mod paging;
pub(crate) mod patience;
pub(crate) mod random;
pub(crate) mod request;
pub(crate) mod restore;
pub(crate) mod retention;
pub(crate) mod schedule;
pub(crate) mod stragglers;
pub(crate) mod timeline;

#[cfg(test)]
pub(crate) mod tests;
