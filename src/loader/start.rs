//! Where a pass begins: at its top, where a loaded state stands, or where a ledger's record does.

use std::sync::Arc;

use super::{options::check_indices, record::LoaderRecord, setup::Setup, sources::digest};
use crate::{
    Error, LoaderState, Result,
    format::stored::{ledger::RecordedEpoch, state::Standing},
    message::spelling::option,
    policy::{
        order::{nest::Batched, plan::Plan, rank::RankOrder, share::Remainder, stream::ENDLESS},
        schedule::replay::Script,
    },
};

/// What a consumer asks for.
pub(super) enum Asked {
    /// In the loader's order or a given one, and unless it is resumed after its first `skip` samples.
    Epoch { epoch: u64, order: Option<Arc<[u64]>>, skip: u64 },
    /// The endless stream, from a position, or else from the state that was loaded.
    Stream(Option<u64>),
}

pub(super) struct Start {
    pub standing: Standing,
    pub order: RankOrder,
    /// What its items are, if they are batches.
    pub batches: Option<Arc<Batched>>,
    pub script: Option<Script>,
    /// It goes on from the record's state.
    pub is_resumed: bool,
}

impl Start {
    pub fn find(setup: &Setup, record: &mut LoaderRecord, asked: Asked) -> Result<Self> {
        let (epoch, order, skip) = match asked {
            Asked::Epoch { epoch, order, skip } => (epoch, order, skip),
            Asked::Stream(start) => return Self::in_stream(setup, record, start),
        };
        let own_digest = order.as_deref().map(|order| digest("", order));
        let (order, batches) = match order {
            Some(order) if setup.in_batches => {
                let batches = in_batches(order, setup.count)?;
                (Some((0..batches.len()).collect::<Arc<[u64]>>()), Some(Arc::new(batches)))
            }
            Some(order) => {
                check_indices("the order", &order, setup.count).map(|()| (Some(order), None))?
            }
            None => (None, None),
        };
        if setup.run.stream.is_some() && order.is_some() {
            return Err(Error::invalid("a stream has an order of its own; give it none"));
        }
        if setup.run.stream.is_some() && epoch >= ENDLESS / setup.epoch_len {
            return Err(beyond_the_end(format_args!("epoch {epoch}")));
        }
        let loaded = record.state.standing.clone().filter(|_| record.resuming);
        if loaded.as_ref().is_some_and(Standing::is_endless) {
            return Err(Error::invalid(
                "the state that was loaded is of a stream, not of an epoch; go on with the stream",
            ));
        }
        let top = Standing {
            epoch,
            order: own_digest,
            dealt: order.as_ref().filter(|_| setup.shard_order).map(|order| order.len() as u64),
            ..Standing::default()
        };
        let resumed = loaded.filter(|standing| standing.epoch == epoch);
        let start = Self::new(setup, top, resumed, skip, |rest| setup.order(epoch, order, rest))?;
        Ok(Self { batches, ..start })
    }

    fn in_stream(setup: &Setup, record: &mut LoaderRecord, start: Option<u64>) -> Result<Self> {
        setup.check_stream(&setup.sources)?;
        let world_size = setup.run.share.world_size;
        let step = world_size * setup.batch_size as u64;
        let origin = record.loaded.as_ref().and_then(LoaderState::consumed).unwrap_or(0);
        if let (None, Some(consumed)) =
            (start, record.state.consumed().filter(|&it| it > origin + step))
        {
            tracing::warn!(
                "the stream begins again at position {origin}, and had got to {consumed}; to go on from there, give that as its start"
            );
        }
        let loaded =
            record.loaded.as_ref().and_then(|state| Some((state, state.standing.as_ref()?)));
        let resumed = match (loaded, start) {
            (Some((_, at)), None) if !at.is_endless() => {
                return Err(Error::invalid(format_args!(
                    "the state that was loaded is of epoch {}, not of a stream; go on with that epoch, or say where the stream is to start",
                    at.epoch
                )));
            }
            (Some((state, at)), _) if start.is_none_or(|it| state.consumed() == Some(it)) => {
                let at = at.clone();
                record.state = state.clone();
                Some(at)
            }
            _ => None,
        };
        if let Some(start) = start.filter(|&start| start >= ENDLESS / 2) {
            return Err(beyond_the_end(format_args!("position {start}")));
        }
        // A dataset's state has the settings of its epochs alone.
        let lanes = setup.stream.lanes().map(|it| format!(" in {} lanes of {}", it.count, it.span));
        let mut top = Standing {
            order: Some(format!("stream{}", lanes.unwrap_or_default())),
            dealt: Some(ENDLESS),
            ..Standing::default()
        };
        top.go_to(start.unwrap_or(0), world_size);
        let skip = match (setup.recorded(0)?, start) {
            (Some(RecordedEpoch { standing, recording }), Some(start)) if resumed.is_none() => {
                let first = Standing { progress: recording.start.clone(), ..standing.clone() };
                let first = first.consumed(world_size);
                let beyond = start.checked_sub(first).filter(|it| it.is_multiple_of(world_size));
                let beyond = beyond.ok_or_else(|| {
                    Error::invalid(format_args!(
                        "the ledger has the stream from position {first} on {world_size} ranks, so no step of it starts at {start}; start at one that does, or leave out {}",
                        option("replay")
                    ))
                })?;
                recording.start.served() + beyond / world_size
            }
            (Some(_), _) => 0,
            (None, _) => top.progress.cursor,
        };
        Self::new(setup, top, resumed, skip, |rest| setup.endless(rest))
    }

    /// `top` is where the pass begins unless it is `resumed` or replayed.
    fn new(
        setup: &Setup,
        top: Standing,
        resumed: Option<Standing>,
        skip: u64,
        order: impl FnOnce(Remainder) -> RankOrder,
    ) -> Result<Self> {
        let (recorded, is_resumed) = (setup.recorded(top.epoch)?, resumed.is_some());
        let replayed = recorded.map(|recorded| Standing {
            progress: recorded.recording.start.clone(),
            ..recorded.standing.clone()
        });
        let mut standing = resumed.or(replayed).unwrap_or_else(|| top.clone());
        let pass =
            if top.is_endless() { "the stream".into() } else { format!("epoch {}", top.epoch) };
        let unfit =
            |what| Error::invalid(format_args!("{pass} cannot go on as it was recorded: {what}"));
        let differs = |at: &Standing| (&at.order, at.dealt) != (&top.order, top.dealt);
        if differs(&standing) && (standing.progress.cursor > 0 || !standing.rest.is_whole())
            || recorded.is_some_and(|recorded| differs(&recorded.standing))
        {
            return Err(unfit(match top.is_endless() {
                true => "it was begun with another span, or as an epoch",
                false => "it was begun in another order; seed whatever makes the order",
            }));
        }
        (standing.order, standing.dealt) = (top.order.clone(), top.dealt);
        let order = order(standing.rest.clone());
        if !standing.rest.fits(order.items) || !standing.progress.fits(order.len()) {
            return Err(unfit("it had more samples than this loader's"));
        }
        let script = recorded.map(|RecordedEpoch { recording, .. }| {
            let is_known = |item| item < setup.count && !setup.in_batches;
            let known = recording.turns.iter().all(|(_, turn)| turn.stand_in.is_none_or(is_known));
            Script::new(recording, order.len())
                .filter(|script| known && script.start.served() <= standing.progress.served())
                .ok_or_else(|| unfit("the ledger's events do not fit together"))
        });
        let script = script.transpose()?;
        if !is_resumed {
            let (progress, skip) = (&mut standing.progress, skip.min(order.len()));
            match &script {
                Some(script) => script.advance(progress, skip),
                None => progress.cursor = skip,
            }
        }
        Ok(Self { standing, order, batches: None, script, is_resumed })
    }
}

/// Of items below `count`.
fn in_batches(order: Arc<[u64]>, count: u64) -> Result<Batched> {
    let batches =
        Batched::new(order).ok_or_else(|| Error::invalid("a batch is empty; leave it out"))?;
    (0..batches.len())
        .try_for_each(|batch| check_indices("a batch", batches.items(batch), count))?;
    Ok(batches)
}

fn beyond_the_end(what: std::fmt::Arguments<'_>) -> Error {
    Error::invalid(format_args!("{what} is too far on for a stream; start at a lower one"))
}
