//! Filling the cache before a job.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
};

use futures::{StreamExt, stream::FuturesUnordered};

use crate::{
    Dataset, Error, ErrorKind, Result,
    disk::Stored,
    policy::schedule::ladder::Window,
    read::{Fetcher, NodeShare, UNSIZED_BYTES},
    sys::{spawn, unblock},
};

const WINDOW: Window = Window { samples: 1024, bytes: 256 << 20 };
const LEAST_IN_FLIGHT: u64 = 16 << 20;
/// Thirty-two large ranges fill a fast link, and more only cost fresh memory.
const SHARD_WINDOW: Window = Window { samples: 1 << 17, bytes: 128 << 20 };
/// After this many samples in a row found no room, or a store that does not work, so would the rest.
const GIVE_UP: u64 = 32 * STRIKE;
/// A forbidden sample counts as one, since its neighbours may be allowed.
const STRIKE: u64 = 32;
const MAX_ERRORS: usize = 20;

/// How much of a dataset is in the cache.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Warmed {
    /// Samples in the dataset, or in the part of it that was asked for.
    pub samples: u64,
    /// Samples that are on the local disk now: kept, not merely fetched.
    pub resident: u64,
    /// Their bytes.
    pub resident_bytes: u64,
    /// The bytes of all `samples`, unless they came from a key list.
    pub bytes: Option<u64>,
    /// Samples that this call read from the store.
    pub fetched: u64,
    /// Samples that this call read from the group.
    pub group_hits: u64,
    /// Samples that could not be read, or not be written.
    pub failed: u64,
    /// Whether samples were left out for lack of room.
    pub full: bool,
    /// The first twenty errors.
    #[serde(skip)]
    pub errors: Vec<Error>,
}

impl Warmed {
    /// Whether every sample is resident.
    pub fn is_complete(&self) -> bool {
        self.resident == self.samples
    }
}

impl Dataset {
    /// Reads every sample that is not resident into the cache, until it is full. A sample that
    /// fails does not stop the others, though a long run of failures does: look at the result.
    pub async fn warm(&self) -> Result<Warmed> {
        self.warm_with(|_| {}).await
    }

    /// The same, telling `progress` how many samples have been dealt with.
    pub async fn warm_with(&self, progress: impl Fn(u64) + Send + 'static) -> Result<Warmed> {
        warm(self.clone(), None, progress).await
    }

    /// Counts what is resident, and reads nothing from the store.
    pub async fn residency(&self) -> Result<Warmed> {
        residency(self.clone(), None).await
    }
}

/// Warms the samples that are at `node_share`, or all.
pub(crate) async fn warm(
    data: Dataset,
    node_share: Option<Arc<NodeShare>>,
    mut progress: impl Fn(u64) + Send + 'static,
) -> Result<Warmed> {
    let fetcher = data.fetcher().clone();
    unblock(move || fetcher.view_or_reopen().map(drop).map_err(Error::clone)).await??;
    let room = (data.cache().status().await)
        .map_or((u64::MAX, 0), |status| (status.capacity, status.bytes));
    let (fetcher, wanted) = (data.fetcher().clone(), node_share.clone());
    let done = spawn(async move {
        let has_evicted = || wanted.as_ref().is_some_and(|node_share| node_share.has_evicted());
        let had_evicted = has_evicted();
        let first = fill(fetcher.clone(), wanted.clone(), room, &mut progress).await?;
        if has_evicted() == had_evicted {
            return Ok(first);
        }
        // Samples that had been found resident went with the other nodes' around them.
        let second = fill(fetcher, wanted.clone(), room, &mut progress).await?;
        let (fetched, group_hits) =
            (first.fetched + second.fetched, first.group_hits + second.group_hits);
        Ok(Warmed { fetched, group_hits, ..second })
    });
    let (done, fetcher) = (done.await?, data.fetcher().clone());
    unblock(move || {
        fetcher.disk.view().iter().for_each(|view| view.seal());
        count(&fetcher, node_share.as_deref(), done)
    })
    .await
}

pub(crate) async fn residency(data: Dataset, node_share: Option<Arc<NodeShare>>) -> Result<Warmed> {
    unblock(move || count(data.fetcher(), node_share.as_deref(), Warmed::default())).await
}

fn count(fetcher: &Fetcher, node_share: Option<&NodeShare>, warmed: Warmed) -> Warmed {
    let (view, manifest) = (fetcher.disk.view(), &fetcher.manifest);
    let (samples, bytes, resident) = match node_share {
        None => (manifest.len(), manifest.total_bytes(), view.map(|view| view.residency())),
        Some(node_share) => {
            let (samples, bytes) = (0..manifest.len())
                .filter(|&index| node_share.has(index))
                .fold((0, 0), |(n, bytes), index| {
                    (n + 1, fetcher.size(index).saturating_add(bytes))
                });
            let resident = view.map(|view| view.residency_of(|index| node_share.has(index)));
            (samples, manifest.total_bytes().and(Some(bytes)), resident)
        }
    };
    let (resident, resident_bytes) = resident.unwrap_or((0, 0));
    Warmed { samples, resident: resident.min(samples), resident_bytes, bytes, ..warmed }
}

/// `progress` is borrowed mutably because it need not be `Sync`.
async fn fill(
    fetcher: Arc<Fetcher>,
    node_share: Option<Arc<NodeShare>>,
    (capacity, used): (u64, u64),
    progress: &mut impl FnMut(u64),
) -> Result<Warmed> {
    let (len, mut warmed) = (fetcher.manifest.len(), Warmed::default());
    let in_shards = fetcher.manifest.reading().is_some();
    let most = match (in_shards, fetcher.manifest.is_unversioned()) {
        (true, _) => SHARD_WINDOW,
        // Sizes are guessed, and a read that finds the budget spent has to be made again.
        (_, true) => Window { bytes: UNSIZED_BYTES / 3 * 2, ..WINDOW },
        _ => WINDOW,
    };
    fetcher.missing.forget();
    let mut kept = 0;
    let group_hits_before = fetcher.group_hits.load(Ordering::Relaxed);
    let fetched_before = fetcher.fetched.load(Ordering::Relaxed);
    let (mut looked, mut done, mut bytes_in_flight, mut in_vain) = (0, 0, 0, 0);
    let mut missing = VecDeque::new();
    let mut reads = FuturesUnordered::new();
    while in_vain < GIVE_UP {
        progress(done);
        // What is in flight when the cache proves full is read in vain. Beyond the free room, each
        // sample kept is evidence that there are other datasets to evict.
        let (free, evictable) =
            (capacity.saturating_sub(used + kept), kept.min(capacity.saturating_sub(kept)));
        let window =
            Window { bytes: free.max(evictable).clamp(LEAST_IN_FLIGHT, most.bytes), ..most };
        if (missing.len() as u64) < window.samples && looked < len {
            let (chunk, looking) = (looked..len.min(looked + window.samples), fetcher.clone());
            (looked, done) = (chunk.end, done + chunk.end - chunk.start);
            let node_share = node_share.clone();
            let is_missing = move |&index: &u64| {
                node_share.as_ref().is_none_or(|node_share| node_share.has(index))
                    && looking.resident(index).is_none()
            };
            let found: Vec<u64> = unblock(move || chunk.filter(is_missing).collect()).await?;
            done -= found.len() as u64;
            missing.extend(found);
            continue;
        }
        // In shards, only in large steps, so that neighbours share a read.
        let mut step = Vec::new();
        if !in_shards || window.holds(reads.len() as u64 * 4 / 3, bytes_in_flight / 3 * 4) {
            while let Some(&index) = missing.front() {
                let size = fetcher.size(index);
                if fetcher.spot(index)?.size().is_some_and(|size| size > capacity) {
                    (warmed.full, done) = (true, done + 1);
                } else if window.holds(
                    (reads.len() + step.len() + 1) as u64,
                    size.saturating_add(bytes_in_flight),
                ) {
                    bytes_in_flight += size;
                    step.push(((index, crate::sys::now()), size));
                } else {
                    break;
                }
                missing.pop_front();
            }
        }
        let (wanted, sizes): (Vec<_>, Vec<_>) = step.into_iter().unzip();
        if !wanted.is_empty() {
            let started = fetcher.start_reads(&wanted, None)?.into_iter().zip(sizes);
            reads.extend(
                started.map(|((pending, _), size)| async move { (size, pending.stored().await) }),
            );
        }
        let Some((size, outcome)) = reads.next().await else {
            if looked < len {
                continue;
            }
            break;
        };
        (bytes_in_flight, done) = (bytes_in_flight - size, done + 1);
        match outcome {
            Ok(Stored::Kept) => (in_vain, kept) = (0, kept + size),
            Ok(Stored::NoRoom) => (warmed.full, in_vain) = (true, in_vain + STRIKE),
            Ok(Stored::Failed(error)) | Err(error) => {
                in_vain += match error.kind() {
                    ErrorKind::NotFound
                    | ErrorKind::Changed
                    | ErrorKind::Corrupt
                    | ErrorKind::InvalidInput => 0,
                    ErrorKind::PermissionDenied => 1,
                    _ => STRIKE,
                };
                warmed.failed += 1;
                if warmed.errors.len() < MAX_ERRORS
                    && warmed.errors.iter().all(|known| known.to_string() != error.to_string())
                {
                    warmed.errors.push(error);
                }
            }
        }
    }
    drop(reads);
    if done < len && !warmed.full {
        warmed.errors.truncate(MAX_ERRORS - 1);
        let left = format!(
            "gave up on {} after so many failures in a row; {}{} samples were not tried",
            fetcher.store.name(),
            if node_share.is_some() { "up to " } else { "" },
            len - done
        );
        warmed.errors.push(Error::new(ErrorKind::Unavailable, left));
    }
    // Writes that had begun would change the count after it was taken.
    fetcher.finish_writes().await;
    warmed.group_hits = fetcher.group_hits.load(Ordering::Relaxed) - group_hits_before;
    Ok(Warmed { fetched: fetcher.fetched.load(Ordering::Relaxed) - fetched_before, ..warmed })
}
