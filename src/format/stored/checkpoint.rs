//! A checkpoint's records, as JSON Lines that any tool can read: a head, then one line a file.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result, format::crc32c, message::redaction::without_secrets};

/// In version 1 an order goes by the node's clock, and there is no `store`, `job`,
/// `lone_rank` or `mode`.
pub(crate) const VERSION: u32 = 2;
/// A head, a note or any other single line is shorter than this.
pub(crate) const LONGEST_LINE: u64 = 4096;
/// Room for a million files.
pub(crate) const LARGEST_RECORD: u64 = 256 << 20;
pub(crate) const MAX_WORLD_SIZE: u64 = 1 << 20;
/// In microseconds, about the year 6,500: any order can be added to, and written as a date.
pub(crate) const LAST_ORDER: u64 = 1 << 57;
/// The folder of tailcut's own records, in a store and under each name.
pub(crate) const RECORDS: &str = "_tailcut";
/// Stands for the newest checkpoint wherever a name is asked for.
pub(crate) const LATEST: &str = "latest";
/// With a path, these leave a store's prefix 250 of the 1,024 bytes that a key may have.
const LONGEST_NAME: usize = 128;
const LONGEST_PATH: usize = 512;

/// Which save a record is of.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Head {
    pub name: String,
    pub attempt: String,
    /// Its place in the order of saving: microseconds since 1970, or just after a later one known.
    /// In the store that is by the store's clock, and on the local disk by the node's.
    pub order: u64,
    pub world_size: u64,
    /// In a commit, 0.
    pub rank: u64,
    /// Tells two saves apart that were given one attempt and rank. In a commit, rank 0's.
    pub writer: String,
    pub overwrite: bool,
    /// A digest of the path or URL that it was saved to, which tells one that was copied in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub store: Option<String>,
    /// A digest of what names the start of the job, if anything does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// The rank of the process, if one of a job's several ranks saved it alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lone_rank: Option<u64>,
}

impl Head {
    /// Whether it was saved elsewhere than under this name, in the store that has this digest.
    pub fn is_a_copy(&self, name: &str, store: &str) -> bool {
        self.name != name || self.store.as_ref().is_some_and(|saved_in| saved_in != store)
    }
}

/// A record's first line.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Summary {
    #[serde(rename = "tailcut_checkpoint", skip_serializing)]
    pub version: u32,
    #[serde(flatten)]
    pub head: Head,
    pub files: u64,
    pub bytes: u64,
    /// Of the lines that follow.
    blake3: Sum,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileSum {
    pub path: String,
    pub size: u64,
    pub blake3: Sum,
    pub rank: u64,
    /// The permissions that a copy may have at most, if it was saved from a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
}

/// One rank's part, or a whole checkpoint.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Record {
    pub head: Head,
    pub files: Vec<FileSum>,
}

/// A blake3 sum, written in hex.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Sum(pub blake3::Hash);

impl From<Sum> for String {
    fn from(sum: Sum) -> Self {
        sum.0.to_string()
    }
}

impl TryFrom<String> for Sum {
    type Error = blake3::HexError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        hex.parse().map(Self)
    }
}

impl Summary {
    /// `bytes` may go on past the first line.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let summary: Self = unseal(split_line(bytes).0)?;
        let Head { name, attempt, order, world_size, rank, .. } = &summary.head;
        let sound = check_name(name).is_ok()
            && check_attempt(attempt).is_ok()
            && *order <= LAST_ORDER
            && rank < world_size
            && *world_size <= MAX_WORLD_SIZE;
        if sound { Ok(summary) } else { Err(Error::corrupt("its first line makes no sense")) }
    }
}

impl Record {
    pub fn bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.size))
    }

    pub fn encode(&self) -> Vec<u8> {
        let line = |file| serde_json::to_string(file).unwrap_or_default() + "\n";
        let body: String = self.files.iter().map(line).collect();
        let summary = Summary {
            version: VERSION,
            head: self.head.clone(),
            files: self.files.len() as u64,
            bytes: self.bytes(),
            blake3: Sum(blake3::hash(body.as_bytes())),
        };
        (seal(&summary) + &body).into_bytes()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (summary, body) = (Summary::parse(bytes)?, split_line(bytes).1);
        if blake3::hash(body) != summary.blake3.0 {
            return Err(Error::corrupt("its list of files fails its checksum"));
        }
        let files = serde_json::Deserializer::from_slice(body).into_iter();
        let files = files.collect::<Result<_, _>>().map_err(Error::corrupt)?;
        let record = Self { head: summary.head, files };
        let mut paths = Paths::default();
        for file in &record.files {
            check_path(&file.path).map_err(Error::corrupt)?;
            if paths.add(&file.path).is_err() || file.rank >= record.head.world_size {
                return Err(Error::corrupt(format_args!(
                    "its line for {} makes no sense",
                    file.path
                )));
            }
        }
        Ok(record)
    }

    /// The commit of these parts, which are every rank's in order. It takes the earliest part's
    /// order, so that one outdated part is enough to know that the whole is outdated.
    pub fn join(parts: Vec<Self>) -> Result<Self> {
        let Some(first) = parts.first() else { return Err(Error::corrupt("it has no parts")) };
        let mut head = first.head.clone();
        let (mut files, mut paths, count) = (Vec::<FileSum>::new(), Paths::default(), parts.len());
        for (rank, part) in (0..).zip(parts) {
            let theirs = &part.head;
            if (&theirs.name, &theirs.attempt, theirs.rank) != (&head.name, &head.attempt, rank) {
                return Err(Error::corrupt(format_args!("the part of rank {rank} is another's")));
            }
            if theirs.world_size != count as u64 {
                return Err(Error::invalid(format_args!(
                    "rank {rank} gave a world size of {}, and another rank {count}; save it again, with one world size and a new attempt",
                    theirs.world_size
                )));
            }
            if theirs.job != head.job {
                return Err(Error::invalid(format_args!(
                    "ranks 0 and {rank} are of different starts of a job; save it again, with a new attempt"
                )));
            }
            head.order = head.order.min(theirs.order);
            head.overwrite &= theirs.overwrite;
            for file in part.files {
                if let Err(other) = paths.add(&file.path) {
                    let writer = files.iter().find(|file| file.path == other);
                    return Err(Error::invalid(format_args!(
                        "rank {rank} wrote {} and rank {} wrote {other}; give each rank paths of its own",
                        file.path,
                        writer.map_or(rank, |file| file.rank),
                    )));
                }
                files.push(file);
            }
        }
        Ok(Self { head, files })
    }
}

/// Paths that can all be files in one folder.
#[derive(Debug, Default)]
pub(crate) struct Paths(BTreeSet<String>);

impl Paths {
    /// Fails with the path that is in the way: the same one, a file above it or a file below it.
    pub fn add(&mut self, path: &str) -> Result<(), String> {
        let above = path.match_indices('/').map(|(at, _)| &path[..at]);
        let folder = format!("{path}/");
        let below = self.0.range(folder.clone()..).next().filter(|next| next.starts_with(&folder));
        match above.chain([path]).find_map(|other| self.0.get(other)).or(below) {
            Some(other) => Err(other.clone()),
            None => {
                self.0.insert(path.to_owned());
                Ok(())
            }
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// One line of JSON: the version, then `value`'s fields, then the CRC-32C of all that.
pub(crate) fn seal(value: &impl Serialize) -> String {
    let fields = serde_json::to_string(value).unwrap_or_default();
    let fields = fields.get(1..fields.len().saturating_sub(1)).unwrap_or_default();
    let start = format!("{{\"tailcut_checkpoint\":{VERSION},{fields}");
    let end = ending(start.as_bytes());
    start + &end + "\n"
}

/// An error of kind `Corrupt` is damage. A line from a newer release is none, and is left alone.
pub(crate) fn unseal<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        tailcut_checkpoint: u32,
    }
    let line = line.trim_ascii_end();
    let (start, end) = line.split_at(line.len().saturating_sub(ending(b"").len()));
    if end != ending(start).as_bytes() {
        return Err(Error::corrupt("it fails its checksum"));
    }
    match serde_json::from_slice::<Versioned>(line).map_err(Error::corrupt)?.tailcut_checkpoint {
        1..=VERSION => serde_json::from_slice(line).map_err(Error::corrupt),
        version => Err(Error::invalid(format_args!(
            "it has version {version}, and this tailcut reads up to version {VERSION}; upgrade tailcut"
        ))),
    }
}

/// Sixteen hexadecimal digits that stand for these texts.
pub(crate) fn digest(texts: &[&str]) -> String {
    blake3::hash(texts.join("\0").as_bytes()).to_hex()[..16].to_owned()
}

pub(crate) fn ending(start: &[u8]) -> String {
    format!(",\"crc32c\":\"{:08x}\"}}", crc32c(&[start]))
}

/// The first line, and the rest.
pub(crate) fn split_line(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(memchr::memchr(b'\n', bytes).map_or(bytes.len(), |at| at + 1))
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let flaw = (name == LATEST).then_some("it stands for the newest checkpoint");
    refuse(name, "a checkpoint's name", flaw.or_else(|| folder_flaw(name)))
}

pub(crate) fn check_attempt(attempt: &str) -> Result<()> {
    refuse(attempt, "an attempt", folder_flaw(attempt))
}

pub(crate) fn check_job(job: &str) -> Result<()> {
    refuse(job, "the name of a job's start", folder_flaw(job))
}

pub(crate) fn check_path(path: &str) -> Result<()> {
    let flaw = match path.len() {
        ..=LONGEST_PATH if path.starts_with('/') => Some("it is absolute"),
        ..=LONGEST_PATH => path.split('/').find_map(part_flaw),
        _ => Some("it is longer than 512 bytes"),
    };
    refuse(path, "a path in a checkpoint", flaw)
}

fn folder_flaw(name: &str) -> Option<&'static str> {
    if name.len() > LONGEST_NAME {
        Some("it is longer than 128 bytes")
    } else if name.contains('/') {
        Some("it holds \"/\"")
    } else if name == RECORDS {
        Some("tailcut keeps its records there")
    } else {
        part_flaw(name)
    }
}

fn part_flaw(part: &str) -> Option<&'static str> {
    match part {
        "" => Some("a name in it is empty"),
        "." | ".." => Some("it holds \"..\" or \".\" as a name"),
        _ if part.len() > 255 => Some("a name in it is longer than 255 bytes"),
        _ if part.chars().any(char::is_control) => Some("it holds a control character"),
        _ => None,
    }
}

fn refuse(text: &str, what: &str, flaw: Option<&str>) -> Result<()> {
    let Some(flaw) = flaw else { return Ok(()) };
    let shown: String = without_secrets(text).chars().take(LONGEST_NAME).collect();
    Err(Error::invalid(format_args!("\"{shown}\" cannot be {what}: {flaw}; choose another")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn part(rank: u64, world_size: u64, paths: &[&str]) -> Record {
        let file = |path: &&str| FileSum {
            path: (*path).into(),
            size: 3,
            blake3: Sum(blake3::hash(b"abc")),
            rank,
            mode: Some(0o600),
        };
        let head = Head {
            name: "step \"1\" é".into(),
            attempt: "a".into(),
            order: 100 - rank,
            world_size,
            rank,
            writer: "w".into(),
            overwrite: false,
            store: Some("s".into()),
            job: Some("j".into()),
            lone_rank: None,
        };
        Record { head, files: paths.iter().map(file).collect() }
    }

    #[test]
    fn every_flipped_bit_and_every_cut_of_a_record_is_damage() {
        let record = part(0, 1, &["model.pt", "rank 0/é#.bin"]);
        let bytes = record.encode();
        assert_eq!(Record::parse(&bytes).unwrap(), record);
        for at in 0..bytes.len() {
            assert_eq!(Record::parse(&bytes[..at]).unwrap_err().kind(), ErrorKind::Corrupt);
            for bit in 0..8 {
                let mut flipped = bytes.clone();
                flipped[at] ^= 1 << bit;
                assert_eq!(Record::parse(&flipped).unwrap_err().kind(), ErrorKind::Corrupt);
            }
        }
    }

    #[test]
    fn the_seeds_of_checkpoint_record_pass() {
        let whole =
            [part(0, 1, &["model.pt", "a/b", "a/c"]), part(1, 2, &[])].map(|it| it.encode());
        // As the harness completes them: without the two checksums.
        let unsealed = whole.clone().map(|bytes| {
            let (first, body) = split_line(&bytes);
            let sums = memchr::memmem::find(first, b",\"blake3\"").unwrap();
            [&first[..sums], b"\n", body].concat()
        });
        crate::fuzz::seeds::try_seeds(
            "checkpoint_record",
            whole.into_iter().chain(unsealed),
            crate::fuzz::checkpoint_record,
        );
    }

    #[test]
    fn a_record_cannot_name_a_file_outside_its_folder() {
        for path in ["../x", "/etc/x", "a//b", "a/./b", "", "a/", "a\nb"] {
            let error = Record::parse(&part(0, 1, &[path]).encode()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt, "{path}");
        }
    }

    #[test]
    fn a_newer_record_is_not_taken_for_damage() {
        let start = br#"{"tailcut_checkpoint":3,"new":true"#;
        let error = Summary::parse(&[start, ending(start).as_bytes()].concat()).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("upgrade"));
    }

    #[test]
    fn parts_join_only_if_they_fit_together() {
        let whole = Record::join(vec![part(0, 2, &["a", "c/d"]), part(1, 2, &["a.b"])]).unwrap();
        assert_eq!((whole.head.order, whole.files.len(), whole.bytes()), (99, 3, 9));
        for clash in ["a", "a/b", "c"] {
            let error = Record::join(vec![part(0, 2, &["a", "c/d"]), part(1, 2, &[clash])]);
            assert!(error.unwrap_err().to_string().contains("and rank 0 wrote"));
        }
        assert!(Record::join(vec![part(0, 2, &["a"]), part(1, 3, &["b"])]).is_err());
        let mut other = part(1, 2, &["b"]);
        other.head.attempt = "b".into();
        assert!(Record::join(vec![part(0, 2, &["a"]), other]).is_err());
        for job in [None, Some("k".into())] {
            let mut restarted = part(1, 2, &["b"]);
            restarted.head.job = job;
            assert!(Record::join(vec![part(0, 2, &["a"]), restarted]).is_err());
        }
    }
}
