//! The one way to read ahead: a driver, with real reads and the real clock.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
};

use tokio::{runtime::Runtime, time::Sleep};

use super::{Fetcher, Waiting, lookup::Lookups};
use crate::{
    Error, Result,
    disk::Stored,
    policy::{
        order::plan::Plan,
        schedule::{
            Window,
            ahead::ReadAhead,
            driver::{Action, Consumer, Driver, Options},
        },
    },
    sys::{self, runtime},
};

/// Dropping this cancels its reads.
pub(crate) struct Prefetcher<P> {
    pub driver: Driver<P, Lookups>,
    runtime: &'static Runtime,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<P: Plan> Prefetcher<P> {
    pub fn new(plan: P, coming: ReadAhead<P>, options: Options, lookups: Lookups) -> Result<Self> {
        let runtime = runtime()?;
        let driver = Driver::new(plan, coming, options, lookups, sys::now());
        Ok(Self { driver, runtime, timer: None })
    }

    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Action<Lookups>> {
        loop {
            // The time first: whatever had arrived by then has been reported.
            let now = sys::now();
            for (id, report) in self.driver.reads.reports(cx.waker()) {
                self.driver.report(id, report);
            }
            if let Some(action) = self.driver.next(now) {
                return Poll::Ready(action);
            }
            let _timers = self.runtime.enter();
            self.timer = self.driver.wake_at.map(|at| Box::pin(sys::sleep_until(at)));
            if self.timer.as_mut().is_none_or(|timer| timer.as_mut().poll(cx).is_pending()) {
                return Poll::Pending;
            }
        }
    }

    /// After `poll_next` had nothing: ready when it is time to give up.
    pub fn poll_patience(&self, cx: &mut Context<'_>, waiting: &mut Waiting) -> Poll<Error> {
        let Some(part) = self.driver.awaited() else { return Poll::Pending };
        waiting.poll(
            cx,
            self.driver.reads.source(part.sample),
            part.sample.index,
            part.pending.as_ref(),
        )
    }
}

impl Prefetcher<Vec<u64>> {
    /// Reads these samples into the cache. If `awaited`, they are kept for a while even if it is full.
    pub fn into_cache(
        fetcher: &Arc<Fetcher>,
        indices: Vec<u64>,
        window: Window,
        awaited: bool,
    ) -> Result<Self> {
        Self::of_sources(vec![fetcher.clone()], indices, window, awaited)
    }

    pub fn resize(&mut self, fetcher: &Fetcher, window: Window) {
        self.driver.resize(window, step(fetcher.manifest.mean_in_shards(), window));
    }
}

impl<P: Plan> Prefetcher<P> {
    /// [`Prefetcher::into_cache`] for a plan over several datasets.
    pub fn of_sources(
        sources: Vec<Arc<Fetcher>>,
        plan: P,
        window: Window,
        awaited: bool,
    ) -> Result<Self> {
        let step = step(sources.iter().filter_map(|it| it.manifest.mean_in_shards()).max(), window);
        let mut lookups = Lookups::new(sources, Consumer::Cache);
        lookups.awaited = awaited;
        let options = Options { step, ..Options::new(Consumer::Cache, window) };
        Self::new(plan, ReadAhead::new([]), options, lookups)
    }

    /// The size of the next sample to arrive, and what the cache made of it. For a caller who is
    /// `waiting`, the outer error says that nothing comes any more.
    pub async fn next_stored(
        &mut self,
        mut waiting: Option<Waiting>,
    ) -> Result<Option<(u64, Result<Stored>)>> {
        let next = poll_fn(|cx| match (self.poll_next(cx), &mut waiting) {
            (Poll::Pending, Some(waiting)) => self.poll_patience(cx, waiting).map(Err),
            (action, _) => action.map(Ok),
        });
        let Action::Serve(mut item) = next.await? else { return Ok(None) };
        let part = item.parts.remove(0);
        let Some(pending) = &part.pending else {
            return Ok(part.result.map(|result| (part.size, result.map(|_| Stored::Kept))));
        };
        let (mut stored, fetcher) = (pin!(pending.stored()), self.driver.reads.source(part.sample));
        poll_fn(|cx| match (stored.as_mut().poll(cx), &mut waiting) {
            (Poll::Pending, Some(waiting)) => {
                waiting.poll(cx, fetcher, part.sample.index, Some(pending)).map(Err)
            }
            (stored, _) => stored.map(|stored| Ok(Some((part.size, stored)))),
        })
        .await
    }
}

/// A power of two, so that steps stay aligned when the window changes.
fn step(mean_in_shards: Option<u64>, window: Window) -> Window {
    let step = window.step(mean_in_shards, None);
    Window { samples: 1 << step.samples.ilog2(), ..step }
}
