//! Manifest files that users keep.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;

use super::{Context, Listing, Selection};
use crate::{
    Error, ErrorKind, Request, Result,
    format::stored::manifest::{MAGIC, Manifest},
    source::{Location, is_url, local_path},
    store::{StoreClient, URGENT, Uploader},
    sys::{files::write_atomically, may_block, snapshot::load_file, unblock},
};

fn parse(name: &dyn std::fmt::Display, bytes: Bytes) -> Result<Manifest> {
    Manifest::parse(bytes).map_err(|error| Error::new(error.kind(), format_args!("{name} {error}")))
}

fn starts_like_a_manifest(path: &Path) -> std::io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    Ok(start == MAGIC)
}

/// `None` if the file is something else.
pub(crate) fn read_local(path: &Path) -> Result<Option<Manifest>> {
    let failed = |error| Error::io(format_args!("cannot read {}", path.display()), &error);
    if !starts_like_a_manifest(path).map_err(failed)? {
        return Ok(None);
    }
    parse(&path.display(), load_file(path).map_err(failed)?).map(Some)
}

/// The manifest that is the object `key`, whose URL is `url`, or `None` if that is something else.
/// Call this on tailcut's runtime.
pub(crate) async fn read_remote(
    store: &StoreClient,
    key: &str,
    url: &str,
) -> Result<Option<Manifest>> {
    // Its start first, so that a shard of many GiB is not downloaded to be refused.
    match store.read_in_turn(Request::new(key).part(0..MAGIC.len() as u64), URGENT).await {
        Ok(start) if start.bytes != MAGIC[..] => return Ok(None),
        Err(error) if error.kind() == ErrorKind::NotFound || error.is_transient() => {
            return Err(error);
        }
        _ => {}
    }
    let bytes = store.read_in_turn(Request::new(key), URGENT).await?.bytes;
    bytes.starts_with(MAGIC).then(|| parse(&url, bytes)).transpose()
}

/// The store and the key of a manifest that is to be written to `target`, unless that is a local path.
/// It fails if anything but a manifest is there. Call this on tailcut's runtime.
pub(crate) async fn remote_target(
    context: &Context,
    target: &Path,
    local_root: Option<&str>,
) -> Result<Option<(Arc<Uploader>, String)>> {
    let Some(url) = target.to_str().filter(|text| is_url(text)) else { return Ok(None) };
    let location = Location::parse(url)?;
    if location.as_path().is_some() {
        return Ok(None);
    }
    let no_file = || {
        Error::invalid(format_args!("{location} names no file; add one, such as /train.manifest"))
    };
    let (folder, key) =
        location.split_last().filter(|_| !url.ends_with('/')).ok_or_else(no_file)?;
    if let Some(root) = local_root {
        return Err(Error::invalid(format_args!(
            "a manifest in a store may not describe the local folder {root}; write it to a file, or index the folder's URL"
        )));
    }
    let Context { settings, limits, .. } = context;
    let store = may_block(|| Uploader::open(&folder, settings, *limits, None, Arc::new(|| false)))?;
    // An object of a folder's name would be opened in its place.
    let (below, all) = (may_block(|| location.open(settings))?, Selection::default());
    if Listing::of(&*below, &all, *limits).next().await?.is_some() {
        return Err(no_file());
    }
    let start = match store.get(&key, Some(0..MAGIC.len() as u64)).await {
        // It is shorter than that.
        Err(error) if error.kind() == ErrorKind::Changed => store.get(&key, None).await?,
        start => start?,
    };
    if start.is_some_and(|start| !start.is_empty() && start != MAGIC[..]) {
        return Err(is_no_manifest(format_args!("{key} in {}", store.name())));
    }
    Ok(Some((store, key)))
}

/// Writes a manifest in one step, so that no job reads half of it. Call this on tailcut's runtime.
pub(crate) async fn write(
    context: Arc<Context>,
    manifest: Manifest,
    target: PathBuf,
) -> Result<()> {
    let local_root = Some(manifest.about().root.as_str()).filter(|root| !is_url(root));
    match remote_target(&context, &target, local_root).await? {
        Some((store, key)) => store.put(&key, manifest.bytes().clone()).await,
        None => unblock(move || write_local(&manifest, &local_path(target)?)).await?,
    }
}

fn is_no_manifest(file: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!(
        "{file} exists and is not a manifest; remove it, or choose another name"
    ))
}

fn write_local(manifest: &Manifest, path: &Path) -> Result<()> {
    let failed = |error| Error::io(format_args!("cannot write {}", path.display()), &error);
    let path = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if let Ok(found) = path.metadata()
        && (!found.is_file()
            || (found.len() > 0 && !starts_like_a_manifest(path).map_err(failed)?))
    {
        return Err(is_no_manifest(path.display()));
    }
    // Named like litter, so that a listing of this folder never takes it for a sample.
    let temporary =
        path.with_file_name(format!("._tailcut-{}-{:x}", std::process::id(), manifest.contents()));
    write_atomically(path, &temporary, manifest.bytes()).map_err(failed)
}
