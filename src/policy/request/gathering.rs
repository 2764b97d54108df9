//! When a miss under a full shuffle brings its neighbours in the shard along.
//!
//! A small sample costs a request, however few its bytes. If the node will read its neighbours too,
//! and can keep them until then, one request serves them all. That takes the epoch's bytes early.

use std::{ops::Range, time::Duration};

/// A request of this size takes hardly longer than the smallest.
const BYTES: u64 = 128 << 10;
/// Neighbours that are larger than their shard's mean are read together only up to here.
pub(crate) const MOST_BYTES: u64 = 2 * BYTES;
/// Fewer save little, and more take long to write.
const ROWS: (u64, u64) = (4, 32);
/// What is read in vain then stays under a fifth of what is needed.
const LEAST_SHARE: f64 = 0.85;
/// A consumer whose samples last this long can be fed by a request for each.
const SLOW_CONSUMER: Duration = Duration::from_micros(250);
/// So much of its time shows that it is one.
const TELLING: Duration = Duration::from_millis(100);
/// With less than this in hand, such a consumer comes before the saving.
const RESERVE: Duration = Duration::from_millis(500);

/// The rows that are read with `row`, in a shard of so many `rows` and `bytes`.
pub(crate) fn neighbours(row: u64, rows: u64, bytes: u64) -> Option<Range<u64>> {
    let count = (BYTES / (bytes / rows.max(1)).max(1)).min(ROWS.1);
    let first = (count >= ROWS.0).then(|| row / count * count)?;
    Some(first..rows.min(first + count))
}

/// For a dataset of which the node reads these shares: in what is left of this epoch, and in each of
/// so many more.
pub(crate) fn is_worthwhile(now: f64, (later, epochs): (f64, u64)) -> bool {
    let unread = |share: f64| 1.0 - share.min(1.0);
    1.0 - unread(now) * unread(later).powf(epochs as f64) >= LEAST_SHARE
}

/// A consumer waits for the first items that it has `drawn`, so those come without their neighbours,
/// unless they are a good part of all that are `left`. Returns how many do.
pub(crate) fn spared(drawn: u64, left: u64) -> u64 {
    if drawn <= left / ROWS.1 { drawn } else { 0 }
}

/// Whether the link has room for it, by a consumer that has spent `own_time` on the items that it was
/// `served`, and has so many more `ready`. One that is faster waits for the store either way.
pub(crate) fn is_affordable(own_time: Duration, served: u64, ready: u64) -> bool {
    let each = own_time.div_f64(served.max(1) as f64);
    own_time < TELLING
        || each < SLOW_CONSUMER
        || each.as_secs_f64() * ready as f64 >= RESERVE.as_secs_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_neighbours_of_small_samples_divide_their_shard() {
        let of = |row, size: u64| neighbours(row, 70, 70 * size);
        assert_eq!([of(31, 100), of(32, 4096), of(69, 4096)], [0..32, 32..64, 64..70].map(Some));
        assert_eq!([of(5, 32 << 10), of(5, 33 << 10)], [Some(4..8), None]);
    }

    #[test]
    fn only_a_node_that_will_read_nearly_all_gathers() {
        assert!(is_worthwhile(1.0, (1.0, 0)) && is_worthwhile(0.1, (1.0, 1)));
        assert!(!is_worthwhile(0.25, (0.25, 5)) && is_worthwhile(0.25, (0.25, 6)));
    }

    #[test]
    fn the_first_batches_come_alone_where_that_costs_few_requests() {
        assert_eq!([spared(160, 19_200), spared(160, 2000)], [160, 0]);
    }

    #[test]
    fn a_slow_consumer_that_runs_short_comes_first() {
        let second = Duration::from_secs(1);
        assert!(!is_affordable(second, 1000, 499) && is_affordable(second, 1000, 501));
        assert!(is_affordable(second, 5000, 0) && is_affordable(second / 20, 1, 0));
    }
}
