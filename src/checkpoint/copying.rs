//! Takes files that exist already into a draft.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::Read,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    area::make_folder,
    drafting::{Drafting, FILE_COST, MAX_FILES, unwritable},
    file::{DraftFile, PIECE},
    staged::{FILES, stamp},
    summing::Follower,
};
use crate::{Error, ErrorKind, Result, format::checkpoint};

/// The folder in a slot that other libraries may write to.
pub(super) const INCOMING: &str = "incoming";

struct Found {
    /// In the checkpoint.
    path: String,
    source: PathBuf,
    size: u64,
}

/// Copies each file under its own name, and each folder's files under their paths within it.
pub(super) fn add(draft: &Arc<Drafting>, sources: &[PathBuf]) -> Result<()> {
    let mut found = Vec::new();
    for source in sources {
        let path = if source.is_dir() { String::new() } else { name_of(source)? };
        walk(source, path, &mut Vec::new(), &mut found)?;
    }
    // So that no samples are evicted for a checkpoint that will not fit anyway.
    let total = found.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size + FILE_COST));
    draft.make_room(0, total)?;
    found.iter().try_for_each(|file| copy(draft, file))
}

/// Moves in what was written to the draft's own folder.
pub(super) fn adopt(draft: &Arc<Drafting>) -> Result<()> {
    let Some(slot) = draft.folder.as_ref().filter(|slot| slot.join(INCOMING).exists()) else {
        return Ok(());
    };
    // Under another name, so that a path which the caller kept leads nowhere.
    let (incoming, mut found) = (slot.join("adopted"), Vec::new());
    fs::rename(slot.join(INCOMING), &incoming).map_err(|error| unwritable(slot, &error))?;
    walk(&incoming, String::new(), &mut Vec::new(), &mut found)?;
    let real = incoming.canonicalize().map_err(|error| unreadable(&incoming, &error))?;
    // A file that has a name elsewhere, or is open for writing, could still change, so it is
    // copied. Those go first, since a link may lead to a file that is about to move.
    let (own, linked): (Vec<_>, Vec<_>) = found.iter().partition(|file| {
        file.source.canonicalize().is_ok_and(|source| source == real.join(&file.path))
            && file.source.metadata().is_ok_and(|found| found.nlink() == 1)
            && has_no_writer(&file.source)
    });
    linked.into_iter().try_for_each(|file| copy(draft, file))?;
    for file in own {
        if draft.make_room(file.size + FILE_COST, 0)? {
            move_in(draft, file, &slot.join(FILES).join(&file.path))?;
        } else {
            copy(draft, file)?;
        }
    }
    fs::remove_dir_all(&incoming).map_err(|error| unwritable(&incoming, &error))
}

/// Linux grants a read lease only on a file that nobody has open or mapped for writing.
#[cfg(target_os = "linux")]
fn has_no_writer(path: &Path) -> bool {
    use std::os::fd::AsRawFd;
    const F_SETSIG: libc::c_int = 10;
    let Ok(file) = File::open(path) else { return false };
    // SAFETY: the descriptor is open, and each of these commands takes one integer.
    let set =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
    // A lease that is broken sends a signal, and the default one would end the process.
    set(F_SETSIG, libc::SIGURG) == 0
        && set(libc::F_SETLEASE, libc::F_RDLCK) == 0
        && set(libc::F_SETLEASE, libc::F_UNLCK) == 0
}

#[cfg(not(target_os = "linux"))]
fn has_no_writer(_: &Path) -> bool {
    false
}

fn move_in(draft: &Drafting, found: &Found, path: &Path) -> Result<()> {
    draft.opened(&found.path)?;
    let moved = || {
        path.parent().map_or(Ok(()), make_folder)?;
        fs::rename(&found.source, path)?;
        let (file, mut follower) = (Arc::new(File::open(path)?), Follower::default());
        file.set_permissions(Permissions::from_mode(0o400))?;
        follower.wrote(&file, found.size, 0);
        file.sync_all()?;
        follower.finish(&file, found.size)
    };
    draft.closed(&found.path, found.size, moved().map_err(|error| unwritable(path, &error))?);
    Ok(())
}

fn copy(draft: &Arc<Drafting>, found: &Found) -> Result<()> {
    let failed = |error| unreadable(&found.source, &error);
    let mut source = File::open(&found.source).map_err(failed)?;
    let before = stamp(&source).map_err(failed)?;
    let mut file = DraftFile::create(draft, &found.path)?;
    let mut buffer = vec![0; before.0.clamp(1, PIECE as u64 / 4) as usize];
    while file.position() < before.0 {
        match source.read(&mut buffer) {
            Ok(0) => break,
            Ok(read) => file.append(&buffer[..read])?,
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(failed(error)),
        }
    }
    if file.position() != before.0 || stamp(&source).map_err(failed)? != before {
        return Err(Error::new(
            ErrorKind::Changed,
            format_args!(
                "{} changed while it was read; wait until it is written",
                found.source.display()
            ),
        ));
    }
    file.close()
}

/// Follows links. `above` has the folders on the way here, so that a loop ends.
fn walk(
    source: &Path,
    path: String,
    above: &mut Vec<(u64, u64)>,
    found: &mut Vec<Found>,
) -> Result<()> {
    let kind: Metadata = source.metadata().map_err(|error| unreadable(source, &error))?;
    if !path.is_empty() {
        checkpoint::check_path(&path)?;
    }
    if kind.is_file() && found.len() < MAX_FILES {
        found.push(Found { path, source: source.to_owned(), size: kind.len() });
        return Ok(());
    }
    if !kind.is_dir() {
        let cause = match kind.is_file() {
            true => "a rank may save 100,000 files; pack them into fewer",
            false => "it is neither a file nor a folder; leave it out",
        };
        return Err(Error::invalid(format_args!("cannot save {}: {cause}", source.display())));
    }
    if above.contains(&(kind.dev(), kind.ino())) {
        return Ok(());
    }
    above.push((kind.dev(), kind.ino()));
    for entry in fs::read_dir(source).map_err(|error| unreadable(source, &error))? {
        let inner = entry.map_err(|error| unreadable(source, &error))?.path();
        let separator = if path.is_empty() { "" } else { "/" };
        walk(&inner, format!("{path}{separator}{}", name_of(&inner)?), above, found)?;
    }
    above.pop();
    Ok(())
}

fn name_of(source: &Path) -> Result<String> {
    source.file_name().and_then(|name| name.to_str()).map(str::to_owned).ok_or_else(|| {
        Error::invalid(format_args!("\"{}\" has no name in UTF-8; rename it", source.display()))
    })
}

fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    Error::io(format_args!("cannot read {}", path.display()), error)
}
