//! Which samples of a shard share a request.

use std::ops::Range;

/// A request of this size spends most of its time on bytes, and several still fit a window.
pub(crate) const REQUEST_BYTES: u64 = 4 << 20;
/// Bytes that nobody asked for are read to join two that somebody did, up to this many.
const GAP_BYTES: u64 = 4 << 10;
const MAX_SAMPLES: u64 = 1 << 16;

/// One read of neighbouring samples.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Span {
    pub object: u64,
    pub samples: Range<u64>,
    pub kind: SpanKind,
    /// Its shard's samples share bytes, as sequences do under a short stride.
    pub overlaps: bool,
    /// It is one sample's neighbours, and no more: the first batch must not wait for whole shards.
    pub is_gathered: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum SpanKind {
    /// A file of this size, if that is known.
    File(Option<u64>),
    Bytes(Range<u64>),
    /// Whole blocks, of this many bytes as stored and as decoded.
    Blocks {
        stored: u64,
        decoded: u64,
    },
}

impl SpanKind {
    /// The bytes to be read, if that is known.
    pub fn stored_bytes(&self) -> Option<u64> {
        match self {
            Self::File(size) => *size,
            Self::Bytes(range) => Some(range.end - range.start),
            Self::Blocks { stored, .. } => Some(*stored),
        }
    }
}

impl Span {
    /// Takes in `next`, which lies no earlier, if one read should bring both.
    pub fn merge(&mut self, next: &Self) -> bool {
        if self.object != next.object || next.samples.start < self.samples.start {
            return false;
        }
        if next.samples.end <= self.samples.end {
            return true;
        }
        if self.is_gathered || next.is_gathered {
            return false;
        }
        let count = next.samples.end - self.samples.start;
        // Every sample of a read is copied out of it, however few bytes of its own it has.
        let is_worth_copying = |size: u64| {
            next.samples.start.saturating_sub(self.samples.end).saturating_mul(size) <= GAP_BYTES
                && count.saturating_mul(size) <= 2 * REQUEST_BYTES
        };
        let is_near = |end: u64, theirs: &Range<u64>| match self.overlaps {
            true => is_worth_copying(theirs.end - theirs.start),
            false => theirs.start.checked_sub(end).is_some_and(|gap| gap <= GAP_BYTES),
        };
        match (&mut self.kind, &next.kind) {
            (SpanKind::Bytes(ours), SpanKind::Bytes(theirs))
                if count <= MAX_SAMPLES
                    && is_near(ours.end, theirs)
                    && theirs.end - ours.start <= REQUEST_BYTES =>
            {
                ours.end = theirs.end;
            }
            (
                SpanKind::Blocks { stored, decoded },
                SpanKind::Blocks { stored: more, decoded: more_decoded },
            ) if next.samples.start == self.samples.end
                && stored.saturating_add(*more) <= REQUEST_BYTES =>
            {
                (*stored, *decoded) = (*stored + more, decoded.saturating_add(*more_decoded));
            }
            _ => return false,
        }
        self.samples.end = next.samples.end;
        true
    }
}

/// `range` in parts of at most `size` bytes.
pub(crate) fn split(range: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> + Send {
    let starts = range.clone().step_by(size as usize);
    starts.map(move |start| start..range.end.min(start.saturating_add(size)))
}
