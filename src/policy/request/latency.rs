//! How long a store's reads have been taking, by their size.

use std::{collections::VecDeque, time::Duration};

/// Short enough to follow a brownout within a round of reads, long enough for a 95th percentile.
const REMEMBERED: usize = 128;
const ENOUGH: usize = 16;
/// Percentiles are worked out again after this many reads.
const REFRESH: usize = 8;
/// One for reads of unknown size, one up to 64 KiB, and one for each factor of four beyond.
pub(crate) const CLASSES: usize = 10;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Usual {
    pub median: Duration,
    pub p95: Duration,
}

#[derive(Debug, Default)]
struct Class {
    latest: VecDeque<Duration>,
    seen: usize,
    usual: Option<Usual>,
}

#[derive(Debug, Default)]
pub(crate) struct Latencies([Class; CLASSES]);

impl Latencies {
    pub fn record(&mut self, size: Option<u64>, latency: Duration) {
        let class = &mut self.0[class_of(size)];
        if class.latest.len() == REMEMBERED {
            class.latest.pop_front();
        }
        class.latest.push_back(latency);
        class.seen += 1;
        if class.seen >= ENOUGH && class.seen.is_multiple_of(REFRESH) {
            let mut sorted = Vec::from(class.latest.clone());
            sorted.sort_unstable();
            let at = |percent: usize| sorted[(sorted.len() - 1) * percent / 100];
            class.usual = Some(Usual { median: at(50), p95: at(95) });
        }
    }

    /// A size that is too rare to have figures borrows those of larger reads, which errs late.
    pub fn usual(&self, size: Option<u64>) -> Option<Usual> {
        self.0[class_of(size)..].iter().find_map(|class| class.usual)
    }
}

pub(crate) fn class_of(size: Option<u64>) -> usize {
    let Some(size) = size else { return 0 };
    let bits = u64::BITS - (size.saturating_sub(1) >> 16).leading_zeros();
    (1 + bits.div_ceil(2) as usize).min(CLASSES - 1)
}

/// What these bytes take at this many a second.
pub(crate) fn at_rate(bytes: u64, rate: f64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / rate)
}
