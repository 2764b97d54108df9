//! The `.idx` beside Megatron's `.bin`: a header, each sequence's length, and each one's offset.

use std::ops::Range;

use super::{ShardBytes, check_end, dtype::element_size, input, limits};
use crate::{
    Error, Result,
    format::{u32_at, u64_at},
};

const MAGIC: &[u8] = b"MMIDIDX\0\0";
/// The layout before that, of which only the type is read.
const OLD_MAGIC: &[u8] = b"TNTIDX\0\0";
/// The magic, a version, the code of a type, and the numbers of sequences and of documents.
const HEADER: u64 = 34;

pub(super) fn is_an_index(head: &[u8]) -> bool {
    head.starts_with(MAGIC) || head.starts_with(OLD_MAGIC)
}

/// 6 and 7 are floats, whose widths differ between writers. 9 and 10 are fairseq's.
pub(super) fn dtype_of(code: u64) -> Result<&'static str> {
    match code {
        1 => Ok("|u1"),
        2 => Ok("|i1"),
        3 => Ok("<i2"),
        4 => Ok("<i4"),
        5 => Ok("<i8"),
        8 => Ok("<u2"),
        9 => Ok("<u4"),
        10 => Ok("<u8"),
        _ => Err(Error::invalid(format_args!(
            "was written with the type code {code}, which is not one of integers; write it again \
             with integer tokens"
        ))),
    }
}

fn bad_index(why: &str) -> Error {
    Error::corrupt(format_args!("has an .idx file that {why}; copy or write both again"))
}

pub(super) struct IdxFile<'a> {
    index: &'a dyn ShardBytes,
    pub(super) dtype: &'static str,
    /// The number of sequences, and where their lengths start.
    listed: Option<(u64, u64)>,
}

impl<'a> IdxFile<'a> {
    /// `None` for another program's `.idx`.
    pub(super) fn open(index: &'a dyn ShardBytes) -> Result<Option<Self>> {
        let len = index.len();
        let head = input::read(index, 0..len.min(HEADER))?;
        let short = || bad_index("is cut short");
        if head.starts_with(OLD_MAGIC) {
            let dtype = dtype_of(u64_at(&head, 16).ok_or_else(short)?)?;
            return Ok(Some(Self { index, dtype, listed: None }));
        }
        if !head.starts_with(MAGIC) {
            return if MAGIC.starts_with(&head) { Err(short()) } else { Ok(None) };
        }
        let count = u64_at(&head, 18).ok_or_else(short)?;
        if u64_at(&head, 9) != Some(1) {
            return Err(bad_index("is not of version 1"));
        }
        let start = match count.saturating_mul(12) {
            // fairseq counts no documents.
            table if table == len - (HEADER - 8) => HEADER - 8,
            table if table.saturating_add(HEADER) <= len => HEADER,
            _ => return Err(short()),
        };
        Ok(Some(Self { index, dtype: dtype_of(head[17].into())?, listed: Some((count, start)) }))
    }

    /// Where the last `wanted` sequences lie in a `.bin` of `len` bytes, which they must end.
    pub(super) fn last(&self, wanted: u64, len: u64) -> Result<Option<Vec<Range<u64>>>> {
        let Some((count, lengths)) = self.listed else { return Ok(None) };
        let (wanted, offsets) = (wanted.min(count), lengths + 4 * count);
        limits::LISTED.check(wanted, 0)?;
        let end = offsets + 8 * count;
        let parts = [offsets - 4 * wanted..offsets, end - 8 * wanted..end];
        let parts = input::gather(self.index, &parts, input::WINDOW)?;
        let token = element_size(self.dtype).unwrap_or(1);
        let (mut ranges, mut end) = (Vec::with_capacity(wanted as usize), 0);
        for nth in 0..wanted as usize {
            let size = u64::from(u32_at(&parts[0], 4 * nth).unwrap_or_default()) * token;
            let start = u64_at(&parts[1], 8 * nth).filter(|&start| start >= end);
            let start = start.ok_or_else(|| bad_index("has its offsets out of order"))?;
            limits::SAMPLE.check(size, start)?;
            end = start.saturating_add(size);
            ranges.push(start..end);
        }
        check_end(end, len, "the last sequence of its .idx file").map(|()| Some(ranges))
    }
}
