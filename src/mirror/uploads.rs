//! Notes of uploads in parts. They lie in the mirror, so that the next refresh can discard what a
//! killed one left, from whichever node it runs.

use std::sync::{Arc, OnceLock};

use futures::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize};

use crate::{
    Object, Result,
    source::is_temporary,
    store::{Journal, Uploader},
};

/// Named like litter, as the record is.
const PREFIX: &str = "._tailcut-upload-";
const VERSION: u32 = 1;
const LARGEST: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
struct NoteJson {
    version: u32,
    key: String,
    upload: String,
}

pub(super) struct UploadNote {
    uploader: Arc<Uploader>,
    key: String,
    name: OnceLock<String>,
}

impl UploadNote {
    pub fn new(uploader: Arc<Uploader>, key: &str) -> Self {
        Self { uploader, key: key.to_owned(), name: OnceLock::new() }
    }

    pub async fn remove(&self) -> Result<()> {
        self.uploader.delete(self.name.get().map(std::slice::from_ref).unwrap_or_default()).await
    }
}

impl Journal for UploadNote {
    fn begun<'a>(&'a self, upload: &'a str) -> BoxFuture<'a, Result<()>> {
        let digest = blake3::hash(upload.as_bytes()).to_hex();
        let name = self.name.get_or_init(|| format!("{PREFIX}{}", &digest[..32]));
        let text = NoteJson { version: VERSION, key: self.key.clone(), upload: upload.to_owned() };
        let bytes = serde_json::to_vec(&text).unwrap_or_default();
        self.uploader.put(name, bytes.into()).boxed()
    }

    /// An object that was cut off starts again, so its parts need no note.
    fn sent(&self, _part: u32, _tag: &str) {}
}

/// Discards unfinished uploads and temporary files. A refresh that is still using one starts that
/// object again. What cannot be discarded costs only space.
pub(super) async fn clear_leftovers(uploader: &Uploader, held: &[Object]) {
    let clear = async {
        let mut keys = Vec::new();
        for Object { key, size, .. } in held {
            if key.starts_with(PREFIX) && *size <= LARGEST {
                let bytes = uploader.get(key, None).await?.unwrap_or_default();
                let text = serde_json::from_slice::<NoteJson>(&bytes).ok();
                let Some(text) = text.filter(|text| text.version == VERSION) else { continue };
                uploader.abort(&text.key, &text.upload).await?;
            } else if !is_temporary(key) {
                continue;
            }
            keys.push(key.clone());
        }
        uploader.delete(&keys).await
    };
    if let Err(error) = clear.await {
        tracing::warn!("what an interrupted refresh left is still there: {error}");
    }
}
