//! The segments that a process has open for reading.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;

use crate::sys::{descriptor_limit, raise_descriptor_limit};

/// A full cache has 256 to 1,000 segments of the largest size, and small ones beside them.
const AT_FIRST: u64 = 1024;
const AT_MOST: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// Segments may take one descriptor in this many.
const SHARE: u64 = 4;
/// After this many that were closed for lack of room have been opened again, there is more room.
const REOPENED: u32 = 64;

pub(super) struct OpenSegments<T> {
    pub open: LruCache<u64, Arc<T>>,
    closed: LruCache<u64, ()>,
    reopened: u32,
}

impl<T> OpenSegments<T> {
    pub fn new() -> Self {
        let open = LruCache::new(at_least_one((descriptor_limit() / SHARE).min(AT_FIRST)));
        Self { open, closed: LruCache::sparse(AT_MOST), reopened: 0 }
    }

    pub fn add(&mut self, segment: u64, file: Arc<T>) {
        self.reopened += u32::from(self.closed.pop(&segment).is_some());
        if self.reopened == REOPENED {
            let wanted = (self.open.cap().get() * 2).min(AT_MOST.get()) as u64;
            let allowed = raise_descriptor_limit(wanted * SHARE) / SHARE;
            self.open.resize(at_least_one(wanted.min(allowed)));
            self.reopened = 0;
        }
        if let Some((oldest, _)) = self.open.push(segment, file).filter(|(it, _)| *it != segment) {
            self.closed.put(oldest, ());
        }
    }
}

fn at_least_one(count: u64) -> NonZeroUsize {
    NonZeroUsize::new(count as usize).unwrap_or(NonZeroUsize::MIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_segments_than_were_expected_are_not_opened_over_and_over() {
        let mut segments = OpenSegments::new();
        let mut opens = |count: u64| {
            let is_opened = |&segment: &u64| {
                let is_closed = segments.open.get(&segment).is_none();
                is_closed.then(|| segments.add(segment, Arc::new(())));
                is_closed
            };
            (0..count).filter(is_opened).count()
        };
        let passes = [(); 6].map(|()| opens(AT_FIRST + 1));
        assert_eq!((passes[0], passes[5]), (AT_FIRST as usize + 1, 0));
    }
}
