//! What still holds of the manifests that earlier openings saved.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Objects, Selection};
use crate::{
    Format,
    disk::Relative,
    format::{
        folder::{FolderRequest, Halt, RULES},
        shard::Reading,
        stored::{
            manifest::{About, Entry, Manifest},
            manifest_builder::ManifestBuilder,
            shard_map::ShardMap,
        },
    },
};

/// Whether a saved listing may stand for a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Validity {
    /// The folder was, or may well have been, misread.
    Void,
    /// It shows nothing wrong, but only the store could tell. It serves while that is down.
    Unchecked,
    Sound,
}

const FEW_FILES: u64 = 16;

fn is_by_these_rules(manifest: &Manifest) -> bool {
    manifest.about().recognised.as_ref().is_some_and(|it| it.rules == RULES)
}

/// `selection` is `None` where the objects were named.
pub(crate) fn validity(
    saved: &Manifest,
    wanted: &FolderRequest,
    selection: Option<&Selection>,
) -> Validity {
    if let Some(recognised) = saved.about().recognised.as_ref().filter(|_| is_by_these_rules(saved))
    {
        return if wanted.suits(recognised) { Validity::Sound } else { Validity::Void };
    }
    // The side files that would decide, such as a table's log, were not kept.
    let format = saved.format();
    let passed_over = saved.about().shards.as_ref().is_some_and(|shards| shards.passed_over > 0);
    let has_lost_some = selection.is_some() && (passed_over || !saved.about().complete);
    let has_lists = matches!(format, Format::Parquet | Format::Arrow | Format::Mds);
    if format == Format::Tokens || has_lists && has_lost_some {
        return Validity::Void;
    }
    let Ok(objects) = Objects::alone(saved.clone(), selection.cloned()) else {
        return Validity::Void;
    };
    let is_settled = match objects.recognise(wanted, false, &HashMap::new()) {
        Ok(plan) if plan.format != format || plan.objects.is_some() => return Validity::Void,
        Ok(plan) if !plan.recognised.partitions.is_empty() => return Validity::Void,
        Err(Halt::Refused(_)) => return Validity::Void,
        // A few files that would now be looked into were most likely a table each.
        Err(_) if format == Format::Files && saved.objects() <= FEW_FILES => return Validity::Void,
        outcome => outcome.is_ok(),
    };
    let maps = || (0..saved.objects()).filter_map(|object| Some(saved.shard(object)?.1));
    let are_sound = maps().all(|map| is_sound(format, &map));
    let first = maps().next().map(|map| map.detail);
    let is_in_doubt = format != Format::Files && has_lost_some
        || format == Format::Npy && maps().any(|map| Some(map.detail) != first);
    match format {
        Format::WebDataset if !are_sound => Validity::Void,
        _ if is_settled && are_sound && !is_in_doubt => Validity::Sound,
        _ => Validity::Unchecked,
    }
}

/// Whether a map that was made by other rules is surely the one that these would make.
fn is_sound(format: Format, map: &ShardMap<'_>) -> bool {
    match format {
        Format::Parquet | Format::Arrow => false,
        // Lines that end in `\r` alone were taken for one.
        Format::JsonLines => map.rows != 1,
        Format::WebDataset => {
            let mut names = HashSet::new();
            (0..map.rows).all(|row| names.insert(map.name(row)))
        }
        _ => true,
    }
}

/// Two entries of the same bytes are equal in this form.
pub(super) fn as_cached(entry: Entry<'_>) -> Entry<'_> {
    Entry { version: crate::format::stored::version::of_contents(entry.version), ..entry }
}

/// What the manifest of a folder above or below has of these shards, under their keys here.
pub(super) fn seen_from(
    shards: &Manifest,
    relative: &Relative,
    theirs: &Manifest,
) -> Option<Manifest> {
    let reading = theirs.reading().filter(|_| theirs.is_current())?;
    let keys: BTreeSet<&str> = shards.entries().map(|entry| entry.key).collect();
    let shared = keys.into_iter().filter_map(|key| {
        let object = theirs.find_object(&relative.key_of(key)?)?;
        Some((Entry { key, ..theirs.entry(object)? }, theirs.shard(object)?.1.encoded.to_vec()))
    });
    let excerpt =
        shards.entry(0).zip(theirs.about().excerpt.as_ref()).and_then(|(first, (key, sum))| {
            (relative.key_of(first.key)? == *key).then(|| (first.key.to_owned(), *sum))
        });
    let about = About { excerpt, ..theirs.about().clone() };
    ManifestBuilder::of_shards(shared.collect(), about, reading, 0).ok()
}

/// The maps that need not be made again. A token file's depends on the files beside it too.
pub(super) fn maps<'a>(earlier: &'a [Manifest], reading: &Reading) -> HashMap<Entry<'a>, &'a [u8]> {
    let is_alike = |old: &&Manifest| old.reading() == Some(reading) && old.is_current();
    let alike = earlier.iter().filter(is_alike).filter(|_| reading.format != Format::Tokens);
    let maps = alike.flat_map(|old| {
        (0..old.objects()).filter_map(move |object| {
            let (entry, map) = (old.entry(object)?, old.shard(object)?.1);
            (is_by_these_rules(old) || is_sound(old.format(), &map))
                .then(|| (as_cached(entry), map.encoded))
        })
    });
    maps.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{
        shard::{Hint, index_shard},
        stored::shard_map,
    };

    /// As the first release saved it: each shard has `content`, and nothing was recognised.
    fn saved(format: Format, keys: &[&str], passed_over: u64, content: &'static str) -> Validity {
        let entries = keys.iter().map(|&key| Entry { key, size: Some(900), version: "1" });
        let about = About { complete: true, detected: true, ..About::default() };
        let manifest = if format == Format::Files {
            let mut builder = ManifestBuilder::default();
            entries.for_each(|entry| builder.push(entry).unwrap());
            builder.finish(about)
        } else {
            let (lines, bytes) = (Reading::new(Format::JsonLines), bytes::Bytes::from(content));
            let index = index_shard(&lines, &bytes, Hint::Nothing, &mut |_, _| ()).unwrap();
            let shards = entries.map(|entry| (entry, shard_map::encode(&index))).collect();
            ManifestBuilder::of_shards(shards, about, &Reading::new(format), passed_over)
        };
        validity(&manifest.unwrap(), &FolderRequest::default(), Some(&Selection::default()))
    }

    #[test]
    fn a_listing_that_the_first_release_misread_is_not_reused() {
        use {Format::*, Validity::*};
        for (format, keys, passed_over, expected) in [
            (Files, &["cat/1.jpg", "README.md"][..], 0, Sound),
            (Files, &["cat/1.jpg", ".git/HEAD"], 0, Void),
            (Files, &["train.csv"], 0, Void),
            (Files, &["train.json"], 0, Void),
            (JsonLines, &["0.jsonl", "1.jsonl"], 0, Sound),
            (JsonLines, &["0.jsonl", "1.jsonl"], 1, Unchecked),
            (JsonLines, &["train.jsonl", "test.jsonl"], 0, Void),
            (JsonLines, &["0-of-2.jsonl"], 0, Void),
            (Parquet, &["0.parquet"], 0, Unchecked),
            (Parquet, &["0.parquet"], 2, Void),
            (Parquet, &["label=cat/0.parquet"], 0, Void),
            (Tokens, &["train.bin"], 0, Void),
        ] {
            assert_eq!(saved(format, keys, passed_over, "{}\n{}\n"), expected, "{keys:?}");
        }
        assert_eq!(saved(JsonLines, &["0.jsonl"], 0, "{}"), Unchecked);
    }
}
