//! A cache's options.

use std::{
    collections::BTreeMap, ffi::OsString, marker::PhantomData, path::PathBuf, sync::Arc,
    time::Duration,
};

use super::{Cache, cache::CacheInner, units::check_share};
use crate::{
    Engine, Error, ErrorKind, Result,
    disk::{self, DiskTier, MIN_CAPACITY},
    group::Group,
    index::Context,
    message::spelling::option,
    source::Settings,
    store::Limits,
    sys::{check_descriptors, descriptor_limit, unblock},
};

/// What a store that has turned 20 times slower needs to keep up.
const DEFAULT_CONCURRENCY: u64 = 512;
const MAX_CONCURRENCY: usize = 4096;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Half of a collective's usual limit, so that the error is ours and names the cause.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(300);

/// The options of a [`Cache`], or of a [`blocking::Cache`](crate::blocking::Cache).
#[must_use]
pub struct CacheBuilder<C = Cache> {
    tier: disk::Options,
    limits: Limits,
    store_options: BTreeMap<String, String>,
    group: Option<String>,
    group_password: Option<String>,
    opens: PhantomData<fn() -> C>,
}

impl Cache {
    /// Starts to open the cache folder at `path`, which is made if need be.
    pub fn builder(path: impl Into<PathBuf>) -> CacheBuilder {
        CacheBuilder::new(path.into())
    }
}

impl<C> CacheBuilder<C> {
    pub(crate) fn new(path: PathBuf) -> Self {
        // Each read in flight holds a descriptor, and may have a hedge that holds another.
        let concurrency = (descriptor_limit() / 3).clamp(1, DEFAULT_CONCURRENCY) as usize;
        Self {
            tier: disk::Options { path, ..disk::Options::default() },
            limits: Limits {
                hedge_budget: 0.05,
                concurrency,
                timeout: DEFAULT_TIMEOUT,
                patience: DEFAULT_PATIENCE,
            },
            store_options: BTreeMap::new(),
            group: None,
            group_password: None,
            opens: PhantomData,
        }
    }

    /// The most bytes that the folder may take up, index included. The folder remembers the last
    /// capacity given. One that never had any leaves a fifth of its disk free, and shrinks when
    /// other programs fill the disk. With 0 the folder is not touched and samples that are read
    /// ahead wait in memory.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.tier.capacity = Some(bytes);
        self
    }

    /// The engine of a new folder's catalogue. An existing folder keeps its own, and refuses another.
    pub fn engine(mut self, engine: Engine) -> Self {
        self.tier.engine = Some(engine);
        self
    }

    /// Maps segments into memory. Hits get faster, but a disk error ends the process.
    pub fn mmap(mut self, mmap: bool) -> Self {
        self.tier.mmap = mmap;
        self
    }

    /// Hedges as a share of reads, beyond a burst of ten. The default is 0.05, and 0 turns them off.
    pub fn hedge_budget(mut self, share: f64) -> Self {
        self.limits.hedge_budget = share;
        self
    }

    /// The ceiling on reads in flight to one endpoint, under which their number adapts to the store.
    /// The default is 512, or a third of the limit on open files if that is less.
    pub fn concurrency(mut self, reads: usize) -> Self {
        self.limits.concurrency = reads;
        self
    }

    /// How long a wait may go without progress. The default is five minutes for samples, and one
    /// for listings, downloads and uploads.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        (self.limits.timeout, self.limits.patience) = (timeout, timeout);
        self
    }

    /// Sets one of the stores' usual variables, such as `AWS_ENDPOINT_URL`, for this cache alone.
    pub fn store_option(mut self, variable: impl Into<String>, value: impl Into<String>) -> Self {
        self.store_options.insert(variable.into(), value.into());
        self
    }

    /// Shares what is read with a site's other nodes, through the Valkey or Redis server or cluster
    /// at `redis://[USER[:PASSWORD]@]HOST[:PORT][/DATABASE]`, or `rediss://` for TLS. The URL's
    /// query may set `ca`, `cert`, `key`, `namespace` and `ttl`.
    ///
    /// A wrong URL fails `open`. A group that is slow, full or gone is a warning and a miss.
    /// Whoever can read the group can read what is in it, whatever the store allows them.
    pub fn group(mut self, url: impl Into<String>) -> Self {
        self.group = Some(url.into());
        self
    }

    /// The group's password, if its URL has none. The default is `TAILCUT_GROUP_PASSWORD`.
    pub fn group_password(mut self, password: impl Into<String>) -> Self {
        self.group_password = Some(password.into());
        self
    }

    /// The capacity was inherited from a parent process, and does not override a later one.
    #[doc(hidden)]
    pub fn inherited(mut self, inherited: bool) -> Self {
        self.tier.inherited = inherited;
        self
    }

    /// Whether the folder has been made. This changes nothing, and refuses what `open` would.
    #[doc(hidden)]
    pub fn exists(&self) -> Result<bool> {
        DiskTier::exists(&self.tier)
    }

    /// The status that the folder would have if it were made now.
    #[doc(hidden)]
    pub fn status_of_none(&self) -> Result<crate::Status> {
        DiskTier::status_of_none(&self.tier)
    }

    /// Never own the folder, and run this command, which ends in `serve`, when it has no owner.
    #[doc(hidden)]
    pub fn server(mut self, command: Vec<OsString>) -> Self {
        self.tier.server = Some(command);
        self
    }

    /// Owns the folder until nobody has been joined for `idle`, and may then `remove` it. False if
    /// it has an owner already.
    #[doc(hidden)]
    pub fn serve(self, idle: Duration, remove: bool) -> Result<bool> {
        self.check_capacity()?;
        DiskTier::serve(&self.tier, idle, remove)
    }

    fn check_capacity(&self) -> Result<()> {
        match self.tier.capacity {
            Some(bytes @ ..MIN_CAPACITY) => Err(Error::new(
                ErrorKind::Io,
                format_args!(
                    "a cache of {bytes} bytes keeps nothing; give a {} of at least {}",
                    option("cache_size"),
                    bytesize::ByteSize(MIN_CAPACITY)
                ),
            )),
            _ => Ok(()),
        }
    }

    pub(crate) async fn open_cache(self) -> Result<Cache> {
        let limits = self.limits;
        check_descriptors()?;
        check_share("hedge_budget", limits.hedge_budget)?;
        if !(1..=MAX_CONCURRENCY).contains(&limits.concurrency) {
            return Err(Error::invalid(format_args!(
                "{} must be from 1 to {MAX_CONCURRENCY}, not {}",
                option("concurrency"),
                limits.concurrency
            )));
        }
        if limits.timeout.is_zero() {
            return Err(Error::invalid(format_args!(
                "with a {} of 0 every read would fail; give one like 60s",
                option("timeout")
            )));
        }
        let group = (self.group.as_deref())
            .map(|url| Group::open(url, self.group_password.clone(), limits.hedge_budget))
            .transpose()?;
        let (options, wants_no_disk) = (self.tier.clone(), self.check_capacity().is_err());
        let tier = match self.check_capacity() {
            Ok(()) => unblock(move || DiskTier::open(&options)).await?,
            Err(error) => Err(error),
        };
        match &tier {
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error.clone()),
            Err(error) if self.tier.capacity != Some(0) => {
                tracing::warn!("{error}; going on without a disk cache")
            }
            _ => {}
        }
        // Hedges need threads too, when the reads that they hedge are stuck in theirs.
        let settings = Settings { threads: limits.concurrency * 2, options: self.store_options };
        Ok(Cache(Arc::new(CacheInner {
            context: Arc::new(Context { tier, settings, limits }),
            wants_no_disk,
            group,
            datasets: Default::default(),
            writing: Arc::default(),
        })))
    }
}

impl CacheBuilder {
    /// Opens the folder, as its owner or by joining the process that is.
    ///
    /// A folder that holds someone else's files is an error. One that is read-only, full or
    /// otherwise unusable is a warning, and the cache then works without it.
    pub async fn open(self) -> Result<Cache> {
        self.open_cache().await
    }
}
