//! What a shard may ask for. Each limit is far above real use; `docs/formats.md` lists them.

#![cfg_attr(not(feature = "arrow"), allow(dead_code))]

use std::fmt;

use crate::{Error, Result, format::stored::value_codec::MAX_VALUES, message::spelling::option};

pub(super) struct Limit {
    pub(super) most: u64,
    /// Reads after "more than N".
    what: &'static str,
}

pub(super) const SAMPLE: Limit = Limit { most: 2 << 30, what: "bytes in one sample" };
/// Lower than a sample's, because a line's length is only known once it is in memory.
pub(super) const LINE: Limit = Limit { most: 256 << 20, what: "bytes in one line" };
/// For formats whose samples are listed one by one.
pub(super) const LISTED: Limit = Limit { most: 1 << 27, what: "samples in one shard" };
pub(super) const HEADER: Limit = Limit { most: 4 << 20, what: "bytes in one header" };
pub(super) const NAME: Limit = Limit { most: 16 << 10, what: "bytes in a member's name" };
pub(super) const COLUMNS: Limit = Limit { most: 1 << 20, what: "fields in one row" };
/// A sheet has 1,048,576 rows.
pub(super) const EMPTY_ROWS: Limit = Limit { most: 1 << 21, what: "empty rows in a row" };
pub(super) const MEMBERS: Limit = Limit { most: 1 << 16, what: "members in one sample" };
/// Writers pad to a record of 10 KiB or so. Far more means a copy that was never filled in.
pub(super) const PADDING: Limit = Limit { most: 16 << 20, what: "zero bytes at its end" };
pub(super) const FOOTER: Limit = Limit { most: 256 << 20, what: "bytes of metadata" };
pub(super) const BLOCK: Limit =
    Limit { most: 16 << 30, what: "bytes in one record batch or row group" };
pub(super) const BLOCK_ROWS: Limit =
    Limit { most: 1 << 31, what: "rows in one record batch or row group" };
pub(super) const VALUES: Limit = Limit { most: MAX_VALUES as u64, what: "values in one row" };

/// Twice the best that gzip can do. Real data stays under a hundred.
pub(super) const RATIO: u64 = 2048;

/// For compressed data of this size. Anything may grow to 1 GiB.
pub(super) fn expansion(stored: u64) -> Limit {
    Limit { most: stored.saturating_mul(RATIO).max(1 << 30), what: "bytes once decompressed" }
}

impl Limit {
    pub(super) fn check(&self, amount: u64, at: impl fmt::Display) -> Result<()> {
        if amount <= self.most {
            return Ok(());
        }
        Err(Error::corrupt(format_args!(
            "is damaged or too large at byte {at}: it has more than {} {}; check {}, or \
             write it again within that limit",
            self.most,
            self.what,
            option("format")
        )))
    }
}
