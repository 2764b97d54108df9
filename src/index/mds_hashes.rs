//! Finds the `index.json` that has an MDS shard's hash.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
};

use crate::{
    ErrorKind, Request, Result,
    fetch::{Store, URGENT},
    format::shard::ShardHash,
    sync::{Lock, Task, block_on, runtime},
};

type Listed = Result<HashMap<String, ShardHash>>;

/// Each folder's, read when a shard first needs it.
#[derive(Default)]
pub(super) struct MdsHashes(Mutex<HashMap<String, Arc<OnceLock<Listed>>>>);

impl MdsHashes {
    /// From the shard's own folder or, as after a merge, one above it. This blocks.
    pub fn of(&self, store: &Arc<Store>, key: &str) -> Result<Option<ShardHash>> {
        for start in key.rmatch_indices('/').map(|(slash, _)| slash + 1).chain([0]) {
            let (folder, name) = key.split_at(start);
            let listed = self.0.locked().entry(folder.to_owned()).or_default().clone();
            let listed = listed.get_or_init(|| read(store.clone(), folder));
            if let Some(hash) = listed.as_ref().map_err(Clone::clone)?.get(name) {
                return Ok(Some(hash.clone()));
            }
        }
        Ok(None)
    }
}

fn read(store: Arc<Store>, folder: &str) -> Listed {
    let request = Request::new(format!("{folder}index.json"));
    let read = runtime()?.spawn(async move { store.read_primary(request, URGENT).await });
    match block_on(Task(read).join())? {
        Ok(index) => Ok(ShardHash::all_in(&index.bytes)),
        // A bucket that may not be listed does not say that a key is absent.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            Ok(HashMap::new())
        }
        Err(error) => Err(error),
    }
}
