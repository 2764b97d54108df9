//! `.json` files, each of which is one document or has a record on each line.

use serde_json::{Map, Value};

use super::{
    Outcome,
    names::{self, Role},
    refuse,
    triage::{File, Triage},
};
use crate::{Format, format::shard::magic, message::spelling::option};

/// How many files beside the largest are looked into.
const PROBES: usize = 3;

enum JsonShape {
    /// With the first record's names.
    Lines(Vec<String>),
    /// All of it is one object on one line.
    Record(Vec<String>),
    /// An array of objects.
    Table,
    /// Its first line goes on beyond what was read.
    LongLine,
    Document,
}

fn look(folder: &Triage<'_>, file: &File<'_>) -> Outcome<JsonShape> {
    let head = folder.head_of(file)?;
    let text = encoding_rs::UTF_8.decode(&head).0;
    let text = text.trim();
    let first = text.split(['\n', '\r']).next().unwrap_or_default();
    let names = serde_json::from_str::<Map<String, Value>>(first)
        .map(|it| it.into_iter().map(|(name, _)| name));
    Ok(match names {
        Ok(names) if first.len() == text.len() => JsonShape::Record(names.collect()),
        names if magic::by_magic(&head) == Some(Format::JsonLines) => {
            JsonShape::Lines(names.into_iter().flatten().collect())
        }
        _ if text.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{')) => {
            JsonShape::Table
        }
        _ if text.starts_with('{')
            && first.len() == text.len()
            && file.size > Some(head.len() as u64) =>
        {
            JsonShape::LongLine
        }
        _ => JsonShape::Document,
    })
}

/// Whether the files are shards, where they are all that could be. `is_few` says that they are too
/// few to be a dataset's samples.
pub(super) fn are_shards(
    folder: &Triage<'_>,
    largest: &File<'_>,
    is_named: bool,
    is_few: bool,
) -> Outcome<bool> {
    let (files, lines) = (option("format").choice("files"), option("format").choice("jsonl"));
    let key = largest.key;
    match look(folder, largest)? {
        JsonShape::Lines(_) => {
            let count = folder.files_that(|role| role == Role::Json).count();
            if is_named || is_few || 2 * shards(folder)?.len() > count {
                return Ok(true);
            }
            refuse(format_args!(
                "holds JSON documents, and {key} with a record on each line; give {files} if each \
                 file is a sample, or {lines} for the lines alone"
            ))
        }
        // Spark writes nothing else under such names.
        JsonShape::Record(_) if largest.name().starts_with("part-") => Ok(true),
        JsonShape::Record(_) | JsonShape::Document if !is_named => Ok(false),
        JsonShape::Table | JsonShape::LongLine if !is_named && !is_few => Ok(false),
        JsonShape::Record(_) | JsonShape::LongLine => refuse(format_args!(
            "holds JSON such as {key}, which may be one document; give {lines} if each line is a \
             sample, or {files} if each file is one"
        )),
        JsonShape::Table | JsonShape::Document => refuse(format_args!(
            "holds JSON such as {key}, which is one document; write a record on each line, as with \
             \"jq -c '.[]'\", or give {files} if each file is a sample"
        )),
    }
}

/// Those that hold rows, and not settings. An array of rows is among them, to be refused by name.
pub(super) fn shards<'a>(folder: &Triage<'a>) -> Outcome<Vec<File<'a>>> {
    let files: Vec<File<'a>> = folder.files_that(|role| role == Role::Json).collect();
    let Some(largest) = files.iter().copied().max_by_key(|file| file.size) else {
        return Ok(files);
    };
    let alone = !folder.has_role(|role| role == Role::Shard(Format::JsonLines));
    if largest.size.is_none() || alone && files.len() == 1 {
        return Ok(files);
    }
    let first = look(folder, &largest)?;
    if alone && !matches!(first, JsonShape::Lines(_)) {
        return Ok(files);
    }
    let has_rows = |file: &File<'_>, look: &JsonShape| match (look, &first) {
        (JsonShape::Record(own), JsonShape::Lines(theirs)) if own == theirs => true,
        (JsonShape::Record(_), _) => {
            names::split_word(names::stem_and_ending(file.path).0).is_some()
        }
        (JsonShape::Document, _) => false,
        _ => true,
    };
    // A series is of one kind, and those that are not looked into have rows if any other has.
    let mut series = vec![(names::shape(largest.path), has_rows(&largest, &first))];
    let mut shards = Vec::new();
    for file in files {
        let shape = names::shape(file.path);
        if series.len() <= PROBES && series.iter().all(|(known, _)| *known != shape) {
            series.push((shape.clone(), has_rows(&file, &look(folder, &file)?)));
        }
        let known = series.iter().find(|(known, _)| *known == shape);
        let is_one =
            known.map_or_else(|| series[1..].iter().any(|(_, rows)| *rows), |(_, rows)| *rows);
        shards.extend(is_one.then_some(file));
    }
    Ok(shards)
}
