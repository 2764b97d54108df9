//! What the ranks of an indexing job leave beside its manifest, and how they follow each other by it.

use std::time::Duration;

use bytes::Bytes;

use super::file::ManifestFile;
use crate::{
    Result,
    format::stored::{
        manifest::{About, HEADER, Manifest},
        manifest_builder::ManifestBuilder,
    },
    policy::claim::ClaimWait,
    sys,
};

/// A manifest file, and how it began when it was last looked at.
#[derive(Clone)]
pub(super) struct Followed {
    pub file: ManifestFile,
    header: Option<Bytes>,
}

impl Followed {
    /// Whatever is there counts as a change.
    pub fn new(file: ManifestFile) -> Self {
        Self { file, header: None }
    }

    /// Whether it has come, gone or been replaced since the last call.
    pub async fn has_changed(&mut self) -> bool {
        let Ok(header) = self.file.start(HEADER).await else { return false };
        std::mem::replace(&mut self.header, header) != self.header
    }

    /// Whether both last saw the same.
    pub fn is_as(&self, other: &Self) -> bool {
        self.header == other.header
    }

    /// The manifest, if it is new.
    pub async fn news(&mut self) -> Option<Manifest> {
        self.has_changed().await.then_some(())?;
        self.file.read().await
    }
}

/// One rank's files.
#[derive(Clone)]
pub(super) struct RankFiles {
    /// The maps of its share, once it is through that.
    pub part: Followed,
    /// A manifest of nothing, which it rewrites for as long as it works.
    pub heartbeat: Followed,
}

impl RankFiles {
    pub fn beside(manifest: &ManifestFile, rank: u64, ranks: u64) -> Self {
        let file = |ending| Followed::new(manifest.beside(&format!("{rank}-of-{ranks}{ending}")));
        Self { part: file(""), heartbeat: file("-alive") }
    }

    pub async fn beat(&self) -> Result<()> {
        let about = About { listing_millis: sys::unix_millis(), ..About::default() };
        self.heartbeat.file.overwrite(ManifestBuilder::default().finish(about)?).await
    }

    pub async fn remove(self) {
        tokio::join!(self.part.file.remove(), self.heartbeat.file.remove());
    }
}

/// A rank that is waited for.
pub(super) struct Peer {
    files: RankFiles,
    wait: ClaimWait<u64>,
    /// How often its files were seen to change.
    changes: u64,
}

impl Peer {
    /// It is lost after `patience` without a sign of life, counted from `began`.
    pub fn new(files: RankFiles, patience: Duration, began: Duration) -> Self {
        Self { files, wait: ClaimWait::new(patience, began), changes: 0 }
    }

    /// Returns its part, if that is new and `is_wanted`.
    pub async fn look(&mut self, is_wanted: bool) -> Option<Manifest> {
        let RankFiles { part, heartbeat } = &mut self.files;
        let (has_part, is_alive) = tokio::join!(part.has_changed(), heartbeat.has_changed());
        if has_part || is_alive {
            self.changes += 1;
            self.wait.hear(self.changes, sys::now());
        }
        (has_part && is_wanted).then_some(())?;
        part.file.read().await
    }

    pub fn is_lost(&self) -> bool {
        self.wait.is_over(sys::now())
    }

    pub fn was_seen(&self) -> bool {
        self.changes > 0
    }
}
