//! A copy that takes its own CRC-32C. A second pass would double the time of a hit.

use std::{hint::black_box, mem::MaybeUninit};

use super::crc32c;
use crate::sys::prefetch::Upcoming;

/// Copies `from` into `to`, which is as long, and returns the CRC-32C of `before` and the copy, end
/// to end. The sum is of the copy, whatever becomes of `from` meanwhile. The start of `next` comes
/// from memory while this computes.
pub(super) fn copy_and_sum(
    before: &[u8],
    from: &[u8],
    to: &mut [MaybeUninit<u8>],
    next: Upcoming,
) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq") {
        // SAFETY: the processor has those instructions.
        return unsafe { folded::copy_and_sum(before, from, to, next) };
    }
    let copy = copy(from, to);
    next.prefetch(from.len().min(READ_AHEAD));
    crc32c(&[before, copy])
}

/// How far ahead of the copy memory is asked for.
const READ_AHEAD: usize = 3072;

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

/// Sums each register on its way to the copy, by carry-less multiplication. The state is one block
/// that has the same sum as all blocks so far.
#[cfg(target_arch = "x86_64")]
mod folded {
    use std::{arch::x86_64::*, mem::MaybeUninit};

    use super::{READ_AHEAD, Upcoming, copy};

    const REGISTER: usize = 32;
    const BLOCK: usize = 4 * REGISTER;
    const PAGE: usize = 4096;
    /// Finding a page takes longer than loading from it, so each is touched this far ahead.
    const PAGES_AHEAD: usize = 4 * PAGE;

    /// Modulo the polynomial, with its bits reversed.
    const fn x_to_the(power: usize) -> i64 {
        let (mut product, mut done) = (1_u32 << 31, 0);
        while done < power {
            (product, done) = ((product >> 1) ^ (0x82f6_3b78 * (product & 1)), done + 1);
        }
        product as i64
    }

    /// A sum that is neither inverted first nor last, taken on by a few bytes.
    #[target_feature(enable = "sse4.2")]
    fn extend(sum: u32, bytes: &[u8]) -> u32 {
        let (words, rest) = bytes.as_chunks();
        let sum =
            words.iter().fold(sum.into(), |sum, it| _mm_crc32_u64(sum, u64::from_le_bytes(*it)));
        rest.iter().fold(sum as u32, |sum, &byte| _mm_crc32_u8(sum, byte))
    }

    #[target_feature(enable = "avx2,vpclmulqdq")]
    pub fn copy_and_sum(
        before: &[u8],
        from: &[u8],
        to: &mut [MaybeUninit<u8>],
        next: Upcoming,
    ) -> u32 {
        // These move the two words of each 16 bytes on by a block. A product gains 33 places by itself.
        let [early, late] = const { [x_to_the(8 * BLOCK + 64 - 33), x_to_the(8 * BLOCK - 33)] };
        let factors = _mm256_set_epi64x(late, early, late, early);
        let ((blocks, rest), (room, room_for_rest)) =
            (from.as_chunks::<BLOCK>(), to[..from.len()].as_chunks_mut::<BLOCK>());
        let (mut sum, own, ahead) =
            (extend(!0, before), Upcoming::from(from), READ_AHEAD.min(from.len()));
        let upcoming =
            |at: usize| if at < from.len() { own.at(at) } else { next.at(at - from.len()) };
        // What has been moved on to the next block's place. A sum so far adds to the next four bytes.
        let mut moved = [sum, 0, 0, 0].map(|sum| _mm256_set_epi64x(0, 0, 0, sum.into()));
        let mut state = moved;
        for (nth, (block, room)) in blocks.iter().zip(room).enumerate() {
            upcoming(nth * BLOCK + ahead).prefetch(BLOCK);
            if nth % (PAGE / BLOCK) == 0 && from.len() >= PAGES_AHEAD {
                upcoming(nth * BLOCK + PAGES_AHEAD).prefetch(1);
            }
            for lane in 0..state.len() {
                // SAFETY: the lane is within the block, and within the room for it. The empty
                // assembly keeps the compiler from loading it a second time.
                let bytes = unsafe {
                    let mut bytes = _mm256_loadu_si256(block[lane * REGISTER..].as_ptr().cast());
                    std::arch::asm!("/* {0} */", inout(ymm_reg) bytes, options(pure, nomem, nostack));
                    _mm256_storeu_si256(room[lane * REGISTER..].as_mut_ptr().cast(), bytes);
                    bytes
                };
                state[lane] = _mm256_xor_si256(moved[lane], bytes);
                let early = _mm256_clmulepi64_epi128::<0x00>(state[lane], factors);
                let late = _mm256_clmulepi64_epi128::<0x11>(state[lane], factors);
                moved[lane] = _mm256_xor_si256(early, late);
            }
        }
        if !blocks.is_empty() {
            // SAFETY: both are so many bytes of integers.
            sum = extend(0, &unsafe { std::mem::transmute::<[__m256i; 4], [u8; BLOCK]>(state) });
        }
        !extend(sum, copy(rest, room_for_rest))
    }
}
