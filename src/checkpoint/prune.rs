//! Deletes what readers ignore for good. It may be killed at any point and run by many at once.

use serde::{Deserialize, Serialize};

use super::{
    layout::{self, Attempt},
    survey::{self, Commit, Named},
};
use crate::{
    Object, Result,
    fetch::Outlet,
    format::checkpoint::{self, LONGEST_LINE},
    policy::retention,
};

/// An open multipart upload, as it is noted in the store.
#[derive(Serialize, Deserialize)]
pub(super) struct OpenUpload {
    pub path: String,
    pub upload: String,
}

/// Keeps the newest `keep` commits and all that was saved after the oldest of them.
pub(super) async fn prune(store: &Outlet, keep: u64) -> Result<()> {
    let survey = survey::survey(store).await?;
    let whole = survey.committed().into_iter().filter(|(_, commit)| commit.summary.is_ok());
    let orders = whole.map(|(_, commit)| commit.order).collect();
    let horizon = retention::horizon(orders, keep, survey.horizon);
    if horizon > survey.horizon {
        store.put(&layout::horizon(horizon), "".into()).await?;
    }
    for named in &survey.names {
        clear(store, named, horizon).await?;
    }
    // The mark before this one stays, because a folder's listing may miss a file that appears
    // while it runs.
    let mut marks = survey::horizons(store).await?;
    marks.sort_unstable();
    marks.truncate(marks.len().saturating_sub(2));
    store.delete(&marks.into_iter().map(layout::horizon).collect::<Vec<_>>()).await
}

/// Deletes a name's dead commits, and then its dead attempts.
pub(super) async fn clear(store: &Outlet, named: &Named, horizon: u64) -> Result<()> {
    let live = named.committed(horizon);
    if live.is_some_and(|commit| commit.summary.is_err()) {
        return Ok(());
    }
    let mut commits: Vec<_> = named
        .generations
        .iter()
        .map(|&generation| layout::commit(&named.name, generation))
        .collect();
    commits.retain(|key| live.is_none_or(|live| live.key != *key));
    store.delete(&commits).await?;
    for id in &named.attempts {
        if live.is_some_and(|live| live.attempt == *id) {
            continue;
        }
        let attempt = Attempt { name: &named.name, id };
        let records = store.list(&attempt.records()).await?;
        // A pruner that was killed may have left only parts.
        let rank_of = |key: &str| layout::begun_rank_of(key).or(layout::part_rank_of(key));
        let Some(head) = survey::any_head(store, &records, rank_of).await? else { continue };
        if retention::is_dead(survey::save_of(&head), live.map(Commit::save), horizon) {
            remove(store, attempt, &records).await?;
        }
    }
    Ok(())
}

/// The records that say how old it is go last, so that the next pruner can finish the work.
pub(super) async fn remove(store: &Outlet, attempt: Attempt<'_>, records: &[Object]) -> Result<()> {
    abort_uploads(store, attempt, None, records).await?;
    let files = store.list(&attempt.files()).await?;
    store.delete(&files.into_iter().map(|file| file.key).collect::<Vec<_>>()).await?;
    let keys = records.iter().map(|record| record.key.clone());
    let (begun, others): (Vec<_>, Vec<_>) =
        keys.partition(|key| layout::begun_rank_of(key).is_some());
    store.delete(&others).await?;
    store.delete(&begun).await
}

/// Aborts the uploads of one rank, or of all, that are noted among `records`.
pub(super) async fn abort_uploads(
    store: &Outlet,
    attempt: Attempt<'_>,
    rank: Option<u64>,
    records: &[Object],
) -> Result<()> {
    let (start, mut notes) = (attempt.uploads(rank), Vec::new());
    for note in records {
        if !note.key.starts_with(&start) || note.size > LONGEST_LINE {
            continue;
        }
        let line = store.get(&note.key, None).await?.unwrap_or_default();
        if let Ok(OpenUpload { path, upload }) = checkpoint::unseal(&line)
            && checkpoint::check_path(&path).is_ok()
        {
            store.abort(&attempt.file(&path), &upload).await?;
        }
        notes.push(note.key.clone());
    }
    store.delete(&notes).await
}
