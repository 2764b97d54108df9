//! Which checkpoint is the latest, for one caller or for all ranks of a job.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{
    Checkpoints, StoreContext,
    index::Index,
    layout,
    scan::{self, Commit, MAX_IN_FLIGHT, MAX_RESCANS, StoreScan},
};
use crate::{
    Result,
    format::stored::checkpoint,
    store::Uploader,
    sys::{Lock, spawn},
};

/// When a store has twice as many jobs' answers, the newest of them stay.
const ANSWERS_KEPT: usize = 64;

/// What the first rank to ask found.
#[derive(Serialize, Deserialize)]
struct AgreedLatest {
    latest: Option<String>,
}

impl Checkpoints {
    /// The name of the newest committed checkpoint by the order of saving.
    pub async fn latest(&self) -> Result<Option<String>> {
        let context = self.0.context.clone();
        spawn(async move { Ok(find(&context).await?.map(|(name, _)| name)) }).await
    }

    /// The same for the ranks of one job, which all get the answer of the first to ask, even if a
    /// checkpoint commits meanwhile. `job` names this start of the job, and is never used again.
    pub async fn latest_for(&self, job: &str) -> Result<Option<String>> {
        checkpoint::check_job(job)?;
        let (context, key) = (self.0.context.clone(), layout::answer(job));
        spawn(async move {
            let store = &context.store;
            let mut line = store.get(&key, None).await?;
            if line.is_none() {
                let answer = AgreedLatest { latest: find(&context).await?.map(|(name, _)| name) };
                let is_first = store.create(&key, checkpoint::seal(&answer).into()).await?;
                line = store.get(&key, None).await?;
                if is_first && let Err(error) = forget_old_answers(store, &key).await {
                    tracing::warn!("the answers that earlier jobs got stay: {error}");
                }
            }
            let line = line.ok_or_else(|| scan::changes_too_fast(store))?;
            let answer = checkpoint::unseal::<AgreedLatest>(&line);
            Ok(answer.map_err(|error| scan::bad_record(&key, &error))?.latest)
        })
        .await
    }
}

/// A name may be looked at just before its commit, and the one before it just after that has pruned
/// it. So the search is repeated until it meets no name without a commit that it has not met before.
pub(super) async fn find(context: &StoreContext) -> Result<Option<(String, Commit)>> {
    let (store, mut seen) = (&*context.store, StoreScan { names: BTreeMap::new() });
    let mut is_settled = false;
    for _ in 0..MAX_RESCANS {
        let index = Index::read(store).await?;
        context.tracker.locked().learn(&index);
        // Users copy over names such as `best`, of which the index is not told.
        let bound = |name: &str| index.bound(name).filter(|_| name.contains(char::is_numeric));
        let mut bounded: Vec<_> =
            index.names.iter().filter_map(|it| Some((bound(it)?, it))).collect();
        bounded.sort_unstable_by_key(|&(bound, _)| Reverse(bound));
        let unbounded = index.names.iter().filter(|name| bound(name).is_none());
        let is_unknown = |name: &str| {
            let named = seen.names.get(name);
            named.is_none_or(|named| named.current().is_none() && index.bound(name).is_some())
        };
        let wanted = unbounded.filter(|name| is_unknown(name)).cloned().collect();
        let lacking_before = lacking(&seen);
        seen.names.extend(scan::of(store, wanted).await?.names);
        for (bound, name) in bounded {
            if seen.committed().last().is_some_and(|(_, commit)| commit.order > bound) {
                break;
            }
            if seen.current(name).is_none() {
                seen.names.insert(name.clone(), scan::look_up(store, name).await?);
            }
        }
        is_settled = lacking(&seen).is_subset(&lacking_before);
        if is_settled {
            break;
        }
    }
    context.tracker.locked().learn_from(&seen);
    match seen.committed().pop() {
        None if !is_settled => Err(scan::changes_too_fast(store)),
        latest => Ok(latest.map(|(name, commit)| (name.to_owned(), commit.clone()))),
    }
}

fn lacking(seen: &StoreScan) -> BTreeSet<String> {
    seen.names.values().filter(|it| it.current().is_none()).map(|it| it.name.clone()).collect()
}

/// `own` is the key of one that stays in any case.
async fn forget_old_answers(store: &Uploader, own: &str) -> Result<()> {
    let answers = store.children(&layout::answers()).await?.objects;
    if answers.len() < 2 * ANSWERS_KEPT {
        return Ok(());
    }
    let keys = answers.into_iter().map(|it| format!("{}/{}", layout::answers(), it.key));
    let date = |key: String| async move {
        let read = store.read(&key, None).await?;
        let answer = read.filter(|it| checkpoint::unseal::<AgreedLatest>(&it.bytes).is_ok());
        Ok::<_, crate::Error>(answer.map(|it| (it.modified, key)))
    };
    let keys: Vec<_> = keys.filter(|key| key != own).collect();
    let dated = stream::iter(keys).map(date).buffer_unordered(MAX_IN_FLIGHT).boxed();
    let mut dated: Vec<_> = dated.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
    dated.sort_unstable();
    dated.truncate(dated.len().saturating_sub(ANSWERS_KEPT));
    store.delete(&dated.into_iter().map(|(_, key)| key).collect::<Vec<_>>()).await
}
