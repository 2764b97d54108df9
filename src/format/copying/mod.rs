//! A copy that takes its own CRC-32C. While a large copy waits for memory the sum is free, where a
//! second pass would add a fifth or more.

#[cfg(target_arch = "x86_64")]
mod lanes;
#[cfg(target_arch = "x86_64")]
mod polynomial;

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
    if len >= lanes::WORTHWHILE
        && let Some(way) = lanes::supported().next()
    {
        // SAFETY: the processor supports it, and `start` has room for `len` bytes that nothing
        // else borrows. The call writes them all.
        unsafe {
            let sum = way(before, from, start);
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Each case is what comes before, the bytes to copy and room for them.
    fn at_every_length_and_alignment(check: impl Fn(&[u8], &[u8], &mut [MaybeUninit<u8>], u32)) {
        let mut bytes = vec![0; 4 << 20];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        let mut room = vec![MaybeUninit::new(0); bytes.len()];
        for len in (0..3).chain(16_380..16_700).chain([114_660, (3 << 20) - 1]) {
            let (before, from) = (&bytes[..len % 41], &bytes[len % 67..][..len]);
            let sum = crc_fast::crc32_iscsi(&[before, from].concat());
            check(before, from, &mut room[len % 13..][..len], sum);
        }
    }

    #[test]
    fn the_copy_and_its_sum_are_right() {
        at_every_length_and_alignment(|before, from, room, sum| {
            assert!(copy_and_sum(before, from, room) == Some((from, sum)), "{}", from.len());
        });
        assert_eq!(copy_and_sum(&[], &[1, 2], &mut [MaybeUninit::new(0)]), None);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn so_are_those_of_the_ways_that_older_processors_take() {
        for way in lanes::supported().skip(1) {
            at_every_length_and_alignment(|before, from, _, sum| {
                let mut copy = vec![0; from.len()];
                // SAFETY: the processor supports it, and `copy` is as long as `from`.
                let taken = unsafe { way(before, from, copy.as_mut_ptr()) };
                assert!(copy == from && taken == sum, "{}", from.len());
            });
        }
    }
}
