//! All that is ever asked of a group, and what it may answer.

// Without the feature nothing sends a command or makes a reply.
#![cfg_attr(not(feature = "group"), allow(dead_code))]

use std::time::Duration;

use bytes::Bytes;

use crate::format::stored::segment::Identity;

pub(super) struct Command {
    pub key: String,
    pub verb: Verb,
}

pub(super) enum Verb {
    Get,
    /// A record of these bytes, which expires.
    Set(Identity, Bytes, Duration),
    /// Sets the key unless it is set, for the length of a lease.
    Lease,
    Renew,
    Delete,
    Exists,
}

pub(super) enum Reply {
    No,
    Yes,
    Value(Bytes),
    Refused(Failure),
}

pub(super) struct Failure {
    /// The server closed a connection that had worked.
    pub dropped: bool,
    /// The cause and the way out, with no password.
    pub why: String,
}

impl Failure {
    pub fn new(why: impl Into<String>) -> Self {
        Self { dropped: false, why: why.into() }
    }
}

impl Verb {
    pub fn writes(&self) -> bool {
        !matches!(self, Self::Get | Self::Exists)
    }
}
