//! What a loader has served: its state, its counts, and its steps' times for the ledger.

use std::{
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::{Duration, Instant, SystemTime},
};

use super::{
    lead::LoaderLead,
    ledger::{LedgerFile, Unwritten},
    resume::resume,
    setup::Setup,
};
use crate::{
    LoaderState, Result,
    format::stored::{
        ledger::{Line, VERSION},
        state::{self, Standing},
        timings::{Allowed, Pass, Steps, micros},
    },
    policy::{
        order::share::Tail,
        schedule::{ahead::Carried, allowance::Allowance, pace::Pace, spacing::Displaced},
    },
    read::CarriedReads,
    sys::meters,
};

/// A disk that has held a line for longer is slow, and is not waited for.
const FLUSH_A_PASS: Duration = Duration::from_secs(1);
const FLUSH_A_STATE: Duration = Duration::from_millis(20);

/// Counts for the epoch that is under way, or was last.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Samples served.
    pub samples: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Those that were resident before the store was asked for them. Stand-ins do not count.
    pub hits: u64,
    /// Those that came from the group, and so not from the store. They are not among the `hits`.
    pub group_hits: u64,
    /// Hedges sent to the dataset's store meanwhile.
    pub hedges: u64,
    /// Late samples that were served after others that were planned behind them.
    pub swapped: u64,
    /// Late samples that another stood in for.
    pub replaced: u64,
    /// How long the training could go on without the store, at its pace. If it needs nothing more
    /// from there, this is at least the `lookahead`. It serializes as `lead_seconds`.
    #[serde(rename = "lead_seconds", serialize_with = "seconds")]
    pub lead: Duration,
}

fn seconds<S: serde::Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_f64(time.as_secs_f64())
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

/// What changes as samples are handed over.
pub(super) struct LoaderRecord {
    pub state: LoaderState,
    /// The state was loaded, and its epoch has not been begun since.
    pub resuming: bool,
    /// Counts the epochs begun, so that one that was left can tell.
    pub generation: u64,
    pub ledger: Option<LedgerFile>,
    pub stats: Stats,
    pub hedges_before: u64,
    pub later_group_hits: Arc<AtomicU64>,
    /// The compute that was marked in the step under way.
    pub marked: Option<Duration>,
    pub carried: CarriedReads,
    pub pace: Pace,
    pub lead: LoaderLead,
}

impl LoaderRecord {
    pub fn new(setup: &Setup) -> Result<Self> {
        let fresh = LoaderState {
            version: state::VERSION,
            run: setup.run.clone(),
            digest: setup.data.fetcher().manifest.digest(),
            exact: true,
            standing: None,
            allowance: Allowance::default(),
            displaced: Displaced::default(),
        };
        let open = |path| LedgerFile::open(path, setup.run.share.rank);
        Ok(Self {
            state: match &setup.states {
                Some(states) => resume(states, fresh, setup.count)?,
                None => fresh,
            },
            resuming: setup.states.is_some(),
            generation: 0,
            ledger: setup.ledger.as_deref().map(open).transpose()?,
            stats: Stats::default(),
            hedges_before: 0,
            later_group_hits: Arc::default(),
            marked: None,
            carried: Arc::new(Mutex::new(Carried::new(0))),
            pace: Pace::default(),
            lead: LoaderLead::default(),
        })
    }

    /// `left` more samples may be replaced.
    pub fn begin_pass(&mut self, setup: &Setup, at: &Standing, left: u64) {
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
            lead: None,
            lead_written: Instant::now(),
        });
        let Allowance { replaced, .. } = self.state.allowance;
        let allowed = left.saturating_add(replaced);
        ledger.writer.append(vec![Line::Allowance(Allowed { pass, allowed, replaced })]);
    }

    /// An evaluation's says nothing of the job's.
    pub fn note_lead(&mut self, lead: Duration, is_eval: bool) {
        self.stats.lead = lead;
        if !is_eval {
            meters::LEAD.set(lead);
            let unwritten = self.ledger.iter_mut().flat_map(|ledger| &mut ledger.unwritten);
            unwritten.for_each(|unwritten| unwritten.lead = Some(lead));
        }
    }

    /// So that a kill after a state was saved loses no line that led to it.
    pub fn flush_for_a_state(&self) {
        self.ledger.iter().for_each(|ledger| ledger.writer.flush(FLUSH_A_STATE));
    }

    pub fn end_pass(&mut self) {
        let Some(ledger) = &mut self.ledger else { return };
        ledger.write_timings(true);
        ledger.writer.flush(FLUSH_A_PASS);
    }

    pub fn stepped(&mut self, wait: Duration, busy: Duration) {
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
