//! What a loader has served: its state, its counts, and its steps' times for the ledger.

use std::{
    ops::Range,
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::{Duration, Instant, SystemTime},
};

use super::{
    lack::Lack,
    lead::LoaderLead,
    ledger::{LedgerFile, Unwritten},
    resume::resume,
    served::PassMeter,
    setup::Setup,
    stats::Stats,
    tally::Tally,
};
use crate::{
    LoaderState, Result,
    format::stored::{
        ledger::{Line, VERSION},
        state::{self, Standing},
        timings::{Allowed, Pass, SourceCounts, Steps, micros},
    },
    policy::{
        order::{share::Tail, stream::ENDLESS},
        schedule::{ahead::Carried, allowance::Allowance, pace::Pace, spacing::Displaced},
    },
    read::CarriedReads,
    sys::{PerProcess, meters},
};

/// A disk that has held a line for longer is slow, and is not waited for.
const FLUSH_A_PASS: Duration = Duration::from_secs(1);
const FLUSH_A_STATE: Duration = Duration::from_millis(20);

static PROCESS: PerProcess<ProcessMark> = PerProcess::new();

/// Tells a process's lines in a ledger from those of earlier ones.
struct ProcessMark(u64);

impl Default for ProcessMark {
    fn default() -> Self {
        Self(since_1970())
    }
}

/// What changes as samples are handed over.
pub(super) struct LoaderRecord {
    setup: Arc<Setup>,
    pub state: LoaderState,
    /// As it was loaded. Every stream that is given no start begins there.
    pub loaded: Option<LoaderState>,
    /// The state was loaded, and its epoch has not been begun since.
    pub resuming: bool,
    /// Counts the epochs begun, so that one that was left can tell.
    pub generation: u64,
    pub ledger: Option<LedgerFile>,
    pub stats: Stats,
    pub tally: Tally,
    pub hedges_before: u64,
    pub later_group_hits: Arc<AtomicU64>,
    /// The compute that was marked in the step under way.
    pub marked: Option<Duration>,
    pub carried: CarriedReads,
    pub pace: Pace,
    pub lead: LoaderLead,
}

impl LoaderRecord {
    pub fn new(setup: &Arc<Setup>) -> Result<Self> {
        let fresh = LoaderState {
            version: state::VERSION,
            run: setup.run.clone(),
            digest: setup.sources.digest(),
            exact: true,
            standing: None,
            allowance: Allowance::default(),
            displaced: Displaced::default(),
        };
        let open = |path| LedgerFile::open(path, setup.run.share.rank);
        let resumed = |states: &Vec<_>| resume(states, fresh.clone(), setup.epoch_len);
        let loaded = setup.states.as_ref().map(resumed).transpose()?;
        let mut this = Self {
            setup: setup.clone(),
            state: loaded.clone().unwrap_or(fresh),
            loaded,
            tally: Tally::default(),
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
        };
        this.begin_tally(this.state.standing.clone().unwrap_or_default());
        Ok(this)
    }

    fn begin_tally(&mut self, at: Standing) {
        self.tally = Tally::new(&self.setup, self.position(&at));
        self.rank_sources();
    }

    /// The job's, where epochs are stretches of a stream.
    fn position(&self, at: &Standing) -> u64 {
        let (consumed, len) = (at.consumed(self.setup.run.share.world_size), self.setup.epoch_len);
        let in_epochs = at.epoch.saturating_mul(len).saturating_add(consumed.min(len));
        if at.is_endless() { consumed } else { in_epochs }.min(ENDLESS)
    }

    /// Where the stream would go on from.
    pub fn next_position(&self) -> u64 {
        let is_in_stream = |at: &&Standing| at.is_endless() || self.setup.run.stream.is_some();
        self.state.standing.as_ref().filter(is_in_stream).map_or(0, |at| self.position(at))
    }

    /// After samples were handed over. Returns the job's positions that they stand for.
    pub fn follow_stream(&mut self) -> Range<u64> {
        let (sources, position) = (&self.setup.sources, self.next_position());
        let before = std::mem::replace(&mut self.tally.position, position);
        if sources.stage_at(before) != sources.stage_at(position) {
            self.rank_sources();
        }
        before..position
    }

    /// Tells the cache how often each source's samples are read now.
    fn rank_sources(&self) {
        let rates = || self.setup.sources.rates(self.tally.position);
        self.setup.precedence.iter().for_each(|precedence| precedence.set_rates(rates()));
    }

    /// Plans so many more samples of a stream that goes by such rounds. Returns how many more may be
    /// replaced for that.
    pub fn earn(&mut self, samples: u64, round: u64) -> u64 {
        let declared = self.setup.epochs.map_or(0, |epochs| epochs.saturating_mul(round));
        let before = self.state.allowance.left(self.setup.max_replace, declared);
        self.state.allowance.planned = self.state.allowance.planned.saturating_add(samples);
        let left = self.state.allowance.left(self.setup.max_replace, declared);
        if left > before {
            self.note_allowance(left);
        }
        left - before
    }

    fn note_allowance(&mut self, left: u64) {
        let Some(LedgerFile { writer, unwritten: Some(unwritten) }) = &mut self.ledger else {
            return;
        };
        let (pass, Allowance { replaced, .. }) = (unwritten.steps.pass, self.state.allowance);
        let (allowed, process) = (left.saturating_add(replaced), Some(PROCESS.get().0));
        // A resume by a count has no state, and starts within an epoch.
        let anew = self.generation == 0 && self.loaded.is_none() && pass.from == 0;
        writer.append(vec![Line::Allowance(Allowed { pass, allowed, replaced, process, anew })]);
    }

    /// Writes what is due, or `all`.
    pub fn write_timings(&mut self, all: bool) {
        let Self { ledger: Some(ledger), tally, setup, stats, .. } = self else { return };
        ledger.write_timings(all, stats, || {
            let (rank, sources) = (setup.run.share.rank, tally.take_unwritten(setup));
            (!sources.is_empty()).then(|| SourceCounts { rank, at_us: since_1970(), sources })
        });
    }

    /// `left` more samples may be replaced. `how` says whether it is a sampler's, and whether it waits.
    pub fn begin_pass(&mut self, at: &Standing, left: u64, lack: Lack, how: (bool, bool)) {
        self.marked = None;
        meters::describe();
        self.write_timings(true);
        self.begin_tally(at.clone());
        (self.stats, self.hedges_before) = (Stats::default(), self.setup.sources.hedges());
        let Self { ledger: Some(ledger), setup, .. } = self else { return };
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
            began_us: since_1970(),
        };
        ledger.unwritten = Some(Unwritten {
            sources: setup.sources.clone(),
            steps: Steps { pass, ..Steps::default() },
            steps_written: Instant::now(),
            reads_written: Instant::now(),
            lead: None,
            lead_written: Instant::now(),
            meter: PassMeter::new(&setup.sources, pass, lack, how),
        });
        self.note_allowance(left);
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
        self.write_timings(true);
        self.ledger.iter().for_each(|ledger| ledger.writer.flush(FLUSH_A_PASS));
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
        self.write_timings(false);
    }
}

fn since_1970() -> u64 {
    micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}
