//! What a loader and a sampler make of the items that the prefetcher serves.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{Arc, atomic::AtomicU64},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;

use super::{
    lead::EpochLead,
    setup::{EpochPlan, Setup},
};
use crate::{
    Error, Result,
    api::stand_ins::Pool,
    message::error::one_line,
    policy::{
        order::{
            progress::Turn,
            rank::{Order, RankOrder},
        },
        schedule::{
            ahead::ReadAhead,
            driver::{Action, Consumer, Draw, Options, Settled},
            late_folder::{LATE_KEYS, OTHER_KEYS, late_folder},
            pace::Pace,
        },
    },
    read::{CarriedReads, Found, Lookups, MemoryCache, Origin, Prefetcher, ReadEvent, Waiting},
    sys::{self, Lock, Quota, Reservation, reserve_window},
};

/// Memory for served samples that the disk did not take, so that they can stand in.
const RECENT_BYTES: u64 = 32 << 20;
/// Working the lead's time out takes a look at the whole window.
const MEASURE_EVERY: Duration = Duration::from_millis(100);

/// A sample on its way to the consumer.
pub(super) struct Taken {
    pub turn: Turn,
    /// The item served.
    pub item: u64,
    pub size: u64,
    pub hit: bool,
    pub group_hit: bool,
    /// `None` only where another process is to read them.
    pub bytes: Option<Bytes>,
}

pub(super) struct EpochReader {
    setup: Arc<Setup>,
    prefetcher: Prefetcher<EpochPlan>,
    pub lead: EpochLead,
    measure_at: Duration,
    /// Samples that were handed over since the limiter was last told.
    untold: u64,
    /// From when the consumer first had to wait for what it has yet to be handed.
    waiting: Option<Waiting>,
    _memory: Reservation,
    _loader: Arc<()>,
    /// Samples that came from the group after they were left to another process.
    pub later_group_hits: Arc<AtomicU64>,
    /// Stand-ins that were drawn for the batch being filled.
    drawn: VecDeque<Taken>,
    recent: MemoryCache,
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
        lead: EpochLead,
    ) -> Result<Self> {
        // For the window, and the list of late samples.
        let room = setup.window.bytes.max(1).saturating_mul(2);
        let mut lookups = Lookups::new(vec![setup.data.fetcher().clone()], options.consumer);
        (lookups.deadline, lookups.carried) = (setup.deadline, Some(carried));
        lookups.window = Some(Quota::prepaid(room));
        lookups.on_its_way = setup.node_share.clone().filter(|_| epoch == 0);
        Ok(Self {
            _memory: reserve_window(room),
            _loader: setup.data.fetcher().loaders.clone(),
            prefetcher: Prefetcher::new(plan, coming, options, lookups)?,
            setup,
            lead,
            measure_at: Duration::ZERO,
            untold: 0,
            waiting: None,
            later_group_hits: Arc::default(),
            drawn: VecDeque::new(),
            recent: MemoryCache::new(RECENT_BYTES),
            candidates: None,
            late_keys: Some(Vec::new()),
        })
    }

    /// As it is while nothing is late, in a replay too.
    pub fn order(&self) -> &RankOrder {
        &self.prefetcher.driver.plan.0.0
    }

    pub fn pace(&self) -> Pace {
        self.prefetcher.driver.options.pace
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
            if let Some(error) = self.setup.verdict.locked().take() {
                return Poll::Ready(Err(error));
            }
            let action = self.prefetcher.poll_next(cx);
            self.look_for_a_late_folder();
            let Poll::Ready(action) = action else { return self.poll_patience(cx).map(Err) };
            self.waiting.iter_mut().for_each(Waiting::moved);
            match action {
                Action::Serve(item) => return Poll::Ready(self.take(item).map(Some)),
                Action::Replace(late) => self.replace(&late, (room, in_batch())),
                Action::Done => break,
            }
        }
        Poll::Ready(Ok(self.drawn.pop_front()))
    }

    /// The consumer has been handed so many more samples. Now and then, returns the lead's time.
    pub fn handed_over(&mut self, samples: u64) -> Option<Duration> {
        let (driver, now) = (&mut self.prefetcher.driver, sys::now());
        (self.waiting, self.lead.served) = (None, self.lead.served + samples);
        self.untold += samples;
        self.lead.follow(driver);
        self.lead.is_finished = driver.is_done() && self.drawn.is_empty();
        (now >= self.measure_at || self.lead.is_finished).then(|| {
            let (taken, limiter) = (self.untold, &self.setup.data.fetcher().store.limiter);
            limiter.update(|limiter| limiter.took(taken, now));
            (self.measure_at, self.untold) = (now + MEASURE_EVERY, 0);
            self.lead.time(driver)
        })
    }

    fn poll_patience(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let patience = self.setup.data.fetcher().store.limits.patience;
        self.prefetcher
            .poll_patience(cx, self.waiting.get_or_insert_with(|| Waiting::new(patience)))
    }

    fn take(&mut self, Settled { position, item, mut parts }: Settled<Lookups>) -> Result<Taken> {
        let turn = self.prefetcher.driver.plan.turn(position);
        let (data, driver) = (&self.setup.data, &mut self.prefetcher.driver);
        let is_sampler = driver.options.consumer == Consumer::Sampler;
        let part = parts.remove(0);
        let (index, pending) = (part.sample.index, part.pending);
        let is_on_disk = matches!(part.result, Some(Ok(Found { hit: true, .. })));
        let origin = is_on_disk.then(|| self.lead.origin(position)).flatten();
        let hit = is_on_disk && origin.is_none()
            || pending.as_ref().is_some_and(|pending| pending.marks().cached);
        let group_hit = origin == Some(Origin::Group)
            || pending
                .as_ref()
                .is_some_and(|pending| pending.came_from_group(&self.later_group_hits));
        let (size, bytes) = match (part.result, &pending) {
            (Some(Ok(_)), Some(pending))
                if is_sampler && data.fetcher().is_within_reach(pending) =>
            {
                (part.size, None)
            }
            (Some(Ok(found)), _) => (part.size, found.bytes),
            (Some(Err(error)), _) if !is_sampler => return Err(error),
            (None, Some(pending)) => {
                data.finish_in_background(pending.clone());
                (data.size(index).unwrap_or(0), pending.hand_over())
            }
            // The process that reads the sample will meet the error itself, where it can be handled.
            _ => (0, None),
        };
        if let (Some(bytes), Some(pending), 1..) = (&bytes, &pending, driver.options.allowance)
            && !pending.is_on_disk()
        {
            self.recent.put(index, bytes.clone());
        }
        driver.reads.spent.extend(pending.filter(|pending| !pending.holds_room()));
        Ok(Taken { turn, item, size, hit: hit && turn.stand_in.is_none(), group_hit, bytes })
    }

    fn replace(&mut self, late: &[u64], batch: (usize, Vec<u64>)) {
        if let (Order::Given(order), None) = (&self.order().order, &self.candidates) {
            self.candidates =
                Some(order.iter().copied().collect::<BTreeSet<_>>().into_iter().collect());
        }
        let setup = &self.setup;
        let pool = Pool {
            fetcher: setup.data.fetcher(),
            items: &setup.items,
            only: self.candidates.as_deref(),
            classes: setup.classes.as_ref(),
            memory: Some(&self.recent),
        };
        let draw = |Draw { late, mut random, barred, used }: Draw<'_>| {
            pool.draw(late, &mut random, barred, |item| used.contains(&item))
        };
        for (replaced, item, bytes) in self.prefetcher.driver.replace(late, batch, sys::now(), draw)
        {
            self.drawn.push_back(Taken {
                turn: Turn { position: replaced.position, stand_in: Some(item) },
                item,
                size: bytes.len() as u64,
                hit: false,
                group_hit: false,
                bytes: Some(bytes),
            });
            for pending in replaced.parts.into_iter().filter_map(|part| part.pending) {
                let verdict = setup.verdict.clone();
                pending.watch(move |event| match event {
                    ReadEvent::Ended(_, Err(error)) if error.is_transient() => {
                        tracing::warn!("a sample that was replaced has not come since: {error}");
                    }
                    ReadEvent::Ended(_, Err(error)) => *verdict.locked() = Some(error),
                    _ => {}
                });
                setup.data.finish_late_read(pending);
            }
        }
        self.look_for_a_late_folder();
    }

    /// Warns once an epoch.
    fn look_for_a_late_folder(&mut self) {
        for sample in self.prefetcher.driver.reads.late.drain(..) {
            let (Some(late), setup) = (&mut self.late_keys, &self.setup) else { return };
            late.extend(setup.data.key(sample.index));
            if late.len() < LATE_KEYS {
                continue;
            }
            let late = std::mem::take(late);
            let all: Vec<String> =
                (0..OTHER_KEYS).map(|nth| setup.key(nth * setup.count / OTHER_KEYS)).collect();
            if let Some(folder) = late_folder(&late, &all) {
                tracing::warn!(
                    "most late samples of {} are in {}, and the training may have to wait for them; check the server that holds it",
                    setup.data.name(),
                    one_line(folder)
                );
                self.late_keys = None;
            }
        }
    }
}
