//! A dataset's objects, sorted by key, in a form that is read where it lies.

use std::{fmt, ops::Range};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{array, crc32c, u32_at, u64_at};
use crate::{Error, Result};

pub(crate) const MAGIC: &[u8; 8] = b"TAILCUTM";
pub(super) const VERSION: u32 = 1;
/// Magic, version, checksum, fingerprint, the digest of the contents, and the length of `About`.
pub(super) const HEADER: usize = 64;
pub(super) const ROW: usize = 16;
pub(super) const UNKNOWN_SIZE: u64 = u64::MAX;

/// What a manifest says of itself, as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct About {
    /// The path or URL that the keys are under.
    pub root: String,
    /// Whether this is everything under the root, and not a selection.
    pub complete: bool,
    /// Folder markers and litter.
    pub left_out: u64,
    pub listing_millis: u64,
    pub objects: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry<'a> {
    pub key: &'a str,
    /// Unknown for a key list.
    pub size: Option<u64>,
    /// Empty if the object is taken as immutable.
    pub version: &'a str,
}

/// Names a dataset's samples and their order, wherever it is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint(pub [u8; 32]);

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&blake3::Hash::from_bytes(self.0).to_hex())
    }
}

#[derive(Clone)]
pub(crate) struct Manifest {
    bytes: Bytes,
    rows: Range<usize>,
    about: About,
}

impl Manifest {
    /// Checks `bytes`. The error says what is wrong, and leaves it to the caller to name the file.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        if !bytes.starts_with(MAGIC) {
            return Err(Error::corrupt("is not a tailcut manifest"));
        }
        let damaged = || Error::corrupt("is a damaged manifest; run \"tailcut index\" again");
        let version = u32_at(&bytes, 8).ok_or_else(damaged)?;
        if version != VERSION {
            return Err(Error::corrupt(format_args!(
                "is a manifest of version {version}, and this tailcut reads version {VERSION}; upgrade it or run \"tailcut index\" again"
            )));
        }
        let parts = || {
            if bytes.len() < HEADER || u32_at(&bytes, 12)? != crc32c(&[&bytes[16..]]) {
                return None;
            }
            let start = HEADER.checked_add(usize::try_from(u64_at(&bytes, 56)?).ok()?)?;
            let about: About = serde_json::from_slice(bytes.get(HEADER..start)?).ok()?;
            let end = start.checked_add(usize::try_from(about.objects).ok()?.checked_mul(ROW)?)?;
            (end <= bytes.len()).then_some((start..end, about))
        };
        let (rows, about) = parts().ok_or_else(damaged)?;
        Ok(Self { bytes, rows, about })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn about(&self) -> &About {
        &self.about
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint(array(&self.bytes, 16).unwrap_or_default())
    }

    /// Unlike the fingerprint, this changes when an object is overwritten.
    pub fn contents(&self) -> u64 {
        u64_at(&self.bytes, 48).unwrap_or_default()
    }

    pub fn len(&self) -> u64 {
        self.about.objects
    }

    /// `None` past the end, or where a row points outside the file.
    pub fn entry(&self, index: u64) -> Option<Entry<'_>> {
        let row =
            usize::try_from(index).ok().filter(|_| index < self.len())? * ROW + self.rows.start;
        let place = u64_at(&self.bytes, row + 8)?;
        let start = if index == 0 { 0 } else { u64_at(&self.bytes, row - 8)? >> 16 };
        let text = self.bytes[self.rows.end..].get(start as usize..(place >> 16) as usize)?;
        let (key, version) = str::from_utf8(text).ok()?.split_at_checked(place as u16 as usize)?;
        Some(Entry {
            key,
            version,
            size: u64_at(&self.bytes, row).filter(|&size| size != UNKNOWN_SIZE),
        })
    }

    pub fn find(&self, key: &str) -> Option<u64> {
        let index = self.first_not_below(key);
        self.entry(index).filter(|entry| entry.key == key).map(|_| index)
    }

    /// The samples under the same top folder as `index`, or `None` if it lies in none.
    pub fn top_folder(&self, index: u64) -> Option<Range<u64>> {
        let (folder, _) = self.entry(index)?.key.split_once('/')?;
        // '0' follows '/'.
        Some(
            self.first_not_below(&format!("{folder}/"))
                ..self.first_not_below(&format!("{folder}0")),
        )
    }

    fn first_not_below(&self, key: &str) -> u64 {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low + (high - low) / 2;
            if self.entry(middle).is_some_and(|entry| entry.key < key) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
    }
}

#[cfg(test)]
mod tests {
    use super::{super::manifest_builder::ManifestBuilder, *};

    fn manifest(objects: &[(&str, Option<u64>, &str)]) -> Manifest {
        let mut builder = ManifestBuilder::default();
        for &(key, size, version) in objects {
            builder.push(Entry { key, size, version }).unwrap();
        }
        builder.finish(About { root: "s3://b/t".into(), ..About::default() }).unwrap()
    }

    #[test]
    fn objects_are_sorted_and_found_by_key() {
        let m = manifest(&[
            ("b/1", Some(3), "v"),
            ("a", None, ""),
            ("b/0", Some(0), "w"),
            ("a", None, ""),
            ("b0", None, ""),
        ]);
        let keys: Vec<_> = (0..m.len()).map(|i| m.entry(i).unwrap().key).collect();
        assert_eq!(keys, ["a", "b/0", "b/1", "b0"]);
        assert_eq!(m.entry(2), Some(Entry { key: "b/1", size: Some(3), version: "v" }));
        assert_eq!(
            (m.find("b/0"), m.find("b"), m.find("z"), m.entry(4)),
            (Some(1), None, None, None)
        );
        assert_eq!((m.top_folder(2), m.top_folder(0)), (Some(1..3), None));
    }

    #[test]
    fn a_copy_on_another_store_has_the_same_fingerprint() {
        let (here, there) = (manifest(&[("a", Some(1), "x")]), manifest(&[("a", Some(1), "y")]));
        assert_eq!(here.fingerprint(), there.fingerprint());
        assert_ne!(here.contents(), there.contents());
        assert_ne!(here.fingerprint(), manifest(&[("b", Some(1), "x")]).fingerprint());
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        let good = manifest(&[("a", Some(1), "x"), ("b", Some(2), "y")]).bytes().to_vec();
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 4;
            assert!(Manifest::parse(flipped.into()).is_err(), "flip at {at}");
            assert!(Manifest::parse(good[..at].to_vec().into()).is_err(), "cut at {at}");
        }
    }
}
