//! The parts that are staged and not yet uploaded: finding them, waiting for them, discarding them.

use std::{collections::BTreeSet, path::Path, time::Duration};

use super::{
    Checkpoints, are, area::Area, claim::SlotClaim, listing, queue::SendOutcome, staged, unstaged,
};
use crate::{
    Cache, Error, ErrorKind, Result,
    format::stored::bundle::CHECKPOINT,
    message::spelling::option,
    sys::{Lock, spawn, unblock},
};

impl Checkpoints {
    /// Waits until every part that is staged here is in the store, or its upload has failed. A
    /// checkpoint with one writer is then committed; one with several is once every rank has waited.
    /// Only this program's own later saves, by an overwrite or by `keep`, take one's place before.
    ///
    /// After an error the part stays staged, and is tried again unless the store refused it.
    pub async fn wait(&self) -> Result<()> {
        self.wait_within(Duration::MAX).await
    }

    /// The same, or an error of kind [`Deadline`](ErrorKind::Deadline). The uploads go on.
    pub async fn wait_within(&self, timeout: Duration) -> Result<()> {
        let context = self.0.context.clone();
        spawn(async move {
            if !context.options.uploads {
                let mut staged = listing::staged(&context).await?;
                staged.retain(|it| context.tracker.locked().own(&it.name, &it.attempt).is_some());
                if !staged.is_empty() {
                    return Err(Error::invalid(format_args!(
                        "{} not in {}, and uploads are off; open it with them on, or run \"tailcut checkpoint flush\"",
                        are(staged.len()),
                        context.store.name()
                    )));
                }
            }
            tokio::time::timeout(timeout, context.queue.drain()).await.map_err(|_| {
                Error::new(
                    ErrorKind::Deadline,
                    format_args!(
                        "after {}, {} not in {} yet; wait again, or run \"tailcut checkpoint flush\" on this node later",
                        humantime::format_duration(timeout),
                        are(context.queue.count()),
                        context.store.name()
                    ),
                )
            })?
        })
        .await
    }

    /// Deletes the parts of this name that are staged on this node, and says how many there were.
    /// A committed checkpoint is never touched.
    pub async fn discard(&self, name: &str) -> Result<u64> {
        let (context, name) = (self.0.context.clone(), name.to_owned());
        unblock(move || {
            let mut count = 0;
            for part in context.local_parts()?.filter(|it| !it.sent && it.record.head.name == name)
            {
                context.handovers.locked().remove(&part.slot.id());
                let Ok(Some(_claim)) = SlotClaim::take(&part.slot) else {
                    return Err(Error::new(
                        ErrorKind::Io,
                        format_args!(
                            "checkpoint {name} is being uploaded; wait, or end that process"
                        ),
                    ));
                };
                context.queue.end(&part.slot.id(), SendOutcome::Done);
                staged::discard(part.slot);
                count += 1;
            }
            Ok(count)
        })
        .await?
    }
}

impl Cache {
    /// The stores that staged checkpoints or killed drafts are waiting for, and what is wrong with those whose
    /// record cannot be read. This blocks.
    #[doc(hidden)]
    pub fn staged_stores(&self, staging_dir: Option<&Path>) -> Result<(Vec<String>, Vec<Error>)> {
        let area = Area::of(self, staging_dir)?;
        match &area {
            Area::Broken(error) => return Err(error.clone()),
            Area::Nowhere => {
                return Err(Error::invalid(format_args!(
                    "with a cache size of 0 there is no folder to flush; give the {} or the {} that the save had",
                    option("cache_size"),
                    option("staging_dir")
                )));
            }
            Area::Folder(folder) if !folder.exists() => {
                tracing::warn!("the staging folder {} does not exist", folder.display());
            }
            _ => {}
        }
        staged::sweep(&area);
        let (mut stores, mut errors) = (BTreeSet::new(), Vec::new());
        for (_, part) in staged::parts(&area, CHECKPOINT)? {
            match part {
                Ok(part) if part.sent => {}
                Ok(part) => drop(stores.insert(part.target.url)),
                Err(error) => errors.push(error),
            }
        }
        stores.extend(unstaged::find(&area, CHECKPOINT).into_iter().map(|(_, draft)| draft.url));
        Ok((stores.into_iter().collect(), errors))
    }
}
