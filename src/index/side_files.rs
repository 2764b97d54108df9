//! Finds what lies beside a shard and says how to read it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
};

use bytes::Bytes;

use super::{Objects, recognition::SideFiles};
use crate::{
    ErrorKind, Object, Request, Result,
    format::{
        folder::{hashes_in, names},
        shard::ShardHash,
    },
    store::{StoreClient, URGENT},
    sys::{Lock, block_on, spawn},
};

type Hashes = Result<HashMap<String, ShardHash>>;

/// Its methods block. Without a listing, they ask the store.
pub(super) struct SideFileFinder {
    pub store: Arc<StoreClient>,
    pub objects: Objects,
    pub read: SideFiles,
    /// Those of each folder's `index.json`, from when a shard first needs them.
    pub hashes: Mutex<HashMap<String, Arc<OnceLock<Hashes>>>>,
}

impl SideFileFinder {
    /// An MDS shard's, from its own folder or, as after a merge, one above it.
    pub fn hash(&self, key: &str) -> Result<Option<ShardHash>> {
        for start in key.rmatch_indices('/').map(|(slash, _)| slash + 1).chain([0]) {
            let (folder, name) = key.split_at(start);
            let listed = self.hashes.locked().entry(folder.to_owned()).or_default().clone();
            let listed = listed.get_or_init(|| {
                Ok(hashes_in(&self.list(format!("{folder}index.json"))?.unwrap_or_default()))
            });
            if let Some(hash) = listed.as_ref().map_err(Clone::clone)?.get(name) {
                return Ok(Some(hash.clone()));
            }
        }
        Ok(None)
    }

    /// Of a listing's lists, only those that decided count.
    fn list(&self, key: String) -> Result<Option<Bytes>> {
        if self.objects.listing.is_some() {
            return Ok(self.read.get(&key).cloned());
        }
        let store = self.store.clone();
        if_present(async move { Ok(store.read_primary(Request::new(key), URGENT).await?.bytes) })
    }

    /// The file that describes a token file: datatrove's `.ds.metadata`, or Megatron's `.idx`.
    /// Without a listing it is asked for only if `ask`.
    pub fn description(&self, key: &str, ask: bool) -> Result<Option<Object>> {
        let key = match names::stem_and_ending(key).1 {
            "ds" => Some(format!("{key}.metadata")),
            _ => names::megatron_index(key),
        };
        let Some(key) = key else { return Ok(None) };
        if self.objects.listing.is_some() || !ask {
            let found = self.objects.find(&key);
            return Ok(found.map(|it| Object::new(it.key, it.size.unwrap_or(0), it.version)));
        }
        let store = self.store.clone();
        if_present(async move { store.describe(key).await })
    }
}

fn if_present<T: Send + 'static>(
    read: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<Option<T>> {
    match block_on(spawn(read)) {
        Ok(found) => Ok(Some(found)),
        // A bucket that may not be listed does not say that a key is absent.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
