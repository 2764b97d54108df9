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
            let Some(store) = store else { return Ok(0) };
            let shared = tier.evict_from_relatives(&store, &Reading::of_chunks(CHUNK))?;
            Ok(shared + tier.evict(Some(&store))?)
        });
        Ok(samples.await? + fetched.unwrap_or(0))
    }

    /// Removes every dataset, local value and fetched file, and returns the bytes freed. Staged
    /// checkpoints stay, and so do fetched files that are in use.
    pub async fn evict_all(&self) -> Result<u64> {
        self.with_tier(|tier| Ok(tier.evict_bundles(None)?.unwrap_or(0) + tier.evict(None)?)).await
    }

    /// The name under which the samples at `dataset` are cached, if it can have any.
    pub(crate) async fn samples_of(
        &self,
        dataset: &OsStr,
        is_fetched: bool,
    ) -> Result<Option<String>> {
        Ok(match is_fetched {
            // Then it is no manifest or shard, and the store need not be asked.
            true => {
                locate(dataset).and_then(|url| Ok(self.open_source(&url)?.name().to_owned())).ok()
            }
            false => Some(self.store_of(dataset).await?),
        })
    }

    async fn store_of(&self, dataset: &OsStr) -> Result<String> {
        let known = self.status().await?.datasets;
        let is_known = |name: &str| known.iter().any(|dataset| dataset.name == name);
        if let Some(name) = dataset.to_str().filter(|name| is_known(name)) {
            return Ok(name.to_owned());
        }
        let location = resolve::folder_of(dataset)?;
        let name = self.open_source(&location)?.name().to_owned();
        if is_known(&name) || !resolve::may_be_a_file(&location) {
            return Ok(name);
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
        root.map_or(Ok(name), |root| Ok(self.open_source(&root)?.name().to_owned()))
    }
}
