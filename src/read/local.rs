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

pub(crate) enum LocalView {
    Open(View),
    /// The folder had no owner, or no room, when the dataset was opened.
    Awaited {
        tier: Arc<DiskTier>,
        why: Error,
        since: Option<u64>,
        tried: Mutex<Instant>,
        view: OnceLock<View>,
    },
    None(Error),
}

impl LocalView {
    /// Only samples that were checked `since` will be found. This may wait for the folder's owner.
    pub fn open(
        tier: Result<Arc<DiskTier>>,
        store: &str,
        manifest: &Manifest,
        since: Option<u64>,
    ) -> Self {
        match tier.map(|tier| (View::open(&tier, store, manifest), tier)) {
            Ok((Ok(view), _)) => Self::Open(view.checking(since)),
            Ok((Err(why), tier)) => Self::Awaited {
                tier,
                why,
                since,
                tried: Mutex::new(Instant::now()),
                view: OnceLock::new(),
            },
            Err(why) => Self::None(why),
        }
    }

    /// The view, or why there is none.
    pub fn view(&self) -> Result<&View, &Error> {
        match self {
            Self::Open(view) => Ok(view),
            Self::Awaited { view, why, .. } => view.get().ok_or(why),
            Self::None(why) => Err(why),
        }
    }

    /// The same, after another try if one is due. This may wait for the folder's owner.
    pub fn view_or_reopen(&self, store: &str, manifest: &Manifest) -> Result<&View, &Error> {
        if let Self::Awaited { tier, since, tried, view, .. } = self
            && view.get().is_none()
            && let Ok(mut tried) = tried.try_lock()
            && tried.elapsed() >= RETRY
        {
            if let Ok(opened) = View::open(tier, store, manifest) {
                view.get_or_init(|| opened.checking(*since));
            }
            *tried = Instant::now();
        }
        self.view()
    }
}
