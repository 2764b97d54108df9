//! One read of a store for one or more samples, from its turn in the queue to the cache.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;

use super::{
    Fetcher, PendingRead,
    in_flight::Waiters,
    pending::{Marks, OnFetch},
    revalidate::Checked,
    through_group::{GroupRead, Received, Via},
};
use crate::{
    Error, ErrorKind, Request, Result,
    disk::{LeadArea, Stored},
    format::{
        stored::{manifest::Entry, shard_map::Extent},
        stub,
    },
    policy::{
        claim::ClaimWait,
        eviction::Purpose,
        request::{
            group::Cut,
            latency::at_rate,
            limiter::{DUE, Lane},
            merging::{Span, SpanKind},
        },
    },
    source::ReadReservation,
    store::{URGENT, limiter::Permit},
    sys::{self, Claim, Lock, Quota, may_block},
};

/// A sample is normally on disk by the time that it is handed out, but not if that takes longer.
const WRITE_GRACE: Duration = Duration::from_millis(50);
/// How long another process's claim is honoured, besides the time that the bytes take at `SLOW_RATE`.
const PATIENCE: Duration = Duration::from_secs(3);
/// Bytes a second that any working read, or decoder, exceeds.
const SLOW_RATE: f64 = 10e6;

/// What a read brought: samples by their index, and the version that the store named.
#[derive(Default)]
struct Arrival {
    rows: Vec<(u64, Result<Bytes>)>,
    version: String,
    from_group: bool,
    /// When the store was asked for a key list's file.
    checked_at: Option<u64>,
    /// It is the copy on the disk, which was only checked.
    cached: bool,
    /// Held until its bytes are counted as arrived.
    allowance: Option<Arc<ReadReservation>>,
}

/// Whom reads are started for.
#[derive(Clone, Default)]
pub(crate) struct Asker {
    /// Counts what arrives for a loader whose samples' sizes are unknown.
    pub window: Option<Arc<Quota>>,
    /// Takes what the cache has no room to keep.
    pub lead: Option<Weak<LeadArea>>,
    pub(super) on_fetch: Option<OnFetch>,
    /// It is there to fill the cache, so its writes wait for a slow disk and are never dropped.
    pub fills_cache: bool,
    pub is_a_loader: bool,
    /// Its misses bring no neighbours along, whatever other loaders' do.
    pub is_ungathered: bool,
}

/// Dropping this takes it and its pending reads off the lists.
pub(super) struct ReadTask {
    pub fetcher: Arc<Fetcher>,
    pub waiters: Arc<Waiters>,
    pub span: Span,
    /// The first sample of each block that it decodes, or of the neighbours that it gathers.
    pub joinable: Vec<u64>,
    pub needed_at: Duration,
    pub asker: Asker,
    /// Its decoder is in a write to the disk.
    pub is_writing: AtomicBool,
}

impl ReadTask {
    /// Before it runs: takes on a sample whose own `span` it has absorbed.
    pub fn add(&mut self, index: u64, span: &Span, needed_at: Duration) -> PendingRead {
        let first = span.samples.start;
        let is_open = span.is_gathered || matches!(span.kind, SpanKind::Blocks { .. });
        if is_open && self.joinable.last() != Some(&first) {
            self.joinable.push(first);
        }
        self.needed_at = self.needed_at.min(needed_at);
        let pending = PendingRead::new(self.waiters.hurry.clone(), self.waiters.watch.clone());
        self.waiters.list.locked().waiting.insert(index, Arc::downgrade(&pending.0));
        pending
    }

    pub fn enqueue(&self, needed_at: Duration) -> Permit {
        let (limiter, bytes) = match &self.span.kind {
            SpanKind::Blocks { .. } => (&self.fetcher.decoders, 0),
            kind => (&self.fetcher.store.limiter, kind.stored_bytes().unwrap_or(0)),
        };
        let mut permit = limiter.permit(Lane::Read, needed_at, bytes);
        permit.watch = Some(self.waiters.watch.clone());
        permit.id.is_for_a_loader = self.asker.is_a_loader;
        permit
    }

    pub async fn run(mut self, mut permit: Permit) {
        let (asked, hurry) = (sys::now(), &*self.waiters.hurry);
        permit.granted_or_hurried(hurry).await;
        // A key list has no sizes, so its windows are filled by guesswork. Reads ahead pause while
        // more has really arrived than there is room for.
        while self.span.kind == SpanKind::File(None)
            && !permit.is_urgent()
            && !self.quota().has_room(0)
        {
            drop(permit);
            permit = self.enqueue(tokio::select! {
                _ = Box::pin(self.quota().take(0)) => self.needed_at,
                () = hurry.notified() => URGENT,
            });
            permit.granted_or_hurried(hurry).await;
        }
        if let Some(error) = self.fetcher.missing.lately(self.span.object, asked, self.needed_at) {
            return self.fail_below(u64::MAX, &error);
        }
        if self.span.is_gathered && !self.fetcher.gathers() {
            self.narrow();
        }
        // A whole window waits its turn, and must not take a read's memory for each sample.
        Box::pin(self.read_and_deliver(permit)).await;
    }

    /// Leaves out the neighbours before and after those that are waited for.
    fn narrow(&mut self) {
        let mut list = self.waiters.list.locked();
        let ends = list.waiting.keys().next().zip(list.waiting.keys().next_back());
        if let Some(span) = ends.and_then(|(&first, &last)| self.fetcher.span_of(first..last + 1)) {
            (list.next, list.end) = (span.samples.start, Some(span.samples.end));
            self.span = span;
        }
    }

    fn quota(&self) -> &Arc<Quota> {
        self.asker.window.as_ref().unwrap_or(&self.fetcher.unsized_reads)
    }

    async fn read_and_deliver(self, permit: Permit) {
        let (kind, grace) = (&self.span.kind, decoding(&self.span.kind));
        let shared = kind.stored_bytes().filter(|_| !matches!(kind, SpanKind::File(_)));
        self.waiters.list.locked().started = Some((grace, shared));
        for (_, pending) in self.waiting_reads() {
            pending.start(sys::now() + grace, shared);
        }
        match self.claim_and_read(&permit).await {
            Err(error) => self.fail_anew(&error),
            Ok(None) => {}
            Ok(Some((_, claim))) if matches!(self.span.kind, SpanKind::Blocks { .. }) => {
                self.decode_apart(permit, claim)
            }
            Ok(Some((arrival, _claim))) if arrival.cached => self.deliver_cached(arrival),
            Ok(Some((arrival, claim))) => self.store_and_deliver(arrival, permit, claim).await,
        }
    }

    /// `None` if another process, or an earlier task, has brought all that was wanted.
    async fn claim_and_read(&self, permit: &Permit) -> Result<Option<(Arrival, Option<Claim>)>> {
        let kind = &self.span.kind;
        let patience = PATIENCE.min(self.fetcher.store.limits.patience / 4)
            + at_rate(kind.stored_bytes().unwrap_or(0), SLOW_RATE)
            + decoding(kind);
        let (wait, mut read) =
            (ClaimWait::<()>::new(patience, sys::now()), std::pin::pin!(self.read(permit)));
        loop {
            let (view, samples) = (self.fetcher.disk.view().ok(), &self.span.samples);
            if permit.is_urgent() || self.needed_at <= sys::now() + DUE {
                view.iter().for_each(|view| view.tell_of_reads());
            }
            let claim = view.map(|view| view.claim(samples.clone()));
            let is_done = match view.is_some_and(|view| view.may_hold(samples.clone())) {
                true => self.deliver_from_disk().await,
                false => self.deliver_from_memory(),
            };
            if is_done {
                return Ok(None);
            }
            if !matches!(claim, Some(None)) {
                // A disk that was stalled may have what a store that is down cannot give.
                let disk = &self.fetcher.disk;
                tokio::select! {
                    arrival = &mut read => return Ok(Some((arrival?, claim.flatten()))),
                    () = disk.recovered(), if disk.is_stalled() => continue,
                }
            }
            // By then the holder may be stopped, so our own read races it.
            let now = sys::now();
            tokio::select! {
                arrival = &mut read, if wait.is_over(now) => return Ok(Some((arrival?, None))),
                () = tokio::time::sleep(wait.pause(now)) => {}
            }
        }
    }

    /// Says whether that leaves nobody waiting. Nobody can join after that.
    fn deliver_from_memory(&self) -> bool {
        for (index, _) in self.waiting_reads() {
            if let Some(bytes) = self.fetcher.in_memory(index) {
                self.deliver(index, Ok(bytes), Stored::NoRoom, sys::now());
            }
        }
        self.close_if_empty()
    }

    /// The same, and first what is on the disk.
    async fn deliver_from_disk(&self) -> bool {
        let indices: Vec<u64> = self.waiting_reads().into_iter().map(|(index, _)| index).collect();
        for (&index, bytes) in
            indices.iter().zip(self.fetcher.read_from_disk(indices.clone()).await)
        {
            bytes
                .into_iter()
                .for_each(|bytes| self.deliver(index, Ok(bytes), Stored::Kept, sys::now()));
        }
        self.deliver_from_memory()
    }

    fn deliver_cached(&self, arrival: Arrival) {
        for (index, payload) in arrival.rows {
            payload.iter().for_each(|bytes| self.fetcher.saw(index, bytes.len() as u64));
            waiter(&self.waiters, index).inspect(|it| it.mark(|marks| marks.cached = true));
            self.deliver(index, payload, Stored::Kept, sys::now());
        }
    }

    async fn read(&self, permit: &Permit) -> Result<Arrival> {
        let mut via = Via::Group;
        loop {
            let arrival = self.read_via(permit, via).await?;
            let key = self.fetcher.spot(self.span.samples.start)?.entry.key;
            let sound = arrival.rows.iter().all(|(_, payload)| payload.is_ok());
            if sound || via == Via::StoreAlone || !self.fetcher.store.doubt(key) {
                return Ok(arrival);
            }
            via = Via::StoreAlone;
        }
    }

    async fn read_whole(
        &self,
        permit: &Permit,
        entry: &Entry<'_>,
        grouping: &GroupRead,
    ) -> Result<Arrival> {
        let (fetcher, index) = (&self.fetcher, self.span.samples.start);
        // A caller who waits holds the bytes anyway, and a loader has a window of its own.
        let is_bounded =
            entry.size.is_none() && self.needed_at != URGENT && self.asker.window.is_none();
        let allowance = is_bounded.then(|| ReadReservation::of(self.quota()));
        let mut request = Request::of(entry);
        request.allowance = allowance.clone();
        let checked = match &fetcher.primary {
            Some(primary) => {
                Box::pin(fetcher.check(primary, permit, index, &request, grouping)).await?
            }
            None => None,
        };
        let (Received { content, from_group }, checked_at) = match checked {
            Some(Checked::Cached(bytes)) => {
                let rows = vec![(index, Ok(bytes))];
                return Ok(Arrival { rows, cached: true, ..Arrival::default() });
            }
            Some(Checked::Read(received, checked_at)) => (received, Some(checked_at)),
            None => {
                (fetcher.store.read_grouped(permit, &request, entry.size, grouping).await?, None)
            }
        };
        // With the format named, files are served as they are.
        if fetcher.manifest.about().detected {
            stub::check(&content.bytes).map_err(|error| fetcher.store.about(entry.key, &error))?;
        }
        let (rows, version) = (vec![(index, Ok(content.bytes))], content.version);
        Ok(Arrival { rows, version, from_group, checked_at, cached: false, allowance })
    }

    async fn read_via(&self, permit: &Permit, via: Via) -> Result<Arrival> {
        let (fetcher, first) = (&self.fetcher, self.span.samples.start);
        let spot = fetcher.spot(first)?;
        let mut request = Request::of(&spot.entry);
        let grouping =
            |cut| GroupRead { hurry: Some(self.waiters.hurry.clone()), ..GroupRead::new(cut, via) };
        let (range, map) = match (&self.span.kind, spot.map) {
            (SpanKind::File(_), _) => {
                return self.read_whole(permit, &spot.entry, &grouping(Cut::Whole)).await;
            }
            (SpanKind::Bytes(range), Some(map)) => (range, map),
            // Blocks are read as their decoder asks.
            _ => return Ok(Arrival::default()),
        };
        request.range = Some(range.clone());
        let rows = || {
            let bytes_of = |index: u64| match map.extent(spot.row + (index - first)) {
                Some(Extent::Bytes { range, .. }) => Some(range),
                _ => None,
            };
            self.span.samples.clone().filter_map(bytes_of).collect()
        };
        let cut = match (&fetcher.store.group, spot.entry.size) {
            (Some(_), Some(size)) if map.overlaps() && self.span.samples.end > first + 1 => {
                Cut::Pages(size)
            }
            (Some(_), Some(size)) => Cut::of_rows(size, map.rows, rows),
            _ => Cut::Whole,
        };
        let size = Some(range.end - range.start);
        let Received { content, from_group } =
            fetcher.store.read_grouped(permit, &request, size, &grouping(cut)).await?;
        let bytes = content.bytes;
        let decoder = fetcher.decoder(&spot)?;
        let unpack = |index: u64| {
            let row = spot.row + (index - first);
            let Some(Extent::Bytes { range: own, check }) = map.extent(row) else {
                return Err(fetcher.no_sample(index));
            };
            let inside = range.start <= own.start && own.end <= range.end;
            let raw = inside.then(|| {
                bytes.slice((own.start - range.start) as usize..(own.end - range.start) as usize)
            });
            let payload =
                decoder.unpack(row, own.start, raw.ok_or_else(|| fetcher.no_sample(index))?, check);
            // A slice would keep the whole read in memory for as long as any of its samples.
            let apart = |payload: Bytes| match own != *range
                && bytes.as_ptr_range().contains(&payload.as_ptr())
            {
                true => Bytes::copy_from_slice(&payload),
                false => payload,
            };
            payload.map(apart).map_err(|error| fetcher.store.about(spot.entry.key, &error))
        };
        Ok(Arrival {
            rows: self.span.samples.clone().map(|index| (index, unpack(index))).collect(),
            from_group,
            ..Arrival::default()
        })
    }

    /// The permit bounds the bytes that wait for the disk, and the claim is what other processes
    /// wait on.
    async fn store_and_deliver(self, arrival: Arrival, permit: Permit, claim: Option<Claim>) {
        let (at, waiters, rows) = (sys::now(), self.waiters.clone(), arrival.rows.clone());
        let mut memory = None;
        if let (SpanKind::File(None), [(index, Ok(bytes))]) = (&self.span.kind, &rows[..]) {
            self.fetcher.saw(*index, bytes.len() as u64);
            memory = Some(self.quota().force(bytes.len() as u64));
            // Only a window counts beyond the write. Reads wait for the other quota with their
            // permits in hand, so it must not depend on when a consumer takes its samples.
            if let (Some(_), Some(pending)) = (&self.asker.window, waiter(&waiters, *index)) {
                _ = memory.take().map(|memory| pending.0.memory.set(memory));
            }
        }
        drop(arrival.allowance);
        // Until the cache has a sample, whoever asks for it must find its pending read.
        let held = (claim, memory, self.waiting_reads());
        let writing = self.fetcher.writing.clone().read_owned().await;
        let (from_group, fetcher, must_wait) =
            (arrival.from_group, self.fetcher.clone(), self.asker.fills_cache);
        // The group answers faster than a disk takes a write, which a caller need not wait for.
        let at_once = from_group && self.needed_at == URGENT;
        let hand_out = || {
            for (index, payload) in rows.iter().filter(|(_, payload)| payload.is_ok()) {
                if let Some(pending) = waiter(&waiters, *index) {
                    if from_group {
                        pending.mark_from_group();
                    }
                    pending.end(at, payload.clone(), None);
                }
            }
        };
        let write = move || {
            for (index, payload) in arrival.rows {
                match payload {
                    Ok(bytes) => {
                        let stored = self.keep(index, &arrival.version, &bytes, from_group);
                        if let (Stored::Kept, Some(checked_at)) = (&stored, arrival.checked_at) {
                            self.fetcher.confirm(index, checked_at);
                        }
                        self.pass(index, bytes, stored, at);
                    }
                    Err(error) => self.fail_below(index + 1, &error),
                }
            }
            drop((held, self, writing));
        };
        let mut written = std::pin::pin!(fetcher.disk.write(must_wait, write));
        if at_once || tokio::time::timeout(WRITE_GRACE, &mut written).await.is_err() {
            hand_out();
            // A slow disk does not hold the next reads up, as long as little is waiting for it.
            let size = rows.iter().flat_map(|(_, payload)| payload).map(|it| it.len() as u64).sum();
            let _waiting = fetcher.unwritten.try_take(size).ok_or(permit);
            written.await;
        }
    }

    /// Offers a sample to the cache, for what its pending read asks if it has one.
    pub(super) fn keep(
        &self,
        index: u64,
        version: &str,
        bytes: &Bytes,
        from_group: bool,
    ) -> Stored {
        let (fetcher, pending) = (&self.fetcher, waiter(&self.waiters, index));
        let refusal = fetcher.disk.write_refusal().filter(|_| !self.asker.fills_cache);
        if pending.is_none() && refusal.is_none() && fetcher.resident(index).is_some() {
            return Stored::Kept;
        }
        if pending.is_none() && fetcher.shares.is_foreign(index) {
            return Stored::NoRoom;
        }
        let Marks { late, awaited, .. } =
            pending.as_ref().map(PendingRead::marks).unwrap_or_default();
        let purposes: &[Purpose] = match (late, awaited) {
            (false, false) => &[Purpose::Sample],
            (false, true) => &[Purpose::Sample, Purpose::Window],
            (true, false) => &[Purpose::Late, Purpose::Sample],
            (true, true) => &[Purpose::Late, Purpose::Sample, Purpose::Window],
        };
        pending.iter().for_each(|pending| pending.mark_fetched(index));
        if from_group {
            pending.iter().for_each(PendingRead::mark_from_group);
            fetcher.group_hits.fetch_add(1, Ordering::Relaxed);
        } else {
            fetcher.fetched.fetch_add(1, Ordering::Relaxed);
        }
        let stored =
            refusal.map_or_else(|| fetcher.keep(index, version, bytes, purposes), Stored::Failed);
        if awaited && !matches!(stored, Stored::Kept) {
            fetcher.memory.locked().put(index, bytes.clone());
        }
        stored
    }

    /// Goes past a sample, and hands it to its pending read if it has one. It must have been put wherever
    /// it goes by now, since whoever is too late to join looks for it there.
    pub(super) fn pass(&self, index: u64, bytes: Bytes, stored: Stored, at: Duration) {
        self.waiters.list.locked().next = index + 1;
        self.deliver(index, Ok(bytes), stored, at);
    }

    fn deliver(&self, index: u64, result: Result<Bytes>, mut stored: Stored, at: Duration) {
        let wanted = || waiter(&self.waiters, index).filter(|it| !it.marks().is_passed);
        let lead = || wanted()?.0.lead.get()?.upgrade();
        if let (Stored::NoRoom, Ok(bytes)) = (&stored, &result)
            && let Some(area) = lead()
        {
            stored = may_block(|| self.fetcher.keep_for_lead(&area, index, bytes));
        }
        let Some(state) = self.waiters.list.locked().waiting.remove(&index) else { return };
        // First, so that whoever hears of an error and asks again gets a new pending read.
        self.unlist(index, &state);
        let Some(pending) = state.upgrade().map(PendingRead) else { return };
        let result = result.map_err(|error| self.naming(index, error));
        let marks = pending.end(at, result.clone(), Some(stored));
        if let (true, Ok(bytes)) = (marks.for_other_process, result) {
            may_block(|| self.fetcher.hand_over(index, &bytes));
        }
    }

    /// What is wrong with a shard does not yet say which sample was asked for.
    fn naming(&self, index: u64, error: Error) -> Error {
        match self.fetcher.manifest.spot(index) {
            Some(spot) if spot.map.is_some() && error.kind() == ErrorKind::Corrupt => {
                Error::corrupt(format_args!("cannot decode {}: {error}", spot.key()))
            }
            _ => error,
        }
    }

    /// Ends the pending reads of all samples below `end` with an error.
    pub(super) fn fail_below(&self, end: u64, error: &Error) {
        let waiting: Vec<u64> = {
            let mut list = self.waiters.list.locked();
            list.next = end;
            list.waiting.range(..end).map(|(&index, _)| index).collect()
        };
        waiting
            .into_iter()
            .for_each(|index| self.deliver(index, Err(error.clone()), Stored::NoRoom, sys::now()));
    }

    /// The same for an error that was met on this task.
    pub(super) fn fail_anew(&self, error: &Error) {
        if error.is_absent() && !matches!(self.span.kind, SpanKind::File(_)) {
            self.fetcher.missing.note(self.span.object, sys::now(), error);
        }
        self.fail_below(u64::MAX, error);
    }

    pub(super) fn close_if_empty(&self) -> bool {
        let mut list = self.waiters.list.locked();
        let empty = list.waiting.values().rev().all(|state| state.strong_count() == 0);
        if empty {
            list.next = u64::MAX;
        }
        empty
    }

    pub fn waiting_reads(&self) -> Vec<(u64, PendingRead)> {
        let list = self.waiters.list.locked();
        list.waiting
            .iter()
            .filter_map(|(&index, state)| Some((index, PendingRead(state.upgrade()?))))
            .collect()
    }

    fn unlist(&self, index: u64, state: &Weak<super::pending::State>) {
        let reads = &mut self.fetcher.in_flight.locked().reads;
        if reads.get(&index).is_some_and(|listed| listed.ptr_eq(state)) {
            reads.remove(&index);
        }
    }
}

impl Drop for ReadTask {
    fn drop(&mut self) {
        // Whoever still waits, after a panic or the dataset's end, must not wait for ever.
        if !self.close_if_empty() || !self.waiters.list.locked().waiting.is_empty() {
            let why = format!("a read of {} was given up", self.fetcher.store.name());
            self.fail_below(u64::MAX, &Error::new(ErrorKind::Io, why));
        }
        let open = &mut self.fetcher.in_flight.locked().open;
        for first in &self.joinable {
            let all = open.entry(*first).or_default();
            all.retain(|waiters| !Arc::ptr_eq(waiters, &self.waiters));
            if all.is_empty() {
                open.remove(first);
            }
        }
    }
}

fn waiter(waiters: &Waiters, index: u64) -> Option<PendingRead> {
    waiters.list.locked().waiting.get(&index)?.upgrade().map(PendingRead)
}

/// The store's latencies say nothing of decoding, so that time is not held against it.
fn decoding(kind: &SpanKind) -> Duration {
    at_rate(if let SpanKind::Blocks { decoded, .. } = kind { *decoded } else { 0 }, SLOW_RATE)
}
