//! The process that owns a cache folder answers its own requests and those of all that join it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::{
    bundle,
    catalogue::Reindexed,
    folder::{Folder, Kind, Name, VALUES},
    protocol::{DatasetStatus, Hold, Reply, Request, Status, Unseen},
    reader,
    space::{Content, Held, Space, Wanted, unix_millis},
};
use crate::{
    format::stored::{
        bundle::is_id,
        segment,
        table::{self, RecordLocation},
    },
    policy::eviction::{self, Purpose},
};

/// A hold that has not been renewed for this long is a stopped process's.
const LEASE: Duration = Duration::from_secs(60);
/// Tables that a dataset keeps for manifests that nobody has open.
const SPARE_TABLES: usize = 4;
/// Values set between two looks at the catalogue's size.
const VALUES_A_CHECK: u64 = 32;

#[derive(Default)]
struct Session {
    hold: Option<(Hold, Instant)>,
    /// Files that it was granted and has not finished.
    writing: BTreeSet<Name>,
}

pub(super) struct Owner {
    space: Space,
    sessions: BTreeMap<u64, Session>,
    values_set: u64,
    /// Last, so that the engine has closed by the time that another process can take over.
    lock: File,
}

impl Owner {
    pub fn new(folder: Arc<Folder>, lock: File) -> io::Result<Self> {
        Ok(Self { space: Space::open(folder)?, sessions: BTreeMap::new(), values_set: 0, lock })
    }

    /// Whether the folder was deleted. One made anew under its name has another owner.
    pub fn is_deposed(&self) -> bool {
        !self.lock.metadata().is_ok_and(|lock| lock.nlink() > 0)
    }

    pub fn answer(&mut self, session: u64, request: Request) -> Reply {
        let reply = if self.is_deposed() {
            Err(io::Error::other("it was deleted"))
        } else {
            self.carry_out(session, request)
        };
        reply.unwrap_or_else(|error| Reply::Failed(self.space.folder.error(&error).to_string()))
    }

    /// A process has ended, or closed the cache.
    pub fn leave(&mut self, session: u64) {
        if !self.is_deposed() {
            self.hold(session, Hold::default());
            let writing =
                self.sessions.get_mut(&session).map(|session| std::mem::take(&mut session.writing));
            writing.into_iter().flatten().for_each(|name| self.space.reclaim_one(name));
        }
        self.sessions.remove(&session);
    }

    fn carry_out(&mut self, session: u64, request: Request) -> io::Result<Reply> {
        match request {
            Request::SetCapacity(capacity_request) => {
                if let Some(capacity) = capacity_request
                    .capacity
                    .filter(|_| !capacity_request.inherited || !self.space.has_capacity())
                {
                    self.space.set_capacity(capacity, &self.wanted());
                }
            }
            Request::Hold(hold) => {
                // Whoever uses a dataset renews its hold every few seconds.
                let is_reading = !hold.datasets.is_empty();
                self.hold(session, hold);
                if let (true, Ok(disk)) = (is_reading, self.space.folder.disk()) {
                    self.space.yield_to_others(disk, &self.wanted());
                }
            }
            Request::Attach { table, store, samples, sample_bytes } => {
                return self.attach(table, store, samples, sample_bytes);
            }
            Request::Notes(_) => return Ok(Reply::Notes(None)),
            Request::Describe(..) => {}
            Request::Reindexed { table, news } => self.reindexed(table, news),
            Request::Grant { dataset, table, purpose, needed, previous } => {
                let needed = needed.saturating_add(segment::HEADER as u64).min(u32::MAX.into());
                let preferred =
                    eviction::segment_size(previous, self.space.capacity(), purpose).max(needed);
                let Some(size) = self.space.make_room(needed, preferred, purpose, &self.wanted())
                else {
                    return Ok(Reply::Full);
                };
                let content = Content::Segment(segment::Header { purpose, table, records: 0 });
                return self.grant(session, dataset, Kind::Segment, size, content);
            }
            Request::Seal(name, notes) => {
                self.sessions.entry(session).or_default().writing.remove(&name);
                self.space.seal(name, &notes)?;
            }
            Request::Draft { dataset, bytes } => {
                // A manifest is worth more than the samples that it displaces, up to a point.
                if bytes > self.space.capacity() / 4
                    || self.space.make_room(bytes, bytes, Purpose::Window, &self.wanted()).is_none()
                {
                    return Ok(Reply::Full);
                }
                return self.grant(session, dataset, Kind::Draft, bytes, Content::Draft);
            }
            Request::Publish { draft, manifest } => {
                self.sessions.entry(session).or_default().writing.remove(&draft);
                fs::rename(self.space.folder.file(draft), self.space.folder.file(manifest))?;
                let bytes = self.space.files.remove(&draft).map_or(0, |held| held.bytes);
                self.space.files.insert(
                    manifest,
                    Held { bytes, written: SystemTime::now(), content: Content::Manifest },
                );
            }
            Request::Shared(dataset) => {
                let own = self
                    .sessions
                    .get(&session)
                    .and_then(|session| Some(session.hold.as_ref()?.0.process));
                let shared = self
                    .holds()
                    .any(|hold| Some(hold.process) != own && hold.datasets.contains(&dataset));
                return Ok(Reply::Yes(shared));
            }
            Request::GetValue(object) => {
                return Ok(Reply::Value(self.space.catalogue.value(object)));
            }
            Request::SetValue(object, place) => return self.set_value(object, place),
            Request::Remove(mut names) => {
                let wanted = self.wanted();
                names.retain(|name| name.kind != Kind::Table || !wanted.files.contains(name));
                return Ok(Reply::Removed(
                    names.into_iter().map(|name| self.space.remove(name)).sum(),
                ));
            }
            Request::Status => return Ok(Reply::Status(self.status())),
            Request::Reserve { id, bytes, written } => {
                if !is_id(&id) || bytes > bundle::LARGEST {
                    return Err(io::ErrorKind::InvalidInput.into());
                }
                return self.space.reserve(&id, bytes, written, &self.wanted()).map(Reply::Room);
            }
        }
        Ok(Reply::Done)
    }

    fn holds(&self) -> impl Iterator<Item = &Hold> {
        let holds = self.sessions.values().filter_map(|session| session.hold.as_ref());
        holds.filter(|(_, renewed)| renewed.elapsed() < LEASE).map(|(hold, _)| hold)
    }

    fn wanted(&self) -> Wanted {
        Wanted {
            files: self.holds().flat_map(|hold| hold.files.iter().copied()).collect(),
            datasets: self.holds().flat_map(|hold| hold.datasets.iter().copied()).collect(),
        }
    }

    fn hold(&mut self, session: u64, hold: Hold) {
        let before = self.wanted().datasets;
        self.sessions.entry(session).or_default().hold = Some((hold, Instant::now()));
        // The start is noted too, in case that the end is a kill.
        for &dataset in before.symmetric_difference(&self.wanted().datasets) {
            let held = self.space.files.keys().any(|name| name.dataset == dataset);
            if held || !before.contains(&dataset) {
                self.space.catalogue.set_last_used(dataset, Some(unix_millis()));
            }
        }
    }

    fn grant(
        &mut self,
        session: u64,
        dataset: u64,
        kind: Kind,
        size: u64,
        content: Content,
    ) -> io::Result<Reply> {
        let name = Name { dataset, kind, id: self.space.number() };
        self.space.create(name, size, content)?;
        self.sessions.entry(session).or_default().writing.insert(name);
        Ok(Reply::Granted { name, size })
    }

    fn attach(
        &mut self,
        name: Name,
        store: String,
        samples: u64,
        sample_bytes: u64,
    ) -> io::Result<Reply> {
        let slots =
            eviction::table_slots(samples, sample_bytes, table::SLOT as u64, self.space.capacity());
        let wanted = self.wanted();
        let on_disk = File::open(self.space.folder.file(name))
            .ok()
            .and_then(|file| super::table::header(&file));
        let holders = self.holds().filter(|hold| hold.files.contains(&name)).count();
        // A table that was cut to a smaller cache is made anew, unless others have it open.
        let usable = matches!(self.space.files.get(&name), Some(Held { content: Content::Table(header, _), .. })
            if on_disk.as_ref() == Some(header) && (header.slots * 2 > slots || holders > 1));
        if !usable {
            self.space.remove(name);
            let mut spare: Vec<_> = self
                .files_of(name.dataset)
                .filter(|(n, _)| n.kind == Kind::Table && !wanted.files.contains(n))
                .map(|(&n, held)| (held.written, n))
                .collect();
            spare.sort_unstable();
            for (_, old) in spare.into_iter().rev().skip(SPARE_TABLES - 1) {
                self.space.remove(old);
            }
            let len = table::HEADER as u64 + slots * table::SLOT as u64;
            if self.space.make_room(len, len, Purpose::Window, &wanted).is_none() {
                return Ok(Reply::Full);
            }
            let header = table::Header { id: self.space.number(), slots, name: store };
            let header = table::Header::decode(&header.encode()).unwrap_or(header);
            self.space.create(name, len, Content::Table(header, Reindexed::default()))?;
        }
        let Some(Held { content: Content::Table(table, reindexed), .. }) =
            self.space.files.get(&name)
        else {
            return Ok(Reply::Full);
        };
        let unseen = self.files_of(name.dataset).filter_map(|(&segment, held)| {
            let Content::Segment(header) = &held.content else { return None };
            let foreign = header.table != table.id && segment.id > reindexed.through;
            foreign.then_some(Unseen { segment, sealed: header.records > 0, foreign })
        });
        Ok(Reply::Attached(unseen.collect()))
    }

    fn reindexed(&mut self, name: Name, news: Reindexed) {
        let present: BTreeSet<u64> = self.files_of(name.dataset).map(|(name, _)| name.id).collect();
        if let Some(Held { content: Content::Table(header, reindexed), .. }) =
            self.space.files.get_mut(&name)
        {
            let unused: BTreeSet<u64> =
                reindexed.unused.iter().chain(&news.unused).copied().collect();
            let unused = unused.intersection(&present).copied().collect();
            *reindexed = Reindexed { through: reindexed.through.max(news.through), unused, ..news };
            self.space.catalogue.set_reindexed(header.id, Some(reindexed));
        }
    }

    fn set_value(
        &mut self,
        object: [u8; 16],
        mut place: Option<RecordLocation>,
    ) -> io::Result<Reply> {
        let mut reply = Reply::Done;
        if place.is_some() {
            let check = self.values_set.is_multiple_of(VALUES_A_CHECK);
            if check && self.space.make_room(0, 0, Purpose::Value, &self.wanted()).is_none() {
                (place, reply) = (None, Reply::Full);
            } else {
                self.values_set += 1;
            }
        }
        let replaces = self.space.catalogue.value(object).is_some();
        if replaces || place.is_some() {
            self.space.catalogue.set_value(object, place.as_ref())?;
        }
        // A new value that a crash loses is a miss, but an old one that came back would be wrong.
        if replaces {
            self.space.catalogue.flush()?;
        }
        Ok(reply)
    }

    fn files_of(&self, dataset: u64) -> impl Iterator<Item = (&Name, &Held)> {
        self.space
            .files
            .range(Name::segment(dataset, 0)..)
            .take_while(move |(name, _)| name.dataset == dataset)
    }

    fn status(&mut self) -> Status {
        self.space.catalogue.measure();
        self.space.bundles.take_stock();
        let wanted = self.wanted();
        let mut datasets = BTreeMap::new();
        for (&name, held) in &self.space.files {
            let dataset = datasets.entry(name.dataset).or_insert_with(|| DatasetStatus {
                name: if name.dataset == VALUES {
                    "local values".into()
                } else {
                    format!("{:016x}", name.dataset)
                },
                samples: 0,
                bytes: 0,
                in_use: wanted.datasets.contains(&name.dataset),
            });
            dataset.bytes += held.bytes;
            match &held.content {
                Content::Table(header, _) => dataset.name.clone_from(&header.name),
                Content::Segment(segment::Header { records: 0, .. }) => {
                    dataset.samples += File::open(self.space.folder.file(name))
                        .map_or(0, |file| reader::records(&file).count() as u64);
                }
                Content::Segment(header) => dataset.samples += u64::from(header.records),
                Content::Manifest | Content::Draft => {}
            }
        }
        let mut datasets: Vec<_> = datasets.into_values().collect();
        datasets.sort_by(|a, b| a.name.cmp(&b.name));
        Status {
            path: self.space.folder.path().to_owned(),
            engine: self.space.folder.engine(),
            owner: std::process::id(),
            bytes: self.space.on_disk(),
            capacity: self.space.capacity(),
            datasets,
            bundles: self.space.bundles.status(),
        }
    }
}
