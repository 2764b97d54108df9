//! Keeps the window full.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{Feed, WindowEntry, index_at};
use crate::{
    loader::lookup::{Ahead, Lookup, Misses},
    policy::schedule::ahead,
    sys,
};

/// One thread looks up this many samples, or bytes, at a time.
const LOOKUP_SAMPLES: usize = 64;
const LOOKUP_BYTES: u64 = 4 << 20;

impl Feed {
    /// Notes that a sample has left the window, and tops it up when enough have.
    pub(super) fn made_room(&mut self) {
        self.taken += 1;
        if self.taken >= (self.slots.len() / 8).min(LOOKUP_SAMPLES) {
            self.top_up_after(ahead::pause_before_top_up(self.slots.len() as u64));
        }
    }

    /// Fills the window: from this epoch, and when that is all asked for, from those to come.
    pub(super) fn top_up(&mut self) {
        self.top_up_after(Duration::ZERO);
    }

    /// The pause is for a sampler's lookups alone. Others bring the very bytes that are served.
    fn top_up_after(&mut self, pause: Duration) {
        self.taken = 0;
        let setup = self.setup.clone();
        let fetcher = setup.data.fetcher();
        let (step, step_bytes) = setup.step;
        let new_misses = || {
            Arc::new(Misses {
                fetcher: fetcher.clone(),
                inbox: Arc::downgrade(&self.inbox),
                found: Mutex::default(),
                window: self.window.clone(),
            })
        };
        let (mut together, mut in_turn) = (None, Vec::new());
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
                self.slots.insert(position, WindowEntry::default());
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
                needed_at: sys::now(),
                samples,
            };
            if lookup.want_bytes {
                self.runtime.spawn_blocking(move || lookup.run());
            } else {
                in_turn.push(lookup);
            }
        }
        drop(together);
        // These read no samples, and on many threads would only keep the first reads from the cores.
        if !in_turn.is_empty() || !self.spent.is_empty() {
            let spent = std::mem::take(&mut self.spent);
            self.in_background(pause, move || {
                drop(spent);
                in_turn.into_iter().for_each(Lookup::run);
            });
        }
        // Not before this epoch's own reads have started, or they would count as the next one's.
        let (Some(mut room), 0) = (self.schedule.spare(), self.looking) else { return };
        if step > 1 {
            room.samples = (room.samples / step).min(room.bytes / step_bytes.max(1)) * step;
        }
        let size_of = |item| fetcher.size(setup.items.index(item));
        // In epoch 0 the node's ranks bring its whole share, and need no help with that.
        let node_share = setup.node_share.as_ref().filter(|_| self.epoch == 0);
        let indices: Vec<_> = std::iter::from_fn(|| self.next.admit(room, size_of))
            .map(|(epoch, item)| (epoch, setup.items.index(item)))
            .filter(|&(_, index)| !node_share.is_some_and(|node_share| node_share.has(index)))
            .collect();
        if !indices.is_empty() {
            let (ahead, fetcher) = (Arc::downgrade(&self.ahead), fetcher.clone());
            self.in_background(pause, move || Ahead::start(&ahead, &fetcher, indices));
        }
    }

    fn in_background(&self, pause: Duration, work: impl FnOnce() + Send + 'static) {
        if pause.is_zero() || !self.for_other_process {
            self.runtime.spawn_blocking(work);
        } else {
            self.runtime.spawn(async move {
                tokio::time::sleep(pause).await;
                tokio::task::spawn_blocking(work);
            });
        }
    }
}
