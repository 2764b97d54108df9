//! The way from what the user named to a source and its manifest.

use std::{ffi::OsStr, future::pending, sync::Arc};

use super::{
    Context, Objects, Resolver, Selection, copied_manifest,
    earlier::{self, Validity},
    file, from_keys, narrow, recipe,
    saved::saved_or,
    shards::{by_magic, describe, look_up},
};
use crate::{
    Error, ErrorKind, Format, Refresh, Result, Source,
    format::{
        braces,
        folder::{names, partitions},
        stored::manifest::Manifest,
    },
    message::spelling::option,
    source::{Links, Location, is_on_the_hub, is_on_the_web, locate},
    store::StoreClient,
    sys::{may_block, unblock},
};

/// How a store may refuse to read a prefix as an object.
const MAY_BE_A_PREFIX: [ErrorKind; 3] =
    [ErrorKind::NotFound, ErrorKind::PermissionDenied, ErrorKind::Unavailable];

/// The Hub limits requests, so for more files than this its listing is read.
const MOST_ASKED_OF_THE_HUB: u64 = 16;

pub(crate) type Found = (Arc<dyn Source>, Manifest, Links);

impl Resolver {
    /// `text` may have braces or a glob after its folder.
    pub async fn at_text(mut self, text: &OsStr, keys: Option<Vec<String>>) -> Result<Found> {
        let Some((folder, pattern)) =
            text.to_str().filter(|_| keys.is_none()).and_then(split_pattern)
        else {
            let text = text.to_owned();
            return self.at(unblock(move || locate(&text)).await??, keys).await;
        };
        let location = unblock(move || Location::parse(&folder)).await??;
        if !pattern.contains(['*', '?', '[']) {
            self.wanted.named = true;
            let mut keys = braces::expand_braces(pattern)?;
            // They are parts of a URL, and so are sent as they were written.
            if is_on_the_web(location.as_str()) {
                let folder = location.without_query();
                keys.iter_mut().for_each(|key| *key = format!("{folder}/{key}"));
            }
            return self.at(location, Some(keys)).await;
        }
        let source = location.open(&self.context.settings)?;
        let selection = Selection::new(&self.patterns, None)?.within(pattern)?;
        let manifest = self.by_listing(&source, location.as_str(), &selection).await?;
        Ok((source, manifest, Links::default()))
    }

    /// A location is a folder, a manifest or a shard. In an object store only asking tells which,
    /// so what its name suggests is tried first.
    async fn at(&self, location: Location, keys: Option<Vec<String>>) -> Result<Found> {
        let (path, listing) = (location.as_path().is_some(), keys.is_none());
        let mut as_file = None;
        if may_be_a_file(&location) && (path || listing) {
            if !listing {
                return Err(Error::invalid(format_args!(
                    "{location} is a file; a key list needs the folder that its keys are under"
                )));
            }
            match self.by_file(&location).await {
                Err(error) if !path && MAY_BE_A_PREFIX.contains(&error.kind()) => {
                    as_file = Some(error)
                }
                result => return result,
            }
        }
        let (location, keys) = match keys {
            None => (location, None),
            Some(lines) => {
                let (location, keys) = unblock(move || location.resolve(lines)).await??;
                (location, Some(keys))
            }
        };
        let source = location.open(&self.context.settings)?;
        let error = match self.in_source(&source, Some(&location), keys).await {
            Ok(manifest) => return Ok((source, manifest, location.links())),
            Err(error) => error,
        };
        let nothing_to_list = !path
            && listing
            && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput);
        match as_file {
            Some(first) if nothing_to_list && first.kind() != ErrorKind::NotFound => Err(first),
            None if nothing_to_list => self.by_file(&location).await.map_err(|second| {
                // A web server answers for a folder with a page, which is no damaged manifest.
                match (error.kind(), second.kind()) {
                    (ErrorKind::NotFound, ErrorKind::Corrupt | ErrorKind::InvalidInput) => second,
                    (ErrorKind::InvalidInput, ErrorKind::PermissionDenied) => {
                        Error::invalid(format_args!("{error}; and as a file, {second}"))
                    }
                    _ => error,
                }
            }),
            _ => Err(error),
        }
    }

    async fn by_file(&self, location: &Location) -> Result<Found> {
        let shard = location.split_last();
        let named = shard.as_ref().and_then(|(_, name)| names::format_of(name));
        // Locally a look costs nothing, and a manifest may be called anything.
        if (named.is_none() || location.as_path().is_some())
            && let Some(manifest) = read_manifest(&self.context, location, self.refresh).await?
        {
            return self.by_manifest(manifest).await;
        }
        let neither = || {
            Error::corrupt(format_args!(
                "{location} is a file but not a tailcut manifest or a shard, or a damaged one; name a folder, a shard, or a manifest made by \"tailcut index\", or give {} if each line is a sample",
                option("format").choice("text")
            ))
        };
        let (parent, name) = shard.ok_or_else(neither)?;
        let source = parent.open(&self.context.settings)?;
        let mut resolver = self.clone();
        resolver.wanted.format = match (self.wanted.format, named) {
            (None, None) => {
                Some(by_magic(&self.client(&source), &name).await?.ok_or_else(neither)?)
            }
            (None, Some(Format::Npy)) if self.wanted.is_of_tokens() => Some(Format::Tokens),
            (wanted, named) => wanted.or(named),
        };
        let manifest = resolver.in_source(&source, Some(&parent), Some(vec![name])).await?;
        Ok((source, manifest, parent.links()))
    }

    async fn by_manifest(&self, manifest: Manifest) -> Result<Found> {
        let links = Links { spelled: manifest.spellings(), signed: None };
        let root = Location::parse(&manifest.about().root)?.with_links(links.clone());
        let source = root.open(&self.context.settings)?;
        let selection = Selection::new(&self.patterns, None)?;
        let mut manifest = unblock(move || narrow(manifest, selection)).await??;
        let wanted = self.wanted.clone().within(&manifest)?;
        if !wanted.is_met_by(&manifest) {
            let resolver = Self { wanted: wanted.over(&manifest), ..self.clone() };
            manifest = resolver.by_objects(&source, manifest).await?;
        }
        Ok((source, manifest, links))
    }

    /// `keys` are keys, and no longer paths or URLs.
    pub async fn in_source(
        &self,
        source: &Arc<dyn Source>,
        location: Option<&Location>,
        keys: Option<Vec<String>>,
    ) -> Result<Manifest> {
        let root = location.map_or(source.name(), Location::as_str).to_owned();
        let cache = self.context.tier.as_ref().ok().map(|tier| tier.path());
        let inside = || cache?.strip_prefix(location?.as_path()?).ok()?.to_str();
        let selection =
            Selection::new(&self.patterns, inside().map(|prefix| format!("{prefix}/")))?;
        let Some(keys) = keys else { return self.by_listing(source, &root, &selection).await };
        let wanted = self.wanted.clone();
        let listed = unblock(move || {
            from_keys(&root, &keys, selection, wanted.format.is_none())
                .and_then(|keys| Ok((keys.as_files(&wanted)?, keys.selected)))
        });
        match listed.await?? {
            // There only a file's version pins its commit.
            (Some(files), _) if !is_on_the_hub(source.name()) => Ok(files),
            (_, objects) => self.by_objects(source, objects).await,
        }
    }

    async fn by_listing(
        &self,
        source: &Arc<dyn Source>,
        root: &str,
        selection: &Selection,
    ) -> Result<Manifest> {
        let objects = async move {
            let objects = self.list(&**source, root, selection).await?;
            Ok(self.check_above(root, &objects).await.map(|()| objects))
        };
        let recipe = recipe(&(source.name(), selection, &self.wanted));
        self.indexed(source, recipe, Some(selection.clone()), objects).await
    }

    /// Refuses one partition of a Delta table, whose log lies above what was listed.
    async fn check_above(&self, root: &str, objects: &Objects) -> Result<()> {
        let table =
            partitions::table_above(root).filter(|_| self.wanted.format != Some(Format::Files));
        let is_parquet = |key| names::format_of(key) == Some(Format::Parquet);
        let Some(table) = table.filter(|_| objects.selected.entries().any(|it| is_parquet(it.key)))
        else {
            return Ok(());
        };
        // What cannot be looked at is taken not to be there.
        let Ok(source) = Location::parse(table).and_then(|it| it.open(&self.context.settings))
        else {
            return Ok(());
        };
        let store = self.client(&source);
        for key in ["_delta_log/00000000000000000000.json", "_delta_log/_last_checkpoint"] {
            if store.describe(key.to_owned()).await.is_ok() {
                return Err(Error::invalid(format_args!(
                    "{root} is part of the Delta table {table}, whose log decides which rows are \
                     live; write a snapshot of it as plain Parquet, or give its live files as a key list"
                )));
            }
        }
        Ok(())
    }

    /// Indexes objects that were named, and not listed.
    async fn by_objects(&self, source: &Arc<dyn Source>, objects: Manifest) -> Result<Manifest> {
        let recipe = recipe(&(source.name(), objects.contents(), &self.wanted, self.wanted.named));
        let objects = async move {
            if objects.entries().all(|entry| entry.size.is_some()) {
                return Ok(Objects::of(objects));
            }
            let described =
                match is_on_the_hub(source.name()) && objects.objects() > MOST_ASKED_OF_THE_HUB {
                    true => look_up(&**source, &objects, self.context.limits).await?,
                    false => describe(&self.client(source), &objects).await?,
                };
            Ok(described.and_then(Objects::of))
        };
        self.indexed(source, recipe, None, objects).await
    }

    /// The saved manifest if it will do, and else that of `objects`, whose errors are as in `Made`.
    async fn indexed(
        &self,
        source: &Arc<dyn Source>,
        recipe: u64,
        selection: Option<Selection>,
        objects: impl Future<Output = Result<Result<Objects>>>,
    ) -> Result<Manifest> {
        let make = async move {
            let objects = objects.await?;
            let manifest = async { self.dataset(self.client(source), objects?).await }.await;
            Ok(manifest.map(|manifest| (manifest, source.name().to_owned())))
        };
        let wanted = self.wanted.clone();
        let validity =
            move |saved: &Manifest| earlier::validity(saved, &wanted, selection.as_ref());
        let needs_others = async {
            match &self.job {
                Some(job) => job.has_listed.notified().await,
                None => pending().await,
            }
        };
        let make = (make, needs_others);
        saved_or(&self.context, source.name(), recipe, self.refresh, validity, make).await
    }

    fn client(&self, source: &Arc<dyn Source>) -> Arc<StoreClient> {
        Arc::new(StoreClient::new(source.clone(), self.context.limits).with_mirrors(&self.mirrors))
    }
}

/// The folder before the first brace or wildcard, and the rest. A path that exists is no pattern,
/// and in a URL `?` starts the query.
fn split_pattern(text: &str) -> Option<(String, &str)> {
    let is_url = crate::source::is_url(text);
    let (path, query) = text.split_at(text.find('?').filter(|_| is_url).unwrap_or(text.len()));
    let braces = path.find('{').filter(|_| braces::has_braces(path));
    let wildcards: &[char] = if is_url { &['*'] } else { &['*', '?', '['] };
    let first = braces.into_iter().chain(path.find(wildcards)).min()?;
    if !is_url && may_block(|| std::path::Path::new(text).exists()) {
        return None;
    }
    let (folder, pattern) = path.split_at(path[..first].rfind('/').map_or(0, |slash| slash + 1));
    Some((format!("{}{query}", if folder.is_empty() { "." } else { folder }), pattern))
}

/// What `text` names, or the folder in which it is a pattern.
pub(crate) fn folder_of(text: &OsStr) -> Result<Location> {
    text.to_str()
        .and_then(split_pattern)
        .map_or_else(|| locate(text), |(folder, _)| Location::parse(&folder))
}

pub(crate) fn may_be_a_file(location: &Location) -> bool {
    match location.as_path() {
        Some(path) => may_block(|| path.is_file()),
        None => location.split_last().is_some_and(|(_, name)| {
            name.contains("manifest")
                || name
                    .rsplit_once('.')
                    .is_some_and(|(_, ending)| ending.starts_with(char::is_alphabetic))
        }),
    }
}

/// `None` if the file is something else. Call this on tailcut's runtime.
pub(crate) async fn read_manifest(
    context: &Context,
    location: &Location,
    refresh: Refresh,
) -> Result<Option<Manifest>> {
    if let Some(path) = location.as_path().map(ToOwned::to_owned) {
        let manifest = unblock(move || file::read_local(&path)).await??;
        if let Some(manifest) = &manifest {
            copied_manifest::check(context, location, manifest).await?;
        }
        return Ok(manifest);
    }
    let (parent, name) = location.split_last().ok_or_else(|| {
        Error::new(ErrorKind::NotFound, format_args!("{location} is no manifest"))
    })?;
    let store = context.client(&parent)?;
    let whole_name = format!("the manifest {name} in {}", store.name());
    let other = std::sync::OnceLock::new();
    let is_other = &other;
    let read = async move {
        let Some(manifest) = super::target::read_remote(&store, &name, location.as_str()).await?
        else {
            return Err(is_other.get_or_init(|| Error::corrupt("it is no manifest")).clone());
        };
        let root = Location::parse(&manifest.about().root)?;
        // Or whoever can write to a store could have a job read the node's own files.
        if root.as_path().is_some() {
            return Err(Error::corrupt(format_args!(
                "{location} describes the local folder {root}; download it and open the copy"
            )));
        }
        copied_manifest::check(context, location, &manifest).await?;
        let described = context.client(&root)?.name().to_owned();
        Ok(Ok((manifest, described)))
    };
    let read = (read, pending());
    match saved_or(context, &whole_name, recipe(&whole_name), refresh, |_| Validity::Sound, read)
        .await
    {
        Err(_) if other.get().is_some() => Ok(None),
        result => result.map(Some),
    }
}
