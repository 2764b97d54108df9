//! Puts wanted samples on tasks: on one that is under way, or with their neighbours on a new one.

use std::{
    ops::Range,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use super::{
    Fetcher, PendingRead,
    task::{Asker, ReadTask},
};
use crate::{
    Result,
    format::stored::shard_map::Extent,
    policy::request::{
        gathering,
        merging::{Span, SpanKind},
    },
    store::URGENT,
    sys::{self, Lock, Task, runtime},
};

impl Fetcher {
    /// Joins the pending read of a sample that is needed now, or starts it.
    pub fn start_read(self: &Arc<Self>, index: u64) -> Result<PendingRead> {
        Ok(self.start_reads(&[(index, URGENT)], &Asker::default())?.remove(0).0)
    }

    /// The same for each index and the time when it is needed, with neighbours in a shard sharing a
    /// read. Each comes with whether it is new.
    pub fn start_reads(
        self: &Arc<Self>,
        wanted: &[(u64, Duration)],
        asker: &Asker,
    ) -> Result<Vec<(PendingRead, bool)>> {
        let runtime = runtime()?;
        let mut order: Vec<usize> = (0..wanted.len()).collect();
        order.sort_unstable_by_key(|&place| wanted[place]);
        let gathers = asker.is_a_loader && !asker.is_ungathered && self.gathers();
        let mut spans = Vec::<Span>::new();
        for index in order.iter().map(|&place| wanted[place].0) {
            let same = spans.last().filter(|last| last.samples.contains(&index)).cloned();
            let span = same.or_else(|| gathers.then(|| self.with_neighbours(index))?);
            spans.push(span.map_or_else(|| self.span(index), Ok)?);
        }

        let mut reads = vec![None; wanted.len()];
        let mut new: Vec<ReadTask> = Vec::new();
        let mut in_flight = self.in_flight.locked();
        for (place, span) in order.into_iter().zip(spans) {
            let (index, needed_at) = wanted[place];
            let known = in_flight.reads.get(&index).and_then(Weak::upgrade).map(PendingRead);
            let is_new = known.is_none();
            let joined = known.or_else(|| {
                in_flight
                    .open
                    .get(&span.samples.start)?
                    .iter()
                    .find_map(|waiters| waiters.join(index, sys::now()))
            });
            joined.iter().filter(|_| needed_at == URGENT).for_each(PendingRead::hurry);
            let pending = joined.unwrap_or_else(|| {
                if !new.last_mut().is_some_and(|last| last.span.merge(&span)) {
                    new.push(ReadTask {
                        fetcher: self.clone(),
                        waiters: Arc::default(),
                        span: span.clone(),
                        joinable: Vec::new(),
                        needed_at,
                        asker: asker.clone(),
                        is_writing: false.into(),
                    });
                }
                let last = new.len() - 1;
                new[last].add(index, &span, needed_at)
            });
            asker.lead.clone().into_iter().for_each(|area| drop(pending.0.lead.set(area)));
            if let Some(on_fetch) = asker.on_fetch.clone().filter(|_| is_new) {
                _ = pending.0.on_fetch.set(on_fetch);
            }
            in_flight.reads.insert(index, Arc::downgrade(&pending.0));
            reads[place] = Some((pending, is_new));
        }
        new.sort_unstable_by_key(|new| new.needed_at);
        for read_task in new {
            let (waiters, waiting) = (read_task.waiters.clone(), read_task.waiting_reads());
            for &first in &read_task.joinable {
                in_flight.open.entry(first).or_default().push(waiters.clone());
            }
            let (mut list, permit) =
                (waiters.list.locked(), read_task.enqueue(read_task.needed_at));
            let task = Arc::new(Task(runtime.spawn(read_task.run(permit))));
            list.task = Arc::downgrade(&task);
            waiting.iter().for_each(|(_, pending)| drop(pending.0.task.set(task.clone())));
        }
        Ok(reads.into_iter().flatten().collect())
    }

    /// Whether a loader's misses bring their neighbours along now.
    pub(super) fn gathers(&self) -> bool {
        self.gathering.load(Ordering::Relaxed)
            && self.disk.view().is_ok_and(|view| !view.is_crowded())
            && self.disk.write_refusal().is_none()
    }

    fn with_neighbours(&self, index: u64) -> Option<Span> {
        let spot = self.manifest.spot(index)?;
        let map = spot.map.filter(|map| !map.has_blocks())?;
        let (rows, first) =
            (gathering::neighbours(spot.row, map.rows, map.bytes)?, index - spot.row);
        let span = self.span_of(first + rows.start..first + rows.end)?;
        (span.kind.stored_bytes()? <= gathering::MOST_BYTES)
            .then_some(Span { is_gathered: true, ..span })
    }

    /// The one read that brings all of these, if one should.
    pub(super) fn span_of(&self, mut samples: Range<u64>) -> Option<Span> {
        let mut span = self.span(samples.next()?).ok()?;
        samples.all(|index| self.span(index).is_ok_and(|next| span.merge(&next))).then_some(span)
    }

    /// The smallest read that brings a sample.
    fn span(&self, index: u64) -> Result<Span> {
        let spot = self.spot(index)?;
        let (samples, kind) = match spot.map.map(|map| map.extent(spot.row)) {
            None => (index..index + 1, SpanKind::File(spot.entry.size)),
            Some(Some(Extent::Bytes { range, .. })) => (index..index + 1, SpanKind::Bytes(range)),
            Some(Some(Extent::Block { first, block })) => {
                let first = index - (spot.row - first);
                (
                    first..first.saturating_add(block.rows),
                    SpanKind::Blocks { stored: block.stored_bytes, decoded: block.decoded_bytes },
                )
            }
            Some(None) => return Err(self.no_sample(index)),
        };
        let overlaps = spot.map.is_some_and(|map| map.overlaps());
        Ok(Span { object: spot.object, samples, kind, overlaps, is_gathered: false })
    }
}
