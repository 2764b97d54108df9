//! Turns saved states into the state of one rank of the job that goes on.

use std::num::NonZeroU64;

use crate::{
    Error, LoaderState, Result,
    format::stored::{
        digest::differ,
        state::{Run, StageMark, Standing, check_version},
    },
    policy::{
        order::{progress::EpochProgress, share::Tail, stream::ENDLESS},
        schedule::allowance::Allowance,
    },
};

/// The positions that some ranks may have yet to reach and others have passed. Each is listed.
const MAX_BEHIND: u64 = 1 << 27;

/// `fresh` is the loader's state without them, and `items` how many it serves among all ranks.
pub(super) fn resume(
    states: &[LoaderState],
    fresh: LoaderState,
    items: u64,
) -> Result<LoaderState> {
    let run = &fresh.run;
    let refuse = |why: &str| Error::invalid(format_args!("the loader cannot resume: {why}"));
    let first = states.first().ok_or_else(|| refuse("no state was given"))?;
    let (world_size, share) = (first.run.share.world_size, run.share);
    let per_node = |run: &Run| run.partition.map(|sharing| sharing.ranks_per_node);
    for state in states {
        check_version(state.version)?;
        let saved = &state.run;
        if saved.shuffle == run.shuffle {
            stream_difference(state, run).map_or(Ok(()), |why| Err(refuse(&why)))?;
        }
        if saved.fingerprint != run.fingerprint {
            return Err(refuse(
                "its state is of another dataset, or samples were added or removed since",
            ));
        }
        if differ(&state.digest, &fresh.digest) {
            return Err(refuse(
                "its state is of another dataset, with the same names and other contents; open the one that it was saved with, or begin an epoch without the state",
            ));
        }
        if (saved.seed, saved.shuffle) != (run.seed, run.shuffle) {
            return Err(refuse(&format!(
                "its state has seed {} and shuffle {:?}, but it has seed {} and shuffle {:?}",
                saved.seed, saved.shuffle, run.seed, run.shuffle
            )));
        }
        if saved.mixing != run.mixing {
            let span = |run: &Run| run.mixing.map_or(0, |mixing| mixing.span);
            return Err(refuse(&format!(
                "its state has a span of {}, but it has {} or reads other columns",
                span(saved),
                span(run)
            )));
        }
        let exchange = |run: &Run| run.partition.map(|sharing| (sharing.exchange_ppm, sharing.run));
        if exchange(saved) != exchange(run) {
            let words = |run| match exchange(run) {
                Some((ppm, _)) => format!("a partition that exchanges {}%", ppm as f64 / 1e4),
                None => "no partition".to_owned(),
            };
            return Err(refuse(&format!(
                "its state has {}, but it has {} or reads other columns",
                words(saved),
                words(run)
            )));
        }
        let sound = (saved.share.world_size, per_node(saved)) == (world_size, per_node(&first.run))
            && saved.is_sound()
            && state.standing.as_ref().is_none_or(|at| {
                at.shared_len(items).is_none_or(|len| {
                    len <= ENDLESS
                        && at.rest.fits(len)
                        && at.progress.fits(saved.turn().len(len, &at.rest))
                })
            });
        if !sound {
            return Err(refuse("a state is damaged, or the states are not of one job"));
        }
    }

    if (world_size, per_node(&first.run)) == (share.world_size, per_node(run)) {
        if let Some(own) = states.iter().find(|state| state.run.share.rank == share.rank) {
            return Ok(LoaderState { run: fresh.run, digest: fresh.digest, ..own.clone() });
        }
        // Many scripts save on rank 0 alone. Its place is every rank's where nothing can be owed.
        let mut state =
            LoaderState { run: run.clone(), digest: fresh.digest.clone(), ..first.clone() };
        let Some(at) = &mut state.standing else { return Ok(state) };
        if let Some(len) = at.shared_len(items).filter(|_| share.tail != Tail::Keep) {
            if at.progress.served() == 0 {
                at.progress = at.rest.start(len, run.turn());
                return Ok(state);
            }
            let in_step = first.exact && at.progress.late.is_empty();
            if in_step || at.progress.served() == first.run.turn().len(len, &at.rest) {
                return Ok(state);
            }
        }
        return Err(refuse(&format!(
            "it is rank {}, but the state is rank {}'s and from the middle of an epoch; save each rank's state, or resume from an epoch's end",
            share.rank, first.run.share.rank
        )));
    }

    let mut ranks: Vec<&LoaderState> = states.iter().collect();
    ranks.sort_by_key(|state| state.run.turn().rank);
    let is_in_step = |at: &Standing| {
        let is_stream = at.is_endless() || first.run.stream.is_some();
        is_stream
            && first.exact
            && at.progress.late.is_empty()
            && first.run.share.tail != Tail::Keep
    };
    let are_all = ranks.iter().map(|state| state.run.turn().rank).eq(0..world_size);
    let stands_for_all = first.standing.as_ref().is_none_or(is_in_step);
    if !are_all && stands_for_all {
        ranks = vec![first; world_size as usize];
    } else if !are_all {
        let on_nodes =
            |run| per_node(run).map_or(String::new(), |each| format!(" ({each} a node)"));
        return Err(refuse(&format!(
            "going from {world_size} ranks{} to {}{} takes the state of each of the {world_size}, once, and {} were given",
            on_nodes(&first.run),
            share.world_size,
            on_nodes(run),
            states.len()
        )));
    }
    let total = |count: fn(&Allowance) -> u64| {
        ranks.iter().fold(0u64, |sum, state| sum.saturating_add(count(&state.allowance)))
    };
    let allowance = Allowance { planned: total(|a| a.planned), replaced: total(|a| a.replaced) }
        .part(share.rank, share.world_size);
    let Some(at) = &first.standing else { return Ok(LoaderState { allowance, ..fresh }) };
    let same_epoch = |other: &&Standing| {
        (other.epoch, &other.rest, &other.order, other.dealt)
            == (at.epoch, &at.rest, &at.order, at.dealt)
    };
    let progress: Option<Vec<&EpochProgress>> = ranks
        .iter()
        .map(|state| Some(&state.standing.as_ref().filter(same_epoch)?.progress))
        .collect();
    let (progress, items) = progress.zip(at.shared_len(items)).ok_or_else(|| {
        refuse("another world size takes states from one epoch, and none with an order of its own")
    })?;
    let furthest = progress.iter().map(|it| it.cursor).max().unwrap_or(0);
    let behind = progress.iter().map(|it| furthest - it.cursor).fold(0, u64::saturating_add);
    if behind > MAX_BEHIND {
        return Err(refuse("the ranks' states are far apart; give those of one checkpoint"));
    }
    let mut rest = at.rest.after(items, &progress);
    if let Some(sharing) = first.run.partition.filter(|_| !rest.is_whole()) {
        rest.nodes = rest.nodes.or(NonZeroU64::new(sharing.node(first.run.share).1));
    }
    // What a finished epoch dropped or padded is not served by the new ranks either.
    if ranks
        .iter()
        .zip(&progress)
        .all(|(state, progress)| progress.served() == state.run.turn().len(items, &at.rest))
    {
        (rest.head, rest.late, rest.from) = (Vec::new(), 0, items);
    } else if run.mixing.is_some()
        && run.lanes().is_none()
        && at.order.is_none()
        && !rest.is_whole()
    {
        return Err(refuse(
            "under the block shuffle the world size can change only between epochs",
        ));
    }
    let (exact, progress) = (rest.late == 0, rest.start(items, run.turn()));
    let mut standing = Standing { rest, progress, ..at.clone() };
    if standing.is_endless() && standing.rest.head.is_empty() {
        standing.go_to(standing.rest.from, share.world_size);
    }
    Ok(LoaderState { exact, standing: Some(standing), allowance, ..fresh })
}

/// Why a state is not of the stream of `run`. Stages that it has yet to reach may have changed.
fn stream_difference(state: &LoaderState, run: &Run) -> Option<String> {
    let (saved, ours) = match (&state.run.stream, &run.stream) {
        (Some(saved), Some(ours)) => (saved, ours),
        (None, None) => return None,
        (Some(_), None) => return Some("its state is of a mixture, or was saved with lanes or a number of samples, and this loader has none of those".into()),
        (None, Some(_)) => return Some("its state is of a dataset's own epochs, and this loader has a mixture, lanes or a number of samples".into()),
    };
    let at = state.standing.as_ref();
    let reached = at.map_or(0, |at| {
        let first = if at.is_endless() { 0 } else { at.epoch.saturating_mul(saved.samples) };
        let dealt = at.progress.cursor.saturating_mul(state.run.share.world_size);
        let within = at.rest.from.saturating_add(dealt);
        let within = if at.is_endless() { within } else { within.min(saved.samples) };
        first.saturating_add(within)
    });
    let begun = |stages: &[StageMark]| stages.iter().take_while(|it| it.0 < reached.max(1)).count();
    let (then, now) = (&saved.stages[..begun(&saved.stages)], &ours.stages[..begun(&ours.stages)]);
    if let Some(nth) = (0..then.len().max(now.len())).find(|&nth| then.get(nth) != now.get(nth)) {
        let from = [then, now].iter().filter_map(|stages| Some(stages.get(nth)?.0)).min()?;
        let what = match (then.get(nth), now.get(nth)) {
            (Some(then), Some(now)) if then.0 == now.0 && then.1 != now.1 => {
                "other sources, or sources with other samples or names,"
            }
            _ => "other weights",
        };
        return Some(format!(
            "its state is of another mixture, which has {what} from position {from}; give the mixture that it was saved with, and make any change as a stage from position {reached} or later"
        ));
    }
    if saved.lanes != ours.lanes {
        let [then, now] = [saved, ours].map(|terms| terms.lanes.unwrap_or(0));
        return Some(format!("its state has {then} lanes, but it has {now}"));
    }
    (saved.samples != ours.samples && at.is_some_and(|at| !at.is_endless())).then(|| {
        format!("its state has epochs of {} samples, but it has {}", saved.samples, ours.samples)
    })
}
