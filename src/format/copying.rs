//! A copy that takes its own CRC-32C. A second pass would double the time of a large hit.

use std::{hint::black_box, mem::MaybeUninit};

use super::crc32c;

/// Copies `from` into `to`, which is as long, and returns the CRC-32C of `before` and the copy, end
/// to end. The sum is of the copy, whatever becomes of `from` meanwhile.
pub(super) fn copy_and_sum(before: &[u8], from: &[u8], to: &mut [MaybeUninit<u8>]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= folded::WORTHWHILE
        && is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("vpclmulqdq")
    {
        // SAFETY: the processor has those instructions.
        return unsafe { folded::copy_and_sum(before, from, to) };
    }
    crc32c(&[before, copy(from, to)])
}

#[inline(always)]
fn copy<'a>(from: &[u8], to: &'a mut [MaybeUninit<u8>]) -> &'a [u8] {
    let (to, len) = (to[..from.len()].as_mut_ptr().cast::<u8>(), from.len());
    // SAFETY: `to` is borrowed mutably and has `len` bytes, which are all written before they are lent.
    unsafe {
        to.copy_from_nonoverlapping(from.as_ptr(), len);
        // Or the compiler might sum `from` for the copy.
        std::slice::from_raw_parts(black_box(to), len)
    }
}

/// Neither the CRC instruction nor carry-less multiplication keeps up with memory alone, so each
/// takes half of every line. The state is one block that has the same sum as all blocks so far.
#[cfg(target_arch = "x86_64")]
mod folded {
    use std::{arch::x86_64::*, mem::MaybeUninit};

    use super::{copy, crc32c};

    pub const WORTHWHILE: usize = 16 << 10;
    const LINE: usize = 64;
    const BLOCK: usize = 4 * LINE;
    const READ_AHEAD: usize = 2048;

    /// Modulo the polynomial, with its bits reversed.
    const fn x_to_the(power: usize) -> i64 {
        let (mut product, mut done) = (1_u32 << 31, 0);
        while done < power {
            (product, done) = ((product >> 1) ^ (0x82f6_3b78 * (product & 1)), done + 1);
        }
        product as i64
    }

    #[target_feature(enable = "avx2,vpclmulqdq")]
    pub fn copy_and_sum(before: &[u8], from: &[u8], to: &mut [MaybeUninit<u8>]) -> u32 {
        // These move the two words of each 16 bytes on by a block. A product gains 33 places by itself.
        let [early, late] = const { [x_to_the(8 * BLOCK + 64 - 33), x_to_the(8 * BLOCK - 33)] };
        let factors = _mm256_set_epi64x(late, early, late, early);
        let (mut halves, mut carried) = ([_mm256_setzero_si256(); 4], !crc32c(&[before]));
        let ((blocks, rest), (room, room_for_rest)) =
            (from.as_chunks::<BLOCK>(), to.as_chunks_mut::<BLOCK>());
        for (block, room) in blocks.iter().zip(room) {
            for at in (READ_AHEAD..READ_AHEAD + BLOCK).step_by(LINE) {
                _mm_prefetch::<_MM_HINT_T0>(block.as_ptr().wrapping_add(at).cast());
            }
            for (half, line) in halves.iter_mut().zip(copy(block, room).as_chunks::<LINE>().0) {
                let words = line[..LINE / 2].as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
                let sum = words.fold(carried.into(), |sum, word| _mm_crc32_u64(sum, word));
                carried = 0;
                // SAFETY: it reads the second half of the line.
                let next = unsafe { _mm256_loadu_si256(line[LINE / 2..].as_ptr().cast()) };
                let next = _mm256_xor_si256(next, _mm256_set_epi64x(0, 0, 0, sum as i64));
                let early = _mm256_clmulepi64_epi128::<0x00>(*half, factors);
                let late = _mm256_clmulepi64_epi128::<0x11>(*half, factors);
                *half = _mm256_xor_si256(_mm256_xor_si256(early, late), next);
            }
        }
        let lines = halves.map(|half| [_mm256_setzero_si256(), half]);
        // SAFETY: both are so many bytes of integers.
        let mut state: [u8; BLOCK] = unsafe { std::mem::transmute(lines) };
        // A sum begins by inverting four bytes, which that of `before` has done already.
        state[..4].fill(0xff);
        crc32c(&[&state, copy(rest, room_for_rest)])
    }
}
