//! A dataset's options.

use std::{
    ffi::{OsStr, OsString},
    marker::PhantomData,
    sync::Arc,
};

use bytes::Bytes;

use super::{
    Cache, Dataset,
    dataset::Inner,
    run::RunContext,
    stand_ins::{Classes, Substitution},
    units::check_share,
};
use crate::{
    Format, Mirror, Refresh, Result, Source,
    format::{
        folder::{FolderRequest, Intent},
        stored::manifest::{About, Manifest},
    },
    index::{IndexJob, Patterns, Resolver, resolve::folder_of},
    source::{Links, Location},
    store::{Mirrors, Primary, StoreClient, limiter::SharedLimiter},
    sys::{spawn, unblock},
};

enum DatasetSource {
    Location(OsString),
    Source(Arc<dyn Source>),
}

struct Options {
    cache: Cache,
    resolver: Resolver,
    origin: DatasetSource,
    keys: Option<Vec<String>>,
    manifest: Option<Manifest>,
    run: Option<RunContext>,
    substitution: Substitution,
    mirrors: Vec<Mirror>,
}

/// The options of a [`Dataset`], or of a [`blocking::Dataset`](crate::blocking::Dataset).
#[must_use]
pub struct DatasetBuilder<D = Dataset> {
    options: Options,
    opens: PhantomData<fn() -> D>,
}

impl Cache {
    /// Starts to open the dataset at a path or a `file://`, `s3://`, `gs://`, `az://`, `hf://` or
    /// `http(s)://` URL: a folder or prefix of files or shards, a manifest, one shard, or shards
    /// picked by a brace range or a glob, as in `train-{000..127}.tar`.
    pub fn dataset(&self, location: impl AsRef<OsStr>) -> DatasetBuilder {
        DatasetBuilder::new(self.clone(), DatasetSource::Location(location.as_ref().to_owned()))
    }

    /// Starts to open a dataset in a store of your own.
    pub fn dataset_from(&self, source: impl Source) -> DatasetBuilder {
        DatasetBuilder::new(self.clone(), DatasetSource::Source(Arc::new(source)))
    }
}

impl<D> DatasetBuilder<D> {
    fn new(cache: Cache, origin: DatasetSource) -> Self {
        let (wanted, refresh) = (FolderRequest::default(), Refresh::default());
        let resolver = Resolver {
            context: cache.0.context.clone(),
            patterns: Patterns::default(),
            wanted,
            refresh,
            listed: None,
            indexed: None,
            mirrors: Mirrors::default(),
            job: None,
        };
        let options = Options {
            cache,
            resolver,
            origin,
            keys: None,
            manifest: None,
            run: None,
            substitution: Substitution::default(),
            mirrors: Vec::new(),
        };
        Self { options, opens: PhantomData }
    }

    pub(crate) fn cast<E>(self) -> DatasetBuilder<E> {
        DatasetBuilder { options: self.options, opens: PhantomData }
    }

    /// Takes these keys as the files or shards, in this order and with any repeats, and lists
    /// nothing. A key may start with `./` or be a full path or URL. A cached file is checked against
    /// the store when it is first read, unless [`Refresh::Never`] vouches for it.
    pub fn keys(mut self, keys: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.resolver.wanted.keyed = true;
        self.options.keys = Some(keys.into_iter().map(Into::into).collect());
        self
    }

    /// Keeps only the keys that match this glob or another one given. `*` matches `/` too.
    pub fn include(mut self, glob: impl Into<String>) -> Self {
        self.options.resolver.patterns.include.push(glob.into());
        self
    }

    /// Leaves out the keys that match this glob, or lie in a folder that does. Such a file has no
    /// say in how the others are read.
    pub fn exclude(mut self, glob: impl Into<String>) -> Self {
        self.options.resolver.patterns.exclude.push(glob.into());
        self
    }

    /// Takes one split of a folder that holds several, such as `train`. `all` takes them together.
    pub fn split(mut self, name: impl Into<String>) -> Self {
        self.options.resolver.wanted.split = Some(name.into());
        self
    }

    pub(crate) fn job(mut self, job: Arc<IndexJob>) -> Self {
        self.options.resolver.job = Some(job);
        self
    }

    pub(crate) fn purpose(mut self, purpose: Intent) -> Self {
        self.options.resolver.wanted.purpose = purpose;
        self
    }

    /// Adds a copy of the dataset's folder in another store. Reads go to whichever copy has been
    /// answering fastest. What a mirror lacks, holds in another version or fails to bring comes
    /// from the dataset itself. There may be seven.
    pub fn mirror(mut self, mirror: impl Into<Mirror>) -> Self {
        self.options.mirrors.push(mirror.into());
        self
    }

    /// How objects hold samples. By default that is told from their names and side files.
    pub fn format(mut self, format: Format) -> Self {
        self.options.resolver.wanted.format = Some(format);
        self
    }

    /// Reads only these columns of a table, or these members of a WebDataset's samples.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.resolver.wanted.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// The type of a token file's tokens, as NumPy names it, such as `uint16`, where neither a
    /// header nor a file beside it says so.
    pub fn dtype(mut self, dtype: impl Into<String>) -> Self {
        self.options.resolver.wanted.dtype = Some(dtype.into());
        self
    }

    /// The tokens in one sample of a token file.
    pub fn sequence_length(mut self, tokens: u64) -> Self {
        self.options.resolver.wanted.sequence_length = Some(tokens);
        self
    }

    /// How many tokens apart the samples of a token file start. The default is their length. One
    /// less gives each sample the first token of the next as its last target.
    pub fn stride(mut self, tokens: u64) -> Self {
        self.options.resolver.wanted.stride = Some(tokens);
        self
    }

    /// Has `progress` told how many shards have been indexed so far.
    pub fn on_indexed(mut self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        self.options.resolver.indexed = Some(Arc::new(progress));
        self
    }

    /// Whether a dataset that has been listed before is listed again, and whether the cached files
    /// of a key list are checked.
    pub fn refresh(mut self, refresh: Refresh) -> Self {
        self.options.resolver.refresh = refresh;
        self
    }

    /// Has `progress` told how many objects have been listed so far.
    pub fn on_listed(mut self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        self.options.resolver.listed = Some(Arc::new(progress));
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

    /// Takes the samples from a manifest that another process has opened already, and joins its run.
    pub(crate) fn manifest(mut self, manifest: Manifest, run: Option<Bytes>) -> Self {
        (self.options.manifest, self.options.run) = (Some(manifest), run.map(RunContext));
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

async fn open(options: Options) -> Result<Dataset> {
    let Options { cache, mut resolver, origin, keys, manifest, run, substitution, mirrors } =
        options;
    check_share("max_replace", substitution.max_replace)?;
    let mirrors = cache.mirrors(mirrors).await?;
    resolver.mirrors = mirrors.clone();
    let refresh = resolver.refresh;
    let is_the_users = matches!(origin, DatasetSource::Source(_));
    let (mut source, manifest, links) = match (origin, manifest) {
        (DatasetSource::Source(source), _) => {
            (source.clone(), resolver.in_source(&source, None, keys).await?, Links::default())
        }
        (DatasetSource::Location(text), None) => {
            let (source, manifest, links) = resolver.at_text(&text, keys).await?;
            (source, manifest.with_spellings(links.spelled.as_ref())?, links)
        }
        (DatasetSource::Location(text), Some(manifest)) => {
            let signed = run.as_ref().and_then(RunContext::signed);
            let links = Links { spelled: manifest.spellings(), signed };
            let root = root_of(&text, &manifest)?.with_links(links.clone());
            (cache.open_source(&root)?, manifest, links)
        }
    };
    if run.is_none() {
        let About { root, recognised, .. } = manifest.about();
        recognised.iter().flat_map(|it| &it.warnings).for_each(|it| tracing::warn!("{root} {it}"));
    }
    let is_worker = run.is_some();
    let run = match run {
        Some(run) => run,
        None => RunContext::begin(&manifest, links.signed.as_ref()).await,
    };
    let mut watched = None;
    if manifest.is_unversioned() && refresh != Refresh::Never {
        let primary = Primary::new(source, &manifest, refresh == Refresh::Auto);
        (source, watched) = (primary.clone(), Some(primary));
    }
    unblock(move || {
        let mut store = StoreClient::new(source, cache.limits()).with_mirrors(&mirrors);
        store.group = cache.group();
        // Whatever its name. It may read another dataset, whose turn must not wait for its own.
        if is_the_users {
            store.limiter = SharedLimiter::new(store.limits.concurrency);
        }
        if is_worker {
            store.be_patient();
        }
        let mut inner = Inner::open(cache, Arc::new(store), manifest, watched, run);
        (inner.substitution, inner.refresh) = (substitution, refresh);
        Dataset(Arc::new(inner))
    })
    .await
}

/// A manifest's root as the user spelled it, if they did: the manifest leaves out a URL's token.
fn root_of(text: &OsStr, manifest: &Manifest) -> Result<Location> {
    let root = &manifest.about().root;
    let named = folder_of(text).ok();
    let parent = named.as_ref().and_then(Location::split_last).map(|(parent, _)| parent);
    named
        .into_iter()
        .chain(parent)
        .find(|location| location.as_str() == root)
        .map_or_else(|| Location::parse(root), Ok)
}
