//! Removing a dataset from the cache by its name.

use std::ffi::OsStr;

use super::Cache;
use crate::{
    Result,
    disk::DiskTier,
    format::{folder::names, shard::Reading},
    index::resolve,
    policy::request::chunks::CHUNK,
    source::{Location, locate},
    sys::spawn,
};

impl Cache {
    /// Removes the samples and saved listings below a folder, or what was fetched from a URL, and returns
    /// the bytes freed. The store is not asked, unless `dataset` is a manifest there. Jobs that are
    /// reading a dataset go on, and fetched files that are in use stay.
    pub async fn evict(&self, dataset: impl AsRef<OsStr>) -> Result<u64> {
        let text = dataset.as_ref().to_owned();
        let evict_fetched = move |tier: &DiskTier| match tier
            .evict_bundles(Some(&text.to_string_lossy()))?
        {
            None => locate(&text).map_or(Ok(None), |url| tier.evict_bundles(Some(url.as_str()))),
            freed => Ok(freed),
        };
        let fetched = self.with_tier(evict_fetched).await?;
        let store = self.samples_of(dataset.as_ref(), fetched.is_some()).await?;
        let samples = self.with_tier(move |tier| {
            let Some((store, is_all_meant)) = store else { return Ok(0) };
            let chunks = Reading::of_chunks(CHUNK);
            let shared = if is_all_meant { tier.evict_from_relatives(&store, &chunks)? } else { 0 };
            Ok(shared + tier.evict(Some(&store))?)
        });
        Ok(samples.await? + fetched.unwrap_or(0))
    }

    /// Removes every dataset, local value and fetched file, and returns the bytes freed. Staged
    /// checkpoints stay, and so do fetched files that are in use.
    pub async fn evict_all(&self) -> Result<u64> {
        self.with_tier(|tier| Ok(tier.evict_bundles(None)?.unwrap_or(0) + tier.evict(None)?)).await
    }

    /// The name under which the samples at `dataset` are cached, if it can have any, and whether that
    /// names no more than `dataset` does: a shard or a pattern goes by its folder.
    pub(crate) async fn samples_of(
        &self,
        dataset: &OsStr,
        is_fetched: bool,
    ) -> Result<Option<(String, bool)>> {
        Ok(match is_fetched {
            // Then it is no manifest or shard, and the store need not be asked.
            true => locate(dataset)
                .and_then(|url| Ok(self.open_source(&url)?.name().to_owned()))
                .ok()
                .map(|name| (name, true)),
            false => Some(self.store_of(dataset).await?),
        })
    }

    async fn store_of(&self, dataset: &OsStr) -> Result<(String, bool)> {
        let known = self.with_tier(DiskTier::status).await?.datasets;
        let is_known = |name: &str| known.iter().any(|dataset| dataset.name == name);
        if let Some(name) = dataset.to_str().filter(|name| is_known(name)) {
            return Ok((name.to_owned(), true));
        }
        let location = resolve::folder_of(dataset)?;
        let is_no_pattern = locate(dataset).is_ok_and(|it| it.as_str() == location.as_str());
        let named = (self.open_source(&location)?.name().to_owned(), is_no_pattern);
        if is_known(&named.0) || !resolve::may_be_a_file(&location) {
            return Ok(named);
        }
        let (context, parent) = (self.0.context.clone(), location.split_last());
        let root = match spawn(async move {
            resolve::read_manifest(&context, &location, crate::Refresh::Never).await
        })
        .await
        {
            Ok(Some(manifest)) => Some(Location::parse(&manifest.about().root)?),
            // A shard is cached with the others in its folder.
            Ok(None) => parent
                .filter(|(_, name)| names::format_of(name).is_some())
                .map(|(parent, _)| parent),
            Err(error) if error.kind() == crate::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        root.map_or(Ok(named), |root| Ok((self.open_source(&root)?.name().to_owned(), false)))
    }
}
