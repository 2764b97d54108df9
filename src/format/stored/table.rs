//! A table file: a header, then one slot for each sample that says where its record lies.

use super::write_preamble;
use crate::format::{u32_at, u64_at};

const MAGIC: &[u8; 8] = b"TAILCUTT";
const VERSION: u32 = 1;
pub(crate) const HEADER: usize = 1024;
pub(crate) const SLOT: usize = 16;
/// The byte of a slot that holds its mark.
pub(crate) const MARK: usize = 15;
const NAME_AT: usize = 36;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Header {
    /// Never used again, so that a table made anew knows that older segments are not in it.
    pub id: u64,
    pub slots: u64,
    /// The dataset's name, cut to fit.
    pub name: String,
}

impl Header {
    pub fn new(id: u64, slots: u64, name: &str) -> Self {
        let fits = (0..=HEADER - NAME_AT).rev().find_map(|len| name.get(..len));
        Self { id, slots, name: fits.unwrap_or_default().to_owned() }
    }

    pub fn encode(&self) -> [u8; HEADER] {
        let name = self.name.as_bytes();
        let mut bytes = [0; HEADER];
        bytes[16..24].copy_from_slice(&self.id.to_le_bytes());
        bytes[24..32].copy_from_slice(&self.slots.to_le_bytes());
        bytes[32..NAME_AT].copy_from_slice(&(name.len() as u32).to_le_bytes());
        bytes[NAME_AT..][..name.len()].copy_from_slice(name);
        write_preamble(&mut bytes, MAGIC, VERSION);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let name =
            str::from_utf8(bytes.get(NAME_AT..)?.get(..u32_at(bytes, 32)? as usize)?).ok()?;
        let header = Self::new(u64_at(bytes, 16)?, u64_at(bytes, 24)?, name);
        (header.slots > 0 && bytes.starts_with(&header.encode())).then_some(header)
    }
}

/// Where a record lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct RecordLocation {
    /// Below 2^40, and never 0.
    pub segment: u64,
    pub offset: u32,
    /// Of the payload.
    pub len: u32,
}

impl RecordLocation {
    pub fn end(&self) -> u64 {
        u64::from(self.offset) + super::segment::RECORD_HEADER as u64 + u64::from(self.len)
    }
}

/// In the table of a key list of files, each slot is followed by one that says when its record was
/// last found to be what the store has, in milliseconds since 1970.
pub(crate) fn encode_check(place: RecordLocation, at: u64) -> [u8; SLOT] {
    (u128::from(place.offset) | u128::from(place.segment as u32) << 32 | u128::from(at) << 64)
        .to_le_bytes()
}

/// `None` if the check was of another record.
pub(crate) fn decode_check(bytes: &[u8; SLOT], place: RecordLocation) -> Option<u64> {
    u64_at(bytes, 8).filter(|&at| encode_check(place, at) == *bytes)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TableSlot {
    pub place: RecordLocation,
    /// Which of the samples that share this slot it is, when there are more samples than slots.
    pub lap: u16,
    /// A reader is yet to come for it.
    pub marked: bool,
}

impl TableSlot {
    pub fn encode(&self) -> [u8; SLOT] {
        let rest = self.place.segment | u64::from(self.lap) << 40 | u64::from(self.marked) << 56;
        (u128::from(self.place.offset) | u128::from(self.place.len) << 32 | u128::from(rest) << 64)
            .to_le_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let rest = u64_at(bytes, 8)?;
        let place = RecordLocation {
            segment: rest & ((1 << 40) - 1),
            offset: u32_at(bytes, 0)?,
            len: u32_at(bytes, 4)?,
        };
        let (lap, marked) = ((rest >> 40) as u16, rest >> 56 != 0);
        (place.segment != 0).then_some(Self { place, lap, marked })
    }
}
