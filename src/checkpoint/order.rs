//! Gives a save its place in the order of saving, by the store's clock.

use std::{
    sync::Mutex,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{layout::Attempt, tracker::SaveTracker};
use crate::{
    Result,
    download::boot,
    format::stored::checkpoint::{Head, LAST_ORDER},
    policy::clock::{self, Offset},
    store::Uploader,
    sys::Lock,
};

/// A store that tells whole seconds is asked this often, until one begins.
const PAUSE: Duration = Duration::from_millis(20);
const MAX_READINGS: usize = 60;

/// What is noted when a save begins, beside the node's time. The store is not asked then.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct SaveStart {
    /// The earliest order that puts it after every checkpoint that its process had seen.
    pub after: u64,
    /// The node's boot id, and the microseconds since. Nobody sets that clock.
    uptime: Option<(String, i64)>,
}

impl SaveStart {
    pub fn now(after: u64) -> Self {
        Self { after, uptime: boot().zip(uptime()) }
    }

    fn age(&self) -> Option<i64> {
        let (_, then) = self.uptime.as_ref().filter(|(id, _)| boot().as_ref() == Some(id))?;
        uptime()?.checked_sub(*then).filter(|age| *age >= 0)
    }
}

/// `head`, whose order is by the node's clock, as it goes to the store.
pub(super) async fn in_store(
    store: &Uploader,
    tracker: &Mutex<SaveTracker>,
    head: &Head,
    began: &SaveStart,
) -> Result<Head> {
    let last = tracker.locked().offset;
    let measured = offset(store, Attempt::of(head), last).await?;
    let mut tracker = tracker.locked();
    // Of two uploads that measure at once the first counts, so that their saves keep their order.
    if tracker.offset == last {
        tracker.offset = measured;
    }
    let (now, age) = (micros(SystemTime::now()), began.age());
    let order = clock::order(head.order as i64, now, age, tracker.offset, began.after);
    tracker.newest = tracker.newest.max(order);
    Ok(Head { order: order.min(LAST_ORDER), ..head.clone() })
}

/// How far the store's clock is ahead. It is 0 for a store that does not tell the time.
async fn offset(store: &Uploader, attempt: Attempt<'_>, last: i64) -> Result<i64> {
    let key = format!("{}/clock", attempt.records());
    let mut range: Option<Offset> = None;
    for _ in 0..MAX_READINGS {
        let Some((before, time, after)) = store.time(&key).await? else { break };
        let read = Offset::read(micros(before), time.micros, time.tick, micros(after));
        let known = *range.insert(range.map_or(read, |known| known.and(read)));
        if let Some(offset) = known.settled(last) {
            return Ok(offset);
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(range.map_or(last, Offset::middle))
}

pub(super) fn micros(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

#[cfg(target_os = "linux")]
fn uptime() -> Option<i64> {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    Some(time.tv_sec * 1_000_000 + time.tv_nsec / 1000)
}

#[cfg(not(target_os = "linux"))]
fn uptime() -> Option<i64> {
    None
}
