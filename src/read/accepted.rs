//! Remembers which record was found to be a file's. Working that out from the file's key and version
//! takes an eighth of a small hit's time.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering},
};

use crate::{format::stored::segment::Identity, sys::prefetch::Upcoming};

/// More files share these slots.
const MAX_SLOTS: u64 = 1 << 19;

/// For each slot, 64 bits of a sample's number and the identity that was accepted for it.
#[derive(Default)]
pub(super) struct Accepted(OnceLock<Box<[AtomicU64]>>);

impl Accepted {
    pub fn prefetch(&self, index: u64) {
        self.slot(index).into_iter().for_each(|slot| Upcoming::from(slot).prefetch(1));
    }

    pub fn contains(&self, index: u64, stored: &Identity) -> bool {
        self.slot(index).is_some_and(|slot| slot.load(Ordering::Relaxed) == digest(index, stored))
    }

    /// The first call makes room for a dataset of so many `samples`.
    pub fn insert(&self, index: u64, stored: &Identity, samples: u64) {
        let slots = samples.min(MAX_SLOTS).next_power_of_two();
        self.0.get_or_init(|| (0..slots).map(|_| AtomicU64::new(0)).collect());
        self.slot(index).inspect(|slot| slot.store(digest(index, stored), Ordering::Relaxed));
    }

    fn slot(&self, index: u64) -> Option<&AtomicU64> {
        self.0.get().and_then(|slots| slots.get(index as usize & (slots.len() - 1)))
    }
}

/// The object and the version are hashes already. Never 0, which is an empty slot.
fn digest(index: u64, stored: &Identity) -> u64 {
    let numbers = index.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ stored.position.rotate_left(32);
    (stored.note(0).object ^ stored.version ^ numbers).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_known_only_for_the_sample_that_it_was_accepted_for() {
        let of = |key: &str, version| Identity::new(&blake3::hash(b""), key.as_bytes(), version);
        let (accepted, stored) = (Accepted::default(), of("a", "1"));
        assert!(!accepted.contains(5, &stored));
        accepted.insert(5, &stored, u64::MAX);
        assert!(accepted.contains(5, &stored));
        assert!(![4, 5 + MAX_SLOTS].iter().any(|&index| accepted.contains(index, &stored)));
        let others = [of("b", "1"), of("a", "2"), of("a", ""), Identity { position: 1, ..stored }];
        assert!(!others.iter().any(|other| accepted.contains(5, other)));
    }
}
