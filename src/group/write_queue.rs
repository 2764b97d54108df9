//! The bounds on writes to the group, and what is remembered of them.

use std::{
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::Duration,
};

use tokio::sync::Semaphore;

use crate::{policy::request::group::PART, sys::Quota};

/// Bytes that may wait to be written. What does not fit is not shared.
pub(super) const QUEUE_BYTES: u64 = 256 << 20;
/// Bytes of writes on the connection, where they are copied and where reads queue behind them.
pub(super) const SENDING_BYTES: u64 = 8 * PART;

pub(super) struct Writes {
    pub queue: Arc<Quota>,
    pub sending: Semaphore,
    /// Round trips that wrote something. A large write makes many before it leaves the queue.
    pub answered: AtomicU64,
    pub first: Mutex<Option<First>>,
}

/// The key of the first value written on this connection.
pub(super) struct First {
    pub key: String,
    pub expires: Duration,
    pub writes_since: u64,
}

impl Writes {
    pub fn new() -> Self {
        Self {
            queue: Quota::new(QUEUE_BYTES),
            sending: Semaphore::new(SENDING_BYTES as usize),
            answered: AtomicU64::new(0),
            first: Mutex::default(),
        }
    }
}
