//! A mirror's record: which of the primary's versions each of its objects is.
//!
//! A row says that the object which the mirror knows by one version has the bytes which the primary
//! knows by another. That stays true whatever happens to either store, so an old record, or one
//! from a refresh that raced another, can only fail to match.

use bytes::Bytes;

use super::{
    is_intact,
    version::{as_written, changed_at, of_contents},
    write_preamble,
};
use crate::{
    Error, Result,
    format::{short, u32_at, u64_at},
};

/// The record's key in a mirror. It is named like litter, so that no listing takes it for a sample.
pub(crate) const KEY: &str = "._tailcut-mirror";
const MAGIC: &[u8; 8] = b"TAILCUTC";
const VERSION: u32 = 1;
/// Magic, version, checksum, and the length of the primary's name.
pub(crate) const HEADER: usize = 20;
const ROW: usize = 28;

/// Keys and versions are kept as digests, so that a row's size does not depend on theirs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Row {
    pub key: u64,
    primary: u64,
    own: u64,
    /// The CRC-32C of the whole object.
    pub checksum: u32,
}

impl Row {
    pub fn new(key: &str, primary_version: &str, own_version: &str, checksum: u32) -> Self {
        let primary = digest(key, of_contents(primary_version));
        let own = digest(key, as_written(own_version));
        Self { key: Self::key_of(key), primary, own, checksum }
    }

    pub fn key_of(key: &str) -> u64 {
        short(&blake3::hash(key.as_bytes()))
    }

    /// Whether it is a copy of this version of the primary's.
    pub fn copies(&self, key: &str, version: &str) -> bool {
        self.primary == digest(key, of_contents(version))
    }

    /// The same for a copy that was written at `written`, in nanoseconds since 1970. A row may hold
    /// only a file's size and modification time, which do if the file has not changed since.
    pub fn copies_as_of(&self, key: &str, version: &str, written: Option<i128>) -> bool {
        self.copies(key, version)
            || (changed_at(version)
                .zip(written)
                .is_some_and(|(changed, written)| changed < written)
                && self.copies(key, as_written(version)))
    }

    /// Whether this version of the mirror's is the one that was written. A file's time is that of
    /// the writing, which no other file has.
    pub fn is(&self, key: &str, version: &str) -> bool {
        !version.is_empty() && self.own == digest(key, as_written(version))
    }
}

/// The key is part of it, so that two keys with one digest cannot pass for each other. A proxy may
/// weaken an ETag on the way.
fn digest(key: &str, version: &str) -> u64 {
    let version = version.trim_start_matches("W/");
    short(&blake3::hash([key, version].join("\0").as_bytes()))
}

#[derive(Debug, Clone)]
pub(crate) struct Record {
    bytes: Bytes,
    primary: String,
}

impl Record {
    /// `rows` are sorted by their keys' digests.
    pub fn new<'a>(primary: &str, rows: impl ExactSizeIterator<Item = &'a Row>) -> Self {
        let mut bytes = Vec::with_capacity(HEADER + primary.len() + rows.len() * ROW);
        bytes.resize(16, 0);
        bytes.extend((primary.len() as u32).to_le_bytes());
        bytes.extend(primary.bytes());
        for row in rows {
            [row.key, row.primary, row.own].iter().for_each(|n| bytes.extend(n.to_le_bytes()));
            bytes.extend(row.checksum.to_le_bytes());
        }
        write_preamble(&mut bytes, MAGIC, VERSION);
        Self { bytes: bytes.into(), primary: primary.to_owned() }
    }

    /// Checks `bytes`. The error says what is wrong, and leaves it to the caller to name the file.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let version = u32_at(&bytes, 8).filter(|_| bytes.starts_with(MAGIC));
        if let Some(version) = version.filter(|&version| version != VERSION) {
            return Err(Error::corrupt(format_args!(
                "is a mirror's record of version {version}, and this tailcut reads version {VERSION}; upgrade it"
            )));
        }
        let primary = || {
            let (name, rows) =
                bytes.get(HEADER..)?.split_at_checked(u32_at(&bytes, 16)? as usize)?;
            let whole = rows.len() % ROW == 0 && is_intact(&bytes);
            str::from_utf8(name).ok().filter(|_| whole).map(str::to_owned)
        };
        let primary = version.and_then(|_| primary()).ok_or_else(|| {
            Error::corrupt("is damaged; delete it and run \"tailcut mirror\" again")
        })?;
        Ok(Self { bytes, primary })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The name of the source that was copied.
    pub fn primary(&self) -> &str {
        &self.primary
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.table().iter().filter_map(decode)
    }

    pub fn find(&self, key: &str) -> Option<Row> {
        self.find_digest(Row::key_of(key))
    }

    pub fn find_digest(&self, key: u64) -> Option<Row> {
        let at = self.table().partition_point(|row| u64_at(row, 0) < Some(key));
        decode(self.table().get(at)?).filter(|row| row.key == key)
    }

    fn table(&self) -> &[[u8; ROW]] {
        self.bytes[HEADER + self.primary.len()..].as_chunks().0
    }
}

fn decode(row: &[u8; ROW]) -> Option<Row> {
    let [key, primary, own] = [0, 8, 16].map(|at| u64_at(row, at));
    Some(Row { key: key?, primary: primary?, own: own?, checksum: u32_at(row, 24)? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{crc32c, keys::is_litter};

    fn record(keys: impl Iterator<Item = String>) -> Record {
        let mut rows: Vec<Row> = keys.map(|key| Row::new(&key, "theirs", "ours", 7)).collect();
        rows.sort_by_key(|row| row.key);
        Record::parse(Record::new("s3://b/t", rows.iter()).bytes().clone()).unwrap()
    }

    #[test]
    fn a_row_is_found_by_its_key_and_tells_the_two_versions_apart() {
        let record = record((0..1000).map(|n| n.to_string()));
        assert_eq!((record.primary(), record.rows().count()), ("s3://b/t", 1000));
        for key in (0..1000).map(|n| n.to_string()) {
            let row = record.find(&key).unwrap();
            assert!(row.copies(&key, "theirs") && !row.copies(&key, "ours"));
            assert!(row.is(&key, "W/ours") && !row.is(&key, "theirs") && !row.is("other", "ours"));
        }
        assert_eq!(record.find("1000"), None);
    }

    #[test]
    fn a_row_with_only_a_files_size_and_time_serves_if_the_copy_is_newer_than_any_change() {
        let row = Row::new("a", "10-ff", "ours", 7);
        let unpacked = crate::format::stored::version::of_file(16, 255, 300, Some(1), Some(290));
        let served = [None, Some(300), Some(301)].map(|at| row.copies_as_of("a", &unpacked, at));
        assert_eq!(served, [false, false, true]);
        assert!(!row.copies("a", &unpacked) && !row.copies_as_of("b", &unpacked, Some(301)));
    }

    #[test]
    fn the_seeds_of_mirror_record_pass() {
        let seeds = [0, 5].map(|rows| record((0..rows).map(|n| n.to_string())).bytes().to_vec());
        crate::fuzz::seeds::try_seeds("mirror_record", seeds, crate::fuzz::mirror_record);
    }

    #[test]
    fn the_bytes_are_pinned() {
        let digest = |text: &[u8]| blake3::hash(text).as_bytes()[..8].to_vec();
        let name = b"\x08\0\0\0s3://b/t".to_vec();
        let rest = [name, digest(b"a"), digest(b"a\0theirs"), digest(b"a\0ours"), vec![7, 0, 0, 0]];
        let rest = rest.concat();
        let pinned = [&b"TAILCUTC\x01\0\0\0"[..], &crc32c(&[&rest]).to_le_bytes(), &rest].concat();
        assert_eq!(record(["a".to_owned()].into_iter()).bytes(), &pinned);
        assert!(is_litter(KEY));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        let good = record((0..3).map(|n| n.to_string())).bytes().to_vec();
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 4;
            assert!(Record::parse(flipped.into()).is_err(), "flip at {at}");
            assert!(Record::parse(good[..at].to_vec().into()).is_err(), "cut at {at}");
        }
    }
}
