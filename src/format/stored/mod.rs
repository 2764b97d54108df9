//! The formats that tailcut itself stores. Each has a version, and `docs/storage.md` draws it.

pub(crate) mod bundle;
pub(crate) mod checkpoint;
pub(crate) mod codec;
pub(crate) mod digest;
pub(crate) mod ledger;
pub(crate) mod manifest;
pub(crate) mod manifest_builder;
pub(crate) mod mirror_record;
pub(crate) mod segment;
pub(crate) mod shard_map;
pub(crate) mod state;
pub(crate) mod table;
pub(crate) mod timings;
pub(crate) mod value_codec;
pub(crate) mod version;

use super::{crc32c, u32_at};

/// Fills in the 16 bytes that most of the binary formats start with: a magic, a version, and a
/// checksum of the rest.
pub(crate) fn write_preamble(bytes: &mut [u8], magic: &[u8; 8], version: u32) {
    let numbers = [version, crc32c(&[&bytes[16..]])].map(u32::to_le_bytes);
    bytes[..16].copy_from_slice(&[magic, numbers.as_flattened()].concat());
}

fn is_intact(bytes: &[u8]) -> bool {
    bytes.get(16..).is_some_and(|rest| u32_at(bytes, 12) == Some(crc32c(&[rest])))
}
