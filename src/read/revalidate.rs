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
    sys::meters,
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
        let copy = match self.disk.view().is_ok_and(|view| view.may_hold(index..index + 1)) {
            true => self.in_view(0, move |view| view.unchecked(index)).await.flatten(),
            false => None,
        };
        let may_fall_back = copy.is_some() || store.has_other_copies();
        permit.watch.iter().filter(|_| may_fall_back).for_each(|watch| watch.found_a_copy());
        let conclude = async |checked: Checked| {
            if let Some(copy) = copy.clone() {
                match checked {
                    Checked::Cached(_) => {
                        self.in_view(0, move |view| view.confirm(&copy, asked_at)).await
                    }
                    Checked::Read(..) => self.in_view(0, move |view| view.forget(&copy)).await,
                };
            }
            Ok(Some(checked))
        };
        let confirmed = |bytes| conclude(Checked::Cached(bytes));
        let replaced = |received| conclude(Checked::Read(received, asked_at));
        let from_store = |content: Content| {
            primary.versionless.store(content.version.is_empty(), Ordering::Relaxed);
            let version = content.firm_version().to_owned();
            Received { content: content.with_version(version), from_group: false }
        };
        if !may_fall_back {
            return replaced(from_store(store.read(permit, request, None).await?)).await;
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
                        return confirmed(bytes).await;
                    }
                    let mut exact = request.clone();
                    (exact.version, exact.object_size) = (Some(version), size);
                    match store.read_grouped(permit, &exact, size, grouping).await {
                        Err(error) if error.kind() == ErrorKind::Changed => {}
                        received => return replaced(received?).await,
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
            Some(bytes) if bytes == received.content.bytes => confirmed(bytes).await,
            _ => replaced(received).await,
        }
    }

    /// `None` without a disk, or if that stalls.
    async fn in_view<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: u64,
        job: impl FnOnce(&View) -> T + Send + 'static,
    ) -> Option<T> {
        let fetcher = self.clone();
        self.disk.read(bytes, move || fetcher.disk.view().ok().map(job)).await?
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
        let (Some(copy), Ok(view)) = (copy.clone(), self.disk.view()) else { return Ok(None) };
        let wanted = self.identity_of((view, &copy), &self.spot(index)?, version);
        let bytes =
            self.in_view(copy.size() as u64, move |view| view.read(&copy, &wanted)).await.flatten();
        Ok(bytes.inspect(|bytes| {
            meters::DISK_READS.add(1);
            meters::DISK_BYTES.add(bytes.len() as u64);
        }))
    }
}
