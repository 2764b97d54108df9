//! Reads a key list's file as the store has it in this run. Nothing was listed, so a copy on the
//! disk, in the group or in a mirror serves only once the store has named the file's version.

use std::sync::{Arc, atomic::Ordering};

use bytes::Bytes;

use super::{
    Fetcher,
    through_group::{GroupRead, Received},
};
use crate::{
    Content, ErrorKind, Request, Result,
    disk::{TableEntry, View},
    store::{limiter::Permit, primary::Primary},
    sys::{may_block, meters, unblock},
};

pub(super) enum Checked {
    /// The copy on the disk serves.
    Cached(Bytes),
    /// With the time at which the store was asked for it.
    Read(Received, u64),
}

impl Fetcher {
    /// `None` if the store is down, and the disk has no copy.
    pub(super) async fn check(
        self: &Arc<Self>,
        primary: &Arc<Primary>,
        permit: &Permit,
        index: u64,
        request: &Request,
        grouping: &GroupRead,
    ) -> Result<Option<Checked>> {
        let (store, asked_at) = (&self.store, View::now());
        let view = self.disk.view().ok();
        let copy = (view.filter(|view| view.may_hold(index..index + 1)))
            .and_then(|view| may_block(|| view.unchecked(index)));
        let confirmed = |bytes| {
            view.zip(copy.as_ref())
                .inspect(|(view, copy)| may_block(|| view.confirm(copy, asked_at)));
            Ok(Some(Checked::Cached(bytes)))
        };
        let replaced = |received| {
            view.zip(copy.as_ref()).inspect(|(view, copy)| may_block(|| view.forget(copy)));
            Ok(Some(Checked::Read(received, asked_at)))
        };
        let from_store = |content: Content| {
            primary.versionless.store(content.version.is_empty(), Ordering::Relaxed);
            let version = content.firm_version().to_owned();
            Received { content: content.with_version(version), from_group: false }
        };
        if copy.is_none() && !store.has_other_copies() {
            return replaced(from_store(store.read(permit, request, None).await?));
        }

        if !primary.versionless.load(Ordering::Relaxed) {
            match primary.ask(store, permit, &Request::first_byte(&request.key)).await {
                Ok(None) => return self.while_down(primary, index, &copy).await,
                Ok(Some(found)) if !found.firm_version().is_empty() => {
                    let (version, size) = (found.version, found.object_size);
                    let bytes = self.read_copy(index, &copy, &version).await?;
                    if let Some(bytes) =
                        bytes.filter(|it| size.is_none_or(|n| n == it.len() as u64))
                    {
                        return confirmed(bytes);
                    }
                    let mut exact = request.clone();
                    (exact.version, exact.object_size) = (Some(version), size);
                    match store.read_grouped(permit, &exact, size, grouping).await {
                        Err(error) if error.kind() == ErrorKind::Changed => {}
                        received => return replaced(received?),
                    }
                }
                // That is how an empty object answers.
                Err(error) if error.kind() != ErrorKind::Changed => return Err(error),
                _ => {}
            }
        }
        // Without a version, only the bytes can tell.
        let Some(content) = primary.ask(store, permit, request).await? else {
            return self.while_down(primary, index, &copy).await;
        };
        let received = from_store(content);
        match self.read_copy(index, &copy, &received.content.version).await? {
            Some(bytes) if bytes == received.content.bytes => confirmed(bytes),
            _ => replaced(received),
        }
    }

    async fn while_down(
        self: &Arc<Self>,
        primary: &Arc<Primary>,
        index: u64,
        copy: &Option<TableEntry>,
    ) -> Result<Option<Checked>> {
        primary.warn_of_outage();
        Ok(self.read_copy(index, copy, "").await?.map(Checked::Cached))
    }

    /// The bytes of a copy, if they are of this version. Any will do for an empty one.
    async fn read_copy(
        self: &Arc<Self>,
        index: u64,
        copy: &Option<TableEntry>,
        version: &str,
    ) -> Result<Option<Bytes>> {
        let Some(copy) = copy.clone() else { return Ok(None) };
        let (fetcher, wanted) = (self.clone(), self.identity(&self.spot(index)?, version));
        let bytes = unblock(move || fetcher.disk.view().ok()?.read(&copy, &wanted)).await?;
        Ok(bytes.inspect(|bytes| {
            meters::DISK_READS.add(1);
            meters::DISK_BYTES.add(bytes.len() as u64);
        }))
    }
}
