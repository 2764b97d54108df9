//! Reading a part of a large record. Its own checksum covers all of it, so the first reader goes
//! through it once, and leaves a checksum of each chunk as a local value.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use super::{DiskTier, reader::Miss};
use crate::{
    format::{
        crc32c,
        stored::{
            segment::{Identity, IdentityCheck, RECORD_HEADER, peek_record},
            table::RecordLocation,
        },
    },
    policy::request::chunks::CHUNK,
};

/// With the format's version. The record's header follows, which names it and has its checksum.
const KEY: &[u8] = b"\0tailcut chunk sums 1\0";
const CHUNKS_A_READ: u64 = 16;

pub(crate) struct ChunkedRecord {
    file: File,
    /// Of its payload in the file.
    span: Range<u64>,
    sums: Bytes,
}

impl ChunkedRecord {
    pub(super) fn open(
        tier: &DiskTier,
        (file, place): (File, RecordLocation),
        wanted: &Identity,
    ) -> Result<Self, Miss> {
        let mut header = [0; RECORD_HEADER];
        file.read_exact_at(&mut header, place.offset.into()).map_err(|_| Miss::Gone)?;
        let is_wanted =
            |(identity, len): &(Identity, u32)| wanted.accepts(identity) && *len == place.len;
        peek_record(&header).filter(is_wanted).ok_or(Miss::Gone)?;
        let (key, span) =
            ([KEY, &header].concat(), place.end() - u64::from(place.len)..place.end());
        let mut record = Self { file, span, sums: tier.get_value(&key).unwrap_or_default() };
        if record.sums.len() as u64 != 4 * record.len().div_ceil(CHUNK) {
            record.sums = record.check(&header).ok_or(Miss::Damaged)?;
            // Without room for them, the next reader goes through it too.
            let _ = tier.put_value(&key, &record.sums);
        }
        Ok(record)
    }

    pub fn len(&self) -> u64 {
        self.span.end - self.span.start
    }

    /// These chunks end to end, if they are intact.
    pub fn read(&self, chunks: Range<u64>) -> Option<Bytes> {
        let bytes = self.unchecked(chunks.clone())?;
        let sums = self.sums.chunks(4).skip(chunks.start as usize);
        (bytes.chunks(CHUNK as usize).zip(sums))
            .all(|(chunk, sum)| crc32c(&[chunk]).to_le_bytes() == sum)
            .then(|| bytes.into())
    }

    fn unchecked(&self, chunks: Range<u64>) -> Option<Vec<u8>> {
        let [start, end] = [chunks.start, chunks.end].map(|nth| self.len().min(nth * CHUNK));
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, self.span.start + start).ok().map(|()| bytes)
    }

    /// Each chunk's checksum, if the whole has the one in `header`.
    fn check(&self, header: &[u8; RECORD_HEADER]) -> Option<Bytes> {
        let (mut whole, mut sums) = (Digest::new(CrcAlgorithm::Crc32Iscsi), Vec::new());
        whole.update(&header[4..]);
        for first in (0..self.len().div_ceil(CHUNK)).step_by(CHUNKS_A_READ as usize) {
            let bytes = self.unchecked(first..first + CHUNKS_A_READ)?;
            whole.update(&bytes);
            sums.extend(bytes.chunks(CHUNK as usize).flat_map(|it| crc32c(&[it]).to_le_bytes()));
        }
        header.starts_with(&(whole.finalize() as u32).to_le_bytes()).then(|| sums.into())
    }
}
