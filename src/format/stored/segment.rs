//! A segment file: a header, then records that each say what they are.

use std::mem::MaybeUninit;

use serde::{Deserialize, Serialize};

use super::{codec, shard_map::ShardMap};
use crate::{
    format::{array, copying::copy_and_sum, crc32c, shard::Reading, short, u32_at, u64_at},
    policy::eviction::Purpose,
    sys::prefetch::Upcoming,
};

const MAGIC: &[u8; 8] = b"TAILCUTS";
const VERSION: u16 = 1;
pub(crate) const HEADER: usize = 32;
pub(crate) const RECORD_HEADER: usize = 40;
/// Every page size is a multiple of this.
const PAGE: u64 = 4096;
/// In the order of their declaration, which is their number in a header.
const PURPOSES: [Purpose; 4] = [Purpose::Sample, Purpose::Late, Purpose::Window, Purpose::Value];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Header {
    pub purpose: Purpose,
    /// The table that the writer entered its records in.
    pub table: u64,
    /// How many records there are, or 0 while more may come.
    pub records: u32,
}

impl Header {
    pub fn encode(&self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        bytes[..8].copy_from_slice(MAGIC);
        bytes[8..10].copy_from_slice(&VERSION.to_le_bytes());
        bytes[10] = self.purpose as u8;
        bytes[12..16].copy_from_slice(&self.records.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.table.to_le_bytes());
        let checksum = crc32c(&[&bytes[..28]]);
        bytes[28..].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let purpose = *PURPOSES.get(usize::from(*bytes.get(10)?))?;
        let header = Self { purpose, records: u32_at(bytes, 12)?, table: u64_at(bytes, 16)? };
        bytes.starts_with(&header.encode()).then_some(header)
    }
}

/// Which bytes a record holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    /// Of the store, endpoint included, and the object's key.
    pub object: [u8; 16],
    /// Of the object's version, or 0 if there is none.
    pub version: u64,
    /// Which of the object's samples.
    pub position: u64,
}

impl Identity {
    /// What all identities of a dataset share: its store and, for shards, how they are decoded.
    pub fn realm(store: &str, reading: Option<&Reading>) -> blake3::Hash {
        let Some(reading) = reading else { return blake3::hash(store.as_bytes()) };
        blake3::hash(&codec::encode(&(store, reading, Reading::DECODER_VERSION)))
    }

    pub fn new(realm: &blake3::Hash, key: &[u8], version: &str) -> Self {
        let object =
            array(blake3::keyed_hash(realm.as_bytes(), key).as_bytes(), 0).unwrap_or_default();
        let version = super::version::of_contents(version);
        let version =
            if version.is_empty() { 0 } else { short(&blake3::hash(version.as_bytes())) | 1 };
        Self { object, version, position: 0 }
    }

    /// That of the same object's rows where its map says that they are revised.
    pub fn revised(mut self, map: Option<ShardMap<'_>>) -> Self {
        let revision = u128::from(map.map_or(0, |map| map.revision()));
        self.object = (u128::from_le_bytes(self.object) ^ revision).to_le_bytes();
        self
    }

    /// The summary of a record of `len` bytes.
    pub fn note(&self, len: u32) -> Note {
        let object = u64_at(&self.object, 0).unwrap_or_default();
        Note { object, version: self.version as u32, position: self.position, len }
    }
}

/// What a reader asks for.
pub(crate) trait IdentityCheck {
    /// Whether the record that is `stored` will do.
    fn accepts(&self, stored: &Identity) -> bool;
}

impl IdentityCheck for Identity {
    /// Who asks for no version takes objects as immutable, and any will do.
    fn accepts(&self, stored: &Self) -> bool {
        self.object == stored.object
            && self.position == stored.position
            && (self.version == 0 || self.version == stored.version)
    }
}

/// A record's identity, cut short to save memory. It only finds the record, which a read then checks.
/// A segment's notes are in order, so their lengths give their offsets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Note {
    pub object: u64,
    pub version: u32,
    pub position: u64,
    pub len: u32,
}

impl Note {
    /// The record's length with its header.
    pub fn span(&self) -> u64 {
        RECORD_HEADER as u64 + u64::from(self.len)
    }
}

/// What goes before `payload`, which must be shorter than 4 GiB.
pub(crate) fn record_header(identity: &Identity, payload: &[u8]) -> [u8; RECORD_HEADER] {
    let mut bytes = header_without_sum(identity, payload);
    let checksum = crc32c(&[&bytes[4..], payload]);
    bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

/// Adds a whole record to `records`.
pub(crate) fn push_record(records: &mut Vec<u8>, identity: &Identity, payload: &[u8]) {
    let start = records.len();
    records.reserve(RECORD_HEADER + payload.len());
    records.extend_from_slice(&header_without_sum(identity, payload));
    records.extend_from_slice(payload);
    let (sum, summed) = records[start..].split_at_mut(4);
    sum.copy_from_slice(&crc32c(&[summed]).to_le_bytes());
}

fn header_without_sum(identity: &Identity, payload: &[u8]) -> [u8; RECORD_HEADER] {
    let mut bytes = [0; RECORD_HEADER];
    bytes[4..8].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    bytes[8..24].copy_from_slice(&identity.object);
    bytes[24..32].copy_from_slice(&identity.version.to_le_bytes());
    bytes[32..].copy_from_slice(&identity.position.to_le_bytes());
    bytes
}

/// The identity and length that a record claims, unchecked. `None` where nothing was written.
pub(crate) fn peek_record(bytes: &[u8]) -> Option<(Identity, u32)> {
    let identity = Identity {
        object: array(bytes, 8)?,
        version: u64_at(bytes, 24)?,
        position: u64_at(bytes, 32)?,
    };
    (identity.object != [0; 16]).then_some((identity, u32_at(bytes, 4)?))
}

/// The identity of a record that fills `bytes` exactly and is intact.
pub(crate) fn check_record(bytes: &[u8]) -> Option<Identity> {
    let (header, payload) = bytes.split_first_chunk()?;
    check_parts(header, payload)
}

/// The same for a record that was read in two parts.
pub(crate) fn check_parts(header: &[u8; RECORD_HEADER], payload: &[u8]) -> Option<Identity> {
    let (identity, len) = peek_record(header)?;
    (payload.len() == len as usize && u32_at(header, 0)? == crc32c(&[&header[4..], payload]))
        .then_some(identity)
}

/// Copies the payload of the record that `bytes` begins with, which must fill `payload`, and checks
/// the copy: `bytes` may be zeroed meanwhile. `next` is the record that will be copied after it.
pub(crate) fn copy_record(
    bytes: &[u8],
    payload: &mut [MaybeUninit<u8>],
    next: Option<Upcoming>,
) -> Option<Identity> {
    let (&header, rest) = bytes.split_first_chunk::<RECORD_HEADER>()?;
    let (identity, len) = peek_record(&header)?;
    let from = rest.get(..payload.len()).filter(|from| from.len() == len as usize)?;
    (u32_at(&header, 0)? == copy_and_sum(&header[4..], from, payload, next.unwrap_or(from.into())))
        .then_some(identity)
}

/// Whether a record at `offset` fails its check as one does whose writing stopped part of the way:
/// it has the zeros of an unwritten file at its end or, since that may go last, at its header's.
pub(crate) fn is_torn(bytes: &[u8], offset: u64) -> bool {
    // A kill takes effect between two pages. Only a write that fails can stop elsewhere.
    let stops_short = |part: &[u8], enough: u64| {
        let zeros = part.iter().rev().take_while(|&&byte| byte == 0).count() as u64;
        zeros >= enough || zeros > (offset + part.len() as u64 - 1) % PAGE
    };
    check_record(bytes).is_none()
        && bytes
            .get(..RECORD_HEADER)
            .is_some_and(|header| stops_short(bytes, 4) || stops_short(header, PAGE))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(key: &str, version: &str) -> Identity {
        Identity::new(&blake3::hash(b"s3://b/t"), key.as_bytes(), version)
    }

    #[test]
    fn every_flipped_bit_and_every_cut_fails_the_check() {
        let record = [&record_header(&identity("a", "v"), b"hello")[..], b"hello"].concat();
        let in_parts = |bytes: &[u8]| check_parts(bytes.first_chunk()?, &bytes[RECORD_HEADER..]);
        let copied = |bytes: &[u8]| copy_record(bytes, &mut [MaybeUninit::uninit(); 5], None);
        for check in [check_record, in_parts, copied] {
            assert_eq!(check(&record), Some(identity("a", "v")));
            for bit in 0..record.len() * 8 {
                let mut flipped = record.clone();
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert_eq!((check(&flipped), check(&record[..bit / 8])), (None, None));
            }
        }
    }

    #[test]
    fn the_copy_and_its_sum_are_right_at_every_length_and_alignment() {
        let (identity, mut bytes) = (identity("a", "v"), vec![0; 4 << 20]);
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        for len in (0..400).chain(3000..3300).chain(16_380..16_700).chain([114_660, (3 << 20) - 1])
        {
            let (shift, payload) = (len % 67, &bytes[len % 41..][..len]);
            let stored = [&bytes[..shift], &record_header(&identity, payload), payload].concat();
            let record = &stored[shift..];
            assert_eq!(u32_at(record, 0), Some(crc_fast::crc32_iscsi(&record[4..])), "{len}");
            let (margin, mut room) = (64 + len % 71, vec![0_u8; len + 256]);
            let mut wanted = room.clone();
            wanted[margin..][..len].copy_from_slice(payload);
            let to = &mut room[margin..][..len] as *mut [u8] as *mut [MaybeUninit<u8>];
            // SAFETY: the two have one layout, and nothing uninitialised is written.
            let to = unsafe { &mut *to };
            assert_eq!(copy_record(record, to, Some(payload.into())), Some(identity), "{len}");
            assert!(room == wanted, "{len}");
        }
        let longer = [&record_header(&identity, &[1, 2])[..], &[1, 2]].concat();
        assert_eq!(copy_record(&longer, &mut [MaybeUninit::new(0)], None), None);
    }

    #[test]
    fn a_write_that_stopped_at_any_page_is_torn_and_a_flipped_bit_is_not() {
        let whole = Identity { object: [1; 16], version: 1, position: u64::MAX };
        let record = [&record_header(&whole, &[7; 60])[..], &[7; 60]].concat();
        for written in 1..record.len() {
            let offset = PAGE - written as u64;
            for end in [record.len(), RECORD_HEADER].into_iter().filter(|&end| end > written) {
                let mut torn = record.clone();
                torn[written..end].fill(0);
                assert!(is_torn(&torn, offset), "{written}..{end}");
            }
            let mut flipped = record.clone();
            flipped[written] ^= 16;
            assert!(!is_torn(&flipped, offset) && !is_torn(&record, offset), "{written}");
        }
    }

    #[test]
    fn only_a_reader_without_a_version_takes_any() {
        assert!(identity("a", "").accepts(&identity("a", "v")));
        assert!(!identity("a", "v").accepts(&identity("a", "")));
        assert!(!identity("a", "v").accepts(&identity("a", "w")));
        assert!(!identity("a", "").accepts(&identity("b", "")));
    }
}
