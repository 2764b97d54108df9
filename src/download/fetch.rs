//! Fetches a file or a folder whole, as a model's weights are.

use std::collections::BTreeSet;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::{Contents, Download, MAX_FILES, WantedFile, folders_of, open_store, too_many_files};
use crate::{
    BoxFuture, Cache, Error, ErrorKind, FetchOptions, Fetched, Object, Refresh, Result,
    index::{Listing, Patterns, Selection},
    message::error::Hint,
    source::{Location, is_on_the_web},
    sys::{may_block, unblock},
};

/// An object that keeps changing is given up after this many downloads.
const TRIES: u32 = 3;
/// Each may be read whole.
const DESCRIBED_AT_ONCE: usize = 8;

/// What a URL holds.
#[derive(Clone)]
struct ListedFiles {
    /// Their keys are under this: the URL itself, or its parent if it names a file.
    root: Location,
    files: Vec<WantedFile>,
}

/// Gives the files of the checkpoint whose folder this is, with their keys below that.
pub(crate) type CheckpointFiles =
    fn(Cache, Location) -> BoxFuture<'static, Result<Vec<WantedFile>>>;

/// Call this on tailcut's runtime.
pub(crate) async fn fetch(
    cache: Cache,
    location: Location,
    options: FetchOptions,
    of_checkpoint: CheckpointFiles,
) -> Result<Fetched> {
    let fetch = Fetch { cache, location, options, of_checkpoint };
    for _ in 1..TRIES {
        match fetch.once().await {
            Err(error) if error.kind() == ErrorKind::Changed => {}
            result => return result,
        }
    }
    fetch.once().await
}

struct Fetch {
    cache: Cache,
    location: Location,
    options: FetchOptions,
    of_checkpoint: CheckpointFiles,
}

impl Fetch {
    async fn once(&self) -> Result<Fetched> {
        let earlier = match self.options.refresh {
            Refresh::Always => None,
            _ => self.earlier().await?,
        };
        let Some(earlier) = earlier else { return self.download(self.look().await?).await };
        if self.options.refresh == Refresh::Never {
            return self.download(earlier).await;
        }
        match self.look().await {
            Err(error) if error.is_transient() => {
                let fetched = self.download(earlier).await.map_err(|_| error.clone())?;
                tracing::warn!("{error}; using the earlier copy of {}", self.location);
                Ok(fetched)
            }
            listed => self.download(listed?).await,
        }
    }

    async fn download(&self, mut listed: ListedFiles) -> Result<Fetched> {
        match self.download_as_listed(listed.clone()).await {
            Err(error) if error.hint() == Some(&Hint::Transcoded) => {}
            result => return result,
        }
        // Only reading such a file tells its size, and no listing tells which they are.
        let store = open_store(&self.cache, &listed.root)?;
        let keys: Vec<_> = listed.files.iter().map(|file| file.key.clone()).collect();
        let described =
            stream::iter(keys).map(|key| store.describe(key)).buffered(DESCRIBED_AT_ONCE);
        let objects: Vec<_> = described.try_collect().boxed().await?;
        listed.files.iter_mut().zip(objects).for_each(|(file, object)| file.size = object.size);
        self.download_as_listed(listed).await
    }

    async fn download_as_listed(
        &self,
        ListedFiles { root, files }: ListedFiles,
    ) -> Result<Fetched> {
        let name = self.location.as_str();
        let file = files.first().filter(|_| root.as_str() != name).map(|file| file.path.clone());
        let (include, mut options) = (Some(self.options.include.clone()), self.options.clone());
        if let Some(file) = &file {
            options.mirrors.iter_mut().for_each(|mirror| mirror.around(file));
        }
        let download = Download::new(&self.cache, &root, name, files, include, options).await?;
        let mut fetched = download.fetch().await?;
        fetched.path.extend(file);
        Ok(fetched)
    }

    /// What the URL held when it was last fetched from the same endpoint.
    async fn earlier(&self) -> Result<Option<ListedFiles>> {
        let Ok(tier) = self.cache.tier() else { return Ok(None) };
        let name = self.location.as_str().to_owned();
        let records = move || Contents::of_all(&tier, &name).into_iter().map(|(_, c)| c).collect();
        let records: Vec<Contents> = unblock(records).await?;
        let parent = self.location.split_last().map(|(parent, _)| parent);
        let include = Some(&self.options.include);
        for contents in records.into_iter().filter(|it| it.origin.include.as_ref() == include) {
            for root in parent.iter().chain([&self.location]) {
                if may_block(|| self.cache.open_source(root))?.name() == contents.origin.store {
                    let files = contents.entries.into_iter().map(|entry| entry.file).collect();
                    return Ok(Some(ListedFiles { root: root.clone(), files }));
                }
            }
        }
        Ok(None)
    }

    /// Only asking tells a file from a folder. Some stores mark a folder with an empty object.
    async fn look(&self) -> Result<ListedFiles> {
        let Some((parent, key)) = self.location.split_last() else {
            return self.as_folder().await;
        };
        let as_file = open_store(&self.cache, &parent)?.describe_to_keep(key).await;
        let as_file =
            as_file.map(|object| ListedFiles { root: parent, files: vec![wanted(object)] });
        match &as_file {
            Ok(listed) if listed.files[0].size > 0 => return as_file,
            Err(error) if error.is_transient() => return as_file,
            _ => {}
        }
        match (self.as_folder().await, as_file) {
            (Ok(folder), _) => Ok(folder),
            (Err(error), _) if error.is_transient() => Err(error),
            (Err(_), Ok(empty_file)) => Ok(empty_file),
            (Err(_), Err(as_file)) if is_on_the_web(self.location.as_str()) => Err(as_file),
            (Err(error), Err(as_file)) if error.kind() == ErrorKind::NotFound => {
                Err(if as_file.kind() == ErrorKind::NotFound { error } else { as_file })
            }
            (Err(error), Err(_)) => Err(error),
        }
    }

    async fn as_folder(&self) -> Result<ListedFiles> {
        let Self { cache, location, options, of_checkpoint } = self;
        let inside = || cache.path()?.strip_prefix(location.as_path()?).ok()?.to_str();
        let patterns = Patterns { include: options.include.clone(), exclude: Vec::new() };
        let selection = Selection::new(&patterns, inside().map(|own| format!("{own}/")))?;
        let source = may_block(|| cache.open_source(location))?;
        let (mut listing, mut files, mut others) =
            (Listing::of(&*source, &selection, cache.limits()), Vec::new(), 0);
        let nothing = |why: &str| Error::new(ErrorKind::NotFound, format_args!("{location} {why}"));
        let explain = |error: Error| match error.kind() {
            ErrorKind::NotFound if location.as_path().is_some() => {
                nothing("does not exist; check the path")
            }
            _ => error,
        };
        let mut is_a_checkpoint = false;
        while let Some(objects) = listing.next().await.map_err(explain)? {
            is_a_checkpoint |= objects.iter().any(|object| is_of_a_checkpoint(&object.key));
            for object in objects.into_iter().filter(|object| !object.key.ends_with('/')) {
                match selection.takes(&object.key) {
                    false => others += 1,
                    true if files.len() == MAX_FILES => {
                        return Err(too_many_files(location.as_str()));
                    }
                    true => files.push(wanted(object)),
                }
            }
        }
        // A narrow pattern may have kept the listing from its records.
        if is_a_checkpoint || files.is_empty() && !options.include.is_empty() {
            match of_checkpoint(cache.clone(), location.clone()).await {
                Ok(all) => {
                    others = all.len();
                    files = all.into_iter().filter(|file| selection.takes(&file.path)).collect();
                }
                Err(error) if is_a_checkpoint => return Err(error),
                Err(_) => {}
            }
        }
        let folders: BTreeSet<String> =
            files.iter().flat_map(|file| folders_of(&file.path)).map(str::to_owned).collect();
        files.retain(|file| file.size > 0 || !folders.contains(&file.path));
        if !files.is_empty() {
            Ok(ListedFiles { root: location.clone(), files })
        } else if others == 0 || options.include.is_empty() {
            Err(nothing("holds no files; check the path"))
        } else {
            Err(nothing(&format!("has no file that matches {}", options.include.join(" or "))))
        }
    }
}

/// Whether a key is of the records in a checkpoint's own folder, and not of those of its store.
fn is_of_a_checkpoint(key: &str) -> bool {
    key.strip_prefix("_tailcut/")
        .is_some_and(|it| it.starts_with("commit-") || it.contains("/begun-"))
}

fn wanted(Object { key, size, version }: Object) -> WantedFile {
    WantedFile { path: key.clone(), key, size, version, blake3: None, local: None }
}
