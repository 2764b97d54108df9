//! Finds credentials where `object_store` does not, and keeps all of them fresh.

pub(super) mod aws;
pub(super) mod aws_profile;
pub(super) mod azure_ml;
mod context;
pub(super) mod google;
mod program;
mod renewal;

pub(super) use self::renewal::{Expiry, Found, Renewable, Renewing};
use crate::{Error, ErrorKind};

fn denied(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PermissionDenied, message)
}

/// Signing panics on what cannot go into a header.
fn fits_a_header(text: &str) -> bool {
    text.chars().all(|c| matches!(c, ' '..='~'))
}
