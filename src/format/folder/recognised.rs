//! What a manifest remembers of how its folder was recognised.

use serde::{Deserialize, Serialize};

use super::partitions::HiveColumn;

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
    pub(crate) partitions: Vec<HiveColumn>,
    /// To be shown at each opening.
    pub(crate) warnings: Vec<String>,
    /// It has what would have been refused or left out for another purpose.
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
    pub(super) const HIDDEN: &str = "hidden, or bookkeeping";
    pub(super) const SIDE: &str = "about the data";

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
