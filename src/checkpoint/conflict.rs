//! Why a save may not have its name or its attempt.

use super::{
    layout::Attempt,
    scan::{self, Commit, NameState},
};
use crate::{
    Error, ErrorKind, Result,
    format::stored::checkpoint::Head,
    message::spelling::{self, option},
    policy::retention::{self, Save, Verdict},
    store::Uploader,
};

pub(super) fn taken(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::AlreadyExists, message)
}

/// Whether the save is committed already. Otherwise it may be.
pub(super) fn judge(store: &Uploader, head: &Head, named: &NameState) -> Result<bool> {
    let current = named.current();
    current.and_then(Commit::head).map_or(Ok(()), |theirs| check_ranks(head, theirs))?;
    // Whose a damaged commit is can only be guessed, so it holds the name and nothing more.
    let is_damaged = current.is_some_and(|commit| commit.summary.is_err());
    let save = Save { order: head.order, said: head.order, attempt: &head.attempt };
    match retention::judge(save, head.overwrite, current.filter(|_| !is_damaged).map(Commit::save))
    {
        Verdict::Open if !is_damaged || head.overwrite => Ok(false),
        Verdict::Committed => Ok(true),
        Verdict::Open | Verdict::Taken => Err(name_is_taken(store, &head.name, "committed")),
        Verdict::Overtaken => Err(taken(format_args!(
            "{} has a committed checkpoint named {} that was saved later, and an earlier save never overwrites one; save it again, or under another name",
            store.name(),
            head.name
        ))),
    }
}

/// Refuses a name that another rank of the same job has saved alone too.
pub(super) fn check_ranks(ours: &Head, theirs: &Head) -> Result<()> {
    match ours.lone_rank.zip(theirs.lone_rank) {
        Some((a, b)) if a != b && (&ours.name, &ours.job) == (&theirs.name, &theirs.job) => {
            Err(taken(format_args!(
                "ranks {} and {} each saved {} as its only writer, and one's files would replace the other's; save it on one rank, or make it distributed with {}",
                a.min(b),
                a.max(b),
                ours.name,
                spelling::distributed()
            )))
        }
        _ => Ok(()),
    }
}

/// Refuses a name or an attempt that is a link, since its files would land in another's folder.
pub(super) async fn check_links(store: &Uploader, attempt: Attempt<'_>) -> Result<()> {
    if scan::is_linked(store, attempt).await? {
        return Err(taken(format_args!(
            "{}/{} is a link or holds one, and nothing is written through a link; remove it, or choose another name",
            store.name(),
            attempt.name
        )));
    }
    Ok(())
}

pub(super) fn attempt_is_used(head: &Head) -> Error {
    taken(format_args!(
        "rank {} has saved {} under the attempt {} before; give each try a new attempt",
        head.rank, head.name, head.attempt
    ))
}

pub(super) fn attempt_is_void(head: &Head) -> Error {
    taken(format_args!(
        "its attempt {} can no longer commit, as other ranks' parts of it were pruned or saved twice; save it again, with a new attempt",
        head.attempt
    ))
}

pub(super) fn file_is_there(store: &Uploader, head: &Head, path: &str) -> Error {
    taken(format_args!(
        "rank {} wrote {path}, which {}/{} has already, from another rank or from elsewhere; give each rank paths of its own, and each try a new attempt",
        head.rank,
        store.name(),
        Attempt::of(head).files()
    ))
}

pub(super) fn name_is_taken(store: &Uploader, name: &str, state: &str) -> Error {
    taken(format_args!(
        "{} has a {state} checkpoint named {name}; choose another name, or use {}",
        store.name(),
        option("overwrite").on()
    ))
}

/// Whether another try cannot help.
pub(super) fn is_final(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::Corrupt | ErrorKind::Changed)
}
