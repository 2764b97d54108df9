//! How a file is cut into parts, and how fast they may go.

use std::{ops::Range, time::Duration};

use super::limiter::MAX_UPLOADS;

const MIB: u64 = 1 << 20;
/// What S3 and Google Cloud Storage allow in one upload.
pub(crate) const MAX_PARTS: u32 = 10_000;
/// Above S3's least, 5 MiB, and small enough that sending one again costs little.
const USUAL_PART: u64 = 8 * MIB;
/// Azure's largest block.
const LARGEST_PART: u64 = 4000 * MIB;
pub(crate) const LARGEST_FILE: u64 = LARGEST_PART * MAX_PARTS as u64;
/// The memory in which parts of unknown files wait until the store has them.
pub(crate) const STREAM_MEMORY: u64 = 80 * MIB;

/// The share of its time that a writer may lose to the upload of what it has written.
const HARMLESS_DELAY: f64 = 0.02;

/// Time that a rate limit lets a sender make up, since timers fire late.
const CATCH_UP: Duration = Duration::from_millis(50);

/// A file's parts. They follow from its size alone, so a resumed upload cuts it the same way.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Parts {
    size: u64,
    part: u64,
}

impl Parts {
    /// `None` above [`LARGEST_FILE`].
    pub fn of(size: u64) -> Option<Self> {
        let part = size.div_ceil(MAX_PARTS.into()).next_multiple_of(MIB).max(USUAL_PART);
        (part <= LARGEST_PART).then_some(Self { size, part })
    }

    /// Whether a file of this size is cut as every smaller one is.
    pub fn are_usual(size: u64) -> bool {
        size <= USUAL_PART * u64::from(MAX_PARTS)
    }

    /// How many parts of a file that has grown to `len` are whole, and not its last.
    pub fn whole_within(len: u64) -> u32 {
        (len.saturating_sub(1) / USUAL_PART).min(MAX_PARTS.into()) as u32
    }

    pub fn parts(self) -> u32 {
        self.size.div_ceil(self.part).max(1) as u32
    }

    pub fn range(self, part: u32) -> Range<u64> {
        let start = u64::from(part) * self.part;
        start..self.size.min(start + self.part)
    }
}

/// What a store asks of an upload's parts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PartRule {
    Any,
    /// All but the last have one size, as on R2.
    #[cfg_attr(not(feature = "cloud"), allow(dead_code))]
    Equal,
    /// A file had better go in one piece, from its start, as to a mount of a bucket.
    Avoided,
}

/// The size of a part of a file whose length is not known. Later parts are larger where they may
/// be, which trades parallelism for reach. `None` when the parts have run out.
pub(crate) fn streamed_part(part: u32, rule: PartRule) -> Option<u64> {
    match part {
        0..MAX_PARTS if rule == PartRule::Equal => Some(STREAM_MEMORY / 3 / MIB * MIB),
        0..1000 => Some(USUAL_PART),
        1000..2000 => Some(2 * USUAL_PART),
        2000..4000 => Some(STREAM_MEMORY / 2),
        4000..MAX_PARTS => Some(STREAM_MEMORY),
        _ => None,
    }
}

/// How many parts may be on their way while a checkpoint is written. Training waits for the writer,
/// so they go only as long as it is not kept from a processor.
#[derive(Debug, Default)]
pub(crate) struct EarlyPace {
    writing: Duration,
    delayed: Duration,
    parts: usize,
}

impl EarlyPace {
    /// One more part took this long to write, of which the writer was `delayed` for so much.
    pub fn wrote(&mut self, took: Duration, delayed: Duration) -> usize {
        (self.writing, self.delayed) = (self.writing + took, self.delayed + delayed);
        let is_harmless = self.delayed <= self.writing.mul_f64(HARMLESS_DELAY);
        self.parts = if is_harmless { MAX_UPLOADS.min(self.parts + 1) } else { 0 };
        self.parts
    }
}

/// A limit on the bytes that an uploader sends in a second.
#[derive(Debug)]
pub(crate) struct RateLimit {
    rate: u64,
    /// When the bytes that have been let through will have been paid for.
    paid_at: Duration,
}

impl RateLimit {
    pub fn new(bytes_a_second: u64) -> Self {
        Self { rate: bytes_a_second.max(1), paid_at: Duration::ZERO }
    }

    /// Many parts on a thin stream would each look stalled.
    pub fn most_in_flight(&self) -> usize {
        (self.rate >> 18).clamp(8, MAX_UPLOADS as u64) as usize
    }

    /// The most bytes to let through at once, so that every part in flight keeps moving.
    pub fn portion(&self) -> u64 {
        (self.rate / 64).max(1)
    }

    /// When these bytes may go.
    pub fn pay(&mut self, bytes: u64, now: Duration) -> Duration {
        let cost = Duration::from_secs_f64(bytes as f64 / self.rate as f64);
        self.paid_at = self.paid_at.max(now.saturating_sub(CATCH_UP)) + cost;
        self.paid_at
    }
}
