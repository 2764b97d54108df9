//! The keys of a checkpoint store. `docs/storage.md` draws them.

use crate::format::stored::checkpoint::{Head, LAST_ORDER, RECORDS, digest};

pub(super) const COMMIT: NumberedName = NumberedName("commit-", ".jsonl");
pub(super) const BEGUN: NumberedName = NumberedName("begun-", ".jsonl");
pub(super) const PART: NumberedName = NumberedName("part-", ".jsonl");
const HISTORY: (&str, &str) = ("pruned-", ".json");
/// Version 1 has these in place of a history: all that was saved before the highest was pruned.
pub(super) const HORIZON: NumberedName = NumberedName("pruned-before-", "");
const PRUNED: &str = ".pruned";
const VOID: &str = "void";

/// What comes before and after the generation, rank or order in an object's name.
pub(super) struct NumberedName(&'static str, &'static str);

impl NumberedName {
    pub fn key(&self, folder: &str, number: u64) -> String {
        format!("{folder}/{}{number}{}", self.0, self.1)
    }

    pub fn number_in(&self, key: &str) -> Option<u64> {
        let digits = key.rsplit('/').next()?.strip_prefix(self.0)?.strip_suffix(self.1)?;
        digits.parse().ok().filter(|number: &u64| number.to_string() == digits)
    }
}

/// One save of one name, by all its ranks.
#[derive(Clone, Copy)]
pub(super) struct Attempt<'a> {
    pub name: &'a str,
    pub id: &'a str,
}

impl<'a> Attempt<'a> {
    pub fn of(head: &'a Head) -> Self {
        Self { name: &head.name, id: &head.attempt }
    }

    pub fn files(self) -> String {
        format!("{}/{}", self.name, self.id)
    }

    pub fn file(self, path: &str) -> String {
        format!("{}/{path}", self.files())
    }

    pub fn records(self) -> String {
        format!("{}/{}", records(self.name), self.id)
    }

    /// Written before any file, so that a pruner can tell how old an abandoned attempt is, and which
    /// files are its own.
    pub fn begun(self, rank: u64) -> String {
        BEGUN.key(&self.records(), rank)
    }

    /// Written when all of a rank's files are in the store.
    pub fn part(self, rank: u64) -> String {
        PART.key(&self.records(), rank)
    }

    /// Where a multipart upload is noted while it is open, since not every store can list them. So
    /// is a file that goes straight to the store.
    pub fn upload(self, rank: u64, upload: &str) -> String {
        format!("{}{}.json", self.uploads(Some(rank)), digest(&[upload]))
    }

    /// How the keys of those notes start.
    pub fn uploads(self, rank: Option<u64>) -> String {
        let rank = rank.map(|rank| format!("{rank}-")).unwrap_or_default();
        format!("{}/upload-{rank}", self.records())
    }

    /// Says that its commit, by this writer, is being deleted and no longer counts.
    pub fn pruned(self, writer: &str) -> String {
        format!("{}{}{PRUNED}", self.marks(), digest(&[writer]))
    }

    /// Says that files may be going, or be of two runs. Several parts then never commit, and the
    /// commit of one counts only while all its files are there.
    pub fn void(self) -> String {
        format!("{}{VOID}", self.marks())
    }

    /// How the keys of those two start.
    pub fn marks(self) -> String {
        format!("{}/{}.", records(self.name), digest(&[self.id]))
    }
}

/// The folder of a name's commits, and of its attempts' records.
pub(super) fn records(name: &str) -> String {
    format!("{name}/{RECORDS}")
}

pub(super) fn commit(name: &str, generation: u64) -> String {
    COMMIT.key(&records(name), generation)
}

/// One object of the history. No commit that it tells of has a generation as high as `floor`.
pub(super) fn history(floor: u64, mark: &str) -> String {
    format!("{RECORDS}/{}{floor}-{mark}{}", HISTORY.0, HISTORY.1)
}

pub(super) fn floor_of(name: &str) -> Option<u64> {
    name.strip_prefix(HISTORY.0)?.strip_suffix(HISTORY.1)?.split_once('-')?.0.parse().ok()
}

/// Whether an object in a name's folder of records is one of an attempt's marks.
pub(super) fn is_mark(name: &str) -> bool {
    let is_digest = |text: &str| text.len() == 16 && text.bytes().all(|c| c.is_ascii_hexdigit());
    name.split_once('.').is_some_and(|(attempt, rest)| {
        is_digest(attempt) && (rest == VOID || rest.strip_suffix(PRUNED).is_some_and(is_digest))
    })
}

/// Where the ranks of each job agree on the latest checkpoint.
pub(super) fn answers() -> String {
    format!("{RECORDS}/latest")
}

pub(super) fn answer(job: &str) -> String {
    format!("{}/{job}.json", answers())
}

pub(super) fn index() -> String {
    format!("{RECORDS}/index-v1")
}

/// Says that a commit of this name may have an order as high as this.
pub(super) fn index_entry(name: &str, order: u64) -> String {
    format!("{}/{order}-{name}", index())
}

/// The name and the order of an object in the index.
pub(super) fn in_index_entry(object: &str) -> Option<(&str, u64)> {
    let (digits, name) = object.split_once('-')?;
    let order = digits.parse().ok().filter(|order: &u64| order.to_string() == digits)?;
    (order <= LAST_ORDER).then_some((name, order))
}
