//! Reads the clocks that give a save its place in the order of saving.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::layout::Attempt;
use crate::{Result, download::boot, policy::clock::Offset, store::Uploader};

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

    pub fn age(&self) -> Option<i64> {
        let (_, then) = self.uptime.as_ref().filter(|(id, _)| boot().as_ref() == Some(id))?;
        uptime()?.checked_sub(*then).filter(|age| *age >= 0)
    }
}

/// How far the store's clock is ahead. It is 0 for a store that does not tell the time.
pub(super) async fn offset(store: &Uploader, attempt: Attempt<'_>, last: i64) -> Result<i64> {
    let key = format!("{}/clock", attempt.records());
    let mut range: Option<Offset> = None;
    for _ in 0..MAX_READINGS {
        let Some(time) = store.time(&key).await? else { break };
        let [before, after] = time.between.map(micros);
        let read = Offset::read(before, time.micros, time.tick, after);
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
