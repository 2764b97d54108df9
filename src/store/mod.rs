//! One request to a store, read or write: its turn, its hedges and retries, and the mirrors.

mod client;
pub(crate) mod limiter;
mod limits;
mod mirrors;
pub(crate) mod primary;
mod timings;
mod upload;
mod watch;

pub use self::{
    client::CopyStatus,
    limits::Limits,
    upload::{Journal, Stream, Unfinished, Uploader},
};
pub(crate) use self::{
    client::{StoreClient, read_record},
    limiter::{Permit, SharedLimiter},
    mirrors::Mirrors,
    primary::Primary,
    upload::{Growth, PartRoom},
    watch::{Sighting, Watch},
};
pub(crate) use crate::policy::request::limiter::URGENT;
