//! Brings whole files to this node: through the cache folder, or around it if it cannot hold them.

use std::{sync::Arc, time::Duration};

use super::{
    Contents, CopyOrigin, Download, DownloadError, FetchOptions, Fetched, Scratch, WantedFile,
};
use crate::{
    Error, ErrorKind, Result,
    api::Cache,
    disk::Bundle,
    message::spelling::option,
    source::Location,
    store::{Limits, StoreClient},
    sys::{spawn, unblock},
};

impl Cache {
    /// A folder with these files from the store at `location`. `name` is for `status` and `evict`.
    /// `include` is as in [`CopyOrigin`].
    pub(crate) async fn download_files(
        &self,
        location: &Location,
        name: &str,
        files: Vec<WantedFile>,
        include: Option<Vec<String>>,
        options: FetchOptions,
    ) -> Result<Fetched> {
        let (cache, location, name) = (self.clone(), location.clone(), name.to_owned());
        spawn(async move {
            let download = cache.download(&location, &name, files, include, &options).await?;
            let (path, downloaded, pin): (_, _, Box<dyn Send + Sync>) = match cache
                .fill(&download, options.keep_for)
                .await
            {
                Ok((bundle, downloaded)) => {
                    (Contents::folder(&bundle), downloaded, Box::new(bundle))
                }
                Err(DownloadError::Store(error)) => return Err(error),
                Err(DownloadError::Disk(why)) if options.keep_for.is_some() => {
                    let (size, folder) = (option("cache_size"), option("cache_dir"));
                    let remedy =
                        format!("raise {size}, evict something, or choose another {folder}");
                    return Err(Error::new(ErrorKind::Io, format_args!("{why}; {remedy}")));
                }
                Err(DownloadError::Disk(why)) => {
                    let parent = std::env::temp_dir();
                    tracing::warn!(
                        "{why}; {name} goes to a temporary folder in {}, for this process alone",
                        parent.display()
                    );
                    let scratch = Scratch::within(&parent).await?;
                    let downloaded = download.write_to(&scratch, true).await?;
                    (scratch.files(), downloaded, Box::new(scratch))
                }
            };
            let mut fetched =
                Fetched::at(path, download.files().len() as u64, download.bytes(), pin);
            fetched.downloaded = downloaded;
            fetched.group_bytes = download.from_group.load(std::sync::atomic::Ordering::Relaxed);
            if options.preload {
                fetched.preload().await?;
            }
            Ok(fetched)
        })
        .await
    }

    /// Writes these files into `scratch`, as copies that are the caller's own.
    pub(crate) async fn download_into(
        &self,
        location: &Location,
        name: &str,
        files: Vec<WantedFile>,
        scratch: &Arc<Scratch>,
        options: FetchOptions,
    ) -> Result<()> {
        let (cache, location) = (self.clone(), location.clone());
        let (name, scratch) = (name.to_owned(), scratch.clone());
        spawn(async move {
            let download = cache.download(&location, &name, files, None, &options).await?;
            match cache.fill(&download, None).await {
                Ok((bundle, _)) => download.copy_to(&bundle, &scratch).await,
                Err(DownloadError::Store(error)) => Err(error),
                Err(DownloadError::Disk(_)) => download.write_to(&scratch, false).await.map(drop),
            }
        })
        .await
    }

    /// The store from which whole files are read.
    pub(crate) fn store_of_files(
        &self,
        location: &Location,
        timeout: Duration,
    ) -> Result<StoreClient> {
        let mut store =
            StoreClient::new(self.open_source(location)?, Limits { timeout, ..self.limits() });
        store.group = self.group();
        Ok(store)
    }

    async fn download(
        &self,
        location: &Location,
        name: &str,
        files: Vec<WantedFile>,
        include: Option<Vec<String>>,
        options: &FetchOptions,
    ) -> Result<Arc<Download>> {
        let timeout = self.limits().timeout;
        let mirrors = self.mirrors(options.mirrors.clone()).await?;
        let summed = files.iter().all(|file| file.blake3.is_some());
        let mirrors = if summed { mirrors.unchecked() } else { mirrors };
        let store = self.store_of_files(location, timeout)?.with_mirrors(&mirrors);
        let origin = CopyOrigin { store: store.name().to_owned(), include };
        Download::new(store, name, origin, files, timeout, options.progress.clone())
    }

    async fn fill(
        &self,
        download: &Arc<Download>,
        keep_for: Option<Duration>,
    ) -> Result<(Arc<Bundle>, u64), DownloadError> {
        let (bundle, downloaded) = download.fill(&self.tier()?).await?;
        if let Some(time) = keep_for {
            let bundle = bundle.clone();
            unblock(move || bundle.keep_for(time)).await??;
        }
        Ok((bundle, downloaded))
    }
}
