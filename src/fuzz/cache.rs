//! Any sequence of cache operations, damage included, agrees with plain maps.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bytes::Bytes;

use super::memory::Memory;
use crate::blocking::{Cache, Dataset};

const MOST_STEPS: usize = 48;
const SAMPLES: u8 = 8;
/// All that `MOST_STEPS` can write fits in this.
const ROOMY: u64 = 256 << 20;
const CAPACITIES: [u64; 4] = [ROOMY, 4 << 20, 1 << 20, 512 << 10];

struct Model {
    folder: PathBuf,
    cache: Cache,
    /// Each store's objects, and the dataset while it is open.
    stores: [(BTreeMap<String, Bytes>, Option<Dataset>); 2],
    values: BTreeMap<u8, Bytes>,
    /// Nothing has been damaged or short of room, so nothing may be missing.
    whole: bool,
    writes: u8,
}

/// Carries out the steps that the bytes spell, three bytes each, in the empty folder `scratch`.
pub fn cache_operations(bytes: &[u8], scratch: &Path) {
    let objects =
        |store| (0..SAMPLES).map(move |key| (key.to_string(), content([store, key, 0], key)));
    let mut model = Model {
        folder: scratch.to_owned(),
        cache: open(scratch, ROOMY, false),
        stores: [0, 1].map(|store| (objects(store).collect(), None)),
        values: BTreeMap::new(),
        whole: true,
        writes: 0,
    };
    for &[operation, which, amount] in bytes.as_chunks().0.iter().take(MOST_STEPS) {
        model.step(operation, which, amount);
    }
    (0..SAMPLES).for_each(|key| model.check_value(key));
    model.cache.close();
}

fn open(folder: &Path, capacity: u64, mmap: bool) -> Cache {
    let builder = Cache::builder(folder).capacity(capacity).mmap(mmap).hedge_budget(0.0);
    builder.open().expect("a cache folder always opens")
}

/// Up to 200 KB that no other `mark` gives.
fn content(mark: [u8; 3], size: u8) -> Bytes {
    mark.repeat(usize::from(size).pow(2)).into()
}

impl Model {
    fn step(&mut self, operation: u8, which: u8, amount: u8) {
        let (key, store) = (which % SAMPLES, usize::from(which / SAMPLES % 2));
        self.writes += 1;
        match operation % 12 {
            0 => {
                let value = content([2, key, self.writes], amount);
                match self.cache.put([key], value.clone()) {
                    Ok(()) => self.values.insert(key, value),
                    Err(error) if self.whole => panic!("{error}"),
                    Err(_) => self.values.remove(&key),
                };
            }
            1 => self.check_value(key),
            2 => {
                self.cache.remove([key]).expect("a value can be removed");
                self.values.remove(&key);
            }
            3 => {
                let sample = self.data(store).get_index(key.into()).expect("the store is sound");
                assert!(*sample.data() == self.stores[store].0[sample.key()]);
            }
            4 => {
                let object = content([store as u8, key, self.writes], amount);
                self.stores[store].0.insert(key.to_string(), object);
                self.stores[store].1 = None;
            }
            5 => {
                let warmed = self.data(store).warm();
                assert!(!self.whole || warmed.is_ok_and(|warmed| warmed.is_complete()));
            }
            6 => {
                let known = self.cache.status().expect("it has an owner").datasets;
                if let Some(data) = known.iter().find(|data| data.name == format!("store {store}"))
                {
                    self.cache.evict(&data.name).expect("a dataset can be evicted");
                }
            }
            7 => {
                self.cache.evict_all().expect("everything can be evicted");
                self.values.clear();
            }
            8 => {
                let capacity = CAPACITIES[usize::from(amount % 4)];
                self.cache.close();
                self.stores.iter_mut().for_each(|(_, data)| *data = None);
                self.cache = open(&self.folder, capacity, key == 0);
                self.whole &= capacity == ROOMY;
            }
            9 => {
                let found = self.cache.verify(None, |_, _| {}).expect("it can be verified");
                assert!(!self.whole || found.damaged == 0);
            }
            cut => self.damage(which, amount, cut == 11),
        }
    }

    fn data(&mut self, store: usize) -> Dataset {
        let (objects, data) = &mut self.stores[store];
        let open = || {
            let source = Memory { name: format!("store {store}"), objects: objects.clone() };
            let builder = self.cache.dataset_from(source).format(crate::Format::Files);
            builder.refresh(crate::Refresh::Always).open().expect("the store is sound")
        };
        data.get_or_insert_with(open).clone()
    }

    fn check_value(&self, key: u8) {
        let found = self.cache.get([key]).expect("a value is there or not");
        assert!(found.as_ref() == self.values.get(&key) || (found.is_none() && !self.whole));
    }

    /// Flips a bit of one file, or zeroes it from some point on, as a torn write does.
    fn damage(&mut self, which: u8, amount: u8, tear: bool) {
        let entries = fs::read_dir(self.folder.join("data")).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.sort();
        let path = paths.get(usize::from(which) % paths.len().max(1));
        let file = path.and_then(|path| fs::File::options().read(true).write(true).open(path).ok());
        let Some(file) = file else { return };
        self.whole = false;
        let at = u64::from(amount) * [1, 5, 67, 1021][usize::from(which >> 6)];
        let mut bytes = vec![0; if tear { 4096 } else { 1 }];
        let len = file.read_at(&mut bytes, at).unwrap_or(0);
        bytes.iter_mut().for_each(|byte| *byte = if tear { 0 } else { *byte ^ 1 << (which % 8) });
        let _ = file.write_all_at(&bytes[..len], at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fuzz::seeds::try_seeds, policy::random::Random};

    #[test]
    fn the_seeds_of_cache_operations_pass() {
        let seed = |nth: u64| {
            let mut random = Random::new("cache operations", &[nth]);
            // The first ones do no damage and keep their room, so that nothing may go missing.
            let operations = if nth < 4 { 8 } else { 12 };
            let step = |_| [operations, 256, 256].map(|bound| random.below(bound) as u8);
            (0..MOST_STEPS).flat_map(step).collect()
        };
        try_seeds("cache_operations", (0..8).map(seed), |bytes| {
            cache_operations(bytes, tempfile::tempdir().unwrap().path())
        });
    }
}
