//! Manifest files that users keep.

use std::{fs::File, io::Read, path::Path};

use bytes::Bytes;

use crate::{
    Error, ErrorKind, Request, Result,
    format::stored::manifest::{MAGIC, Manifest},
    store::{StoreClient, URGENT},
    sys::{files::write_atomically, snapshot::load_file},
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

/// Writes a manifest in one step, so that no job reads half of it.
pub(crate) fn write(manifest: &Manifest, path: &Path) -> Result<()> {
    let failed = |error| Error::io(format_args!("cannot write {}", path.display()), &error);
    let path = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if let Ok(found) = path.metadata()
        && (!found.is_file()
            || (found.len() > 0 && !starts_like_a_manifest(path).map_err(failed)?))
    {
        return Err(Error::invalid(format_args!(
            "{} exists and is not a manifest; remove it, or choose another name",
            path.display()
        )));
    }
    // Named like litter, so that a listing of this folder never takes it for a sample.
    let temporary =
        path.with_file_name(format!("._tailcut-{}-{:x}", std::process::id(), manifest.contents()));
    write_atomically(path, &temporary, manifest.bytes()).map_err(failed)
}
