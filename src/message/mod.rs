//! What users are told: errors, with options in their own spelling and no credentials.

pub(crate) mod error;
pub(crate) mod query;
pub(crate) mod redaction;
pub(crate) mod spelling;
pub(crate) mod words;
