//! Checksums of a compressed shard's pieces.
//!
//! Compressors have theirs after the content. Indexing reads that far, and notes a CRC-32C
//! of each piece on the way. A later decoder checks a piece before it decompresses it, so it can
//! hand out each row at once.

use super::{
    damaged,
    input::{Input, PIECE},
};
use crate::format::{crc32c, u32_at};

/// No other detail starts so, since no number does in `codec`. The second byte is the version.
const MARK: &[u8] = &[0xff, 1];

/// Whether a shard's detail is such a list. Indexes of earlier releases have none.
pub(super) fn are_listed(detail: &[u8]) -> bool {
    detail.starts_with(MARK)
}

/// Reads as `stored` does, and lists in `detail` what it has read.
pub(super) fn listing<'a>(stored: Input<'a>, detail: &'a mut Vec<u8>) -> Input<'a> {
    detail.extend(MARK);
    stored.in_pieces(|_, piece| {
        detail.extend(crc32c(&[piece]).to_le_bytes());
        Ok(())
    })
}

/// Reads as `stored` does, up to the first piece that is not as `detail` lists it.
pub(super) fn checking<'a>(stored: Input<'a>, detail: &'a [u8]) -> Input<'a> {
    stored.in_pieces(|at, piece| {
        if u32_at(detail, MARK.len() + 4 * (at / PIECE) as usize) == Some(crc32c(&[piece])) {
            return Ok(());
        }
        let len = piece.len();
        Err(damaged(at, format_args!("the next {len} bytes are not those that were indexed")))
    })
}
