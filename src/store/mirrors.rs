//! Reads of a mirror, which pass only if they brought the version that the primary was asked for.

use std::{
    num::NonZeroUsize,
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Shared},
};
use lru::LruCache;

use super::Limits;
use crate::source::names::split_name;
use crate::{
    Content, Error, ErrorKind, Mirror, Request, Result, Source,
    format::{
        crc32c,
        stored::mirror_record::{self, Record, Row},
    },
    message::spelling::option,
    policy::request::{attempts::Attempts, copies::MAX_MIRRORS},
    source::{
        Location, Settings,
        retry::{NewAttempt, retry},
    },
    sys::{self, Lock, spawn, unblock},
};

/// While a mirror lacks what is asked for, its record is looked at this often for a refresh.
const LOOK_AGAIN: Duration = Duration::from_secs(60);
/// Objects that a mirror turned out not to have, and is not asked for again.
const AVOIDED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// The mirrors that the user named. Stores of the same primary share what they learn of them.
#[derive(Clone, Default)]
pub(crate) struct Mirrors {
    config: Vec<MirrorConfig>,
    open: Arc<Mutex<Vec<Arc<OpenMirror>>>>,
}

#[derive(Clone)]
struct MirrorConfig {
    location: Location,
    source: Arc<dyn Source>,
    settings: Settings,
    limits: Limits,
    trusted: bool,
    /// False if the reader checks the bytes itself.
    recorded: bool,
}

impl Mirrors {
    /// A mirror that is named wrongly is an error. One that cannot be opened is left out.
    pub async fn new(mirrors: Vec<Mirror>, primary: &Settings, limits: Limits) -> Result<Self> {
        if mirrors.len() > MAX_MIRRORS {
            return Err(Error::invalid(format_args!(
                "{} mirrors are too many; give the nearest {MAX_MIRRORS} at most",
                mirrors.len()
            )));
        }
        let mut config = Vec::new();
        for mirror in mirrors {
            let (settings, trusted) = (mirror.settings(primary), mirror.trusted);
            let Some(location) = locate(mirror).await? else { continue };
            match location.open(&settings) {
                Ok(source) => config.push(MirrorConfig {
                    location,
                    source,
                    settings,
                    limits,
                    trusted,
                    recorded: true,
                }),
                Err(error) => tracing::warn!("the mirror {location} is not used: {error}"),
            }
        }
        Ok(Self { config, open: Arc::default() })
    }

    /// For a reader that checks the bytes itself, and so needs neither a record nor the user's word.
    pub fn unchecked(mut self) -> Self {
        self.config.iter_mut().for_each(|config| (config.trusted, config.recorded) = (true, false));
        self
    }

    pub(super) fn of(&self, primary: &str) -> Vec<Arc<OpenMirror>> {
        let mut open = self.open.locked();
        if open.first().is_none_or(|mirror| mirror.primary != primary) {
            *open =
                self.config.iter().map(|config| OpenMirror::new(config.clone(), primary)).collect();
        }
        open.clone()
    }
}

/// Resolving a path hangs if its mount does, so that has a limit and a thread that can be left.
async fn locate(mirror: Mirror) -> Result<Option<Location>> {
    const LIMIT: Duration = Duration::from_secs(10);
    let (found, wait) = futures::channel::oneshot::channel();
    std::thread::Builder::new()
        .name("tailcut-mirror".into())
        .spawn(move || drop(found.send(mirror.location())))
        .map_err(|error| Error::io("cannot start a thread", &error))?;
    match spawn(async { Ok(tokio::time::timeout(LIMIT, wait).await) }).await? {
        Ok(Ok(location)) => location.map(Some),
        _ => {
            tracing::warn!("a mirror is not used, because its file system does not answer");
            Ok(None)
        }
    }
}

/// What a mirror is known to hold.
pub(super) struct MirrorContents {
    /// Where the record is, and the way from there to the primary's keys.
    source: Arc<dyn Source>,
    prefix: String,
    record: Option<Record>,
    /// Whether the record was made from this very source, and not its URL at another endpoint.
    same_source: bool,
}

type RecordLookup = Shared<BoxFuture<'static, Result<Arc<MirrorContents>>>>;

struct MirrorState {
    contents: Option<Arc<MirrorContents>>,
    looking: Option<RecordLookup>,
    looked_at: Instant,
    avoided: LruCache<u64, ()>,
}

pub(super) struct OpenMirror {
    config: MirrorConfig,
    primary: String,
    state: Mutex<MirrorState>,
}

impl OpenMirror {
    fn new(config: MirrorConfig, primary: &str) -> Arc<Self> {
        let contents = (!config.recorded).then(|| Arc::new(config.without_a_record()));
        let avoided = LruCache::new(AVOIDED);
        let state = MirrorState { contents, looking: None, looked_at: Instant::now(), avoided };
        Arc::new(Self { config, primary: primary.to_owned(), state: Mutex::new(state) })
    }

    pub fn name(&self) -> &str {
        self.config.source.name()
    }

    /// Whether its bytes pass on the user's word, with nothing to check them.
    pub fn is_vouched_for(&self) -> bool {
        self.config.trusted && self.config.recorded
    }

    /// True also while its record has not been read. Call this on tailcut's runtime.
    pub fn may_hold(self: &Arc<Self>, request: &Request) -> bool {
        if request.range.as_ref().is_some_and(|range| range.is_empty()) {
            return false;
        }
        let mut state = self.state.locked();
        let holds = !state.avoided.contains(&Row::key_of(&request.key))
            && state.contents.as_ref().is_none_or(|known| self.row(known, request).is_some());
        if !holds && self.config.recorded && state.looked_at.elapsed() >= LOOK_AGAIN {
            drop(self.look(&mut state));
        }
        holds
    }

    pub fn avoid(&self, key: &str) {
        self.state.locked().avoided.put(Row::key_of(key), ());
    }

    /// The record is read when it is first needed, so a process that only hits never holds it.
    pub async fn contents(self: &Arc<Self>) -> Result<Arc<MirrorContents>> {
        let look = {
            let mut state = self.state.locked();
            if let Some(contents) = &state.contents {
                return Ok(contents.clone());
            }
            self.look(&mut state)
        };
        look.await
    }

    /// One attempt. The answer carries the primary's version.
    pub async fn read(&self, contents: &MirrorContents, request: &Request) -> Result<Content> {
        let lacks = || Error::new(ErrorKind::NotFound, "the mirror lacks it");
        let row = self.row(contents, request).ok_or_else(lacks)?;
        let mut own = request.clone();
        (own.key, own.version) = ([&*contents.prefix, &request.key].concat(), None);
        let key = own.key.clone();
        let is_right = |content: &Content| {
            let whole = request
                .range
                .as_ref()
                .is_none_or(|range| range.start == 0 && Some(range.end) == content.object_size);
            let size = content.object_size.or(whole.then_some(content.bytes.len() as u64));
            let is_current =
                |(row, version)| Row::copies_as_of(&row, &key, version, content.modified);
            size.zip(request.object_size).is_none_or(|(found, listed)| found == listed)
                && row.zip(request.version.as_deref()).is_none_or(is_current)
                && row.is_none_or(|row| match whole {
                    true if row.checksum != crc32c(&[&content.bytes]) => false,
                    _ => self.config.trusted || row.is(&key, &content.version),
                })
        };
        match contents.source.read(own).await {
            Ok(content) if is_right(&content) => {
                Ok(content.with_version(request.version.clone().unwrap_or_default()))
            }
            Err(error) if !error.is_absent() => Err(error),
            _ => {
                self.avoid(&request.key);
                Err(lacks())
            }
        }
    }

    /// `None` if the mirror is not to be asked, and no row if it is taken on trust.
    fn row(&self, contents: &MirrorContents, request: &Request) -> Option<Option<Row>> {
        let key = [&*contents.prefix, &request.key].concat();
        let Some(row) = contents.record.as_ref().and_then(|record| record.find(&key)) else {
            return self.config.trusted.then_some(None);
        };
        let is_wanted = match &request.version {
            Some(version) => row.copies_as_of(&key, version, Some(i128::MAX)),
            // The object is taken never to change, so only its store can be mistaken.
            None => contents.same_source || self.config.trusted,
        };
        is_wanted.then_some(Some(row))
    }

    /// Reads the record in a task of its own, which outlives the attempts that wait for it.
    fn look(self: &Arc<Self>, state: &mut MirrorState) -> RecordLookup {
        let start = || {
            let (mirror, known) = (self.clone(), state.contents.clone());
            let task = tokio::spawn(async move {
                let found = mirror.config.find(&mirror.primary, known.clone()).await;
                let mut state = mirror.state.locked();
                (state.looking, state.looked_at) = (None, Instant::now());
                let found = found?;
                if known.is_some_and(|known| !Arc::ptr_eq(&known, &found)) {
                    state.avoided.clear();
                }
                Ok(state.contents.insert(found).clone())
            });
            let lost = |error| Err(Error::new(ErrorKind::Io, error));
            task.map(move |ended| ended.unwrap_or_else(lost)).boxed().shared()
        };
        state.looking.get_or_insert_with(start).clone()
    }
}

impl MirrorConfig {
    fn without_a_record(&self) -> MirrorContents {
        let source = self.source.clone();
        MirrorContents { source, prefix: String::new(), record: None, same_source: false }
    }

    /// It takes no turn at the limiter, whose places the reads that wait for it may all have.
    async fn read_record(&self, source: &dyn Source, range: Option<Range<u64>>) -> Result<Content> {
        let send = |attempt: NewAttempt| {
            let read = source.read(attempt.progress.read(mirror_record::KEY, range.clone()));
            read.map_ok(|content| (content, Duration::ZERO))
        };
        let (attempts, stats) = (Attempts::new(None, sys::now()), self.limits.new_stats());
        let read = retry(attempts, &stats, None, |_| Duration::ZERO, send).boxed().await;
        read.map_err(|why| why.of_read(mirror_record::KEY, source.name(), self.limits.timeout))
    }

    /// The primary may be a part of what was mirrored. The record is then in the folder that was
    /// named, or as far above it as the two names end alike.
    async fn find(
        &self,
        primary: &str,
        known: Option<Arc<MirrorContents>>,
    ) -> Result<Arc<MirrorContents>> {
        if let Some(known) = known.as_ref()
            && let Some(record) = &known.record
        {
            let header = Some(0..mirror_record::HEADER as u64);
            if record.bytes().starts_with(&self.read_record(&*known.source, header).await?.bytes) {
                return Ok(known.clone());
            }
        }
        let (root, endpoint) = split_name(primary);
        let (mut location, mut source) = (self.location.clone(), self.source.clone());
        let mut below = String::new();
        let why = loop {
            let record = match parse_record(source.name(), self.read_record(&*source, None).await)
                .await
            {
                Ok(record) => record,
                // That is how S3 says "not found" to those who may not list.
                Err(error) if error.kind() == ErrorKind::PermissionDenied && self.trusted => None,
                Err(error) if error.kind() == ErrorKind::Corrupt => break error.to_string(),
                Err(error) => return Err(error),
            };
            if let Some(record) = record {
                let (top, its_endpoint) = split_name(record.primary());
                let prefix = format!("{root}/").strip_prefix(&format!("{top}/")).map(str::to_owned);
                let same_source = endpoint == its_endpoint;
                let prefix = (prefix.filter(|prefix| below.is_empty() || *prefix == below))
                    .or_else(|| self.trusted.then(|| below.clone()));
                let Some(prefix) = prefix else {
                    break format!("it is a copy of {}", record.primary());
                };
                return Ok(Arc::new(MirrorContents {
                    source,
                    prefix,
                    record: Some(record),
                    same_source,
                }));
            }
            let is_shared = |name: &str| format!("{root}/").ends_with(&format!("/{name}/{below}"));
            let Some((parent, name)) = location.split_last().filter(|(_, name)| is_shared(name))
            else {
                break format!(
                    "it has no record of what it holds; fill it with \"tailcut mirror\", or vouch for it with {} or \",trusted\"",
                    option("trust_mirror").on()
                );
            };
            (source, below) = (parent.open(&self.settings)?, format!("{name}/{below}"));
            location = parent;
        };
        if !self.trusted && known.is_none() {
            tracing::warn!("the mirror {} is not used for {primary}: {why}", self.source.name());
        }
        let unchanged = known.filter(|known| known.record.is_none());
        Ok(unchanged.unwrap_or_else(|| Arc::new(self.without_a_record())))
    }
}

/// The record that a read of `store` brought, or `None` if there is none.
pub(super) async fn parse_record(store: &str, read: Result<Content>) -> Result<Option<Record>> {
    let bytes = match read {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        content => content?.bytes,
    };
    let record = unblock(move || Record::parse(bytes)).await?.map_err(|error| {
        Error::new(error.kind(), format_args!("{} in {store} {error}", mirror_record::KEY))
    });
    record.map(Some)
}
