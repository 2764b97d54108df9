//! A copy that takes its own CRC-32C. While a large copy waits for memory the sum is free, where a
//! second pass would add a fifth or more.

#[cfg(target_arch = "x86_64")]
mod lanes;
#[cfg(target_arch = "x86_64")]
mod polynomial;

use std::{hint::black_box, mem::MaybeUninit};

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
    // SAFETY: `start` has room for `len` bytes that nothing else borrows.
    let copy = unsafe { copy_to(from, start) };
    Some((copy, super::crc32c(&[before, copy])))
}

/// Returns the copy. `to` must have room for `from`, which nothing else borrows for `'a`.
#[inline]
unsafe fn copy_to<'a>(from: &[u8], to: *mut u8) -> &'a [u8] {
    // SAFETY: the caller's promise, and every byte is written before it is lent.
    unsafe {
        to.copy_from_nonoverlapping(from.as_ptr(), from.len());
        // Or the compiler might sum `from` for the copy.
        std::slice::from_raw_parts(black_box(to), from.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `way` is given what comes before, the bytes to copy and room for them, and returns the sum.
    fn check(way: impl Fn(&[u8], &[u8], &mut [MaybeUninit<u8>]) -> u32) {
        let mut bytes = vec![0; 4 << 20];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        for len in (0..3).chain(16_380..16_700).chain([114_660, (3 << 20) - 1]) {
            let (before, from) = (&bytes[..len % 41], &bytes[len % 67..][..len]);
            let (margin, mut room) = (64 + len % 71, vec![0_u8; len + 256]);
            let mut wanted = room.clone();
            wanted[margin..][..len].copy_from_slice(from);
            let to = &mut room[margin..][..len] as *mut [u8] as *mut [MaybeUninit<u8>];
            // SAFETY: the two have one layout, and nothing uninitialised is written.
            let sum = way(before, from, unsafe { &mut *to });
            assert!(room == wanted, "{len}");
            assert_eq!(sum, crc_fast::crc32_iscsi(&[before, from].concat()), "{len}");
        }
    }

    #[test]
    fn the_copy_and_its_sum_are_right_at_every_length_and_alignment() {
        check(|before, from, to| {
            let (copy, sum) = copy_and_sum(before, from, to).unwrap();
            assert!(copy == from);
            sum
        });
        #[cfg(target_arch = "x86_64")]
        for way in lanes::supported() {
            // SAFETY: the processor supports it, and `to` is as long as `from`.
            check(|before, from, to| unsafe { way(before, from, to.as_mut_ptr().cast()) });
        }
        assert_eq!(copy_and_sum(&[], &[1, 2], &mut [MaybeUninit::new(0)]), None);
    }
}
