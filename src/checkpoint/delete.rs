//! Deletes an attempt from the store: the files that its records name, and then those records.

use std::collections::BTreeMap;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{
    layout::{Attempt, BEGUN, NumberedName, PART},
    scan::{self, MAX_IN_FLIGHT, NameState},
};
use crate::{
    Object, Result,
    format::stored::checkpoint::{self, Head, LONGEST_LINE},
    source::is_temporary,
    store::Uploader,
};

/// A file on its way, as it is noted in the store.
#[derive(Serialize, Deserialize)]
pub(super) struct OpenUpload {
    pub path: String,
    /// Empty unless it is in parts.
    pub upload: String,
}

/// Each record goes after what it names, so that the next pruner can finish the work.
pub(super) async fn remove(store: &Uploader, attempt: Attempt<'_>) -> Result<()> {
    let records = store.list(&attempt.records()).await?;
    let notes = abort_uploads(store, attempt, None, &records).await?;
    let mut named: BTreeMap<_, _> = notes.iter().map(|(_, path)| (path.clone(), None)).collect();
    let records_of = |name: NumberedName| -> Vec<Object> {
        let key_of = |rank| name.key(&attempt.records(), rank);
        let is_one = |it: &&Object| name.number_in(&it.key).is_some_and(|at| it.key == key_of(at));
        records.iter().filter(is_one).cloned().collect()
    };
    let (parts, begun) = (records_of(PART), records_of(BEGUN));
    let read = stream::iter([&begun[..], &parts].concat()).map(|list| async move {
        scan::unless_damaged(scan::record(store, &list.key, list.size).await)
    });
    let mut lists = read.buffered(MAX_IN_FLIGHT).boxed();
    while let Some(list) = lists.try_next().await? {
        let files = list.into_iter().flat_map(|list| list.files);
        named.extend(files.map(|file| (file.path, Some(file.size))));
    }
    // A file of another size has been put in its place.
    let is_own = |(path, size): &(String, u64)| {
        is_temporary(path)
            || named.get(path).is_some_and(|said| said.is_none_or(|said| said == *size))
    };
    let files = scan::stored_files(store, attempt).await?.into_iter().filter(is_own);
    store.delete(&files.map(|(path, _)| attempt.file(&path)).collect::<Vec<_>>()).await?;

    let temporary = records.iter().map(|it| &it.key).filter(|key| is_temporary(key)).cloned();
    let rest = notes.into_iter().map(|(key, _)| key).chain(temporary);
    store.delete(&rest.chain(parts.into_iter().map(|it| it.key)).collect::<Vec<_>>()).await?;
    store.delete(&begun.into_iter().map(|it| it.key).collect::<Vec<_>>()).await
}

/// Deletes what a draft that was never staged has sent. A full disk may have kept it from being
/// staged and not from being delivered, and then it all stays.
pub(super) async fn abandon(store: &Uploader, head: &Head) -> Result<()> {
    let attempt = Attempt::of(head);
    let (named, records) = scan::look_up_with_records(store, attempt).await?;
    if named.commit_of(attempt.id).is_some()
        || records.iter().any(|it| it.key == attempt.part(head.rank))
    {
        return Ok(());
    }
    if head.world_size == 1 {
        return remove(store, attempt).await;
    }
    let (notes, paths): (Vec<_>, Vec<_>) =
        abort_uploads(store, attempt, Some(head.rank), &records).await?.into_iter().unzip();
    store.delete(&paths.iter().map(|path| attempt.file(path)).collect::<Vec<_>>()).await?;
    store.delete(&notes).await
}

/// Deletes the marks that have outlived their attempts, as after a kill.
pub(super) async fn remove_idle_marks(store: &Uploader, named: &NameState) -> Result<()> {
    let ids = named.attempts.iter().chain(named.void_commits.iter().flat_map(|(_, id)| id));
    let starts: Vec<_> = ids.map(|id| Attempt { name: &named.name, id }.marks()).collect();
    let idle = named.marks.iter().filter(|key| !starts.iter().any(|start| key.starts_with(start)));
    store.delete(&idle.cloned().collect::<Vec<_>>()).await
}

/// Aborts the uploads of one rank, or of all, that are noted among `records`. Gives each note's key
/// and the path that it names.
pub(super) async fn abort_uploads(
    store: &Uploader,
    attempt: Attempt<'_>,
    rank: Option<u64>,
    records: &[Object],
) -> Result<Vec<(String, String)>> {
    let start = attempt.uploads(rank);
    let is_note = |it: &&Object| it.key.starts_with(&start) && it.size <= LONGEST_LINE;
    let keys: Vec<_> = records.iter().filter(is_note).map(|note| note.key.clone()).collect();
    let abort = |key: String| async move {
        let line = store.get(&key, None).await?.unwrap_or_default();
        let open = checkpoint::unseal(&line).ok();
        let open = open.filter(|it: &OpenUpload| checkpoint::check_path(&it.path).is_ok());
        if let Some(open) = open.as_ref().filter(|it| !it.upload.is_empty()) {
            store.abort(&attempt.file(&open.path), &open.upload).await?;
        }
        Ok(open.map(|it| (key, it.path)))
    };
    let aborted: Result<Vec<_>> =
        stream::iter(keys).map(abort).buffered(MAX_IN_FLIGHT).try_collect().boxed().await;
    Ok(aborted?.into_iter().flatten().collect())
}
