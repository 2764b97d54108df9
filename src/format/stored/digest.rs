//! Tells apart datasets whose samples have the same names, wherever they are stored. One in which a
//! few files were mended is still the same.
//!
//! A digest is the sizes of some evenly spaced objects, joined by `.`, then `-` and a sum of some
//! bytes of the first shard. A part that the manifest does not know is empty. A mixture's is those
//! of some of its sources, joined by `;`.

use super::manifest::Manifest;

const SIZES: u64 = 16;

impl Manifest {
    /// Compare digests with [`differ`].
    pub fn digest(&self) -> String {
        let count = self.objects().min(SIZES);
        let size = |nth| Some(format!("{:x}", self.entry(nth * self.objects() / count)?.size?));
        let sizes: Option<Vec<_>> = (0..count).map(size).collect();
        let excerpt = self.excerpt().map(|sum| format!("{sum:016x}"));
        format!("{}-{}", sizes.unwrap_or_default().join("."), excerpt.unwrap_or_default())
    }
}

/// Whether two digests are of different data, going by the parts that both have: most sizes differ,
/// or the first shard has its size and other bytes.
pub fn differ(one: &str, other: &str) -> bool {
    one.split(';').zip(other.split(';')).any(|(one, other)| datasets_differ(one, other))
}

fn datasets_differ(one: &str, other: &str) -> bool {
    let [(sizes, excerpt), (other_sizes, other_excerpt)] =
        [one, other].map(|digest| digest.split_once('-').unwrap_or_default());
    let unlike = |one: &str, other: &str| !one.is_empty() && !other.is_empty() && one != other;
    let resized: Vec<bool> =
        sizes.split('.').zip(other_sizes.split('.')).map(|(a, b)| unlike(a, b)).collect();
    resized.iter().filter(|&&resized| resized).count() * 2 > resized.len()
        || (resized.first() == Some(&false) && unlike(excerpt, other_excerpt))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_parts_that_both_have_count() {
        assert!(differ("1-2", "1-3") && differ("1-", "2-3"));
        assert!(!differ("1-2", "1-") && !differ("-", "1-2") && !differ("", "1-2"));
    }

    #[test]
    fn a_few_mended_objects_leave_it_the_same_dataset() {
        assert!(!differ("1.2.3-", "1.9.3-") && !differ("1.2.3-a", "9.2.3-b"));
        assert!(differ("1.2.3-", "1.9.9-") && differ("1.2.3-a", "1.2.3-b"));
    }
}
