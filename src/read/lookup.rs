//! Carries a driver's reads out: looks samples up off the consumer's thread, and starts the misses.

use std::{
    sync::{Arc, Mutex, Weak},
    task::Waker,
    time::Duration,
};

use bytes::Bytes;
use futures::task::AtomicWaker;

use super::{Asker, Fetcher, Hit, LeadFetches, NodeShare, PendingRead, ReadEvent};
use crate::{
    Error, ErrorKind, Result,
    policy::{
        order::plan::SampleId,
        schedule::{
            ahead::Carried,
            driver::Consumer,
            reads::{PartId, Reads, Update, Wanted},
        },
    },
    sys::{Lock, Quota, page_cache::Reach, runtime},
};

/// One thread looks up this many samples, or bytes, at a time.
const LOOKUP_SAMPLES: usize = 64;
const LOOKUP_BYTES: u64 = 4 << 20;
/// So many lookups start their reads strictly in turn, and the rest after them.
const IN_ORDER: usize = 32;
/// A read is late by the slowest store of so many sources. Asking thousands would cost more than it.
const DEADLINES: usize = 32;

/// Each read with whether it was started for its epoch alone.
pub(crate) type CarriedReads = Arc<Mutex<Carried<(PendingRead, bool)>>>;

pub(crate) struct Found {
    /// `None` for a sample that is left on the disk.
    pub bytes: Option<Bytes>,
    pub hit: bool,
}

#[derive(Default)]
pub(crate) struct Lookups {
    sources: Vec<Arc<Fetcher>>,
    consumer: Consumer,
    inbox: Arc<Inbox>,
    /// The user's, if they gave one.
    pub deadline: Option<Duration>,
    /// Counts what arrives, where the samples' sizes are unknown.
    pub window: Option<Arc<Quota>>,
    /// Reads that earlier epochs started for this one, and those that it starts for later ones.
    pub carried: Option<(CarriedReads, CarriedReads)>,
    /// For each source: not read into later epochs, since the node's ranks are bringing all of it.
    pub on_its_way: Vec<Arc<NodeShare>>,
    pub led: LeadFetches,
    /// Has samples kept for a while even if the cache is full.
    pub awaited: bool,
    /// So many of the first samples are read before the others, and without their neighbours.
    pub ungathered: usize,
    /// The samples that have been late since the consumer last emptied this.
    pub late: Vec<SampleId>,
    /// Reads that hold the last of their bytes. Freeing them is left to another thread, since the
    /// consumer's is the training's.
    pub spent: Vec<PendingRead>,
}

impl Lookups {
    pub fn new(sources: Vec<Arc<Fetcher>>, consumer: Consumer) -> Self {
        Self { sources, consumer, ..Self::default() }
    }

    /// For a consumer whose samples other processes read, from a cache that will keep them all.
    pub fn leave_on_disk(&mut self) {
        self.inbox = Arc::new(Inbox { drops_bytes: true, ..Inbox::default() });
    }

    /// What has happened since the last call. `waker` is woken when there is more.
    pub(super) fn reports(&self, waker: &Waker) -> Vec<(PartId, Update<Self>)> {
        self.inbox.waker.register(waker);
        std::mem::take(&mut self.inbox.reports.locked())
    }

    pub(super) fn source(&self, sample: SampleId) -> &Arc<Fetcher> {
        &self.sources[sample.source]
    }

    fn misses(&self, source: usize, is_ungathered: bool) -> Arc<Misses> {
        let lookup = Lookup {
            fetcher: self.sources[source].clone(),
            inbox: Arc::downgrade(&self.inbox),
            carried: self.carried.as_ref().map(|(own, _)| own.clone()),
            consumer: self.consumer,
            led: self.led.clone(),
        };
        Arc::new(Misses {
            lookup,
            found: Mutex::default(),
            later: Mutex::default(),
            asker: Asker { is_ungathered, ..self.asker() },
            awaited: self.awaited,
        })
    }

    fn asker(&self) -> Asker {
        let fills_cache = self.consumer == Consumer::Cache && !self.awaited;
        let is_a_loader = self.consumer != Consumer::Cache;
        Asker { window: self.window.clone(), fills_cache, is_a_loader, ..Asker::default() }
    }
}

impl Reads for Lookups {
    type Pending = PendingRead;
    type Content = Found;
    type Error = Error;

    fn size(&self, sample: SampleId) -> u64 {
        self.sources[sample.source].size(sample.index)
    }

    fn deadline(&self, size: u64) -> Duration {
        let of = |fetcher: &Arc<Fetcher>| fetcher.deadline(size);
        let longest = || self.sources.iter().take(DEADLINES).map(of).max();
        self.deadline.or_else(longest).unwrap_or_default()
    }

    fn start(&mut self, mut wanted: Vec<Wanted<PartId>>, together: bool, pause: Duration) {
        let (mut lookups, mut earlier) = (Vec::new(), None::<Arc<Misses>>);
        // No miss starts sooner for shorter runs then, and waking a thread costs ten hits.
        let most = if together { 4 * LOOKUP_SAMPLES } else { LOOKUP_SAMPLES };
        let alone = self.ungathered.min(wanted.len());
        self.ungathered -= alone;
        let (first, wanted) = wanted.split_at_mut(alone);
        first.sort_by_key(|wanted| wanted.sample.source);
        for run in first.chunk_by(|a, b| a.sample.source == b.sample.source) {
            let misses = earlier.insert(self.misses(run[0].sample.source, true));
            lookups.push(misses.clone().look_up(run.to_vec()));
        }
        wanted.sort_by_key(|wanted| wanted.sample.source);
        for mut rest in wanted.chunk_by(|a, b| a.sample.source == b.sample.source) {
            let shared = together.then(|| self.misses(rest[0].sample.source, false));
            earlier.iter().for_each(|earlier| earlier.later.locked().extend(shared.clone()));
            while let [first, ..] = rest {
                let mut bytes = 0_u64;
                let is_full = |(count, wanted): (usize, &Wanted<PartId>)| {
                    bytes = bytes.saturating_add(wanted.size);
                    count == most || bytes >= LOOKUP_BYTES
                };
                let count = (1..).zip(rest).position(is_full).map_or(rest.len(), |last| last + 1);
                let misses =
                    shared.clone().unwrap_or_else(|| self.misses(first.sample.source, false));
                if !together {
                    earlier.iter().for_each(|earlier| earlier.later.locked().push(misses.clone()));
                    earlier = if lookups.len() < IN_ORDER { Some(misses.clone()) } else { earlier };
                }
                lookups.push(misses.look_up(rest[..count].to_vec()));
                rest = &rest[count..];
            }
        }
        if self.consumer == Consumer::Batches {
            lookups.drain(..).for_each(|lookup| in_background(pause, lookup));
        }
        // Others read no samples, and on many threads would only keep the first reads from the cores.
        if !lookups.is_empty() || !self.spent.is_empty() {
            let spent = std::mem::take(&mut self.spent);
            in_background(pause, async move {
                drop(spent);
                for lookup in lookups {
                    lookup.await;
                }
            });
        }
    }

    fn start_ahead(&mut self, mut wanted: Vec<Wanted<u64>>, pause: Duration) {
        let Some((_, later)) = &self.carried else { return };
        let (later, sources, asker) = (Arc::downgrade(later), self.sources.clone(), self.asker());
        wanted.retain(|it| {
            !self.on_its_way.get(it.sample.source).is_some_and(|share| share.has(it.sample.index))
        });
        wanted.sort_by_key(|it| it.sample.source);
        in_background(pause, async move {
            for wanted in wanted.chunk_by(|a, b| a.sample.source == b.sample.source) {
                let fetcher = &sources[wanted[0].sample.source];
                let mut missing = Vec::new();
                for run in wanted.chunks(LOOKUP_SAMPLES * 16) {
                    let (looking, mut run) = (fetcher.clone(), run.to_vec());
                    let find_missing = move || {
                        run.retain(|it| looking.resident(it.sample.index).is_none());
                        run
                    };
                    missing.extend(fetcher.disk.read(0, find_missing).await.unwrap_or_default());
                }
                let Some(later) = later.upgrade() else { return };
                let (mut later, mut wanted) = (later.locked(), missing);
                wanted.retain(|it| later.wants(it.sample));
                let reads = fetcher.start_reads(&indices(&wanted), &asker);
                for (wanted, read) in wanted.iter().zip(reads.unwrap_or_default()) {
                    later.add(wanted.sample, wanted.id, read);
                }
            }
        });
    }

    fn retry(&mut self, id: PartId, sample: SampleId) {
        let read = self.sources[sample.source].start_read(sample.index);
        Inbox::follow(&Arc::downgrade(&self.inbox), id, read.inspect(PendingRead::mark_late));
    }

    fn hurry(&mut self, pending: &PendingRead) {
        pending.hurry();
    }

    fn mark_late(&mut self, sample: SampleId, pending: &PendingRead) {
        pending.mark_late();
        self.late.push(sample);
    }
}

/// Holds four reports at most for each sample in the window.
#[derive(Default)]
struct Inbox {
    reports: Mutex<Vec<(PartId, Update<Lookups>)>>,
    waker: AtomicWaker,
    /// Those of samples that are on the disk.
    drops_bytes: bool,
}

impl Inbox {
    fn send(inbox: &Weak<Self>, reports: impl IntoIterator<Item = (PartId, Update<Lookups>)>) {
        if let Some(inbox) = inbox.upgrade() {
            inbox.reports.locked().extend(reports);
            inbox.waker.wake();
        }
    }

    /// Reports a read, and all that becomes of it.
    fn follow(inbox: &Weak<Self>, id: PartId, read: Result<PendingRead>) {
        let (drops_bytes, inbox) =
            (inbox.upgrade().is_some_and(|it| it.drops_bytes), inbox.clone());
        let pending = match read {
            Ok(pending) => pending,
            Err(error) => {
                return Self::send(&inbox, [(id, Update::Arrived(Duration::ZERO, 0, Err(error)))]);
            }
        };
        Self::send(&inbox, [(id, Update::Missed(pending.clone()))]);
        pending.watch(move |event| {
            let report = match event {
                ReadEvent::Started(at, shared) => Update::Started(at, shared),
                ReadEvent::Ended(at, Ok(bytes), Some(marks)) if drops_bytes => {
                    let found = Ok(Found { bytes: None, hit: false });
                    let reports = [
                        Update::Missed(PendingRead::of_stored(marks)),
                        Update::Arrived(at, bytes.len() as u64, found),
                    ];
                    return Self::send(&inbox, reports.map(|report| (id, report)));
                }
                ReadEvent::Ended(at, Ok(bytes), _) => arrived(at, bytes, false),
                ReadEvent::Ended(at, Err(error), _) if error.kind() == ErrorKind::Timeout => {
                    Update::TimedOut(at, error)
                }
                ReadEvent::Ended(at, Err(error), _) => Update::Arrived(at, 0, Err(error)),
            };
            Self::send(&inbox, [(id, report)]);
        });
    }
}

/// Misses that are started together, when the last lookup that shares this is done.
struct Misses {
    lookup: Lookup,
    found: Mutex<Vec<Wanted<PartId>>>,
    /// These are held until this has started its reads, or they could take the free places first.
    later: Mutex<Vec<Arc<Misses>>>,
    asker: Asker,
    awaited: bool,
}

/// What a thread needs to look samples up. One that hangs must not keep the misses from starting.
#[derive(Clone)]
struct Lookup {
    fetcher: Arc<Fetcher>,
    inbox: Weak<Inbox>,
    carried: Option<CarriedReads>,
    consumer: Consumer,
    led: LeadFetches,
}

impl Drop for Misses {
    fn drop(&mut self) {
        let (wanted, Lookup { fetcher, inbox, .. }) = (self.found.locked(), &self.lookup);
        if wanted.is_empty() || inbox.strong_count() == 0 {
            return;
        }
        let reads = fetcher.start_reads(&indices(&wanted), &self.asker);
        for (nth, wanted) in wanted.iter().enumerate() {
            let read = reads.as_ref().map(|reads| reads[nth].0.clone()).map_err(Error::clone);
            read.iter().filter(|_| self.awaited).for_each(PendingRead::mark_awaited);
            Inbox::follow(inbox, wanted.id, read);
        }
    }
}

impl Misses {
    /// Looks a run of the window's samples up, and adds those that are missing. If the disk stalls,
    /// all are.
    async fn look_up(self: Arc<Self>, run: Vec<Wanted<PartId>>) {
        let (lookup, all) = (self.lookup.clone(), run.clone());
        let bytes = run.iter().map(|it| it.size).fold(0, u64::saturating_add);
        let missing = self.lookup.fetcher.disk.read(bytes, move || lookup.missing_of(&run)).await;
        self.found.locked().extend(missing.unwrap_or(all));
    }
}

impl Lookup {
    /// Reports on the others.
    fn missing_of(&self, run: &[Wanted<PartId>]) -> Vec<Wanted<PartId>> {
        let Self { fetcher, inbox, .. } = self;
        let (mut local, mut missing) = (Vec::with_capacity(run.len()), Vec::new());
        let mut for_workers = Vec::new();
        fetcher
            .disk
            .view()
            .iter()
            .for_each(|view| view.restore(run.iter().map(|it| it.sample.index)));
        let to_read = run.iter().filter(|_| self.consumer == Consumer::Batches);
        let mut hits = fetcher
            .hits(&to_read.map(|it| it.sample.index).collect::<Vec<_>>(), Reach::Disk)
            .into_iter();
        for wanted in run {
            let hit = hits.next().flatten();
            if inbox.strong_count() == 0 {
                break;
            }
            let carried = self.carried.as_ref().and_then(|it| it.locked().take(wanted.sample));
            // What was fetched for this epoch is no hit, however early that was. It may be
            // fetched while it is looked up.
            let is_ours = || matches!(&carried, Some((pending, true)) if pending.marks().fetched);
            let report = if is_ours() { None } else { self.local(wanted, hit) };
            match (report.filter(|_| !is_ours()), carried) {
                (Some(report), _) => {
                    for_workers.extend(
                        (self.consumer == Consumer::Sampler).then_some(wanted.sample.index),
                    );
                    local.push((wanted.id, report));
                }
                (None, Some((pending, _))) => Inbox::follow(inbox, wanted.id, Ok(pending)),
                (None, None) => missing.push(*wanted),
            }
        }
        Inbox::send(inbox, local);
        fetcher.disk.announce(for_workers);
        missing
    }

    fn local(&self, wanted: &Wanted<PartId>, hit: Option<Hit<'_>>) -> Option<Update<Lookups>> {
        let (fetcher, index, at) = (&self.fetcher, wanted.sample.index, Duration::ZERO);
        let left_on_disk = |size| Update::Arrived(at, size, Ok(Found { bytes: None, hit: true }));
        let in_memory = || fetcher.in_memory(index).map(|bytes| arrived(at, bytes, false));
        match self.consumer {
            Consumer::Batches => hit
                .and_then(|hit| hit.read())
                .map(|bytes| arrived(at, bytes, true))
                .or_else(in_memory),
            Consumer::Sampler => match fetcher.resident_or_passing(index) {
                // It is left from an earlier pass, and would be gone when a worker came for it.
                Some((_, true)) if self.led.origin(wanted.id.position).is_none() => {
                    fetcher.local(index, Reach::Disk).map(|bytes| arrived(at, bytes, true))
                }
                found => found.map(|(size, _)| left_on_disk(size)).or_else(in_memory),
            },
            Consumer::Cache => fetcher.resident(index).map(left_on_disk),
        }
    }
}

fn in_background(pause: Duration, work: impl Future<Output = ()> + Send + 'static) {
    // The prefetcher has made sure of it.
    let Ok(runtime) = runtime() else { return };
    runtime.spawn(async move {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        work.await;
    });
}

fn arrived(at: Duration, bytes: Bytes, hit: bool) -> Update<Lookups> {
    Update::Arrived(at, bytes.len() as u64, Ok(Found { bytes: Some(bytes), hit }))
}

pub(super) fn indices<For>(wanted: &[Wanted<For>]) -> Vec<(u64, Duration)> {
    wanted.iter().map(|it| (it.sample.index, it.needed_at)).collect()
}
