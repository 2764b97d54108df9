//! A folder's splits, which are never mixed unless the user says so.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{
    Intent, Outcome, card, incomplete,
    names::{self, find_split, split_word},
    partitions, refuse, series,
    triage::{File, Triage},
};
use crate::{
    Format,
    message::{spelling::option, words::some_of},
};

const DICTIONARY: &str = "dataset_dict.json";

/// How a folder's keys tell their splits.
enum Naming {
    Declared(card::Splits),
    /// Hugging Face's `DatasetDict`: a folder for each.
    Folders(Vec<String>),
    Words {
        /// Words that every key has, and that so tell none from another.
        shared: BTreeSet<&'static str>,
        /// Numbered shards are named `SPLIT-00000-of-00004`, as on the Hub.
        stems: bool,
        /// Some folder names a split, so that in a tree of files no file's name does.
        folders_only: bool,
    },
}

fn split_words<'a>(text: &'a str) -> impl Iterator<Item = &'static str> {
    // Also in `trainData`.
    let first = |word: &'a str| {
        word.get(1..).and_then(|rest| rest.find(char::is_uppercase)).map(|at| &word[..=at])
    };
    names::words(text)
        .flat_map(move |word| [word].into_iter().chain(first(word)))
        .filter_map(|word| Some(split_word(word)?.1))
}

/// What comes before the number of a shard that the Hub would take for a split's.
fn hub_stem<'a>(file: &File<'a>) -> Option<&'a str> {
    let stem = series::member(file.name())?.before.strip_suffix('-')?;
    let is_a_word = stem.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter));
    (is_a_word && !matches!(stem, "" | "data" | "shard" | "part")).then_some(stem)
}

impl Naming {
    fn of(folder: &Triage<'_>, format: Format) -> Outcome<Self> {
        #[derive(Deserialize)]
        struct DatasetDict {
            splits: Vec<String>,
        }
        if format == Format::Arrow
            && folder.exists(DICTIONARY)
            && let Ok(DatasetDict { splits }) =
                serde_json::from_slice(&folder.side_files(&[DICTIONARY])?[0])
        {
            return Ok(Self::Folders(splits));
        }
        let mut shared: BTreeSet<_> =
            folder.files().take(1).flat_map(|it| split_words(it.path)).collect();
        for file in folder.files() {
            shared.retain(|word| split_words(file.path).any(|own| own == *word));
        }
        let is_on_the_hub = |file: File<'_>| {
            hub_stem(&file)
                .is_some_and(|stem| file.folder() == "data/" || split_words(stem).next().is_some())
        };
        let names_one = |file: File<'_>| split_words(file.folder()).next().is_some();
        Ok(Self::Words {
            shared,
            stems: format != Format::Files && folder.files().any(is_on_the_hub),
            folders_only: format == Format::Files && folder.files().any(names_one),
        })
    }

    /// The splits that a side file names.
    fn declared(&self) -> Vec<&str> {
        match self {
            Self::Declared(splits) => splits.iter().map(|split| &*split.name).collect(),
            Self::Folders(splits) => splits.iter().map(String::as_str).collect(),
            Self::Words { .. } => Vec::new(),
        }
    }

    /// The splits that a file is in.
    fn splits<'a>(&'a self, folder: &Triage<'_>, file: &File<'a>) -> Vec<&'a str> {
        let (shared, stems, folders_only) = match self {
            Self::Declared(splits) => {
                let own = splits.iter().filter(|split| split.has(file.path));
                return own.map(|split| &*split.name).collect();
            }
            Self::Folders(splits) => {
                let top = file.path.split_once('/').map(|(top, _)| top);
                return Vec::from_iter(top.filter(|top| splits.iter().any(|it| it == top)));
            }
            Self::Words { shared, stems, folders_only } => (shared, *stems, *folders_only),
        };
        let partition = partitions::in_key(file.path).find(|(name, _)| *name == "split");
        // TensorFlow Datasets: `NAME-SPLIT.tfrecord-00000-of-00004`.
        let prepared = || {
            let (_, split) = file.name().split_once(".tfrecord-")?.0.split_once('-')?;
            folder.size_of(&format!("{}dataset_info.json", file.folder())).map(|_| split)
        };
        let saved = || {
            let (above, own) = names::split(file.folder().strip_suffix('/')?);
            folder.size_of(&format!("{above}{DICTIONARY}")).map(|_| own)
        };
        let telling = |text| split_words(text).find(|word| !shared.contains(word));
        let path = if folders_only { file.folder() } else { file.path };
        let split = (partition.map(|(_, value)| value).or_else(prepared))
            .or_else(saved)
            .or_else(|| {
                file.folder()
                    .split('/')
                    .filter(|it| names::words(it).count() == 1)
                    .find_map(telling)
            })
            .or_else(|| hub_stem(file).filter(|_| stems))
            .or_else(|| telling(&path[file.folder().len()..]))
            .or_else(|| telling(path))
            .or_else(|| split_words(path).last());
        Vec::from_iter(split)
    }
}

/// Leaves in the split that was asked for, and refuses several where none was.
pub(super) fn take(
    folder: &mut Triage<'_>,
    format: Format,
    declared: Option<card::Splits>,
) -> Outcome<()> {
    let request = folder.inputs.request;
    let is_whole = matches!(format, Format::Files | Format::Zip) || folder.inputs.listing.is_none();
    if is_whole && request.one_split().is_none() {
        return Ok(());
    }
    let naming =
        declared.map_or_else(|| Naming::of(folder, format), |it| Ok(Naming::Declared(it)))?;
    if let Naming::Folders(_) = naming {
        folder.leave_out(|folder, file| {
            naming.splits(folder, file).is_empty().then_some("not listed in dataset_dict.json")
        });
    }
    let (mut splits, mut unassigned) = (BTreeSet::new(), None);
    for file in folder.files() {
        let own = naming.splits(folder, &file);
        unassigned = unassigned.or(own.is_empty().then_some(file.key));
        splits.extend(own);
    }
    let splits: Vec<String> = splits.into_iter().map(str::to_owned).collect();
    let (split, all) = (option("split"), option("split").choice("all"));
    let (names, declared) = (some_of(&splits, 12), naming.declared());
    // The training split alone is what a download for training brings.
    let is_enough = request.one_split().is_some()
        || request.split.is_none() && find_split("train", &splits).is_some();
    if let Some(absent) = declared.iter().find(|it| !splits.iter().any(|own| own == *it))
        && folder.inputs.objects.about().complete
        && folder.is_meant_whole()
        && request.purpose == Intent::Reading
        && !is_enough
    {
        return incomplete(format_args!(
            "lacks the split {absent} that it declares; fetch that, or choose among {names} with {split}"
        ));
    }
    let mut only = None;
    if let Some(asked) = request.one_split() {
        let Some(meant) = find_split(asked, &splits) else {
            return match splits.len() {
                0 => refuse(format_args!("has no splits, so none is {asked:?}; leave out {split}")),
                _ => refuse(format_args!("has no split {asked:?}; it has {names}")),
            };
        };
        folder.leave_out(|folder, file| match naming.splits(folder, file) {
            own if own.contains(&&**meant) => None,
            own if own.is_empty() => Some("in no split"),
            _ => Some("in another split"),
        });
        (folder.recognised.split, folder.is_a_part) = (Some(asked.to_owned()), true);
        only = Some(meant);
    } else if splits.len() + usize::from(unassigned.is_some()) > 1 {
        if request.purpose == Intent::Reading && request.split.is_none() {
            let others = unassigned.map(|key| format!(", and files of none such as {key}"));
            return refuse(format_args!(
                "holds the split{} {names}{}; choose one with {split}, or take everything with {all}",
                if splits.len() > 1 { "s" } else { "" },
                others.unwrap_or_default()
            ));
        }
        folder.recognised.mixed = true;
    } else if declared.len() > splits.len() && find_split("train", &splits).is_none() {
        folder.recognised.lenient |= request.purpose == Intent::Warming;
    }
    if let Naming::Declared(all) = &naming {
        let taken = all.iter().filter(|it| splits.contains(&it.name));
        taken
            .filter(|it| only.is_none_or(|only| *only == it.name))
            .try_for_each(|split| split.apply(folder, !folder.recognised.mixed))?;
    }
    folder.recognised.declared = matches!(naming, Naming::Declared(_));
    folder.recognised.splits = splits.into_iter().take(MAX_REMEMBERED).collect();
    Ok(())
}

const MAX_REMEMBERED: usize = 100;
