//! Samples that are kept from eviction until another process has read them.

use std::collections::VecDeque;

use super::{owner_client::Usage, table::Table};

/// More than any data loader draws ahead. Beyond it the oldest pins lapse.
const MAX_PINS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Pins {
    /// Each sample's index and segment, oldest first.
    pins: VecDeque<(u64, u64)>,
    /// How many there were after the last look behind the oldest.
    swept: usize,
}

/// Which pins end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unpin {
    /// Those that have been read.
    Read,
    /// All up to the newest that has been read. Those among them that were not may never be.
    Overtaken,
    All,
}

impl Pins {
    /// Says whether it is the segment's first.
    pub fn add(&mut self, usage: &Usage, index: u64, segment: u64) -> bool {
        self.pins.push_back((index, segment));
        usage.pin(segment)
    }

    /// Says whether any ended.
    pub fn end(&mut self, which: Unpin, usage: &Usage, table: &Table) -> bool {
        let is_read = |&(index, _): &(u64, u64)| table.get(index).is_none_or(|slot| !slot.marked);
        // One that nobody reads must not keep all behind it.
        if which == Unpin::Read && self.pins.len() > 2 * self.swept + 16 {
            self.pins.retain(|pin| {
                !is_read(pin) || {
                    usage.unpin(pin.1);
                    false
                }
            });
            self.swept = self.pins.len();
        }
        let count = match which {
            Unpin::Read => self.pins.iter().take_while(|pin| is_read(pin)).count(),
            Unpin::Overtaken => self.pins.iter().rposition(is_read).map_or(0, |last| last + 1),
            Unpin::All => self.pins.len(),
        };
        let count = count.max(self.pins.len().saturating_sub(MAX_PINS));
        self.pins.drain(..count).for_each(|(_, segment)| usage.unpin(segment));
        count > 0
    }
}
