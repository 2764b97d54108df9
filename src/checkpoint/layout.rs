//! The keys of a checkpoint store. `docs/storage.md` draws them.

use crate::format::checkpoint::{Head, RECORDS};

const COMMIT: (&str, &str) = ("commit-", ".jsonl");
const BEGUN: (&str, &str) = ("begun-", ".jsonl");
const PART: (&str, &str) = ("part-", ".jsonl");
const HORIZON: (&str, &str) = ("pruned-before-", "");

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

    /// Written before any file, so that a pruner can tell how old an abandoned attempt is.
    pub fn begun(self, rank: u64) -> String {
        numbered(&self.records(), BEGUN, rank)
    }

    /// Written when all of a rank's files are in the store.
    pub fn part(self, rank: u64) -> String {
        numbered(&self.records(), PART, rank)
    }

    /// Where a multipart upload is noted while it is open, since not every store can list them.
    pub fn upload(self, rank: u64, upload: &str) -> String {
        let digest = blake3::hash(upload.as_bytes()).to_hex();
        format!("{}{}.json", self.uploads(Some(rank)), &digest[..16])
    }

    /// How the keys of those notes start.
    pub fn uploads(self, rank: Option<u64>) -> String {
        let rank = rank.map(|rank| format!("{rank}-")).unwrap_or_default();
        format!("{}/upload-{rank}", self.records())
    }
}

/// The folder of a name's commits, and of its attempts' records.
pub(super) fn records(name: &str) -> String {
    format!("{name}/{RECORDS}")
}

pub(super) fn commit(name: &str, generation: u64) -> String {
    numbered(&records(name), COMMIT, generation)
}

pub(super) fn horizon(order: u64) -> String {
    numbered(RECORDS, HORIZON, order)
}

/// Where the ranks of one job agree on the latest checkpoint.
pub(super) fn answer(attempt: &str) -> String {
    format!("{RECORDS}/latest/{attempt}.json")
}

pub(super) fn generation_of(key: &str) -> Option<u64> {
    number(key, COMMIT)
}

pub(super) fn horizon_of(key: &str) -> Option<u64> {
    number(key, HORIZON)
}

pub(super) fn begun_rank_of(key: &str) -> Option<u64> {
    number(key, BEGUN)
}

pub(super) fn part_rank_of(key: &str) -> Option<u64> {
    number(key, PART)
}

fn numbered(folder: &str, (start, end): (&str, &str), number: u64) -> String {
    format!("{folder}/{start}{number}{end}")
}

fn number(key: &str, (start, end): (&str, &str)) -> Option<u64> {
    let digits = key.rsplit('/').next()?.strip_prefix(start)?.strip_suffix(end)?;
    digits.parse().ok().filter(|number: &u64| number.to_string() == digits)
}
