//! Makes the map of each shard, many at a time.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use bytes::Bytes;

use super::{
    Resolver, columns, earlier,
    job::{IndexJob, Shares},
    side_files::SideFileFinder,
};
use crate::{
    Error, ErrorKind, Format, Result,
    disk::Intake,
    format::{
        folder::{Intent, names},
        shard::{self, Column, Hint, Reading, ShardIndex},
        stored::{
            manifest::{About, Entry, Manifest},
            manifest_builder::ManifestBuilder,
            segment::Identity,
            shard_map::{self, ShardMap},
        },
    },
    message::words,
    policy::indexing::deal,
    read::ShardReader,
    store::URGENT,
    sys::{Lock, Task, block_on, cores},
};

/// Shards at a time: the most where only their ends are read. Where each is read through and holds
/// 16 to 32 MiB, it is one for each core within these bounds.
const AT_A_TIME: (usize, usize) = (8, 32);
/// What those have in flight together, unless that leaves each too few. More only costs fresh memory.
const REQUESTS: usize = 64;
/// If so many token files of a folder have no header, the others are taken to have none.
const PROBES: usize = 6;
/// Shards that differ in their columns in more ways are not compared any further.
const MAX_SCHEMAS: usize = 64;

/// The read of a manifest's [excerpt](About::excerpt).
pub(super) type Excerpt = Task<Result<(String, u64)>>;

pub(super) struct Mapper {
    pub resolver: Resolver,
    pub shards: Manifest,
    pub reading: Reading,
    pub finder: SideFileFinder,
    pub abandoned: Arc<AtomicBool>,
    pub mapped: Mutex<Mapped>,
}

/// What the threads have found so far.
#[derive(Default)]
pub(super) struct Mapped {
    /// By their objects' numbers.
    maps: BTreeMap<u64, Vec<u8>>,
    /// The columns that were met, by their digest.
    schemas: HashMap<u64, Vec<Column>>,
    /// A token file had a header or a description.
    is_described: bool,
    failure: Option<Error>,
}

impl Mapper {
    /// This blocks.
    pub fn manifest(
        self,
        mut about: About,
        excerpt: Option<Excerpt>,
        earlier: &[Manifest],
    ) -> Result<Manifest> {
        let SideFileFinder { store, objects, .. } = &self.finder;
        let tier = self.resolver.context.tier.as_ref().ok();
        let mut new: Vec<u64> = (0..self.shards.objects()).collect();
        self.take_maps(earlier, vec![&mut new]);
        let intake = tier.map(|tier| tier.intake(store.name()));
        // The maps of token files are quickly made, and cannot be handed on.
        let is_shared =
            |job: &&Arc<IndexJob>| job.ranks > 1 && self.reading.format != Format::Tokens;
        if let Some(job) = self.resolver.job.as_ref().filter(is_shared).filter(|_| !new.is_empty())
        {
            new = self.map_share(job, &about, new, intake.as_ref())?;
        }
        let probes = if self.reading.format == Format::Tokens { self.probes() } else { Vec::new() };
        self.map_all(&probes, false, intake.as_ref());
        new.retain(|object| !probes.contains(object));
        let are_bare = !probes.is_empty() && !self.mapped.locked().is_described;
        self.map_all(&new, are_bare, intake.as_ref());
        drop(intake);

        let maps = std::mem::take(&mut self.mapped.locked().maps);
        let shards: Vec<_> = maps
            .into_iter()
            .filter_map(|(object, map)| Some((self.shards.entry(object)?, map)))
            .collect();
        let recognised = about.recognised.get_or_insert_default();
        recognised.warnings.extend(unended(&shards));
        let is_whole = shards.len() as u64 == self.shards.objects();
        let excerpt = excerpt.filter(|_| is_whole).map(|read| block_on(read.join())?).transpose();
        let mut verdict = match self.mapped.locked().failure.take() {
            _ if is_whole => excerpt.clone().map(drop),
            failure => {
                Err(failure.unwrap_or_else(|| Error::new(ErrorKind::Io, "indexing was given up")))
            }
        };
        // Shards that were named are meant as they are.
        if verdict.is_ok() && objects.listing.is_some() {
            match self.difference(&shards)? {
                Some(_) if self.resolver.wanted.purpose == Intent::Warming => {
                    recognised.lenient = true
                }
                Some(what) => verdict = Err(Error::invalid(format_args!("{} {what}", about.root))),
                None => {}
            }
        }
        recognised.basis = recognised.basis.filter(|_| verdict.is_ok());
        about.excerpt = excerpt.unwrap_or_default();
        let passed_over = objects.selected.objects() - self.shards.objects();
        let manifest = ManifestBuilder::of_shards(shards, about, &self.reading, passed_over)?;
        // The next try begins where this one ended.
        if let Some(tier) = tier.filter(|_| verdict.is_err() && manifest.objects() > 0) {
            tier.save_manifest(store.name(), crate::format::short(&self.realm()), &manifest, false);
        }
        verdict.map(|()| manifest)
    }

    /// Takes those of the objects that `manifests` have maps for off their lists.
    fn take_maps(&self, manifests: &[Manifest], lists: Vec<&mut Vec<u64>>) {
        let known = earlier::maps(manifests, &self.reading);
        let is_new = |&object: &u64| {
            let map = self.shards.entry(object).and_then(|it| known.get(&earlier::as_cached(it)));
            map.map(|map| self.add(object, map.to_vec())).is_none()
        };
        lists.into_iter().for_each(|objects| objects.retain(is_new));
    }

    /// Maps this rank's share of the `new` objects, and takes the other ranks' maps. Returns the objects
    /// that are left.
    fn map_share(
        &self,
        job: &Arc<IndexJob>,
        about: &About,
        new: Vec<u64>,
        intake: Option<&Intake<'_>>,
    ) -> Result<Vec<u64>> {
        job.has_listed.notify_one();
        let sizes: Vec<u64> = self.shards.entries().map(|it| it.size.unwrap_or(0)).collect();
        let (ranks, mut shares) = (deal(&sizes, job.ranks), Shares::new());
        new.into_iter().for_each(|it| shares.entry(ranks[it as usize]).or_default().push(it));
        self.map_all(&shares.remove(&job.rank).unwrap_or_default(), false, intake);
        let own = (self.mapped.locked().maps.iter())
            .filter(|&(&object, _)| ranks[object as usize] == job.rank)
            .filter_map(|(&object, map)| Some((self.shards.entry(object)?, map.clone())))
            .collect();
        job.publish(ManifestBuilder::of_shards(own, about.clone(), &self.reading, 0)?)?;
        let take = |theirs: Manifest, lists: Vec<&mut Vec<u64>>| {
            self.take_maps(
                Some(theirs).filter(|it| it.about().root == about.root).as_slice(),
                lists,
            );
        };
        if let Err(error) = job.collect(&mut shares, take, &self.abandoned) {
            self.fail(error);
        }
        Ok(shares.into_values().flatten().collect())
    }

    fn fail(&self, error: Error) {
        self.mapped.locked().failure.get_or_insert(error);
        self.abandoned.store(true, Ordering::Relaxed);
    }

    /// The token files to look into: the smallest, which may be a pointer, the largest, the last, and the first
    /// of each series.
    fn probes(&self) -> Vec<u64> {
        let files = || (0..).zip(self.shards.entries()).filter(|(_, entry)| entry.size != Some(0));
        let (mut shapes, mut seen) = (HashSet::new(), HashSet::new());
        let firsts = files().filter(|(_, entry)| shapes.insert(names::shape(entry.key)));
        let smallest = files().min_by_key(|(_, entry)| entry.size);
        let largest = files().max_by_key(|(_, entry)| entry.size);
        let all =
            smallest.into_iter().chain(largest).chain(files().last()).chain(firsts).chain(files());
        all.map(|(object, _)| object).filter(|&object| seen.insert(object)).take(PROBES).collect()
    }

    fn realm(&self) -> blake3::Hash {
        Identity::realm(self.finder.store.name(), Some(&self.reading))
    }

    fn add(&self, object: u64, map: Vec<u8>) {
        let maps = &mut self.mapped.locked().maps;
        maps.insert(object, map);
        self.resolver.indexed.iter().for_each(|indexed| indexed(maps.len() as u64));
    }

    fn threads(&self) -> usize {
        let streams = self.reading.format.is_sequential() || self.reading.format == Format::Mds;
        if streams { cores().clamp(AT_A_TIME.0, AT_A_TIME.1) } else { AT_A_TIME.1 }
    }

    fn map_all(&self, objects: &[u64], are_bare: bool, intake: Option<&Intake<'_>>) {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(&object) = objects.get(next.fetch_add(1, Ordering::Relaxed))
                && let Some(entry) = self.shards.entry(object)
                && !self.abandoned.load(Ordering::Relaxed)
            {
                match self.index(entry, are_bare, intake) {
                    Ok(index) => self.add(object, shard_map::encode(&index)),
                    Err(error) => self.fail(error),
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..objects.len().min(self.threads()) {
                // With fewer threads it only takes longer.
                let _ = std::thread::Builder::new()
                    .name("tailcut-index".into())
                    .spawn_scoped(scope, work);
            }
            work();
        });
    }

    fn index(
        &self,
        entry: Entry<'_>,
        is_bare: bool,
        intake: Option<&Intake<'_>>,
    ) -> Result<ShardIndex> {
        let (store, format) = (&self.finder.store, self.reading.format);
        // Only a format that is a plain run of records can have none in no bytes.
        if entry.size == Some(0) && !format.is_sequential() && format != Format::Tokens {
            let error =
                Error::corrupt("is cut short at byte 0; copy or write it again, or remove it");
            return Err(store.about(entry.key, &error));
        }
        let remote = |entry: &Entry<'_>| {
            let mut shard = ShardReader::new(store, entry, URGENT, &self.abandoned);
            let at_a_time = self.threads().min(self.shards.objects() as usize);
            shard.read_ahead = (REQUESTS / at_a_time).clamp(shard.read_ahead / 2, shard.read_ahead);
            shard
        };
        let (hash, description) = match format {
            Format::Mds => (self.finder.hash(entry.key)?, None),
            Format::Tokens => (None, self.finder.description(entry.key, !is_bare)?),
            _ => (None, None),
        };
        let description = description.as_ref().map(|object| remote(&object.into()));
        let path = entry.key.split('?').next().unwrap_or(entry.key);
        let hint =
            match (&hash, &description, &*names::stem_and_ending(path).1.to_ascii_lowercase()) {
                (Some(hash), ..) => Hint::Hash(hash),
                (_, Some(metadata), "ds") => Hint::Datatrove(metadata),
                (_, Some(index), _) => Hint::Megatron(index),
                (.., "tsv" | "tab") => Hint::Tabs,
                _ if is_bare => Hint::Bare,
                _ => Hint::Nothing,
            };
        let (shard, identity) =
            (remote(&entry), Identity::new(&self.realm(), entry.key.as_bytes(), entry.version));
        let index = shard.parse(|| {
            let mut rows = intake.map(Intake::begin);
            let mut keep = |position, payload: Bytes| {
                let identity = Identity { position, ..identity };
                rows.iter_mut().for_each(|rows| rows.put(&identity, &payload));
            };
            let index = shard::index_shard(&self.reading, &shard, hint, &mut keep)
                .map_err(|error| shard::explained(error, path))?;
            rows.into_iter().filter(|_| !index.revised).for_each(|rows| rows.commit());
            Ok(index)
        })?;
        let Mapped { is_described, schemas, .. } = &mut *self.mapped.locked();
        *is_described |= index.revised || description.is_some();
        if let Some(columns) = index.columns.as_ref().filter(|_| schemas.len() < MAX_SCHEMAS) {
            schemas.entry(shard_map::digest(columns)).or_insert_with(|| columns.clone());
        }
        Ok(index)
    }

    /// How the shards that have rows differ in their columns, if they do.
    fn difference(&self, shards: &[(Entry<'_>, Vec<u8>)]) -> Result<Option<String>> {
        let (mut digests, mut kinds) = (HashSet::new(), Vec::new());
        for (entry, map) in shards {
            let Some(map) = ShardMap::parse(map).filter(|map| map.rows > 0) else { continue };
            let own = shard::columns_in(self.reading.format, map.detail);
            if let Some(digest) = own.as_deref().map(shard_map::digest).or(map.columns())
                && digests.len() < MAX_SCHEMAS
                && digests.insert(digest)
            {
                let met = || self.mapped.locked().schemas.get(&digest).cloned();
                kinds.push((*entry, own.or_else(met)));
            }
        }
        if kinds.len() < 2 {
            return Ok(None);
        }
        let mut described = Vec::new();
        for (entry, columns) in kinds {
            // A map that an earlier opening made has only the digest.
            let read_again = || Ok(self.index(entry, false, None)?.columns.unwrap_or_default());
            described.push((entry.key, columns.map_or_else(read_again, Ok::<_, Error>)?));
        }
        Ok(columns::difference(&described, &self.reading.partitions))
    }
}

/// The warning about archives that just stop.
fn unended(shards: &[(Entry<'_>, Vec<u8>)]) -> Option<String> {
    let is_unended = |map: &[u8]| ShardMap::parse(map).is_some_and(|map| map.is_unended());
    let keys: Vec<&str> =
        shards.iter().filter(|(_, map)| is_unended(map)).map(|(it, _)| it.key).collect();
    (!keys.is_empty()).then(|| {
        format!(
            "has {} without an end mark ({}): its writer was never closed or it was cut short, so \
             samples may be missing",
            words::count(keys.len() as u64, "archive"),
            words::some_of(keys, 3)
        )
    })
}
