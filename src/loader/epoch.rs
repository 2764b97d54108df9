//! An epoch under way: how it begins, and how what it serves is recorded.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    gathering::Gathering,
    lack::Lack,
    lead::{Drawing, Sequel},
    reader::{EpochReader, Taken},
    record::LoaderRecord,
    setup::Setup,
    start::{Asked, Start},
};
use crate::{
    Error, OnError, OnLate, Result, Shuffle,
    format::stored::{
        ledger::{Event, Line},
        state::Standing,
    },
    policy::{
        order::{plan::Plan, progress::EpochProgress, share::Remainder},
        schedule::{
            ahead::{self, ReadAhead},
            driver::{Consumer, Options},
        },
    },
    sys::Lock,
};

/// An epoch, or the endless stream.
pub(super) struct Epoch {
    pub reader: EpochReader,
    pub setup: Arc<Setup>,
    pub record: Arc<Mutex<LoaderRecord>>,
    pub generation: u64,
    /// The endless stream earns its allowance in rounds of this many samples, as epochs would.
    round: Option<u64>,
}

impl Epoch {
    pub fn begin(
        setup: &Arc<Setup>,
        shared: &Arc<Mutex<LoaderRecord>>,
        asked: Asked,
        consumer: Consumer,
        drawing: Option<Drawing>,
    ) -> Result<Self> {
        let mut record = shared.locked();
        let is_default_order =
            matches!(&asked, Asked::Epoch { order, .. } if *order == setup.order);
        let Start { standing, order: plan, batches, script, is_resumed } =
            Start::find(setup, &mut record, asked)?;
        let (epoch, is_endless) = (standing.epoch, standing.is_endless());
        let on_late = setup.on_late[if is_endless { 2 } else { standing.order.is_some().into() }];
        let plan = setup.plan(plan, batches, script);
        let members = plan.0.mean_members();
        let (stepping, ranks) =
            (setup.stepping(is_endless).in_batches(members), setup.run.share.world_size);
        let round = is_endless.then(|| setup.count.div_ceil(ranks));

        // Data loaders begin passes that they throw away, which must earn no allowance.
        let left_unfinished =
            |at: &Standing| at.epoch == epoch && at.progress.served() < plan.len();
        let counted = is_resumed
            || consumer == Consumer::Sampler
                && record.state.standing.as_ref().is_some_and(left_unfinished);
        let allowance = &mut record.state.allowance;
        let earned = if counted { 0 } else { round.unwrap_or(plan.len()) };
        allowance.planned = allowance.planned.saturating_add(earned);
        let len =
            round.unwrap_or(plan.0.order.share.len(plan.0.order.items, &Remainder::default()));
        let declared = setup.epochs.map(|epochs| epochs.saturating_mul(len));
        let is_unforeseeable = standing.order.is_some() && setup.order.is_none();
        let sequel = match ahead::to_come(len, allowance.planned, declared) {
            // An evaluation's next pass comes after a long while of training.
            _ if setup.eval || is_endless => Sequel::Foreseen(0),
            1.. if is_unforeseeable => Sequel::Unknown,
            to_come => Sequel::Foreseen(to_come),
        };
        let unserved = || plan.len() - standing.progress.served();
        let gathering = match (round, sequel) {
            (Some(round), _) => Gathering::begin(setup, round, 0),
            _ if standing.order.is_some() => Gathering::default(),
            (_, Sequel::Foreseen(coming)) if declared.is_some() => {
                Gathering::begin(setup, unserved(), coming)
            }
            _ => Gathering::begin(setup, unserved(), 0),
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

        let (lack, how) =
            (Lack::default(), (consumer == Consumer::Sampler, on_late == OnLate::Wait));
        record.begin_pass(&standing, left, lack.clone(), how);
        // Ranks that swapped before a resume may owe samples, however they go on.
        record.state.exact =
            on_late == OnLate::Wait && plan.1.is_none() && (!is_resumed || record.state.exact);

        let batch = setup.batch_size as u64;
        let ahead = if consumer == Consumer::Sampler { batch } else { 0 };
        let drawing = drawing.unwrap_or(Drawing { batch, ahead, first: batch });
        let lanes = setup.stream.lanes().filter(|_| plan.0.order.is_a_stream());
        if record.generation == 0 {
            let (sources, is_shuffled) = (&setup.sources, setup.run.shuffle == Shuffle::Full);
            sources.fetchers.iter().for_each(|fetcher| fetcher.store.be_patient());
            let drawn = [drawing.batch, drawing.first].map(|items| items * members);
            let first = stepping.first_batch(sources, (drawn, ranks), is_shuffled);
            sources.limiters().iter().for_each(|it| it.update(|limiter| limiter.start_with(first)));
            lanes.inspect(|&lanes| stepping.warn_of_scraps(lanes, ranks));
        }
        let is_own = is_default_order && standing.rest.is_whole() && standing.progress.cursor == 0;
        let lead = record.lead.begin(
            setup,
            (epoch, is_endless),
            (plan.clone(), stepping),
            (is_own, sequel),
            drawing,
        );
        let options = Options {
            consumer,
            window: stepping.window,
            step: stepping.step,
            with_companions: stepping.lanes.is_some(),
            awaits_errors: setup.on_error == OnError::Replace,
            batch: drawing.batch,
            on_late,
            allowance: left,
            from: match plan.1 {
                Some(_) => {
                    EpochProgress { cursor: standing.progress.served(), ..Default::default() }
                }
                None => standing.progress.clone(),
            },
            displaced: record.state.displaced.clone(),
            span: stepping.span.filter(|_| lanes.is_none()),
            seed: [setup.run.seed, epoch, setup.run.share.rank],
            pace: record.pace,
        };
        let later = Arc::new(Mutex::new(record.carried.locked().begin(epoch)));
        let carried = (std::mem::replace(&mut record.carried, later.clone()), later);
        let reader = EpochReader::new(
            setup.clone(),
            epoch,
            (plan, coming),
            options,
            carried,
            (lead, lack, gathering),
        )?;
        record.state.standing = Some(standing);
        record.later_group_hits = reader.later_group_hits.clone();
        (record.resuming, record.generation) = (false, record.generation + 1);
        Ok(Self {
            reader,
            setup: setup.clone(),
            record: shared.clone(),
            generation: record.generation,
            round,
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
        let (sources, before) = (&self.setup.sources, record.state.served());
        let lead = self.reader.handed_over(taken);
        lead.inspect(|&lead| record.note_lead(lead, self.setup.eval));
        record.lead.follow(&self.reader.lead);
        let LoaderRecord { state, ledger, stats, hedges_before, pace, tally, .. } = &mut *record;
        let (mut counted, mut lines, epoch) = (*stats, Vec::new(), state.epoch());
        for (at, &Taken { turn, source, waited, ref error, .. }) in (before..).zip(taken) {
            tally.add(source, waited);
            let was_overtaken = state.is_overtaken(turn.position);
            let overtaken = state.advance(turn);
            counted.replaced += u64::from(turn.stand_in.is_some());
            counted.swapped += u64::from(turn.stand_in.is_none() && was_overtaken);
            if ledger.is_none() {
                continue;
            }
            let event = |position| {
                let (rank, index) = (self.setup.run.share.rank, self.reader.order().item(position));
                Event {
                    rank,
                    epoch,
                    at,
                    position,
                    index,
                    key: sources.path(self.reader.plan().members(&index)[0]),
                }
            };
            lines.extend(overtaken.map(|position| Line::Late(event(position))));
            if let Some(stand_in) = turn.stand_in {
                let (late, stand_in_key) = (event(turn.position), sources.path(stand_in));
                let labels = self.setup.labels.as_ref();
                let labels =
                    labels.map(|all| [late.index, stand_in].map(|item| all[item as usize]));
                let error = error.as_ref().map(ToString::to_string);
                lines.push(Line::Replace { late, stand_in, stand_in_key, labels, error });
            } else if was_overtaken {
                lines.push(Line::Swap(event(turn.position)));
            }
        }
        counted.samples += taken.iter().map(|taken| taken.samples).sum::<u64>();
        counted.bytes += taken.iter().map(|taken| taken.size).sum::<u64>();
        counted.hits += taken.iter().map(|taken| taken.hits).sum::<u64>();
        counted.group_hits += taken.iter().map(|taken| taken.group_hits).sum::<u64>();
        // Asking a thousand stores costs more than a batch.
        if lead.is_some() || !sources.is_a_mix() {
            counted.hedges = sources.hedges() - *hedges_before;
        }
        counted.meter(stats);
        (*stats, *pace) = (counted, self.reader.pace());
        if let Some(ledger) = ledger {
            ledger.writer.append(lines);
        }
        let passed = record.follow_stream();
        if let Some(round) = self.round {
            let rounds = passed.end / self.setup.count - passed.start / self.setup.count;
            self.reader.allow(record.earn(rounds * round, round));
        }
        record.write_timings(false);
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
