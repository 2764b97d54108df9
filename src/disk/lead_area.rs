//! Where a loader's lead lies when the cache has no room to keep it: in segments of its own, which
//! are pinned whole and written over once the consumer has passed them.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{DiskTier, Stored, View, owner_client::Usage, writer::SegmentWriter};
use crate::{
    format::stored::segment::{Identity, RECORD_HEADER},
    policy::{
        eviction::Purpose,
        schedule::{lead::Place, lead_segments::LeadSegments},
    },
    sys::{Claim, Lock},
};

/// The bytes of the claims file by which a node's leads count each other.
const SLOTS: std::ops::Range<u64> = (1 << 32) + 1..(1 << 32) + 65;
/// Room is given back a segment at a time.
const SEGMENTS: u64 = 16;

/// A lead's place among its node's, which divide the room between them.
pub(crate) struct LeadSlot {
    pub tier: Arc<DiskTier>,
    claim: Option<(u64, Claim)>,
}

impl LeadSlot {
    pub fn take(view: &View) -> Self {
        let (tier, mut taken) = (view.tier.clone(), view.tier.lead_slots.locked());
        let take = |byte| Some((byte, Claim::take(tier.listing_claims.as_ref()?, byte..byte + 1)?));
        let claim = SLOTS.filter(|byte| !taken.contains(byte)).find_map(take);
        taken.extend(claim.as_ref().map(|(byte, _)| *byte));
        Self { tier, claim }
    }

    /// This lead's part of the `room` for all of the node's.
    pub fn share(&self, room: u64) -> u64 {
        let ours = self.tier.lead_slots.locked().len() as u64;
        room / (ours + self.of_other_processes()).max(1)
    }

    /// How many leads the node's other processes have.
    pub fn of_other_processes(&self) -> u64 {
        let claims = self.tier.listing_claims.as_ref();
        SLOTS.filter(|&byte| claims.is_some_and(|it| Claim::is_taken(it, byte))).count() as u64
    }
}

impl Drop for LeadSlot {
    fn drop(&mut self) {
        if let Some((byte, claim)) = self.claim.take() {
            drop(claim);
            self.tier.lead_slots.locked().remove(&byte);
        }
    }
}

/// What a lead holds of one dataset.
pub(crate) struct LeadArea {
    writer: Mutex<SegmentWriter>,
    tier: Arc<DiskTier>,
    usage: Arc<Usage>,
    pub segments: Mutex<LeadSegments>,
    /// Its part of the cache.
    room: AtomicU64,
    /// Other segments in which samples of the lead lie: whether each is recycled, and the last place.
    relied_on: Mutex<BTreeMap<(u64, u64), (bool, Place)>>,
}

/// Whether a sample will be on the disk when the consumer comes for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Residence {
    Absent,
    /// It is there now, in a segment that may be written over before then.
    Passing,
    Held,
}

impl LeadArea {
    pub fn new(view: &View) -> Self {
        let (writer, usage) = (Mutex::new(view.writer(Purpose::Window)), view.usage.clone());
        let (segments, room, relied_on) = Default::default();
        Self { writer, tier: view.tier.clone(), usage, segments, room, relied_on }
    }

    pub fn set_room(&self, room: u64) {
        self.room.store(room, Ordering::Relaxed);
    }

    pub fn is_in_use(&self) -> bool {
        self.segments.locked().ids().next().is_some()
    }

    pub fn put(&self, view: &View, index: u64, identity: &Identity, bytes: &[u8]) -> Stored {
        let (room, span) =
            (self.room.load(Ordering::Relaxed), (RECORD_HEADER + bytes.len()) as u64);
        view.append(&self.writer, bytes.len() as u64, |writer| {
            if !writer.has_room(span) {
                let passed = self.segments.locked().recycle(room);
                passed.into_iter().for_each(|id| self.usage.unpin(id));
                writer.aim_at(room / SEGMENTS);
            }
            let place = writer.append(identity, bytes, false)?;
            if self.segments.locked().wrote(place.segment, span) {
                self.usage.pin(place.segment);
            }
            view.list_beside(index, place)
        })
    }

    /// Of a sample that is wanted at `place`.
    pub fn residence(&self, view: &View, index: u64, place: Place) -> Residence {
        let Some(record) = view.location(index) else { return Residence::Absent };
        let mut relied_on = self.relied_on.locked();
        let dataset = view.lenders.dataset_of(record.segment);
        let known = relied_on.get(&(dataset, record.segment)).copied();
        let examine =
            || Some((self.tier.reader.purpose(dataset, record)? == Purpose::Window, place));
        let Some((is_recycled, last)) = known.or_else(examine) else { return Residence::Absent };
        if is_recycled && !self.segments.locked().holds(record.segment, place) {
            return Residence::Passing;
        }
        relied_on.insert((dataset, record.segment), (is_recycled, last.max(place)));
        Residence::Held
    }

    /// Whether anything has been evicted that is wanted at `from` or later.
    pub fn has_lost_any(&self, from: Place) -> bool {
        let (mut lost, reader) = (false, &self.tier.reader);
        self.relied_on.locked().retain(|&(dataset, segment), &mut (_, last)| {
            let is_there = last >= from && reader.length(dataset, segment) > 0;
            lost |= last >= from && !is_there;
            is_there
        });
        lost
    }
}

impl Drop for LeadArea {
    fn drop(&mut self) {
        self.segments.locked().ids().for_each(|id| self.usage.unpin(id));
    }
}
