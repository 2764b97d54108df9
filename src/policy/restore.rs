//! What becomes of the files in a folder that a checkpoint is written to.

/// What the checkpoint has under a file's path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PathRole {
    /// A file that is being written, or a folder for one.
    Wanted,
    /// A file that was not asked for, as another rank's.
    Others,
    Free,
}

/// Where a file came from, as far as can be told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileOrigin {
    /// It is this checkpoint's.
    This,
    /// tailcut wrote it there for a checkpoint that this one takes the place of.
    Earlier,
    /// The same, but it has been changed since.
    Changed,
    /// It is the same as another checkpoint's file, but may be the user's original or be meant to stay.
    LikeAnother,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Stays,
    Goes,
    /// It may be the user's, and would be lost or make a mix.
    Refuses,
}

pub(crate) fn fate(place: PathRole, origin: FileOrigin, overwrite: bool) -> Fate {
    match (place, origin) {
        (PathRole::Free, FileOrigin::Unknown)
        | (PathRole::Free | PathRole::Others, FileOrigin::This) => Fate::Stays,
        (_, FileOrigin::This | FileOrigin::Earlier)
        | (PathRole::Wanted, FileOrigin::LikeAnother) => Fate::Goes,
        _ if overwrite => Fate::Goes,
        _ => Fate::Refuses,
    }
}
