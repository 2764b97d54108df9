//! What the processes of one run share beside the manifest. It is never stored.

use std::time::Duration;

use bytes::Bytes;

use crate::{disk::View, format::stored::manifest::Manifest};

/// When the run began, and then the table of its signed URLs if it has any.
#[derive(Clone)]
pub(crate) struct RunContext(pub Bytes);

impl RunContext {
    /// What was checked before this call does not count for the run, and all after it does.
    pub async fn begin(samples: &Manifest, signed: Option<&Manifest>) -> Self {
        let began = View::now() + 1;
        // Only a key list's files are checked.
        if samples.is_unversioned() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let signed = signed.map_or(&[][..], |signed| signed.bytes());
        Self([&began.to_le_bytes(), signed].concat().into())
    }

    /// In milliseconds since 1970.
    pub fn began(&self) -> u64 {
        self.0.first_chunk().map_or(u64::MAX, |&bytes| u64::from_le_bytes(bytes))
    }

    pub fn signed(&self) -> Option<Manifest> {
        Manifest::parse(self.0.slice_ref(self.0.get(8..)?)).ok()
    }
}
