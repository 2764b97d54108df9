//! Shards that say how many they are, and shards that are there twice.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Outcome, incomplete, names, refuse, triage::Triage};
use crate::{Format, message::spelling::option};

/// A name such as `train-00003-of-00128.parquet`.
#[derive(Clone, Copy)]
pub(super) struct SeriesName<'a> {
    pub before: &'a str,
    number: &'a str,
    total: u64,
    /// From `-of-` on.
    after: &'a str,
}

pub(super) fn member(name: &str) -> Option<SeriesName<'_>> {
    let at = name.rfind("-of-").or_else(|| name.rfind("_of_"))?;
    let is_digit = |letter: char| letter.is_ascii_digit();
    let (before, after) = (name[..at].trim_end_matches(is_digit), &name[at..]);
    let total = after[4..].split(|letter| !is_digit(letter)).next()?.parse().ok()?;
    let number = &name[before.len()..at];
    number.parse::<u64>().is_ok().then_some(SeriesName { before, number, total, after })
}

/// `listed` are the objects that a writer's list vouches for.
pub(super) fn check(folder: &Triage<'_>, listed: &HashSet<u64>) -> Outcome<()> {
    if !folder.is_meant_whole() {
        return Ok(());
    }
    let mut series = BTreeMap::new();
    for file in folder.files().filter(|file| !listed.contains(&file.number)) {
        let plain = names::uncompressed(file.path);
        if plain != file.path && folder.find(plain).is_some() {
            return refuse(format_args!(
                "holds both {plain} and {}, which may be the same samples twice; select one kind, \
                 or both, with {}",
                file.key,
                option("include")
            ));
        }
        let Some(own) = member(file.name()) else { continue };
        let number: u64 = own.number.parse().unwrap_or_default();
        let (first, example, numbers) =
            series.entry((file.folder(), own.before)).or_insert((own, file.key, BTreeSet::new()));
        if first.total != own.total || !numbers.insert(number) {
            return refuse(format_args!(
                "holds both {example} and {}, which seem to be of two writings; remove the older \
                 one, or select with {}",
                file.key,
                option("include")
            ));
        }
    }
    let mut tries = 0..MAX_TRIED;
    for ((within, before), (first, _, numbers)) in series {
        let SeriesName { number, total, after, .. } = first;
        // Some writers count from 1, and some name the last number where others have the count.
        let range = match (numbers.contains(&0), numbers.contains(&total)) {
            (true, true) => 0..total.saturating_add(1),
            (false, true) => 1..total.saturating_add(1),
            _ => 0..total,
        };
        let width = if number.starts_with('0') { number.len() } else { 1 };
        let name = |number: u64| format!("{within}{before}{number:0width$}{after}");
        // What the user's patterns pass over is not missed, but that need not be tried for ever.
        let mut missing =
            range.filter(|number| !numbers.contains(number)).take_while(|_| tries.next().is_some());
        if let Some(number) = missing.find(|&number| folder.wants(&name(number))) {
            return incomplete(format_args!(
                "lacks shard {number:0width$} of {total}: {} is missing; copy or write it again, \
                 or say with {} that a part is meant",
                name(number),
                option("include")
            ));
        }
    }
    Ok(())
}

/// Where token files come with an index, an index alone has lost its file.
pub(super) fn check_pairs(folder: &Triage<'_>, format: Format) -> Outcome<()> {
    if format != Format::Tokens
        || folder.is_a_part
        || !folder.files().any(|file| folder.is_indexed(&file))
    {
        return Ok(());
    }
    let mut tokens =
        folder.keys().filter_map(|key| Some(format!("{}.bin", key.strip_suffix(".idx")?)));
    let lost = tokens.find(|key| !folder.exists(key) && folder.wants(key));
    lost.map_or(Ok(()), |key| super::lacks("an .idx file", &key))
}

const MAX_TRIED: usize = 1 << 18;

/// Whether these names are all of one series, and the whole of it.
pub(super) fn is_whole<'a>(names: impl Iterator<Item = &'a str> + Clone) -> bool {
    let count = names.clone().count() as u64;
    (0u64..).zip(names).all(|(nth, name)| {
        member(name).is_some_and(|it| it.total == count && it.number.parse() == Ok(nth))
    })
}
