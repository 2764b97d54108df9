//! Makes a dataset's manifest: from a listing, a key list or a manifest file.

mod file;
mod listing;
mod mds_hashes;
mod process;
mod saved;
mod shards;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use file::{read_local, read_remote, write};
use globset::{GlobBuilder, GlobSet};
pub(crate) use listing::Listing;
pub(crate) use saved::{Made, Saving, is_outage};
pub(crate) use shards::{Indexer, Wish};

use crate::{
    Error, ErrorKind, Result, Source,
    format::{
        keys::is_litter,
        manifest::{About, Entry, Manifest},
        manifest_builder::ManifestBuilder,
        shard::detect::expand_braces,
    },
};

const LISTING_TRIES: u32 = 3;
const MAX_MARKED_FOLDERS: usize = 1 << 16;

/// Is told how many objects have been listed so far.
pub(crate) type Listed = Arc<dyn Fn(u64) + Send + Sync>;

/// Names the manifest that is made of these ingredients.
pub(crate) fn recipe(ingredients: &impl serde::Serialize) -> u64 {
    crate::format::short(&blake3::hash(&crate::format::codec::encode(ingredients)))
}

/// Which objects under a root are part of the dataset.
#[derive(Clone, Default, serde::Serialize)]
pub(crate) struct Selection {
    patterns: Vec<String>,
    /// The part of the dataset's own name that is a pattern.
    within: Option<String>,
    /// A key must match one glob of each.
    #[serde(skip)]
    globs: Vec<GlobSet>,
    /// The cache folder, where it lies inside the dataset's.
    #[serde(skip)]
    own_prefix: Option<String>,
}

impl Selection {
    pub fn new(patterns: &[String], own_prefix: Option<String>) -> Result<Self> {
        let globs = if patterns.is_empty() { Vec::new() } else { vec![compile(patterns, false)?] };
        Ok(Self { patterns: patterns.to_vec(), within: None, globs, own_prefix })
    }

    /// Whether it has this key, be that a sample's or not.
    pub fn takes(&self, key: &str) -> bool {
        self.own_prefix.as_ref().is_none_or(|prefix| !key.starts_with(prefix))
            && self.globs.iter().all(|globs| globs.is_match(key))
    }

    /// Narrows it to a pattern as a shell reads it, where `*` stops at `/`.
    pub fn within(mut self, pattern: &str) -> Result<Self> {
        self.globs.push(compile(&[pattern.to_owned()], true)?);
        Ok(Self { within: Some(pattern.to_owned()), ..self })
    }
}

fn compile(patterns: &[String], as_a_shell: bool) -> Result<GlobSet> {
    let wrong = |error: globset::Error| {
        Error::invalid(format_args!("an include pattern is wrong: {error}"))
    };
    let mut globs = GlobSet::builder();
    for pattern in
        patterns.iter().map(|pattern| expand_braces(pattern)).collect::<Result<Vec<_>>>()?.concat()
    {
        globs.add(GlobBuilder::new(&pattern).literal_separator(as_a_shell).build().map_err(wrong)?);
    }
    globs.build().map_err(wrong)
}

struct Draft<'a> {
    selection: &'a Selection,
    /// The objects were asked for one by one, so they stay in their order and none is litter.
    named: bool,
    builder: ManifestBuilder,
    marked_folders: BTreeSet<String>,
    left_out: u64,
    unmatched: u64,
}

impl<'a> Draft<'a> {
    fn new(selection: &'a Selection) -> Self {
        let (builder, marked_folders) = Default::default();
        Self { selection, named: false, builder, marked_folders, left_out: 0, unmatched: 0 }
    }

    fn of_named(selection: &'a Selection) -> Self {
        Self { named: true, ..Self::new(selection) }
    }

    fn add(&mut self, entry: Entry<'_>) -> Result<()> {
        let Selection { globs, own_prefix, .. } = self.selection;
        match entry.key {
            key if !self.named && own_prefix.as_ref().is_some_and(|own| key.starts_with(own)) => {}
            key if !self.named && is_litter(key) => {
                self.left_out += 1;
                if let Some((top, _)) = key.split_once('/').filter(|(top, _)| !top.is_empty())
                    && self.marked_folders.len() < MAX_MARKED_FOLDERS
                    && self.selection.takes(key)
                {
                    self.marked_folders.insert(top.to_owned());
                }
            }
            key if !globs.iter().all(|globs| globs.is_match(key)) => self.unmatched += 1,
            _ => self.builder.push(entry)?,
        }
        Ok(())
    }

    /// `took` is how long the listing took, if it was one.
    fn finish(self, root: &str, took: Option<Duration>, detected: bool) -> Result<Manifest> {
        let manifest = self.builder.finish(About {
            root: root.to_owned(),
            complete: took.is_some() && self.unmatched == 0,
            left_out: self.left_out,
            listing_millis: took.unwrap_or_default().as_millis() as u64,
            detected,
            unsorted: self.named,
            marked_folders: self.marked_folders.into_iter().collect(),
            ..About::default()
        })?;
        if manifest.len() > 0 {
            return Ok(manifest);
        }
        let why = match (self.unmatched, self.left_out, took) {
            (0, 0, None) => "the key list is empty".to_owned(),
            (0, 0, Some(_)) => "nothing is stored there; check the path".to_owned(),
            (0, litter, _) => {
                format!("it holds only folder markers and system files ({litter}); check the path")
            }
            (others, ..) => format!(
                "none of its {others} objects matches {}",
                self.selection
                    .within
                    .clone()
                    .unwrap_or_else(|| self.selection.patterns.join(" or "))
            ),
        };
        Err(Error::new(ErrorKind::NotFound, format_args!("{root} has no samples: {why}")))
    }
}

pub(crate) fn from_keys(root: &str, keys: &[String], selection: &Selection) -> Result<Manifest> {
    let mut draft = Draft::of_named(selection);
    for key in keys {
        draft.add(Entry { key: key.trim_start_matches("./"), size: None, version: "" })?;
    }
    draft.finish(root, None, false)
}

/// A part of a manifest.
pub(crate) fn narrow(manifest: Manifest, selection: &Selection) -> Result<Manifest> {
    if selection.patterns.is_empty() {
        return Ok(manifest);
    }
    let mut draft = Draft::of_named(selection);
    manifest.entries().try_for_each(|entry| draft.add(entry))?;
    let objects = draft.finish(&manifest.about().root, None, false)?;
    let Some(shards) = &manifest.about().shards else { return Ok(objects) };
    let map_of = |key: &str| Some(manifest.shard(manifest.find_object(key)?)?.1.encoded.to_vec());
    ManifestBuilder::of_shards(
        objects.entries().filter_map(|entry| Some((entry, map_of(entry.key)?))).collect(),
        About { excerpt: manifest.about().excerpt.clone(), ..objects.about().clone() },
        &shards.reading,
        shards.passed_over,
    )
}

/// Lists a source, and fails if it is silent for `timeout`. `detected` says that the format is to
/// be told from what is found. Call this on tailcut's runtime.
pub(crate) async fn list(
    source: &dyn Source,
    root: &str,
    selection: &Selection,
    detected: bool,
    timeout: Duration,
    listed: Option<&Listed>,
) -> Result<Manifest> {
    let mut tries = 0;
    loop {
        tries += 1;
        match list_once(source, root, selection, detected, timeout, listed).await {
            Err(error)
                if tries < LISTING_TRIES
                    && matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Throttled) =>
            {
                tokio::time::sleep(Duration::from_millis(100) * tries).await;
            }
            result => return result,
        }
    }
}

async fn list_once(
    source: &dyn Source,
    root: &str,
    selection: &Selection,
    detected: bool,
    timeout: Duration,
    listed: Option<&Listed>,
) -> Result<Manifest> {
    let (began, mut draft) = (Instant::now(), Draft::new(selection));
    let mut listing = Listing::of(source, selection, timeout);
    while let Some(objects) = listing.next().await? {
        objects.iter().try_for_each(|object| draft.add(object.into()))?;
        listed.inspect(|listed| listed(listing.count()));
    }
    // Sorting ten million keys takes seconds.
    tokio::task::block_in_place(|| draft.finish(root, Some(began.elapsed()), detected))
}
