//! Works through the queue in the background.

use std::sync::Arc;

use super::{
    Shared,
    claim::Claim,
    commit,
    layout::Attempt,
    queue::Ending,
    staged::{self, Part},
    survey,
};
use crate::{
    Error, ErrorKind, Result, format::checkpoint::Head, policy::retention::Verdict, sync::unblock,
};

/// Parts that are sent at once: the oldest, and one more, so that a stuck one does not stop all.
pub(super) const SENDERS: usize = 2;

enum Found {
    Claimed(Box<Part>, Claim),
    Busy,
    Sent,
    Gone,
}

pub(super) async fn run(shared: Arc<Shared>) {
    loop {
        let (id, saved) = shared.queue.next().await;
        let fresh = saved.is_some();
        let ending = match try_one(&shared, &id, saved).await {
            Ok(ending) => ending,
            Err(error) if !is_final(&error) => Ending::Failed(error),
            Err(error) if fresh || shared.flush.is_some() => Ending::Refused(error),
            // An earlier job's leftover must not fail every job after it.
            Err(error) => {
                tracing::warn!("{error}");
                Ending::Done
            }
        };
        shared.queue.end(&id, ending);
    }
}

/// Delivers a part whose claim the caller has, and leaves only a copy of it on the disk.
pub(super) async fn send(shared: &Arc<Shared>, part: Part) -> Result<()> {
    commit::deliver(shared, &part).await.map_err(|error| explain(&part, &error))?;
    let shared = shared.clone();
    let finish = move || {
        let marked = part.staged.map_or(Ok(()), |staged| staged.mark_sent());
        staged::drop_copies(&shared.area, &shared.prefix, true);
        marked
    };
    if let Err(error) = unblock(finish).await? {
        tracing::warn!("{error}; the checkpoint is safe in the store");
    }
    Ok(())
}

/// Whether another try cannot help.
pub(super) fn is_final(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::Corrupt | ErrorKind::Changed)
}

async fn try_one(shared: &Arc<Shared>, id: &str, saved: Option<Head>) -> Result<Ending> {
    let (area, id) = (shared.area.clone(), id.to_owned());
    let found = unblock(move || {
        let Some(slot) = area.open(&id)? else { return Ok(Found::Gone) };
        let claim = match Claim::take(slot.path()) {
            Ok(Some(claim)) => claim,
            Ok(None) => return Ok(Found::Busy),
            Err(_) if !slot.path().exists() => return Ok(Found::Gone),
            Err(error) => {
                return Err(Error::io(
                    format_args!("cannot lock {}", slot.path().display()),
                    &error,
                ));
            }
        };
        Ok(match Part::read(slot)? {
            Some(part) if part.is_sent() => Found::Sent,
            Some(part) => Found::Claimed(Box::new(part), claim),
            None => Found::Gone,
        })
    });
    match (found.await??, saved) {
        (Found::Busy, _) => return Ok(Ending::Busy),
        (Found::Gone, Some(head)) => check_it_arrived(shared, &head).await?,
        (Found::Sent | Found::Gone, _) => {}
        (Found::Claimed(mut part, _claim), saved) => {
            let flush = shared.flush.unwrap_or_default();
            if part.target.store != shared.store.name() && !flush.any_endpoint {
                return Err(Error::new(
                    ErrorKind::Changed,
                    format_args!(
                        "checkpoint {} is staged for {}, which is not {}; set that endpoint, or send it here with \"tailcut checkpoint flush {}\"",
                        part.record.head.name,
                        part.target.store,
                        shared.store.name(),
                        part.target.url
                    ),
                ));
            }
            part.fresh = saved.is_some();
            part.record.head.overwrite |= flush.overwrite;
            send(shared, *part).await?;
        }
    }
    Ok(Ending::Done)
}

/// A slot goes when another process has sent it, but also with a cache folder that is deleted.
async fn check_it_arrived(shared: &Shared, head: &Head) -> Result<()> {
    let sent = shared.store.get(&Attempt::of(head).part(head.rank), None).await?.is_some();
    let (named, horizon) = survey::look_up(&shared.store, &head.name).await?;
    if sent || !matches!(named.judge(head, horizon), Verdict::Open | Verdict::Taken) {
        return Ok(());
    }
    Err(Error::corrupt(format_args!(
        "checkpoint {} was deleted from the local disk before it reached {}; save it again",
        head.name,
        shared.store.name()
    )))
}

fn explain(part: &Part, error: &Error) -> Error {
    let outlook = match &part.staged {
        None => String::new(),
        Some(staged) if is_final(error) => format!(
            ". It stays in {} until \"tailcut checkpoint discard\"",
            staged.file("").display()
        ),
        Some(_) => ". It stays staged, and \"tailcut checkpoint flush\" sends it later".to_owned(),
    };
    let name = &part.record.head.name;
    Error::new(error.kind(), format_args!("checkpoint {name} is not committed: {error}{outlook}"))
}
