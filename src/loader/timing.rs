//! Steps' times and the store's latencies, on their way to the metrics and the ledger.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::{Epoch, Loader, LoaderRecord, Setup, Stats, ledger::LedgerFile};
use crate::{
    format::stored::{
        ledger::{Line, VERSION},
        state::Standing,
        timings::{Allowed, Pass, Steps, micros},
    },
    policy::{order::share::Tail, schedule::allowance::Allowance},
    store::StoreClient,
    sys::{Lock, meters},
};

/// Steps are written when there are this many, or they are this old. A kill loses no more.
const MAX_STEPS: usize = 512;
const STEPS_EVERY: Duration = Duration::from_secs(5);
/// A line of reads is as long as a hundred steps.
const READS_EVERY: Duration = Duration::from_secs(30);
/// A disk that has held a line for longer is slow, and is not waited for.
const FLUSH_A_PASS: Duration = Duration::from_secs(1);
const FLUSH_A_STATE: Duration = Duration::from_millis(20);

/// What a ledger has yet to be told of the latest pass.
pub(super) struct Unwritten {
    store: Arc<StoreClient>,
    steps: Steps,
    steps_written: Instant,
    reads_written: Instant,
}

impl Loader {
    /// Adds to this rank's own compute in the step whose batch was handed over last.
    ///
    /// An all-reduce makes every rank's step last as long as the slowest's. Mark the time up to
    /// it, and [`Report`](crate::Report) can tell which rank the others were waiting for.
    pub fn mark_compute(&self, time: Duration) {
        let marked = &mut self.record.locked().marked;
        *marked = Some(marked.unwrap_or_default().saturating_add(time));
    }

    /// Enters a step of the latest pass, for a caller that makes the batches itself.
    #[doc(hidden)]
    pub fn stepped(&self, wait: Duration, busy: Duration) {
        self.record.locked().stepped(wait, busy);
    }

    /// Writes what the ledger has yet to be told of steps and reads.
    #[doc(hidden)]
    pub fn write_timings(&self) {
        self.record.locked().end_pass();
    }
}

impl LoaderRecord {
    /// `left` more samples may be replaced.
    pub(super) fn begin_pass(&mut self, setup: &Setup, at: &Standing, left: u64) {
        self.marked = None;
        meters::describe();
        let Some(ledger) = &mut self.ledger else { return };
        ledger.write_timings(true);
        let (version, run, standing) = (VERSION, setup.run.clone(), at.clone());
        ledger.writer.append(vec![Line::Epoch {
            version,
            run,
            standing,
            digest: self.state.digest.clone(),
            paced: true,
            cut_short: false,
        }]);
        let share = setup.run.share;
        let pass = Pass {
            rank: share.rank,
            world_size: share.world_size,
            epoch: at.epoch,
            from: at.progress.served(),
            eval: share.tail == Tail::Keep,
            began_us: micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
        };
        ledger.unwritten = Some(Unwritten {
            store: setup.data.fetcher().store.clone(),
            steps: Steps { pass, ..Steps::default() },
            steps_written: Instant::now(),
            reads_written: Instant::now(),
        });
        let Allowance { replaced, .. } = self.state.allowance;
        let allowed = left.saturating_add(replaced);
        ledger.writer.append(vec![Line::Allowance(Allowed { pass, allowed, replaced })]);
    }

    /// So that a kill after a state was saved loses no line that led to it.
    pub(super) fn flush_for_a_state(&self) {
        self.ledger.iter().for_each(|ledger| ledger.writer.flush(FLUSH_A_STATE));
    }

    fn end_pass(&mut self) {
        let Some(ledger) = &mut self.ledger else { return };
        ledger.write_timings(true);
        ledger.writer.flush(FLUSH_A_PASS);
    }

    fn stepped(&mut self, wait: Duration, busy: Duration) {
        let compute = self.marked.take();
        meters::WAIT.record(wait);
        meters::STEP.record(wait.saturating_add(busy));
        compute.into_iter().for_each(|compute| meters::COMPUTE.record(compute));
        let Some(ledger) = &mut self.ledger else { return };
        if let Some(Unwritten { steps, .. }) = &mut ledger.unwritten {
            if let Some(compute) = compute {
                steps.compute_us.resize(steps.wait_us.len(), 0);
                steps.compute_us.push(micros(compute).max(1));
            }
            steps.wait_us.push(micros(wait));
            steps.busy_us.push(micros(busy));
        }
        ledger.write_timings(false);
    }
}

impl LedgerFile {
    /// Writes what is due, or `all`.
    pub(super) fn write_timings(&mut self, all: bool) {
        let Some(Unwritten { store, steps, steps_written, reads_written }) = &mut self.unwritten
        else {
            return;
        };
        let (now, count, mut lines) = (Instant::now(), steps.wait_us.len(), Vec::new());
        if count > 0 && (all || count >= MAX_STEPS || now - *steps_written >= STEPS_EVERY) {
            let (pass, first) = (steps.pass, steps.first + count as u64);
            let next = Steps { pass, first, ..Steps::default() };
            lines.push(Line::Steps(std::mem::replace(steps, next)));
            *steps_written = now;
        }
        if all || now - *reads_written >= READS_EVERY {
            lines.extend(store.timings.take(steps.pass.rank).map(Line::Reads));
            *reads_written = now;
        }
        self.writer.append(lines);
    }
}

impl Epoch {
    pub(super) fn stepped(&self, wait: Duration, busy: Duration) {
        let mut record = self.record.locked();
        if record.generation == self.generation {
            record.stepped(wait, busy);
        }
    }
}

impl Drop for Epoch {
    fn drop(&mut self) {
        self.record.locked().end_pass();
    }
}

impl Stats {
    /// Adds to the metrics what has happened since `before`.
    pub(super) fn meter(&self, before: &Self) {
        meters::SAMPLES.add(self.samples - before.samples);
        meters::SAMPLE_BYTES.add(self.bytes - before.bytes);
        meters::HITS.add(self.hits - before.hits);
        meters::SWAPPED.add(self.swapped - before.swapped);
        meters::REPLACED.add(self.replaced - before.replaced);
    }
}
