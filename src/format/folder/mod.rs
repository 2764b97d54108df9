//! What a folder is: which of its objects are data, in what format and order. `docs/folders.md` is
//! the manual.
//!
//! [`recognise`] decides from the listing and a few side files, before any shard is read. It does
//! no I/O: it halts with the files that it needs, and is called again when they have been read.

mod card;
mod choice;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod json;
mod layouts;
mod lists;
pub(crate) mod names;
pub(crate) mod partitions;
mod recognised;
mod request;
mod rules;
mod series;
mod splits;
mod strays;
mod stubs;
#[cfg(test)]
mod tests;
mod triage;

use std::collections::HashMap;

use bytes::Bytes;

pub use self::recognised::{LeftOut, Recognised};
pub(crate) use self::{
    layouts::is_a_side_file,
    lists::hashes_in,
    request::{FolderRequest, Intent},
    rules::recognise,
};
use super::{shard::Format, stored::manifest::Manifest};
use crate::{Error, message::spelling::option};

/// Rises whenever some folder would be read in another way, so that no saved listing stands.
pub(crate) const RULES: u32 = 2;

/// All that a decision rests on.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub objects: &'a Manifest,
    /// `None` if the objects were named, and are meant as they are.
    pub listing: Option<Unselected<'a>>,
    /// The starts of the files that were asked for so far.
    pub read: &'a HashMap<String, Bytes>,
    pub request: &'a FolderRequest,
    /// A look into a file costs next to nothing.
    pub is_local: bool,
    /// Keys may end in a query.
    pub is_on_the_web: bool,
}

/// What a listing showed besides the objects that the user selected.
#[derive(Clone, Copy)]
pub(crate) struct Unselected<'a> {
    /// The other objects of which [`is_a_side_file`] holds.
    pub beside: &'a Manifest,
    /// Whether an object with this key would have been selected.
    pub selects: &'a dyn Fn(&str) -> bool,
    /// The user said that only a part is meant.
    pub is_a_part: bool,
    /// The user's pattern spells a hidden name.
    pub shows_hidden: bool,
}

/// The first bytes of an object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Need {
    pub key: String,
    pub bytes: u64,
}

#[derive(Debug)]
pub(crate) enum Halt {
    Needs(Vec<Need>),
    /// The error is written to follow the folder's name.
    Refused(Error),
}

type Outcome<T> = Result<T, Halt>;

fn refuse<T>(what: impl std::fmt::Display) -> Outcome<T> {
    Err(Halt::Refused(Error::invalid(what)))
}

/// For a folder that its writer, or a download, left unfinished.
fn incomplete<T>(what: impl std::fmt::Display) -> Outcome<T> {
    Err(Halt::Refused(Error::corrupt(what)))
}

fn lacks<T>(list: &str, key: &str) -> Outcome<T> {
    incomplete(format_args!(
        "lacks a shard that {list} lists: {key} is missing; copy or write it again, or say with {} \
         that a part is meant",
        option("include")
    ))
}

#[derive(Debug)]
pub(crate) struct FolderPlan {
    pub format: Format,
    /// The numbers of the objects to read, in order. `None` is all, as they are.
    pub objects: Option<Vec<u64>>,
    /// The folder has other splits or configurations, whose cached samples are still of use.
    pub is_a_part: bool,
    pub recognised: Recognised,
}
