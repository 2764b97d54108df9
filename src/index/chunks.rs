//! The manifest of a dataset's large files, in which each chunk of one is a sample.

use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};

use super::{Context, earlier::Validity, recipe, saved::saved_or};
use crate::{
    Object, Refresh, Result,
    format::{
        shard::{Layout, Reading, ShardIndex},
        stored::{
            manifest::{About, Manifest},
            manifest_builder::ManifestBuilder,
            shard_map,
        },
    },
    policy::request::chunks::{CHUNK, LARGE},
    store::StoreClient,
    sys::unblock,
};

/// If so many files of a key list are small, the others are taken to be.
const PROBES: u64 = 8;
const DESCRIBED_AT_ONCE: usize = 256;

pub(crate) fn of(objects: &Manifest) -> Result<Manifest> {
    let in_chunks = |len| ShardIndex::new(Layout::Chunks { stride: CHUNK, len }, Vec::new());
    let large = objects.entries().filter_map(|entry| {
        let len = entry.size.filter(|&size| size > LARGE)?;
        Some((entry, shard_map::encode(&in_chunks(len))))
    });
    let mut large: Vec<_> = large.collect();
    large.sort_unstable_by_key(|(entry, _)| entry.key);
    large.dedup_by_key(|(entry, _)| entry.key);
    let about = About { root: objects.about().root.clone(), ..About::default() };
    ManifestBuilder::of_shards(large, about, &Reading::of_chunks(CHUNK), 0)
}

/// The sizes and versions of a key list's files, which a node asks for once in a run that `began`
/// so many milliseconds after 1970. Call this on tailcut's runtime.
pub(crate) async fn described(
    context: &Context,
    store: &StoreClient,
    keys: &Manifest,
    (refresh, began): (Refresh, u64),
) -> Result<Manifest> {
    let (recipe, tier) =
        (recipe(&("large files", store.name(), keys.contents())), context.tier.clone());
    let began = SystemTime::UNIX_EPOCH + Duration::from_millis(began.min(1 << 48));
    let saved = unblock(move || tier.ok()?.saved_manifest(recipe)).await?;
    if let Some((saved, _)) = saved.filter(|(_, made)| *made >= began) {
        return Ok(saved);
    }
    let make = async move {
        let (all, probes) = (keys.objects(), PROBES.min(keys.objects()));
        let mut objects =
            describe(store, keys, (0..probes).map(|nth| nth * all / probes).collect()).await?;
        if all > probes && objects.iter().any(|object| object.size > LARGE) {
            objects = describe(store, keys, (0..all).collect()).await?;
        }
        let mut builder = ManifestBuilder::default();
        objects.iter().try_for_each(|object| builder.push(object.into()))?;
        let about = About { root: keys.about().root.clone(), ..About::default() };
        Ok(builder.finish(about).map(|manifest| (manifest, store.name().to_owned())))
    };
    saved_or(
        context,
        store.name(),
        recipe,
        refresh,
        |_| Validity::Sound,
        (make, std::future::pending()),
    )
    .await
}

/// A file that cannot be described is left to be read whole, which tells what is wrong with it.
async fn describe(store: &StoreClient, keys: &Manifest, objects: Vec<u64>) -> Result<Vec<Object>> {
    let describe = |object: u64| async move {
        let key = keys.entry(object).map(|entry| entry.key.to_owned()).unwrap_or_default();
        match store.describe_to_keep(key).await {
            Err(error) if !error.is_transient() => Ok(None),
            described => described.map(Some),
        }
    };
    let all = stream::iter(objects).map(describe).buffer_unordered(DESCRIBED_AT_ONCE);
    Ok(all.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}
