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
mod request;
mod series;
mod sieve;
mod splits;
mod strays;
mod stubs;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    layouts::is_a_side_file,
    request::{FolderRequest, Purpose},
};
use self::{partitions::Partition, sieve::Sieve};
use super::{shard::Format, stored::manifest::Manifest};
use crate::{Error, message::spelling::option};

/// Rises whenever some folder would be read in another way, so that no saved listing stands.
pub(crate) const RULES: u32 = 1;

/// All that a decision rests on.
#[derive(Clone, Copy)]
pub(crate) struct Sight<'a> {
    pub objects: &'a Manifest,
    /// `None` if the objects were named, and are meant as they are.
    pub listing: Option<Listed<'a>>,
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
pub(crate) struct Listed<'a> {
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

type Step<T> = Result<T, Halt>;

fn refuse<T>(what: impl std::fmt::Display) -> Step<T> {
    Err(Halt::Refused(Error::invalid(what)))
}

/// For a folder that its writer, or a download, left unfinished.
fn incomplete<T>(what: impl std::fmt::Display) -> Step<T> {
    Err(Halt::Refused(Error::corrupt(what)))
}

fn lacks<T>(list: &str, key: &str) -> Step<T> {
    incomplete(format_args!(
        "lacks a shard that {list} lists: {key} is missing; copy or write it again, or say with {} \
         that a part is meant",
        option("include")
    ))
}

/// What a manifest remembers of the decision.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recognised {
    /// Whose layout it is, where a side file showed that.
    pub layout: Option<String>,
    /// The splits that the folder holds.
    pub splits: Vec<String>,
    /// The one that was asked for.
    pub split: Option<String>,
    /// The objects that are no part of the dataset.
    pub left_out: Vec<LeftOut>,
    pub(crate) partitions: Vec<Partition>,
    /// To be shown at each opening.
    pub(crate) warnings: Vec<String>,
    /// It has what would have been refused or left out for another [`Purpose`].
    pub(crate) lenient: bool,
    /// It has several splits together.
    pub(crate) mixed: bool,
    /// A side file said which shards are in which split, so that their names may not.
    pub(crate) declared: bool,
    /// A digest of all that it was made from, once all its shards are indexed.
    pub(crate) basis: Option<u64>,
    pub(crate) rules: u32,
}

impl Recognised {
    pub(crate) fn partition_names(&self) -> Vec<String> {
        self.partitions.iter().map(|partition| partition.name.clone()).collect()
    }
}

/// Objects that were left out for one reason.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftOut {
    /// The reason.
    pub why: String,
    /// How many there are.
    pub count: u64,
    /// The key of one.
    pub example: String,
}

impl LeftOut {
    pub(crate) const EXCLUDED: &str = "excluded";
    pub(crate) const NOT_SELECTED: &str = "not selected";

    /// Whether the user's own patterns are the reason.
    pub fn is_by_pattern(&self) -> bool {
        [Self::EXCLUDED, Self::NOT_SELECTED].contains(&&*self.why)
    }

    /// Counts one more among `all`.
    pub(crate) fn note(all: &mut Vec<Self>, why: &str, key: &str) {
        match all.iter_mut().find(|left_out| left_out.why == why) {
            Some(left_out) => {
                left_out.count += 1;
                // Listings come in any order, and equal folders must give equal manifests.
                if key < &*left_out.example {
                    key.clone_into(&mut left_out.example);
                }
            }
            None => all.push(Self { why: why.to_owned(), count: 1, example: key.to_owned() }),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub format: Format,
    /// The numbers of the objects to read, in order. `None` is all, as they are.
    pub objects: Option<Vec<u64>>,
    /// The folder has other splits or configurations, whose cached samples are still of use.
    pub is_a_part: bool,
    pub recognised: Recognised,
}

pub(crate) fn recognise(sight: Sight<'_>) -> Step<Plan> {
    let mut folder = Sieve::new(sight);
    strays::leave_out_hidden(&mut folder);
    stubs::check_names(&mut folder)?;
    layouts::before_the_format(&mut folder)?;
    let (format, declared) = choice::settle(&mut folder)?;
    if format == Format::Files {
        stubs::check_contents(&folder)?;
        splits::take(&mut folder, format, None)?;
    } else {
        layouts::check_shards(&folder)?;
        splits::take(&mut folder, format, declared)?;
        let listed = lists::follow(&mut folder, format)?;
        series::check(&folder, &listed)?;
        series::check_pairs(&folder, format)?;
    }
    folder.into_plan(format)
}
