//! How a reader fills the place of a sample that is late, or cannot be read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
    task::{Context, Poll, ready},
};

use super::{EpochReader, Taken};
use crate::{
    Result,
    api::stand_ins::Pool,
    loader::{
        bad_samples::{TRIES, beyond_the_allowance, first_sound},
        setup::Setup,
    },
    policy::{order::rank::Order, random::Random, schedule::driver::Draw},
    read::{MemoryCache, ReadEvent},
    sys::{self, Lock},
};

impl EpochReader {
    /// Starts to look for a stand-in for a sample that has an error, or else returns that.
    pub(super) fn mend(&mut self, bad: Taken) -> Result<()> {
        let Some(error) = bad.error.clone() else { return Ok(()) };
        if !self.setup.on_error.replaces(&error) {
            return Err(error);
        }
        self.list_candidates();
        let (order, options) = (self.order(), &self.prefetcher.driver.options);
        if options.allowance == 0 {
            return Err(beyond_the_allowance(&error, self.setup.max_replace));
        }
        // In an epoch a sample has one position, whichever rank it is dealt to.
        let [seed, epoch, _] = options.seed;
        let mut random = match order.in_stream(bad.turn.position) {
            Some(position) => Random::new("tailcut bad position", &[seed, position]),
            None => Random::new("tailcut bad sample", &[seed, epoch, bad.item]),
        };
        let pool = pool(&self.setup, self.candidates.as_deref(), &self.recent);
        let candidates = pool.alternatives(bad.item, &mut random, TRIES);
        let search = first_sound(self.setup.sources.clone(), candidates, error);
        self.mending = Some((bad, Mutex::new(search)));
        Ok(())
    }

    pub(super) fn poll_mending(&mut self, cx: &mut Context<'_>) -> Poll<Result<Taken>> {
        let Some((_, search)) = &self.mending else { return Poll::Pending };
        let found = ready!(search.locked().as_mut().poll(cx));
        let Some((bad, _)) = self.mending.take() else { return Poll::Pending };
        let found = found?;
        self.prefetcher.driver.options.allowance -= 1;
        if let (Some(error), Some(left)) = (&bad.error, self.warnings_left.checked_sub(1)) {
            self.warnings_left = left;
            tracing::warn!("another sample stands in for one that cannot be read: {error}");
        }
        let Taken { turn, waited, error, group_hits, .. } = bad;
        Poll::Ready(Ok(Taken {
            waited,
            error,
            group_hits,
            ..Taken::stand_in(turn.position, found)
        }))
    }

    fn list_candidates(&mut self) {
        if let (Order::Given(order), None) = (&self.order().order, &self.candidates) {
            self.candidates =
                Some(order.iter().copied().collect::<BTreeSet<_>>().into_iter().collect());
        }
    }

    pub(super) fn replace(&mut self, late: &[u64], batch: (usize, Vec<u64>)) {
        self.list_candidates();
        let setup = &self.setup;
        let pool = pool(setup, self.candidates.as_deref(), &self.recent);
        let draw = |Draw { late, mut random, barred, used }: Draw<'_>| {
            pool.draw(late, &mut random, barred, |item| used.contains(&item))
        };
        for (replaced, item, payloads) in
            self.prefetcher.driver.replace(late, batch, sys::now(), draw)
        {
            let waited = self.blocked_at.take().map(|at| sys::now() - at);
            self.drawn.push_back(Taken {
                waited,
                ..Taken::stand_in(replaced.position, (item, payloads))
            });
            for (sample, pending) in
                replaced.parts.into_iter().filter_map(|it| Some((it.sample, it.pending?)))
            {
                let (verdict, on_error) = (setup.verdict.clone(), setup.on_error);
                pending.watch(move |event| match event {
                    ReadEvent::Ended(_, Err(error), _)
                        if error.is_transient() || on_error.replaces(&error) =>
                    {
                        tracing::warn!("a sample that was replaced has not come since: {error}");
                    }
                    ReadEvent::Ended(_, Err(error), _) => *verdict.locked() = Some(error),
                    _ => {}
                });
                setup.sources.datasets[sample.source].finish_late_read(pending);
            }
        }
        self.look_for_a_late_folder();
    }
}

/// What may stand in.
fn pool<'a>(
    setup: &'a Setup,
    only: Option<&'a [u64]>,
    memory: &'a BTreeMap<usize, MemoryCache>,
) -> Pool<'a> {
    let (fetchers, items) = (&setup.sources.fetchers, &setup.sources.items);
    Pool { fetchers, items, only, classes: setup.classes.as_ref(), memory }
}
