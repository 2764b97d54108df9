//! Sends a local file while it is being written.

use std::{fs::File, sync::Arc};

use futures::FutureExt;
use tokio::sync::watch;

use super::{Journal, Uploader, payload::Payload, send::ObjectUpload};
use crate::{
    ErrorKind, Result,
    policy::request::upload::{EARLY_PARTS, PartRule, Parts},
    source::NewObject,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Growth {
    /// It has so many bytes, which stay as they are.
    Growing(u64),
    Whole(u64),
    Abandoned,
}

impl Uploader {
    pub(crate) fn takes_growing_files(&self) -> bool {
        self.sink.parts() != PartRule::Avoided
    }

    /// Stores a file of more than one part. After a failure [`send`](Self::send) can resume it.
    pub(crate) async fn send_growing(
        self: &Arc<Self>,
        object: NewObject<'_>,
        file: Arc<File>,
        mut growth: watch::Receiver<Growth>,
        journal: Arc<dyn Journal>,
    ) -> Result<()> {
        let mut upload = ObjectUpload::new(self.clone(), object, journal);
        // This is not interrupted, so that every upload that the store has is discarded.
        upload.begin().await?;
        let mut watched = growth.clone();
        let given_up = async move {
            let is_abandoned = watched.wait_for(|it| *it == Growth::Abandoned).await.is_ok();
            // A whole file needs its writer no more.
            if !is_abandoned && matches!(*watched.borrow(), Growth::Whole(_)) {
                std::future::pending().await
            }
        };
        let sent = tokio::select! {
            sent = upload.follow(&file, &mut growth) => sent?,
            () = given_up => false,
        };
        if sent {
            return Ok(());
        }
        upload.abort().await;
        Err(upload.error(ErrorKind::Io, "it was given up"))
    }
}

impl ObjectUpload {
    /// False if the file is given up, or outgrows these parts.
    async fn follow(
        &mut self,
        file: &Arc<File>,
        growth: &mut watch::Receiver<Growth>,
    ) -> Result<bool> {
        for next in 0.. {
            let has_ended = |it: &Growth| !matches!(it, Growth::Growing(_));
            tokio::select! {
                room = self.wait_for_parts(EARLY_PARTS - 1) => room?,
                _ = growth.wait_for(has_ended).map(drop) => {}
            }
            let has_more = |it: &Growth| !matches!(it, Growth::Growing(len) if Parts::whole_within(*len) <= next);
            let grown = growth.wait_for(has_more).await.map_or(Growth::Abandoned, |it| *it);
            let (Growth::Growing(len) | Growth::Whole(len)) = grown else { break };
            let Some(cut) = Parts::of(len).filter(|_| Parts::are_usual(len)) else { break };
            if has_ended(&grown) {
                return self.send_rest(file, cut, next).await.map(|()| true);
            }
            let range = cut.range(next);
            self.start_part(next, range.start, Payload::File(file.clone(), range), ()).await?;
        }
        Ok(false)
    }
}
