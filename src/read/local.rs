//! A dataset's place in the tier, which it may get only later.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use crate::{
    Error, Result,
    disk::{DiskTier, View, Watchdog},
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
    /// With the reason for having no view while the disk is stalled.
    watchdog: Option<(Arc<Watchdog>, Error)>,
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
        let watchdog =
            tier.as_ref().ok().map(|tier| (tier.watchdog.clone(), tier.watchdog.error()));
        Self { tier, since, first, later: OnceLock::new(), tried, watchdog }
    }

    pub fn tier(&self) -> Option<&Arc<DiskTier>> {
        self.tier.as_ref().ok()
    }

    pub fn is_stalled(&self) -> bool {
        self.watchdog.as_ref().is_some_and(|(watchdog, _)| watchdog.is_stalled())
    }

    /// Why a sample is not to be written now, if the disk is too slow for it.
    pub fn write_refusal(&self) -> Option<Error> {
        self.watchdog.as_ref().filter(|(it, _)| it.drops_writes()).map(|(_, why)| why.clone())
    }

    /// Has another thread look at the disk for about so many `bytes`. `None` if the disk stalls.
    /// Without a view the job is run here, since it then finds nothing to wait for.
    pub async fn read<T: Send + 'static>(
        &self,
        bytes: u64,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        match &self.watchdog {
            Some((watchdog, _)) if self.view().is_ok() => watchdog.read(bytes, job).await,
            _ => Some(job()),
        }
    }

    /// [`View::announce`] on another thread, which is not waited for.
    pub fn announce(self: &Arc<Self>, indices: Vec<u64>) {
        if let (Some((watchdog, _)), false) = (&self.watchdog, indices.is_empty()) {
            let disk = Arc::downgrade(self);
            watchdog.hint(move || {
                let Some(disk) = disk.upgrade() else { return };
                disk.view().iter().for_each(|view| view.announce(&indices));
            });
        }
    }

    /// See [`Watchdog::write`].
    pub async fn write(&self, must_wait: bool, job: impl FnOnce() + Send + 'static) {
        match &self.watchdog {
            Some((watchdog, _)) => watchdog.write(must_wait, job).await,
            None => job(),
        }
    }

    pub async fn recovered(&self) {
        if let Some((watchdog, _)) = &self.watchdog {
            watchdog.recovered().await;
        }
    }

    /// The view, or why there is none.
    pub fn view(&self) -> Result<&View, &Error> {
        match &self.watchdog {
            Some((watchdog, why)) if watchdog.is_stalled() => Err(why),
            _ => self.opened(),
        }
    }

    fn opened(&self) -> Result<&View, &Error> {
        self.first.as_ref().or_else(|why| self.later.get().ok_or(why))
    }

    /// The same, after another try if one is due. This may wait for the folder's owner.
    pub fn view_or_reopen(&self, store: &str, manifest: &Manifest) -> Result<&View, &Error> {
        if let (Ok(tier), Err(_)) = (&self.tier, self.opened())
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
