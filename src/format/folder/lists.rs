//! The lists that writers keep of their shards, which decide what is read and in what order:
//! `state.json` of Hugging Face's `datasets`, and `index.json` of Mosaic and of LitData.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::{Deserialize, de::IgnoredAny};

use super::{
    Outcome, incomplete, names, refuse, series,
    triage::{File, Triage},
};
use crate::{Format, format::shard::ShardHash, message::spelling::option};

/// Beyond so many, a `state.json` is not read if its shards' names leave no doubt.
const FEW_LISTS: usize = 4;

#[derive(Deserialize)]
struct List {
    #[serde(rename = "_data_files")]
    data_files: Option<Vec<ListedFile>>,
    #[serde(rename = "_indices_data_files")]
    indices: Option<Vec<IgnoredAny>>,
    shards: Option<Vec<ListedShard>>,
    chunks: Option<Vec<ListedFile>>,
}

#[derive(Deserialize)]
struct ListedShard {
    format: Option<String>,
    raw_data: Option<ListedFile>,
    zip_data: Option<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    #[serde(alias = "basename")]
    filename: String,
    bytes: Option<u64>,
    hashes: Option<BTreeMap<String, String>>,
}

/// The hash of each MDS shard, by its path from the folder of this `index.json`. Another program's
/// file of that name has none.
pub(crate) fn hashes_in(index: &[u8]) -> HashMap<String, ShardHash> {
    let shards = serde_json::from_slice(index).ok().and_then(|list: List| list.shards);
    let files = shards.into_iter().flatten().flat_map(|it| [it.raw_data, it.zip_data]).flatten();
    files.filter_map(|file| Some((file.filename, ShardHash::quickest(file.hashes?)?))).collect()
}

/// The files that hold one shard, the better first.
type ShardFiles = Vec<ListedFile>;

fn unread<T>(writer: &str, key: &str) -> Outcome<T> {
    refuse(format_args!(
        "was written {writer}, as {key} shows, and tailcut does not read that; write it as MDS, \
         Parquet or WebDataset, or give {} if each file is a sample",
        option("format").choice("files")
    ))
}

/// The writer and its shards. `None` for another program's file of that name.
fn parse(
    key: &str,
    bytes: &[u8],
    format: Format,
) -> Outcome<Option<(&'static str, Vec<ShardFiles>)>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let list = match serde_json::from_str::<List>(&text) {
        Ok(list) => list,
        Err(error) if error.is_eof() && matches!(format, Format::Mds | Format::Arrow) => {
            return incomplete(format_args!(
                "holds {key}, which is cut short; copy or write it again, or leave it out with {}",
                option("exclude")
            ));
        }
        Err(_) => return Ok(None),
    };
    let alone = |files: Vec<ListedFile>| files.into_iter().map(|file| vec![file]).collect();
    Ok(match list {
        List { indices: Some(indices), .. } if !indices.is_empty() => {
            return unread("by an early release of datasets, with a selection of rows", key);
        }
        List { data_files: Some(files), .. } => Some(("Hugging Face datasets", alone(files))),
        List { chunks: Some(files), .. } if format == Format::Parquet => {
            Some(("LitData", alone(files)))
        }
        List { chunks: Some(_), .. } if format == Format::Tokens => {
            return unread("by LitData", key);
        }
        List { shards: Some(shards), .. } if shards.iter().all(|it| it.raw_data.is_some()) => {
            if shards.iter().any(|it| matches!(it.format.as_deref(), Some("csv" | "tsv" | "xsv"))) {
                return unread("by Mosaic's writer of CSV", key);
            }
            let files = |it: ListedShard| it.raw_data.into_iter().chain(it.zip_data).collect();
            Some(("Mosaic Streaming", shards.into_iter().map(files).collect()))
        }
        _ => None,
    })
}

/// Leaves out what the lists do not name, and gives what they do.
pub(super) fn follow(folder: &mut Triage<'_>, format: Format) -> Outcome<HashSet<u64>> {
    let (name, why) = match format {
        _ if folder.inputs.listing.is_none() => return Ok(HashSet::new()),
        Format::Arrow => ("state.json", "not listed in state.json"),
        Format::Mds | Format::JsonLines | Format::Csv | Format::Parquet | Format::Tokens => {
            ("index.json", "not listed in index.json, or a second copy")
        }
        _ => return Ok(HashSet::new()),
    };
    let is_needed = |key: &&str| {
        let (top, own) = names::split(key);
        own == name && folder.under(top).next().is_some()
    };
    let mut lists: Vec<&str> = folder.keys().filter(is_needed).collect();
    if lists.len() > FEW_LISTS && format != Format::Mds {
        let is_plain = |key: &str| {
            let mut names = folder.under(names::split(key).0).map(|file| file.name());
            match format {
                Format::Arrow => series::is_whole(names),
                _ => !names.any(|name| name.starts_with("shard.") || name.starts_with("chunk-")),
            }
        };
        lists.retain(|key| !is_plain(key));
    }
    // The outer list of shards that were written in parts decides, so inner ones come later.
    let depth = |key: &&str| key.matches('/').count();
    let (mut decided, mut listed) = (BTreeSet::new(), HashSet::new());
    let is_decided = |decided: &BTreeSet<&str>, key: &str| {
        let mut ends = key.match_indices('/').map(|(slash, _)| slash + 1).chain([0]);
        ends.any(|end| decided.contains(&key[..end]))
    };
    let mut runs = Vec::new();
    for level in lists.iter().map(depth).collect::<BTreeSet<_>>() {
        let open =
            lists.iter().copied().filter(|key| depth(key) == level && !is_decided(&decided, key));
        let keys: Vec<&str> = open.collect();
        for (key, bytes) in keys.iter().zip(folder.side_files(&keys)?) {
            let (top, _) = names::split(key);
            let Some((writer, shards)) = parse(key, &bytes, format)? else { continue };
            let find = |file: &ListedFile| folder.find(&path(top, file));
            // A list of another split's shards has no say over a folder within its own.
            if !shards.iter().flatten().any(|file| find(file).is_some())
                && folder.under(top).all(|file| file.folder() != top)
            {
                continue;
            }
            let mut run = Vec::new();
            for copies in &shards {
                run.extend(choose(folder, key, copies)?.map(|file| file.number));
            }
            folder.recognised.layout = Some(writer.to_owned());
            decided.insert(top);
            listed.extend(&run);
            runs.push(run);
        }
    }
    folder.leave_out(|_, file| {
        (is_decided(&decided, file.path) && !listed.contains(&file.number)).then_some(why)
    });
    if runs.iter().any(|run| !run.is_sorted()) {
        runs.extend(
            folder.files().filter(|it| !listed.contains(&it.number)).map(|it| vec![it.number]),
        );
        runs.sort_by_key(|run| run.iter().min().copied());
        folder.order = runs.concat();
    }
    Ok(listed)
}

fn path(top: &str, file: &ListedFile) -> String {
    format!("{top}{}", file.filename.trim_start_matches("./"))
}

/// The copy of a shard to read, unless the user has left it out.
fn choose<'a>(folder: &Triage<'a>, list: &str, copies: &[ListedFile]) -> Outcome<Option<File<'a>>> {
    let top = names::split(list).0;
    let there = copies.iter().filter_map(|copy| Some((folder.find(&path(top, copy))?, copy.bytes)));
    if let Some((file, _)) =
        there.clone().find(|(file, bytes)| bytes.is_none() || *bytes == file.size)
    {
        return Ok(Some(file));
    }
    if let Some((File { key, size: Some(size), .. }, Some(bytes))) = there.clone().next() {
        if crate::format::stub::SIZES.contains(&size) {
            folder.side_files(&[key])?;
        }
        let what = if size < bytes { "is cut short" } else { "ends" };
        return incomplete(format_args!(
            "holds {key}, which {what} at byte {size}, where {list} says {bytes}; copy or write it again"
        ));
    }
    let keys: Vec<String> = copies.iter().map(|copy| path(top, copy)).collect();
    match keys.last().filter(|_| keys.iter().all(|key| !folder.exists(key))) {
        Some(key) if keys.iter().all(|key| folder.wants(key)) => super::lacks(list, key),
        _ => Ok(None),
    }
}
