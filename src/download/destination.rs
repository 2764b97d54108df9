//! Where a download ends: in the cache folder, in a temporary one if that cannot hold it, or in the
//! caller's own.

use std::{
    fs,
    sync::{Arc, atomic::Ordering},
};

use bytesize::ByteSize;

use super::{
    Contents, Download, DownloadError, Fetched, Scratch, copy, make_read_only, part, put_in_place,
    unwritable,
};
use crate::{
    Error, ErrorKind, Result,
    disk::files::disk,
    message::spelling::option,
    sys::{may_block, unblock},
};

impl Download {
    /// A folder with the files.
    pub async fn fetch(self: Arc<Self>) -> Result<Fetched> {
        let filled = self.fill().await.and_then(|bundle| {
            self.options.keep_for.map_or(Ok(()), |time| may_block(|| bundle.keep_for(time)))?;
            Ok(bundle)
        });
        let (path, pin): (_, Box<dyn Send + Sync>) = match filled {
            Ok(bundle) => (Contents::folder(&bundle), Box::new(bundle)),
            Err(DownloadError::Store(error)) => return Err(error),
            Err(DownloadError::Disk(why)) if self.options.keep_for.is_some() => {
                let (size, folder) = (option("cache_size"), option("cache_dir"));
                let remedy = format!("raise {size}, evict something, or choose another {folder}");
                return Err(Error::new(ErrorKind::Io, format_args!("{why}; {remedy}")));
            }
            Err(DownloadError::Disk(why)) => {
                let (name, parent) = (&self.name, std::env::temp_dir());
                tracing::warn!(
                    "{why}; {name} goes to a temporary folder in {}, for this process alone",
                    parent.display()
                );
                let scratch = Scratch::within(&parent).await?;
                self.write_to(&scratch).await?;
                self.hand_over(&scratch, true).await?;
                (scratch.files(), Box::new(scratch))
            }
        };
        let mut fetched = Fetched::at(path, self.files.len() as u64, self.bytes, pin);
        fetched.downloaded = self.counts.from_store.load(Ordering::Relaxed);
        fetched.group_bytes = self.counts.from_group.load(Ordering::Relaxed);
        if self.options.preload {
            fetched.preload().await?;
        }
        Ok(fetched)
    }

    /// Writes the files into `scratch`'s [files](Scratch::files), as copies that are the caller's own.
    pub async fn copy_to(self: Arc<Self>, scratch: &Arc<Scratch>) -> Result<()> {
        match self.fill().await {
            Ok(bundle) => {
                self.check_space(scratch)?;
                for (nth, file) in self.files.iter().enumerate() {
                    let (from, to) = (Contents::folder(&bundle).join(&file.path), scratch.clone());
                    let copied = unblock(move || copy(&from, &part(&to.path, nth))).await?;
                    copied
                        .map_err(|error| unwritable(&scratch.files().join(&file.path), &error))?;
                }
            }
            Err(DownloadError::Store(error)) => return Err(error),
            Err(DownloadError::Disk(_)) => self.write_to(scratch).await?,
        }
        self.hand_over(scratch, false).await
    }

    /// Downloads a part of each file into `scratch`.
    async fn write_to(self: &Arc<Self>, scratch: &Arc<Scratch>) -> Result<()> {
        self.check_space(scratch)?;
        let moved = self.move_files((0..self.files.len()).collect(), scratch.clone()).await;
        moved.map(drop).map_err(|(DownloadError::Store(error) | DownloadError::Disk(error))| error)
    }

    fn check_space(&self, Scratch { path, .. }: &Scratch) -> Result<()> {
        match may_block(|| disk(path)) {
            // Some FUSE file systems report no blocks at all.
            Ok(disk) if disk.total > 0 && disk.available < self.bytes => Err(Error::new(
                ErrorKind::Io,
                format_args!(
                    "{} ({}) does not fit in {}, whose disk has {} free; make room, or choose another disk",
                    self.name,
                    ByteSize(self.bytes),
                    path.parent().unwrap_or(path).display(),
                    ByteSize(disk.available)
                ),
            )),
            _ => Ok(()),
        }
    }

    /// Gives the parts their names.
    async fn hand_over(self: &Arc<Self>, scratch: &Arc<Scratch>, read_only: bool) -> Result<()> {
        let (download, scratch, folder) = (self.clone(), scratch.clone(), scratch.files());
        let rename = move || {
            fs::create_dir_all(&folder).map_err(|error| unwritable(&folder, &error))?;
            download.files.iter().enumerate().try_for_each(|(nth, file)| {
                let part = part(&scratch.path, nth);
                if read_only {
                    make_read_only(&part).map_err(|error| unwritable(&part, &error))?;
                }
                put_in_place(&part, &folder, &file.path)
            })
        };
        unblock(rename).await?
    }
}
