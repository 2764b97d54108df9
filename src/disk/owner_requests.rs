//! The owner answers its own requests, and those of all that join it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    time::{Instant, SystemTime},
};

use super::{
    bundle,
    catalogue::{Key, Reindexed},
    dataset_id,
    folder::{Kind, Name, VALUES},
    owner::{DataFile, Details, Owner},
    protocol::{
        CapacityRequest, DatasetStatus, History, Hold, LOCAL_VALUES, Reply, Request, Status, Unseen,
    },
    reader,
};
use crate::{
    format::stored::{
        bundle::is_id,
        segment,
        table::{self, RecordLocation},
    },
    policy::eviction::{self, Purpose},
    source::names::{folders_above, way_down},
    sys::unix_millis,
};

/// Tables that a dataset keeps for manifests that nobody has open.
const SPARE_TABLES: usize = 4;
/// Values set between two looks at the catalogue's size.
const VALUES_A_CHECK: u64 = 32;
const FULL: io::Result<Reply> = Ok(Reply::Full);

impl Owner {
    pub fn answer(&mut self, session: u64, request: Request) -> Reply {
        let reply = self.carry_out(session, request);
        reply.unwrap_or_else(|error| Reply::Failed(self.folder.error(&error).to_string()))
    }

    /// A process has ended, or closed the cache.
    pub fn leave(&mut self, session: u64) {
        if !self.is_deleted() {
            self.hold(session, Hold::default());
            self.reclaim(|file| file.session == Some(session));
        }
        self.holds.remove(&session);
    }

    fn carry_out(&mut self, session: u64, request: Request) -> io::Result<Reply> {
        match request {
            _ if self.is_deleted() => return Err(io::Error::other("it was deleted")),
            Request::SetCapacity(CapacityRequest { capacity, inherited }) => {
                let counts = !inherited || self.settings.capacity.is_none();
                capacity.filter(|_| counts).inspect(|&capacity| self.set_capacity(capacity));
            }
            Request::Hold(hold) => {
                // Whoever uses a dataset renews its hold every few seconds.
                let is_reading = !hold.datasets.is_empty();
                self.hold(session, hold);
                if is_reading && let Ok(disk) = self.folder.disk() {
                    self.yield_to_others(disk);
                }
            }
            Request::Attach { table, store, samples, sample_bytes } => {
                let (slot, capacity) = (table::SLOT as u64, self.capacity());
                let slots = eviction::table_slots(samples, sample_bytes, slot, capacity);
                let others = self.held_files().into_iter().filter(|it| it.kind == Kind::Table);
                let held =
                    others.filter(|&other| other != table).filter_map(|it| self.files.get(&it));
                let room = eviction::table_room(held.map(|file| file.bytes).sum(), capacity);
                return self.attach(table, store, slots.min(room / slot).max(1));
            }
            Request::Notes(_) => return Ok(Reply::Notes(None)),
            Request::Describe(..) | Request::Shared(_) => {}
            Request::Reindexed { table, news } => self.reindexed(table, news),
            Request::Grant { dataset, table, purpose, needed, previous } => {
                let needed = needed.saturating_add(segment::HEADER as u64).min(u32::MAX.into());
                let size = eviction::segment_size(previous, self.capacity(), purpose).max(needed);
                if purpose != Purpose::Value && self.is_taking_over() && !self.has_free(size) {
                    return FULL;
                }
                let Some(size) = self.make_room(needed, size, purpose) else { return FULL };
                let details = Details::Segment(segment::Header { purpose, table, records: 0 });
                return self.grant(session, dataset, size, details);
            }
            Request::Seal(name, notes) => self.seal(name, &notes)?,
            // A manifest is worth more than the samples that it displaces, up to a point.
            Request::Draft { bytes, .. } if bytes > self.capacity() / 4 => return FULL,
            Request::Draft { dataset, bytes } => {
                let Some(size) = self.make_room(bytes, bytes, Purpose::Window) else { return FULL };
                return self.grant(session, dataset, size, Details::Draft);
            }
            Request::Publish { draft, manifest } => {
                fs::rename(self.folder.file(draft), self.folder.file(manifest))?;
                let bytes = self.files.remove(&draft).map_or(0, |file| file.bytes);
                let (written, details) = (SystemTime::now(), Details::Manifest);
                self.files.insert(manifest, DataFile { bytes, written, details, session: None });
            }
            Request::GetValue(key) => return Ok(Reply::Value(self.catalogue.get(Key::Value(key)))),
            Request::SetValue(key, place) => return self.set_value(Key::Value(key), place),
            Request::Remove(mut names) => {
                let held = self.held_files();
                names.retain(|name| name.kind != Kind::Table || !held.contains(name));
                return Ok(Reply::Removed(names.into_iter().map(|name| self.remove(name)).sum()));
            }
            Request::History => return Ok(self.history()),
            Request::Status => return Ok(Reply::Status(self.status())),
            Request::Reserve { id, bytes, written } if is_id(&id) && bytes <= bundle::LARGEST => {
                return self.reserve(&id, bytes, written).map(Reply::Room);
            }
            Request::Reserve { .. } => return Err(io::ErrorKind::InvalidInput.into()),
        }
        Ok(Reply::Done)
    }

    fn hold(&mut self, session: u64, hold: Hold) {
        let before = self.datasets_in_use();
        self.holds.insert(session, (hold, Instant::now()));
        // The start is noted too, in case that the end is a kill.
        for &dataset in before.symmetric_difference(&self.datasets_in_use()) {
            if self.files_of(dataset).next().is_some() || !before.contains(&dataset) {
                let _ = self.catalogue.put(Key::LastUsed(dataset), unix_millis());
            }
        }
    }

    /// Makes a segment or a draft for a session to write.
    fn grant(&mut self, to: u64, dataset: u64, size: u64, details: Details) -> io::Result<Reply> {
        let kind = if matches!(details, Details::Draft) { Kind::Draft } else { Kind::Segment };
        let name = Name { dataset, kind, id: self.number() };
        self.create(name, size, details)?.session = Some(to);
        Ok(Reply::Granted { name, size })
    }

    fn attach(&mut self, name: Name, store: String, slots: u64) -> io::Result<Reply> {
        let on_disk =
            File::open(self.folder.file(name)).ok().and_then(|it| super::table::header(&it));
        let above = folders_above(&store).map(|(above, _)| dataset_id(&above));
        let below = self.tables().filter(|(_, it, _)| way_down(&store, &it.name).is_some());
        let datasets: BTreeSet<u64> =
            above.chain(below.map(|(table, ..)| table.dataset)).chain([name.dataset]).collect();
        let holders = self.holds().filter(|hold| hold.files.contains(&name)).count();
        // A table that was cut to a smaller cache is made anew, unless others have it open.
        let (id, through) = match self.files.get(&name).map(|file| &file.details) {
            Some(Details::Table(header, reindexed))
                if on_disk.as_ref() == Some(header)
                    && (header.slots * 2 > slots || holders > 1) =>
            {
                (header.id, reindexed.through)
            }
            _ => match self.create_table(name, store, slots)? {
                Some(id) => (id, 0),
                None => return FULL,
            },
        };
        let files = datasets.into_iter().flat_map(|dataset| self.files_of(dataset));
        let unseen = files.filter_map(|(segment, file)| {
            let header = file.segment().filter(|it| it.table != id && segment.id > through)?;
            // Another folder's window could not be pinned, and is soon recycled.
            (segment.dataset == name.dataset || header.purpose != Purpose::Window).then_some(())?;
            Some(Unseen { segment, sealed: header.records > 0, foreign: true })
        });
        let mut unseen: Vec<Unseen> = unseen.collect();
        unseen.sort_unstable_by_key(|it| it.segment.id);
        Ok(Reply::Attached(unseen))
    }

    /// Returns its number, if there is room for it.
    fn create_table(&mut self, name: Name, store: String, slots: u64) -> io::Result<Option<u64>> {
        self.remove(name);
        let held = self.held_files();
        let spare = self.files_of(name.dataset).map(|(name, file)| (file.written, name));
        let spare = spare.filter(|(_, name)| name.kind == Kind::Table && !held.contains(name));
        for (_, old) in BTreeSet::from_iter(spare).into_iter().rev().skip(SPARE_TABLES - 1) {
            self.remove(old);
        }
        let len = table::HEADER as u64 + slots * table::SLOT as u64;
        let Some(_) = self.make_room(len, len, Purpose::Window) else { return Ok(None) };
        let id = self.number();
        let header = table::Header::new(id, slots, &store);
        self.create(name, len, Details::Table(header, Reindexed::default())).map(|_| Some(id))
    }

    fn reindexed(&mut self, name: Name, news: Reindexed) {
        let present: BTreeSet<u64> = self.files.keys().map(|name| name.id).collect();
        let details = self.files.get_mut(&name).map(|file| &mut file.details);
        let Some(Details::Table(header, reindexed)) = details else { return };
        let unused: BTreeSet<u64> = reindexed.unused.iter().chain(&news.unused).copied().collect();
        let unused = unused.intersection(&present).copied().collect();
        *reindexed = Reindexed { through: reindexed.through.max(news.through), unused, ..news };
        let _ = self.catalogue.put(Key::Table(header.id), &*reindexed);
    }

    fn set_value(&mut self, key: Key, place: Option<RecordLocation>) -> io::Result<Reply> {
        let is_full = place.is_some()
            && self.values_set.is_multiple_of(VALUES_A_CHECK)
            && self.make_room(0, 0, Purpose::Value).is_none();
        let replaces = self.catalogue.get::<RecordLocation>(key).is_some();
        if let Some(place) = place.filter(|_| !is_full) {
            self.values_set += 1;
            self.catalogue.put(key, place)?;
        } else if replaces {
            self.catalogue.remove(key)?;
        }
        // A new value that a crash loses is a miss, but an old one that came back would be wrong.
        if replaces {
            self.catalogue.flush()?;
        }
        Ok(if is_full { Reply::Full } else { Reply::Done })
    }

    fn status(&mut self) -> Status {
        self.catalogue.measure();
        self.bundles.rescan();
        let (in_use, mut datasets) = (self.datasets_in_use(), BTreeMap::new());
        for (&name, file) in &self.files {
            let id = name.dataset;
            let dataset = datasets.entry(id).or_insert_with(|| DatasetStatus {
                name: if id == VALUES { LOCAL_VALUES.into() } else { format!("{id:016x}") },
                samples: 0,
                bytes: 0,
                in_use: in_use.contains(&id),
                last_used: None,
                evicted_bytes: None,
            });
            dataset.bytes += file.bytes;
            match &file.details {
                Details::Table(header, _) => dataset.name.clone_from(&header.name),
                Details::Segment(segment::Header { records: 0, .. }) => {
                    let file = File::open(self.folder.file(name));
                    dataset.samples += file.map_or(0, |file| reader::records(&file).count() as u64);
                }
                Details::Segment(header) => dataset.samples += u64::from(header.records),
                Details::Manifest | Details::Draft => {}
            }
        }
        let mut datasets: Vec<_> = datasets.into_values().collect();
        datasets.sort_by(|a, b| a.name.cmp(&b.name));
        Status {
            path: self.folder.path().to_owned(),
            engine: self.folder.engine(),
            owner: std::process::id(),
            bytes: self.on_disk(),
            capacity: self.capacity(),
            datasets,
            bundles: self.bundles.status(),
            evicted_bytes: None,
        }
    }

    fn history(&self) -> Reply {
        let (in_use, catalogue) = (self.datasets_in_use(), &self.catalogue);
        let evicted = |of| catalogue.get(Key::Evicted(of)).unwrap_or(0);
        let history = |id| {
            let last_used =
                in_use.contains(&id).then(unix_millis).or(catalogue.get(Key::LastUsed(id)));
            (id, History { last_used, evicted_bytes: evicted(Some(id)) })
        };
        let datasets: BTreeSet<u64> = self.files.keys().map(|name| name.dataset).collect();
        Reply::History(evicted(None), datasets.into_iter().map(history).collect())
    }
}
