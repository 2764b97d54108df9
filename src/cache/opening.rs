//! A dataset's options, and the way from a location to a manifest.

use std::{
    ffi::{OsStr, OsString},
    marker::PhantomData,
    sync::{Arc, Weak},
};

use super::{Cache, Dataset, stand_ins::Classes, substitute::Substitution, units::check_share};
use crate::{
    Error, ErrorKind, Refresh, Result, Source,
    fetch::{Fetcher, Limits, Store},
    format::manifest::Manifest,
    index::{self, Listed, Saving, Selection},
    source::Location,
    sync::{Lock, spawn, unblock},
    tier::View,
};

pub(super) enum Origin {
    Location(OsString),
    Source(Arc<dyn Source>),
}

struct Options {
    cache: Cache,
    origin: Origin,
    keys: Option<Vec<String>>,
    manifest: Option<Manifest>,
    include: Vec<String>,
    refresh: Refresh,
    listed: Option<Listed>,
    substitution: Substitution,
}

/// The options of a [`Dataset`], or of a [`blocking::Dataset`](crate::blocking::Dataset).
#[must_use]
pub struct DatasetBuilder<D = Dataset> {
    options: Options,
    opens: PhantomData<fn() -> D>,
}

impl<D> DatasetBuilder<D> {
    pub(super) fn new(cache: Cache, origin: Origin) -> Self {
        let (refresh, substitution) = (Refresh::default(), Substitution::default());
        let options = Options {
            cache,
            origin,
            keys: None,
            manifest: None,
            include: Vec::new(),
            refresh,
            listed: None,
            substitution,
        };
        Self { options, opens: PhantomData }
    }

    pub(crate) fn cast<E>(self) -> DatasetBuilder<E> {
        DatasetBuilder { options: self.options, opens: PhantomData }
    }

    /// Takes these keys as the samples, lists nothing, and takes the objects as immutable. A key
    /// may start with `./` or be a full path or URL. Samples are numbered in the order of their
    /// sorted keys, not of this list; [`Dataset::index_of`] gives the numbers.
    pub fn keys(mut self, keys: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.keys = Some(keys.into_iter().map(Into::into).collect());
        self
    }

    /// Keeps only the keys that match this glob or another one given. `*` matches `/` too.
    pub fn include(mut self, glob: impl Into<String>) -> Self {
        self.options.include.push(glob.into());
        self
    }

    /// Whether a dataset that has been listed before is listed again.
    pub fn refresh(mut self, refresh: Refresh) -> Self {
        self.options.refresh = refresh;
        self
    }

    /// Has `progress` told how many objects have been listed so far.
    pub fn on_listed(mut self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        self.options.listed = Some(Arc::new(progress));
        self
    }

    /// The share of [`Dataset::get_or_substitute`]'s calls that may return a stand-in, and the
    /// default for this dataset's loaders. The default is 0.0001.
    pub fn max_replace(mut self, share: f64) -> Self {
        self.options.substitution.max_replace = share;
        self
    }

    /// Has [`Dataset::get_or_substitute`] draw stand-ins from the late sample's top folder, and is
    /// the default for this dataset's loaders.
    pub fn replace_within_class(mut self, within: bool) -> Self {
        self.options.substitution.classes = within.then_some(Classes::TopFolder);
        self
    }

    /// The seed of [`Dataset::get_or_substitute`]'s draws.
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.substitution.seed = seed;
        self
    }

    /// Takes the samples from a manifest that another process has opened already.
    pub(crate) fn manifest(mut self, manifest: Manifest) -> Self {
        self.options.manifest = Some(manifest);
        self
    }

    pub(crate) async fn open_dataset(self) -> Result<Dataset> {
        spawn(open(self.options)).await
    }
}

impl DatasetBuilder {
    /// Lists the dataset, unless its keys or a manifest were given. One with no samples is an error.
    pub async fn open(self) -> Result<Dataset> {
        self.open_dataset().await
    }
}

async fn open(mut options: Options) -> Result<Dataset> {
    check_share("max_replace", options.substitution.max_replace)?;
    let (source, manifest) = match &options.origin {
        Origin::Source(source) => {
            let source = source.clone();
            let manifest = options.samples(&source, None).await?;
            (source, manifest)
        }
        Origin::Location(text) => {
            let text = text.clone();
            options.at_location(unblock(move || locate(&text)).await??).await?
        }
    };
    let Options { cache, substitution, .. } = options;
    let fetcher = {
        let cache = cache.0.clone();
        unblock(move || {
            let view =
                cache.tier.clone().and_then(|tier| View::open(&tier, source.name(), &manifest));
            let fetcher = Arc::new(Fetcher::new(
                Store::new(source, cache.limits),
                manifest,
                view,
                cache.writing.clone(),
            ));
            let mut datasets = cache.datasets.locked();
            datasets.retain(|dataset| Weak::strong_count(dataset) > 0);
            datasets.push(Arc::downgrade(&fetcher));
            fetcher
        })
    };
    let fetcher = fetcher.await?;
    Ok(Dataset::new(cache, fetcher, substitution))
}

impl Options {
    /// A location is a folder or a manifest. In an object store only asking tells which, so what
    /// its name suggests is tried first.
    async fn at_location(&mut self, location: Location) -> Result<(Arc<dyn Source>, Manifest)> {
        let given = self.keys.is_some() || self.manifest.is_some();
        let path = location.as_path().is_some();
        let first_a_manifest = may_be_a_manifest(&location) && (path || !given);
        if first_a_manifest && self.keys.is_some() {
            return Err(Error::invalid(format_args!(
                "{location} is a file; a key list needs the folder that its keys are under"
            )));
        }
        let mut as_manifest = None;
        if first_a_manifest && self.manifest.is_none() {
            match self.by_manifest(&location).await {
                Err(error) if !path && error.kind() != ErrorKind::Corrupt => {
                    as_manifest = Some(error)
                }
                result => return result,
            }
        }
        if let Some(manifest) = self.manifest.take() {
            // The manifest's spelling of a URL leaves out its token.
            let root = &manifest.about().root;
            let root = if root == location.as_str() { location } else { Location::parse(root)? };
            return Ok((self.cache.open_source(&root)?, manifest));
        }
        let source = self.cache.open_source(&location)?;
        let error = match self.samples(&source, Some(&location)).await {
            Ok(manifest) => return Ok((source, manifest)),
            Err(error) => error,
        };
        let nothing_to_list = !path
            && !given
            && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput);
        match as_manifest {
            Some(first) if nothing_to_list && first.kind() != ErrorKind::NotFound => Err(first),
            None if nothing_to_list => self.by_manifest(&location).await.map_err(|second| {
                // A web server answers for a folder with a page, which is no damaged manifest.
                if second.kind() == ErrorKind::Corrupt && error.kind() == ErrorKind::NotFound {
                    second
                } else {
                    error
                }
            }),
            _ => Err(error),
        }
    }

    async fn by_manifest(&self, location: &Location) -> Result<(Arc<dyn Source>, Manifest)> {
        let manifest = read_manifest(&self.cache, location, self.refresh).await?;
        let source = self.cache.open_source(&Location::parse(&manifest.about().root)?)?;
        let selection = Selection::new(&self.include, None)?;
        Ok((source, unblock(move || index::narrow(manifest, &selection)).await??))
    }

    async fn samples(
        &mut self,
        source: &Arc<dyn Source>,
        location: Option<&Location>,
    ) -> Result<Manifest> {
        let root = location.map_or(source.name(), Location::as_str).to_owned();
        let inside = || self.cache.path()?.strip_prefix(location?.as_path()?).ok()?.to_str();
        let selection = Selection::new(&self.include, inside().map(|prefix| format!("{prefix}/")))?;
        if let Some(keys) = self.keys.take() {
            let location = location.cloned();
            let keys = keys.into_iter().map(move |key| match &location {
                Some(location) => location.key_of(&key),
                None => Ok(key.trim_start_matches("./").to_owned()),
            });
            return unblock(move || index::from_keys(&root, keys, &selection)).await?;
        }
        let (root, selection, listed) = (&root, &selection, self.listed.as_ref());
        let list = |timeout| async move {
            Ok((
                index::list(&**source, root, selection, timeout, listed).await?,
                source.name().to_owned(),
            ))
        };
        saving(&self.cache, source.name(), selection.recipe(source.name()), self.refresh, list)
            .await
    }
}

async fn saving<F>(
    cache: &Cache,
    store: &str,
    recipe: u64,
    refresh: Refresh,
    make: impl FnOnce(std::time::Duration) -> F,
) -> Result<Manifest>
where
    F: Future<Output = Result<(Manifest, String)>>,
{
    let timeout = cache.0.limits.timeout;
    match cache.0.tier.clone() {
        Ok(tier) => {
            Saving { tier, store: store.to_owned(), recipe, refresh }.manifest(timeout, make).await
        }
        Err(_) => Ok(make(timeout).await?.0),
    }
}

pub(super) fn locate(text: &OsStr) -> Result<Location> {
    Location::parse(text.to_str().ok_or_else(|| {
        Error::invalid(format_args!(
            "the path {} is not UTF-8; rename it or link to it",
            text.display()
        ))
    })?)
}

pub(super) fn may_be_a_manifest(location: &Location) -> bool {
    match location.as_path() {
        Some(path) => path.is_file(),
        None => location.split_last().is_some_and(|(_, name)| {
            name.contains("manifest")
                || name
                    .rsplit_once('.')
                    .is_some_and(|(_, ending)| ending.starts_with(char::is_alphabetic))
        }),
    }
}

/// Call this on tailcut's runtime.
pub(super) async fn read_manifest(
    cache: &Cache,
    location: &Location,
    refresh: Refresh,
) -> Result<Manifest> {
    if let Some(path) = location.as_path().map(ToOwned::to_owned) {
        return unblock(move || index::read_local(&path)).await?;
    }
    let (parent, name) = location.split_last().ok_or_else(|| {
        Error::new(ErrorKind::NotFound, format_args!("{location} is no manifest"))
    })?;
    let source = cache.open_source(&parent)?;
    let whole_name = format!("the manifest {name} in {}", source.name());
    let read = |timeout| async move {
        let store = Store::new(source, Limits { timeout, ..cache.0.limits });
        let manifest = index::read_remote(&store, &name, location.as_str()).await?;
        let root = Location::parse(&manifest.about().root)?;
        // Or whoever can write to a store could have a job read the node's own files.
        if root.as_path().is_some() {
            return Err(Error::corrupt(format_args!(
                "{location} describes the local folder {root}; download it and open the copy"
            )));
        }
        let described = cache.open_source(&root)?.name().to_owned();
        Ok((manifest, described))
    };
    saving(cache, &whole_name, Selection::default().recipe(&whole_name), refresh, read).await
}
