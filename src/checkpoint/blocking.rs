//! Checkpoints for programs without an async runtime. Files are written on the caller's thread.

use std::{ffi::OsStr, ops::Deref, path::Path, time::Duration};

use super::{Checkpoint, CheckpointsBuilder, LoadOptions, SaveOptions, Saved, draft};
use crate::{Fetched, Result, sys::block_on};

/// A blocking [`crate::Checkpoints`].
#[derive(Debug, Clone)]
pub struct Checkpoints(crate::Checkpoints);

/// A blocking [`crate::Draft`].
#[derive(Debug)]
#[must_use = "nothing is saved until the draft is staged"]
pub struct Draft(crate::Draft);

impl crate::blocking::Cache {
    /// See [`crate::Cache::checkpoints`].
    pub fn checkpoints(&self, store: impl AsRef<OsStr>) -> CheckpointsBuilder<Checkpoints> {
        CheckpointsBuilder::new(self, store.as_ref())
    }
}

impl CheckpointsBuilder<Checkpoints> {
    /// Opens the store, and goes on with the uploads that an earlier process left.
    pub fn open(self) -> Result<Checkpoints> {
        block_on(self.open_checkpoints()).map(Checkpoints)
    }
}

impl Checkpoints {
    /// See [`crate::Checkpoints::save`].
    pub fn save(&self, options: impl Into<SaveOptions>) -> Result<Draft> {
        crate::Draft::begin(&self.0.0.context, options.into()).map(Draft)
    }

    /// See [`crate::Checkpoints::wait`].
    pub fn wait(&self) -> Result<()> {
        block_on(self.0.wait())
    }

    /// See [`crate::Checkpoints::wait_within`].
    pub fn wait_within(&self, timeout: Duration) -> Result<()> {
        block_on(self.0.wait_within(timeout))
    }

    /// See [`crate::Checkpoints::discard`].
    pub fn discard(&self, name: &str) -> Result<u64> {
        block_on(self.0.discard(name))
    }

    /// See [`crate::Checkpoints::list`].
    pub fn list(&self) -> Result<Vec<Checkpoint>> {
        block_on(self.0.list())
    }

    /// See [`crate::Checkpoints::latest`].
    pub fn latest(&self) -> Result<Option<String>> {
        block_on(self.0.latest())
    }

    /// See [`crate::Checkpoints::latest_for`].
    pub fn latest_for(&self, job: &str) -> Result<Option<String>> {
        block_on(self.0.latest_for(job))
    }

    /// See [`crate::Checkpoints::committed`].
    pub fn committed(&self, name: &str) -> Result<Option<Checkpoint>> {
        block_on(self.0.committed(name))
    }

    /// See [`crate::Checkpoints::fetch`].
    pub fn fetch(&self, options: impl Into<LoadOptions>) -> Result<Fetched> {
        block_on(self.0.fetch(options))
    }

    /// See [`crate::Checkpoints::copy_to`].
    pub fn copy_to(
        &self,
        options: impl Into<LoadOptions>,
        folder: impl AsRef<Path>,
    ) -> Result<Checkpoint> {
        block_on(self.0.copy_to(options, folder))
    }
}

impl Draft {
    /// See [`crate::Draft::write`].
    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        draft::write(&self.0.0, path, bytes.as_ref())
    }

    /// See [`crate::Draft::copy`].
    pub fn copy(&self, sources: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        draft::copy(&self.0.0, &draft::owned(sources))
    }

    /// See [`crate::Draft::stage`].
    pub fn stage(self) -> Result<Saved> {
        self.0.stage_here()
    }
}

#[doc(hidden)]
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
