//! Keeps the window full.

use std::sync::{Arc, Mutex};

use super::{Feed, Slot, index_at};
use crate::epoch::lookup::{Ahead, Lookup, Misses};

/// One thread looks up this many samples, or bytes, at a time.
const LOOKUP_SAMPLES: usize = 64;
const LOOKUP_BYTES: u64 = 4 << 20;

impl Feed {
    /// Notes that a sample has left the window, and tops it up when enough have.
    pub(super) fn made_room(&mut self) {
        self.taken += 1;
        if self.taken >= (self.slots.len() / 8).min(LOOKUP_SAMPLES) {
            self.top_up();
        }
    }

    /// Fills the window: from this epoch, and when that is all asked for, from the next.
    pub(super) fn top_up(&mut self) {
        self.taken = 0;
        let setup = self.setup.clone();
        let fetcher = setup.data.fetcher();
        let (step, step_bytes) = setup.step;
        let new_misses = || {
            Arc::new(Misses {
                fetcher: fetcher.clone(),
                inbox: Arc::downgrade(&self.inbox),
                found: Mutex::default(),
            })
        };
        let mut together = None;
        loop {
            let (mut samples, mut bytes) = (Vec::new(), 0);
            while samples.len() < LOOKUP_SAMPLES
                && bytes < LOOKUP_BYTES
                && self.schedule.has_room_for_a_step(step, step_bytes)
            {
                let mut index = 0;
                let size_of = |position| {
                    index = index_at(&setup, &self.plan, self.script.as_ref(), position);
                    let size = fetcher.size(index);
                    bytes = size.saturating_add(bytes);
                    size
                };
                let Some(position) = self.schedule.admit(size_of) else { break };
                self.slots.insert(position, Slot::default());
                samples.push((position, index));
            }
            if samples.is_empty() {
                break;
            }
            self.looking += samples.len();
            let lookup = Lookup {
                misses: if step > 1 {
                    together.get_or_insert_with(new_misses).clone()
                } else {
                    new_misses()
                },
                carried: self.carried.clone(),
                want_bytes: !self.for_other_process,
                first_priority: fetcher.priorities(samples.len() as u64),
                samples,
            };
            self.runtime.spawn_blocking(move || lookup.run());
        }
        drop(together);
        // Not before this epoch's own reads have started, or they would count as the next one's.
        let (Some((plan, samples, bytes)), Some(spare), 0) =
            (&mut self.next, self.schedule.spare(), self.looking)
        else {
            return;
        };
        let mut indices = Vec::new();
        let room = if step > 1 {
            (spare.samples / step).min(spare.bytes / step_bytes.max(1)) * step
        } else {
            spare.samples
        };
        while *samples < plan.len().min(room) {
            let index = setup.items.index(plan.item(*samples));
            let with_it = fetcher.size(index).saturating_add(*bytes);
            if with_it > spare.bytes {
                break;
            }
            (*samples, *bytes) = (*samples + 1, with_it);
            // In epoch 0 the node's ranks bring its whole share, and need no help with that.
            if self.epoch > 0 || !setup.home.as_ref().is_some_and(|home| home.has(index)) {
                indices.push(index);
            }
        }
        if !indices.is_empty() {
            let (ahead, fetcher, priority) = (
                Arc::downgrade(&self.ahead),
                fetcher.clone(),
                fetcher.priorities(indices.len() as u64),
            );
            self.runtime.spawn_blocking(move || Ahead::start(&ahead, &fetcher, indices, priority));
        }
    }
}
