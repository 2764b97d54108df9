//! Takes one rank's part to the store, and commits if it was the last.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    AT_ONCE, Shared,
    layout::{self, Attempt},
    prune,
    staged::Part,
    survey::{self, LOOKS, Named},
    upload,
};
use crate::{
    Error, ErrorKind, Object, Result,
    fetch::Outlet,
    format::checkpoint::{Head, LARGEST_RECORD, Record, Summary},
    policy::retention::{self, Verdict},
    spelling::option,
};

/// Does whatever is left to do, so that it can be run again after a kill at any point.
pub(super) async fn deliver(shared: &Shared, part: &Part) -> Result<()> {
    let (store, head) = (&*shared.store, &part.record.head);
    let (mut named, mut horizon) = survey::look_up(store, &head.name).await?;
    let mut verdict = named.judge(head, horizon);
    refuse(shared, part, verdict, &named)?;
    if verdict == Verdict::Committed {
        check_is_in(store, part, &named).await?;
    } else if verdict == Verdict::Open {
        let first_try = announce(store, head).await?;
        upload::send_files(shared, part, first_try).await?;
        let attempt = Attempt::of(head);
        store.put(&attempt.part(head.rank), part.record.encode().into()).await?;
        // Each rank lists after it has written, so the last one sees all.
        let records = store.list(&attempt.records()).await?;
        if let Err(error) = prune::abort_uploads(store, attempt, Some(head.rank), &records).await {
            tracing::warn!("{error}; it is tried again when the checkpoint is pruned");
        }
        let whole = gather(store, head, &records).await;
        (named, horizon) = survey::look_up(store, &head.name).await?;
        verdict = named.judge(head, horizon);
        if verdict == Verdict::Open {
            let Some(whole) = whole? else { return Ok(()) };
            (verdict, named, horizon) = commit(store, &whole, named, horizon).await?;
        }
        refuse(shared, part, verdict, &named)?;
    }
    crate::meters::COMMITTED.add((verdict == Verdict::Committed).into());
    if verdict != Verdict::Committed {
        let newer =
            if verdict == Verdict::Pruned { "enough newer ones are" } else { "a later save is" };
        tracing::warn!(
            "checkpoint {} is dropped, as {newer} committed in {}",
            head.name,
            store.name()
        );
    }
    if let Err(error) = tidy(store, part, verdict, named, horizon).await {
        tracing::warn!("old checkpoints stay until the next commit: {error}");
    }
    Ok(())
}

/// Says in the store that this rank has begun. False if it had said so before.
pub(super) async fn announce(store: &Outlet, head: &Head) -> Result<bool> {
    let key = Attempt::of(head).begun(head.rank);
    let begun = Record { head: head.clone(), files: Vec::new() };
    if store.create(&key, begun.encode().into()).await? {
        return Ok(true);
    }
    let found = store.get(&key, None).await?.ok_or_else(|| survey::restless(store))?;
    let theirs = Summary::parse(&found).map_err(|error| survey::about(&key, &error))?;
    if theirs.head.writer == head.writer { Ok(false) } else { Err(attempt_is_used(head)) }
}

pub(super) fn attempt_is_used(head: &Head) -> Error {
    Error::new(
        ErrorKind::AlreadyExists,
        format_args!(
            "rank {} has saved {} under the attempt {} before; give each try a new attempt",
            head.rank, head.name, head.attempt
        ),
    )
}

pub(super) fn name_is_taken(store: &Outlet, name: &str, state: &str) -> Error {
    Error::new(
        ErrorKind::AlreadyExists,
        format_args!(
            "{} has a {state} checkpoint named {name}; choose another name, or use {}",
            store.name(),
            option("overwrite").on()
        ),
    )
}

fn refuse(shared: &Shared, part: &Part, verdict: Verdict, named: &Named) -> Result<()> {
    let head = &part.record.head;
    let winner = named.standing.as_ref().and_then(|commit| commit.summary.as_ref().ok());
    let is_meant = head.overwrite || winner.is_some_and(|winner| winner.head.overwrite);
    // Whoever is still waiting for a save must not take another's commit for their own.
    let lost_a_race = verdict == Verdict::Overtaken && part.fresh && !is_meant;
    if verdict == Verdict::Taken || lost_a_race {
        return Err(name_is_taken(&shared.store, &head.name, "committed"));
    }
    Ok(())
}

/// A commit under this part's attempt holds this very part, unless the attempt was given twice.
async fn check_is_in(store: &Outlet, part: &Part, named: &Named) -> Result<()> {
    let head = &part.record.head;
    let commit = named.standing.as_ref().ok_or_else(|| survey::restless(store))?;
    let whole = survey::record(store, &commit.key, commit.size).await?;
    let whole = whole.ok_or_else(|| survey::restless(store))?;
    let ours = whole.files.iter().filter(|file| file.rank == head.rank);
    if whole.head.world_size == head.world_size && ours.eq(&part.record.files) {
        return Ok(());
    }
    Err(attempt_is_used(head))
}

/// The whole checkpoint, if every part's record is among `records` and every file is in the store.
async fn gather(store: &Outlet, head: &Head, records: &[Object]) -> Result<Option<Record>> {
    let parts: BTreeMap<u64, Object> = (records.iter())
        .filter_map(|record| Some((layout::part_rank_of(&record.key)?, record.clone())))
        .collect();
    let cannot =
        |error: Error| Error::corrupt(format_args!("its parts do not make a whole: {error}"));
    if let Some(rank) = parts.keys().next_back().filter(|&&rank| rank >= head.world_size) {
        return Err(cannot(Error::invalid(format_args!(
            "it has a rank {rank} and a world size of {}; save it again, with one world size and a new attempt",
            head.world_size
        ))));
    }
    if (parts.len() as u64) < head.world_size {
        return Ok(None);
    }
    if parts.values().fold(0, |sum: u64, part| sum.saturating_add(part.size)) > LARGEST_RECORD {
        return Err(cannot(Error::invalid("they name over a million files; save fewer")));
    }
    let read = stream::iter(parts.into_values()).map(|part| async move {
        survey::record(store, &part.key, part.size).await?.ok_or_else(|| survey::restless(store))
    });
    let whole = Record::join(read.buffered(AT_ONCE).try_collect().await?).map_err(cannot)?;
    if whole.files.is_empty() {
        return Err(cannot(Error::invalid("no rank saved a file")));
    }
    let stored = upload::stored_files(store, head).await?;
    match whole.files.iter().find(|file| stored.get(&file.path) != Some(&file.size)) {
        None => Ok(Some(whole)),
        Some(file) => Err(cannot(Error::new(
            ErrorKind::NotFound,
            format_args!(
                "{} of rank {} is gone from the store; save it again",
                file.path, file.rank
            ),
        ))),
    }
}

/// Creates the commit record, unless a rival's gets in first, and says how the name stands then.
async fn commit(
    store: &Outlet,
    whole: &Record,
    mut named: Named,
    mut horizon: u64,
) -> Result<(Verdict, Named, u64)> {
    let bytes = crate::Bytes::from(whole.encode());
    for _ in 0..LOOKS {
        let verdict = named.judge(&whole.head, horizon);
        if verdict != Verdict::Open {
            return Ok((verdict, named, horizon));
        }
        let last = named.generations.last().copied().unwrap_or(0);
        let key = layout::commit(&named.name, retention::next_generation(last, horizon));
        store.create(&key, bytes.clone()).await?;
        (named, horizon) = survey::look_up(store, &whole.head.name).await?;
    }
    Err(survey::restless(store))
}

/// Deletes what this commit replaced, or this attempt if it came too late, and prunes.
async fn tidy(
    store: &Outlet,
    part: &Part,
    verdict: Verdict,
    mut named: Named,
    horizon: u64,
) -> Result<()> {
    let head = &part.record.head;
    if verdict != Verdict::Committed {
        // A pruner may have taken its records while its files were still arriving.
        announce(store, head).await?;
        named.attempts = vec![head.attempt.clone()];
    }
    prune::clear(store, &named, horizon).await?;
    match part.target.keep.filter(|_| verdict == Verdict::Committed) {
        Some(keep) => prune::prune(store, keep).await,
        None => Ok(()),
    }
}
