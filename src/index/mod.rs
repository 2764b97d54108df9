//! Makes a dataset's manifest: from a listing, a key list or a manifest file.

mod file;
mod saved;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use file::{read_local, read_remote, write};
use futures::StreamExt;
use globset::{Glob, GlobSet};
pub(crate) use saved::Saving;

use crate::{
    Error, ErrorKind, Result, Source,
    format::{
        keys::is_litter,
        manifest::{About, Entry, Manifest},
        manifest_builder::ManifestBuilder,
    },
};

const LISTING_TRIES: u32 = 3;

/// Is told how many objects have been listed so far.
pub(crate) type Listed = Arc<dyn Fn(u64) + Send + Sync>;

/// Which objects under a root are samples.
#[derive(Clone, Default)]
pub(crate) struct Selection {
    patterns: Vec<String>,
    globs: GlobSet,
    /// The cache folder, where it lies inside the dataset's.
    own_prefix: Option<String>,
}

impl Selection {
    pub fn new(patterns: &[String], own_prefix: Option<String>) -> Result<Self> {
        let wrong = |error: globset::Error| {
            Error::invalid(format_args!("an include pattern is wrong: {error}"))
        };
        let globs = patterns
            .iter()
            .map(|pattern| Glob::new(pattern))
            .collect::<Result<Vec<_>, _>>()
            .map_err(wrong)?;
        Ok(Self {
            patterns: patterns.to_vec(),
            globs: GlobSet::new(globs).map_err(wrong)?,
            own_prefix,
        })
    }

    /// Names the manifest that this makes of `store`.
    pub fn recipe(&self, store: &str) -> u64 {
        crate::format::short(&blake3::hash(&crate::format::codec::encode(&(store, &self.patterns))))
    }
}

struct Draft<'a> {
    selection: &'a Selection,
    builder: ManifestBuilder,
    left_out: u64,
    unmatched: u64,
}

impl<'a> Draft<'a> {
    fn new(selection: &'a Selection) -> Self {
        Self { selection, builder: ManifestBuilder::default(), left_out: 0, unmatched: 0 }
    }

    fn add(&mut self, entry: Entry<'_>) -> Result<()> {
        let Selection { globs, own_prefix, .. } = self.selection;
        match entry.key {
            key if own_prefix.as_ref().is_some_and(|prefix| key.starts_with(prefix)) => {}
            key if is_litter(key) => self.left_out += 1,
            key if !globs.is_empty() && !globs.is_match(key) => self.unmatched += 1,
            _ => self.builder.push(entry)?,
        }
        Ok(())
    }

    /// `took` is how long the listing took, if it was one.
    fn finish(self, root: &str, took: Option<Duration>) -> Result<Manifest> {
        let manifest = self.builder.finish(About {
            root: root.to_owned(),
            complete: took.is_some() && self.unmatched == 0,
            left_out: self.left_out,
            listing_millis: took.unwrap_or_default().as_millis() as u64,
            objects: 0,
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
                self.selection.patterns.join(" or ")
            ),
        };
        Err(Error::new(ErrorKind::NotFound, format_args!("{root} has no samples: {why}")))
    }
}

pub(crate) fn from_keys(
    root: &str,
    keys: impl Iterator<Item = Result<String>>,
    selection: &Selection,
) -> Result<Manifest> {
    let mut draft = Draft::new(selection);
    for key in keys {
        draft.add(Entry { key: &key?, size: None, version: "" })?;
    }
    draft.finish(root, None)
}

/// A part of a manifest.
pub(crate) fn narrow(manifest: Manifest, selection: &Selection) -> Result<Manifest> {
    if selection.patterns.is_empty() {
        return Ok(manifest);
    }
    let mut draft = Draft::new(selection);
    (0..manifest.len())
        .filter_map(|index| manifest.entry(index))
        .try_for_each(|entry| draft.add(entry))?;
    draft.finish(&manifest.about().root, None)
}

/// Lists a source, and fails if it is silent for `timeout`. Call this on tailcut's runtime.
pub(crate) async fn list(
    source: &dyn Source,
    root: &str,
    selection: &Selection,
    timeout: Duration,
    listed: Option<&Listed>,
) -> Result<Manifest> {
    let mut tries = 0;
    loop {
        tries += 1;
        match list_once(source, root, selection, timeout, listed).await {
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
    timeout: Duration,
    listed: Option<&Listed>,
) -> Result<Manifest> {
    let silent = |_| {
        let timeout = humantime::format_duration(timeout);
        Error::new(
            ErrorKind::Timeout,
            format_args!(
                "listing {} made no progress for {timeout}; check the store, or raise the timeout",
                source.name()
            ),
        )
    };
    let (began, mut draft, mut count) = (Instant::now(), Draft::new(selection), 0);
    let mut objects = source.list().ready_chunks(1024);
    while let Some(chunk) = tokio::time::timeout(timeout, objects.next()).await.map_err(silent)? {
        count += chunk.len() as u64;
        for object in chunk {
            let object = object?;
            draft.add(Entry {
                key: &object.key,
                size: Some(object.size),
                version: &object.version,
            })?;
        }
        listed.inspect(|listed| listed(count));
    }
    // Sorting ten million keys takes seconds.
    tokio::task::block_in_place(|| draft.finish(root, Some(began.elapsed())))
}
