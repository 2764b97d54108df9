//! One request to a store, read or write: its turn, its hedges and retries, and the mirrors.

mod client;
pub(crate) mod limiter;
mod mirrors;
pub(crate) mod primary;
mod timings;
mod upload;

pub(crate) use self::{
    client::{Limits, StoreClient, is_absent},
    limiter::Weight,
    mirrors::{Mirrors, read_record, split_name},
    primary::Primary,
};
pub use self::{
    mirrors::CopyStatus,
    upload::{Journal, Stream, Unfinished, Uploader},
};

/// The priority of a read that a caller is waiting for. Lower goes first.
pub(crate) const URGENT: u64 = 0;
