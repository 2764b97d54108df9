//! What finding a dataset needs of a cache.

use std::sync::Arc;

use crate::{
    Result,
    disk::DiskTier,
    source::{Location, Settings},
    store::{Limits, StoreClient},
};

pub(crate) struct Context {
    /// Or why there is no disk.
    pub tier: Result<Arc<DiskTier>>,
    pub settings: Settings,
    pub limits: Limits,
}

impl Context {
    pub fn client(&self, location: &Location) -> Result<StoreClient> {
        Ok(StoreClient::new(location.open(&self.settings)?, self.limits))
    }
}
