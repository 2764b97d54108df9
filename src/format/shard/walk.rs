//! What each format's walk from one end of a shard to the other reports.

use std::ops::Range;

use bytes::Bytes;

use super::Column;
use crate::Result;

/// A sample met on the way.
pub(super) struct Found {
    pub(super) range: Range<u64>,
    pub(super) name: Option<String>,
    pub(super) payload: Bytes,
}

/// What a walk learned of the whole shard. [`super::ShardIndex`] explains the fields.
#[derive(Default)]
pub(super) struct Walked {
    pub(super) detail: Vec<u8>,
    pub(super) columns: Option<Vec<Column>>,
    pub(super) revised: bool,
    pub(super) unended: bool,
    /// It is TSV whose quotation marks are not quoting, so the walk stopped at the first.
    pub(super) misquoted: bool,
}

/// Takes a sample, and answers whether to go on.
pub(super) type Visit<'a> = &'a mut dyn FnMut(Found) -> Result<bool>;
