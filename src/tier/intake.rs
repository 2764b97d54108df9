//! Keeps the samples that indexing reads, before their dataset has a table. The table takes them
//! in when it is made.

use std::sync::{Arc, Mutex};

use super::{
    Tier, dataset_id,
    link::Interest,
    writer::{Refusal, Writer},
};
use crate::{format::segment::Identity, policy::eviction::Purpose, sync::Lock};

pub(crate) struct Intake<'a> {
    tier: &'a Tier,
    writer: Mutex<Writer>,
    interest: Arc<Interest>,
}

impl Tier {
    pub fn intake(&self, store: &str) -> Intake<'_> {
        let dataset = dataset_id(store);
        let interest = self.link.hold(Interest { dataset, ..Interest::default() });
        Intake {
            tier: self,
            writer: Mutex::new(Writer::new(dataset, 0, Purpose::Sample)),
            interest,
        }
    }
}

impl Intake<'_> {
    pub fn put(&self, identity: &Identity, payload: &[u8]) {
        self.interest.touched.store(true, std::sync::atomic::Ordering::Relaxed);
        if let Err(Refusal::Broken(error)) =
            self.writer.locked().append(self.tier, identity, payload)
        {
            self.tier.warn_of_writes(&error);
        }
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        self.writer.locked().seal(self.tier);
    }
}
