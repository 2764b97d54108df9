//! Every decision, as plain state machines. They are handed the time, as a `Duration` since any
//! fixed moment, and a seed. Nothing here does I/O or reads a clock.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub(crate) mod ahead;
pub(crate) mod allowance;
pub(crate) mod attempts;
pub(crate) mod blocks;
mod budget;
pub(crate) mod clock;
mod concurrency;
pub(crate) mod copies;
pub(crate) mod eviction;
pub(crate) mod group;
pub(crate) mod late_folder;
mod latency;
pub(crate) mod listing;
pub(crate) mod merging;
pub(crate) mod outage;
pub(crate) mod pace;
pub(crate) mod paging;
pub(crate) mod partition;
pub(crate) mod plan;
pub(crate) mod progress;
pub(crate) mod random;
pub(crate) mod replay;
pub(crate) mod restore;
pub(crate) mod retention;
pub(crate) mod schedule;
pub(crate) mod shuffle;
pub(crate) mod spacing;
#[cfg(feature = "cloud")]
pub(crate) mod split;
pub(crate) mod stand_in;
pub(crate) mod stragglers;
pub(crate) mod timeline;
pub(crate) mod upload;

#[cfg(test)]
pub(crate) mod tests;
