//! A dataset's place in the tier, which it may get only later.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use crate::{
    Error, Result,
    disk::{DiskTier, View},
    format::stored::manifest::Manifest,
};

const RETRY: Duration = Duration::from_secs(1);

pub(crate) struct LocalView {
    tier: Result<Arc<DiskTier>>,
    /// Only samples that were checked since this time will be found.
    since: Option<u64>,
    /// The first is an error if the folder had no owner, or no room, when the dataset was opened.
    first: Result<View>,
    later: OnceLock<View>,
    tried: Mutex<Instant>,
}

impl LocalView {
    /// This may wait for the folder's owner.
    pub fn open(
        tier: Result<Arc<DiskTier>>,
        store: &str,
        manifest: &Manifest,
        since: Option<u64>,
    ) -> Self {
        let first = tier.clone().and_then(|tier| View::open(&tier, store, manifest));
        let (first, tried) = (first.map(|view| view.checking(since)), Mutex::new(Instant::now()));
        Self { tier, since, first, later: OnceLock::new(), tried }
    }

    /// Whether there will never be one.
    pub fn is_absent(&self) -> bool {
        self.tier.is_err()
    }

    /// The view, or why there is none.
    pub fn view(&self) -> Result<&View, &Error> {
        self.first.as_ref().or_else(|why| self.later.get().ok_or(why))
    }

    /// The same, after another try if one is due. This may wait for the folder's owner.
    pub fn view_or_reopen(&self, store: &str, manifest: &Manifest) -> Result<&View, &Error> {
        if let (Ok(tier), Err(_)) = (&self.tier, self.view())
            && let Ok(mut tried) = self.tried.try_lock()
            && tried.elapsed() >= RETRY
        {
            if let Ok(opened) = View::open(tier, store, manifest) {
                self.later.get_or_init(|| opened.checking(self.since));
            }
            *tried = Instant::now();
        }
        self.view()
    }
}
