//! Puts wanted samples on tasks: on one that is under way, or with their neighbours on a new one.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use super::{Fetcher, PendingRead, in_flight::Waiters, task::ReadTask};
use crate::{
    Result,
    format::stored::shard_map::Extent,
    policy::request::merging::{Span, SpanKind},
    store::URGENT,
    sys::{self, Lock, Quota, Task, runtime},
};

/// A task that is being made up.
struct NewTask {
    span: Span,
    needed_at: Duration,
    waiting_reads: Vec<(u64, PendingRead)>,
    blocks: Vec<u64>,
    waiters: Arc<Waiters>,
}

impl Fetcher {
    /// Joins the pending read of a sample, or starts it, and says whether it is new.
    pub fn start_read(
        self: &Arc<Self>,
        index: u64,
        needed_at: Duration,
    ) -> Result<(PendingRead, bool)> {
        self.start_reads(&[(index, needed_at)], None)?.pop().ok_or_else(|| self.no_sample(index))
    }

    /// The same for each index and the time when it is needed, with neighbours in a shard sharing a
    /// read. `window` counts what arrives for a loader whose samples' sizes are unknown.
    pub fn start_reads(
        self: &Arc<Self>,
        wanted: &[(u64, Duration)],
        window: Option<&Arc<Quota>>,
    ) -> Result<Vec<(PendingRead, bool)>> {
        let runtime = runtime()?;
        let mut order: Vec<usize> = (0..wanted.len()).collect();
        order.sort_unstable_by_key(|&place| wanted[place]);
        let spans: Vec<Span> =
            order.iter().map(|&place| self.span(wanted[place].0)).collect::<Result<_>>()?;

        let mut reads = vec![None; wanted.len()];
        let mut new: Vec<NewTask> = Vec::new();
        let mut in_flight = self.in_flight.locked();
        for (place, span) in order.into_iter().zip(spans) {
            let (index, needed_at) = wanted[place];
            let known = in_flight.reads.get(&index).and_then(Weak::upgrade).map(PendingRead);
            let is_new = known.is_none();
            let joined = known.or_else(|| {
                in_flight
                    .decoding
                    .get(&span.samples.start)?
                    .iter()
                    .find_map(|waiters| waiters.join(index, sys::now()))
            });
            let pending = match joined {
                Some(pending) if needed_at == URGENT => {
                    pending.hurry();
                    pending
                }
                Some(pending) => pending,
                None => {
                    if !new.last_mut().is_some_and(|last| last.span.absorb(&span)) {
                        let (waiting_reads, blocks, waiters) = Default::default();
                        new.push(NewTask {
                            span: span.clone(),
                            needed_at,
                            waiting_reads,
                            blocks,
                            waiters,
                        });
                    }
                    let last = new.len() - 1;
                    let NewTask {
                        needed_at: first_needed_at, waiting_reads, blocks, waiters, ..
                    } = &mut new[last];
                    if matches!(span.kind, SpanKind::Blocks { .. })
                        && blocks.last() != Some(&span.samples.start)
                    {
                        blocks.push(span.samples.start);
                    }
                    *first_needed_at = needed_at.min(*first_needed_at);
                    let pending = PendingRead::new(waiters.hurry.clone());
                    waiting_reads.push((index, pending.clone()));
                    pending
                }
            };
            in_flight.reads.insert(index, Arc::downgrade(&pending.0));
            reads[place] = Some((pending, is_new));
        }
        new.sort_unstable_by_key(|new| new.needed_at);
        for NewTask { span, needed_at, waiting_reads, blocks, waiters } in new {
            blocks.iter().for_each(|&first| {
                in_flight.decoding.entry(first).or_default().push(waiters.clone())
            });
            let mut list = waiters.list.locked();
            list.waiting.extend(
                waiting_reads.iter().map(|(index, pending)| (*index, Arc::downgrade(&pending.0))),
            );
            let read_task = ReadTask {
                fetcher: self.clone(),
                waiters: waiters.clone(),
                span,
                blocks,
                needed_at,
                window: window.cloned(),
            };
            let permit = read_task.enqueue(needed_at);
            let task = Arc::new(Task(runtime.spawn(read_task.run(permit))));
            list.task = Arc::downgrade(&task);
            waiting_reads.iter().for_each(|(_, pending)| drop(pending.0.task.set(task.clone())));
        }
        Ok(reads.into_iter().flatten().collect())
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
        Ok(Span { object: spot.object, samples, kind })
    }
}
