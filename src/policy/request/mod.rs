//! When a request goes to a store, to which copy, and when it is sent again.

pub(crate) mod attempts;
pub(crate) mod breaker;
pub(crate) mod budget;
pub(crate) mod chunks;
pub(crate) mod concurrency;
mod congestion;
pub(crate) mod copies;
mod demand;
pub(crate) mod gathering;
pub(crate) mod group;
pub(crate) mod latency;
pub(crate) mod limiter;
pub(crate) mod merging;
mod outage;
mod pacer;
pub(crate) mod pressure;
#[cfg(feature = "cloud")]
pub(crate) mod split;
pub(crate) mod stats;
pub(crate) mod upload;
