//! What the targets share.

use std::path::Path;

/// Calls `run` with an empty folder, which is in memory where that is possible.
pub fn in_scratch(run: impl FnOnce(&Path)) {
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
    run(folder.expect("a temporary folder can be made").path());
}
