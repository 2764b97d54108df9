//! One read of a source and its mirrors, with the attempts that `policy` calls for.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::sync::Notify;

use super::{
    URGENT,
    limiter::{Gate, Permit, Weight},
    mirrors::{CopyStatus, Mirrors, OpenMirror},
    timings::ReadTimings,
};
use crate::{
    Content, Error, ErrorKind, Object, Request, Result, Source,
    group::Group,
    message::spelling::option,
    policy::request::{
        attempts::{Attempts, Failure, Step},
        copies::{Copies, CopySet, MAX_MIRRORS, PRIMARY},
        stats::StoreStats,
    },
    source::{MAX_READ, is_on_the_web},
    sys::{Clock, Lock, meters},
};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    pub hedge_budget: f64,
    pub concurrency: usize,
    pub timeout: Duration,
}

/// A source, and what has been learned of its pace.
pub(crate) struct StoreClient {
    source: Arc<dyn Source>,
    /// Copy number 1 comes first.
    mirrors: Vec<Arc<OpenMirror>>,
    /// For each copy, the reads that it has answered and whether the user has been warned of it.
    tallies: [(AtomicU64, AtomicBool); MAX_MIRRORS + 1],
    gate: Arc<Mutex<Gate>>,
    timeout: Duration,
    hedges: AtomicU64,
    pub clock: Clock,
    /// What `read_grouped` asks first.
    pub group: Option<Arc<Group>>,
    pub timings: ReadTimings,
}

impl StoreClient {
    pub fn new(
        source: Arc<dyn Source>,
        Limits { hedge_budget, concurrency, timeout }: Limits,
    ) -> Self {
        let gate = Gate::new(StoreStats::new(hedge_budget, concurrency, timeout), concurrency);
        Self {
            source,
            mirrors: Vec::new(),
            tallies: Default::default(),
            gate: Arc::new(Mutex::new(gate)),
            timeout,
            hedges: AtomicU64::new(0),
            clock: Clock::start(),
            group: None,
            timings: ReadTimings::default(),
        }
    }

    /// Lets reads go to these copies of the source too.
    pub fn with_mirrors(self, mirrors: &Mirrors) -> Self {
        let mirrors = mirrors.of(self.name());
        self.gate.locked().stats.copies = Copies::new(mirrors.len());
        Self { mirrors, ..self }
    }

    /// The primary, and then each mirror.
    pub fn copies(&self) -> Vec<CopyStatus> {
        let status = |copy: usize| CopyStatus {
            name: self.name_of(copy).to_owned(),
            reads: self.tallies[copy].0.load(Ordering::Relaxed),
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
        ask(&self.gate.locked().stats)
    }

    /// Makes room for this many bytes of samples whose sizes were not known beforehand.
    pub fn make_room(&self, bytes: u64) -> Weight {
        Weight::new(&self.gate, 0, bytes)
    }

    /// Whether an epoch is under way.
    pub(crate) fn feeds_a_loader(&self) -> bool {
        self.gate.locked().room > 0
    }

    pub(crate) fn hold(&self, bytes: u64) -> Weight {
        Weight::new(&self.gate, bytes, 0)
    }

    pub(crate) fn permit(&self, priority: u64) -> Permit {
        Permit::take(&self.gate, priority)
    }

    /// Reads something that is not a pending read's. Call this on tailcut's runtime.
    pub async fn read_in_turn(&self, request: Request, priority: u64) -> Result<Content> {
        self.queue_and_read(&request, priority, true).await
    }

    /// The same, but never from a mirror.
    pub async fn read_primary(&self, request: Request, priority: u64) -> Result<Content> {
        self.queue_and_read(&request, priority, false).await
    }

    async fn queue_and_read(
        &self,
        request: &Request,
        priority: u64,
        from_any: bool,
    ) -> Result<Content> {
        let mut permit = self.permit(priority);
        permit.wait(&Notify::new()).await;
        let among = if from_any { self.holders(request) } else { CopySet::PRIMARY };
        let size = request.range.as_ref().map(|range| range.end - range.start);
        self.read_from(among, &mut permit, request, size).await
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
        permit: &mut Permit,
        request: &Request,
        size: Option<u64>,
    ) -> Result<Content> {
        self.read_from(self.holders(request), permit, request, size).await
    }

    pub(crate) async fn read_from(
        &self,
        among: CopySet,
        permit: &mut Permit,
        request: &Request,
        size: Option<u64>,
    ) -> Result<Content> {
        if let Some(size) = size.filter(|&size| size > MAX_READ) {
            let limit = bytesize::ByteSize(MAX_READ);
            return Err(self.error(
                ErrorKind::InvalidInput,
                request,
                format_args!("has {size} bytes, and a sample may have {limit} at most"),
            ));
        }
        loop {
            if let Some(content) = self.try_from_copies(among, permit, request, size).await? {
                return Ok(content);
            }
            if let Some(allowance) = &request.allowance {
                allowance.wait().await;
            }
        }
    }

    /// `None` if the answer was turned away for lack of memory, which is no fault of the store's.
    async fn try_from_copies(
        &self,
        among: CopySet,
        permit: &mut Permit,
        request: &Request,
        size: Option<u64>,
    ) -> Result<Option<Content>> {
        let mut attempts = Attempts::new(size, self.clock.now()).among(among);
        let mut requests: Vec<(u32, Request)> = Vec::new();
        let mut timer = self.timings.timer(&request.key);
        let mut under_way = FuturesUnordered::new();
        let mut last_error: Option<Error> = None;
        loop {
            let now = self.clock.now();
            requests.iter().for_each(|(attempt, request)| {
                attempts.progress(*attempt, request.received(), now)
            });
            let step = {
                let mut gate = self.gate.locked();
                if attempts.is_late(&gate.stats, now) {
                    permit.step_aside(&mut gate);
                }
                attempts.step(&mut gate.stats, now)
            };
            let until = match step {
                Step::Send { attempt, hedge } => {
                    timer.sent(attempt, hedge);
                    self.hedges.fetch_add(hedge.into(), Ordering::Relaxed);
                    let request = request.again();
                    requests.push((attempt, request.clone()));
                    let copy = attempts.copy_of(attempt);
                    if among != CopySet::PRIMARY && self.stats(|stats| stats.copies.is_down(copy)) {
                        self.warn(copy, format_args!("it keeps failing or does not answer"));
                    }
                    under_way.push(
                        self.attempt(copy, request, size).map(move |result| (attempt, result)),
                    );
                    continue;
                }
                Step::Wait(until) => until,
                Step::Fail | Step::TimeOut => {
                    return Err(timer.failed(self.give_up(request, step, last_error)));
                }
            };
            let ended = tokio::select! {
                biased;
                Some(ended) = under_way.next() => ended,
                () = tokio::time::sleep_until(self.clock.instant(until)) => continue,
            };
            if request.allowance.as_ref().is_some_and(|it| it.was_turned_away()) {
                return Ok(None);
            }
            let copy = attempts.copy_of(ended.0);
            if let Err(error) = &ended.1
                && copy != PRIMARY
                && !is_absent(error)
            {
                meters::MIRROR_ERRORS.add(1);
                self.warn(copy, format_args!("{error}"));
            }
            let (now, stats) = (self.clock.now(), &mut self.gate.locked().stats);
            match ended {
                (attempt, Ok((content, left_at))) => {
                    self.tallies[copy].0.fetch_add(1, Ordering::Relaxed);
                    meters::MIRROR_READS.add((copy != PRIMARY).into());
                    attempts.left_at(attempt, left_at);
                    attempts.succeeded(stats, attempt, now);
                    timer.answered(attempt, content.bytes.len());
                    return Ok(Some(content));
                }
                (attempt, Err(error)) => {
                    requests.retain(|(other, _)| *other != attempt);
                    let how = if is_absent(&error) { Failure::Absent } else { failure(&error) };
                    attempts.failed(stats, attempt, how, now);
                    // The verdict of one attempt is not drowned by another's broken connection.
                    if copy == PRIMARY {
                        last_error = last_error
                            .filter(|last| failure(last) == Failure::Final)
                            .or(Some(error));
                    }
                }
            }
        }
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
        if !self.tallies[copy].1.swap(true, Ordering::Relaxed) {
            let (role, name) =
                (if copy == PRIMARY { "primary" } else { "mirror" }, self.name_of(copy));
            tracing::warn!("reading other copies while the {role} {name} is in trouble: {why}");
        }
    }

    /// Also says when the request left, if it had to wait for a mirror's record.
    async fn attempt(
        &self,
        copy: usize,
        request: Request,
        size: Option<u64>,
    ) -> Result<(Content, Duration)> {
        let read = async {
            let Some(mirror) = copy.checked_sub(1).map(|mirror| &self.mirrors[mirror]) else {
                return Ok((self.source.read(request.clone()).await?, Duration::ZERO));
            };
            let (contents, left_at) = (mirror.contents().await?, self.clock.now());
            Ok::<_, Error>((mirror.read(&contents, &request).await?, left_at))
        };
        let (content, left_at) = AssertUnwindSafe(read).catch_unwind().await.map_err(|_| {
            self.error(ErrorKind::Io, &request, format_args!("made the source panic"))
        })??;
        let got = content.bytes.len() as u64;
        let other_version = !content.version.is_empty()
            && request.version.as_ref().is_some_and(|listed| *listed != content.version);
        if other_version || size.is_some_and(|size| size != got) {
            return Err(self.error(
                ErrorKind::Changed,
                &request,
                format_args!("changed after it was indexed; run \"tailcut index\" again"),
            ));
        }
        Ok((content, left_at))
    }

    fn give_up(&self, request: &Request, step: Step, last_error: Option<Error>) -> Error {
        let timeout = humantime::format_duration(self.timeout);
        match last_error {
            Some(error) if step == Step::Fail => error,
            Some(error) => self.error(
                ErrorKind::Timeout,
                request,
                format_args!("could not be read for {timeout}; the last error was: {error}"),
            ),
            None => self.error(
                ErrorKind::Timeout,
                request,
                format_args!(
                    "made no progress for {timeout}; check the store, or raise {}",
                    option("timeout")
                ),
            ),
        }
    }

    fn error(&self, kind: ErrorKind, request: &Request, what: std::fmt::Arguments<'_>) -> Error {
        self.about(&request.key, &Error::new(kind, what))
    }
}

pub(crate) fn failure(error: &Error) -> Failure {
    match error.kind() {
        ErrorKind::Unavailable | ErrorKind::Timeout => Failure::Transient,
        ErrorKind::Throttled => Failure::Throttled,
        _ => Failure::Final,
    }
}

/// Whether a store works, but does not have the object in the version that was asked for.
pub(crate) fn is_absent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Changed)
}
