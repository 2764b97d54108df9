//! Carries a driver's reads out: looks samples up off the consumer's thread, and starts the misses.

use std::{
    sync::{Arc, Mutex, Weak},
    task::Waker,
    time::Duration,
};

use bytes::Bytes;
use futures::task::AtomicWaker;

use super::{Fetcher, Hit, NodeShare, PendingRead, ReadEvent};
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
    sys::{Lock, Quota, runtime},
};

/// One thread looks up this many samples, or bytes, at a time.
const LOOKUP_SAMPLES: usize = 64;
const LOOKUP_BYTES: u64 = 4 << 20;

/// Each read with whether it was started for its epoch alone.
pub(crate) type CarriedReads = Arc<Mutex<Carried<(PendingRead, bool)>>>;

pub(crate) struct Found {
    /// `None` for a hit that is left on the disk.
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
    /// Not read into later epochs, since the node's ranks are bringing all of it.
    pub on_its_way: Option<Arc<NodeShare>>,
    /// Has samples kept for a while even if the cache is full.
    pub awaited: bool,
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

    /// What has happened since the last call. `waker` is woken when there is more.
    pub(super) fn reports(&self, waker: &Waker) -> Vec<(PartId, Update<Self>)> {
        self.inbox.waker.register(waker);
        std::mem::take(&mut self.inbox.reports.locked())
    }

    fn misses(&self, source: usize) -> Arc<Misses> {
        Arc::new(Misses {
            fetcher: self.sources[source].clone(),
            inbox: Arc::downgrade(&self.inbox),
            found: Mutex::default(),
            window: self.window.clone(),
            awaited: self.awaited,
            carried: self.carried.as_ref().map(|(own, _)| own.clone()),
            consumer: self.consumer,
        })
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
        self.deadline.or_else(|| self.sources.iter().map(of).max()).unwrap_or_default()
    }

    fn start(&mut self, mut wanted: Vec<Wanted<PartId>>, together: bool, pause: Duration) {
        let mut lookups = Vec::new();
        wanted.sort_by_key(|wanted| wanted.sample.source);
        for mut rest in wanted.chunk_by(|a, b| a.sample.source == b.sample.source) {
            let shared = together.then(|| self.misses(rest[0].sample.source));
            while let [first, ..] = rest {
                let mut bytes = 0_u64;
                let is_full = |(count, wanted): (usize, &Wanted<PartId>)| {
                    bytes = bytes.saturating_add(wanted.size);
                    count == LOOKUP_SAMPLES || bytes >= LOOKUP_BYTES
                };
                let count = (1..).zip(rest).position(is_full).map_or(rest.len(), |last| last + 1);
                let misses = shared.clone().unwrap_or_else(|| self.misses(first.sample.source));
                let run = rest[..count].to_vec();
                lookups.push(move || misses.look_up(&run));
                rest = &rest[count..];
            }
        }
        if self.consumer == Consumer::Batches {
            lookups.into_iter().for_each(|lookup| in_background(pause, lookup));
        } else if !lookups.is_empty() || !self.spent.is_empty() {
            // These read no samples, and on many threads would only keep the first reads from the cores.
            let spent = std::mem::take(&mut self.spent);
            in_background(pause, move || {
                drop(spent);
                lookups.into_iter().for_each(|lookup| lookup());
            });
        }
    }

    fn start_ahead(&mut self, mut wanted: Vec<Wanted<u64>>, pause: Duration) {
        let Some((_, later)) = &self.carried else { return };
        let (later, sources, window) =
            (Arc::downgrade(later), self.sources.clone(), self.window.clone());
        wanted
            .retain(|it| !self.on_its_way.as_ref().is_some_and(|share| share.has(it.sample.index)));
        in_background(pause, move || {
            wanted.retain(|it| sources[it.sample.source].resident(it.sample.index).is_none());
            let Some(later) = later.upgrade() else { return };
            let mut later = later.locked();
            wanted.retain(|it| later.wants(it.sample));
            wanted.sort_by_key(|it| it.sample.source);
            for wanted in wanted.chunk_by(|a, b| a.sample.source == b.sample.source) {
                let fetcher = &sources[wanted[0].sample.source];
                let reads = fetcher.start_reads(&indices(wanted), window.as_ref());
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

/// Holds three reports at most for each sample in the window.
#[derive(Default)]
struct Inbox {
    reports: Mutex<Vec<(PartId, Update<Lookups>)>>,
    waker: AtomicWaker,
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
        let inbox = inbox.clone();
        let send = move |report| Self::send(&inbox, [(id, report)]);
        let pending = match read {
            Ok(pending) => pending,
            Err(error) => return send(Update::Arrived(Duration::ZERO, 0, Err(error))),
        };
        send(Update::Missed(pending.clone()));
        pending.watch(move |event| {
            send(match event {
                ReadEvent::Started(at, shared) => Update::Started(at, shared),
                ReadEvent::Ended(at, Ok(bytes)) => arrived(at, bytes, false),
                ReadEvent::Ended(at, Err(error)) if error.kind() == ErrorKind::Timeout => {
                    Update::TimedOut(at, error)
                }
                ReadEvent::Ended(at, Err(error)) => Update::Arrived(at, 0, Err(error)),
            })
        });
    }
}

/// Misses that are started together, when the last lookup that shares this is done.
struct Misses {
    fetcher: Arc<Fetcher>,
    inbox: Weak<Inbox>,
    found: Mutex<Vec<Wanted<PartId>>>,
    window: Option<Arc<Quota>>,
    awaited: bool,
    carried: Option<CarriedReads>,
    consumer: Consumer,
}

impl Drop for Misses {
    fn drop(&mut self) {
        let wanted = self.found.locked();
        if wanted.is_empty() || self.inbox.strong_count() == 0 {
            return;
        }
        let reads = self.fetcher.start_reads(&indices(&wanted), self.window.as_ref());
        for (nth, wanted) in wanted.iter().enumerate() {
            let read = reads.as_ref().map(|reads| reads[nth].0.clone()).map_err(Error::clone);
            read.iter().filter(|_| self.awaited).for_each(PendingRead::mark_awaited);
            Inbox::follow(&self.inbox, wanted.id, read);
        }
    }
}

impl Misses {
    /// Looks a run of the window's samples up on this thread, and adds those that are missing.
    fn look_up(&self, run: &[Wanted<PartId>]) {
        let Self { fetcher, inbox, found, .. } = self;
        let mut local = Vec::with_capacity(run.len());
        let to_read = run.iter().filter(|_| self.consumer == Consumer::Batches);
        let mut hits =
            fetcher.hits(&to_read.map(|it| it.sample.index).collect::<Vec<_>>()).into_iter();
        for wanted in run {
            let hit = hits.next().flatten();
            if inbox.strong_count() == 0 {
                return;
            }
            let carried = self.carried.as_ref().and_then(|it| it.locked().take(wanted.sample));
            // What was fetched for this epoch is no hit, however early that was. It may be
            // fetched while it is looked up.
            let is_ours = || matches!(&carried, Some((pending, true)) if pending.marks().fetched);
            let report = if is_ours() { None } else { self.local(wanted.sample.index, hit) };
            match (report.filter(|_| !is_ours()), carried) {
                (Some(report), _) => local.push((wanted.id, report)),
                (None, Some((pending, _))) => Inbox::follow(inbox, wanted.id, Ok(pending)),
                (None, None) => found.locked().push(*wanted),
            }
        }
        Inbox::send(inbox, local);
    }

    fn local(&self, index: u64, hit: Option<Hit<'_>>) -> Option<Update<Lookups>> {
        let (fetcher, at) = (&self.fetcher, Duration::ZERO);
        let left_on_disk = |size| Update::Arrived(at, size, Ok(Found { bytes: None, hit: true }));
        let in_memory = || fetcher.in_memory(index).map(|bytes| arrived(at, bytes, false));
        match self.consumer {
            Consumer::Batches => hit
                .and_then(|hit| hit.read())
                .map(|bytes| arrived(at, bytes, true))
                .or_else(in_memory),
            Consumer::Sampler => fetcher.resident(index).map(left_on_disk).or_else(in_memory),
            Consumer::Cache => fetcher.resident(index).map(left_on_disk),
        }
    }
}

fn in_background(pause: Duration, work: impl FnOnce() + Send + 'static) {
    // The prefetcher has made sure of it.
    let Ok(runtime) = runtime() else { return };
    if pause.is_zero() {
        runtime.spawn_blocking(work);
    } else {
        runtime.spawn(async move {
            tokio::time::sleep(pause).await;
            tokio::task::spawn_blocking(work);
        });
    }
}

fn arrived(at: Duration, bytes: Bytes, hit: bool) -> Update<Lookups> {
    Update::Arrived(at, bytes.len() as u64, Ok(Found { bytes: Some(bytes), hit }))
}

fn indices<For>(wanted: &[Wanted<For>]) -> Vec<(u64, Duration)> {
    wanted.iter().map(|it| (it.sample.index, it.needed_at)).collect()
}
