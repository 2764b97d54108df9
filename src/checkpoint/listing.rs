//! Which checkpoints there are, and which is the latest.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::sync::OnceCell;

use super::{
    Checkpoints, StoreContext,
    history::History,
    layout::Attempt,
    scan::{self, Commit, MAX_IN_FLIGHT},
    staged::{self, StagedPart},
};
use crate::{
    Result,
    format::stored::checkpoint::{self, LAST_ORDER},
    sys::{Lock, spawn, unblock},
};

/// How far a checkpoint has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CheckpointState {
    /// Synced to this node's disk, and not in the store yet.
    Staged,
    /// Every file of every rank is in the store.
    Committed,
}

/// One checkpoint of a store.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The name that it was saved under.
    pub name: String,
    /// How far it has come.
    pub state: CheckpointState,
    /// Its files are in `STORE/NAME/ATTEMPT/`.
    pub attempt: String,
    /// When its save began, by the store's clock once it is committed.
    pub saved: SystemTime,
    /// The number of its writers.
    pub world_size: u64,
    /// Its files. Of a staged checkpoint, only those on this node count.
    pub files: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Its commit record cannot be read, so the three numbers are 0. Only loading checks the files.
    pub damaged: bool,
}

/// What has come of a save with several writers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum SaveOutcome {
    /// It is committed, or this program's later saves have taken its place.
    Over,
    /// Other ranks' parts are missing.
    Waiting,
    /// Someone else has deleted it, or its attempt was used twice.
    Lost,
}

impl Checkpoint {
    pub(super) fn committed(name: &str, commit: &Commit) -> Self {
        let summary = commit.summary.as_ref();
        let (world_size, files, bytes) = summary
            .map_or((0, 0, 0), |summary| (summary.head.world_size, summary.files, summary.bytes));
        Self {
            name: name.to_owned(),
            state: CheckpointState::Committed,
            attempt: commit.attempt.clone(),
            saved: time_of(commit.order),
            world_size,
            files,
            bytes,
            damaged: summary.is_err(),
        }
    }
}

impl Checkpoints {
    /// The committed checkpoints and those staged on this node, oldest first. If some are staged
    /// and the store is down, it gives those alone, with a warning.
    pub async fn list(&self) -> Result<Vec<Checkpoint>> {
        let context = self.0.context.clone();
        spawn(async move {
            // The disk first, or one that commits meanwhile could be missed in both places.
            let mut all = staged(&context).await?;
            match context.scan().await {
                Ok(scan) => {
                    for (name, commit) in scan.committed() {
                        all.retain(|it| (it.name.as_str(), &it.attempt) != (name, &commit.attempt));
                        all.push(Checkpoint::committed(name, commit));
                    }
                }
                Err(error) if all.is_empty() || !error.is_transient() => return Err(error),
                Err(error) => tracing::warn!("only staged checkpoints are listed: {error}"),
            }
            // Ties among the committed ones stay as they are.
            all.sort_by_key(|it| it.saved);
            Ok(all)
        })
        .await
    }

    /// The committed checkpoint of this name, if there is one.
    pub async fn committed(&self, name: &str) -> Result<Option<Checkpoint>> {
        checkpoint::check_name(name)?;
        let (context, name) = (self.0.context.clone(), name.to_owned());
        spawn(async move {
            let named = scan::look_up(&context.store, &name).await?;
            Ok(named.current().map(|commit| Checkpoint::committed(&name, commit)))
        })
        .await
    }

    /// A save of this program's, if its upload has found it to be its name's checkpoint.
    #[doc(hidden)]
    pub fn delivered(&self, name: &str, attempt: &str) -> Option<Checkpoint> {
        let commit = self.0.context.tracker.locked().seen_committed(name, attempt)?;
        Some(Checkpoint::committed(name, &commit))
    }

    /// What has come of these saves, by name and attempt, whose parts this program has delivered.
    /// `None` if finding that out takes longer than `limit`.
    #[doc(hidden)]
    pub async fn outcomes(
        &self,
        saves: Vec<(String, String)>,
        limit: Duration,
    ) -> Result<Option<Vec<SaveOutcome>>> {
        let context = self.0.context.clone();
        let find = async move {
            let (history, context) = (&OnceCell::new(), &*context);
            let ask = |(name, id): (String, String)| async move {
                outcome(context, Attempt { name: &name, id: &id }, history).await
            };
            stream::iter(saves).map(ask).buffered(MAX_IN_FLIGHT).boxed().try_collect().await
        };
        spawn(async move { tokio::time::timeout(limit, find).await.ok().transpose() }).await
    }
}

/// `history` is read only if it is needed.
async fn outcome(
    context: &StoreContext,
    attempt: Attempt<'_>,
    history: &OnceCell<History>,
) -> Result<SaveOutcome> {
    let (store, Attempt { name, id }) = (&*context.store, attempt);
    if context.tracker.locked().seen_committed(name, id).is_some() {
        return Ok(SaveOutcome::Over);
    }
    let named = scan::look_up(store, name).await?;
    if named.commit_of(id).is_some() || context.has_replaced(attempt).await? {
        return Ok(SaveOutcome::Over);
    }
    let history = history.get_or_try_init(|| History::read_unless_damaged(store)).await?;
    Ok(if history.has_abandoned(name, id) || named.has(&attempt.void()) {
        SaveOutcome::Lost
    } else if named.attempts.iter().any(|it| it == id) {
        SaveOutcome::Waiting
    } else {
        let later = context.later_saves(attempt, 1).await?;
        // It may have been committed long ago, and deleted by hand.
        match context.tracker.locked().successors(&later, name, id) {
            0 => SaveOutcome::Lost,
            _ => SaveOutcome::Over,
        }
    })
}

/// With the parts of one attempt added up.
pub(super) async fn staged(context: &Arc<StoreContext>) -> Result<Vec<Checkpoint>> {
    let context = context.clone();
    unblock(move || {
        let mut all = Vec::<Checkpoint>::new();
        for (_, part) in staged::parts(&context.area, &context.prefix)? {
            let part = part.inspect_err(|error| tracing::warn!("{error}"));
            let Some(StagedPart { record, target, .. }) = part.ok().filter(|part| !part.sent)
            else {
                continue;
            };
            let (files, bytes, head) = (record.files.len() as u64, record.bytes(), record.head);
            match all.iter_mut().find(|it| it.name == head.name && it.attempt == head.attempt) {
                Some(it) => {
                    (it.files, it.bytes) = (it.files + files, it.bytes.saturating_add(bytes))
                }
                None => all.push(Checkpoint {
                    name: head.name,
                    state: CheckpointState::Staged,
                    attempt: head.attempt,
                    saved: time_of(head.order.max(target.began.after).min(LAST_ORDER)),
                    world_size: head.world_size,
                    files,
                    bytes,
                    damaged: false,
                }),
            }
        }
        Ok(all)
    })
    .await?
}

fn time_of(order: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(order)
}
