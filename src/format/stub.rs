//! Files that stand for another, which was never fetched.

use std::ops::RangeInclusive;

use crate::{Error, Result};

/// No pointer has another size.
pub(crate) const SIZES: RangeInclusive<u64> = 50..=400;
/// What Git LFS writes unless it has extensions.
pub(crate) const LFS_SIZES: RangeInclusive<u64> = 126..=142;

/// How a pointer starts, whose it is, and the command that puts the data in its place.
const POINTERS: [(&str, &str, &str); 4] = [
    ("version https://git-lfs.github.com/spec/", "Git LFS", "git lfs pull"),
    ("/annex/objects/", "git-annex", "git annex get"),
    (".git/annex/objects/", "git-annex", "git annex get"),
    ("# xet version ", "Xet", "git xet checkout"),
];

/// Refuses a whole file that is a pointer. The error is written to follow its name.
pub(crate) fn check(mut content: &[u8]) -> Result<()> {
    if !SIZES.contains(&(content.len() as u64)) {
        return Ok(());
    }
    // A link into the annex becomes a file where links cannot be made.
    while let Some(rest) = content.strip_prefix(b"../") {
        content = rest;
    }
    match POINTERS.iter().find(|(start, ..)| content.starts_with(start.as_bytes())) {
        None => Ok(()),
        Some((_, tool, command)) => Err(Error::corrupt(format_args!(
            "is a {tool} pointer, and not the data that it stands for; run \"{command}\""
        ))),
    }
}
