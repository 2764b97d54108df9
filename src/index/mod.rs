//! Makes a dataset's manifest: from a listing, a key list or a manifest file.

pub(crate) mod chunks;
mod columns;
mod copied_manifest;
mod earlier;
mod file;
mod job;
mod listing;
mod mapping;
mod parts;
mod process;
mod recognition;
pub(crate) mod resolve;
mod saved;
mod selection;
mod shards;
mod side_files;
mod target;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

pub(crate) use self::{
    job::IndexJob,
    listing::Listing,
    selection::{Patterns, Selection},
    target::{manifest_file, write},
};
use crate::{
    Error, ErrorKind, Refresh, Result,
    disk::DiskTier,
    format::{
        folder::{FolderPlan, FolderRequest, LeftOut, is_a_side_file},
        keys::is_litter,
        stored::{
            manifest::{About, Entry, Manifest},
            manifest_builder::ManifestBuilder,
        },
    },
    source::{Location, Settings},
    store::{Limits, Mirrors, StoreClient},
};

const MAX_MARKED_FOLDERS: usize = 1 << 16;

/// Is told how many objects have been listed so far.
pub(crate) type OnCount = Arc<dyn Fn(u64) + Send + Sync>;

/// Names the manifest that is made of these ingredients.
pub(crate) fn recipe(ingredients: &impl serde::Serialize) -> u64 {
    crate::format::short(&blake3::hash(&crate::format::stored::codec::encode(ingredients)))
}

/// What finding a dataset needs of a cache.
pub(crate) struct Context {
    /// Or why there is no disk.
    pub tier: Result<Arc<DiskTier>>,
    pub settings: Settings,
    pub limits: Limits,
}

impl Context {
    pub fn client(&self, location: &Location) -> Result<StoreClient> {
        Ok(StoreClient::new(location.open(&self.settings)?, self.limits))
    }
}

/// What one opening of a dataset asks for. Call its methods on tailcut's runtime.
#[derive(Clone)]
pub(crate) struct Resolver {
    pub context: Arc<Context>,
    pub patterns: Patterns,
    pub wanted: FolderRequest,
    pub refresh: Refresh,
    pub listed: Option<OnCount>,
    /// Is told how many shards are done.
    pub indexed: Option<OnCount>,
    pub mirrors: Mirrors,
    /// If the dataset is opened for its manifest.
    pub job: Option<Arc<IndexJob>>,
}

/// The objects that a dataset is to be made of.
pub(crate) struct Objects {
    pub selected: Manifest,
    /// `None` if they were named, and not listed.
    pub listing: Option<Surroundings>,
}

/// What else a listing showed.
pub(crate) struct Surroundings {
    selection: Selection,
    /// Side files that were not selected.
    beside: Manifest,
    left_out: Vec<LeftOut>,
}

impl Objects {
    /// A manifest of a whole folder's files is as good as its listing.
    pub fn of(selected: Manifest) -> Result<Self> {
        let is_a_listing = selected.about().complete && selected.reading().is_none();
        Self::alone(selected, is_a_listing.then(Selection::default))
    }

    /// With nothing known to lie beside them. `selection` is `None` if they were named.
    fn alone(selected: Manifest, selection: Option<Selection>) -> Result<Self> {
        let beside = ManifestBuilder::default().finish(About::default())?;
        let listing =
            selection.map(|selection| Surroundings { selection, beside, left_out: Vec::new() });
        Ok(Self { selected, listing })
    }

    /// The objects that the plan reads, with no shard indexed.
    fn planned(&self, plan: &FolderPlan) -> Result<Manifest> {
        let mut recognised = plan.recognised.clone();
        recognised
            .left_out
            .extend(self.listing.iter().flat_map(|listing| listing.left_out.clone()));
        let all = &self.selected;
        if plan.objects.is_none() && all.reading().is_none() {
            return all.with_recognised(recognised);
        }
        let mut builder = ManifestBuilder::default();
        let mut push = |object| all.entry(object).map_or(Ok(()), |entry| builder.push(entry));
        match &plan.objects {
            Some(objects) => objects.iter().copied().try_for_each(&mut push)?,
            None => (0..all.objects()).try_for_each(&mut push)?,
        }
        builder.finish(About {
            complete: all.about().complete && !plan.is_a_part,
            unsorted: true,
            recognised: Some(recognised),
            ..all.about().clone()
        })
    }
}

#[derive(Default)]
struct ObjectList {
    selection: Selection,
    /// The objects were asked for one by one, so they stay in their order and none is litter.
    named: bool,
    builder: ManifestBuilder,
    beside: ManifestBuilder,
    marked_folders: BTreeSet<String>,
    litter: u64,
    unselected: Vec<LeftOut>,
}

impl ObjectList {
    fn add(&mut self, entry: Entry<'_>) -> Result<()> {
        let selection = &self.selection;
        match entry.key {
            key if !self.named && (selection.is_the_caches(key) || file::is_a_draft(key)) => {}
            key if !self.named && is_litter(key) => {
                self.litter += 1;
                if let Some((top, _)) = key.split_once('/').filter(|(top, _)| !top.is_empty())
                    && self.marked_folders.len() < MAX_MARKED_FOLDERS
                    && selection.takes(key)
                {
                    self.marked_folders.insert(top.to_owned());
                }
            }
            key if selection.excludes(key) => {
                LeftOut::note(&mut self.unselected, LeftOut::EXCLUDED, key)
            }
            key if !selection.includes(key) => {
                LeftOut::note(&mut self.unselected, LeftOut::NOT_SELECTED, key);
                if !self.named && is_a_side_file(key) {
                    self.beside.push(entry)?;
                }
            }
            _ => self.builder.push(entry)?,
        }
        Ok(())
    }

    /// `took` is how long the listing took, if it was one.
    fn finish(mut self, root: &str, took: Option<Duration>, detected: bool) -> Result<Objects> {
        let unselected: u64 = self.unselected.iter().map(|left_out| left_out.count).sum();
        let manifest = self.builder.finish(About {
            root: root.to_owned(),
            complete: took.is_some() && unselected == 0,
            left_out: self.litter,
            listing_millis: took.unwrap_or_default().as_millis() as u64,
            detected,
            unsorted: self.named,
            marked_folders: self.marked_folders.into_iter().collect(),
            ..About::default()
        })?;
        if manifest.len() > 0 {
            self.unselected.sort_by(|one, other| one.why.cmp(&other.why));
            let (selection, beside) = (self.selection, self.beside.finish(About::default())?);
            let listing =
                took.map(|_| Surroundings { selection, beside, left_out: self.unselected });
            return Ok(Objects { selected: manifest, listing });
        }
        let why = match (unselected, self.litter, took) {
            (0, 0, None) => "the key list is empty".to_owned(),
            (0, 0, Some(_)) => "nothing is stored there; check the path".to_owned(),
            (0, litter, _) => {
                format!("it holds only folder markers and system files ({litter}); check the path")
            }
            (others, ..) => format!("none of its {others} objects {}", self.selection.in_words()),
        };
        Err(Error::new(ErrorKind::NotFound, format_args!("{root} has no samples: {why}")))
    }
}

fn from_keys(root: &str, keys: &[String], selection: Selection, detected: bool) -> Result<Objects> {
    let mut list = ObjectList { selection, named: true, ..ObjectList::default() };
    for key in keys {
        list.add(Entry { key: key.trim_start_matches("./"), size: None, version: "" })?;
    }
    list.finish(root, None, detected)
}

/// A part of a manifest.
fn narrow(manifest: Manifest, selection: Selection) -> Result<Manifest> {
    if selection.is_everything() {
        return Ok(manifest);
    }
    let mut list = ObjectList { selection, named: true, ..ObjectList::default() };
    manifest.entries().try_for_each(|entry| list.add(entry))?;
    let About { root, detected, excerpt, recognised, .. } = manifest.about().clone();
    let objects = list.finish(&root, None, detected)?.selected;
    let Some(shards) = &manifest.about().shards else { return Ok(objects) };
    let map_of = |key: &str| Some(manifest.shard(manifest.find_object(key)?)?.1.encoded.to_vec());
    ManifestBuilder::of_shards(
        objects.entries().filter_map(|entry| Some((entry, map_of(entry.key)?))).collect(),
        About { excerpt, recognised, ..objects.about().clone() },
        &shards.reading,
        shards.passed_over,
    )
}
