//! Checkpoints for programs without an async runtime. Files are written on the caller's thread.

// Every item is documented on its namesake.
#![allow(missing_docs)]

use std::{ffi::OsStr, ops::Deref, path::Path, time::Duration};

use super::{Checkpoint, CheckpointsBuilder, LoadOptions, SaveOptions, Saved, draft};
use crate::{Fetched, Result, sync::block_on};

/// A blocking [`crate::Checkpoints`].
#[derive(Debug, Clone)]
pub struct Checkpoints(crate::Checkpoints);

/// A blocking [`crate::Draft`].
#[derive(Debug)]
#[must_use = "nothing is saved until the draft is staged"]
pub struct Draft(crate::Draft);

impl crate::blocking::Cache {
    pub fn checkpoints(&self, store: impl AsRef<OsStr>) -> CheckpointsBuilder<Checkpoints> {
        CheckpointsBuilder::new(self, store.as_ref())
    }
}

impl CheckpointsBuilder<Checkpoints> {
    pub fn open(self) -> Result<Checkpoints> {
        block_on(self.open_checkpoints()).map(Checkpoints)
    }
}

impl Checkpoints {
    pub fn save(&self, options: impl Into<SaveOptions>) -> Result<Draft> {
        crate::Draft::begin(&self.0.0.shared, options.into()).map(Draft)
    }

    pub fn wait(&self) -> Result<()> {
        block_on(self.0.wait())
    }

    pub fn wait_within(&self, timeout: Duration) -> Result<()> {
        block_on(self.0.wait_within(timeout))
    }

    pub fn discard(&self, name: &str) -> Result<u64> {
        block_on(self.0.discard(name))
    }

    pub fn list(&self) -> Result<Vec<Checkpoint>> {
        block_on(self.0.list())
    }

    pub fn latest(&self) -> Result<Option<String>> {
        block_on(self.0.latest())
    }

    pub fn latest_for(&self, job: &str) -> Result<Option<String>> {
        block_on(self.0.latest_for(job))
    }

    pub fn committed(&self, name: &str) -> Result<Option<Checkpoint>> {
        block_on(self.0.committed(name))
    }

    pub fn fetch(&self, options: impl Into<LoadOptions>) -> Result<Fetched> {
        block_on(self.0.fetch(options))
    }

    pub fn copy_to(
        &self,
        options: impl Into<LoadOptions>,
        folder: impl AsRef<Path>,
    ) -> Result<Checkpoint> {
        block_on(self.0.copy_to(options, folder))
    }
}

impl Draft {
    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        draft::write(&self.0.0, path, bytes.as_ref())
    }

    pub fn copy(&self, sources: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        draft::copy(&self.0.0, &draft::owned(sources))
    }

    pub fn stage(self) -> Result<Saved> {
        self.0.stage_here()
    }
}

impl From<crate::Checkpoints> for Checkpoints {
    fn from(checkpoints: crate::Checkpoints) -> Self {
        Self(checkpoints)
    }
}

impl Deref for Checkpoints {
    type Target = crate::Checkpoints;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Deref for Draft {
    type Target = crate::Draft;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
