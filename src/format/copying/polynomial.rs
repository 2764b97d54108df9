//! Arithmetic modulo Castagnoli's polynomial. In all of these the top bit stands for x^0.

use std::arch::x86_64::{
    _mm_clmulepi64_si128, _mm_crc32_u32, _mm_cvtsi32_si128, _mm_cvtsi128_si64,
};

const POLYNOMIAL: u32 = 0x82F6_3B78;
const ONE: u32 = 1 << 31;
/// What 2^n bytes of zeros multiply a sum by.
const ZEROS: [u32; 64] = {
    let (mut factors, mut n) = ([x_to_the(8); 64], 1);
    while n < factors.len() {
        factors[n] = multiply_by_bits(factors[n - 1], factors[n - 1]);
        n += 1;
    }
    factors
};

pub const fn x_to_the(mut exponent: u32) -> u32 {
    let mut power = ONE;
    while exponent > 0 {
        (power, exponent) = (times_x(power), exponent - 1);
    }
    power
}

/// Carries `first` on over stretches of `len` bytes each, given their own sums, begun from zero.
#[target_feature(enable = "sse4.2,pclmulqdq")]
pub fn join(first: u32, stretches: &[u32], len: usize) -> u32 {
    let bits = (0..usize::BITS - len.leading_zeros()).filter(|n| len >> n & 1 == 1);
    let factor = bits.fold(ONE, |factor, n| multiply(factor, ZEROS[n as usize]));
    stretches.iter().fold(first, |all, sum| multiply(all, factor) ^ sum)
}

#[target_feature(enable = "sse4.2,pclmulqdq")]
fn multiply(a: u32, b: u32) -> u32 {
    let (a, b) = (_mm_cvtsi32_si128(a as i32), _mm_cvtsi32_si128(b as i32));
    let product = (_mm_cvtsi128_si64(_mm_clmulepi64_si128::<0>(a, b)) as u64) << 1;
    // The low half has the terms from x^32 up, which summing it reduces.
    _mm_crc32_u32(0, product as u32) ^ (product >> 32) as u32
}

const fn multiply_by_bits(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        (a, b) = (a << 1, times_x(b));
    }
    product
}

const fn times_x(a: u32) -> u32 {
    (a >> 1) ^ (POLYNOMIAL * (a & 1))
}
