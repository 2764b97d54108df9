//! Works through the queue in the background.

use std::sync::Arc;

use super::{
    StoreContext,
    area::Area,
    claim::SlotClaim,
    commit::{self, Delivery},
    conflict::is_final,
    index,
    layout::Attempt,
    prune,
    queue::SendOutcome,
    scan,
    staged::{self, StagedPart, UploadTarget},
};
use crate::{
    Error, Result,
    format::stored::checkpoint::Head,
    sys::{Lock, unblock},
};

enum ClaimedSlot {
    Claimed(Box<StagedPart>, SlotClaim),
    Busy,
    SentOrGone,
}

pub(super) async fn run(context: Arc<StoreContext>) {
    loop {
        let (id, saved) = context.queue.next().await;
        let is_own = saved.is_some();
        let tried = tokio::select! {
            tried = try_one(&context, &id, saved) => tried,
            () = context.queue.should_stop(&id) => Ok(SendOutcome::Stopped),
        };
        let outcome = match tried {
            Ok(outcome) => outcome,
            Err(error) if !is_final(&error) => SendOutcome::Failed(error),
            Err(error) if is_own || context.options.flush.is_some() => SendOutcome::Refused(error),
            // An earlier job's leftover must not fail every job after it.
            Err(error) => {
                tracing::warn!("{error}");
                SendOutcome::Done
            }
        };
        context.queue.end(&id, outcome);
    }
}

/// Delivers a part whose claim the caller has, and leaves only a copy of it on the disk.
pub(super) async fn send(context: &Arc<StoreContext>, part: Delivery) -> Result<()> {
    let is_over = commit::deliver(context, &part).await.map_err(|error| explain(&part, &error))?;
    let (ours, head) = (context.clone(), part.record.head.clone());
    let finish = move || {
        let marked = part.local.map_or(Ok(()), |staged| staged.mark_sent());
        staged::drop_old_copies(&ours.area, &ours.prefix, 0);
        marked
    };
    if let Err(error) = unblock(finish).await? {
        tracing::warn!("{error}; the checkpoint is safe in the store");
    }
    if is_over {
        // Without them `latest` is only slower.
        let _ = enter_missing_names(context, &head).await;
        prune(context).await;
    }
    // So that a later wait has few left to ask about.
    let earlier = context.tracker.locked().unconfirmed_before(&head);
    if let Ok(scan) = scan::of(&context.store, earlier).await {
        context.tracker.locked().learn_from(&scan);
    }
    Ok(())
}

/// Completes the index of a store that has checkpoints from before there was one.
async fn enter_missing_names(context: &StoreContext, committed: &Head) -> Result<()> {
    // A flush may have little time.
    if !context.options.uploads || context.options.flush.is_some() {
        return Ok(());
    }
    let mut missing = std::mem::take(&mut *context.survey().await?.locked());
    missing.retain(|named| named.name != committed.name);
    index::add_missing(&context.store, &context.digest(), missing).await
}

async fn prune(context: &Arc<StoreContext>) {
    if let Err(error) = prune::prune(context).await {
        tracing::warn!("old checkpoints stay until the next commit: {error}");
    }
}

async fn try_one(
    context: &Arc<StoreContext>,
    id: &str,
    saved: Option<Head>,
) -> Result<SendOutcome> {
    let handover = context.handovers.locked().remove(id);
    let (early, claim) = handover.map_or((Vec::new(), None), |it| (it.uploads, Some(it.claim)));
    let (area, id) = (context.area.clone(), id.to_owned());
    match (unblock(move || claim_slot(&area, &id, claim)).await??, saved) {
        (ClaimedSlot::Busy, _) => return Ok(SendOutcome::Busy),
        (ClaimedSlot::SentOrGone, Some(head)) => check_it_arrived(context, &head).await?,
        (ClaimedSlot::SentOrGone, None) => {}
        (ClaimedSlot::Claimed(mut part, _claim), saved) => {
            let (flush, here) = (context.options.flush.unwrap_or_default(), context.store.name());
            let (name, UploadTarget { url, store, .. }) = (&part.record.head.name, &part.target);
            if store != here && !flush.any_endpoint {
                return Err(Error::changed(format_args!(
                    "checkpoint {name} is staged for {store}, which is not {here}; set that endpoint, or send it here with \"tailcut checkpoint flush {url}\""
                )));
            }
            part.record.head.overwrite |= flush.overwrite;
            send(context, Delivery::of(*part, saved.is_some(), early)).await?;
        }
    }
    Ok(SendOutcome::Done)
}

fn claim_slot(area: &Area, id: &str, held: Option<SlotClaim>) -> Result<ClaimedSlot> {
    let Some(slot) = area.open(id)? else { return Ok(ClaimedSlot::SentOrGone) };
    Ok(match held.map_or_else(|| SlotClaim::take_for_long(&slot), |claim| Ok(Some(claim))) {
        Ok(Some(claim)) => match StagedPart::read(slot)?.filter(|part| !part.sent) {
            Some(part) => ClaimedSlot::Claimed(Box::new(part), claim),
            None => ClaimedSlot::SentOrGone,
        },
        Ok(None) => ClaimedSlot::Busy,
        Err(_) if !slot.path().exists() => ClaimedSlot::SentOrGone,
        Err(error) => {
            return Err(Error::io(format_args!("cannot lock {}", slot.path().display()), &error));
        }
    })
}

/// Another process has sent a save of this one's, or its slot is gone, as with a cache folder that
/// is deleted. What that save was to replace is still this process's to delete.
async fn check_it_arrived(context: &Arc<StoreContext>, head: &Head) -> Result<()> {
    let (store, attempt) = (&*context.store, Attempt::of(head));
    let is_waiting =
        head.world_size > 1 && store.get(&attempt.part(head.rank), None).await?.is_some();
    let named = scan::look_up(store, &head.name).await?;
    if named.commit_of(&head.attempt).is_some()
        || (!is_waiting && context.has_replaced(attempt).await?)
    {
        commit::clear(context, head, true, &named).await;
        prune(context).await;
    } else if !is_waiting {
        return Err(Error::corrupt(format_args!(
            "checkpoint {} was deleted from the local disk, and is not in {}; save it again",
            head.name,
            store.name()
        )));
    }
    Ok(())
}

fn explain(part: &Delivery, error: &Error) -> Error {
    let outlook = match &part.local {
        None => String::new(),
        Some(staged) if !staged.is_durable => String::new(),
        Some(staged) if is_final(error) => format!(
            ". It stays in {} until \"tailcut checkpoint discard\"",
            staged.file("").display()
        ),
        Some(_) => ". It stays staged, and \"tailcut checkpoint flush\" sends it later".to_owned(),
    };
    let name = &part.record.head.name;
    Error::new(error.kind(), format_args!("checkpoint {name} is not committed: {error}{outlook}"))
}
