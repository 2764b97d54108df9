//! Tells apart datasets whose samples have the same names, wherever they are stored.
//!
//! A digest is two parts joined by `-`: one for the objects' sizes, and one for some bytes of the
//! first shard. A part that the manifest does not know is empty.

use super::{manifest::Manifest, short};

impl Manifest {
    /// Compare digests with [`differ`]. This reads the whole manifest.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        let sizes = self.entries().try_for_each(|entry| {
            hasher.update(&entry.size?.to_le_bytes());
            Some(())
        });
        let parts = [sizes.map(|()| short(&hasher.finalize())), self.excerpt()];
        parts.map(|part| part.map(|sum| format!("{sum:016x}")).unwrap_or_default()).join("-")
    }
}

/// Whether two digests are of different data, going by the parts that both have.
pub(crate) fn differ(one: &str, other: &str) -> bool {
    let mut parts = one.split('-').zip(other.split('-'));
    parts.any(|(one, other)| !one.is_empty() && !other.is_empty() && one != other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_parts_that_both_have_count() {
        assert!(differ("1-2", "1-3") && differ("1-", "2-3"));
        assert!(!differ("1-2", "1-") && !differ("-", "1-2") && !differ("", "1-2"));
    }
}
