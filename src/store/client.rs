//! One read of a source and its mirrors, with the attempts that `policy` calls for.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use futures::FutureExt;
use tokio::sync::Notify;

use super::{
    Limits, SharedLimiter, URGENT,
    limiter::Permit,
    mirrors::{Mirrors, OpenMirror, parse_record},
    timings::ReadTimings,
    watch::Watch,
};
use crate::{
    Content, Error, ErrorKind, Object, Request, Result, Source,
    format::stored::mirror_record::{self, Record},
    group::Group,
    policy::{
        patience::Reminders,
        request::{
            attempts::Attempts,
            copies::{Copies, CopySet, MAX_MIRRORS, PRIMARY},
            limiter::{DUE, Feedback, Lane},
            stats::StoreStats,
        },
    },
    source::{
        MAX_READ, is_on_the_web,
        retry::{NewAttempt, retry},
    },
    sys::{self, Lock, meters},
};

/// A source, and what has been learned of its latencies.
pub(crate) struct StoreClient {
    source: Arc<dyn Source>,
    /// Copy number 1 comes first.
    mirrors: Vec<Arc<OpenMirror>>,
    /// For each copy, the reads that it has answered and whether the user has been warned of it.
    per_copy: [(AtomicU64, AtomicBool); MAX_MIRRORS + 1],
    pub limiter: Arc<SharedLimiter>,
    stats: Mutex<StoreStats>,
    hedges: AtomicU64,
    /// What `read_grouped` asks first.
    pub group: Option<Arc<Group>>,
    pub timings: ReadTimings,
    /// Of all its reads together.
    pub watch: Watch,
    pub limits: Limits,
    reminders: Mutex<Reminders>,
}

impl StoreClient {
    pub fn new(source: Arc<dyn Source>, limits: Limits) -> Self {
        Self {
            limiter: SharedLimiter::of(source.name(), limits.concurrency),
            timings: ReadTimings::new(source.name()),
            source,
            mirrors: Vec::new(),
            per_copy: Default::default(),
            stats: limits.new_stats(),
            hedges: AtomicU64::new(0),
            group: None,
            watch: Watch::default(),
            limits,
            reminders: Mutex::default(),
        }
    }

    /// Lets reads go to these copies of the source too.
    pub fn with_mirrors(self, mirrors: &Mirrors) -> Self {
        let mirrors = mirrors.of(self.name());
        self.stats.locked().copies = Copies::new(mirrors.len());
        Self { mirrors, ..self }
    }

    /// The primary, and then each mirror.
    pub fn copies(&self) -> Vec<CopyStatus> {
        let status = |copy: usize| CopyStatus {
            name: self.name_of(copy).to_owned(),
            reads: self.per_copy[copy].0.load(Ordering::Relaxed),
            resting: self.stats(|stats| stats.copies.is_resting(copy)),
        };
        (0..=self.mirrors.len()).map(status).collect()
    }

    /// An object's bytes made no sense, so no mirror is asked for it again. Says whether they may
    /// have come from a mirror, or from the group, which keeps for days what a store once got wrong.
    pub fn doubt(&self, key: &str) -> bool {
        self.mirrors.iter().for_each(|mirror| mirror.avoid(key));
        self.has_other_copies()
    }

    pub fn name(&self) -> &str {
        self.source.name()
    }

    /// Its name in a group. What came on one user's word must not reach nodes that did not give it.
    pub(crate) fn shared_name(&self) -> String {
        let vouched = self.mirrors.iter().filter(|mirror| mirror.is_vouched_for());
        vouched.fold(self.name().to_owned(), |name, mirror| name + "\n" + mirror.name())
    }

    pub fn hedges(&self) -> u64 {
        self.hedges.load(Ordering::Relaxed)
    }

    pub fn stats<T>(&self, ask: impl FnOnce(&StoreStats) -> T) -> T {
        ask(&self.stats.locked())
    }

    /// For an epoch: a store that has never answered is taken to be down, and not misspelled.
    pub fn be_patient(&self) {
        self.stats.locked().reached = true;
    }

    /// Waits for a request's turn at the endpoint.
    pub async fn permit(&self, request: &Request, needed_at: Duration) -> Permit {
        let bytes = request.range_len().or(request.object_size).unwrap_or(0);
        let permit = self.limiter.permit(Lane::Read, needed_at, bytes);
        permit.granted().await;
        permit
    }

    /// Reads something that is no sample. Call this on tailcut's runtime.
    pub async fn read_in_turn(&self, request: Request, needed_at: Duration) -> Result<Content> {
        self.read(&self.permit(&request, needed_at).await, &request, request.range_len()).await
    }

    /// The same, but never from a mirror.
    pub async fn read_primary(&self, request: Request, needed_at: Duration) -> Result<Content> {
        let permit = self.permit(&request, needed_at).await;
        self.read_from(CopySet::PRIMARY, &permit, &request, request.range_len()).await
    }

    /// An object's size and version at the primary, without a listing. Call this on tailcut's runtime.
    pub async fn describe(&self, key: String) -> Result<Object> {
        let (size, content) = self.glance(&key).await?;
        Ok(Object::new(key, size, content.version))
    }

    /// The same, for bytes that are to be kept. What a web server gives no firm version may have
    /// changed since it was last read, so it gets a version that nothing has had.
    pub async fn describe_to_keep(&self, key: String) -> Result<Object> {
        let (size, content) = self.glance(&key).await?;
        let version = match content.firm_version() {
            "" if is_on_the_web(self.name()) => {
                format!("unknown at {}", humantime::format_rfc3339_nanos(SystemTime::now()))
            }
            version => version.to_owned(),
        };
        Ok(Object::new(key, size, version))
    }

    async fn glance(&self, key: &str) -> Result<(u64, Content)> {
        match self.read_primary(Request::first_byte(key), URGENT).await {
            Ok(content @ Content { object_size: Some(size), .. }) => return Ok((size, content)),
            // That is how an empty object answers.
            Err(error) if error.kind() != ErrorKind::Changed => return Err(error),
            _ => {}
        }
        let whole = self.read_primary(Request::new(key), URGENT).await?;
        Ok((whole.bytes.len() as u64, whole))
    }

    /// Whether a read may be answered by a mirror or the group.
    pub(crate) fn has_other_copies(&self) -> bool {
        !self.mirrors.is_empty() || self.group.is_some()
    }

    /// A parser's error, under the name of the object that it is about.
    pub fn about(&self, key: &str, error: &Error) -> Error {
        Error::new(error.kind(), format_args!("{key} in {} {error}", self.name()))
    }

    /// `size` is how many bytes must come, if that is known.
    pub(crate) async fn read(
        &self,
        permit: &Permit,
        request: &Request,
        size: Option<u64>,
    ) -> Result<Content> {
        self.read_from(self.holders(request), permit, request, size).await
    }

    pub(crate) async fn read_from(
        &self,
        among: CopySet,
        permit: &Permit,
        request: &Request,
        size: Option<u64>,
    ) -> Result<Content> {
        if let Some(size) = size.filter(|&size| size > MAX_READ) {
            let limit = bytesize::ByteSize(MAX_READ);
            let why = format!("has {size} bytes, and a sample may have {limit} at most");
            return Err(self.about(&request.key, &Error::invalid(why)));
        }
        loop {
            let (timer, refused) = (self.timings.timer(&request.key), Notify::new());
            let send = |attempt: NewAttempt| {
                timer.sent(attempt.number, attempt.hedge);
                let (timer, refused, hedge) = (&timer, &refused, attempt.hedge);
                async move {
                    let answer = self.attempt(among, attempt, request, size).await;
                    // That is no fault of the store's, and must not count as a failure.
                    if request.allowance.as_ref().is_some_and(|it| it.was_turned_away()) {
                        refused.notify_one();
                        std::future::pending::<()>().await;
                    }
                    if let Err(error) = &answer {
                        self.watches(permit).for_each(|watch| watch.failed(error));
                    }
                    answer.inspect(|(content, _)| timer.answered(hedge, content.bytes.len()))
                }
            };
            let mut attempts = Attempts::new(size, sys::now()).among(among);
            attempts.has_time = permit.needed_at > sys::now() + DUE;
            let read =
                retry(attempts, &self.stats, None, |it| self.report(permit, request, it), send);
            tokio::select! {
                biased;
                read = read => return read.map_err(|why| {
                    timer.failed(why.of_read(&request.key, self.name(), self.limits.timeout))
                }),
                () = refused.notified() => {}
            }
            drop(timer);
            if let Some(allowance) = &request.allowance {
                allowance.wait().await;
            }
        }
    }

    fn watches<'a>(&'a self, permit: &'a Permit) -> impl Iterator<Item = &'a Watch> {
        permit.watch.as_deref().into_iter().chain([&self.watch])
    }

    fn report(&self, permit: &Permit, request: &Request, feedback: Feedback) -> Duration {
        match feedback {
            Feedback::Moved | Feedback::Answered(..) => self.watches(permit).for_each(Watch::moved),
            Feedback::Stalled(time) if permit.watch.is_none() && self.is_reminder_due(time) => {
                let (key, seconds) = (&request.key, time.as_secs());
                let why = self.watch.look().cause();
                tracing::warn!("waiting for {key} in {} for {seconds} s: {why}", self.name());
            }
            _ => {}
        }
        permit.report(feedback)
    }

    /// Whether to tell of a wait that has lasted so long. Of those side by side, one is told of.
    pub fn is_reminder_due(&self, waited: Duration) -> bool {
        self.reminders.locked().is_due_among(waited, sys::now())
    }

    /// The copies that are not known to lack what is asked for.
    fn holders(&self, request: &Request) -> CopySet {
        let mirrors = self.mirrors.iter().zip(1..).filter(|(mirror, _)| mirror.may_hold(request));
        mirrors.fold(CopySet::PRIMARY, |among, (_, copy)| among.with(copy))
    }

    fn name_of(&self, copy: usize) -> &str {
        copy.checked_sub(1).map_or(self.name(), |mirror| self.mirrors[mirror].name())
    }

    fn warn(&self, copy: usize, why: std::fmt::Arguments<'_>) {
        if !self.per_copy[copy].1.swap(true, Ordering::Relaxed) {
            let (role, name) =
                (if copy == PRIMARY { "primary" } else { "mirror" }, self.name_of(copy));
            tracing::warn!("reading other copies while the {role} {name} is in trouble: {why}");
        }
    }

    /// One attempt, with its counts and warnings.
    async fn attempt(
        &self,
        among: CopySet,
        NewAttempt { hedge, copy, progress, .. }: NewAttempt,
        request: &Request,
        size: Option<u64>,
    ) -> Result<(Content, Duration)> {
        self.hedges.fetch_add(hedge.into(), Ordering::Relaxed);
        if among != CopySet::PRIMARY && self.stats(|stats| stats.copies.is_down(copy)) {
            self.warn(copy, format_args!("it keeps failing or does not answer"));
        }
        let answer = self.read_copy(copy, progress.of(request), size).await;
        match &answer {
            Ok(_) => {
                self.per_copy[copy].0.fetch_add(1, Ordering::Relaxed);
                meters::MIRROR_READS.add((copy != PRIMARY).into());
            }
            Err(_) if request.allowance.as_ref().is_some_and(|it| it.was_turned_away()) => {}
            Err(error) if copy != PRIMARY && !error.is_absent() => {
                meters::MIRROR_ERRORS.add(1);
                self.warn(copy, format_args!("{error}"));
            }
            Err(_) => {}
        }
        answer
    }

    /// Also says when the request left, if it had to wait for a mirror's record.
    async fn read_copy(
        &self,
        copy: usize,
        request: Request,
        size: Option<u64>,
    ) -> Result<(Content, Duration)> {
        let read = async {
            let Some(mirror) = copy.checked_sub(1).map(|mirror| &self.mirrors[mirror]) else {
                return Ok((self.source.read(request.clone()).await?, Duration::ZERO));
            };
            let (contents, left_at) = (mirror.contents().await?, sys::now());
            Ok::<_, Error>((mirror.read(&contents, &request).await?, left_at))
        };
        let refuse = |kind, why: &str| self.about(&request.key, &Error::new(kind, why));
        let caught = AssertUnwindSafe(read).catch_unwind().await;
        let (content, left_at) =
            caught.map_err(|_| refuse(ErrorKind::Io, "made the source panic"))??;
        let got = content.bytes.len() as u64;
        let other_version = !content.version.is_empty()
            && request.version.as_ref().is_some_and(|listed| *listed != content.version);
        if other_version || size.is_some_and(|size| size != got) {
            let why = "changed after it was indexed; run \"tailcut index\" again";
            return Err(refuse(ErrorKind::Changed, why));
        }
        Ok((content, left_at))
    }
}

/// How one copy of a dataset has been doing.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct CopyStatus {
    /// The store's name, without credentials.
    pub name: String,
    /// Reads that it was the first to answer.
    pub reads: u64,
    /// Whether it has failed or stalled, and gets only a read now and then.
    pub resting: bool,
}

/// A store's record as a mirror, if it has one. Call this on tailcut's runtime.
pub(crate) async fn read_record(store: &StoreClient) -> Result<Option<Record>> {
    parse_record(store.name(), store.read_primary(Request::new(mirror_record::KEY), URGENT).await)
        .await
}
