//! What is sent to the group in the background: values, and the upkeep of leases.

use std::sync::{Arc, atomic::Ordering};

use tokio::sync::oneshot;

use super::{
    Group,
    command::{Command, Reply, Verb},
    write_queue::{First, QUEUE_BYTES, SENDING_BYTES},
};
use crate::{
    policy::request::group::{RENEWAL, pause_for_writes, queue_before},
    sys::{self, Lock},
};

/// What a write counts as at least, which bounds their number.
const LEAST_BYTES: u64 = 16 << 10;
/// After this many writes, the first of all is looked for: an evicting server gives no other sign.
const CHECK_EVERY: u64 = 128;

/// Tells other nodes that these values are being read, until it is dropped or its process dies.
pub(super) struct Lease {
    _release: oneshot::Sender<()>,
}

impl Group {
    /// Returns when the writes that have begun are done, or are not getting anywhere.
    pub async fn finish_writes(&self) {
        self.drain_to(0).await;
    }

    /// Returns when a read of `bytes` may begin without its write being dropped.
    pub async fn keep_pace(&self, bytes: u64) {
        self.drain_to(queue_before(bytes)).await;
    }

    async fn drain_to(&self, most: u64) {
        let answered = || self.writes.answered.load(Ordering::Relaxed);
        let began = sys::now();
        let (mut now, mut moved, mut seen) = (began, began, answered());
        while self.writes.queue.used() > most
            && let Some(pause) = pause_for_writes(now - began, now - moved)
        {
            tokio::time::sleep(pause).await;
            now = sys::now();
            if answered() != seen {
                (moved, seen) = (now, answered());
            }
        }
    }

    /// Keeps up the leases that were granted under these keys.
    pub(super) fn hold(self: &Arc<Self>, keys: Vec<String>) -> Arc<Lease> {
        let (group, (release, mut released)) = (self.clone(), oneshot::channel());
        tokio::spawn(async move {
            let all = |verb: fn() -> Verb| -> Vec<Command> {
                keys.iter().map(|key| Command { key: key.clone(), verb: verb() }).collect()
            };
            while tokio::time::timeout(RENEWAL, &mut released).await.is_err() {
                group.run(&all(|| Verb::Renew), 0).await;
            }
            group.run(&all(|| Verb::Delete), 0).await;
        });
        Arc::new(Lease { _release: release })
    }

    /// Sends values that hold `bytes` in memory, if there is room, and then lets go of `leases`.
    pub(super) fn write(self: &Arc<Self>, sets: Vec<Command>, bytes: u64, leases: Vec<Arc<Lease>>) {
        let room = self.writes.queue.try_take(bytes.max(LEAST_BYTES));
        let Some(room) = room.filter(|_| bytes <= QUEUE_BYTES) else { return };
        let group = self.clone();
        tokio::spawn(async move {
            if group.send(&sets).await.is_some() {
                drop(leases);
                group.look_for_eviction(&sets[0]).await;
            }
            drop(room);
        });
    }

    /// `None` unless there were some and all were taken.
    async fn send(&self, sets: &[Command]) -> Option<()> {
        let size = |command: &Command| match &command.verb {
            Verb::Set(_, payload, _) => payload.len() as u64,
            _ => 0,
        };
        let largest = sets.iter().map(size).max()?.max(1);
        // One turn for them all. Writes that took turns by the chunk would all end late together,
        // and so would the nodes that wait for them.
        let all: u64 = sets.iter().map(size).sum();
        let weight = all.min(largest.clamp(SENDING_BYTES / 2, SENDING_BYTES));
        let _turn = self.writes.sending.acquire_many(weight as u32).await;
        for sets in sets.chunks((SENDING_BYTES / 2 / largest).max(1) as usize) {
            let bytes: u64 = sets.iter().map(size).sum();
            self.may_write().then_some(())?;
            let replies = self.run(sets, bytes).await?;
            self.writes.answered.fetch_add(1, Ordering::Relaxed);
            replies.iter().all(|reply| matches!(reply, Reply::Yes)).then_some(())?;
        }
        Some(())
    }

    async fn look_for_eviction(&self, written: &Command) {
        let Verb::Set(_, _, ttl) = &written.verb else { return };
        let due = {
            let (now, mut first) = (sys::now(), self.writes.first.locked());
            first.take_if(|first| now >= first.expires);
            let first = first.get_or_insert_with(|| First {
                key: written.key.clone(),
                expires: now + *ttl / 2,
                writes_since: 0,
            });
            first.writes_since += 1;
            first.writes_since.is_multiple_of(CHECK_EVERY).then(|| first.key.clone())
        };
        let Some(key) = due else { return };
        let replies = self.run(&[Command { key, verb: Verb::Exists }], 0).await;
        if let Some([Reply::No]) = replies.as_deref() {
            self.warn(&self.warned.full, || {
                "is full and drops values, which are then read from the store again; give it more \
                 memory to hold them all"
                    .to_owned()
            });
        }
    }
}
