//! Stand-ins for samples that cannot be read. Skipping one would shift every later position.

use std::sync::Arc;

use futures::future::try_join_all;

use super::sources::Sources;
use crate::{
    BoxFuture, Error, ErrorKind, Result, api::stand_ins::Payloads, message::spelling::option,
    policy::order::plan::SampleId,
};

/// The stand-ins that are tried for one sample. Half of a source may be lost before all fail.
pub(super) const TRIES: usize = 32;

/// What a loader does about a sample that is missing or damaged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnError {
    /// End the epoch or the stream with its error.
    #[default]
    Raise,
    /// Serve another of its dataset, which depends only on the position and the seed, within the
    /// allowance.
    Replace,
}

impl OnError {
    /// Any other error is the store's or the user's, and would meet every sample.
    pub(super) fn replaces(self, error: &Error) -> bool {
        self == Self::Replace && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt)
    }
}

/// The first of the `candidates` that can be read whole. If none can, the error is the bad item's own.
pub(super) fn first_sound(
    sources: Arc<Sources>,
    candidates: Vec<u64>,
    error: Error,
) -> BoxFuture<'static, Result<(u64, Payloads)>> {
    Box::pin(async move {
        let sources = &sources;
        let read = |id: SampleId| async move {
            let fetcher = &sources.fetchers[id.source];
            let bytes = match fetcher.local_apart(id.index).await {
                Some(bytes) => bytes,
                None => fetcher.read_now(&[id.index]).await?.remove(0),
            };
            sources.sample(id, bytes.clone()).map(|_| (id, bytes))
        };
        for &item in &candidates {
            match try_join_all(sources.items.to_read(item).into_iter().map(read)).await {
                Err(error) if OnError::Replace.replaces(&error) => {}
                outcome => return outcome.map(|payloads| (item, payloads.into())),
            }
        }
        let tried = candidates.len();
        Err(error
            .reworded(format_args!("{error} (none of {tried} stand-ins could be read either)")))
    })
}

pub(super) fn beyond_the_allowance(error: &Error, max_replace: f64) -> Error {
    error.reworded(format_args!(
        "{error} (a stand-in would be beyond the share of {max_replace} that may be replaced; raise {})",
        option("max_replace")
    ))
}
