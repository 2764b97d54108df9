//! Follows a listing under way: it is waited for while the store answers, and the user is told.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream::ReadyChunks};

use super::{ObjectList, Objects, Resolver, Selection};
use crate::{
    BoxStream, Error, ErrorKind, Object, Result, Source,
    message::{spelling::option, words},
    policy::patience::{Reminders, time_out_at},
    source::names::split_name,
    source::{Progress, as_unreadable},
    store::Limits,
    sys,
};

const LISTING_TRIES: u32 = 3;
const LONGEST_TICK: Duration = Duration::from_millis(250);

pub(crate) struct Listing<'a> {
    store: &'a str,
    selection: &'a Selection,
    objects: ReadyChunks<BoxStream<'a, Result<Object>>>,
    progress: Progress,
    limits: Limits,
    began: Instant,
    reminders: Reminders,
    /// How many objects have come.
    pub count: u64,
}

impl<'a> Listing<'a> {
    /// It fails if the store is silent for the timeout, or names data of `selection` that cannot be read.
    pub fn of(source: &'a dyn Source, selection: &'a Selection, limits: Limits) -> Self {
        let progress = Progress::default();
        Self {
            store: source.name(),
            selection,
            objects: source.list_with_progress(progress.clone()).ready_chunks(1024),
            progress,
            limits,
            began: Instant::now(),
            reminders: Reminders::default(),
            count: 0,
        }
    }

    /// Some more objects, or `None` at the end. Call this on tailcut's runtime.
    pub async fn next(&mut self) -> Result<Option<Vec<Object>>> {
        let Limits { timeout, patience, .. } = self.limits;
        let tick = (timeout / 10).min(LONGEST_TICK);
        let mut heard = (self.progress.moved(), sys::now());
        loop {
            let (waited, told_until) = (self.began.elapsed(), self.progress.told_to_wait_until());
            if self.reminders.is_due(waited) {
                let (store, objects) = (self.store, words::count(self.count, "object"));
                let why = self.told_wait();
                tracing::warn!("still listing {store}: {objects} in {} s{why}", waited.as_secs());
            }
            match tokio::time::timeout(tick, self.objects.next()).await {
                Ok(objects) => {
                    self.count += objects.as_ref().map_or(0, Vec::len) as u64;
                    let checked =
                        |objects: Vec<_>| objects.into_iter().map(|it| self.check(it?)).collect();
                    return objects.map(checked).transpose();
                }
                Err(_) if self.progress.moved() != heard.0 => {
                    heard = (self.progress.moved(), sys::now());
                }
                Err(_) if sys::now() >= time_out_at(heard.1, told_until, timeout, patience) => {
                    return Err(self.silence());
                }
                Err(_) => {}
            }
        }
    }

    /// To leave it out would shift every later sample.
    fn check(&self, object: Object) -> Result<Object> {
        match as_unreadable(&object).filter(|(key, _)| self.selection.takes(key)) {
            None => Ok(object),
            Some((key, flaw)) => Err(Error::corrupt(format_args!(
                "{}/{key} {flaw}, or leave it out with {} or {}",
                split_name(self.store).0,
                option("exclude"),
                option("include")
            ))),
        }
    }

    fn told_wait(&self) -> String {
        match self.progress.told_to_wait_until().checked_sub(sys::now()) {
            Some(wait) => format!(", as its rate limit asks for {} s more", wait.as_secs() + 1),
            None => String::new(),
        }
    }

    fn silence(&self) -> Error {
        let (store, timeout) = (self.store, humantime::format_duration(self.limits.timeout));
        Error::new(
            ErrorKind::Timeout,
            format_args!(
                "listing {store} made no progress for {timeout}{}; check the store, or raise {}",
                self.told_wait(),
                option("timeout")
            ),
        )
    }
}

impl Resolver {
    /// Lists a source, and fails if it is silent for the timeout.
    pub(super) async fn list(
        &self,
        source: &dyn Source,
        root: &str,
        selection: &Selection,
    ) -> Result<Objects> {
        let detected = self.wanted.format.is_none();
        let list_once = || async {
            let mut list = ObjectList { selection: selection.clone(), ..ObjectList::default() };
            let mut listing = Listing::of(source, selection, self.context.limits);
            while let Some(objects) = listing.next().await? {
                objects.iter().try_for_each(|object| list.add(object.into()))?;
                self.listed.as_ref().inspect(|listed| listed(listing.count));
            }
            // Sorting ten million keys takes seconds.
            tokio::task::block_in_place(|| {
                list.finish(root, Some(listing.began.elapsed()), detected)
            })
        };
        for tries in 1..LISTING_TRIES {
            match list_once().await {
                // A timeout has waited long enough already.
                Err(error) if error.is_transient() && error.kind() != ErrorKind::Timeout => {
                    tokio::time::sleep(Duration::from_millis(100) * tries).await;
                }
                result => return result,
            }
        }
        list_once().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BoxFuture, Content, Request};

    const TIMEOUT: Duration = Duration::from_millis(50);
    const LIMITS: Limits =
        Limits { hedge_budget: 0.0, concurrency: 1, timeout: TIMEOUT, patience: TIMEOUT };

    /// Gives pages without an object for many timeouts, as a bucket does where much was deleted.
    struct Sparse {
        answers: bool,
    }

    impl Source for Sparse {
        fn name(&self) -> &str {
            "sparse"
        }

        fn list_with_progress(&self, progress: Progress) -> BoxStream<'_, Result<Object>> {
            Box::pin(futures::stream::once(async move {
                for _ in 0..if self.answers { 30 } else { u32::MAX } {
                    tokio::time::sleep(TIMEOUT / 5).await;
                    progress.advance(self.answers.into());
                }
                Ok(Object::new("a", 1, ""))
            }))
        }

        fn read(&self, _: Request) -> BoxFuture<'_, Result<Content>> {
            Box::pin(async { Ok(Content::new("a")) })
        }
    }

    #[tokio::test]
    async fn only_a_store_that_does_not_answer_times_out() {
        let all = Selection::default();
        let objects = Listing::of(&Sparse { answers: true }, &all, LIMITS).next().await;
        assert_eq!(objects.unwrap(), Some(vec![Object::new("a", 1, "")]));
        let error = Listing::of(&Sparse { answers: false }, &all, LIMITS).next().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
    }
}
