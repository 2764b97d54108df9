//! Loading: a committed checkpoint's files, from the local disk where they still are.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Checkpoint, Checkpoints, StoreContext,
    builder::open_context,
    context::StoreOptions,
    latest,
    layout::Attempt,
    restore::RestoreTarget,
    scan::{self, Commit},
    staged::StagedPart,
};
use crate::{
    Cache, Error, ErrorKind, FetchOptions, Fetched, Result,
    download::{Download, Scratch, WantedFile},
    format::stored::{
        bundle::FILES,
        checkpoint::{self, FileSum, Head, LATEST},
    },
    source::{Location, local_path},
    sys::{spawn, unblock},
};

/// How often a load starts again because its checkpoint was pruned or replaced under it.
const TRIES: usize = 8;

/// What to load. A name alone converts into this, and `latest` names the newest checkpoint.
#[derive(Debug, Clone)]
#[must_use]
pub struct LoadOptions {
    name: String,
    rank: Option<u64>,
    paths: Option<BTreeSet<String>>,
    attempt: Option<String>,
    preload: bool,
    overwrite: bool,
}

impl LoadOptions {
    /// Every rank's files.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            rank: None,
            paths: None,
            attempt: None,
            preload: false,
            overwrite: false,
        }
    }

    /// Only the files that this rank saved.
    pub fn rank(mut self, rank: u64) -> Self {
        self.rank = Some(rank);
        self
    }

    /// Only these files.
    pub fn paths(mut self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.paths = Some(paths.into_iter().map(Into::into).collect());
        self
    }

    /// Fails if the name has been overwritten, so that two loads cannot mix two saves.
    pub fn attempt(mut self, attempt: impl Into<String>) -> Self {
        self.attempt = Some(attempt.into());
        self
    }

    /// Reads the files into the page cache.
    pub fn preload(mut self, preload: bool) -> Self {
        self.preload = preload;
        self
    }

    /// Lets [`copy_to`](Checkpoints::copy_to) replace files that may be the user's own, and delete
    /// those that seem to be another checkpoint's. Otherwise these are an error.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    fn pick(&self, name: &str, record: &checkpoint::Record) -> Result<Vec<FileSum>> {
        let (mut files, world_size) = (record.files.clone(), record.head.world_size);
        if let Some(rank) = self.rank.filter(|&rank| rank >= world_size) {
            return Err(Error::invalid(format_args!(
                "checkpoint {name} has no rank {rank}: its world size is {world_size}; leave the rank out to load all of it"
            )));
        }
        files.retain(|file| self.rank.is_none_or(|rank| rank == file.rank));
        let Some(paths) = &self.paths else { return Ok(files) };
        files.retain(|file| paths.contains(&file.path));
        let found: BTreeSet<_> = files.iter().map(|file| &file.path).collect();
        match paths.iter().find(|path| !found.contains(path)) {
            Some(path) => Err(absent(format_args!("checkpoint {name} has no file {path}"))),
            None => Ok(files),
        }
    }
}

impl<Name: AsRef<str>> From<Name> for LoadOptions {
    fn from(name: Name) -> Self {
        Self::new(name.as_ref())
    }
}

impl Checkpoints {
    /// Brings a committed checkpoint into a local folder, verified, once a node. Its files are
    /// read-only, can be mapped, and stay until the result is dropped.
    ///
    /// Damage in the store is an error of kind [`Corrupt`](ErrorKind::Corrupt) that names the
    /// checkpoint before.
    pub async fn fetch(&self, options: impl Into<LoadOptions>) -> Result<Fetched> {
        let (context, options) = (self.0.context.clone(), options.into());
        spawn(async move {
            let fetched = load(&context, &options, None).await?.1;
            fetched.ok_or_else(|| scan::changes_too_fast(&context.store))
        })
        .await
    }

    /// Writes a committed checkpoint's files into `folder`, and says which checkpoint that was.
    ///
    /// The files of an earlier one that this wrote there go, and the user's own stay. One that is in
    /// the way is an error of kind [`AlreadyExists`](ErrorKind::AlreadyExists), and nothing changes.
    pub async fn copy_to(
        &self,
        options: impl Into<LoadOptions>,
        folder: impl AsRef<Path>,
    ) -> Result<Checkpoint> {
        let (context, options, folder) =
            (self.0.context.clone(), options.into(), local_path(folder)?);
        spawn(async move { Ok(load(&context, &options, Some(&folder)).await?.0) }).await
    }
}

impl Cache {
    /// The files of a committed checkpoint, with their keys below its own folder. Call this on
    /// tailcut's runtime.
    pub(crate) async fn checkpoint_files(
        &self,
        store: Location,
        name: String,
    ) -> Result<Vec<WantedFile>> {
        let (cache, options) =
            (self.clone(), StoreOptions { uploads: false, ..StoreOptions::default() });
        let context = Arc::new(unblock(move || open_context(cache, store, options)).await??.0);
        let (name, commit) = find(&context, &LoadOptions::new(name)).await?;
        let record = scan::record(&context.store, &commit.key, commit.size).await?;
        let record =
            record.ok_or_else(|| Error::changed(format_args!("checkpoint {name} was replaced")))?;
        let wanted = |file: FileSum| wanted(format!("{}/{}", commit.attempt, file.path), file);
        Ok(record.files.into_iter().map(wanted).collect())
    }
}

fn wanted(key: String, FileSum { path, size, blake3, .. }: FileSum) -> WantedFile {
    WantedFile {
        key,
        path,
        size,
        version: String::new(),
        blake3: Some(blake3.0.into()),
        local: None,
    }
}

async fn load(
    context: &Arc<StoreContext>,
    options: &LoadOptions,
    folder: Option<&Path>,
) -> Result<(Checkpoint, Option<Fetched>)> {
    for _ in 0..TRIES {
        let (name, commit) = find(context, options).await?;
        let record = match scan::record(&context.store, &commit.key, commit.size).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                return Err(damaged(context, &name, &commit, &error).await);
            }
            read => read?,
        };
        let Some(record) = record else { continue };
        let attempt = Attempt { name: &name, id: &commit.attempt };
        let files = options.pick(&name, &record)?;
        let destination = match folder {
            Some(folder) => Some(
                RestoreTarget::prepare(context, folder, attempt, record, &files, options.overwrite)
                    .await?,
            ),
            None => None,
        };
        let error = match download(context, attempt, files, options, destination).await {
            Ok(fetched) => return Ok((Checkpoint::committed(&name, &commit), fetched)),
            Err(error) => error,
        };
        if error.kind() != ErrorKind::Corrupt && !error.is_absent() {
            return Err(error);
        }
        let named = scan::look_up(&context.store, &name).await?;
        if named.current().is_some_and(|now| now.save() == commit.save()) {
            return Err(damaged(context, &name, &commit, &error).await);
        }
    }
    Err(scan::changes_too_fast(&context.store))
}

async fn find(context: &Arc<StoreContext>, options: &LoadOptions) -> Result<(String, Commit)> {
    let (store, name) = (context.store.name(), &options.name);
    let found = if name == LATEST {
        let newest = latest::find(context).await?;
        newest.ok_or_else(|| absent(format_args!("{store} has no committed checkpoint")))?
    } else {
        checkpoint::check_name(name)?;
        let named = scan::look_up(&context.store, name).await?;
        let Some(commit) = named.current() else {
            let staged = super::listing::staged(context).await?.iter().any(|it| it.name == *name);
            let hint = if staged {
                "it is only staged; wait for its upload, or run \"tailcut checkpoint flush\""
            } else {
                "\"tailcut checkpoint list\" shows those that it has"
            };
            return Err(absent(format_args!("{store} has no committed checkpoint {name}; {hint}")));
        };
        (name.clone(), commit.clone())
    };
    match options.attempt.as_ref().filter(|&attempt| *attempt != found.1.attempt) {
        None => Ok(found),
        Some(attempt) => Err(Error::changed(format_args!(
            "checkpoint {name} in {store} is no longer the attempt {attempt}; load it again"
        ))),
    }
}

async fn download(
    context: &Arc<StoreContext>,
    attempt: Attempt<'_>,
    files: Vec<FileSum>,
    options: &LoadOptions,
    destination: Option<RestoreTarget>,
) -> Result<Option<Fetched>> {
    let (ours, name, id) = (context.clone(), attempt.name.to_owned(), attempt.id.to_owned());
    let (may_serve, is_part) = (destination.is_none(), options.paths.is_some());
    let look = move || {
        let copies = copies(&ours, &name, &id, &files);
        // Another node could delete its own copy while it is in use here.
        let serves = matches!(&copies[..], [copy] if may_serve
            && copy.files.len() == files.len()
            && (is_part || copy.staged.record.files.len() == files.len())
            && copy.staged.slot.is_of_this_node()
            && files.iter().all(|file| copy.staged.is_sound(file)));
        (copies, files, serves)
    };
    let (copies, files, serves) = unblock(look).await?;
    let (count, bytes) =
        (files.len(), files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size)));
    if let Some(copy) = copies.first().filter(|_| serves) {
        let pin = Box::new(copy.staged.clone());
        let fetched = Fetched::at(copy.staged.slot.path().join(FILES), count as u64, bytes, pin);
        if options.preload {
            fetched.preload().await?;
        }
        return Ok(Some(fetched));
    }
    let wanted = |file: FileSum| WantedFile {
        local: copies.iter().find_map(|copy| copy.files.get(&file.path)).cloned(),
        ..wanted(attempt.file(&file.path), file)
    };
    let (wanted, location) = (files.into_iter().map(wanted).collect(), &context.location);
    let label = context.label(attempt.name);
    let how = FetchOptions { mirrors: context.options.mirrors.clone(), ..FetchOptions::default() };
    let how = how.preload(options.preload);
    let download = Download::new(&context.cache, location, &label, wanted, None, how).await?;
    match destination {
        Some(destination) => {
            let scratch = Scratch::within(&destination.scratch_in).await?;
            download.copy_to(&scratch).await?;
            unblock(move || destination.install(&scratch)).await?.map(|()| None)
        }
        None => download.fetch().await.map(Some),
    }
}

/// What a part that was saved on this node still has of the files wanted.
struct LocalCopy {
    staged: Arc<StagedPart>,
    files: BTreeMap<String, PathBuf>,
}

fn copies(context: &StoreContext, name: &str, attempt: &str, wanted: &[FileSum]) -> Vec<LocalCopy> {
    let wanted: BTreeMap<_, _> = wanted.iter().map(|file| (&file.path, file)).collect();
    let copy = |part: StagedPart| {
        let files: BTreeMap<_, _> = (part.record.files.iter())
            .filter(|&file| wanted.get(&file.path) == Some(&file) && part.is_untouched(file))
            .map(|file| (file.path.clone(), part.file(&file.path)))
            .collect();
        (!files.is_empty()).then_some(LocalCopy { staged: Arc::new(part), files })
    };
    let is_wanted = |head: &Head| head.name == name && head.attempt == attempt;
    let parts = context.local_parts().into_iter().flatten();
    parts.filter(|part| is_wanted(&part.record.head)).filter_map(copy).collect()
}

async fn damaged(context: &StoreContext, name: &str, commit: &Commit, cause: &Error) -> Error {
    let is_older = |it: &Commit| it.save() < commit.save() && it.summary.is_ok();
    let advice = match context.scan().await {
        Err(_) => "\"tailcut checkpoint list\" shows the ones before it".to_owned(),
        Ok(scan) => match scan.committed().into_iter().rfind(|(_, other)| is_older(other)) {
            Some((name, _)) => format!("the one before it is {name}"),
            None => "there is none before it".to_owned(),
        },
    };
    Error::corrupt(format_args!(
        "checkpoint {name} in {} is damaged, and {advice}: {cause}",
        context.store.name()
    ))
}

fn absent(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::NotFound, message)
}
