//! `get_or_substitute`: stand-ins for loaders that keep their own order.

use std::time::Duration;

use futures::future::Either;

use super::{
    Dataset, Sample,
    stand_ins::{Pool, Substituted, Substitution},
};
use crate::{
    Result,
    policy::{
        order::{items::Items, nest::Nest},
        random::Random,
    },
    sys::{Lock, unblock},
};

/// With no epochs to go by, the memory of who has stood in starts afresh at this size.
const MAX_USED: usize = 1 << 16;

impl Dataset {
    /// This sample or, if it misses the deadline, a resident one, whose
    /// [`instead_of`](Sample::instead_of) names `key`. The late read goes on.
    ///
    /// At most [`max_replace`](super::DatasetBuilder::max_replace) of all calls so far return a
    /// stand-in. Beyond that, or while the store is slow for everyone, this waits as `get` does.
    pub async fn get_or_substitute(&self, key: &str, deadline: Duration) -> Result<Sample> {
        self.get_index_or_substitute(self.find(key)?, deadline).await
    }

    /// The same by number, which tells the repeats of a key apart.
    #[doc(hidden)]
    pub async fn get_index_or_substitute(&self, index: u64, deadline: Duration) -> Result<Sample> {
        self.0.substituted.locked().allowance.planned += 1;
        let pending = match self.within(index, deadline).await? {
            Either::Left(bytes) => return self.sample(index, bytes),
            Either::Right(pending) => pending,
        };
        pending.mark_late();
        let data = self.clone();
        if !self
            .fetcher()
            .store
            .stats(|stats| stats.is_slow_for_everyone(self.size(index), deadline))
            && let Some((stand_in, bytes)) = unblock(move || data.spend_on(index)).await?
        {
            self.finish_late_read(pending);
            return Ok(Sample { instead_of: self.key(index), ..self.sample(stand_in, bytes)? });
        }
        self.sample(index, self.fetcher().wait_for(&[index], vec![pending]).await?.remove(0))
    }

    pub(crate) fn substitution(&self) -> &Substitution {
        &self.0.substitution
    }

    fn spend_on(&self, late: u64) -> Option<(u64, bytes::Bytes)> {
        let Substitution { max_replace, classes, seed } = self.substitution();
        let Substituted { allowance, used } = &mut *self.0.substituted.locked();
        if allowance.left(*max_replace, 0) == 0 {
            return None;
        }
        let pool = Pool {
            fetchers: std::slice::from_ref(self.fetcher()),
            items: &Items::new(vec![Nest::Dataset(0, self.len())]),
            only: None,
            classes: classes.as_ref(),
            memory: &Default::default(),
        };
        let mut random = Random::new("tailcut substitute", &[*seed, allowance.replaced, late]);
        let (item, mut payloads) =
            pool.draw(late, &mut random, |_| false, |item| used.contains(&item))?;
        if used.contains(&item) || used.len() == MAX_USED {
            used.clear();
        }
        used.insert(item);
        allowance.replaced += 1;
        crate::sys::meters::REPLACED.add(1);
        Some((item, payloads.pop()?.1))
    }
}
