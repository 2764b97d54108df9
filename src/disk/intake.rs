//! Keeps the samples that indexing reads, before their dataset has a table. The table takes them
//! in when it is made.
//!
//! A shard's checksum may come after its rows, so none can be found until all are committed.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, Ordering},
};

use super::{
    DiskTier, dataset_id,
    owner_client::Usage,
    writer::{Refusal, SegmentWriter},
};
use crate::{
    format::stored::segment::Identity,
    policy::eviction::Purpose,
    sys::{Lock, descriptor_limit},
};

pub(crate) struct Intake<'a> {
    tier: &'a DiskTier,
    /// One for each shard that was read at the same time, so that small shards share segments.
    idle: Mutex<Vec<SegmentWriter>>,
    /// Full segments that wait for a commit. Each is an open file.
    waiting: AtomicU64,
    most_waiting: u64,
    usage: Arc<Usage>,
}

/// The rows of one shard. Dropping this discards them.
pub(crate) struct Rows<'a> {
    intake: &'a Intake<'a>,
    writer: Option<SegmentWriter>,
    waiting: u64,
}

impl DiskTier {
    pub fn intake(&self, store: &str) -> Intake<'_> {
        Intake {
            tier: self,
            idle: Mutex::default(),
            waiting: AtomicU64::new(0),
            most_waiting: (descriptor_limit() / 4).min(4096),
            usage: self.owner.hold(dataset_id(store), None),
        }
    }
}

impl Intake<'_> {
    pub fn begin(&self) -> Rows<'_> {
        Rows { intake: self, writer: None, waiting: 0 }
    }
}

impl Rows<'_> {
    pub fn put(&mut self, identity: &Identity, payload: &[u8]) {
        let Intake { tier, idle, waiting, most_waiting, usage } = self.intake;
        usage.touch();
        if waiting.load(Ordering::Relaxed) > *most_waiting {
            return;
        }
        let writer = self.writer.get_or_insert_with(|| {
            let new =
                || SegmentWriter::new(&tier.owner, &tier.reader, usage.dataset, 0, Purpose::Sample);
            idle.locked().pop().unwrap_or_else(new)
        });
        if let Err(Refusal::Broken(error)) = writer.append(identity, payload, true) {
            tier.warn_of_writes(&error);
        }
        if writer.waiting.len() as u64 > self.waiting {
            self.waiting += 1;
            waiting.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn commit(mut self) {
        self.writer.iter_mut().for_each(SegmentWriter::reveal);
    }
}

impl Drop for Rows<'_> {
    fn drop(&mut self) {
        let Some(mut writer) = self.writer.take() else { return };
        writer.discard_hidden();
        self.intake.waiting.fetch_sub(self.waiting, Ordering::Relaxed);
        self.intake.idle.locked().push(writer);
    }
}
