//! What the owner could evict, and who still wants each part of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    catalogue::Key,
    dataset_id,
    folder::{Kind, Name},
    owner::{DataFile, Owner, Victim},
};
use crate::{
    policy::eviction::{Demand, Holding, Purpose},
    source::names::folders_above,
};

/// A window that nobody pins is left behind after this time.
const WINDOW_LIFE: Duration = Duration::from_secs(60);

impl Owner {
    pub(super) fn holdings(&self) -> Vec<Holding<Victim>> {
        let (held, in_use, borrowers) =
            (self.held_files(), self.datasets_in_use(), self.borrowers());
        let (mut open_tables, mut outdated) = (BTreeMap::<u64, Vec<_>>::new(), BTreeSet::new());
        for (name, _, reindexed) in self.tables() {
            if held.contains(&name) {
                open_tables.entry(name.dataset).or_default().push(reindexed);
            }
            if reindexed.complete {
                outdated.extend(reindexed.unused.iter().map(|&id| Name::segment(name.dataset, id)));
            }
        }
        let mut last_used = BTreeMap::new();
        let holding = |(&name, file): (&Name, &DataFile)| {
            let purpose = file.segment().map(|header| header.purpose);
            let tables = open_tables.get(&name.dataset).map_or(&[][..], Vec::as_slice);
            let unused = purpose.is_some()
                && tables.iter().all(|table| table.unused.binary_search(&name.id).is_ok());
            let borrowers = borrowers.get(&name).into_iter().flatten();
            let demand = if held.contains(&name) || file.is_being_written() {
                Demand::Pinned
            } else if purpose == Some(Purpose::Window) && file.age() > WINDOW_LIFE {
                Demand::Gone
            } else if borrowers.clone().any(|it| held.contains(it) && in_use.contains(&it.dataset))
            {
                Demand::InUse
            } else if unused && outdated.contains(&name) {
                Demand::Gone
            } else if !in_use.contains(&name.dataset) {
                let used = borrowers.chain([&name]).map(|&Name { dataset, .. }| {
                    let look_up = || self.catalogue.get(Key::LastUsed(dataset)).unwrap_or(0);
                    *last_used.entry(dataset).or_insert_with(look_up)
                });
                Demand::Idle(used.max().unwrap_or(0))
            } else if !tables.is_empty() && (unused || name.kind == Kind::Table) {
                Demand::Unlisted
            } else {
                Demand::InUse
            };
            Holding { id: Victim::File(name), bytes: file.bytes, purpose, demand, born: name.id }
        };
        self.files.iter().map(holding).chain(self.bundles.holdings(Victim::Bundle)).collect()
    }

    /// For each segment, the tables of other folders that use it. Its dataset's tables are wanted with
    /// it, as they say its name.
    fn borrowers(&self) -> BTreeMap<Name, Vec<Name>> {
        let mut related = BTreeSet::new();
        for (name, header, _) in self.tables() {
            let above = folders_above(&header.name).map(|(above, _)| dataset_id(&above));
            for above in above.filter(|&above| self.files_of(above).next().is_some()) {
                related.extend([(name.dataset, above), (above, name.dataset)]);
            }
        }
        let mut borrowers = BTreeMap::<Name, Vec<Name>>::new();
        for (table, _, reindexed) in self.tables() {
            for &(_, other) in related.range((table.dataset, 0)..=(table.dataset, u64::MAX)) {
                let mut lends = false;
                // Segments come first.
                for (name, _) in self.files_of(other) {
                    let is_used = name.kind == Kind::Segment
                        && name.id <= reindexed.through
                        && reindexed.unused.binary_search(&name.id).is_err();
                    lends |= is_used;
                    if is_used || lends && name.kind == Kind::Table {
                        borrowers.entry(name).or_default().push(table);
                    }
                }
            }
        }
        borrowers
    }
}
