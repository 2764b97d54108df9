//! One read of a store for one or more samples, from its turn in the queue to the cache.

use std::{
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use bytes::Bytes;

use super::{
    Disk, Fetcher, Flight, News,
    coalesce::Cabin,
    pending::Marks,
    revalidate::File,
    through_group::{Brought, Sharing, Via},
};
use crate::{
    Error, ErrorKind, Request, Result,
    disk::{Claim, Stored},
    format::{
        stored::{manifest::Entry, shard_map::Extent},
        stub,
    },
    policy::{
        eviction::Purpose,
        request::{
            group::Cut,
            merging::{Leg, What},
        },
    },
    source::Allowance,
    store::{URGENT, is_absent, limiter::Ticket},
    sys::Lock,
};

/// A sample is normally on disk by the time that it is handed out, but not if that takes longer.
const WRITE_GRACE: Duration = Duration::from_millis(50);
/// How long another process's claim is honoured, besides the time that the bytes take at `SLOW_RATE`.
const LEASE: Duration = Duration::from_secs(3);
/// Bytes a second that any working read, or decoder, exceeds.
const SLOW_RATE: f64 = 10e6;
const MAX_POLL: Duration = Duration::from_millis(20);

/// What a read brought: samples by their index, and the version that the store named.
#[derive(Default)]
struct Cargo {
    rows: Vec<(u64, Result<Bytes>)>,
    version: String,
    from_group: bool,
    /// When the store was asked for a key list's file.
    checked_at: Option<u64>,
    /// It is the copy on the disk, which was only checked.
    cached: bool,
    /// Held until the cache has the sample.
    allowance: Option<Arc<Allowance>>,
}

/// Dropping this takes it and its flights off the lists.
pub(super) struct Journey {
    pub fetcher: Arc<Fetcher>,
    pub cabin: Arc<Cabin>,
    pub leg: Leg,
    /// The first sample of each block that it decodes.
    pub blocks: Vec<u64>,
    pub priority: u64,
}

impl Journey {
    pub async fn run(self, mut ticket: Ticket) {
        let asked = self.now();
        ticket.wait(&self.cabin.hurry).await;
        if let Some(error) = self.fetcher.gone.lately(self.leg.object, asked, self.priority) {
            return self.fail(&error);
        }
        // A whole window waits its turn, and must not take a read's memory for each sample.
        Box::pin(self.travel(ticket)).await;
    }

    async fn travel(self, mut ticket: Ticket) {
        let (grace, shared) = match &self.leg.what {
            What::File(_) => (Duration::ZERO, None),
            What::Bytes(range) => (Duration::ZERO, Some(range.end - range.start)),
            // The store's latencies say nothing of decoding, so that time is not held against it.
            What::Blocks { stored, decoded } => (at_slow_rate(*decoded), Some(*stored)),
        };
        self.cabin.seats.locked().started = Some((grace, shared));
        for (_, flight) in self.aboard() {
            flight.tell(News::Started(self.now() + grace, shared), None);
        }
        match self.claim_and_read(&mut ticket).await {
            Err(error) => self.fail_anew(&error),
            Ok(None) => {}
            Ok(Some((_, claim))) if !self.blocks.is_empty() => self.decode_apart(ticket, claim),
            Ok(Some((cargo, _claim))) if cargo.cached => self.land_cached(cargo),
            Ok(Some((cargo, claim))) => self.unload(cargo, (ticket, claim)).await,
        }
    }

    /// `None` if another process, or an earlier journey, has brought all that was wanted.
    async fn claim_and_read(&self, ticket: &mut Ticket) -> Result<Option<(Cargo, Option<Claim>)>> {
        let lease = LEASE
            + at_slow_rate(match &self.leg.what {
                What::File(size) => size.unwrap_or(0),
                What::Bytes(range) => range.end - range.start,
                What::Blocks { stored, decoded } => stored.saturating_add(*decoded),
            });
        let (began, mut read) = (self.now(), std::pin::pin!(self.read(ticket)));
        loop {
            let claim =
                self.fetcher.disk.view().ok().map(|view| view.claim(self.leg.samples.clone()));
            if self.land_what_is_local() {
                return Ok(None);
            }
            if !matches!(claim, Some(None)) {
                return Ok(Some((read.await?, claim.flatten())));
            }
            // Past the lease the holder may be stopped, so our own read races it.
            let waited = self.now() - began;
            tokio::select! {
                cargo = &mut read, if waited >= lease => return Ok(Some((cargo?, None))),
                () = tokio::time::sleep((waited / 8).min(MAX_POLL)) => {}
            }
        }
    }

    /// Says whether that leaves nobody waiting. Nobody can board after that.
    fn land_what_is_local(&self) -> bool {
        for (index, _) in self.aboard() {
            if let Some(bytes) = self.fetcher.local(index) {
                let stored = if self.fetcher.resident(index).is_some() {
                    Stored::Kept
                } else {
                    Stored::NoRoom
                };
                self.land(index, Ok(bytes), stored, self.now());
            }
        }
        self.close_if_empty()
    }

    fn land_cached(&self, cargo: Cargo) {
        for (index, payload) in cargo.rows {
            payload.iter().for_each(|bytes| self.fetcher.saw(index, bytes.len() as u64));
            seat(&self.cabin, index).iter().for_each(Flight::mark_cached);
            self.land(index, payload, Stored::Kept, self.now());
        }
    }

    async fn read(&self, ticket: &mut Ticket) -> Result<Cargo> {
        let mut via = Via::Group;
        loop {
            let cargo = self.read_via(ticket, via).await?;
            let key = self.fetcher.spot(self.leg.samples.start)?.entry.key;
            let sound = cargo.rows.iter().all(|(_, payload)| payload.is_ok());
            if sound || via == Via::StoreAlone || !self.fetcher.store.doubt(key) {
                return Ok(cargo);
            }
            via = Via::StoreAlone;
        }
    }

    async fn read_whole(
        &self,
        ticket: &mut Ticket,
        entry: &Entry<'_>,
        sharing: &Sharing,
    ) -> Result<Cargo> {
        let (fetcher, index) = (&self.fetcher, self.leg.samples.start);
        // A caller who waits holds the bytes anyway, and a loader has a window of its own.
        let is_bounded =
            entry.size.is_none() && self.priority != URGENT && !fetcher.store.feeds_a_loader();
        let allowance = is_bounded.then(|| fetcher.unsized_reads.allowance());
        let (Brought { content, from_group }, checked_at) =
            match fetcher.read_file(ticket, index, sharing, allowance.clone()).await? {
                File::Cached(bytes) => {
                    return Ok(Cargo {
                        rows: vec![(index, Ok(bytes))],
                        cached: true,
                        ..Cargo::default()
                    });
                }
                File::Read(brought, checked_at) => (brought, checked_at),
            };
        // With the format named, files are served as they are.
        if fetcher.manifest.about().detected {
            stub::check(&content.bytes).map_err(|error| fetcher.store.about(entry.key, &error))?;
        }
        let (rows, version) = (vec![(index, Ok(content.bytes))], content.version);
        Ok(Cargo { rows, version, from_group, checked_at, cached: false, allowance })
    }

    async fn read_via(&self, ticket: &mut Ticket, via: Via) -> Result<Cargo> {
        let (fetcher, first) = (&self.fetcher, self.leg.samples.start);
        let spot = fetcher.spot(first)?;
        let mut request = Request::of(&spot.entry);
        let sharing =
            |cut| Sharing { hurry: Some(self.cabin.hurry.clone()), ..Sharing::new(cut, via) };
        let (range, map) = match (&self.leg.what, spot.map) {
            (What::File(_), _) => {
                return self.read_whole(ticket, &spot.entry, &sharing(Cut::Whole)).await;
            }
            (What::Bytes(range), Some(map)) => (range, map),
            // Blocks are read as their decoder asks.
            _ => return Ok(Cargo::default()),
        };
        request.range = Some(range.clone());
        let rows = || {
            let bytes_of = |index: u64| match map.extent(spot.row + (index - first)) {
                Some(Extent::Bytes { range, .. }) => Some(range),
                _ => None,
            };
            self.leg.samples.clone().filter_map(bytes_of).collect()
        };
        let cut = match (&fetcher.store.group, spot.entry.size) {
            (Some(_), Some(size)) => Cut::of_rows(size, map.rows, rows),
            _ => Cut::Whole,
        };
        let size = Some(range.end - range.start);
        let Brought { content, from_group } =
            fetcher.store.read_grouped(ticket, &request, size, &sharing(cut)).await?;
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
        Ok(Cargo {
            rows: self.leg.samples.clone().map(|index| (index, unpack(index))).collect(),
            from_group,
            ..Cargo::default()
        })
    }

    /// `held` is let go of after the write: the ticket bounds the bytes that wait for the disk, and
    /// the claim is what other processes wait on.
    async fn unload(self, cargo: Cargo, held: (Ticket, Option<Claim>)) {
        let (at, cabin, rows) = (self.now(), self.cabin.clone(), cargo.rows.clone());
        if let (What::File(None), [(index, Ok(bytes))]) = (&self.leg.what, &rows[..]) {
            self.fetcher.saw(*index, bytes.len() as u64);
            seat(&cabin, *index)
                .map(|flight| flight.0.weight.set(self.fetcher.store.hold(bytes.len() as u64)));
        }
        // Until the cache has a sample, whoever asks for it must find its flight.
        let held = (held, self.aboard());
        let writing = self.fetcher.writing.clone().read_owned().await;
        let (from_group, diskless) = (cargo.from_group, matches!(self.fetcher.disk, Disk::None(_)));
        // The group answers faster than a disk takes a write, which a caller need not wait for.
        let at_once = from_group && self.priority == URGENT;
        let hand_out = || {
            for (index, payload) in rows.iter().filter(|(_, payload)| payload.is_ok()) {
                if let Some(flight) = seat(&cabin, *index) {
                    if from_group {
                        flight.mark_from_group();
                    }
                    flight.tell(News::Ended(at, payload.clone()), None);
                }
            }
        };
        let write = move || {
            for (index, payload) in cargo.rows {
                match payload {
                    Ok(bytes) => {
                        let stored = self.keep(index, &cargo.version, &bytes, from_group);
                        if let (Stored::Kept, Some(checked_at)) = (&stored, cargo.checked_at) {
                            self.fetcher.confirm(index, checked_at);
                        }
                        self.pass(index, bytes, stored, at);
                    }
                    Err(error) => self.land(index, Err(error), Stored::NoRoom, at),
                }
            }
            drop((held, cargo.allowance, self, writing));
        };
        if diskless {
            write();
        } else if at_once {
            hand_out();
            tokio::task::spawn_blocking(write);
        } else if tokio::time::timeout(WRITE_GRACE, tokio::task::spawn_blocking(write))
            .await
            .is_err()
        {
            hand_out();
        }
    }

    /// Offers a sample to the cache, for what its flight asks if it has one.
    pub(super) fn keep(
        &self,
        index: u64,
        version: &str,
        bytes: &Bytes,
        from_group: bool,
    ) -> Stored {
        let (fetcher, flight) = (&self.fetcher, seat(&self.cabin, index));
        if flight.is_none() && fetcher.resident(index).is_some() {
            return Stored::Kept;
        }
        if flight.is_none() && fetcher.is_guest(index) {
            return Stored::NoRoom;
        }
        let Marks { late, awaited, .. } = flight.as_ref().map(Flight::marks).unwrap_or_default();
        let purposes: &[Purpose] = match (late, awaited) {
            (false, false) => &[Purpose::Sample],
            (false, true) => &[Purpose::Sample, Purpose::Window],
            (true, false) => &[Purpose::Late, Purpose::Sample],
            (true, true) => &[Purpose::Late, Purpose::Sample, Purpose::Window],
        };
        flight.iter().for_each(Flight::mark_fetched);
        if from_group {
            flight.iter().for_each(Flight::mark_from_group);
            fetcher.group_hits.fetch_add(1, Ordering::Relaxed);
        } else {
            fetcher.fetched.fetch_add(1, Ordering::Relaxed);
        }
        let stored = fetcher.keep(index, version, bytes, purposes);
        if awaited && !matches!(stored, Stored::Kept) {
            fetcher.shelf.locked().put(index, bytes.clone());
        }
        stored
    }

    /// Goes past a sample, and hands it to its flight if it has one. It must have been put wherever
    /// it goes by now, since whoever is too late to board looks for it there.
    pub(super) fn pass(&self, index: u64, bytes: Bytes, stored: Stored, at: Duration) {
        self.cabin.seats.locked().next = index + 1;
        self.land(index, Ok(bytes), stored, at);
    }

    fn land(&self, index: u64, result: Result<Bytes>, stored: Stored, at: Duration) {
        let Some(state) = self.cabin.seats.locked().waiting.remove(&index) else { return };
        // First, so that whoever hears of an error and asks again gets a new flight.
        self.unlist(index, &state);
        let Some(flight) = state.upgrade().map(Flight) else { return };
        let result = result.map_err(|error| self.naming(index, error));
        let marks = flight.tell(News::Ended(at, result.clone()), Some(stored));
        if let (true, Ok(bytes)) = (marks.for_other_process, result) {
            self.fetcher.hand_over(index, &bytes);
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

    /// Ends the flights of all samples below `end` with an error.
    pub(super) fn fail_below(&self, end: u64, error: &Error) {
        let waiting: Vec<u64> = {
            let mut seats = self.cabin.seats.locked();
            seats.next = end;
            seats.waiting.range(..end).map(|(&index, _)| index).collect()
        };
        waiting
            .into_iter()
            .for_each(|index| self.land(index, Err(error.clone()), Stored::NoRoom, self.now()));
    }

    /// The same for an error that was met on this journey.
    pub(super) fn fail_anew(&self, error: &Error) {
        if is_absent(error) && !matches!(self.leg.what, What::File(_)) {
            self.fetcher.gone.note(self.leg.object, self.now(), error);
        }
        self.fail(error);
    }

    fn fail(&self, error: &Error) {
        self.fail_below(u64::MAX, error);
    }

    pub(super) fn close_if_empty(&self) -> bool {
        let mut seats = self.cabin.seats.locked();
        let empty = seats.waiting.values().rev().all(|state| state.strong_count() == 0);
        if empty {
            seats.next = u64::MAX;
        }
        empty
    }

    fn aboard(&self) -> Vec<(u64, Flight)> {
        let seats = self.cabin.seats.locked();
        seats
            .waiting
            .iter()
            .filter_map(|(&index, state)| Some((index, Flight(state.upgrade()?))))
            .collect()
    }

    fn unlist(&self, index: u64, state: &Weak<super::pending::State>) {
        let flights = &mut self.fetcher.traffic.locked().flights;
        if flights.get(&index).is_some_and(|listed| listed.ptr_eq(state)) {
            flights.remove(&index);
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.fetcher.store.clock.now()
    }
}

impl Drop for Journey {
    fn drop(&mut self) {
        // Whoever still waits, after a panic or the dataset's end, must not wait for ever.
        if !self.close_if_empty() || !self.cabin.seats.locked().waiting.is_empty() {
            self.fail(&Error::new(
                ErrorKind::Io,
                format_args!("a read of {} was given up", self.fetcher.store.name()),
            ));
        }
        let decoding = &mut self.fetcher.traffic.locked().decoding;
        for first in &self.blocks {
            let cabins = decoding.entry(*first).or_default();
            cabins.retain(|cabin| !Arc::ptr_eq(cabin, &self.cabin));
            if cabins.is_empty() {
                decoding.remove(first);
            }
        }
    }
}

fn seat(cabin: &Cabin, index: u64) -> Option<Flight> {
    cabin.seats.locked().waiting.get(&index)?.upgrade().map(Flight)
}

fn at_slow_rate(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / SLOW_RATE)
}
