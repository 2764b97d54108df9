//! What the driver asks of whoever carries its reads out, and what it is told in return.

use std::time::Duration;

use crate::policy::order::plan::SampleId;

/// One of the samples of the item at a position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PartId {
    pub position: u64,
    pub nth: usize,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Wanted<For> {
    /// A [`PartId`], a coming epoch, or a place in the lead.
    pub id: For,
    pub sample: SampleId,
    pub size: u64,
    pub needed_at: Duration,
}

pub(crate) enum Update<R: Reads> {
    /// It is not in the cache, and this read brings it.
    Missed(R::Pending),
    /// The store was asked at this time. With the size of the read, where that is not the sample's.
    Started(Duration, Option<u64>),
    /// At this time, with this many bytes. A hit has the time zero.
    Arrived(Duration, u64, Result<R::Content, R::Error>),
    TimedOut(Duration, R::Error),
}

pub(crate) trait Reads: Sized {
    /// A read in flight, which is cancelled by dropping it.
    type Pending;
    type Content;
    type Error;

    /// A sample's size, or a guess at it.
    fn size(&self, sample: SampleId) -> u64;

    /// The age at which a read of this size is late.
    fn deadline(&self, size: u64) -> Duration;

    /// After the pause, looks these up, reads what is missing, and reports on each. If `together`,
    /// no read starts before all are looked up, so that neighbours in a shard can share one.
    fn start(&mut self, wanted: Vec<Wanted<PartId>>, together: bool, pause: Duration);

    /// The same for coming epochs, with no reports until those ask.
    fn start_ahead(&mut self, wanted: Vec<Wanted<u64>>, pause: Duration);

    /// Reads a sample again that timed out.
    fn retry(&mut self, id: PartId, sample: SampleId);

    /// Sends a read to the front of the queue.
    fn hurry(&mut self, pending: &Self::Pending);

    fn mark_late(&mut self, sample: SampleId, pending: &Self::Pending);
}
