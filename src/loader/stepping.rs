//! How much a loader reads at a time, which depends on how its order lies in the shards.

use super::sources::Sources;
use crate::{
    message::spelling::option,
    policy::{
        order::{blocks::Mixing, lanes::Lanes},
        request::concurrency::FirstBatch,
        schedule::Window,
    },
};

const UNSIZED_START: u64 = 32;
/// The spans of a rank's lanes are held beside the window, up to this many samples, or so many
/// windows' bytes.
const BESIDE_THE_WINDOW: (u64, u64) = (1 << 21, 4);

#[derive(Debug, Clone, Copy)]
pub(super) struct Stepping {
    pub window: Window,
    /// How much of the window is filled at a time.
    pub step: Window,
    /// The block shuffle's.
    pub span: Option<u64>,
    /// How many lanes the rank reads a span at a time, if it does.
    pub lanes: Option<u64>,
}

impl Stepping {
    pub fn new(sources: &Sources, window: Window, mixing: Option<Mixing>) -> Self {
        let step = window.step(sources.mean_in_shards(), mixing);
        Self { window: window.holding(step), step, span: mixing.map(|it| it.span), lanes: None }
    }

    pub fn of_lanes(sources: &Sources, window: Window, lanes: Lanes, world_size: u64) -> Self {
        let spans = Self::new(sources, window, Some(Mixing { span: lanes.span, piece: 1 }));
        let (own, (samples, windows)) = (lanes.of_a_rank(world_size), BESIDE_THE_WINDOW);
        let fits = spans.step.bytes > 0
            && own * lanes.span <= samples
            && (own * lanes.span).saturating_mul(sources.mean_size()) / windows
                <= spans.window.bytes;
        match fits {
            true => Self { lanes: Some(own), ..spans },
            false => Self::new(sources, window, None),
        }
    }

    /// For a plan whose items are batches of so many of the loader's.
    pub fn in_batches(self, size: u64) -> Self {
        let of = |it: Window, least| Window { samples: (it.samples / size).max(least), ..it };
        Self { window: of(self.window, self.window.samples.min(2)), step: of(self.step, 1), ..self }
    }

    /// Warns where the ranks get the right order, but cannot read it in large ranges.
    pub fn warn_of_scraps(&self, lanes: Lanes, world_size: u64) {
        let count = lanes.count;
        if self.step.bytes == 0 {
            // Files are read one by one anyway.
            return;
        }
        if !count.is_multiple_of(world_size) {
            tracing::warn!(
                "the world size {world_size} does not divide the {count} lanes, so the order is the same but is read in many small requests; for a new run give {} a multiple of every world size that it may have",
                option("lanes")
            );
        } else if self.lanes.is_none() {
            tracing::warn!(
                "the spans of a rank's {} lanes are too much for its memory, so the order is read in many small requests; raise {}, or for a new run lower {} or {}",
                count / world_size,
                option("window_bytes"),
                option("lanes"),
                option("span")
            );
        }
    }

    /// What a consumer of such batches, who draws so many samples `ahead`, needs before its first.
    /// `is_shuffled` is by a full shuffle.
    pub fn first_batch(
        &self,
        sources: &Sources,
        ([batch, ahead], ranks): ([u64; 2], u64),
        is_shuffled: bool,
    ) -> FirstBatch {
        let (size, is_in_order) = (sources.mean_size(), self.step.samples > 1 && !is_shuffled);
        // The sizes of a key list are guessed high.
        let is_unsized = sources.datasets.iter().any(|data| data.total_size().is_none());
        let least = if is_unsized { UNSIZED_START } else { 1 };
        let spans = self.lanes.map_or(1, |lanes| lanes.min(batch));
        let samples = self.span.map_or(batch.max(least), |span| span * spans);
        FirstBatch {
            bytes: samples.saturating_mul(size),
            drawn_bytes: ahead.saturating_mul(size),
            request_bytes: (!is_in_order).then_some(size),
            ranks,
        }
    }
}
