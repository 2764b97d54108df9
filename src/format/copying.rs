//! A copy that takes its own CRC-32C. While a large copy waits for memory the sum is free, where a
//! second pass would add a fifth.

use std::mem::MaybeUninit;

/// Copies `from` into `to`, and returns the copy with the CRC-32C of `before` and it, end to end.
/// The sum is of the copy, whatever becomes of `from` meanwhile. `None` if the lengths differ.
pub(crate) fn copy_and_sum<'a>(
    before: &[u8],
    from: &[u8],
    to: &'a mut [MaybeUninit<u8>],
) -> Option<(&'a [u8], u32)> {
    let (len, start) = (to.len(), to.as_mut_ptr().cast::<u8>());
    if from.len() != len {
        return None;
    }
    #[cfg(target_arch = "x86_64")]
    if len >= lanes::WORTHWHILE && lanes::are_supported() {
        // SAFETY: the processor has the features, and `start` has room for `len` bytes that
        // nothing else borrows. The call writes them all.
        unsafe {
            let sum = lanes::copy_and_sum(before, from, start);
            return Some((std::slice::from_raw_parts(start, len), sum));
        }
    }
    // SAFETY: `start` has room for `len` bytes that nothing else borrows, and all are written.
    let copy = unsafe {
        start.copy_from_nonoverlapping(from.as_ptr(), len);
        std::slice::from_raw_parts(start, len)
    };
    Some((copy, super::crc32c(&[before, copy])))
}

/// Three thirds side by side, which keeps both the memory and the CRC unit busy.
#[cfg(target_arch = "x86_64")]
mod lanes {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_crc32_u8, _mm_crc32_u64, _mm_prefetch};

    pub const WORTHWHILE: usize = 16 << 10;
    const LINE: usize = 64;
    const AHEAD: usize = 1024;
    /// Castagnoli's polynomial. In all of these the top bit stands for x^0.
    const POLYNOMIAL: u32 = 0x82F6_3B78;
    /// What 2^n bytes of zeros multiply a sum by.
    const ZEROS: [u32; 64] = {
        let (mut factors, mut n) = ([1 << (31 - 8); 64], 1);
        while n < factors.len() {
            factors[n] = multiply(factors[n - 1], factors[n - 1]);
            n += 1;
        }
        factors
    };

    pub fn are_supported() -> bool {
        is_x86_feature_detected!("sse4.2") && is_x86_feature_detected!("avx2")
    }

    /// # Safety
    ///
    /// The processor must support this, and `to` must have room for `from` outside it.
    #[target_feature(enable = "sse4.2,avx2")]
    pub unsafe fn copy_and_sum(before: &[u8], from: &[u8], to: *mut u8) -> u32 {
        let add = |sum, bytes: &[u8]| bytes.iter().fold(sum, |sum, &byte| _mm_crc32_u8(sum, byte));
        let third = from.len() / (3 * LINE) * LINE;
        let mut sums = [add(!0, before).into(), 0, 0];
        for line in (0..third).step_by(LINE) {
            for (lane, sum) in sums.iter_mut().enumerate() {
                let at = lane * third + line;
                // SAFETY: a prefetch cannot fault, and the line ends within `3 * third`, so within
                // both. The volatile reads keep the compiler from summing `from` for the copy.
                unsafe {
                    _mm_prefetch::<_MM_HINT_T1>(from.as_ptr().wrapping_add(at + AHEAD).cast());
                    to.add(at).copy_from_nonoverlapping(from.as_ptr().add(at), LINE);
                    for word in 0..LINE / 8 {
                        let Word(word) = to.add(at).cast::<Word>().add(word).read_volatile();
                        *sum = _mm_crc32_u64(*sum, word);
                    }
                }
            }
        }
        let rest = &from[3 * third..];
        // SAFETY: these are the last bytes of both.
        let rest = unsafe {
            to.add(3 * third).copy_from_nonoverlapping(rest.as_ptr(), rest.len());
            std::slice::from_raw_parts(to.add(3 * third), rest.len())
        };
        let bits = (0..ZEROS.len()).filter(|n| third >> n & 1 == 1);
        let factor = bits.map(|n| ZEROS[n]).fold(1 << 31, multiply);
        !add(sums.into_iter().fold(0, |all, sum| multiply(all, factor) ^ sum as u32), rest)
    }

    #[repr(C, packed)]
    struct Word(u64);

    const fn multiply(mut a: u32, mut b: u32) -> u32 {
        let mut product = 0;
        while a != 0 {
            product ^= b * (a >> 31);
            (a, b) = (a << 1, (b >> 1) ^ (POLYNOMIAL * (b & 1)));
        }
        product
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_and_its_sum_are_right_at_every_length_and_alignment() {
        let mut bytes = vec![0; 4 << 20];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        let mut room = vec![MaybeUninit::new(0); bytes.len()];
        for len in (0..3).chain(16_380..16_600).chain([114_660, (3 << 20) - 1]) {
            let (before, from) = (&bytes[..len % 41], &bytes[len % 67..][..len]);
            let (copy, sum) = copy_and_sum(before, from, &mut room[len % 13..][..len]).unwrap();
            assert!(copy == from, "{len}");
            assert_eq!(sum, crc_fast::crc32_iscsi(&[before, from].concat()), "{len}");
        }
        assert_eq!(copy_and_sum(&[], &bytes[..2], &mut room[..1]), None);
    }
}
