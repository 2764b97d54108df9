//! A keyed permutation whose memory does not grow with its length.

use crate::policy::random::{Random, mix};

/// A Feistel network over a few bits reaches too few permutations to be fair, so short ones are
/// drawn into a table.
const TABLE_UP_TO: u64 = 1024;
const ROUNDS: usize = 8;

#[derive(Debug, Clone)]
pub(crate) enum Permutation {
    Table(Vec<u16>),
    Feistel { len: u64, half_bits: u32, keys: [u64; ROUNDS] },
}

impl Permutation {
    /// The order of an epoch. It is the same on every platform and in every release.
    pub fn of_epoch(len: u64, seed: u64, epoch: u64) -> Self {
        Self::new(len, &mut Random::new("tailcut shuffle", &[len, seed, epoch]))
    }

    pub fn new(len: u64, random: &mut Random) -> Self {
        if len <= TABLE_UP_TO {
            let mut table: Vec<u16> = (0..len as u16).collect();
            for i in (1..table.len()).rev() {
                table.swap(i, random.below(i as u64 + 1) as usize);
            }
            return Self::Table(table);
        }
        Self::computed(len, random)
    }

    /// One that is quick to make however short it is, and then not quite uniform.
    pub fn computed(len: u64, random: &mut Random) -> Self {
        let bits = (u64::BITS - len.saturating_sub(1).leading_zeros()).max(6);
        Self::Feistel {
            len,
            half_bits: bits.div_ceil(2),
            keys: std::array::from_fn(|_| random.bits()),
        }
    }

    /// What stands at `place`, which must be below the length.
    pub fn at(&self, place: u64) -> u64 {
        match self {
            Self::Table(table) => table[place as usize].into(),
            Self::Feistel { len, half_bits, keys } => walk(place, *len, *half_bits, |halves| {
                keys.iter().fold(halves, |(left, right), key| {
                    (right, left.wrapping_add(mix(right ^ key)) & mask(*half_bits))
                })
            }),
        }
    }

    /// Where `value`, which must be below the length, stands. A table is searched for it.
    pub fn place_of(&self, value: u64) -> u64 {
        match self {
            Self::Table(table) => {
                table.iter().take_while(|&&held| u64::from(held) != value).count() as u64
            }
            Self::Feistel { len, half_bits, keys } => walk(value, *len, *half_bits, |halves| {
                keys.iter().rfold(halves, |(left, right), key| {
                    (right.wrapping_sub(mix(left ^ key)) & mask(*half_bits), left)
                })
            }),
        }
    }
}

/// The network permutes under four times `len` values. Following the cycle until it is back in
/// range permutes exactly `len` of them.
fn walk(
    mut value: u64,
    len: u64,
    half_bits: u32,
    network: impl Fn((u64, u64)) -> (u64, u64),
) -> u64 {
    loop {
        let (left, right) = network((value >> half_bits, value & mask(half_bits)));
        value = (left << half_bits) + right;
        if value < len {
            return value;
        }
    }
}

fn mask(bits: u32) -> u64 {
    (1 << bits) - 1
}
