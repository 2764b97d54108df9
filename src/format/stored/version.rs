//! The version of a file on a file system, or in a repository.
//!
//! Size and modification time do not tell a file from one that was unpacked or copied over it, so
//! two more times follow them. Device and inode numbers may differ between the nodes of a mount.
//!
//! - The time of the last change of any kind, which no program can set. It is left out where it is
//!   the modification time. `chmod` moves it too, so it keeps cached bytes apart but fails no read.
//!   On a local disk the inode's number goes with it, as files that were unpacked together share it.
//! - A digest of the time of birth, which tells another file under the same name. It is no part of
//!   what bytes are cached under, since not every client of a mount is told it.
//!
//! A file in a repository has the id of its contents, and then the commit to read it from. That too
//! is no part of what bytes are cached under.
//!
//! Their marks cannot be in an ETag, so the functions here leave other stores' versions as they are.

use std::fmt::Write;

const CHANGED: char = '\x1e';
const BORN: char = '\x1f';
const COMMIT: char = '\x1d';
const BORN_DIGITS: usize = 8;

/// The times are in nanoseconds.
pub(crate) fn of_file(
    size: u64,
    modified: i128,
    changed: i128,
    inode: Option<u64>,
    born: Option<u128>,
) -> String {
    let mut version = format!("{size:x}-{modified:x}");
    if changed != modified {
        let _ = write!(version, "{CHANGED}{changed:x}.{:x}", inode.unwrap_or(0));
    }
    if let Some(born) = born {
        // A prime, so that times in whole seconds use every digit.
        let _ = write!(version, "{BORN}{:0BORN_DIGITS$x}", born % 0xffff_fffb);
    }
    version
}

#[cfg(feature = "cloud")]
pub(crate) fn in_commit(contents: &str, commit: &str) -> String {
    format!("{contents}{COMMIT}{commit}")
}

#[cfg(feature = "cloud")]
pub(crate) fn commit(version: &str) -> Option<&str> {
    Some(version.split_once(COMMIT)?.1)
}

/// The part that is the same only for the same bytes.
pub(crate) fn of_contents(version: &str) -> &str {
    version.split_once(COMMIT).map_or(split_birth(version).0, |(contents, _)| contents)
}

/// The part that no change of owner, mode or links moves.
pub(crate) fn as_written(version: &str) -> &str {
    version.split([CHANGED, BORN, COMMIT]).next().unwrap_or(version)
}

/// When the file last changed in any way, if that was not when it was written.
pub(crate) fn changed_at(version: &str) -> Option<i128> {
    i128::from_str_radix(version.split_once(CHANGED)?.1.split_once('.')?.0, 16).ok()
}

/// Whether a file in the version `found` may answer a read of `wanted`. A range means something
/// only in the very file that was indexed, where a whole file may be a copy of it.
pub(crate) fn serves(found: &str, wanted: &str, is_range: bool) -> bool {
    let births = split_birth(found).1.zip(split_birth(wanted).1).filter(|_| is_range);
    as_written(found) == as_written(wanted) && births.is_none_or(|(found, wanted)| found == wanted)
}

fn split_birth(version: &str) -> (&str, Option<&str>) {
    let parts = version.split_at_checked(version.len().saturating_sub(BORN_DIGITS + 1));
    match parts.filter(|(_, birth)| birth.starts_with(BORN)) {
        Some((rest, birth)) => (rest, Some(birth)),
        None => (version, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_was_only_written_is_cached_under_its_size_and_time() {
        assert_eq!(of_contents(&of_file(16, 255, 255, Some(7), Some(250))), "10-ff");
        assert_eq!(of_contents(&of_file(16, 255, 255, Some(7), None)), "10-ff");
        assert_ne!(of_contents(&of_file(16, 255, 256, Some(7), Some(250))), "10-ff");
        assert_ne!(of_file(16, 255, 256, Some(7), None), of_file(16, 255, 256, Some(8), None));
        for etag in ["", "W/9b2cf535f27731c9-12", "ééééééééé"] {
            assert_eq!((of_contents(etag), as_written(etag)), (etag, etag));
        }
    }

    #[test]
    fn a_read_survives_chmod_and_a_range_is_refused_of_another_file() {
        let listed = of_file(16, 255, 300, Some(7), Some(290));
        let served = |found: String| [false, true].map(|range| serves(&found, &listed, range));
        assert_eq!(served(of_file(16, 255, 400, Some(7), Some(290))), [true, true]);
        assert_eq!(served(of_file(16, 255, 300, Some(7), None)), [true, true]);
        assert_eq!(served(of_file(16, 255, 400, Some(7), Some(390))), [true, false]);
        assert_eq!(served(of_file(16, 256, 300, Some(7), Some(290))), [false, false]);
        assert!(serves(&listed, "10-ff", true));
    }
}
