//! Filling the cache before a job.

mod stretch;

use std::{
    ops::Range,
    sync::{Arc, Mutex, atomic::Ordering},
    time::Duration,
};

pub(crate) use self::stretch::{Stretch, residency_of_stretch, warm_stretch};
use crate::{
    Dataset, Error, ErrorKind, Evicted, Result,
    disk::{DiskTier, Stored},
    policy::{order::plan::Plan, schedule::Window},
    read::{Fetcher, NodeShare, Prefetcher, UNSIZED_BYTES, Waiting},
    sys::{Lock, spawn, unblock},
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
/// How many samples are looked through at a time for those that are missing.
const ROUND: u64 = 1 << 20;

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
    /// What else the cache held, and gave up for these.
    pub evicted: Vec<Evicted>,
    /// The first twenty errors.
    #[serde(skip)]
    pub errors: Vec<Error>,
}

impl Warmed {
    /// Whether every sample is resident.
    pub fn is_complete(&self) -> bool {
        self.resident == self.samples
    }

    /// Takes in the counts of another dataset.
    #[doc(hidden)]
    pub fn add(&mut self, other: Self) {
        self.samples += other.samples;
        self.resident += other.resident;
        self.resident_bytes += other.resident_bytes;
        self.bytes = self.bytes.zip(other.bytes).map(|(ours, theirs)| ours.saturating_add(theirs));
        self.fetched += other.fetched;
        self.group_hits += other.group_hits;
        self.failed += other.failed;
        self.full |= other.full;
        self.evicted.extend(other.evicted);
        self.errors.extend(other.errors);
        self.errors.truncate(MAX_ERRORS);
    }

    /// Notes a sample that failed, and returns how far that counts towards giving up.
    fn fail(&mut self, error: Error) -> u64 {
        let strikes = match error.kind() {
            ErrorKind::NotFound
            | ErrorKind::Changed
            | ErrorKind::Corrupt
            | ErrorKind::InvalidInput => 0,
            ErrorKind::PermissionDenied => 1,
            _ => STRIKE,
        };
        self.failed += 1;
        if self.errors.len() < MAX_ERRORS
            && self.errors.iter().all(|known| known.to_string() != error.to_string())
        {
            self.errors.push(error);
        }
        strikes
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

/// Warms datasets in turn, each whole or in its share. `progress` counts through them.
pub(crate) async fn warm_all(
    all: Vec<(Dataset, Option<Arc<NodeShare>>)>,
    progress: impl Fn(u64) + Send + 'static,
) -> Result<Warmed> {
    let (progress, mut before) = (Arc::new(Mutex::new(progress)), 0);
    let mut warmed = Warmed { bytes: Some(0), ..Warmed::default() };
    for (data, node_share) in all {
        let (progress, len) = (progress.clone(), data.len());
        warmed.add(warm(data, node_share, move |done| progress.locked()(before + done)).await?);
        before += len;
    }
    Ok(warmed)
}

pub(crate) async fn residency_of_all(
    all: Vec<(Dataset, Option<Arc<NodeShare>>)>,
) -> Result<Warmed> {
    let mut warmed = Warmed { bytes: Some(0), ..Warmed::default() };
    for (data, node_share) in all {
        warmed.add(residency(data, node_share).await?);
    }
    Ok(warmed)
}

/// Warms the samples that are at `node_share`, or all.
async fn warm(
    data: Dataset,
    node_share: Option<Arc<NodeShare>>,
    mut progress: impl Fn(u64) + Send + 'static,
) -> Result<Warmed> {
    let fetcher = data.fetcher().clone();
    unblock(move || fetcher.view_or_reopen().map(|_| catch_up(&fetcher)).map_err(Error::clone))
        .await??;
    let before = data.cache().with_tier(DiskTier::status).await;
    let room = before.as_ref().map_or((u64::MAX, 0), |status| (status.capacity, status.bytes));
    let (fetcher, wanted) = (data.fetcher().clone(), node_share.clone());
    let done = spawn(async move {
        let counts =
            || [&fetcher.fetched, &fetcher.group_hits].map(|it| it.load(Ordering::Relaxed));
        let has_evicted = || wanted.as_ref().is_some_and(|node_share| node_share.has_evicted());
        let (before, had_evicted) = (counts(), has_evicted());
        let mut warmed = fill(&fetcher, &wanted, room, &mut progress).await?;
        if has_evicted() != had_evicted {
            // Samples that had been found resident went with the other nodes' around them.
            warmed = fill(&fetcher, &wanted, room, &mut progress).await?;
        }
        let [fetched, group_hits] = counts();
        Ok(Warmed { fetched: fetched - before[0], group_hits: group_hits - before[1], ..warmed })
    });
    let (mut done, fetcher) = (done.await?, data.fetcher().clone());
    if let (Ok(before), Ok(after)) = (before, data.cache().with_tier(DiskTier::status).await) {
        done.evicted = after.evicted_since(&before, &[data.name()]);
    }
    unblock(move || {
        fetcher.disk.view().iter().for_each(|view| view.seal());
        count(&fetcher, node_share.as_deref(), done)
    })
    .await
}

async fn residency(data: Dataset, node_share: Option<Arc<NodeShare>>) -> Result<Warmed> {
    unblock(move || {
        catch_up(data.fetcher());
        count(data.fetcher(), node_share.as_deref(), Warmed::default())
    })
    .await
}

fn catch_up(fetcher: &Fetcher) {
    let view = fetcher.disk.view();
    view.iter().for_each(|view| view.catch_up(fetcher.store.name(), &fetcher.manifest));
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
    fetcher: &Arc<Fetcher>,
    node_share: &Option<Arc<NodeShare>>,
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
    // What is in flight when the cache proves full is read in vain. Beyond the free room, each
    // sample kept is evidence that there are other datasets to evict.
    let window = |kept: u64| {
        let (free, evictable) =
            (capacity.saturating_sub(used + kept), kept.min(capacity.saturating_sub(kept)));
        Window { bytes: free.max(evictable).clamp(LEAST_IN_FLIGHT, most.bytes), ..most }
    };
    let patience = patience(fetcher);
    fetcher.missing.forget();
    let (mut done, mut kept, mut in_vain, mut any_too_large) = (0, 0, 0, false);
    while done < len && in_vain < GIVE_UP {
        let end = len.min(done + ROUND);
        let (looking, node_share) = (fetcher.clone(), node_share.clone());
        let find = move || missing(&looking, node_share.as_deref(), done..end, capacity);
        let (missing, too_large) = unblock(find).await??;
        (done, any_too_large) = (end - missing.len() as u64, any_too_large || too_large);
        progress(done);
        let mut reads = Prefetcher::into_cache(fetcher, missing, window(kept), false)?;
        while let Some(size) = store_next(&mut reads, patience, (&mut warmed, &mut in_vain)).await {
            (done, kept) = (done + 1, kept + size);
            progress(done);
            reads.resize(fetcher, window(kept));
        }
    }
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
    warmed.full |= any_too_large;
    // Writes that had begun would change the count after it was taken.
    let _ = tokio::time::timeout(patience, fetcher.finish_writes()).await;
    Ok(warmed)
}

/// A read's own timeout comes first, which fails that sample alone.
fn patience(fetcher: &Fetcher) -> Duration {
    fetcher.store.limits.patience.saturating_add(Duration::from_millis(500))
}

/// Waits for the next sample, and notes what became of it. Returns the bytes kept, or `None` if there
/// is no more to wait for. `in_vain` counts towards [`GIVE_UP`].
async fn store_next<P: Plan>(
    reads: &mut Prefetcher<P>,
    patience: Duration,
    (warmed, in_vain): (&mut Warmed, &mut u64),
) -> Option<u64> {
    if *in_vain >= GIVE_UP {
        return None;
    }
    let next = reads.next_stored(Some(Waiting::new(patience))).await;
    let (size, stored) = next.map_err(|error| *in_vain = GIVE_UP + warmed.fail(error)).ok()??;
    match stored {
        Ok(Stored::Kept) => {
            *in_vain = 0;
            return Some(size);
        }
        Ok(Stored::NoRoom) => (warmed.full, *in_vain) = (true, *in_vain + STRIKE),
        Ok(Stored::Failed(error)) | Err(error) => *in_vain += warmed.fail(error),
    }
    Some(0)
}

/// The samples in `range` that are to be read, and whether any other is larger than the cache.
fn missing(
    fetcher: &Fetcher,
    node_share: Option<&NodeShare>,
    range: Range<u64>,
    capacity: u64,
) -> Result<(Vec<u64>, bool)> {
    let (mut missing, mut too_large) = (Vec::new(), false);
    let wanted = range.filter(|&index| node_share.is_none_or(|share| share.has(index)));
    for index in wanted.filter(|&index| fetcher.resident(index).is_none()) {
        match fetcher.spot(index)?.size() {
            Some(size) if size > capacity => too_large = true,
            _ => missing.push(index),
        }
    }
    Ok((missing, too_large))
}
