//! The only use of `bincode`: catalogue values and socket messages.

use bincode::config;
use serde::{Serialize, de::DeserializeOwned};

/// No message is larger, and no length inside one may ask for more memory.
pub(crate) const LIMIT: usize = 16 << 20;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    // Only types with maps or sequences of unknown length can fail, and an empty result decodes
    // as damage.
    bincode::serde::encode_to_vec(value, config::standard()).unwrap_or_default()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, used) =
        bincode::serde::decode_from_slice(bytes, config::standard().with_limit::<LIMIT>()).ok()?;
    (used == bytes.len()).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let value = (7u8, 300u64, Some("ab".to_owned()), vec![1u32, 70_000]);
        let bytes = [7, 251, 44, 1, 1, 2, b'a', b'b', 2, 1, 252, 0x70, 0x11, 1, 0];
        assert_eq!(encode(&value), bytes);
        assert_eq!(decode(&bytes), Some(value));
    }

    #[test]
    fn a_huge_length_is_refused_without_allocating_it() {
        let bytes = [253, 0, 0, 0, 0, 0, 1, 0, 0];
        assert_eq!(decode::<String>(&bytes), None);
        assert_eq!(decode::<Vec<u64>>(&bytes), None);
    }
}
