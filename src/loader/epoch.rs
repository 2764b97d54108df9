//! An epoch under way: how it begins, and how what it serves is recorded.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    lead::{Drawing, Sequel},
    options::{check_indices, digest},
    reader::{EpochReader, Taken},
    record::{LoaderRecord, Stats},
    setup::Setup,
};
use crate::{
    Error, OnLate, Result,
    format::stored::{
        ledger::{Event, Line, RecordedEpoch},
        state::Standing,
    },
    policy::{
        order::{plan::Plan, progress::EpochProgress, share::Remainder},
        schedule::{
            ahead::{self, ReadAhead},
            driver::{Consumer, Options},
            replay::Script,
        },
    },
    sys::Lock,
};

pub(super) struct Epoch {
    pub reader: EpochReader,
    pub setup: Arc<Setup>,
    pub record: Arc<Mutex<LoaderRecord>>,
    pub generation: u64,
}

impl Epoch {
    pub fn begin(
        setup: &Arc<Setup>,
        shared: &Arc<Mutex<LoaderRecord>>,
        epoch: u64,
        order: Option<Arc<[u64]>>,
        skip: u64,
        consumer: Consumer,
        drawing: Option<Drawing>,
    ) -> Result<Self> {
        let mut record = shared.locked();
        order.as_deref().map_or(Ok(()), |order| check_indices("the order", order, setup.count))?;
        let is_default_order = order == setup.order;
        let digest = order.as_deref().map(|order| digest("", order));
        let dealt = order.as_ref().filter(|_| setup.shard_order).map(|order| order.len() as u64);
        let on_late = if order.is_some() { setup.on_late.1 } else { setup.on_late.0 };
        let resumed = record
            .state
            .standing
            .clone()
            .filter(|standing| record.resuming && standing.epoch == epoch);
        let recorded = setup.recorded(epoch)?;
        let standing = resumed.clone().or_else(|| {
            recorded.map(|recorded| Standing {
                progress: recorded.recording.start.clone(),
                ..recorded.standing.clone()
            })
        });
        let mut standing = standing.unwrap_or_else(|| Standing { epoch, ..Standing::default() });
        let unfit = |what| {
            Error::invalid(format_args!("epoch {epoch} cannot go on as it was recorded: {what}"))
        };
        let differs = |at: &Standing| (&at.order, at.dealt) != (&digest, dealt);
        if differs(&standing) && (standing.progress.cursor > 0 || !standing.rest.is_whole())
            || recorded.is_some_and(|recorded| differs(&recorded.standing))
        {
            return Err(unfit("it was begun in another order; seed whatever makes the order"));
        }
        (standing.order, standing.dealt) = (digest, dealt);
        let plan = setup.order(epoch, order, standing.rest.clone());
        if !standing.rest.fits(plan.items) || !standing.progress.fits(plan.len()) {
            return Err(unfit("it had more samples than this loader's"));
        }
        let script = recorded.map(|RecordedEpoch { recording, .. }| {
            let is_known = |item| item < setup.count;
            let known = recording.turns.iter().all(|(_, turn)| turn.stand_in.is_none_or(is_known));
            Script::new(recording, plan.len())
                .filter(|script| known && script.start.served() <= standing.progress.served())
                .ok_or_else(|| unfit("the ledger's events do not fit together"))
        });
        let script = script.transpose()?;
        if resumed.is_none() {
            let (progress, skip) = (&mut standing.progress, skip.min(plan.len()));
            match &script {
                Some(script) => {
                    (progress.served()..skip).for_each(|at| _ = progress.advance(script.turn(at)))
                }
                None => progress.cursor = skip,
            }
        }

        // Data loaders begin passes that they throw away, which must earn no allowance.
        let left_unfinished =
            |at: &Standing| at.epoch == epoch && at.progress.served() < plan.len();
        let counted = resumed.is_some()
            || consumer == Consumer::Sampler
                && record.state.standing.as_ref().is_some_and(left_unfinished);
        let allowance = &mut record.state.allowance;
        allowance.planned = allowance.planned.saturating_add(if counted { 0 } else { plan.len() });
        let len = plan.share.len(plan.items, &Remainder::default());
        let declared = setup.epochs.map(|epochs| epochs.saturating_mul(len));
        let is_unforeseeable = standing.order.is_some() && setup.order.is_none();
        let sequel = match ahead::to_come(len, allowance.planned, declared) {
            // An evaluation's next pass comes after a long while of training.
            _ if setup.eval => Sequel::Foreseen(0),
            1.. if is_unforeseeable => Sequel::Unknown,
            to_come => Sequel::Foreseen(to_come),
        };
        let coming = match ahead::epochs(len, allowance.planned, declared) {
            _ if is_unforeseeable => 0,
            // Spans are read whole, which a count that runs on over epochs would not keep to.
            coming if setup.run.mixing.is_some() => coming.min(1),
            coming => coming,
        };
        let coming = ReadAhead::new((1..=coming).map(|further| {
            let epoch = epoch.wrapping_add(further);
            (epoch, setup.own_plan(epoch))
        }));
        let left = allowance.left(setup.max_replace, declared.unwrap_or(0));

        record.begin_pass(setup, &standing, left);
        // Ranks that swapped before a resume may owe samples, however they go on.
        record.state.exact = on_late == OnLate::Wait
            && script.is_none()
            && (resumed.is_none() || record.state.exact);

        let batch = setup.batch_size as u64;
        let drawing = drawing.unwrap_or(Drawing {
            batch,
            ahead: if consumer == Consumer::Sampler { batch } else { 0 },
        });
        let store = &setup.data.fetcher().store;
        if record.generation == 0 {
            store.be_patient();
            store.limiter.update(|limiter| limiter.start_with(setup.first_batch(drawing.batch)));
        }
        let is_own = is_default_order && standing.rest.is_whole() && standing.progress.cursor == 0;
        let lead = record.lead.begin(
            setup,
            epoch,
            (plan.clone(), script.clone()),
            (is_own, sequel),
            drawing,
        );
        let options = Options {
            consumer,
            window: setup.window,
            step: setup.step,
            batch: drawing.batch,
            on_late,
            allowance: left,
            from: match script {
                Some(_) => {
                    EpochProgress { cursor: standing.progress.served(), ..Default::default() }
                }
                None => standing.progress.clone(),
            },
            displaced: record.state.displaced.clone(),
            span: setup.run.mixing.map(|mixing| mixing.span),
            seed: [setup.run.seed, epoch, setup.run.share.rank],
            pace: record.pace,
        };
        let later = Arc::new(Mutex::new(record.carried.locked().begin(epoch)));
        let carried = (std::mem::replace(&mut record.carried, later.clone()), later);
        let reader = EpochReader::new(
            setup.clone(),
            epoch,
            (setup.plan(plan, script), coming),
            options,
            carried,
            lead,
        )?;
        record.state.standing = Some(standing);
        record.later_group_hits = reader.later_group_hits.clone();
        (record.resuming, record.generation) = (false, record.generation + 1);
        (record.stats, record.hedges_before) =
            (Stats::default(), setup.data.fetcher().store.hedges());
        Ok(Self {
            reader,
            setup: setup.clone(),
            record: shared.clone(),
            generation: record.generation,
        })
    }

    pub fn stepped(&self, wait: Duration, busy: Duration) {
        let mut record = self.record.locked();
        if record.generation == self.generation {
            record.stepped(wait, busy);
        }
    }

    /// Enters samples in the state, the counts and the ledger, as they are handed over.
    pub fn commit(&mut self, taken: &[Taken]) -> Result<()> {
        let mut record = self.record.locked();
        if record.generation != self.generation {
            return Err(superseded());
        }
        if let Some(lead) = self.reader.handed_over(taken.len() as u64) {
            record.note_lead(lead, self.setup.eval);
        }
        record.lead.follow(&self.reader.lead);
        let LoaderRecord { state, ledger, stats, hedges_before, pace, .. } = &mut *record;
        let (mut counted, mut lines, epoch) = (*stats, Vec::new(), state.epoch());
        for (at, &Taken { turn, .. }) in (state.served()..).zip(taken) {
            let was_overtaken = state.is_overtaken(turn.position);
            let overtaken = state.advance(turn);
            counted.replaced += u64::from(turn.stand_in.is_some());
            counted.swapped += u64::from(turn.stand_in.is_none() && was_overtaken);
            if ledger.is_none() {
                continue;
            }
            let event = |position| {
                let (rank, index) = (self.setup.run.share.rank, self.reader.order().item(position));
                Event { rank, epoch, at, position, index, key: self.setup.key(index) }
            };
            lines.extend(overtaken.map(|position| Line::Late(event(position))));
            if let Some(stand_in) = turn.stand_in {
                let (late, stand_in_key) = (event(turn.position), self.setup.key(stand_in));
                let labels = self.setup.labels.as_ref();
                let labels =
                    labels.map(|all| [late.index, stand_in].map(|item| all[item as usize]));
                lines.push(Line::Replace { late, stand_in, stand_in_key, labels });
            } else if was_overtaken {
                lines.push(Line::Swap(event(turn.position)));
            }
        }
        counted.samples += taken.len() as u64;
        counted.bytes += taken.iter().map(|taken| taken.size).sum::<u64>();
        counted.hits += taken.iter().filter(|taken| taken.hit).count() as u64;
        counted.group_hits += taken.iter().filter(|taken| taken.group_hit).count() as u64;
        counted.hedges = self.setup.data.fetcher().store.hedges() - *hedges_before;
        counted.meter(stats);
        (*stats, *pace) = (counted, self.reader.pace());
        if let Some(ledger) = ledger {
            ledger.writer.append(lines);
            ledger.write_timings(false);
        }
        Ok(())
    }
}

impl Drop for Epoch {
    fn drop(&mut self) {
        let mut record = self.record.locked();
        if record.generation == self.generation {
            self.reader.lead.end();
        }
        record.end_pass();
    }
}

pub(super) fn superseded() -> Error {
    Error::invalid(
        "this epoch ended when another was begun; two at once take two loaders or samplers",
    )
}
