//! Takes one rank's part to the store, and commits if it was the last.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow::{self, Break, Continue},
    sync::{Arc, Mutex},
};

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    StoreContext, conflict, delete,
    history::{self, History},
    index,
    layout::{self, Attempt, BEGUN, PART},
    order::SaveStart,
    prune,
    scan::{self, MAX_IN_FLIGHT, MAX_RESCANS, NameState},
    staged::StagedPart,
    upload,
};
use crate::{
    Error, ErrorKind, Object, Result,
    format::stored::checkpoint::{FileSum, Head, LARGEST_RECORD, Record, Summary},
    policy::retention,
    store::Uploader,
    sys::{Lock, Task, may_block, meters},
};

/// How often a part is sent, if another job's pruning keeps taking it for abandoned.
const TRIES: usize = 3;

/// One rank's part, on its way to the store.
pub(super) struct Delivery {
    pub record: Record,
    pub began: SaveStart,
    /// `None` if there is no disk, and all its files went straight to the store.
    pub local: Option<Arc<StagedPart>>,
    /// This process saved it.
    pub is_own: bool,
    /// The uploads that its draft began.
    pub early: Mutex<Vec<Task<Result<()>>>>,
}

impl Delivery {
    pub fn of(part: StagedPart, is_own: bool, early: Vec<Task<Result<()>>>) -> Self {
        let (record, began) = (part.record.clone(), part.target.began.clone());
        Self { record, began, local: Some(Arc::new(part)), is_own, early: early.into() }
    }
}

/// How one try has ended.
enum CommitOutcome {
    /// With the state of its name now.
    Committed(NameState),
    /// Other ranks' parts are missing.
    Waiting,
    /// Something that it had sent is gone.
    Undone,
}

/// Does whatever is left to do, so that it can be run again after a kill at any point. False if
/// the commit is left to another rank.
pub(super) async fn deliver(context: &StoreContext, part: &Delivery) -> Result<bool> {
    let store = &*context.store;
    let attempt = Attempt::of(&part.record.head);
    conflict::check_links(store, attempt).await?;
    if context.has_replaced(attempt).await? {
        return Ok(true);
    }
    for _ in 0..TRIES {
        let refusal = match try_once(context, part).await {
            Ok(CommitOutcome::Committed(named)) => {
                meters::COMMITTED.add(1);
                context.tracker.locked().learn_of(&named);
                clear(context, &part.record.head, part.is_own, &named).await;
                return Ok(true);
            }
            Ok(CommitOutcome::Waiting) => return Ok(false),
            Ok(CommitOutcome::Undone) => None,
            Err(error) if conflict::is_final(&error) => Some(error),
            Err(error) => return Err(error),
        };
        if context.has_replaced(attempt).await? {
            return Ok(true);
        }
        refusal.map_or(Ok(()), Err)?;
    }
    Err(Error::new(
        ErrorKind::Unavailable,
        format_args!(
            "its files are deleted from {} as they arrive; give each job a store, or names, of its own",
            store.name()
        ),
    ))
}

/// Deletes what an overwrite has replaced, if it is the running program that asked for it.
pub(super) async fn clear(context: &StoreContext, head: &Head, is_own: bool, named: &NameState) {
    let is_current = named.current().is_some_and(|commit| commit.attempt == head.attempt);
    if is_current
        && head.overwrite
        && (is_own || context.options.flush.is_some())
        && let Err(error) = prune::clear(&context.store, named).await
    {
        tracing::warn!(
            "what {} has replaced stays until it is next overwritten: {error}",
            head.name
        );
    }
}

async fn try_once(context: &StoreContext, part: &Delivery) -> Result<CommitOutcome> {
    let (store, attempt) = (&*context.store, Attempt::of(&part.record.head));
    let (named, has_files) = scan::look_up_new(store, attempt).await?;
    // After a listing, whose answer tells the store's time too.
    let head = context.head_in_store(&part.record.head, &part.began).await?;
    let record = &Record { head, files: part.record.files.clone() };
    let head = &record.head;
    if conflict::judge(store, head, &named)? {
        return check_is_in(store, record, named).await;
    }
    if !part.is_own {
        // Its process was killed just after the commit, and it has been pruned since.
        if History::read_unless_damaged(store).await?.has_committed(head) {
            return Ok(CommitOutcome::Committed(named));
        }
        check_is_not_void(store, head, &named).await?;
    }
    // One that came after its files were pruned would count again while they are sent.
    let is_void =
        |id: Option<&str>| id == Some(attempt.id) && named.commit_of(attempt.id).is_none();
    store.delete(&named.commit_keys(is_void)).await?;
    let is_new = part.local.as_ref().is_some_and(|staged| !may_block(|| staged.was_tried()));
    let first_try = announce(store, record, &named, is_new && has_files).await?;
    let early = std::mem::take(&mut *part.early.locked());
    for upload in early.into_iter().filter(|upload| !upload.0.is_finished()) {
        // What has failed otherwise is tried again now.
        if let Some(error) = upload.join().await?.err().filter(|it| it.kind() == ErrorKind::Timeout)
        {
            return Err(error);
        }
    }
    let mut has_sent_all = false;
    if let Some(local) = &part.local {
        has_sent_all =
            upload::send_files(&context.store, local, head, part.is_own, first_try).await?;
    }
    if head.world_size > 1 {
        store.put(&attempt.part(head.rank), record.encode().into()).await?;
    }
    // Each rank lists after it has written, so the last one sees all.
    let (mut named, records) = scan::look_up_with_records(store, attempt).await?;
    let abort = async {
        let notes = delete::abort_uploads(store, attempt, Some(head.rank), &records).await?;
        store.delete(&notes.into_iter().map(|(key, _)| key).collect::<Vec<_>>()).await
    };
    if let Err(error) = abort.await {
        tracing::warn!("{error}; it is tried again when the checkpoint is pruned");
    }
    // A pruner marks an attempt before it deletes a file, and takes the mark away after its records.
    let is_untouched =
        !named.has(&attempt.void()) && records.iter().any(|it| it.key == attempt.begun(0));
    let whole = match head.world_size {
        1 if has_sent_all && is_untouched => Ok(Continue(record.clone())),
        _ => {
            let whole = gather(store, record, &records).await;
            if !matches!(whole, Ok(Break(CommitOutcome::Waiting))) {
                named = scan::look_up(store, &head.name).await?;
            }
            whole
        }
    };
    if conflict::judge(store, head, &named)? {
        return check_is_in(store, record, named).await;
    }
    check_is_not_void(store, head, &named).await?;
    match whole? {
        Continue(whole) => commit(store, &whole, named).await,
        Break(outcome) => Ok(outcome),
    }
}

/// Says in the store that this rank has begun, and with which files. False if it had said so
/// before. With `may_clash`, the attempt's folder has files, which must be none of these.
async fn announce(
    store: &Uploader,
    begun: &Record,
    named: &NameState,
    may_clash: bool,
) -> Result<bool> {
    let (head, attempt) = (&begun.head, Attempt::of(&begun.head));
    let key = attempt.begun(head.rank);
    let stored =
        if may_clash { scan::stored_files(store, attempt).await? } else { BTreeMap::new() };
    let clash = begun.files.iter().find(|file| stored.contains_key(&file.path));
    let create = async {
        match named.attempts.contains(&head.attempt) {
            true => store.create(&key, begun.encode().into()).await,
            false => store.create_unlisted(&key, begun.encode().into()).await,
        }
    };
    if clash.is_none() && create.await? {
        return Ok(true);
    }
    let Some(found) = store.get(&key, None).await? else {
        return Err(clash.map_or_else(
            || scan::changes_too_fast(store),
            |file| conflict::file_is_there(store, head, &file.path),
        ));
    };
    let theirs = Summary::parse(&found).map_err(|error| scan::bad_record(&key, &error))?;
    if theirs.head.writer != head.writer {
        return Err(refuse_reuse(store, head, &theirs.head).await);
    }
    if theirs.files < begun.files.len() as u64 {
        store.put(&key, begun.encode().into()).await?;
    }
    Ok(false)
}

/// The same for a draft, whose files are yet to be named. Gives its head in the store, and the paths
/// that its attempt has there.
pub(super) async fn announce_draft(
    context: &StoreContext,
    head: &Head,
    began: &SaveStart,
) -> Result<(Head, BTreeSet<String>)> {
    let (store, attempt) = (&*context.store, Attempt::of(head));
    conflict::check_links(store, attempt).await?;
    let (named, has_files) = scan::look_up_new(store, attempt).await?;
    let head = context.head_in_store(head, began).await?;
    if conflict::judge(store, &head, &named)? {
        return Err(conflict::attempt_is_used(&head));
    }
    let there = if has_files { scan::stored_files(store, attempt).await? } else { BTreeMap::new() };
    let begun = Record { head, files: Vec::new() };
    announce(store, &begun, &named, false).await?;
    Ok((begun.head, there.into_keys().collect()))
}

/// The error for a rank that saves twice under one attempt. Unless the `first` save is known to be
/// of another start, the other ranks' parts may go with either, so the attempt must never commit.
pub(super) async fn refuse_reuse(store: &Uploader, head: &Head, first: &Head) -> Error {
    if head.world_size > 1 && head.job == first.job {
        let _ = store.put(&Attempt::of(head).void(), "".into()).await;
    }
    conflict::attempt_is_used(head)
}

async fn check_is_not_void(store: &Uploader, head: &Head, named: &NameState) -> Result<()> {
    if head.world_size > 1
        && (named.has(&Attempt::of(head).void())
            || History::read_unless_damaged(store).await?.has_abandoned(&head.name, &head.attempt))
    {
        return Err(conflict::attempt_is_void(head));
    }
    Ok(())
}

/// A commit under this part's attempt holds this very part, unless the attempt was given twice.
async fn check_is_in(store: &Uploader, record: &Record, named: NameState) -> Result<CommitOutcome> {
    let (head, commit) =
        (&record.head, named.current().ok_or_else(|| scan::changes_too_fast(store))?);
    let Some(whole) = scan::record(store, &commit.key, commit.size).await? else {
        return Ok(CommitOutcome::Undone);
    };
    let ours = whole.files.iter().filter(|file| file.rank == head.rank);
    if whole.head.world_size == head.world_size && ours.eq(&record.files) {
        return Ok(CommitOutcome::Committed(named));
    }
    Err(conflict::attempt_is_used(head))
}

/// The whole checkpoint, if every part's record is among `records` and every file is in the store.
async fn gather(
    store: &Uploader,
    own: &Record,
    records: &[Object],
) -> Result<ControlFlow<CommitOutcome, Record>> {
    // An only writer has said all when it began.
    let (head, kind) = (&own.head, if own.head.world_size == 1 { BEGUN } else { PART });
    let parts: BTreeMap<u64, Object> = (records.iter())
        .filter_map(|record| Some((kind.number_in(&record.key)?, record.clone())))
        .collect();
    let cannot = |error: &dyn std::fmt::Display| {
        Error::corrupt(format_args!("its parts do not make a whole: {error}"))
    };
    if let Some(rank) = parts.keys().next_back().filter(|&&rank| rank >= head.world_size) {
        return Err(cannot(&format_args!(
            "it has a rank {rank} and a world size of {}; save it again, with one world size and a new attempt",
            head.world_size
        )));
    }
    if (parts.len() as u64) < head.world_size {
        let has_ours = parts.contains_key(&head.rank);
        return Ok(Break(if has_ours { CommitOutcome::Waiting } else { CommitOutcome::Undone }));
    }
    if parts.values().fold(0, |sum: u64, part| sum.saturating_add(part.size)) > LARGEST_RECORD {
        return Err(cannot(&"they name over a million files; save fewer"));
    }
    let read = stream::iter(parts.into_values()).map(|part| async move {
        match head.world_size {
            1 => Ok(Some(own.clone())),
            _ => scan::record(store, &part.key, part.size).await,
        }
    });
    let parts: Vec<_> = read.buffered(MAX_IN_FLIGHT).try_collect().await?;
    let Some(parts) = parts.into_iter().collect() else {
        return Ok(Break(CommitOutcome::Undone));
    };
    let whole = Record::join(parts).map_err(|error| cannot(&error))?;
    if whole.files.is_empty() {
        return Err(cannot(&"no rank saved a file"));
    }
    let stored = scan::stored_files(store, Attempt::of(head)).await?;
    match whole.files.iter().find(|file| stored.get(&file.path) != Some(&file.size)) {
        None => Ok(Continue(whole)),
        Some(file) if file.rank == head.rank => Ok(Break(CommitOutcome::Undone)),
        Some(FileSum { path, rank, .. }) => Err(cannot(&format_args!(
            "{path} of rank {rank} is gone from the store; save it again"
        ))),
    }
}

/// Creates the commit record, unless a rival's gets in first.
async fn commit(store: &Uploader, whole: &Record, mut named: NameState) -> Result<CommitOutcome> {
    let (head, bytes) = (&whole.head, crate::Bytes::from(whole.encode()));
    index::add(store, &head.name, head.order).await?;
    for _ in 0..MAX_RESCANS {
        let last = named.generations.last().copied().unwrap_or(0);
        let generation = retention::next_generation(last, history::floor(store).await?);
        let key = layout::commit(&head.name, generation);
        // The listing is a few requests old, so only a name without rivals is trusted to be free.
        let created = match named.attempts.len() {
            1 if head.world_size == 1 => store.create_unlisted(&key, bytes.clone()).await?,
            _ => store.create(&key, bytes.clone()).await?,
        };
        named = match created {
            true => scan::look_up_after(store, &head.name, (&key, &bytes)).await?,
            false => scan::look_up(store, &head.name).await?,
        };
        // A rival picks another number if a pruner has raised the floor in between. Whoever sees
        // the other steps back, and is judged again.
        let is_in_the_way = |theirs: &Head| {
            !(head.overwrite || theirs.overwrite) || conflict::check_ranks(head, theirs).is_err()
        };
        if created
            && named.heads_after(last).any(|it| it.attempt != head.attempt && is_in_the_way(it))
        {
            store.delete(&[key]).await?;
            return Ok(CommitOutcome::Undone);
        }
        // It may have been pruned as a checkpoint since.
        let is_pruned = named.has(&Attempt::of(head).pruned(&head.writer))
            || (created && !named.generations.contains(&generation) && named.current().is_none());
        if is_pruned || conflict::judge(store, head, &named)? {
            return Ok(CommitOutcome::Committed(named));
        }
        if named.void_commits.iter().any(|(_, id)| id.as_ref() == Some(&head.attempt)) {
            return Ok(CommitOutcome::Undone);
        }
    }
    Err(scan::changes_too_fast(store))
}
