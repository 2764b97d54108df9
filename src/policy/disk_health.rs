//! When the cache's disk is too slow to be used. It is a store like any other, and can stall.

use std::{collections::BTreeSet, time::Duration};

use super::request::{
    breaker::{Breaker, Threshold},
    latency::at_rate,
};

/// A call is late after this, besides the time that its bytes take at `SLOW_RATE`. A write may have
/// to wait out an owner that is silent.
pub(crate) const LATE_READ: Duration = Duration::from_secs(2);
pub(crate) const LATE_WRITE: Duration = Duration::from_secs(3);
/// Bytes a second that any working disk exceeds.
const SLOW_RATE: f64 = 10e6;
/// Writes go one at a time, so a run of these cannot keep up with any job.
const SLOW_WRITE: Duration = Duration::from_millis(50);
const SLOW_WRITES: Threshold = Threshold::Count(8);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A call under way: when it is late, and a number to tell equals apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Call(Duration, u64);

#[derive(Debug, Default)]
pub(crate) struct DiskHealth {
    /// By [`Access`]. Each has a thread, which bounds them.
    under_way: [BTreeSet<Call>; 2],
    calls: u64,
    writes: Breaker,
}

impl DiskHealth {
    pub fn begin(&mut self, access: Access, bytes: u64, now: Duration) -> Call {
        let allowed = if access == Access::Read { LATE_READ } else { LATE_WRITE };
        self.calls += 1;
        let call = Call(now + allowed + at_rate(bytes, SLOW_RATE), self.calls);
        self.under_way[access as usize].insert(call);
        call
    }

    pub fn end(&mut self, access: Access, call: Call) {
        self.under_way[access as usize].remove(&call);
    }

    /// When the most overdue of these calls is late.
    pub fn late_at(&self, access: Access) -> Option<Duration> {
        self.under_way[access as usize].first().map(|call| call.0)
    }

    /// One sample's write took this long.
    pub fn wrote(&mut self, bytes: u64, took: Duration, now: Duration) {
        if took < SLOW_WRITE + at_rate(bytes, SLOW_RATE) {
            self.writes.answered(now);
        } else if self.writes.is_open() || self.writes.failed(SLOW_WRITES, now) {
            self.writes.trip(now, now);
        }
    }

    /// A write waited for its turn until it was late.
    pub fn fell_behind(&mut self, now: Duration) {
        self.writes.trip(now, now);
    }

    pub fn drops_writes(&self, now: Duration) -> bool {
        self.writes.is_paused(now) || self.late_at(Access::Write).is_some_and(|at| at <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: Duration = Duration::from_millis(1);

    #[test]
    fn writes_are_dropped_while_one_hangs_and_for_a_while_after_a_run_of_slow_ones() {
        let mut disk = DiskHealth::default();
        let call = disk.begin(Access::Write, 10_000_000, MILLI * 1000);
        assert_eq!([4999, 5000].map(|at| disk.drops_writes(MILLI * at)), [false, true]);
        disk.end(Access::Write, call);
        for nth in 0..8 {
            assert!(!disk.drops_writes(MILLI * 9000), "after {nth}");
            disk.wrote(100, MILLI * 200, MILLI * 9000);
        }
        assert_eq!([9999, 10_000].map(|at| disk.drops_writes(MILLI * at)), [true, false]);
        disk.wrote(100, MILLI * 200, MILLI * 10_200);
        assert_eq!([12_199, 12_200].map(|at| disk.drops_writes(MILLI * at)), [true, false]);
        disk.wrote(100, MILLI, MILLI * 12_200);
        disk.wrote(100, MILLI * 200, MILLI * 12_400);
        assert!(!disk.drops_writes(MILLI * 12_400));
    }
}
