//! Read latencies and the slowest objects, over all ranks.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use crate::format::stored::timings::{self, Latencies, seconds};

const SLOWEST: usize = 10;
/// Bars for each factor of ten.
pub(super) const BARS: f64 = 8.0;

#[derive(Default)]
pub(super) struct ReadCollector {
    all: Latencies,
    bars: BTreeMap<i32, (u64, u64)>,
    hedges: u64,
    failed: u64,
    /// The slowest first, and each key once.
    pub slowest: Vec<SlowObject>,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct ReadStats {
    pub count: u64,
    pub hedges: u64,
    /// Reads that a hedge answered first.
    pub rescued: u64,
    pub failed: u64,
    /// With hedges. Without them each is at least this.
    pub percentiles: Vec<Percentile>,
    pub histogram: Vec<Bar>,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct Percentile {
    pub percent: f64,
    pub seconds: f64,
    /// Whether no rescued read was quicker, so that it would be the same without hedges.
    pub same_without_hedges: bool,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct Bar {
    pub from_seconds: f64,
    pub with_hedges: u64,
    /// Those of them that are known to take as long without hedges.
    pub without_hedges: u64,
    /// The others, whose first request was cancelled at this age.
    pub without_hedges_at_least: u64,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct SlowObject {
    pub key: String,
    pub seconds: f64,
    /// It had not come by then.
    pub at_least: bool,
    pub rank: u64,
}

fn bar_of(micros: u64) -> i32 {
    (seconds(micros.max(1)).log10() * BARS).floor() as i32
}

impl ReadCollector {
    pub fn add(&mut self, reads: timings::Reads) {
        self.hedges = self.hedges.saturating_add(reads.hedges);
        self.failed = self.failed.saturating_add(reads.failed);
        for (pairs, rescued) in [(&reads.plain_us, false), (&reads.rescued_us, true)] {
            for &(micros, count) in pairs {
                let before = self.all.count();
                self.all.add(micros, count);
                let bar = self.bars.entry(bar_of(micros)).or_default();
                *(if rescued { &mut bar.1 } else { &mut bar.0 }) += self.all.count() - before;
            }
        }
        self.slowest.extend(reads.slowest.into_iter().map(|read| SlowObject {
            key: read.key,
            seconds: seconds(read.us),
            at_least: !read.answered,
            rank: reads.rank,
        }));
        self.slowest.sort_by(|a, b| b.seconds.total_cmp(&a.seconds).then(a.key.cmp(&b.key)));
        let mut keys = HashSet::new();
        self.slowest.retain(|slow| keys.len() < SLOWEST && keys.insert(slow.key.clone()));
    }

    pub fn reads(&self) -> ReadStats {
        let span = self.bars.keys().next().zip(self.bars.keys().next_back());
        let bar = |bar: i32| {
            let (plain, rescued) = self.bars.get(&bar).copied().unwrap_or_default();
            Bar {
                from_seconds: 10f64.powf(f64::from(bar) / BARS),
                with_hedges: plain + rescued,
                without_hedges: plain,
                without_hedges_at_least: rescued,
            }
        };
        let percentile = |percent: f64| {
            let micros = self.all.quantile(percent / 100.0);
            let same_without_hedges = self.bars.range(..=bar_of(micros)).all(|(_, bar)| bar.1 == 0);
            Percentile { percent, seconds: seconds(micros), same_without_hedges }
        };
        let percents = [50.0, 95.0, 99.0, 99.9, 100.0].into_iter().filter(|_| self.all.count() > 0);
        ReadStats {
            count: self.all.count(),
            hedges: self.hedges,
            rescued: self.bars.values().map(|bar| bar.1).sum(),
            failed: self.failed,
            percentiles: percents.map(percentile).collect(),
            histogram: span.into_iter().flat_map(|(&first, &last)| first..=last).map(bar).collect(),
        }
    }
}
