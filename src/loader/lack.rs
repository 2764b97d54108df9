//! For how long a consumer has lacked a sample that the store had yet to bring.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    read::{PendingRead, ReadEvent},
    sys::{self, Lock},
};

/// Clones share it.
#[derive(Clone, Default)]
pub(super) struct Lack(Arc<Mutex<Spells>>);

#[derive(Default)]
struct Spells {
    ended: Duration,
    /// The reads that are awaited now, and since when any has been.
    awaited: u64,
    since: Duration,
}

/// A read that is awaited until this is dropped.
struct Awaited(Lack);

impl Lack {
    pub fn time(&self) -> Duration {
        let spells = self.0.locked();
        spells.ended + if spells.awaited > 0 { sys::now() - spells.since } else { Duration::ZERO }
    }

    /// The consumer has waited itself.
    pub fn add(&self, time: Duration) {
        self.0.locked().ended += time;
    }

    /// A worker will wait in its place. Times that overlap count once.
    pub fn until_it_ends(&self, read: &PendingRead) {
        let mut spells = self.0.locked();
        if spells.awaited == 0 {
            spells.since = sys::now();
        }
        spells.awaited += 1;
        drop(spells);
        let awaited = Mutex::new(Some(Awaited(self.clone())));
        read.watch(move |event| {
            if matches!(event, ReadEvent::Ended(..)) {
                awaited.locked().take();
            }
        });
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        let mut spells = self.0.0.locked();
        spells.awaited -= 1;
        if spells.awaited == 0 {
            let spell = sys::now() - spells.since;
            spells.ended += spell;
        }
    }
}
