//! When a save began by the store's clock, whatever the node's says. Times are in microseconds.

/// Readings are repeated until the store's clock is known this closely.
const CLOSE: i64 = 30_000;
/// One slow reading is not taken for a far store.
const FEWEST_SLOW: u32 = 4;
/// A clock that has gained or lost more than this on the node's uptime has been set.
const SET: i64 = 1_000_000;

/// How far the store's clock may be ahead of the node's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Offset {
    least: i64,
    most: i64,
    /// How long the quickest reading took, which no number of readings gets below.
    round_trip: i64,
    readings: u32,
}

impl Offset {
    /// Between the node's `before` and `after`, the store's clock was at most `tick` past `store`.
    pub fn read(before: i64, store: i64, tick: i64, after: i64) -> Self {
        Self {
            least: store.saturating_sub(after),
            most: store.saturating_add(tick).saturating_sub(before),
            round_trip: after.saturating_sub(before),
            readings: 1,
        }
    }

    /// With a further reading. If the two disagree, a clock has been set.
    pub fn and(self, next: Self) -> Self {
        let both = Self {
            least: self.least.max(next.least),
            most: self.most.min(next.most),
            round_trip: self.round_trip.min(next.round_trip),
            readings: self.readings + 1,
        };
        if both.least <= both.most { both } else { next }
    }

    /// The offset to go by, unless more readings are needed. That of the last save holds while it
    /// may be true, so that a right clock is left as it is, and saves keep their order.
    pub fn settled(self, last: i64) -> Option<i64> {
        if (self.least.saturating_sub(CLOSE)..=self.most.saturating_add(CLOSE)).contains(&last) {
            return Some(last);
        }
        let unavoidable =
            if self.readings < FEWEST_SLOW { 0 } else { self.round_trip.saturating_mul(2) };
        (self.most.saturating_sub(self.least) <= CLOSE.saturating_add(unavoidable))
            .then(|| self.middle())
    }

    pub fn middle(self) -> i64 {
        self.least.midpoint(self.most)
    }
}

/// The order of a save that began at `saved` by the node's clock, which says `now`. `age` is how long
/// ago that was, if the node has been up since. It is not before `after`.
pub(crate) fn order(saved: i64, now: i64, age: Option<i64>, offset: i64, after: u64) -> u64 {
    let began = match age.map(|age| now.saturating_sub(age)) {
        Some(began) if began.abs_diff(saved) > SET as u64 => began,
        Some(_) => saved,
        None => saved.min(now),
    };
    after.max(began.saturating_add(offset).max(0) as u64)
}

/// The order of a record that went by its node's clock, and that the store dated `written`.
pub(crate) fn believed(order: u64, written: Option<u64>) -> u64 {
    written.filter(|written| order > written.saturating_add(2 * SET as u64)).unwrap_or(order)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000;

    /// Reads a store that tells whole seconds, every 20 ms, and says how often.
    fn measure(ahead: i64, mut now: i64) -> (i64, u32) {
        let mut known: Option<Offset> = None;
        for readings in 1.. {
            let store = (now + 1000 + ahead) / SECOND * SECOND;
            let read = Offset::read(now, store, SECOND, now + 2000);
            known = Some(known.map_or(read, |known| known.and(read)));
            if let Some(offset) = known.and_then(|known| known.settled(0)) {
                return (offset, readings);
            }
            now += 20_000;
        }
        unreachable!()
    }

    #[test]
    fn a_right_clock_is_read_once_and_a_wrong_one_is_measured_within_a_second() {
        for start in (1000 * SECOND..1001 * SECOND).step_by(7919) {
            assert_eq!(measure(0, start), (0, 1));
            for ahead in [-600 * SECOND - 1234, 3 * SECOND + 500_000] {
                let (offset, readings) = measure(ahead, start);
                assert!((offset - ahead).abs() < 20_000 && readings <= 52, "{offset} {readings}");
            }
        }
    }

    #[test]
    fn a_clock_that_is_set_between_a_save_and_its_upload_does_not_move_the_save() {
        let at = |seconds| seconds * SECOND;
        for saved in [at(100), at(700), at(40)] {
            assert_eq!(order(saved, at(105), Some(at(5)), 0, 0), at(100) as u64);
        }
        assert_eq!(order(at(700), at(705), None, at(-600), 0), at(100) as u64);
        assert_eq!(order(at(700), at(105), None, 0, 0), at(105) as u64);
        assert_eq!(order(at(100), at(105), None, 0, u64::MAX), u64::MAX);
    }
}
