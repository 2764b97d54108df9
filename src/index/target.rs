//! Tells whether what a user named is a manifest, or may become one.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Context, Listing, Selection,
    file::{ManifestFile, parse},
};
use crate::{
    Error, ErrorKind, Request, Result,
    format::stored::manifest::{MAGIC, Manifest},
    source::{Location, is_url, local_path},
    store::{StoreClient, URGENT, Uploader},
    sys::{may_block, unblock},
};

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

/// The place that `target` names, or leads to. Call this on tailcut's runtime.
pub(crate) async fn manifest_file(context: &Context, target: &Path) -> Result<ManifestFile> {
    let url = target.to_str().filter(|text| is_url(text));
    let location = url.map(Location::parse).transpose()?.filter(|it| it.as_path().is_none());
    let Some((url, location)) = url.zip(location) else {
        let path = local_path(target)?;
        return unblock(move || ManifestFile::Local(path.canonicalize().unwrap_or(path))).await;
    };
    let no_file = || {
        Error::invalid(format_args!("{location} names no file; add one, such as /train.manifest"))
    };
    let (folder, key) =
        location.split_last().filter(|_| !url.ends_with('/')).ok_or_else(no_file)?;
    let Context { settings, limits, .. } = context;
    let store = may_block(|| Uploader::open(&folder, settings, *limits, None, Arc::new(|| false)))?;
    // An object of a folder's name would be opened in its place.
    let (below, all) = (may_block(|| location.open(settings))?, Selection::default());
    if Listing::of(&*below, &all, *limits).next().await?.is_some() {
        return Err(no_file());
    }
    Ok(ManifestFile::Remote(store, key))
}

/// Call this on tailcut's runtime.
pub(crate) async fn write(
    context: Arc<Context>,
    manifest: Manifest,
    target: PathBuf,
) -> Result<()> {
    manifest_file(&context, &target).await?.write(manifest).await
}
