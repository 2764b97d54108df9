//! Bytes in, values out, and back. Nothing here does I/O. `docs/storage.md` draws each layout.

pub(crate) mod braces;
mod copying;
pub(crate) mod folder;
pub(crate) mod keys;
pub(crate) mod shard;
pub(crate) mod stored;
pub(crate) mod stub;
pub(crate) mod text;
pub(crate) mod value;
mod value_json;

use crc_fast::{CrcAlgorithm, Digest};

/// The CRC-32C of these parts, end to end.
pub(crate) fn crc32c(parts: &[&[u8]]) -> u32 {
    if let [only] = parts {
        return crc_fast::crc32_iscsi(only);
    }
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize() as u32
}

/// The `N` bytes at `offset`, if they are all there.
fn array<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    array(bytes, offset).map(u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    array(bytes, offset).map(u64::from_le_bytes)
}

/// The first 64 bits of a blake3 sum.
pub(crate) fn short(hash: &blake3::Hash) -> u64 {
    u64_at(hash.as_bytes(), 0).unwrap_or_default()
}

/// The first number below `len` of which `holds`, or `len`. Once it holds, it must go on holding.
fn first_where(len: u64, holds: impl Fn(u64) -> bool) -> u64 {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low + (high - low) / 2;
        if holds(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}
