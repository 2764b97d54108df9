//! Refuses a manifest that was copied along with its files, since it still describes the originals.

use std::os::unix::fs::MetadataExt;

use futures::future::try_join_all;

use super::Cache;
use crate::{
    Error, ErrorKind, Result, fetch::Store, format::manifest::Manifest, source::Location,
    sync::unblock,
};

/// How far above a manifest, and above its root, the folder that was copied may be.
const LEVELS: usize = 3;

/// A folder, and the way from it to something below.
struct Above {
    folder: Location,
    way: String,
}

/// `file` is where the manifest lies. Call this on tailcut's runtime.
pub(super) async fn check(cache: &Cache, file: &Location, manifest: &Manifest) -> Result<()> {
    let root = Location::parse(&manifest.about().root)?;
    let (above_file, above_root): (Vec<_>, Vec<_>) =
        (above(file).skip(1).take(LEVELS).collect(), above(&root).take(LEVELS).collect());
    if above_file.first().is_some_and(|it| it.folder.is_folder_of(&root)) {
        return Ok(());
    }
    let is_local = file.as_path().is_some();
    let pairs = above_file.iter().flat_map(|new| above_root.iter().map(move |old| (new, old)));
    // A manifest of a store often lies beside the local folder that was uploaded.
    let pairs = pairs.filter(|(new, old)| {
        !new.folder.is_folder_of(&old.folder)
            && (old.way.is_empty() || is_local == root.as_path().is_some())
    });
    let copies = try_join_all(pairs.map(|(new, old)| copy_in(cache, new, old, manifest))).await?;
    let Some(copy) = copies.into_iter().flatten().next() else { return Ok(()) };
    Err(Error::invalid(format_args!(
        "{file} describes {root}, but lies with another copy of its files, in {copy}; to read that \
         one, open the folder or run \"tailcut index\" on it, and to read {root}, move the manifest \
         elsewhere"
    )))
}

/// `location` and each folder above it.
fn above(location: &Location) -> impl Iterator<Item = Above> {
    let first = Above { folder: location.clone(), way: String::new() };
    std::iter::successors(Some(first), |below| {
        let (folder, name) = below.folder.split_last()?;
        Some(Above { folder, way: joined(&name, &below.way) })
    })
}

fn joined(first: &str, second: &str) -> String {
    format!("{first}{}{second}", if first.is_empty() || second.is_empty() { "" } else { "/" })
}

/// Where the manifest's files are, if `new` is a copy of `old`. The way from `new` leads to the
/// manifest, and that from `old` to its root.
async fn copy_in(
    cache: &Cache,
    new: &Above,
    old: &Above,
    manifest: &Manifest,
) -> Result<Option<String>> {
    let holds_files = async {
        let last = manifest.objects().saturating_sub(1);
        let entries = [0, last / 2, last].into_iter().filter_map(|object| manifest.entry(object));
        let keys = entries.map(|entry| joined(&old.way, entry.key));
        let held = try_join_all(keys.map(|key| has(cache, &new.folder, key))).await?;
        // Mending may have removed one.
        Ok::<_, Error>(held.into_iter().filter(|&held| held).count() >= 2)
    };
    let (old_inode, new_inode) = (inode(&old.folder).await?, inode(&new.folder).await?);
    // Further off, the same names could be chance, so the original must have its manifest too.
    let is_related = async {
        let lies_in_it = old.way.is_empty() && !new.way.contains('/');
        let was_moved = old.folder.as_path().is_some() && old_inode.is_none();
        Ok::<_, Error>(lies_in_it || was_moved || has(cache, &old.folder, new.way.clone()).await?)
    };
    // What costs no request is asked first. One folder may be mounted in two places.
    let is_copy = match new_inode {
        Some(_) => new_inode != old_inode && holds_files.await? && is_related.await?,
        None => is_related.await? && holds_files.await?,
    };
    Ok(is_copy.then(|| joined(new.folder.without_query(), &old.way)))
}

async fn inode(folder: &Location) -> Result<Option<(u64, u64)>> {
    let Some(path) = folder.as_path().map(ToOwned::to_owned) else { return Ok(None) };
    unblock(move || path.metadata().ok().map(|found| (found.dev(), found.ino()))).await
}

async fn has(cache: &Cache, folder: &Location, key: String) -> Result<bool> {
    if let Some(path) = folder.as_path().map(|folder| folder.join(&key)) {
        return unblock(move || path.is_file()).await;
    }
    match Store::new(cache.open_source(folder)?, cache.limits()).describe(key).await {
        Err(error) if error.kind() == ErrorKind::Timeout => Err(error),
        answer => Ok(answer.is_ok()),
    }
}
