//! What the store does with a job's requests.

use std::{ops::Range, time::Duration};

use crate::policy::{
    random::{Random, mix},
    request::attempts::Failure,
    tests::{ms, store::Reply},
};

/// A read takes 30 to 50 ms unless one of these befalls it. Shares are in millionths.
#[derive(Debug, Clone, Default)]
pub struct Faults {
    /// Requests that take 1 to 5 s, by chance.
    pub stalls: u64,
    /// Samples for which every request takes 5 s.
    pub sick: u64,
    /// The same for these samples, which lie together as a class does.
    pub sick_folder: Range<u64>,
    /// Requests that are never answered.
    pub hangs: u64,
    /// Requests whose connection breaks.
    pub errors: u64,
    /// In these milliseconds, every request takes so many times as long.
    pub brownout: Option<(Range<u64>, u32)>,
    /// In these milliseconds, every request fails or, if it is silent, is never answered.
    pub outage: Option<(Range<u64>, bool)>,
}

impl Faults {
    pub(super) fn reply(
        &self,
        seed: u64,
        mut items: Range<u64>,
        at: Duration,
        random: &mut Random,
    ) -> Reply {
        let usual = Duration::from_micros(30_000 + random.below(20_000));
        let slowdown =
            self.brownout.as_ref().filter(|(when, _)| when.contains(&(at.as_millis() as u64)));
        let is_sick = |item| {
            mix(mix(seed) ^ item) % 1_000_000 < self.sick || self.sick_folder.contains(&item)
        };
        let outage =
            self.outage.as_ref().filter(|(when, _)| when.contains(&(at.as_millis() as u64)));
        match random.below(1_000_000) {
            _ if outage.is_some_and(|&(_, is_silent)| is_silent) => Reply::Silence,
            _ if outage.is_some() => Reply::Error(usual, Failure::Transient),
            _ if items.any(is_sick) => Reply::Whole(ms(5000)),
            lot if lot < self.stalls => Reply::Whole(ms(1000 + random.below(4000))),
            lot if lot < self.stalls + self.hangs => Reply::Silence,
            lot if lot < self.stalls + self.hangs + self.errors => {
                Reply::Error(usual, Failure::Transient)
            }
            _ => Reply::Whole(usual * slowdown.map_or(1, |(_, times)| *times)),
        }
    }
}
