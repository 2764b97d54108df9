//! What a loader and a sampler make of the items that the prefetcher serves.

mod stand_ins;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, atomic::AtomicU64},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;

use super::{
    gathering::Gathering,
    lack::Lack,
    lead::EpochLead,
    setup::{EpochPlan, Setup},
};
use crate::{
    BoxFuture, Error, OnError, Result,
    api::stand_ins::Payloads,
    message::error::one_line,
    policy::{
        order::{items::Located, plan::SampleId, progress::Turn, rank::RankOrder},
        schedule::{
            ahead::ReadAhead,
            driver::{Action, Consumer, Options, Part, Settled},
            late_folder::{LATE_KEYS, OTHER_KEYS, late_folder},
            pace::Pace,
        },
    },
    read::{CarriedReads, Found, Lookups, MemoryCache, Origin, Prefetcher, Waiting},
    sys::{self, Lock, Quota, Reservation, meters, reserve_window},
};

/// Memory for served samples that the disk did not take, so that they can stand in.
const RECENT_BYTES: u64 = 32 << 20;
/// Samples that cannot be read are named this often in a pass. The ledger has them all.
const WARNINGS: u32 = 20;
/// Working the lead's time out takes a look at the whole window.
const MEASURE_EVERY: Duration = Duration::from_millis(100);

/// An item on its way to the consumer.
pub(super) struct Taken {
    pub turn: Turn,
    /// The item served.
    pub item: u64,
    /// In a mixture.
    pub source: usize,
    pub size: u64,
    /// For how long the consumer waited for its store, if it had to.
    pub waited: Option<Duration>,
    /// Why the planned item could not be read.
    pub error: Option<Error>,
    /// What it adds to the counts: one sample, unless it is a batch.
    pub samples: u64,
    pub hits: u64,
    pub group_hits: u64,
    /// Without those that another process is to read, and will find.
    pub payloads: Payloads,
}

impl Taken {
    fn new(turn: Turn, item: u64, source: usize) -> Self {
        let (size, waited, error, hits, group_hits, payloads) = Default::default();
        Self { turn, item, source, size, waited, error, samples: 1, hits, group_hits, payloads }
    }

    fn stand_in(position: u64, (item, payloads): (u64, Payloads)) -> Self {
        let taken = Self::new(Turn { position, stand_in: Some(item) }, item, payloads[0].0.source);
        Self { size: payloads.iter().map(|(_, bytes)| bytes.len() as u64).sum(), payloads, ..taken }
    }
}

/// A sample that cannot be read, and the search for its stand-in.
type Mending = (Taken, Mutex<BoxFuture<'static, Result<(u64, Payloads)>>>);

pub(super) struct EpochReader {
    setup: Arc<Setup>,
    prefetcher: Prefetcher<EpochPlan>,
    pub lead: EpochLead,
    measure_at: Duration,
    /// For each dataset, the samples and hits that its limiter and its metrics have yet to be told of.
    untold: Vec<(u64, u64)>,
    /// Since when the next sample has been waited for.
    blocked_at: Option<Duration>,
    lack: Lack,
    gathering: Gathering,
    mending: Option<Mending>,
    warnings_left: u32,
    /// From when the consumer first had to wait for what it has yet to be handed.
    waiting: Option<Waiting>,
    _memory: Reservation,
    _loader: Vec<Arc<()>>,
    /// Samples that came from the group after they were left to another process.
    pub later_group_hits: Arc<AtomicU64>,
    /// Stand-ins that were drawn for the batch being filled.
    drawn: VecDeque<Taken>,
    /// By dataset.
    recent: BTreeMap<usize, MemoryCache>,
    /// The distinct items of an order that the user gave.
    candidates: Option<Vec<u64>>,
    /// The keys of the latest late samples, until a folder has been named.
    late_keys: Option<Vec<String>>,
}

impl EpochReader {
    pub fn new(
        setup: Arc<Setup>,
        epoch: u64,
        (plan, coming): (EpochPlan, ReadAhead<EpochPlan>),
        options: Options,
        carried: (CarriedReads, CarriedReads),
        (lead, lack, gathering): (EpochLead, Lack, Gathering),
    ) -> Result<Self> {
        // For the window, and the list of late samples.
        let room = options.window.bytes.max(1).saturating_mul(2);
        let mut lookups = Lookups::new(setup.sources.fetchers.clone(), options.consumer);
        (lookups.deadline, lookups.carried) = (setup.deadline, Some(carried));
        if options.consumer == Consumer::Sampler && setup.fits_the_cache() {
            lookups.leave_on_disk();
        }
        lookups.ungathered = gathering.spared(lead.drawing.ahead.max(lead.drawing.batch)) as usize;
        lookups.led = lead.fetches.clone();
        lookups.window = Some(Quota::prepaid(room));
        lookups.on_its_way = setup.node_shares.iter().filter(|_| epoch == 0).cloned().collect();
        Ok(Self {
            _memory: reserve_window(room),
            _loader: setup.sources.fetchers.iter().map(|it| it.loaders.clone()).collect(),
            untold: vec![(0, 0); setup.sources.datasets.len()],
            prefetcher: Prefetcher::new(plan, coming, options, lookups)?,
            setup,
            lead,
            measure_at: Duration::ZERO,
            blocked_at: None,
            lack,
            gathering,
            mending: None,
            warnings_left: WARNINGS,
            waiting: None,
            later_group_hits: Arc::default(),
            drawn: VecDeque::new(),
            recent: BTreeMap::new(),
            candidates: None,
            late_keys: Some(Vec::new()),
        })
    }

    /// As it is while nothing is late, in a replay too.
    pub fn order(&self) -> &RankOrder {
        &self.plan().order
    }

    pub fn plan(&self) -> &Located<RankOrder> {
        &self.prefetcher.driver.plan.0
    }

    pub fn pace(&self) -> Pace {
        self.prefetcher.driver.options.pace
    }

    /// So many more samples may be replaced.
    pub fn allow(&mut self, more: u64) {
        self.prefetcher.driver.options.allowance += more;
    }

    /// The next sample, or `None` at the end of the epoch. Its batch has `room` for so many more,
    /// and a stand-in may not repeat the items `in_batch`.
    pub fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        room: usize,
        in_batch: impl Fn() -> Vec<u64>,
    ) -> Poll<Result<Option<Taken>>> {
        while self.drawn.is_empty() {
            if self.mending.is_some() {
                return self.poll_mending(cx).map_ok(Some);
            }
            if let Some(error) = self.setup.verdict.locked().take() {
                return Poll::Ready(Err(error));
            }
            let action = self.prefetcher.poll_next(cx);
            self.look_for_a_late_folder();
            let Poll::Ready(action) = action else {
                self.blocked_at.get_or_insert_with(sys::now);
                return self.poll_patience(cx).map(Err);
            };
            self.waiting.iter_mut().for_each(Waiting::moved);
            match action {
                Action::Serve(item) => match self.take(item) {
                    taken @ Taken { error: None, .. } => return Poll::Ready(Ok(Some(taken))),
                    bad => self.mend(bad)?,
                },
                Action::Replace(late) => self.replace(&late, (room, in_batch())),
                Action::Done => break,
            }
        }
        Poll::Ready(Ok(self.drawn.pop_front()))
    }

    /// The consumer does something else until it asks again.
    pub fn stop_waiting(&mut self) {
        (self.blocked_at, self.waiting) = (None, None);
    }

    /// The payloads that have arrived of the next so many items, unless they are overtaken.
    pub fn upcoming(&self, items: usize) -> impl Iterator<Item = (SampleId, &Bytes)> {
        self.prefetcher.driver.upcoming(items).filter_map(|part| match &part.result {
            Some(Ok(found)) => Some((part.sample, found.bytes.as_ref()?)),
            _ => None,
        })
    }

    /// The consumer has been handed these. Now and then, returns the lead's time.
    pub fn handed_over(&mut self, taken: &[Taken]) -> Option<Duration> {
        let (driver, now) = (&mut self.prefetcher.driver, sys::now());
        (self.waiting, self.lead.served) = (None, self.lead.served + taken.len() as u64);
        self.lead.follow(driver);
        self.gathering.count(taken.len() as u64);
        self.lead.is_finished = driver.is_done() && self.drawn.is_empty();
        (now >= self.measure_at || self.lead.is_finished).then(|| {
            let sources = self.setup.sources.fetchers.iter().zip(&mut self.untold);
            for (fetcher, untold) in sources.filter(|(_, untold)| untold.0 > 0) {
                let ((samples, hits), labels) =
                    (std::mem::take(untold), [("dataset", fetcher.store.name())]);
                fetcher.store.limiter.update(|limiter| limiter.took(samples, now));
                meters::DATASET_SAMPLES.with(&labels).add(samples);
                let meter = meters::DATASET_HITS.with(&labels);
                // Or a share of no hits would be missing, and not zero.
                meter.absolute(0);
                meter.add(hits);
            }
            self.measure_at = now + MEASURE_EVERY;
            let (ready, time) = self.lead.ready(driver);
            self.gathering.review(self.lack.time(), ready);
            time
        })
    }

    fn poll_patience(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let source = self.prefetcher.driver.awaited().map_or(0, |part| part.sample.source);
        let patience = self.setup.sources.fetchers[source].store.limits.patience;
        self.prefetcher
            .poll_patience(cx, self.waiting.get_or_insert_with(|| Waiting::new(patience)))
    }

    fn take(&mut self, Settled { position, item, parts }: Settled<Lookups>) -> Taken {
        let turn = self.prefetcher.driver.plan.turn(position);
        let (samples, count) = (self.plan().members(&item).len() as u64, parts.len() as u64);
        let mut taken = Taken { samples, ..Taken::new(turn, item, parts[0].sample.source) };
        let is_read = parts.iter().any(|part| part.pending.is_some());
        let blocked = self.blocked_at.take().filter(|_| is_read).map(|at| sys::now() - at);
        let is_lacking = parts.iter().any(|part| part.result.is_none());
        taken.waited = blocked.or(is_lacking.then_some(Duration::ZERO));
        blocked.inspect(|&time| self.lack.add(time));
        let is_on_disk =
            |part: &Part<Lookups>| matches!(part.result, Some(Ok(Found { hit: true, .. })));
        let origin =
            parts.iter().find(|it| is_on_disk(it)).and_then(|_| self.lead.fetches.origin(position));
        for part in parts {
            let (is_on_disk, pending) = (is_on_disk(&part), part.pending.as_ref());
            let is_from_group = origin == Some(Origin::Group) && is_on_disk
                || pending.is_some_and(|it| it.came_from_group(&self.later_group_hits));
            let is_hit =
                is_on_disk && origin.is_none() || pending.is_some_and(|it| it.marks().cached);
            taken.hits += u64::from(is_hit && turn.stand_in.is_none());
            taken.group_hits += u64::from(is_from_group);
            let (samples, hits) = &mut self.untold[part.sample.source];
            (*samples, *hits) = (*samples + 1, *hits + u64::from(is_hit));
            self.take_part(part, &mut taken);
        }
        if count > 1 || samples > 1 {
            (taken.hits, taken.group_hits) =
                (taken.hits * samples / count, taken.group_hits * samples / count);
        }
        taken
    }

    fn take_part(&mut self, part: Part<Lookups>, taken: &mut Taken) {
        let (SampleId { source, index }, pending) = (part.sample, part.pending);
        let (data, driver) = (&self.setup.sources.datasets[source], &mut self.prefetcher.driver);
        let (is_sampler, on_error) =
            (driver.options.consumer == Consumer::Sampler, self.setup.on_error);
        let (size, bytes) = match (part.result, &pending) {
            (Some(Ok(_)), Some(pending))
                if is_sampler && data.fetcher().is_within_reach(pending) =>
            {
                (part.size, None)
            }
            (Some(Ok(found)), _) => (part.size, found.bytes),
            (Some(Err(why)), _) if !is_sampler || on_error.replaces(&why) => {
                taken.error = Some(why);
                (0, None)
            }
            (None, Some(pending)) => {
                self.lack.until_it_ends(pending);
                data.finish_in_background(pending.clone());
                (data.size(index).unwrap_or(0), pending.hand_over())
            }
            // The process that reads the sample will meet the error itself, where it can be handled.
            _ => (0, None),
        };
        if let (Some(bytes), Some(pending), 1..) = (&bytes, &pending, driver.options.allowance)
            && !pending.is_on_disk()
        {
            let room = RECENT_BYTES / self.untold.len() as u64;
            self.recent
                .entry(source)
                .or_insert_with(|| MemoryCache::new(room))
                .put(index, bytes.clone());
        }
        if let (Some(bytes), OnError::Replace, None) = (&bytes, on_error, &taken.error) {
            taken.error = data.sample(index, bytes.clone()).err();
        }
        driver.reads.spent.extend(pending.filter(|pending| !pending.holds_room()));
        taken.size += size;
        if let Some(bytes) = bytes {
            taken.payloads.push((part.sample, bytes));
        }
    }

    /// Warns once an epoch.
    fn look_for_a_late_folder(&mut self) {
        for sample in self.prefetcher.driver.reads.late.drain(..) {
            let (Some(late), setup) = (&mut self.late_keys, &self.setup) else { return };
            let (sources, SampleId { source, index }) = (&setup.sources, sample);
            late.extend(
                sources.datasets[source].key(index).map(|key| sources.in_source(source, key)),
            );
            if late.len() < LATE_KEYS {
                continue;
            }
            let late = std::mem::take(late);
            let evenly =
                |nth| (u128::from(nth) * u128::from(setup.count) / u128::from(OTHER_KEYS)) as u64;
            let all: Vec<String> = (0..OTHER_KEYS).map(|nth| sources.path(evenly(nth))).collect();
            if let Some(folder) = late_folder(&late, &all) {
                tracing::warn!(
                    "most late samples of {} are in {}, and the training may have to wait for them; check the server that holds it",
                    sources.title(),
                    one_line(folder)
                );
                self.late_keys = None;
            }
        }
    }
}
