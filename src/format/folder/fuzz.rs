//! Recognising a folder that is in memory, for the fuzzer and the tests.

use std::collections::HashMap;

use bytes::Bytes;

use super::{
    FolderPlan, FolderRequest, Halt, Inputs, Need, Unselected, is_a_side_file, partitions,
    recognise,
};
use crate::{
    Format, Result,
    format::stored::{
        manifest::{About, Entry, Manifest},
        manifest_builder::ManifestBuilder,
    },
};

/// A file's size and how it starts. Zeros follow.
pub(super) type Files = HashMap<String, (u64, Vec<u8>)>;

pub(super) struct Decided {
    pub plan: FolderPlan,
    /// Those that the plan reads, in order.
    pub keys: Vec<String>,
    pub requests: usize,
}

fn manifest(files: &Files, takes: impl Fn(&str) -> bool) -> Result<Manifest> {
    let mut builder = ManifestBuilder::default();
    for (key, (size, _)) in files.iter().filter(|(key, _)| takes(key)) {
        builder.push(Entry { key, size: Some(*size), version: "" })?;
    }
    builder.finish(About { complete: files.keys().all(|key| takes(key)), ..About::default() })
}

/// `include` is the start of the keys that are selected.
pub(super) fn decide(
    files: &Files,
    request: &FolderRequest,
    include: Option<&str>,
) -> Result<Decided> {
    let selects = |key: &str| key.starts_with(include.unwrap_or_default());
    let objects = manifest(files, selects)?;
    let beside = manifest(files, |key| !selects(key) && is_a_side_file(key))?;
    let is_a_part = include.is_some();
    let listing = Unselected { beside: &beside, selects: &selects, is_a_part, shows_hidden: false };
    let listing = Some(listing).filter(|_| !request.named && !request.keyed);
    let (mut read, mut requests) = (HashMap::new(), 0);
    loop {
        let (is_local, is_on_the_web) = (false, false);
        match recognise(Inputs {
            objects: &objects,
            listing,
            read: &read,
            request,
            is_local,
            is_on_the_web,
        }) {
            Ok(plan) => {
                let numbers =
                    plan.objects.clone().unwrap_or_else(|| (0..objects.objects()).collect());
                let key =
                    |number| objects.entry(number).expect("a plan names objects").key.to_owned();
                return Ok(Decided {
                    plan,
                    keys: numbers.into_iter().map(key).collect(),
                    requests,
                });
            }
            Err(Halt::Refused(error)) => return Err(error),
            Err(Halt::Needs(needs)) => {
                requests += needs.len();
                assert!(!needs.is_empty() && requests <= 3 * files.len(), "it asks without end");
                for Need { key, bytes } in needs {
                    let mut start = files[&key].1.clone();
                    start.resize(bytes as usize, 0);
                    read.insert(key, Bytes::from(start));
                }
            }
        }
    }
}

/// The first line has a format and a split. Files follow, each after a form feed: a line with its
/// key, and its content. Returns how many of them are read.
pub fn folder(bytes: &[u8]) -> usize {
    let mut parts = bytes.split(|&byte| byte == 0x0c).map(|part| {
        let (line, rest) = part.split_at(memchr::memchr(b'\n', part).unwrap_or(part.len()));
        (String::from_utf8_lossy(line).into_owned(), rest.get(1..).unwrap_or_default())
    });
    let (first, _) = parts.next().unwrap_or_default();
    let (format, split) = first.split_once(' ').unwrap_or((&first, ""));
    let split = Some(split.to_owned()).filter(|split| !split.is_empty());
    let request =
        FolderRequest { format: format.parse::<Format>().ok(), split, ..FolderRequest::default() };
    let files: Files =
        parts.map(|(key, content)| (key, (content.len() as u64, content.to_vec()))).collect();
    let _ = decide(&files, &request, Some("d"));
    let Ok(Decided { plan, keys, requests }) = decide(&files, &request, None) else { return 0 };
    assert!(requests <= 2 * files.len(), "a file is probed and read whole, and no more");
    let left_out: u64 = plan.recognised.left_out.iter().map(|it| it.count).sum();
    assert_eq!(
        keys.len() as u64 + left_out,
        files.len() as u64,
        "each file is read or accounted for"
    );
    keys.iter()
        .for_each(|key| partitions::add(&plan.recognised.partitions, None, key, &mut Vec::new()));
    keys.len()
}
