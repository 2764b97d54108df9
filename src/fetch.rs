//! A local copy of a file, a folder or a committed checkpoint.

use std::ffi::OsStr;

use futures::FutureExt;

use crate::{
    BoxFuture, Cache, Error, FetchOptions, Fetched, Result,
    download::{self, WantedFile},
    source::{Location, locate},
    sys::{spawn, unblock},
};

impl Cache {
    /// A local copy of the file, or of the folder or prefix, at a path or a URL. `STORE/NAME` gives
    /// the files of a committed checkpoint.
    ///
    /// It is downloaded once a node, in parallel hedged ranges. Later calls ask the store what has
    /// changed and download only that. While the store is down an earlier copy serves, with a
    /// warning. What the cache cannot hold goes to a temporary folder, with a warning too.
    pub async fn fetch(&self, url: impl AsRef<OsStr>) -> Result<Fetched> {
        self.fetch_with(url, FetchOptions::default()).await
    }

    /// The same with options, such as progress.
    pub async fn fetch_with(
        &self,
        url: impl AsRef<OsStr>,
        options: FetchOptions,
    ) -> Result<Fetched> {
        let (cache, url) = (self.clone(), url.as_ref().to_owned());
        spawn(async move {
            let location = unblock(move || locate(&url)).await??;
            download::fetch(cache, location, options, of_checkpoint).await
        })
        .await
    }
}

fn of_checkpoint(cache: Cache, folder: Location) -> BoxFuture<'static, Result<Vec<WantedFile>>> {
    async move {
        let (store, name) = folder.split_last().ok_or_else(|| {
            Error::invalid(format_args!(
                "{folder} is a checkpoint without a store; move it into a folder"
            ))
        })?;
        cache.checkpoint_files(store, name).await
    }
    .boxed()
}
