//! Refuses a manifest that was copied along with its files, since it still describes the originals.

use std::{collections::HashSet, os::unix::fs::MetadataExt, path::Path};

use futures::future::try_join_all;

use super::{Context, Listing, Selection};
use crate::{
    Error, ErrorKind, Result,
    format::{keys::is_litter, stored::manifest::Manifest},
    source::{Location, locate},
    sys::unblock,
};

/// How far above a manifest, and above its root, the folder that was copied may be.
const LEVELS: usize = 3;
/// How deep in its root a manifest may lie.
const DEPTH: usize = 8;
/// How many of a folder's files are compared with a manifest's by name.
const LOOKED_AT: u64 = 1000;

/// A folder, and the way from it to something below.
struct Above {
    folder: Location,
    way: String,
}

/// `file` is where the manifest lies. Call this on tailcut's runtime.
pub(super) async fn check(context: &Context, file: &Location, manifest: &Manifest) -> Result<()> {
    let (root, file) = (Location::parse(&manifest.about().root)?, &behind_links(file).await?);
    let (above_file, above_root): (Vec<_>, Vec<_>) =
        (above(file).skip(1).take(DEPTH).collect(), above(&root).collect());
    if above_file.iter().any(|it| it.folder.is_folder_of(&root)) {
        return Ok(());
    }
    let is_alike = file.as_path().is_some() == root.as_path().is_some();
    let pairs = above_file.iter().enumerate().flat_map(|(level, new)| {
        // A manifest of a store often lies beside the local folder that was uploaded.
        let levels = if is_alike && level < LEVELS { LEVELS } else { 1 };
        above_root.iter().take(levels).map(move |old| (new, old))
    });
    let pairs = pairs.filter(|(new, old)| !new.folder.is_folder_of(&old.folder));
    let copies = try_join_all(pairs.map(|(new, old)| copy_in(context, new, old, manifest))).await?;
    let Some(copy) = copies.into_iter().flatten().next() else { return Ok(()) };
    Err(Error::invalid(format_args!(
        "{file} describes {root}, but lies with another copy of its files, in {copy}; to read that \
         one, open the folder or run \"tailcut index\" on it, and to read {root}, move the manifest \
         elsewhere"
    )))
}

async fn behind_links(file: &Location) -> Result<Location> {
    let Some(path) = file.as_path().map(ToOwned::to_owned) else { return Ok(file.clone()) };
    unblock(move || locate(path.canonicalize().unwrap_or(path).as_os_str())).await?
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
    context: &Context,
    new: &Above,
    old: &Above,
    manifest: &Manifest,
) -> Result<Option<String>> {
    let holds_files = async {
        let last = manifest.objects().saturating_sub(1);
        let entries = [0, last / 2, last].into_iter().filter_map(|object| manifest.entry(object));
        let keys = entries.map(|entry| joined(&old.way, entry.key));
        let held = try_join_all(keys.map(|key| has(context, &new.folder, key))).await?;
        // Mending may have removed one.
        Ok::<_, Error>(held.into_iter().filter(|&held| held).count() >= 2)
    };
    let (old_inode, new_inode) = (inode(&old.folder).await?, inode(&new.folder).await?);
    // One folder may be mounted in two places.
    if new_inode.is_some() && new_inode == old_inode {
        return Ok(None);
    }
    let was_moved = old.folder.as_path().is_some() && old_inode.is_none();
    let has_twin = has(context, &old.folder, new.way.clone());
    let holds_the_root = above(&old.folder).any(|it| new.folder.is_folder_of(&it.folder));
    let is_copy = if old.way.is_empty() && !holds_the_root {
        // A local manifest opens without a request to its store, which may be down.
        let is_alike = new.folder.as_path().is_some() == old.folder.as_path().is_some();
        holds_files.await?
            || (is_alike
                && has_twin.await?
                && holds_like_files(context, &new.folder, manifest).await?)
    } else {
        // Further off, the same names could be chance, so the original must have its manifest too.
        holds_files.await? && (was_moved || has_twin.await?)
    };
    Ok(is_copy.then(|| joined(new.folder.without_query(), &old.way)))
}

/// Whether most of a folder's first files are named as some of the manifest's, in whichever folder
/// and with whichever ending, as after relabelling or converting them.
async fn holds_like_files(
    context: &Context,
    folder: &Location,
    manifest: &Manifest,
) -> Result<bool> {
    let stem = |key: &str| Path::new(key).file_stem().map(ToOwned::to_owned);
    let (source, all) = (folder.open(&context.settings)?, Selection::default());
    let (mut listing, mut others) = (Listing::of(&*source, &all, context.limits), HashSet::new());
    // A folder that cannot be listed shows nothing.
    while listing.count < LOOKED_AT
        && let Ok(Some(objects)) = listing.next().await
    {
        others
            .extend(objects.iter().filter(|it| !is_litter(&it.key)).filter_map(|it| stem(&it.key)));
    }
    let count = others.len();
    manifest
        .entries()
        .filter_map(|entry| stem(entry.key))
        .for_each(|stem| _ = others.remove(&stem));
    Ok(count > 0 && others.len() * 2 <= count)
}

async fn inode(folder: &Location) -> Result<Option<(u64, u64)>> {
    let Some(path) = folder.as_path().map(ToOwned::to_owned) else { return Ok(None) };
    unblock(move || path.metadata().ok().map(|found| (found.dev(), found.ino()))).await
}

async fn has(context: &Context, folder: &Location, key: String) -> Result<bool> {
    if let Some(path) = folder.as_path().map(|folder| folder.join(&key)) {
        return unblock(move || path.is_file()).await;
    }
    match context.client(folder)?.describe(key).await {
        Err(error) if error.kind() == ErrorKind::Timeout => Err(error),
        answer => Ok(answer.is_ok()),
    }
}
