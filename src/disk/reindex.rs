//! Enters in a table the records that were written under other tables, so that unchanged samples
//! stay cached when a dataset is listed again or opened with other keys.

use std::fs::File;

use super::{
    DiskTier,
    catalogue::Reindexed,
    folder::Name,
    protocol::{Request, Unseen},
    reader,
    table::Table,
};
use crate::format::stored::{
    manifest::Manifest,
    segment::{HEADER, Identity, Note},
    table::RecordLocation,
};

/// Records matched against the manifest in one pass over it, at 40 bytes each.
const RECORDS_A_PASS: usize = 1 << 20;

struct Record {
    note: Note,
    offset: u32,
    /// Its place in the list of unseen segments.
    segment: u32,
}

pub(super) fn reindex(
    tier: &DiskTier,
    name: Name,
    table: &Table,
    store: &str,
    manifest: &Manifest,
    unseen: &[Unseen],
) {
    let unseen: Vec<_> = unseen.iter().filter(|segment| segment.foreign).collect();
    let realm = Identity::realm(store, manifest.reading());
    // For each segment, how many records it has and how many of them the manifest uses.
    let mut counts = vec![(0usize, 0usize); unseen.len()];
    let mut records = Vec::new();
    for (nth, segment) in unseen.iter().enumerate() {
        if let Ok(file) = File::open(tier.folder.file(segment.segment)) {
            let notes = reader::notes(&file);
            counts[nth].0 = notes.len();
            records.extend(notes.into_iter().scan(HEADER as u64, |next, note| {
                let offset = u32::try_from(std::mem::replace(next, *next + note.span())).ok()?;
                Some(Record { note, offset, segment: nth as u32 })
            }));
        }
        if records.len() >= RECORDS_A_PASS || (nth + 1 == unseen.len() && !records.is_empty()) {
            records
                .sort_unstable_by_key(|record| (record.note.object, record.segment, record.offset));
            for (index, record) in matches(&realm, manifest, &records) {
                let nth = record.segment as usize;
                let place = RecordLocation {
                    segment: unseen[nth].segment.id,
                    offset: record.offset,
                    len: record.note.len,
                };
                let newer = |held: RecordLocation| {
                    held.segment > place.segment && tier.reader.holds(name.dataset, held)
                };
                counts[nth].1 += 1;
                if !table.get(index).is_some_and(|slot| newer(slot.place))
                    && table.set(index, place).is_err()
                {
                    return;
                }
            }
            records.clear();
        }
    }
    if !unseen.is_empty() {
        let news = Reindexed {
            // A segment that is still open is looked at again next time.
            through: unseen
                .iter()
                .take_while(|segment| segment.sealed)
                .last()
                .map_or(0, |segment| segment.segment.id),
            unused: (unseen.iter().zip(&counts))
                .filter(|(s, (all, used))| s.sealed && used * 2 < *all)
                .map(|(s, _)| s.segment.id)
                .collect(),
            complete: manifest.about().complete,
        };
        let _ = tier.owner.call(Request::Reindexed { table: name, news });
    }
}

/// Each sample of the manifest with each record that holds it. `records` are sorted by object.
fn matches<'a>(
    realm: &'a blake3::Hash,
    manifest: &'a Manifest,
    records: &'a [Record],
) -> impl Iterator<Item = (u64, &'a Record)> {
    (0..manifest.objects()).filter_map(|object| Some((object, manifest.entry(object)?))).flat_map(
        move |(object, entry)| {
            let samples = manifest.first_sample(object)..manifest.first_sample(object + 1);
            let map = manifest.shard(object).map(|(_, map)| map);
            let wanted =
                Identity::new(realm, entry.key.as_bytes(), entry.version).revised(map).note(0);
            let first = records.partition_point(|record| record.note.object < wanted.object);
            let same_object = records[first..]
                .iter()
                .take_while(move |record| record.note.object == wanted.object);
            same_object
                .filter(move |record| wanted.version == 0 || wanted.version == record.note.version)
                .filter_map(move |record| {
                    Some((
                        samples
                            .start
                            .checked_add(record.note.position)
                            .filter(|index| samples.contains(index))?,
                        record,
                    ))
                })
        },
    )
}
