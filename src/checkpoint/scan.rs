//! What a store says is committed.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};

use super::layout::{self, Attempt, BEGUN, COMMIT, NumberedName, PART};
use crate::{
    Error, ErrorKind, Object, Result,
    format::stored::checkpoint::{
        self, Head, LARGEST_RECORD, LONGEST_LINE, RECORDS, Record, Summary,
    },
    policy::{clock, retention::Save},
    source::Children,
    store::Uploader,
};

/// Files or records that one step has in flight.
pub(super) const MAX_IN_FLIGHT: usize = 32;
/// How often a scan is repeated because the store changed under it.
pub(super) const MAX_RESCANS: usize = 16;

/// One commit of a name.
#[derive(Debug, Clone)]
pub(super) struct Commit {
    pub key: String,
    pub size: u64,
    pub order: u64,
    /// When the store says that the record was written, in microseconds.
    written: Option<u64>,
    pub attempt: String,
    /// Or how the record is damaged. The order and the attempt are then those of its parts.
    pub summary: Result<Summary>,
}

impl Commit {
    pub fn save(&self) -> Save<'_> {
        let said = self.head().map_or(self.order, |head| head.order);
        Save { order: self.order, said, attempt: &self.attempt }
    }

    pub fn head(&self) -> Option<&Head> {
        self.summary.as_ref().ok().map(|summary| &summary.head)
    }
}

/// What the store holds under one name.
#[derive(Debug)]
pub(super) struct NameState {
    pub name: String,
    /// Those that count, in the order of saving. The last one is current.
    commits: Vec<Commit>,
    /// The keys of the other commit records, each with its attempt if it can be read.
    pub void_commits: Vec<(String, Option<String>)>,
    /// Of all its commit records, in order.
    pub generations: Vec<u64>,
    pub attempts: Vec<String>,
    /// The keys of its attempts' marks.
    pub marks: Vec<String>,
}

impl NameState {
    pub fn current(&self) -> Option<&Commit> {
        self.commits.last()
    }

    pub fn commit_of(&self, attempt: &str) -> Option<&Commit> {
        self.commits.iter().rfind(|commit| commit.attempt == attempt)
    }

    /// The keys of the commit records whose attempt is `wanted`.
    pub fn commit_keys(&self, wanted: impl Fn(Option<&str>) -> bool) -> Vec<String> {
        let counted =
            self.commits.iter().map(|commit| (&commit.key, Some(commit.attempt.as_str())));
        let all = self.void_commits.iter().map(|(key, id)| (key, id.as_deref())).chain(counted);
        all.filter(|&(_, id)| wanted(id)).map(|(key, _)| key.clone()).collect()
    }

    /// The heads of the commits that count, and came after this generation.
    pub fn heads_after(&self, generation: u64) -> impl Iterator<Item = &Head> {
        let later =
            self.commits.iter().filter(move |it| COMMIT.number_in(&it.key) > Some(generation));
        later.filter_map(Commit::head)
    }

    pub fn has(&self, mark: &str) -> bool {
        self.marks.iter().any(|key| key == mark)
    }
}

#[derive(Debug)]
pub(super) struct StoreScan {
    pub names: BTreeMap<String, NameState>,
}

impl StoreScan {
    pub fn current(&self, name: &str) -> Option<&Commit> {
        self.names.get(name)?.current()
    }

    /// Oldest first, and a copy before its original.
    pub fn committed(&self) -> Vec<(&str, &Commit)> {
        let mut all: Vec<_> = (self.names.values())
            .filter_map(|named| Some((named.name.as_str(), named.current()?)))
            .collect();
        all.sort_by_key(|&(name, commit)| {
            (commit.save(), commit.head().is_some_and(|head| head.name == name), name)
        });
        all
    }
}

/// Every name that is `wanted`. One may be looked at just before its commit, and the one before it
/// just after that has pruned it. So names without a commit are looked at until they stay the same.
pub(super) async fn scan(store: &Uploader, wanted: impl Fn(&str) -> bool) -> Result<StoreScan> {
    let mut names = BTreeMap::<String, NameState>::new();
    for _ in 0..MAX_RESCANS {
        let mut folders = self::names(store).await?;
        folders.retain(|name| {
            wanted(name) && names.get(name).is_none_or(|named| named.current().is_none())
        });
        let found = of(store, folders).await?.names;
        let is_settled = found.values().all(|now| {
            now.current().is_some()
                || names.get(&now.name).is_some_and(|was| was.attempts == now.attempts)
        });
        names.extend(found);
        if is_settled {
            return Ok(StoreScan { names });
        }
    }
    let scan = StoreScan { names };
    if scan.committed().is_empty() { Err(changes_too_fast(store)) } else { Ok(scan) }
}

/// The store's folders that may be checkpoints.
pub(super) async fn names(store: &Uploader) -> Result<Vec<String>> {
    let mut folders = store.children("").await?.folders;
    folders.retain(|name| checkpoint::check_name(name).is_ok());
    Ok(folders)
}

/// These names, each as it is at one moment.
pub(super) async fn of(store: &Uploader, names: Vec<String>) -> Result<StoreScan> {
    let look = |name: String| async move { look_up(store, &name).await.map(|named| (name, named)) };
    let found = stream::iter(names).map(look).buffer_unordered(MAX_IN_FLIGHT).boxed();
    Ok(StoreScan { names: found.try_collect().await? })
}

/// One name. Its records may have been written under another, and copied.
pub(super) async fn look_up(store: &Uploader, name: &str) -> Result<NameState> {
    judge_listing(store, name, None, None).await
}

/// The same after this process has `created` a commit record with this key and these bytes.
pub(super) async fn look_up_after(
    store: &Uploader,
    name: &str,
    created: (&str, &[u8]),
) -> Result<NameState> {
    judge_listing(store, name, None, Some(created)).await
}

/// The same, and whether the attempt has a folder of files. A new name takes one request.
pub(super) async fn look_up_new(
    store: &Uploader,
    attempt: Attempt<'_>,
) -> Result<(NameState, bool)> {
    let folders = store.children(attempt.name).await?.folders;
    let has = |folder: &str| folders.iter().any(|it| it == folder);
    let none = (!has(RECORDS)).then(Children::default);
    Ok((judge_listing(store, attempt.name, none, None).await?, has(attempt.id)))
}

/// The same, and the attempt's records, from one listing.
pub(super) async fn look_up_with_records(
    store: &Uploader,
    attempt: Attempt<'_>,
) -> Result<(NameState, Vec<Object>)> {
    let (folder, mut found) = (format!("{}/", layout::records(attempt.name)), Children::default());
    let mut records = store.list(&folder).await?;
    for object in &records {
        let below = object.key.strip_prefix(&folder).unwrap_or_default();
        match below.split_once('/') {
            Some((id, _)) => found.folders.push(id.to_owned()),
            None => found.objects.push(Object::new(below, object.size, "")),
        }
    }
    found.folders.dedup();
    found.folders.sort_unstable();
    let own = format!("{}/", attempt.records());
    records.retain(|object| object.key.starts_with(&own));
    Ok((judge_listing(store, attempt.name, Some(found), None).await?, records))
}

/// `listed` is what the name's folder of records was just seen to hold, if it was.
async fn judge_listing(
    store: &Uploader,
    name: &str,
    mut listed: Option<Children>,
    created: Option<(&str, &[u8])>,
) -> Result<NameState> {
    'again: for _ in 0..MAX_RESCANS {
        let found = match listed.take() {
            Some(found) => found,
            None => store.children(&layout::records(name)).await?,
        };
        let mut records: Vec<_> = (found.objects.iter())
            .filter_map(|object| Some((COMMIT.number_in(&object.key)?, object.size)))
            .collect();
        records.sort_unstable();
        let marks = found.objects.iter().filter(|object| layout::is_mark(&object.key));
        let mut named = NameState {
            name: name.to_owned(),
            commits: Vec::new(),
            void_commits: Vec::new(),
            generations: records.iter().map(|&(generation, _)| generation).collect(),
            marks: marks.map(|mark| format!("{}/{}", layout::records(name), mark.key)).collect(),
            attempts: found.folders,
        };
        named.attempts.retain(|attempt| checkpoint::check_attempt(attempt).is_ok());
        for (generation, size) in records {
            let key = layout::commit(name, generation);
            // Where a store ignores conditions, a rival may have replaced it.
            let is_known = |(own, bytes): &(&str, &[u8])| {
                *own == key
                    && bytes.len() as u64 == size
                    && named.attempts.len() == 1
                    && named.generations.len() == 1
            };
            let read = match created.filter(is_known) {
                Some((_, bytes)) => Summary::parse(bytes).map(|it| Some((it.head.order, None, it))),
                None => summary(store, &key, size).await,
            };
            let (order, written, attempt, summary) = match read {
                Ok(Some((order, written, summary))) => {
                    (order, written, summary.head.attempt.clone(), Ok(summary))
                }
                // It was overwritten or pruned since the listing.
                Ok(None) => continue 'again,
                Err(error) if error.kind() != ErrorKind::Corrupt => return Err(error),
                Err(_) if named.generations.last() != Some(&generation) => {
                    named.void_commits.push((key, None));
                    continue;
                }
                Err(damage) => {
                    let (order, attempt) = newest_attempt(store, &named).await?;
                    (order, None, attempt, Err(damage))
                }
            };
            let commit = Commit { key, size, order, written, attempt, summary };
            match counts(store, &named, &commit).await? {
                true => named.commits.push(commit),
                false => named.void_commits.push((commit.key, Some(commit.attempt))),
            }
        }
        named.commits.sort_by(|a, b| a.save().cmp(&b.save()));
        // Of a copy and what it was made over, the one that came last is meant.
        if named.commits.iter().filter_map(Commit::head).any(|head| head.name != name) {
            named.commits.sort_by_key(|commit| commit.written.unwrap_or(u64::MAX));
        }
        return Ok(named);
    }
    Err(changes_too_fast(store))
}

/// A commit may arrive after a pruner has taken its attempt for abandoned. The pruner leaves a mark
/// until the attempt's records are gone, so only then must its files be looked for.
async fn counts(store: &Uploader, named: &NameState, commit: &Commit) -> Result<bool> {
    let Some(head) = commit.head() else { return Ok(true) };
    let attempt = Attempt { name: &named.name, id: &commit.attempt };
    if named.has(&attempt.pruned(&head.writer)) {
        return Ok(false);
    }
    if named.attempts.contains(&commit.attempt) && !named.has(&attempt.void()) {
        return Ok(true);
    }
    let whole = match record(store, &commit.key, commit.size).await {
        Ok(Some(whole)) => whole,
        Err(error) if error.kind() != ErrorKind::Corrupt => return Err(error),
        // Loading it says that it is damaged.
        found => return Ok(found.is_err()),
    };
    let stored = stored_files(store, attempt).await?;
    Ok(whole.files.iter().all(|file| stored.get(&file.path) == Some(&file.size)))
}

/// Whether the way to an attempt's records or files leads through a link.
pub(super) async fn is_linked(store: &Uploader, attempt: Attempt<'_>) -> Result<bool> {
    Ok(store.is_linked(&attempt.records()).await? || store.is_linked(&attempt.files()).await?)
}

/// The sizes of an attempt's files in the store, by path. A file appears there whole or not at all.
pub(super) async fn stored_files(
    store: &Uploader,
    attempt: Attempt<'_>,
) -> Result<BTreeMap<String, u64>> {
    let (folder, mut sizes) = (attempt.file(""), BTreeMap::new());
    for object in store.list(&attempt.files()).await? {
        sizes.extend(object.key.strip_prefix(&folder).map(|path| (path.to_owned(), object.size)));
    }
    Ok(sizes)
}

/// The save that a damaged commit is likely of.
async fn newest_attempt(store: &Uploader, named: &NameState) -> Result<(u64, String)> {
    let mut newest = (0, String::new());
    for id in &named.attempts {
        let attempt = Attempt { name: &named.name, id };
        let found = match any_summary(store, attempt, &[PART]).await? {
            // An only writer has no part.
            None => any_summary(store, attempt, &[BEGUN])
                .await?
                .filter(|(_, it)| it.head.world_size == 1 && it.files > 0),
            part => part,
        };
        newest = newest.max(found.map(|(order, _)| (order, id.clone())).unwrap_or_default());
    }
    Ok(newest)
}

/// The order and first line of the first whole record of the attempt's with one of `names`.
pub(super) async fn any_summary(
    store: &Uploader,
    attempt: Attempt<'_>,
    names: &[NumberedName],
) -> Result<Option<(u64, Summary)>> {
    let is_wanted = |it: &&Object| names.iter().any(|name| name.number_in(&it.key).is_some());
    for record in store.list(&attempt.records()).await?.iter().filter(is_wanted) {
        if let Some((order, _, summary)) =
            unless_damaged(summary(store, &record.key, record.size).await)?
        {
            return Ok(Some((order, summary)));
        }
    }
    Ok(None)
}

/// With its order by the store's clock, and when it was written.
async fn summary(
    store: &Uploader,
    key: &str,
    size: u64,
) -> Result<Option<(u64, Option<u64>, Summary)>> {
    let start = store.read(key, (size > LONGEST_LINE).then_some(0..LONGEST_LINE)).await?;
    let Some(start) = start else { return Ok(None) };
    let summary = Summary::parse(&start.bytes).map_err(|error| bad_record(key, &error))?;
    let written = start.modified.and_then(|nanos| u64::try_from(nanos / 1000).ok());
    let order = clock::believed(summary.head.order, written.filter(|_| summary.version == 1));
    Ok(Some((order, written, summary)))
}

/// `size` is the one that was listed.
pub(super) async fn record(store: &Uploader, key: &str, size: u64) -> Result<Option<Record>> {
    if size > LARGEST_RECORD {
        return Err(bad_record(key, &Error::corrupt("it is too large to be one")));
    }
    let bytes = store.get(key, None).await?;
    bytes.map(|bytes| Record::parse(&bytes).map_err(|error| bad_record(key, &error))).transpose()
}

/// Takes what is damaged for absent.
pub(super) fn unless_damaged<T: Default>(read: Result<T>) -> Result<T> {
    match read {
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(T::default()),
        read => read,
    }
}

pub(super) fn bad_record(key: &str, error: &Error) -> Error {
    Error::new(error.kind(), format_args!("the record {key} cannot be used: {error}"))
}

pub(super) fn changes_too_fast(store: &Uploader) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format_args!(
            "the checkpoints in {} change faster than they can be read; try again, or keep more",
            store.name()
        ),
    )
}
