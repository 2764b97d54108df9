//! Several stretches side by side, which keeps both the memory and the summing units busy.

use std::arch::x86_64::{
    __m512i, _MM_HINT_ET0, _MM_HINT_T1, _mm_crc32_u8, _mm_crc32_u64, _mm_prefetch, _mm_set_epi64x,
    _mm512_broadcast_i32x4, _mm512_clmulepi64_epi128, _mm512_setzero_si512, _mm512_storeu_si512,
    _mm512_xor_si512,
};

use super::{
    copy_to,
    polynomial::{join, x_to_the},
};

pub const WORTHWHILE: usize = 16 << 10;
const LINE: usize = 64;
const READ_AHEAD: usize = 1024;
const WRITE_AHEAD: usize = 512;

/// Copies its second argument to its third, and returns the sum of its first and the copy. The
/// third must have room for the second, outside it.
pub type Way = unsafe fn(&[u8], &[u8], *mut u8) -> u32;

/// The ways that this processor has the instructions for, the fastest first.
pub fn supported() -> impl Iterator<Item = Way> {
    let words = is_x86_feature_detected!("sse4.2")
        && is_x86_feature_detected!("pclmulqdq")
        && is_x86_feature_detected!("avx2");
    let lines = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq");
    [(words && lines).then_some(by_lines as Way), words.then_some(by_words)].into_iter().flatten()
}

/// Each lane keeps one line whose sum is that of all its lines so far.
#[target_feature(enable = "sse4.2,pclmulqdq,avx512f,vpclmulqdq")]
unsafe fn by_lines(before: &[u8], from: &[u8], to: *mut u8) -> u32 {
    const BITS: u32 = 8 * LINE as u32;
    // These move the two words of each 16 bytes on by a line. A product gains 33 places by itself.
    let (early, late) = const { (x_to_the(BITS + 64 - 33), x_to_the(BITS - 33)) };
    let factors = _mm512_broadcast_i32x4(_mm_set_epi64x(late.into(), early.into()));
    // SAFETY: the caller's promise.
    let (first, from, to) = unsafe { align(before, from, to) };
    let mut lanes = [_mm512_setzero_si512(); 4];
    let len = from.len() / (lanes.len() * LINE) * LINE;
    for line in (0..len).step_by(LINE) {
        for (nth, lane) in lanes.iter_mut().enumerate() {
            let at = nth * len + line;
            look_ahead(from, to, at);
            // SAFETY: the line ends within the last lane, so within both. Loading once makes what
            // is stored and what is summed the same bytes.
            let next = unsafe {
                let next = load_once(from.as_ptr().add(at));
                _mm512_storeu_si512(to.add(at).cast(), next);
                next
            };
            let early = _mm512_clmulepi64_epi128::<0x00>(*lane, factors);
            let late = _mm512_clmulepi64_epi128::<0x11>(*lane, factors);
            *lane = _mm512_xor_si512(_mm512_xor_si512(early, late), next);
        }
    }
    let sums = lanes.map(|lane| {
        // SAFETY: both are 64 bytes of integers.
        let line: [u8; LINE] = unsafe { std::mem::transmute(lane) };
        add(0, &line)
    });
    // SAFETY: the caller's promise, and the lanes have been copied.
    unsafe { finish(first, &sums, len, from, to) }
}

/// A volatile read of an unaligned vector is split into words, so this names the instruction.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn load_once(from: *const u8) -> __m512i {
    let line;
    // SAFETY: the caller has a line to read there, and nothing else is touched.
    unsafe {
        std::arch::asm!(
            "vmovdqu64 {}, [{}]",
            out(zmm_reg) line,
            in(reg) from,
            options(readonly, nostack, preserves_flags),
        );
    }
    line
}

#[target_feature(enable = "sse4.2,pclmulqdq,avx2")]
unsafe fn by_words(before: &[u8], from: &[u8], to: *mut u8) -> u32 {
    #[repr(C, packed)]
    struct Word(u64);

    // SAFETY: the caller's promise.
    let (first, from, to) = unsafe { align(before, from, to) };
    let mut sums = [0; 3];
    let len = from.len() / (sums.len() * LINE) * LINE;
    for line in (0..len).step_by(LINE) {
        for (nth, sum) in sums.iter_mut().enumerate() {
            let at = nth * len + line;
            look_ahead(from, to, at);
            // SAFETY: the line ends within the last lane, so within both. The volatile reads keep
            // the compiler from summing `from` for the copy.
            unsafe {
                to.add(at).copy_from_nonoverlapping(from.as_ptr().add(at), LINE);
                for word in 0..LINE / 8 {
                    let Word(word) = to.add(at).cast::<Word>().add(word).read_volatile();
                    *sum = _mm_crc32_u64(*sum, word);
                }
            }
        }
    }
    // SAFETY: the caller's promise, and the lanes have been copied.
    unsafe { finish(first, &sums.map(|sum| sum as u32), len, from, to) }
}

#[inline]
fn look_ahead(from: &[u8], to: *mut u8, at: usize) {
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(from.as_ptr().wrapping_add(at + READ_AHEAD).cast());
        _mm_prefetch::<_MM_HINT_ET0>(to.wrapping_add(at + WRITE_AHEAD).cast());
    }
}

/// Copies until `to` is at the start of a line, since Intel's processors are much slower at stores
/// that straddle two. Returns the sum so far, and what is left of `from` and `to`.
#[target_feature(enable = "sse4.2")]
unsafe fn align<'a>(before: &[u8], from: &'a [u8], to: *mut u8) -> (u32, &'a [u8], *mut u8) {
    let (head, rest) = from.split_at((to.addr().wrapping_neg() % LINE).min(from.len()));
    // SAFETY: `to` has room for `from`, and these are the first bytes of both.
    unsafe { (add(add(!0, before), copy_to(head, to)), rest, to.add(head.len())) }
}

/// Copies what follows lanes of `len` bytes each, and returns the sum of everything.
#[target_feature(enable = "sse4.2,pclmulqdq")]
unsafe fn finish(first: u32, sums: &[u32], len: usize, from: &[u8], to: *mut u8) -> u32 {
    let done = sums.len() * len;
    // SAFETY: `to` has room for `from`, and these are the last bytes of both.
    let rest = unsafe { copy_to(&from[done..], to.add(done)) };
    !add(join(first, sums, len), rest)
}

#[target_feature(enable = "sse4.2")]
fn add(sum: u32, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|word| u64::from_le_bytes(*word));
    let sum = words.fold(sum.into(), |sum, word| _mm_crc32_u64(sum, word));
    rest.iter().fold(sum as u32, |sum, &byte| _mm_crc32_u8(sum, byte))
}
