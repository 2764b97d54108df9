//! The options that commands share, and the cache and dataset that they name.

use std::{
    ffi::OsString,
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use clap::Args;

use tailcut::{
    CacheBuilder, DatasetBuilder, Engine, ErrorKind, Format, Mirror, OnError, OnLate, Partition,
    Refresh, Shuffle,
    blocking::{Cache, Dataset},
    internal::{self, parse_key_list, parse_time},
};

use super::{
    failure::{Failure, Outcome},
    output, recognised,
};

// The words for each choice, which the Python package takes too.
pub const REFRESH: &[(&str, Refresh)] =
    &[("auto", Refresh::Auto), ("always", Refresh::Always), ("never", Refresh::Never)];
pub const ON_LATE: &[(&str, OnLate)] =
    &[("wait", OnLate::Wait), ("swap", OnLate::Swap), ("replace", OnLate::Replace)];
pub const ON_ERROR: &[(&str, OnError)] =
    &[("raise", OnError::Raise), ("replace", OnError::Replace)];
pub const SHUFFLE: &[(&str, Shuffle)] =
    &[("full", Shuffle::Full), ("blocks", Shuffle::Blocks), ("none", Shuffle::None)];
pub const PARTITION: &[(&str, Partition)] = &[("node", Partition::Node), ("none", Partition::None)];

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Options {
    /// The cache folder, on a local disk [default: ~/.cache/tailcut]
    #[arg(long, global = true, env = "TAILCUT_CACHE_DIR", value_name = "FOLDER")]
    cache_dir: Option<PathBuf>,
    /// The most that the folder may take up, which it remembers; 0 uses no disk
    #[arg(long, global = true, env = "TAILCUT_CACHE_SIZE", value_name = "SIZE")]
    pub cache_size: Option<u64>,
    /// The engine of a new folder's catalogue: sled or rocksdb [default: sled]
    #[arg(long, global = true, env = "TAILCUT_ENGINE")]
    pub engine: Option<Engine>,
    /// How objects hold samples: auto, files, webdataset, tfrecord, ffrecord, arrow, parquet, mds,
    /// jsonl, csv, text, npy, tokens or zip [default: auto]
    #[arg(long, global = true, env = "TAILCUT_FORMAT", value_parser = format)]
    format: Option<OrAuto<Format>>,
    /// Read only these columns, or these members of a WebDataset's samples
    #[arg(long, global = true, env = "TAILCUT_COLUMNS", value_name = "A,B", value_delimiter = ',')]
    columns: Vec<String>,
    /// The type of a token file's tokens, such as uint16, if the file does not say
    #[arg(long, global = true, env = "TAILCUT_DTYPE", value_name = "TYPE")]
    dtype: Option<String>,
    /// The tokens in one sample of a token file
    #[arg(long, global = true, env = "TAILCUT_SEQUENCE_LENGTH", value_name = "N")]
    sequence_length: Option<u64>,
    /// How many tokens apart the samples of a token file start [default: their length]
    #[arg(long, global = true, env = "TAILCUT_STRIDE", value_name = "N")]
    stride: Option<u64>,
    /// Keep only the keys that match this glob or another one given
    #[arg(long, global = true, env = "TAILCUT_INCLUDE", value_name = "GLOB")]
    pub include: Vec<String>,
    /// Leave out the keys that match this glob; repeatable
    #[arg(long, global = true, env = "TAILCUT_EXCLUDE", value_name = "GLOB")]
    exclude: Vec<String>,
    /// One split of a folder that holds several, such as train; all takes them together
    #[arg(long, global = true, env = "TAILCUT_SPLIT", value_name = "NAME")]
    split: Option<String>,
    /// Whether to list a dataset again: auto, always or never [default: auto]
    #[arg(long, global = true, env = "TAILCUT_REFRESH", value_name = "WHEN")]
    #[arg(value_parser = |text: &str| one_of(text, REFRESH))]
    pub refresh: Option<Refresh>,
    /// Map the cache into memory: faster hits, but a disk error ends the process
    #[arg(long, global = true, env = "TAILCUT_MMAP", value_parser = switch)]
    mmap: bool,
    /// A Valkey or Redis that the site's nodes share as a cache: redis://HOST:PORT, or rediss://
    /// for TLS. Its password may be in TAILCUT_GROUP_PASSWORD
    #[arg(long, global = true, env = "TAILCUT_GROUP", value_name = "URL")]
    group: Option<String>,
    /// A copy to read from when it is faster; repeatable. Settings follow commas: profile=NAME,
    /// env=PREFIX, endpoint=URL, region=NAME, trusted
    #[arg(long, global = true, env = "TAILCUT_MIRROR", value_name = "URL")]
    mirror: Vec<String>,
    /// Vouch for mirrors that "tailcut mirror" did not make
    #[arg(long, global = true, env = "TAILCUT_TRUST_MIRROR", value_parser = switch)]
    trust_mirror: bool,
    /// Extra requests for slow reads, as a share of all; 0 turns hedging off [default: 5%]
    #[arg(long, global = true, env = "TAILCUT_HEDGE_BUDGET", value_name = "SHARE")]
    hedge_budget: Option<f64>,
    /// The ceiling on reads in flight [default: 512]
    #[arg(long, global = true, env = "TAILCUT_CONCURRENCY", value_name = "N")]
    concurrency: Option<usize>,
    /// How long a wait may go without progress [default: 5m for samples, else 60s]
    #[arg(long, global = true, env = "TAILCUT_TIMEOUT", value_name = "TIME")]
    #[arg(value_parser = parse_time)]
    pub timeout: Option<Duration>,
    /// Serve metrics to Prometheus at this port on loopback, or at HOST:PORT; if the port is taken,
    /// at the next free one
    #[arg(long, global = true, env = "TAILCUT_METRICS", value_name = "ADDRESS")]
    metrics: Option<String>,
    /// Print the result as one JSON object
    #[arg(long, global = true, env = "TAILCUT_JSON", value_parser = switch)]
    pub json: bool,
}

/// `None` leaves it to the library. As an alias, it is not taken for an option that may be absent.
pub type OrAuto<T> = Option<T>;

/// Which samples a command is about.
#[derive(Args)]
pub struct Samples {
    /// A path or a file://, s3://, gs://, az://, hf:// or http(s):// URL: a folder, a manifest, a shard,
    /// or shards by a pattern such as 'train-{000..127}.tar'
    pub dataset: OsString,
    /// Take the keys in this file, one a line, and list nothing; - is standard input
    #[arg(long, value_name = "FILE")]
    pub keys: Option<PathBuf>,
}

/// A cache that finishes its writes and gives up its folder however the command ends.
#[derive(derive_more::Deref)]
pub struct OpenCache(pub Cache);

impl Options {
    /// Prints a result as JSON, or else as one line.
    pub fn print(&self, json: &impl serde::Serialize, line: &str) -> Outcome {
        if self.json { output::json(json) } else { output::print(internal::one_line(line)) }
    }

    pub fn cache_builder(&self) -> CacheBuilder<Cache> {
        self.unsized_cache().given(self.cache_size, CacheBuilder::capacity)
    }

    fn unsized_cache(&self) -> CacheBuilder<Cache> {
        let path = self.cache_dir.clone().unwrap_or_else(tailcut::Cache::default_path);
        Cache::builder(path)
            .mmap(self.mmap)
            .given(self.engine, CacheBuilder::engine)
            .given(self.group.as_ref().filter(|url| !url.is_empty()), CacheBuilder::group)
            .given(self.hedge_budget, CacheBuilder::hedge_budget)
            .given(self.concurrency, CacheBuilder::concurrency)
            .given(self.timeout, CacheBuilder::timeout)
    }

    pub fn mirrors(&self) -> impl Iterator<Item = Mirror> {
        let mirrors = self.mirror.iter().flat_map(|text| Mirror::list(text));
        mirrors.map(|mirror| mirror.trusted(self.trust_mirror))
    }

    /// Works without the endpoint if no port is to be had.
    pub fn serve_metrics(&self) -> Outcome {
        let Some(address) = &self.metrics else { return Ok(()) };
        match tailcut::serve_metrics(address) {
            Ok(address) => output::note(format_args!("metrics at http://{address}/metrics")),
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error.into()),
            Err(error) => output::warning(error),
        }
        Ok(())
    }

    /// Works without the folder if that is unusable.
    pub fn cache(&self) -> Outcome<OpenCache> {
        Ok(OpenCache(self.cache_builder().open()?))
    }

    /// For commands that are about the folder itself, and fail without it.
    pub fn cache_on_disk(&self) -> Outcome<OpenCache> {
        output::warn_unless_failed(|| on_disk(self.cache()?))
    }

    /// For a command that only looks: the folder at the size that it has, if it has been made.
    pub fn existing_cache(&self) -> Outcome<Option<OpenCache>> {
        // A folder that cannot be looked at is opened, which says why.
        match self.unsized_cache().exists() {
            Ok(false) => Ok(None),
            Err(error) if error.kind() == ErrorKind::InvalidInput => Err(error.into()),
            _ => Ok(Some(OpenCache(self.unsized_cache().open()?))),
        }
    }

    /// The same for commands that are about the folder itself. A mistyped folder is pointed out.
    pub fn existing_cache_on_disk(&self) -> Outcome<Option<OpenCache>> {
        let cache = output::warn_unless_failed(|| self.existing_cache()?.map(on_disk).transpose())?;
        if let Some(folder) = self.cache_dir.as_ref().filter(|_| cache.is_none()) {
            output::warning(format_args!("there is no cache in {}", folder.display()));
        }
        Ok(cache)
    }

    fn existing_cache_if_wanted(&self) -> Outcome<Option<OpenCache>> {
        if self.cache_size == Some(0) { Ok(None) } else { self.existing_cache() }
    }

    /// The folder as it is, or else a cache that uses no disk.
    pub fn cache_to_look_at(&self) -> Outcome<OpenCache> {
        self.existing_cache_if_wanted()?
            .map_or_else(|| Ok(OpenCache(self.cache_builder().capacity(0).open()?)), Ok)
    }

    /// For a command that only looks, but saves the listing that it makes. Only a new folder takes
    /// the size that was given.
    pub fn cache_for_listings(&self) -> Outcome<OpenCache> {
        self.existing_cache_if_wanted()?.map_or_else(|| self.cache(), Ok)
    }

    /// Opens a dataset, and says what it left out. `all_splits` holds unless the user named one.
    pub fn dataset(&self, cache: &Cache, samples: &Samples, all_splits: bool) -> Outcome<Dataset> {
        let builder = cache.dataset(&samples.dataset);
        let builder = if all_splits { internal::for_warming(builder) } else { builder };
        let data = self.open(builder, samples.read_keys()?, Refresh::Auto)?;
        recognised::in_brief(&data, self.format()).for_each(output::note);
        Ok(data)
    }

    /// A dataset's objects as its store has them now, with no shard indexed and nothing cached.
    pub fn objects(&self, samples: &Samples) -> Outcome<Dataset> {
        let (cache, listing) =
            (self.cache_builder().capacity(0).open()?, output::counter("listing", "objects"));
        let builder = internal::with_every_file(cache.dataset(&samples.dataset))
            .given(samples.read_keys()?, |builder, keys| builder.keys(keys))
            .on_listed(move |count| listing.set_position(count));
        Ok(self.selecting(builder).open()?)
    }

    fn selecting(&self, builder: DatasetBuilder<Dataset>) -> DatasetBuilder<Dataset> {
        let builder = self.include.iter().fold(builder, DatasetBuilder::include);
        self.exclude.iter().filter(|glob| !glob.is_empty()).fold(builder, DatasetBuilder::exclude)
    }

    /// `None` is auto.
    pub fn format(&self) -> Option<Format> {
        self.format.flatten()
    }

    /// `refresh` holds unless the user chose another.
    pub fn open(
        &self,
        builder: DatasetBuilder<Dataset>,
        keys: Option<Vec<String>>,
        refresh: Refresh,
    ) -> Outcome<Dataset> {
        let (objects, shards) = (output::counter("listing", "objects"), Arc::new(OnceLock::new()));
        let (listed, indexed) = (objects.downgrade(), Arc::downgrade(&shards));
        let on_indexed = move |count| {
            let Some(bar) = indexed.upgrade() else { return };
            bar.get_or_init(|| output::counter("indexing", "shards")).set_position(count);
        };
        let builder = builder
            .refresh(self.refresh.unwrap_or(refresh))
            .given(keys, |builder, keys| builder.keys(keys))
            .given(self.format(), DatasetBuilder::format)
            .given(self.split.as_ref().filter(|name| !name.is_empty()), DatasetBuilder::split)
            .given(Some(&self.columns).filter(|names| !names.is_empty()), DatasetBuilder::columns)
            .given(self.dtype.as_ref(), DatasetBuilder::dtype)
            .given(self.sequence_length, DatasetBuilder::sequence_length)
            .given(self.stride, DatasetBuilder::stride)
            .on_listed(move |count| listed.upgrade().iter().for_each(|c| c.set_position(count)))
            .on_indexed(on_indexed);
        Ok(self.selecting(self.mirrors().fold(builder, DatasetBuilder::mirror)).open()?)
    }
}

impl Samples {
    pub fn read_keys(&self) -> Outcome<Option<Vec<String>>> {
        let Some(path) = &self.keys else { return Ok(None) };
        let bytes = if path == Path::new("-") {
            let mut bytes = Vec::new();
            std::io::stdin().read_to_end(&mut bytes).map(|_| bytes)
        } else {
            std::fs::read(path)
        };
        let name = path.display();
        let bytes = bytes.map_err(|cause| {
            Failure::new(format_args!(
                "cannot read the key list {name}: {cause}; give a local file with one key a line"
            ))
        })?;
        parse_key_list(&bytes).map(Some).map_err(|cause| {
            Failure::usage(format_args!("cannot use the key list {name}: {cause}"))
        })
    }
}

/// Fails with the reason if the cache has no folder.
fn on_disk(cache: OpenCache) -> Outcome<OpenCache> {
    if cache.path().is_none() {
        cache.status()?;
    }
    Ok(cache)
}

impl Drop for OpenCache {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Leaves a builder's own default in force where the user gave no option.
pub trait Given: Sized {
    fn given<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<Builder> Given for Builder {}

pub fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("\"{text}\" is not a choice; use one of {}", names.join(", "))
    })
}

fn format(text: &str) -> Result<OrAuto<Format>, String> {
    let named = (!text.eq_ignore_ascii_case("auto")).then(|| text.parse()).transpose();
    named.map_err(|error: tailcut::Error| {
        error.to_string().replace("choose from ", "choose from auto, ")
    })
}

fn switch(text: &str) -> Result<bool, String> {
    let pairs = [("1", "0"), ("true", "false"), ("yes", "no"), ("on", "off")];
    one_of(text, pairs.map(|(on, off)| [(on, true), (off, false)]).as_flattened())
}
