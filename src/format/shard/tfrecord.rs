//! TFRecord: a length, its checksum, the data and its checksum, again and again.

use bytes::Bytes;

use super::{Format, ShardIndex, Visit, damaged, input::Input, limits, stale_index};
use crate::{
    Result,
    format::{crc32c, u32_at, u64_at},
};

/// The format stores each CRC-32C rotated and offset.
pub(super) fn masked_crc(bytes: &[u8]) -> u32 {
    crc32c(&[bytes]).rotate_right(15).wrapping_add(0xa282_ead8)
}

/// The length of the record that starts here, if its checksum agrees.
pub(super) fn length(head: &[u8]) -> Option<u64> {
    u64_at(head, 0).filter(|_| u32_at(head, 8) == Some(masked_crc(&head[..8])))
}

fn record(input: &mut Input) -> Result<Bytes> {
    let at = input.place();
    let len = length(&input.take(12)?)
        .ok_or_else(|| damaged(at, "a record's length does not match its checksum"))?;
    limits::SAMPLE.check(len, at)?;
    let data = input.take(len)?;
    if input.take_u32()? != masked_crc(&data) {
        return Err(damaged(at, "the record there does not match its checksum"));
    }
    Ok(data)
}

pub(super) fn walk(input: &mut Input, visit: Visit) -> Result<ShardIndex> {
    while !input.is_done()? {
        let (start, payload) = (input.at(), record(input)?);
        visit(start..input.at(), payload)?;
    }
    Ok(ShardIndex::empty(Format::TfRecord))
}

pub(super) fn unpack(offset: u64, raw: Bytes) -> Result<Bytes> {
    let mut input = Input::fetched(offset, raw);
    let data = record(&mut input)?;
    if input.is_done()? { Ok(data) } else { Err(stale_index()) }
}
