//! Reads that neighbours share.

use std::ops::Range;

use crate::policy::request::merging::{Span, SpanKind};

const MIB: u64 = 1 << 20;

fn bytes(samples: Range<u64>, range: Range<u64>) -> Span {
    Span { object: 3, samples, kind: SpanKind::Bytes(range), overlaps: false, is_gathered: false }
}

fn blocks(samples: Range<u64>, stored: u64, decoded: u64) -> Span {
    Span {
        object: 3,
        samples,
        kind: SpanKind::Blocks { stored, decoded },
        overlaps: false,
        is_gathered: false,
    }
}

/// A span that takes nothing in must stay as it was.
fn joined(first: &Span, next: Span) -> Option<Span> {
    let mut span = first.clone();
    let merged = span.merge(&next);
    assert!(merged || span == *first);
    merged.then_some(span)
}

#[test]
fn neighbours_share_a_read_across_a_small_gap_and_up_to_a_bound() {
    let (first, most) = (bytes(10..12, 1000..2000), 1000 + 4 * MIB);
    for (next, span) in [
        (bytes(12..13, 2000..2500), Some(bytes(10..13, 1000..2500))),
        (bytes(10..11, 1000..1500), Some(first.clone())),
        (bytes(11..12, 1500..2000), Some(first.clone())),
        (bytes(20..21, 6096..most), Some(bytes(10..21, 1000..most))),
        (bytes(65_545..65_546, 2000..2001), Some(bytes(10..65_546, 1000..2001))),
        (bytes(65_546..65_547, 2000..2001), None),
        (bytes(20..21, 6097..7000), None),
        (bytes(20..21, 2000..most + 1), None),
        (bytes(12..13, 1999..2500), None),
        (bytes(9..10, 500..1000), None),
        (Span { object: 4, ..bytes(12..13, 2000..2500) }, None),
    ] {
        assert_eq!(joined(&first, next.clone()), span, "{next:?}");
    }
}

#[test]
fn blocks_share_a_read_only_if_they_touch_and_files_never_do() {
    let first = blocks(10..20, MIB, 7);
    assert_eq!(joined(&first, blocks(20..30, 3 * MIB, 8)), Some(blocks(10..30, 4 * MIB, 15)));
    assert_eq!(joined(&first, blocks(20..30, 3 * MIB + 1, 8)), None);
    assert_eq!(joined(&first, blocks(21..30, 1, 8)), None);
    let file = |index| Span {
        object: index,
        samples: index..index + 1,
        kind: SpanKind::File(None),
        overlaps: false,
        is_gathered: false,
    };
    assert_eq!(joined(&file(1), file(2)), None);
}

#[test]
fn samples_that_overlap_share_a_read_unless_copying_them_would_cost_more() {
    let row = |stride: u64, row: u64| Span {
        overlaps: true,
        ..bytes(row..row + 1, row * stride..row * stride + 8194)
    };
    let both = Span { overlaps: true, ..bytes(5..7, 40_960..57_346) };
    assert_eq!(joined(&row(8192, 5), row(8192, 6)), Some(both));
    assert_eq!(joined(&row(2, 5), row(2, 900)), None);
    let mut run = row(2, 0);
    assert_eq!((1..5000).take_while(|&nth| run.merge(&row(2, nth))).count(), 1022);
}
