//! The segments that hold a lead in a full cache, and when each may be written over.
//!
//! One that the consumer has passed is let go only when the next is needed. Sooner, other samples
//! would take its room, and the lead would evict ever more of those to get it back.

use std::collections::VecDeque;

use super::lead::Place;

#[derive(Debug)]
struct Segment {
    id: u64,
    size: u64,
    /// Of samples that are still to come, all of which lie before `until`.
    live: u64,
    until: Place,
}

#[derive(Debug, Default)]
pub(crate) struct LeadSegments {
    /// Oldest first.
    segments: VecDeque<Segment>,
    /// The furthest that is on its way, and what the consumer no longer needs from the disk.
    furthest: Place,
    passed: Place,
}

impl LeadSegments {
    pub fn ask_up_to(&mut self, place: Place) {
        self.furthest = self.furthest.max(place);
    }

    /// Nothing beyond `pending` is on its way any more.
    pub fn pass(&mut self, place: Place, pending: Option<Place>) {
        (self.passed, self.furthest) = (place, pending.unwrap_or(place));
        self.segments.iter_mut().filter(|it| it.until < place).for_each(|it| it.live = 0);
    }

    /// Says whether the segment is a new one.
    pub fn wrote(&mut self, id: u64, bytes: u64) -> bool {
        let is_new = self.segments.back().is_none_or(|last| last.id != id);
        if is_new {
            self.segments.push_back(Segment { id, size: 0, live: 0, until: self.furthest });
        }
        if let Some(last) = self.segments.back_mut() {
            (last.size, last.live, last.until) =
                (last.size + bytes, last.live + bytes, last.until.max(self.furthest));
        }
        is_new
    }

    /// Those to let go before another is made: one, and more if together they exceed the `room`.
    pub fn recycle(&mut self, room: u64) -> Vec<u64> {
        let (mut ids, mut held) = (Vec::new(), self.segments.iter().map(|it| it.size).sum::<u64>());
        self.segments.retain(|segment| {
            let goes = segment.until < self.passed && (ids.is_empty() || held > room);
            if goes {
                held -= segment.size;
                ids.push(segment.id);
            }
            !goes
        });
        ids
    }

    pub fn live_bytes(&self) -> u64 {
        self.segments.iter().map(|it| it.live).sum()
    }

    /// Whether this segment is held until the consumer has passed `place`.
    pub fn holds(&self, id: u64, place: Place) -> bool {
        self.segments.iter().rev().any(|it| it.id == id && it.until >= place)
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.segments.iter().map(|it| it.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_goes_once_it_is_passed_and_another_is_needed() {
        let (mut segments, at) = (LeadSegments::default(), |position| Place { epoch: 3, position });
        for id in 1..=4 {
            segments.ask_up_to(at(id * 100));
            assert!(segments.wrote(id, 6) && !segments.wrote(id, 4));
        }
        segments.pass(at(100), None);
        assert_eq!((segments.recycle(0), segments.live_bytes()), (vec![], 40));
        assert!(segments.holds(2, at(200)) && !segments.holds(2, at(201)));
        segments.pass(Place { epoch: 4, position: 0 }, None);
        assert_eq!((segments.recycle(40), segments.live_bytes()), (vec![1], 0));
        assert_eq!(segments.recycle(10), [2, 3]);
    }
}
