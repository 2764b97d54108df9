//! From a list of objects to a dataset: has the folder recognised, and its shards indexed.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::{StreamExt, TryFutureExt, channel::oneshot};

use super::{
    Listing, Objects, Resolver, Selection,
    earlier::{self, as_cached},
    mapping::{Excerpt, Mapper},
    recognition,
    side_files::SideFileFinder,
};
use crate::{
    Error, ErrorKind, Format, Object, Refresh, Request, Result, Source,
    format::{
        folder::RULES,
        shard::magic,
        short,
        stored::{
            manifest::{About, Manifest},
            manifest_builder::ManifestBuilder,
        },
    },
    message::spelling::option,
    store::{Limits, StoreClient, URGENT},
    sys::{Task, runtime, unblock},
};

/// This much from the middle of the first shard tells a dataset from another of the same shape.
const EXCERPT: u64 = 64 << 10;

/// Stops the threads of an indexing that nobody waits for any more.
struct Abandon(Arc<AtomicBool>);

impl Drop for Abandon {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Adds sizes and versions to a key list. The error is the inner one if the store has answered
/// for any key. Call this on tailcut's runtime.
pub(super) async fn describe(store: &StoreClient, keys: &Manifest) -> Result<Result<Manifest>> {
    let keys_alone: Vec<String> = keys.entries().map(|entry| entry.key.to_owned()).collect();
    let mut answers = futures::stream::iter(keys_alone.into_iter().enumerate())
        .map(|(nth, key)| store.describe_to_keep(key).map_ok(move |object| (nth, object)))
        .buffer_unordered(256);
    let mut objects = Vec::new();
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(object) => objects.push(object),
            Err(error) if objects.is_empty() => return Err(error),
            Err(error) => return Ok(Err(error)),
        }
    }
    objects.sort_unstable_by_key(|&(nth, _)| nth);
    let mut builder = ManifestBuilder::default();
    objects.iter().try_for_each(|(_, object)| builder.push(object.into()))?;
    Ok(builder.finish(keys.about().clone()))
}

/// The same from a listing. The error is the inner one if the store has answered.
pub(super) async fn look_up(
    source: &dyn Source,
    keys: &Manifest,
    limits: Limits,
) -> Result<Result<Manifest>> {
    let mut found: HashMap<&str, Option<Object>> =
        keys.entries().map(|it| (it.key, None)).collect();
    let all = Selection::default();
    let mut listing = Listing::of(source, &all, limits);
    while let Some(objects) = listing.next().await? {
        for object in objects {
            if let Some(place) = found.get_mut(object.key.as_str()) {
                *place = Some(object);
            }
        }
    }
    let mut builder = ManifestBuilder::default();
    for key in keys.entries().map(|entry| entry.key) {
        let Some(object) = &found[key] else {
            let why = format_args!("{} has no file {key}; check the key list", source.name());
            return Ok(Err(Error::new(ErrorKind::NotFound, why)));
        };
        builder.push(object.into())?;
    }
    Ok(builder.finish(keys.about().clone()))
}

/// The format of shards that an object's first bytes show, if any.
pub(super) async fn by_magic(store: &StoreClient, key: &str) -> Result<Option<Format>> {
    let object = store.describe(key.to_owned()).await?;
    let request = Request::of(&(&object).into()).part(0..object.size.min(magic::MAGIC_BYTES));
    Ok(magic::by_magic(&store.read_in_turn(request, URGENT).await?.bytes))
}

impl Resolver {
    /// A digest of all that the dataset of these objects depends on.
    fn basis(&self, Objects { selected, listing }: &Objects) -> u64 {
        let About { root, complete, left_out, marked_folders, .. } = selected.about();
        let listing =
            listing.as_ref().map(|it| (&it.selection, it.beside.contents(), &it.left_out));
        let wanted = (&self.wanted, self.wanted.named, self.wanted.keyed);
        let about = (root, complete, left_out, marked_folders, *selected.fingerprint().as_bytes());
        super::recipe(&(RULES, selected.contents(), about, listing, wanted))
    }

    /// The dataset of these objects.
    pub(super) async fn dataset(
        &self,
        store: Arc<StoreClient>,
        objects: Objects,
    ) -> Result<Manifest> {
        let (tier, name) = (self.context.tier.clone(), store.name().to_owned());
        let mut earlier =
            unblock(move || tier.map(|tier| tier.saved_manifests(&name)).unwrap_or_default())
                .await?;
        let basis = Some(self.basis(&objects));
        let is_the_same = |old: &&Manifest| {
            let recognised = old.about().recognised.as_ref();
            old.is_current()
                && recognised.is_some_and(|it| it.basis == basis && self.wanted.suits(it))
        };
        // Without a listing, the files beside token files may have come or gone unseen.
        let is_seen_whole =
            |old: &&Manifest| objects.listing.is_some() || old.format() != Format::Tokens;
        if let Some(same) = earlier.iter().filter(is_seen_whole).find(is_the_same) {
            return Ok(same.clone());
        }
        earlier.push(objects.selected.clone());
        let root = &objects.selected.about().root;
        let of_job = self.job.iter().flat_map(|job| &job.earlier);
        earlier.extend(of_job.filter(|old| old.about().root == *root).cloned());

        let (mut plan, read) = recognition::plan(&store, &objects, &self.wanted).await?;
        let format = plan.format;
        let reading = self.wanted.reading(format, plan.recognised.partition_names())?;
        plan.recognised.basis = basis;
        let shards = tokio::task::block_in_place(|| objects.planned(&plan))?;
        if format == Format::Files {
            return Ok(shards);
        }
        if let Ok(tier) = self.context.tier.clone() {
            let (name, shards) = (store.name().to_owned(), shards.clone());
            let relatives = move || {
                let manifests = tier.manifests_of_relatives(&name);
                Vec::from_iter(
                    manifests.filter_map(|(it, theirs)| earlier::seen_from(&shards, &it, &theirs)),
                )
            };
            earlier.extend(unblock(relatives).await?);
        }
        let about = About {
            complete: shards.about().complete && reading.columns.is_none(),
            ..shards.about().clone()
        };
        let excerpt = self.excerpt(&store, &shards, &earlier)?;

        let (done, abandon) = (oneshot::channel(), Abandon(Arc::default()));
        let (resolver, abandoned, mapped) = (self.clone(), abandon.0.clone(), Mutex::default());
        let finder = SideFileFinder { store, objects, read, hashes: Mutex::default() };
        let mapper = Mapper { resolver, shards, reading, finder, abandoned, mapped };
        std::thread::Builder::new()
            .name("tailcut-index".into())
            .spawn(move || drop(done.0.send(mapper.manifest(about, excerpt, &earlier))))
            .map_err(|error| Error::io("cannot start indexing", &error))?;
        let manifest = done.1.await.map_err(|_| Error::new(ErrorKind::Io, "indexing failed"))??;
        if manifest.len() == 0 {
            let (root, count) = (&manifest.about().root, manifest.objects());
            let length = manifest.reading().and_then(|reading| reading.sequence_length);
            let or_length = length.map(|length| {
                format!(", or lower {}: none has {length} tokens", option("sequence_length"))
            });
            let or_length = or_length.unwrap_or_default();
            return Err(Error::new(
                ErrorKind::NotFound,
                format_args!(
                    "{root} has no samples in its {count} {format} shards; check the path and the format{or_length}"
                ),
            ));
        }
        Ok(manifest)
    }

    /// The first shard's key and a sum of some of its bytes, which are read once for each version,
    /// beside the indexing.
    fn excerpt(
        &self,
        store: &Arc<StoreClient>,
        shards: &Manifest,
        earlier: &[Manifest],
    ) -> Result<Option<Excerpt>> {
        let Some(first) = shards.entry(0) else { return Ok(None) };
        let is_alike = |old: &&Manifest| {
            old.reading().is_some() && old.entry(0).map(as_cached) == Some(as_cached(first))
        };
        let known = earlier.iter().filter(is_alike).find_map(Manifest::excerpt);
        let is_vouched_for = self.refresh == Refresh::Never;
        if known.is_none() && is_vouched_for && earlier.iter().any(|old| is_alike(&old)) {
            return Ok(None);
        }
        let size = first.size.unwrap_or(0);
        let start = size.saturating_sub(EXCERPT) / 2;
        let (store, key) = (store.clone(), first.key.to_owned());
        let request = Request::of(&first).part(start..size.min(start + EXCERPT));
        Ok(Some(Task(runtime()?.spawn(async move {
            let sum = match known {
                Some(sum) => sum,
                None => short(&blake3::hash(&store.read_in_turn(request, URGENT).await?.bytes)),
            };
            Ok((key, sum))
        }))))
    }
}
