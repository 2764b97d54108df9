//! Sends a local file while it is being written.

use std::{fs::File, sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{Journal, Uploader, payload::Payload, send::ObjectUpload};
use crate::{
    ErrorKind, Result,
    policy::request::upload::{PartRule, Parts},
    source::NewObject,
};

/// A writer that has not been heard from for this long needs no processor, so one part may go.
const WRITER_RESTS: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Growth {
    /// It has so many bytes, which stay as they are.
    Growing(u64),
    Whole(u64),
    Abandoned,
}

/// How many parts of growing files may be on their way. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct PartRoom(watch::Sender<Places>);

#[derive(Default)]
struct Places {
    all: usize,
    taken: usize,
}

struct Place(PartRoom);

impl PartRoom {
    pub fn set(&self, parts: usize) {
        self.0.send_modify(|places| places.all = parts);
    }

    async fn take(&self) -> Place {
        let (mut changes, mut least) = (self.0.subscribe(), 0);
        let take = |places: &mut Places, least: usize| {
            let is_free = places.taken < places.all.max(least);
            places.taken += usize::from(is_free);
            is_free
        };
        while !self.0.send_if_modified(|places| take(places, least)) {
            least = tokio::time::timeout(WRITER_RESTS, changes.changed()).await.is_err().into();
        }
        Place(self.clone())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.0.send_modify(|places| places.taken -= 1);
    }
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
        room: PartRoom,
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
            sent = upload.follow(&file, &mut growth, &room) => sent?,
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
        room: &PartRoom,
    ) -> Result<bool> {
        for next in 0.. {
            let has_more = |it: &Growth| !matches!(it, Growth::Growing(len) if Parts::whole_within(*len) <= next);
            let grown = growth.wait_for(has_more).await.map_or(Growth::Abandoned, |it| *it);
            let (Growth::Growing(len) | Growth::Whole(len)) = grown else { break };
            let Some(cut) = Parts::of(len).filter(|_| Parts::are_usual(len)) else { break };
            if next == cut.parts() {
                return self.finish(len).await.map(|()| true);
            }
            let (place, range) = (room.take().await, cut.range(next));
            // A part that has failed ends the upload now.
            self.wait_for_parts(usize::MAX).await?;
            self.start_part(next, range.start, Payload::File(file.clone(), range), place).await?;
        }
        Ok(false)
    }
}
