//! Enters in a table the records that were written under other tables, so that unchanged samples
//! stay cached when a dataset is listed again, opened with other keys, or opened at another folder.

use std::{borrow::Cow, collections::BTreeSet, fs::File};

use super::{
    DiskTier,
    catalogue::Reindexed,
    folder::Name,
    protocol::{Request, Unseen},
    reader,
    relatives::{Lenders, Relative},
    table::Table,
};
use crate::format::stored::{
    manifest::Manifest,
    segment::{Identity, Note},
    table::RecordLocation,
};

/// Records matched against the manifest in one pass over it, at 40 bytes each.
const RECORDS_A_PASS: usize = 1 << 20;
const SLOTS_A_WRITE: usize = 1 << 14;

struct Candidate {
    note: Note,
    offset: u32,
    /// Its place in the list of unseen segments.
    segment: u32,
}

pub(super) fn reindex(
    tier: &DiskTier,
    name: Name,
    table: &Table,
    (store, lenders): (&str, &Lenders),
    manifest: &Manifest,
    mut unseen: Vec<Unseen>,
) {
    unseen.retain(|segment| segment.foreign);
    // For each segment, how many records it has and how many of them the manifest uses.
    let (mut counts, mut records) = (Vec::new(), Vec::new());
    for (nth, Unseen { segment, .. }) in (0..).zip(&unseen) {
        let file = File::open(tier.folder.file(*segment));
        let found = file.map(|file| reader::finished_records(&file)).unwrap_or_default();
        counts.push((found.len(), 0));
        records.extend(found.into_iter().filter_map(|(offset, identity, len)| {
            Some(Candidate {
                note: identity.note(len),
                offset: offset.try_into().ok()?,
                segment: nth,
            })
        }));
        if records.is_empty() || records.len() < RECORDS_A_PASS && counts.len() < unseen.len() {
            continue;
        }
        records.sort_by_key(|record| record.note.object);
        let of: BTreeSet<u64> =
            records.iter().map(|it| unseen[it.segment as usize].segment.dataset).collect();
        let relatives = lenders.relatives.iter().filter(|it| of.contains(&it.dataset));
        let folders = relatives.map(Some).chain(of.contains(&name.dataset).then_some(None));
        let found = folders.flat_map(|relative| matches((store, relative), manifest, &records));
        let mut found = found.map(|(index, &Candidate { note, offset, segment: nth })| {
            counts[nth as usize].1 += 1;
            let segment = unseen[nth as usize].segment.id;
            (index, RecordLocation { segment, offset, len: note.len })
        });
        let stays = |held: RecordLocation, new: RecordLocation| {
            held.segment > new.segment && tier.reader.holds(lenders.dataset_of(held.segment), held)
        };
        while let some @ [_, ..] = &found.by_ref().take(SLOTS_A_WRITE).collect::<Vec<_>>()[..] {
            if table.set_all(some, stays).is_err() {
                return;
            }
        }
        drop(found);
        records.clear();
    }
    if !unseen.is_empty() {
        // A segment that is still open is looked at again next time.
        let through = unseen.iter().take_while(|it| it.sealed).last().map_or(0, |it| it.segment.id);
        let unused =
            unseen.iter().zip(counts).filter(|(it, (all, used))| it.sealed && used * 2 < *all);
        let unused = unused.map(|(it, _)| it.segment.id).collect();
        let news = Reindexed { through, unused, complete: manifest.about().complete };
        let _ = tier.owner.call(Request::Reindexed { table: name, news });
    }
}

/// Each sample of the manifest with each record that holds it, under the store or a relative of it. `records` are sorted by object.
fn matches<'a>(
    (store, relative): (&str, Option<&'a Relative>),
    manifest: &'a Manifest,
    records: &'a [Candidate],
) -> impl Iterator<Item = (u64, &'a Candidate)> {
    let realm = Identity::realm(relative.map_or(store, |it| &it.name), manifest.reading());
    let objects = (0..).zip(manifest.entries()).filter_map(move |(object, entry)| {
        let key: Cow<str> =
            relative.map_or(Some(entry.key.into()), |it| Some(it.key_of(entry.key)?.into()))?;
        Some((object, Identity::new(&realm, key.as_bytes(), entry.version)))
    });
    objects.flat_map(move |(object, identity)| {
        let samples = manifest.first_sample(object)..manifest.first_sample(object + 1);
        let map = manifest.shard(object).map(|(_, map)| map);
        let wanted = identity.revised(map).note(0);
        let first = records.partition_point(|record| record.note.object < wanted.object);
        (records[first..].iter())
            .take_while(move |record| record.note.object == wanted.object)
            .filter(move |record| wanted.version == 0 || wanted.version == record.note.version)
            .map(move |record| (samples.start.saturating_add(record.note.position), record))
            .filter(move |(index, _)| *index < samples.end)
    })
}
