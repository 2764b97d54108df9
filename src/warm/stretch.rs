//! Filling the cache with what a rank will read next of a stream.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering},
};

use futures::future::join_all;

use super::{GIVE_UP, SHARD_WINDOW, WINDOW, Warmed, patience, store_next};
use crate::{
    Dataset, Error, ErrorKind, Result,
    disk::{DiskTier, View},
    policy::{
        order::plan::{Plan, SampleId},
        schedule::Window,
    },
    read::{Fetcher, Prefetcher},
    sys::{spawn, unblock},
};

/// Positions that are sorted together, so that neighbours share a read. In a cache that proves too
/// small, the earlier rounds are kept.
const ROUND: Window = Window { samples: 1 << 18, bytes: 1 << 30 };
/// How often room is made for a round, and how often all rounds are gone through again after that.
const TRIES: usize = 3;

pub(crate) struct Stretch<P> {
    pub sources: Vec<Dataset>,
    pub plan: P,
    /// The sources by number, from the one whose samples are read least often.
    pub rarest_first: Vec<usize>,
}

impl<P: Plan> Stretch<P> {
    fn fetcher(&self, sample: SampleId) -> &Fetcher {
        self.sources[sample.source].fetcher()
    }

    fn samples(&self, positions: Range<u64>) -> impl Iterator<Item = SampleId> {
        positions.flat_map(|position| self.plan.samples(self.plan.item(position)))
    }

    /// Of the positions from `start` on that hold about so many `bytes`: their end, and their
    /// samples that are not resident, as they lie.
    fn round(&self, start: u64, bytes: u64) -> (u64, Vec<SampleId>) {
        let (mut end, mut size, mut missing) = (start, 0, Vec::new());
        while end < self.plan.len().min(start + ROUND.samples) && size < bytes {
            for sample in self.samples(end..end + 1) {
                size = self.fetcher(sample).size(sample.index).saturating_add(size);
                missing.extend(
                    self.fetcher(sample).resident(sample.index).is_none().then_some(sample),
                );
            }
            end += 1;
        }
        missing.sort_unstable();
        missing.dedup();
        (end, missing)
    }

    fn views(&self) -> Vec<&View> {
        self.rarest_first.iter().flat_map(|&it| self.sources[it].fetcher().disk.view()).collect()
    }

    /// A full cache keeps what it has of a dataset in use, but these are asked for before the rest.
    /// Evicts so many `bytes` from the segments `below` a number, and says whether any went.
    fn make_room(&self, below: u64, bytes: u64) -> bool {
        let views = self.views();
        let has_evicted = views.first().is_some_and(|it| it.evict_oldest_of(&views, below, bytes));
        views.iter().for_each(|view| view.expect_room());
        has_evicted
    }

    /// Looks at the positions before `end`.
    fn count(&self, end: u64, mut warmed: Warmed) -> Warmed {
        (warmed.samples, warmed.bytes) = (self.plan.len(), (end == self.plan.len()).then_some(0));
        for sample in self.samples(0..end) {
            let fetcher = self.fetcher(sample);
            let (size, resident) =
                (fetcher.manifest.sample_size(sample.index), fetcher.resident(sample.index));
            warmed.bytes = warmed.bytes.zip(size).map(|(all, size)| all.saturating_add(size));
            warmed.resident += u64::from(resident.is_some());
            warmed.resident_bytes += resident.unwrap_or(0);
        }
        warmed
    }
}

pub(crate) async fn residency_of_stretch(
    stretch: Stretch<impl Plan + Send + 'static>,
) -> Result<Warmed> {
    unblock(move || stretch.count(stretch.plan.len(), Warmed::default())).await
}

pub(crate) async fn warm_stretch(
    stretch: Stretch<impl Plan + Send + Sync + 'static>,
) -> Result<Warmed> {
    let fetchers: Vec<_> = stretch.sources.iter().map(|data| data.fetcher().clone()).collect();
    let (opening, stretch) = (fetchers.clone(), Arc::new(stretch));
    let open = move || {
        opening.iter().try_for_each(|it| it.view_or_reopen().map(drop).map_err(Error::clone))
    };
    unblock(open).await??;
    let capacity = stretch.sources[0]
        .cache()
        .with_tier(DiskTier::status)
        .await
        .map_or(u64::MAX, |status| status.capacity);
    let counts = |fetchers: &[Arc<Fetcher>]| {
        let each = fetchers
            .iter()
            .map(|it| [&it.fetched, &it.group_hits].map(|n| n.load(Ordering::Relaxed)));
        each.fold([0, 0], |all, one| [all[0] + one[0], all[1] + one[1]])
    };
    let before = counts(&fetchers);
    let (end, warmed) = spawn(fill(stretch.clone(), fetchers.clone(), capacity)).await?;
    let after = counts(&fetchers);
    let warmed =
        Warmed { fetched: after[0] - before[0], group_hits: after[1] - before[1], ..warmed };
    unblock(move || {
        fetchers.iter().flat_map(|fetcher| fetcher.disk.view()).for_each(|view| view.seal());
        let warmed = stretch.count(end, warmed);
        Warmed { full: warmed.full && !warmed.is_complete(), ..warmed }
    })
    .await
}

/// Also returns the position that it got to.
async fn fill(
    stretch: Arc<Stretch<impl Plan + Send + Sync + 'static>>,
    fetchers: Vec<Arc<Fetcher>>,
    capacity: u64,
) -> Result<(u64, Warmed)> {
    let in_shards = fetchers.iter().all(|fetcher| fetcher.manifest.reading().is_some());
    let (window, patience) =
        (if in_shards { SHARD_WINDOW } else { WINDOW }, patience(&fetchers[0]));
    fetchers.iter().for_each(|fetcher| fetcher.missing.forget());
    let (looking, bytes) = (stretch.clone(), (capacity / 8).clamp(1, ROUND.bytes));
    let older = unblock(move || looking.views().first().map_or(0, |it| it.next_segment())).await?;
    let (mut warmed, mut end, mut in_vain) = (Warmed::default(), 0, 0);
    for _ in 0..TRIES {
        let (mut done, mut tries, mut has_evicted, failed) = (0, 0, false, warmed.failed);
        while done < stretch.plan.len() && in_vain < GIVE_UP {
            let (looking, evicting) = (stretch.clone(), stretch.clone());
            let (next, missing) = unblock(move || looking.round(done, bytes)).await?;
            let size = missing.iter().map(|it| fetchers[it.source].size(it.index)).sum();
            let was_full = std::mem::take(&mut warmed.full);
            let mut reads = Prefetcher::of_sources(fetchers.clone(), missing, window, false)?;
            while store_next(&mut reads, patience, (&mut warmed, &mut in_vain)).await.is_some() {}
            drop(reads);
            let may_evict = warmed.full && tries < TRIES;
            if may_evict && unblock(move || evicting.make_room(older, size)).await? {
                (tries, in_vain, has_evicted) = (tries + 1, 0, true);
            } else {
                (done, tries) = (next, 0);
            }
            (end, warmed.full) = (end.max(next), warmed.full || was_full);
        }
        // Samples that had been found resident may have gone with the old ones around them.
        if !has_evicted || warmed.failed > failed {
            break;
        }
    }
    if in_vain >= GIVE_UP && !warmed.full {
        let why = "gave up after so many failures in a row; the rest were not tried";
        warmed.errors.push(Error::new(ErrorKind::Unavailable, why));
    }
    // Writes that had begun would change the count after it was taken.
    let _ = tokio::time::timeout(patience, join_all(fetchers.iter().map(|it| it.finish_writes())))
        .await;
    Ok((end, warmed))
}
