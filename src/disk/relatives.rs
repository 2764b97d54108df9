//! The datasets in folders above and below another's. An object is cached once, under whichever
//! of them was opened first, and the others' tables point into that one's segments.

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    sync::OnceLock,
    time::{Duration, Instant},
};

use super::{
    DiskTier, KnownDatasets, dataset_id,
    folder::{Kind, Name},
    protocol::Unseen,
    reader, table,
};
use crate::{
    Result,
    format::{
        shard::Reading,
        stored::{manifest::Manifest, segment::Identity},
    },
    source::names::{folders_above, way_down},
    sys::Lock,
};

/// The folder is looked at no more often for datasets that are opened in a row, as a mixture's are.
const FRESH_FOR: Duration = Duration::from_secs(1);
const MAX_CHAIN: usize = 16;

#[derive(Debug, Clone)]
pub(crate) struct Relative {
    pub(super) dataset: u64,
    pub name: String,
    /// From the upper of the two down to the lower.
    way: String,
    pub is_above: bool,
}

impl Relative {
    /// Its key of an object that is known here by `key`, if that lies in it.
    pub fn key_of(&self, key: &str) -> Option<String> {
        match self.is_above {
            true => Some(format!("{}{key}", self.way)),
            false => key.strip_prefix(&self.way).map(str::to_owned),
        }
    }

    /// Whether one of its own keys lies here.
    pub fn shares(&self, key: &str) -> bool {
        !self.is_above || key.starts_with(&self.way)
    }

    /// What it calls an object, which is read so.
    pub fn identity(
        &self,
        reading: Option<&Reading>,
        key: &str,
        version: &str,
    ) -> Option<Identity> {
        let key = self.key_of(key)?;
        Some(Identity::new(&Identity::realm(&self.name, reading), key.as_bytes(), version))
    }
}

/// The relatives' segments, as they were when a dataset was opened.
pub(super) struct Lenders {
    own: u64,
    pub relatives: Vec<Relative>,
    /// By their numbers, each with its place among the relatives.
    segments: BTreeMap<u64, usize>,
    /// As they were when it was warmed. A chain, so that a hit takes no lock.
    later: OnceLock<Box<Lenders>>,
}

impl Lenders {
    pub fn of(tier: &DiskTier, store: &str, unseen: &[Unseen]) -> Self {
        let relatives = tier.relatives(store, unseen.iter().map(|it| it.segment.dataset));
        let places: BTreeMap<u64, usize> = relatives.iter().map(|it| it.dataset).zip(0..).collect();
        let files = if places.is_empty() { Vec::new() } else { tier.survey().unwrap_or_default() };
        let segments = files.into_iter().filter(|name| name.kind == Kind::Segment);
        let segments = segments.filter_map(|name| Some((name.id, *places.get(&name.dataset)?)));
        let (segments, later) = (segments.collect(), OnceLock::new());
        Self { own: dataset_id(store), segments, relatives, later }
    }

    /// Returns `later` in its place, unless the chain is at its longest.
    pub fn extend(&self, later: Self) -> Option<&Self> {
        let last = self.chain().take(MAX_CHAIN).find(|it| it.later.get().is_none())?;
        last.later.set(Box::new(later)).ok().and(last.later.get().map(Box::as_ref))
    }

    fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |it| it.later.get().map(Box::as_ref))
    }

    /// `None` for one of the dataset's own.
    pub fn lender_of(&self, segment: u64) -> Option<&Relative> {
        self.chain().find_map(|it| it.segments.get(&segment).map(|&nth| &it.relatives[nth]))
    }

    pub fn dataset_of(&self, segment: u64) -> u64 {
        self.lender_of(segment).map_or(self.own, |lender| lender.dataset)
    }
}

impl DiskTier {
    /// The files of all datasets.
    pub(super) fn survey(&self) -> Result<Vec<Name>> {
        let files = self.folder.list().map_err(|error| self.folder.error(&error))?;
        let known = &mut *self.known.locked();
        let mut before = std::mem::take(&mut known.names);
        for &file in &files {
            let name = known
                .names
                .entry(file.dataset)
                .or_insert_with(|| before.remove(&file.dataset).flatten());
            if name.is_none() && file.kind == Kind::Table {
                let header =
                    File::open(self.folder.file(file)).ok().and_then(|it| table::header(&it));
                *name = header.map(|it| it.name).filter(|name| dataset_id(name) == file.dataset);
            }
        }
        known.seen_at = Some(Instant::now());
        Ok(files)
    }

    /// Those that the folder has, among which are all of `expected`.
    pub(super) fn relatives(
        &self,
        store: &str,
        mut expected: impl Iterator<Item = u64>,
    ) -> Vec<Relative> {
        let is_fresh = {
            let KnownDatasets { names, seen_at } = &mut *self.known.locked();
            names.insert(dataset_id(store), Some(store.to_owned()));
            seen_at.is_some_and(|at| at.elapsed() < FRESH_FOR)
                && expected.all(|dataset| names.get(&dataset).is_some_and(Option::is_some))
        };
        if !is_fresh {
            let _ = self.survey();
        }
        let names = &self.known.locked().names;
        let above = folders_above(store).map(|(name, way)| Relative {
            dataset: dataset_id(&name),
            name,
            way,
            is_above: true,
        });
        let below = names.iter().filter_map(|(&dataset, name)| {
            let way = way_down(store, name.as_deref()?)?;
            Some(Relative { dataset, name: name.clone()?, way, is_above: false })
        });
        above.filter(|it| names.contains_key(&it.dataset)).chain(below).collect()
    }

    /// The manifests that are saved for a store's relatives.
    pub fn manifests_of_relatives(
        &self,
        store: &str,
    ) -> impl Iterator<Item = (Relative, Manifest)> {
        self.relatives(store, std::iter::empty()).into_iter().flat_map(|relative| {
            let manifests = self.saved_manifests(&relative.name);
            manifests.into_iter().map(move |manifest| (relative.clone(), manifest))
        })
    }

    /// Removes what its relatives have of a store, and returns the bytes freed. The objects are
    /// known by the saved manifests, and large ones may be cached in `chunks` too.
    pub fn evict_from_relatives(&self, store: &str, chunks: &Reading) -> Result<u64> {
        let (files, mut freed) = (self.survey()?, 0);
        let own = self.saved_manifests(store);
        for relative in self.relatives(store, std::iter::empty()) {
            if !relative.is_above {
                freed += self.evict(Some(&relative.name))?;
                continue;
            }
            let mut objects = HashSet::new();
            let theirs = self.saved_manifests(&relative.name);
            for (manifest, is_own) in
                own.iter().map(|it| (it, true)).chain(theirs.iter().map(|it| (it, false)))
            {
                let realms = [manifest.reading(), Some(chunks)]
                    .map(|it| Identity::realm(&relative.name, it));
                for (object, entry) in (0..).zip(manifest.entries()) {
                    let key = if is_own {
                        relative.key_of(entry.key)
                    } else {
                        Some(entry.key.to_owned())
                    };
                    let Some(key) = key.filter(|key| relative.shares(key)) else { continue };
                    let [whole, in_chunks] =
                        realms.map(|it| Identity::new(&it, key.as_bytes(), ""));
                    let map = manifest.shard(object).map(|(_, map)| map);
                    objects.extend([whole.revised(map).object, in_chunks.object]);
                }
            }
            let is_theirs = |it: &&Name| it.dataset == relative.dataset && it.kind == Kind::Segment;
            for &segment in files.iter().filter(is_theirs).filter(|_| !objects.is_empty()) {
                freed += self.evict_records(&relative.name, segment, &objects)?;
            }
        }
        Ok(freed)
    }

    /// A segment goes whole, so its other records are written anew. Tables take them in when they
    /// are next opened.
    fn evict_records(
        &self,
        store: &str,
        segment: Name,
        objects: &HashSet<[u8; 16]>,
    ) -> Result<u64> {
        let Ok(file) = File::open(self.folder.file(segment)) else { return Ok(0) };
        let mut others = reader::finished_records(&file);
        if others.extract_if(.., |(_, identity, _)| objects.contains(&identity.object)).count() == 0
        {
            return Ok(0);
        }
        let (intake, mut kept) = (self.intake(store), 0);
        let mut rows = intake.begin();
        for (offset, identity, len) in others {
            reader::payload(&file, offset, len).inspect(|payload| rows.put(&identity, payload));
            kept += identity.note(len).span();
        }
        rows.commit();
        Ok(self.remove(vec![segment])?.saturating_sub(kept))
    }
}
