//! A cache folder's gauges.

use super::DiskTier;
use crate::sys::{
    Lock,
    meters::{self, Metered},
};

impl Metered for DiskTier {
    fn refresh(&self) {
        let Ok(status) = self.status_with_history() else { return };
        let folder = [("folder", &*status.path.to_string_lossy())];
        meters::CACHE_BYTES.with(&folder).set(status.bytes as f64);
        meters::CAPACITY.with(&folder).set(status.capacity as f64);
        status.evicted_bytes.inspect(|&bytes| meters::EVICTED.with(&folder).absolute(bytes));
        let names = status.datasets.iter().map(|it| it.name.clone()).collect();
        for name in std::mem::replace(&mut *self.gauged.locked(), names) {
            if status.datasets.iter().all(|it| it.name != name) {
                meters::DATASET_BYTES.with(&[folder[0], ("dataset", &name)]).set(0);
            }
        }
        for dataset in &status.datasets {
            let labels = [folder[0], ("dataset", &dataset.name)];
            meters::DATASET_BYTES.with(&labels).set(dataset.bytes as f64);
            dataset.last_used.inspect(|&at| meters::LAST_USED.with(&labels).set(at as f64));
            dataset.evicted_bytes.inspect(|&it| meters::DATASET_EVICTED.with(&labels).absolute(it));
        }
    }
}
