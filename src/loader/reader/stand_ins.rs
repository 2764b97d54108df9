//! How a reader fills the place of a sample that is late, or cannot be read.

use std::{
    collections::BTreeSet,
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
    policy::{
        order::{progress::Turn, rank::Order},
        random::Random,
        schedule::driver::Draw,
    },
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
        let (pool, first) = pool(&self.setup, bad.source, self.candidates.as_deref(), None);
        let items = pool.alternatives(bad.item - first, &mut random, TRIES).into_iter();
        let candidates = items.map(|item| (first + item, pool.items.index(item))).collect();
        let search =
            first_sound(self.setup.sources.all[bad.source].data.clone(), candidates, error);
        self.mending = Some((bad, Mutex::new(search)));
        Ok(())
    }

    pub(super) fn poll_mending(&mut self, cx: &mut Context<'_>) -> Poll<Result<Taken>> {
        let Some((_, search)) = &self.mending else { return Poll::Pending };
        let found = ready!(search.locked().as_mut().poll(cx));
        let Some((bad, _)) = self.mending.take() else { return Poll::Pending };
        let (item, bytes) = found?;
        self.prefetcher.driver.options.allowance -= 1;
        if let (Some(error), Some(left)) = (&bad.error, self.warnings_left.checked_sub(1)) {
            self.warnings_left = left;
            tracing::warn!("another sample stands in for one that cannot be read: {error}");
        }
        let (turn, size) = (Turn { stand_in: Some(item), ..bad.turn }, bytes.len() as u64);
        Poll::Ready(Ok(Taken { turn, item, size, hit: false, bytes: Some(bytes), ..bad }))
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
        let draw = |Draw { late, mut random, barred, used }: Draw<'_>| {
            let source = setup.sources.joined.sample(late).source;
            let (pool, first) =
                pool(setup, source, self.candidates.as_deref(), self.recent.get(&source));
            let is_used = |item| used.contains(&(first + item));
            let (item, bytes) =
                pool.draw(late - first, &mut random, |it| barred(first + it), is_used)?;
            Some((first + item, bytes))
        };
        for (replaced, item, bytes) in self.prefetcher.driver.replace(late, batch, sys::now(), draw)
        {
            let source = setup.sources.joined.sample(item).source;
            self.drawn.push_back(Taken {
                turn: Turn { position: replaced.position, stand_in: Some(item) },
                item,
                source,
                size: bytes.len() as u64,
                waited: self.blocked_at.take().map(|at| sys::now() - at),
                error: None,
                hit: false,
                group_hit: false,
                bytes: Some(bytes),
            });
            for pending in replaced.parts.into_iter().filter_map(|part| part.pending) {
                let (verdict, on_error) = (setup.verdict.clone(), setup.on_error);
                pending.watch(move |event| match event {
                    ReadEvent::Ended(_, Err(error))
                        if error.is_transient() || on_error.replaces(&error) =>
                    {
                        tracing::warn!("a sample that was replaced has not come since: {error}");
                    }
                    ReadEvent::Ended(_, Err(error)) => *verdict.locked() = Some(error),
                    _ => {}
                });
                setup.sources.all[source].data.finish_late_read(pending);
            }
        }
        self.look_for_a_late_folder();
    }
}

/// What may stand in for a sample of this source, and the number of the source's first item.
fn pool<'a>(
    setup: &'a Setup,
    source: usize,
    only: Option<&'a [u64]>,
    memory: Option<&'a MemoryCache>,
) -> (Pool<'a>, u64) {
    let (fetcher, joined) = (&setup.sources.fetchers[source], &setup.sources.joined);
    let classes = setup.classes.as_ref().map(|classes| &classes[source]);
    (
        Pool { fetcher, items: &joined.items[source], only, classes, memory },
        joined.range(source).start,
    )
}
