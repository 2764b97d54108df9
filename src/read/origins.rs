//! Which samples a lead has fetched, and from where.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use crate::{policy::schedule::lead::Place, sys::Lock};

/// Where a lead got a sample. It is on the disk when the window looks, but it is no hit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Store,
    Group,
}

/// Two bits for each place, by the first of 64.
#[derive(Default)]
pub(super) struct Origins(BTreeMap<Place, [u64; 2]>);

impl Origins {
    pub fn get(&self, place: Place) -> Option<Origin> {
        let (first, bit) = Self::locate(place);
        let [store, group] = self.0.get(&first)?.map(|bits| bits & bit != 0);
        store.then_some(if group { Origin::Group } else { Origin::Store })
    }

    pub fn forget_before(&mut self, place: Place) {
        while let Some(oldest) = self.0.first_entry().filter(|it| *it.key() < Self::locate(place).0)
        {
            oldest.remove();
        }
    }

    pub fn set(&mut self, place: Place, origin: Origin) {
        let (first, bit) = Self::locate(place);
        self.0.entry(first).or_default()[origin as usize] |= bit;
    }

    fn locate(place: Place) -> (Place, u64) {
        (Place { position: place.position / 64 * 64, ..place }, 1 << (place.position % 64))
    }
}

/// What a lead has fetched for one epoch, and holds on the disk until the consumer has passed it.
#[derive(Clone, Default)]
pub(crate) struct LeadFetches {
    pub(super) origins: Arc<Mutex<Origins>>,
    pub(super) epoch: u64,
}

impl LeadFetches {
    pub fn origin(&self, position: u64) -> Option<Origin> {
        self.origins.locked().get(Place { epoch: self.epoch, position })
    }
}
