//! Which chunks of a large file a read brings.

use std::ops::Range;

use super::merging::REQUEST_BYTES;

/// A file of more bytes than one request takes is read and cached in chunks.
pub(crate) const LARGE: u64 = REQUEST_BYTES;
/// Small, since a decoder that seeks wastes one on average. Neighbours share a request.
pub(crate) const CHUNK: u64 = 64 << 10;
const MAX_AHEAD: u64 = 4 * REQUEST_BYTES;

/// The bytes that a reader has gone through since it last jumped.
#[derive(Debug, Default)]
pub(crate) struct SequentialRun(Range<u64>);

impl SequentialRun {
    /// Notes a read, and says up to where to fetch if it misses: half of the run beyond it, so that
    /// requests grow, and a reader that stops has wasted a third at most.
    pub fn read(&mut self, range: Range<u64>) -> u64 {
        let run = &mut self.0;
        *run = match (run.start..=run.end).contains(&range.start) {
            true => run.start..run.end.max(range.end),
            false => range.clone(),
        };
        range.end.saturating_add(((range.end - run.start) / 2).min(MAX_AHEAD))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_ahead_grows_with_a_run_and_ends_with_a_jump() {
        let mut run = SequentialRun::default();
        assert_eq!([run.read(100..110), run.read(110..200), run.read(150..160)], [115, 250, 190]);
        assert_eq!(run.read(900..902), 903);
        assert_eq!(run.read(902..1 << 30), (1 << 30) + MAX_AHEAD);
    }
}
