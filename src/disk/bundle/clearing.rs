//! Deletes a folder of whole files, but for what a user has put there.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{
    disk::files::walk,
    format::stored::bundle::{
        self, CLAIM, FILES, RECORDS,
        mark::{PARTIAL, REMOVED, STAGED},
    },
    sys::{files::read_start, removal},
};

/// No record is larger.
const LARGEST: u64 = 1 << 30;

/// Deletes the files that the folder's record names, then the rest of tailcut's own, and the folder
/// if that was all. It may be killed at any point, and run by several at once.
pub(crate) fn clear(folder: &Path) {
    let (Some(root), Some(name)) = (folder.parent(), folder.file_name().map(Path::new)) else {
        return;
    };
    if folder.is_symlink() {
        return;
    }
    let read = |record| bundle::files_named(record, &read_start(&folder.join(record), LARGEST)?);
    let named = RECORDS.into_iter().find_map(read);
    // After the record, so that one which another process has just deleted is not taken for lost.
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let own: Vec<_> =
        names.iter().map(String::as_str).filter(|name| bundle::is_bookkeeping(name)).collect();
    let files = match named {
        Some(paths) => paths.into_iter().map(|path| Path::new(FILES).join(path)).collect(),
        None if names.iter().any(|name| RECORDS.contains(&&**name)) => read_only_files(folder),
        // A draft or a download that never got its record, and so was given to nobody.
        None if own.iter().any(|name| [CLAIM, STAGED, PARTIAL, REMOVED].contains(name)) => {
            let _ = removal::remove_scratch(&folder.join(FILES));
            Vec::new()
        }
        // A finished copy that has lost its record would hold its space for good.
        None if !own.is_empty() => read_only_files(folder),
        None => Vec::new(),
    };
    for file in files {
        let _ = removal::remove(root, name.join(file));
    }
    let _ = fs::remove_dir(folder.join(FILES));
    for scratch in names.iter().filter(|name| bundle::is_scratch(name)) {
        let _ = removal::remove_scratch(&folder.join(scratch));
    }
    for file in own.into_iter().chain(RECORDS) {
        let _ = removal::remove(root, name.join(file));
    }
}

/// What is tailcut's where the record is damaged or lost: it makes its files read-only.
fn read_only_files(folder: &Path) -> Vec<PathBuf> {
    let files =
        walk(&folder.join(FILES)).filter(|(_, it)| it.is_file() && it.permissions().readonly());
    files.filter_map(|(path, _)| Some(path.strip_prefix(folder).ok()?.to_owned())).collect()
}
