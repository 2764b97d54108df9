//! Finds what a program's `keep`, its overwrite or its `delete` deletes from the store.
//!
//! It may be killed at any point, and run by many at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Checkpoints, StoreContext, delete,
    history::{self, History},
    index,
    layout::{self, Attempt, BEGUN, PART},
    listing,
    scan::{self, NameState},
    staged,
};
use crate::{
    Error, ErrorKind, Result,
    format::stored::checkpoint::{Head, LATEST, Summary, check_name},
    policy::retention::{self, Save, Series, StoredSave, Veto},
    store::Uploader,
    sys::{Lock, spawn, unblock},
};

/// One attempt, by its commit or else by one of its parts.
struct StoredAttempt<'a> {
    named: &'a NameState,
    attempt: Attempt<'a>,
    order: u64,
    summary: Summary,
    is_committed: bool,
}

/// Applies `keep` to each series of names that this program has saved in.
pub(super) async fn prune(context: &Arc<StoreContext>) -> Result<()> {
    let (store, patterns) = (&*context.store, context.tracker.locked().own_patterns());
    let Some(keep) = context.options.keep.filter(|_| !patterns.is_empty()) else { return Ok(()) };
    // The disk first: what leaves it meanwhile is committed, and its sender prunes.
    let staged = listing::staged(context).await?.into_iter().map(|it| (it.name, it.attempt));
    let staged: BTreeSet<_> = staged.collect();
    let mut counts = BTreeMap::<String, u64>::new();
    for name in scan::names(store).await? {
        *counts.entry(retention::pattern(&name)).or_default() += 1;
    }
    // A shorter series has nothing to lose.
    counts.retain(|pattern, count| *count >= keep && patterns.contains(pattern));
    if counts.is_empty() {
        return Ok(());
    }
    let scan = scan::scan(store, |name| counts.contains_key(&retention::pattern(name))).await?;
    let (history, links) = (History::read(store).await?, store.link_targets().await?);
    let (mut found, mut stored, here) = (Vec::new(), Vec::new(), context.digest());
    for named in scan.names.values() {
        if named.current().is_some_and(|commit| commit.summary.is_err()) {
            continue;
        }
        delete::remove_idle_marks(store, named).await?;
        for it in attempts(store, named).await? {
            let Attempt { name, id } = it.attempt;
            // Other ranks of this job may still be sending their parts of it.
            let is_under_way = !it.is_committed
                && !it.was_committed()
                && context.tracker.locked().is_under_way(&scan, name, id, keep);
            let is_a_copy = it.summary.head.is_a_copy(name, &here);
            let is_put_back = history.has_pruned(&it.summary) && !it.was_committed();
            let is_needed = is_under_way
                || it.is_link_target(&links)
                || (it.is_current() && links.iter().any(|to| to == name))
                || staged.contains(&(name.to_owned(), id.to_owned()));
            let is_users = is_a_copy || is_put_back || scan::is_linked(store, it.attempt).await?;
            stored.push(StoredSave {
                save: it.save(),
                series: Series::of(name, it.summary.head.lone_rank),
                is_current: it.is_current(),
                is_own: context.tracker.locked().own(name, id).is_some(),
                veto: if is_users { Some(Veto::Users) } else { is_needed.then_some(Veto::Needed) },
            });
            found.push(it);
        }
    }
    let mut to_prune = retention::prunable(&stored, keep);
    // Oldest first, so that a save which was overwritten is never current again.
    to_prune.sort_by_key(|&at| found[at].save());
    remove(store, history, to_prune.into_iter().map(|at| &found[at]).collect()).await
}

/// Deletes these attempts in their order.
async fn remove(store: &Uploader, history: History, all: Vec<&StoredAttempt<'_>>) -> Result<()> {
    if all.is_empty() {
        return Ok(());
    }
    for it in &all {
        store.put(&it.mark(), "".into()).await?;
    }
    let generations = all.iter().filter_map(|it| it.named.generations.last());
    let generation = generations.copied().max().unwrap_or(0);
    history.write(store, all.iter().filter_map(|it| it.entry()).collect(), generation).await?;
    for it in all {
        it.delete(store, Some(it.mark())).await?;
    }
    index::tidy(store).await
}

impl Checkpoints {
    /// Deletes a committed checkpoint from the store, with the earlier tries at its name. The user's
    /// own files in its folder stay, and so does a save of that name that is staged.
    pub async fn delete(&self, name: &str) -> Result<()> {
        if name == LATEST {
            return Err(Error::invalid(
                "\"latest\" stands for whichever is newest; to delete one, give its own name",
            ));
        }
        check_name(name)?;
        let (context, name) = (self.0.context.clone(), name.to_owned());
        spawn(async move { delete_named(&context, &name).await }).await
    }
}

async fn delete_named(context: &Arc<StoreContext>, name: &str) -> Result<()> {
    let store = &*context.store;
    let named = scan::look_up(store, name).await?;
    let mut found = attempts(store, &named).await?;
    // A deletion that was killed has left its mark.
    let newest = found
        .iter()
        .filter(|it| it.is_current() || it.was_committed())
        .map(StoredAttempt::save)
        .max();
    found.retain(|it| Some(it.save()) <= newest);
    found.sort_by_key(|it| (it.is_current(), it.save()));
    if found.is_empty() && named.current().is_none() {
        let is_staged = listing::staged(context).await?.iter().any(|it| it.name == name);
        let hint = match is_staged {
            true => "it is only staged, and \"tailcut checkpoint discard\" deletes that",
            false => "\"tailcut checkpoint list\" shows those that it has",
        };
        let why = format_args!("{} has no committed checkpoint {name}; {hint}", store.name());
        return Err(Error::new(ErrorKind::NotFound, why));
    }
    let links = store.link_targets().await?;
    let mut is_linked =
        links.iter().any(|to| to == name) || store.is_linked(&layout::records(name)).await?;
    for it in &found {
        is_linked |= it.is_link_target(&links) || scan::is_linked(store, it.attempt).await?;
    }
    if is_linked {
        return Err(Error::invalid(format_args!(
            "{}/{name} is a link, holds one or is what one in the store leads to; remove the link first",
            store.name()
        )));
    }
    remove(store, History::read(store).await?, found.iter().collect()).await?;
    // Records that cannot be read, and those whose attempts were gone.
    store.delete(&named.commit_keys(|id| found.iter().all(|it| Some(it.attempt.id) != id))).await?;
    let (context, name) = (context.clone(), name.to_owned());
    unblock(move || staged::drop_copies_of(&context.area, &context.prefix, &name)).await
}

/// Deletes the saves of a name that came before the one that has overwritten them.
pub(super) async fn clear(store: &Uploader, named: &NameState) -> Result<()> {
    let Some(current) = named.current().filter(|commit| commit.summary.is_ok()) else {
        return Ok(());
    };
    let (links, mut older) = (store.link_targets().await?, Vec::new());
    for it in attempts(store, named).await? {
        if it.save() < current.save()
            && !it.is_link_target(&links)
            && !scan::is_linked(store, it.attempt).await?
        {
            older.push(it);
        }
    }
    let entries = |committed: bool| -> Vec<_> {
        older.iter().filter_map(|it| it.entry().filter(|_| it.is_committed == committed)).collect()
    };
    // A late rank must learn of it before its peers' parts go. A checkpoint that is in the history
    // and still there passes for one that was put back.
    history::add(store, entries(false)).await?;
    for it in &older {
        it.delete(store, None).await?;
    }
    history::add(store, entries(true)).await?;
    let is_bare = |id: &str| id != current.attempt && !named.attempts.iter().any(|it| it == id);
    store.delete(&named.commit_keys(|id| id.is_none_or(is_bare))).await?;
    if older.is_empty() { Ok(()) } else { index::tidy(store).await }
}

async fn attempts<'a>(store: &Uploader, named: &'a NameState) -> Result<Vec<StoredAttempt<'a>>> {
    let mut found = Vec::new();
    for id in &named.attempts {
        let attempt = Attempt { name: &named.name, id };
        let commit = named.commit_of(id).and_then(|it| Some((it.order, it.summary.clone().ok()?)));
        let is_committed = commit.is_some();
        let first_line = match commit {
            // A pruner that was killed may have left only parts.
            None => scan::any_summary(store, attempt, &[BEGUN, PART]).await?,
            commit => commit,
        };
        let Some((order, summary)) = first_line else { continue };
        found.push(StoredAttempt { named, attempt, order, summary, is_committed });
    }
    Ok(found)
}

impl<'a> StoredAttempt<'a> {
    fn save(&self) -> Save<'a> {
        Save { order: self.order, said: self.summary.head.order, attempt: self.attempt.id }
    }

    fn is_current(&self) -> bool {
        self.named.current().is_some_and(|commit| commit.attempt == self.attempt.id)
    }

    /// Whether a pruner has begun to delete it as a checkpoint.
    fn was_committed(&self) -> bool {
        let (start, void) = (self.attempt.marks(), self.attempt.void());
        !self.is_committed
            && self.named.marks.iter().any(|key| key.starts_with(&start) && *key != void)
    }

    /// Whether one of the `links` in the store leads to its files.
    fn is_link_target(&self, links: &[String]) -> bool {
        links.iter().any(|to| *to == self.attempt.files() || to.starts_with(&self.attempt.file("")))
    }

    /// What the history is to say of it.
    fn entry(&self) -> Option<String> {
        // A copy must not pass for its original.
        let head = &Head { name: self.attempt.name.to_owned(), ..self.summary.head.clone() };
        if self.is_committed || self.was_committed() {
            return Some(history::committed(head));
        }
        (head.world_size > 1).then(|| history::abandoned(&head.name, &head.attempt))
    }

    /// Says in the store that it is being deleted.
    fn mark(&self) -> String {
        match self.is_committed {
            true => self.attempt.pruned(&self.summary.head.writer),
            false => self.attempt.void(),
        }
    }

    /// Its commit records go first and its marks last, with `mark` if that was added since the scan.
    async fn delete(&self, store: &Uploader, mark: Option<String>) -> Result<()> {
        let (attempt, start) = (self.attempt, self.attempt.marks());
        // An older record that cannot be read would pass for the name's damaged commit.
        let commits =
            self.named.commit_keys(|id| id.map_or(self.is_current(), |id| id == attempt.id));
        let marks = self.named.marks.iter().filter(|key| key.starts_with(&start)).cloned();
        let marks: Vec<_> = marks.chain(mark).collect();
        store.delete(&commits).await?;
        delete::remove(store, attempt).await?;
        store.delete(&marks).await
    }
}
