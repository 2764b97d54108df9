//! Layouts that a file's name gives away. Another one is another row.

use std::collections::BTreeSet;

use super::{
    LeftOut, Outcome,
    names::{self, Role},
    refuse,
    triage::Triage,
};
use crate::{Format, message::spelling::option};

struct KnownLayout {
    /// Reads after "is" or "holds".
    name: &'static str,
    /// Its top folder holds a file whose path from there starts and ends so. An empty end means
    /// that a start which is no folder is the whole path.
    mark: (&'static str, &'static str),
    /// The folder of the files that it is about, from the top.
    data: &'static str,
    rule: Rule,
}

enum Rule {
    /// Says why, and the way out.
    Refuse(&'static str),
    /// Its other files are about the data. Those in this folder are part of each sample.
    DataAlone(Option<&'static str>),
}

const LOG: Rule = Rule::Refuse(
    "whose log decides which rows are live; write a snapshot of it as plain Parquet, or give its live files as a key list if they have no deleted rows",
);
const CONVERT: Rule =
    Rule::Refuse("which tailcut does not read; write it as Parquet or WebDataset");

const fn row(
    name: &'static str,
    mark: (&'static str, &'static str),
    data: &'static str,
    rule: Rule,
) -> KnownLayout {
    KnownLayout { name, mark, data, rule }
}

#[rustfmt::skip]
const LAYOUTS: [KnownLayout; 16] = [
    row("a Delta table", ("_delta_log/", ""), "", LOG),
    row("an Iceberg table", ("metadata/", ".metadata.json"), "", LOG),
    row("an Iceberg table", ("metadata/", ".metadata.json.gz"), "", LOG),
    row("a Hudi table", (".hoodie/", ""), "", LOG),
    row("a Paimon table", ("schema/schema-0", ""), "", LOG),
    row("the output of a Spark stream", ("_spark_metadata/", ""), "", LOG),
    row("a Lance table", ("_transactions/", ".txn"), "", CONVERT),
    row("a Zarr array", (".zarray", ""), "", CONVERT),
    row("a Zarr store", ("zarr.json", ""), "", CONVERT),
    row("a Deep Lake dataset", ("version_control_info.json", ""), "", CONVERT),
    row("a cache of the Hugging Face Hub", ("refs/main", ""), "snapshots/",
        Rule::Refuse("which has each file twice and may have several revisions; open one folder of snapshots")),
    row("an Energon dataset", (".nv-meta/split.yaml", ""), "",
        Rule::Refuse("whose split.yaml deals the shards to splits; give the shards of one as a key list")),
    row("LeRobot", ("meta/info.json", ""), "data/", Rule::DataAlone(Some("videos/"))),
    row("RedPajama", ("quality_signals/", ".gz"), "documents/", Rule::DataAlone(None)),
    row("Dolma", ("attributes/", ".gz"), "documents/", Rule::DataAlone(None)),
    row("Dolma", ("attributes/", ".zst"), "documents/", Rule::DataAlone(None)),
];

/// Shards that tailcut does not read, by their endings.
pub(super) fn foreign(key: &str) -> Option<&'static str> {
    Some(match names::stem_and_ending(key).1 {
        "array_record" | "arrayrecord" => "ArrayRecord",
        "avro" => "Avro",
        "beton" => "FFCV",
        "lance" => "Lance",
        "mdb" => "LMDB",
        "orc" => "ORC",
        "rec" => "RecordIO",
        "vortex" => "Vortex",
        _ => return None,
    })
}

impl KnownLayout {
    /// The top folder, if `key` is the mark.
    fn top<'a>(&self, key: &'a str) -> Option<&'a str> {
        let (start, end) = self.mark;
        let top = match start.ends_with('/') {
            true => &key[..key.strip_suffix(end)?.rfind(start)?],
            false => key.strip_suffix(start)?,
        };
        (top.is_empty() || top.ends_with('/')).then_some(top)
    }
}

/// Whether an object has a say in how the folder is read, even if it is not selected.
pub(crate) fn is_a_side_file(key: &str) -> bool {
    match names::role(key) {
        Role::Sample if !key.ends_with(".yaml") => false,
        Role::Side if !names::is_hidden(key) => true,
        _ => {
            key == ".gitattributes"
                || super::card::CARDS.contains(&key)
                || LAYOUTS.iter().any(|layout| layout.top(key).is_some())
        }
    }
}

/// Each layout in the folder by its row, with its top folder.
type Matches<'a> = BTreeSet<(usize, &'a str)>;

fn find<'a>(folder: &Triage<'a>) -> Matches<'a> {
    let (mut found, mut plain_folder) = (BTreeSet::new(), None);
    for key in folder.keys().filter(|_| folder.inputs.listing.is_some()) {
        // Most keys of a large tree are in a folder that is known to be part of no mark.
        let (within, name) = names::split(key);
        if plain_folder == Some(within) && !LAYOUTS.iter().any(|it| it.mark.0.ends_with(name)) {
            continue;
        }
        let is_marked = |it: &KnownLayout| it.mark.0.ends_with('/') && within.contains(it.mark.0);
        plain_folder = Some(within).filter(|_| !LAYOUTS.iter().any(is_marked));
        let tops = LAYOUTS.iter().enumerate().filter_map(|(row, it)| Some((row, it.top(key)?)));
        found.extend(tops.filter(|(_, top)| !names::is_hidden(top)));
    }
    found
}

fn refusal<T>(layout: &KnownLayout, top: &str, why: &str) -> Outcome<T> {
    let (name, (start, _)) = (layout.name, layout.mark);
    let what = if top.is_empty() { format!("is {name}") } else { format!("holds {name} in {top}") };
    let glob = if start.ends_with('/') { "*" } else { "" };
    refuse(format_args!(
        "{what}, {why}. To read its files as they lie, leave out \"{top}{start}{glob}\" with {}",
        option("exclude")
    ))
}

/// Refuses a layout that makes up most of the folder, and narrows one to its data.
pub(super) fn before_the_format<'a>(folder: &mut Triage<'a>) -> Outcome<Matches<'a>> {
    let format = folder.inputs.request.format;
    if format == Some(Format::Files) {
        return Ok(Matches::new());
    }
    let found = find(folder);
    let (all, mut governed) = (folder.files().count(), [0; LAYOUTS.len()]);
    let mut narrowed = Vec::new();
    for &(row, top) in &found {
        let layout = &LAYOUTS[row];
        let data = format!("{top}{}", layout.data);
        let is_a_shard = |role| matches!(role, Role::Shard(Format::Parquet | Format::JsonLines));
        match layout.rule {
            Rule::Refuse(why) if folder.under(&data).next().is_some() => {
                governed[row] += folder.under(top).count();
                if format.is_none() && 2 * governed[row] > all {
                    return refusal(layout, top, why);
                }
            }
            Rule::DataAlone(part) if folder.under(&data).any(|file| is_a_shard(file.role)) => {
                let part = part.and_then(|part| folder.under(&format!("{top}{part}")).next());
                if let Some(file) = part.filter(|_| format.is_none()) {
                    return refuse(format_args!(
                        "is in the layout of {}, whose samples have parts in files such as {}, \
                         which tailcut does not join; for the rows alone, select \"{data}*\" with {}",
                        layout.name,
                        file.key,
                        option("include")
                    ));
                }
                folder.recognised.layout = Some(layout.name.to_owned());
                narrowed.extend(
                    folder.under(top).filter(|it| !it.path.starts_with(&data)).map(|it| it.number),
                );
            }
            _ => {}
        }
    }
    narrowed.sort_unstable();
    if !narrowed.is_empty() {
        folder
            .leave_out(|_, file| narrowed.binary_search(&file.number).ok().map(|_| LeftOut::SIDE));
    }
    Ok(found)
}

/// Refuses shards that belong to a layout which says more about them than tailcut reads.
pub(super) fn check_shards(folder: &Triage<'_>, found: &Matches<'_>) -> Outcome<()> {
    for &(row, top) in found {
        let layout = &LAYOUTS[row];
        if let Rule::Refuse(why) = layout.rule
            && folder.under(&format!("{top}{}", layout.data)).next().is_some()
        {
            return refusal(layout, top, why);
        }
    }
    if folder.inputs.listing.is_some() {
        check_spark(folder)?;
        check_versions(folder)?;
    }
    Ok(())
}

fn check_spark(folder: &Triage<'_>) -> Outcome<()> {
    let transaction =
        |name: &'_ str| Some(name.split_once("-tid-")?.1.split('-').next()?.to_owned());
    let mut last = None;
    for file in folder.files().filter(|file| file.name().starts_with("part-")) {
        // Databricks leaves the files of an overwritten or failed job until they are vacuumed.
        if let Some(id) = transaction(file.name()) {
            let seen = |mark: &str| folder.exists(&format!("{}{mark}{id}", file.folder()));
            let other = last.replace((file.folder(), id.clone()));
            let is_another =
                other.is_some_and(|(within, other)| within == file.folder() && other != id);
            if folder.is_meant_whole()
                && (is_another && seen("_committed_") || seen("_started_") && !seen("_committed_"))
            {
                return refuse(format_args!(
                    "holds files of several or of unfinished Databricks transactions, such as {}; \
                     run VACUUM, or select the live ones with {}",
                    file.key,
                    option("include")
                ));
            }
        }
        if file.role == Role::Shard(Format::Csv)
            && folder.inputs.request.format.is_none()
            && (file.name().contains("-c000.") || file.name().contains(".c000."))
        {
            return refuse(format_args!(
                "holds Spark's CSV, such as {}, which has a header only if it was asked for; give \
                 {} if it has one, or else {}",
                file.key,
                option("format").choice("csv"),
                option("format").choice("text")
            ));
        }
    }
    Ok(())
}

/// TensorFlow Datasets keeps each configuration and version in a folder such as `name/1.0.0`.
fn check_versions(folder: &Triage<'_>) -> Outcome<()> {
    let folders: BTreeSet<&str> = folder
        .files_that(|role| role == Role::Shard(Format::TfRecord))
        .map(|it| it.folder())
        .collect();
    let is_prepared = |within: &&str| folder.exists(&format!("{within}dataset_info.json"));
    let prepared: Vec<&str> = folders.iter().copied().filter(is_prepared).collect();
    if prepared.is_empty() || folders.len() == 1 || !folder.is_meant_whole() {
        return Ok(());
    }
    refuse(format_args!(
        "holds several versions or configurations from TensorFlow Datasets: {}; open one, or \
         select among them with {}",
        crate::message::words::some_of(&folders, 8),
        option("include")
    ))
}
