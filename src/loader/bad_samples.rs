//! Stand-ins for samples that cannot be read. Skipping one would shift every later position.

use std::sync::Arc;

use bytes::Bytes;

use crate::{BoxFuture, Dataset, Error, ErrorKind, Result, message::spelling::option};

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

/// The first of the `candidates` that can be read, as its item and its bytes. Each is an item and
/// its index. If none can, the error is the bad sample's own.
pub(super) fn first_sound(
    data: Dataset,
    candidates: Vec<(u64, u64)>,
    error: Error,
) -> BoxFuture<'static, Result<(u64, Bytes)>> {
    Box::pin(async move {
        let fetcher = Arc::clone(data.fetcher());
        for &(item, index) in &candidates {
            let bytes = match fetcher.local_apart(index).await {
                Some(bytes) => Ok(bytes),
                None => fetcher.read_now(&[index]).await.map(|mut read| read.remove(0)),
            };
            match bytes.and_then(|bytes| data.sample(index, bytes.clone()).and(Ok(bytes))) {
                Err(error) if OnError::Replace.replaces(&error) => {}
                outcome => return outcome.map(|bytes| (item, bytes)),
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
