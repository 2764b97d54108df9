//! Checks what is on the local disk against its sums: samples, fetched files and checkpoints.

use std::{ffi::OsStr, path::Path};

use crate::{
    Cache, Result, Verified,
    checkpoint::{self, Area},
    download::Contents,
    source::{local_path, locate},
    sys::unblock,
};

impl Cache {
    /// Checks every cached record and file of one dataset, fetched URL or store of checkpoints, or
    /// of all. Damaged files are evicted, and so are the segments with damaged records. A staged
    /// checkpoint stays, with a warning. `progress` is told how many segments are done, of how many.
    pub async fn verify(
        &self,
        dataset: Option<&OsStr>,
        progress: impl Fn(u64, u64) + Send + 'static,
    ) -> Result<Verified> {
        let (tier, text) = (self.tier()?, dataset.map(OsStr::to_owned));
        let files = unblock(move || {
            let wanted = matcher(text.as_deref());
            let fetched = Contents::verify(&tier, &wanted)?;
            checkpoint::verify(&Area::Cache(tier), &wanted).map(|checkpoints| fetched + checkpoints)
        });
        let (files, tier) = (files.await??, self.tier()?);
        let store = match dataset {
            Some(dataset) => match self.samples_of(dataset, files.checked > 0).await? {
                None => return Ok(files),
                Some((store, _)) => Some(store),
            },
            None => None,
        };
        Ok(files + unblock(move || tier.verify(store.as_deref(), &progress)).await??)
    }
}

/// As [`Cache::verify`], for the checkpoints in a staging folder. This blocks.
pub fn verify_staging(folder: &Path, store: Option<&OsStr>) -> Result<Verified> {
    checkpoint::verify(&Area::Folder(local_path(folder)?), &matcher(store))
}

/// Picks the names of what `text` names, and of what lies below it.
fn matcher(text: Option<&OsStr>) -> impl Fn(&str) -> bool + use<> {
    let top = text.map(|text| {
        locate(text).map_or(text.to_string_lossy().into(), |url| url.as_str().to_owned())
    });
    move |name| {
        top.as_ref().is_none_or(|top| {
            name.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    }
}
