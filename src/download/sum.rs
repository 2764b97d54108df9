//! A file's checksum, from those of its blocks, so that blocks can be summed in any order.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    ops::Range,
    path::Path,
    thread,
};

use blake3::{
    Hasher,
    hazmat::{HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root},
};
use crc_fast::{CrcAlgorithm, Digest};

use super::{BLOCK, WantedFile};
use crate::format::crc32c;

/// Threads that sum one local file.
const READERS: usize = 8;
/// Stays in a core's own cache between the read and the sum.
const BUFFER: usize = 256 << 10;

/// One block's part of a sum.
pub(super) type BlockSum = [u8; 32];

/// The sum of one block of `file`: a subtree of its blake3 where that is known, and otherwise a
/// CRC-32C, which costs a tenth as much and only has to notice damage to the copy.
pub(super) fn piece(file: &WantedFile, offset: u64, mut block: impl Read) -> io::Result<BlockSum> {
    if file.blake3.is_none() {
        let (mut digest, mut piece) = (Digest::new(CrcAlgorithm::Crc32Iscsi), [0; 32]);
        io::copy(&mut block, &mut digest)?;
        piece[..4].copy_from_slice(&(digest.finalize() as u32).to_le_bytes());
        return Ok(piece);
    }
    let mut hasher = Hasher::new();
    match io::copy(&mut block, hasher.set_input_offset(offset))? {
        _ if file.size <= BLOCK => Ok(hasher.finalize().into()),
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(hasher.finalize_non_root()),
    }
}

/// The sum in hexadecimal, or `None` if it is not the blake3 that `file` must have.
pub(super) fn total(file: &WantedFile, pieces: &[BlockSum]) -> Option<String> {
    let Some(expected) = file.blake3 else {
        let sums: Vec<&[u8]> = pieces.iter().map(|piece| &piece[..4]).collect();
        return Some(format!("{:08x}", crc32c(&sums)));
    };
    let found = match pieces {
        [] => return None,
        [whole] => blake3::Hash::from(*whole),
        _ => {
            let (left, right) = halves(pieces);
            merge_subtrees_root(&left, &right, Mode::Hash)
        }
    };
    (found == expected).then(|| found.to_hex().to_string())
}

fn halves(pieces: &[BlockSum]) -> (BlockSum, BlockSum) {
    let subtree = |pieces: &[BlockSum]| match pieces {
        [only] => *only,
        _ => {
            let (left, right) = halves(pieces);
            merge_subtrees_non_root(&left, &right, Mode::Hash)
        }
    };
    let (left, right) = pieces.split_at(pieces.len().next_power_of_two() / 2);
    (subtree(left), subtree(right))
}

/// The [`total`] of a local copy of `file`, which must have its size too.
pub(super) fn of_copy(file: &WantedFile, path: &Path) -> Option<String> {
    path.metadata().ok().filter(|found| found.is_file() && found.len() == file.size)?;
    let blocks: Vec<_> = file.blocks().collect();
    let read = |blocks: &[Range<u64>]| {
        let mut copy = File::open(path).ok()?;
        copy.seek(SeekFrom::Start(blocks[0].start)).ok()?;
        let sum = |block: &Range<u64>| {
            let bytes = BufReader::with_capacity(BUFFER, (&copy).take(block.end - block.start));
            piece(file, block.start, bytes).ok()
        };
        blocks.iter().map(sum).collect::<Option<Vec<_>>>()
    };
    if blocks.len() == 1 {
        return total(file, &read(&blocks)?);
    }
    let threads = crate::sys::cores().min(READERS);
    let pieces = thread::scope(|scope| {
        let start =
            |share| (share, thread::Builder::new().spawn_scoped(scope, move || read(share)));
        let started: Vec<_> = blocks.chunks(blocks.len().div_ceil(threads)).map(start).collect();
        let ended = started.into_iter().map(|(share, thread)| match thread {
            Ok(thread) => thread.join().ok()?,
            Err(_) => read(share),
        });
        ended.collect::<Option<Vec<_>>>()
    });
    total(file, &pieces?.concat())
}

/// Whether the file at `path` has this size and this sum.
pub(crate) fn has_blake3(path: &Path, size: u64, blake3: blake3::Hash) -> bool {
    of_copy(&WantedFile { size, blake3: Some(blake3.into()), ..WantedFile::default() }, path)
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sums_of_blocks_make_the_blake3_of_the_file() {
        let block = BLOCK as usize;
        let mut bytes = vec![0; 7 * block];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        for size in [0, 1, block, block + 1, 2 * block, 3 * block - 5, 4 * block + 1024, 7 * block]
        {
            let expected = blake3::hash(&bytes[..size]);
            let file = WantedFile {
                size: size as u64,
                blake3: Some(expected.into()),
                ..WantedFile::default()
            };
            let mut pieces: Vec<_> = (file.blocks())
                .map(|at| {
                    piece(&file, at.start, &bytes[at.start as usize..at.end as usize]).unwrap()
                })
                .collect();
            assert_eq!(total(&file, &pieces), Some(expected.to_hex().to_string()), "{size}");
            pieces[0][0] ^= 1;
            assert_eq!(total(&file, &pieces), None);
        }
    }
}
