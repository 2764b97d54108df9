//! Which of a mixture's sources a full cache is for: a small one that repeats, over a large one that
//! passes once.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use crate::{
    policy::eviction::outranks,
    sys::{self, Lock},
};

use super::local::LocalView;

/// After there was nothing to evict for a source, the folder is not searched again for this long.
const PAUSE: Duration = Duration::from_secs(2);

/// A mixture's sources. It is in force until it is dropped.
pub(crate) struct Precedence {
    disks: Vec<Arc<LocalView>>,
    /// For each: how often one of its samples is read, and when room may next be made for it.
    rates: Mutex<Vec<(f64, Duration)>>,
}

impl Precedence {
    pub fn new(sources: &[(&Arc<LocalView>, &ActivePrecedence)]) -> Arc<Self> {
        let disks = sources.iter().map(|(disk, _)| Arc::clone(disk)).collect();
        let this = Arc::new(Self { disks, rates: Mutex::default() });
        for (source, (_, active)) in sources.iter().enumerate() {
            let mut all = active.0.locked();
            all.retain(|(precedence, _)| precedence.strong_count() > 0);
            all.push((Arc::downgrade(&this), source));
        }
        this
    }

    pub fn set_rates(&self, rates: impl Iterator<Item = f64>) {
        *self.rates.locked() = rates.map(|rate| (rate, Duration::ZERO)).collect();
    }

    fn make_way(&self, source: usize) -> Option<()> {
        let rates = self.rates.locked();
        let (own, _) = rates.get(source).filter(|(_, next)| *next <= sys::now())?;
        let rivals = rates.iter().map(|(rate, _)| *rate).zip(&self.disks);
        let mut rivals: Vec<_> = rivals.filter(|(rate, _)| outranks(*own, *rate)).collect();
        drop(rates);
        rivals.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (own, views) =
            (self.disks[source].view().ok()?, rivals.iter().flat_map(|it| it.1.view()));
        let views: Vec<_> = views.filter(|view| !view.shares_segments_with(own)).collect();
        if !views.is_empty() && own.evict_oldest_of(&views, u64::MAX, 1) {
            return Some(());
        }
        self.rates.locked().get_mut(source)?.1 = sys::now() + PAUSE;
        None
    }
}

/// The mixtures that a dataset is a source of, with its number in each.
#[derive(Default)]
pub(crate) struct ActivePrecedence(Mutex<Vec<(Weak<Precedence>, usize)>>);

impl ActivePrecedence {
    /// Evicts some of a source that is read far less often, and says whether it did.
    pub(super) fn make_way(&self) -> bool {
        let all = self.0.locked().clone();
        all.iter().any(|(of, source)| of.upgrade().and_then(|it| it.make_way(*source)).is_some())
    }
}
