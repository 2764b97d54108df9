//! Saved manifests, and the claim that has one process of a node list while the others wait.

use std::{fs::File, os::unix::fs::FileExt, time::SystemTime};

use super::{
    DiskTier, dataset_id,
    folder::{Kind, Name},
    protocol::{Reply, Request},
    writer::open_granted,
};
use crate::{
    format::{
        crc32c,
        stored::{codec, manifest::Manifest},
    },
    policy::listing::LastListing,
    sys::{Claim, snapshot::load_file, unix_millis},
};

/// Listings whose recipes agree modulo this wait for each other.
const CLAIMS: u64 = 512;
/// In the claims file, after the pulses, each claim has this many bytes for a note of its last
/// listing: a checksum, a length, and the version, recipe, attempt and manifest's digest.
const NOTE: usize = 128;
const NOTE_VERSION: u32 = 1;

impl DiskTier {
    /// The manifest last made by `recipe`, and when.
    pub fn saved_manifest(&self, recipe: u64) -> Option<(Manifest, SystemTime)> {
        let is_it = |name: &Name| name.kind == Kind::Manifest && name.id == recipe;
        let name = self.folder.list().ok()?.into_iter().find(is_it)?;
        let made = self.folder.file(name).metadata().ok()?.modified().ok()?;
        Some((self.load_manifest(name).filter(Manifest::is_current)?, made))
    }

    /// Every manifest that is saved for a store.
    pub fn saved_manifests(&self, store: &str) -> Vec<Manifest> {
        let names = self.files_of(Some(store)).into_iter().flatten();
        names
            .filter(|it| it.kind == Kind::Manifest)
            .filter_map(|it| self.load_manifest(it))
            .collect()
    }

    fn load_manifest(&self, name: Name) -> Option<Manifest> {
        Manifest::parse(load_file(&self.folder.file(name)).ok()?).ok()
    }

    /// Saves a manifest, or renews the date of one that `is_saved` already, and returns what the
    /// file holds. The next process lists again if this fails.
    pub fn save_manifest(
        &self,
        store: &str,
        recipe: u64,
        manifest: &Manifest,
        is_saved: bool,
    ) -> Option<Manifest> {
        let name = Name { dataset: dataset_id(store), kind: Kind::Manifest, id: recipe };
        if !is_saved {
            let (dataset, bytes) = (name.dataset, manifest.bytes().len() as u64);
            let _in_use = self.owner.hold(dataset, None);
            let reply = self.owner.call(Request::Draft { dataset, bytes }).ok()?;
            // Listing files again is what a small cache is expected to cost; indexing shards is not.
            if matches!(reply, Reply::Full) && manifest.reading().is_some() {
                let size = bytesize::ByteSize(bytes);
                tracing::warn!(
                    "the cache has no room to save the index of {store} ({size}), so each opening makes it again; run \"tailcut index\" once and open that, or use a larger cache"
                );
            }
            let Reply::Granted { name: draft, size } = reply else { return None };
            let file = open_granted(&self.folder, draft, size).ok()?;
            file.write_all_at(manifest.bytes(), 0).ok()?;
            let published = self.owner.call(Request::Publish { draft, manifest: name });
            let Ok(Reply::Done) = published else { return None };
        }
        let _ =
            File::open(self.folder.file(name)).and_then(|it| it.set_modified(SystemTime::now()));
        self.load_manifest(name).filter(|saved| saved.contents() == manifest.contents())
    }

    /// The last attempt to make the manifest of `recipe`, and the contents of the one that served.
    pub fn last_listing(&self, recipe: u64) -> Option<(LastListing, u64)> {
        let mut note = [0; NOTE];
        self.listing_claims.as_ref()?.read_exact_at(&mut note, place_of_note(recipe)).ok()?;
        let body = note.get(5..5 + usize::from(note[4]))?;
        let (version, of, attempt, contents): (u32, u64, _, _) = codec::decode(body)?;
        let is_sound = note.starts_with(&crc32c(&[body]).to_le_bytes());
        (is_sound && (version, of) == (NOTE_VERSION, recipe)).then_some((attempt, contents))
    }

    /// The next process lists again if this fails.
    pub fn note_listing(&self, recipe: u64, attempt: LastListing, contents: u64) {
        let body = codec::encode(&(NOTE_VERSION, recipe, attempt, contents));
        let mut note = [&crc32c(&[&body]).to_le_bytes()[..], &[body.len() as u8], &body].concat();
        note.resize(NOTE, 0);
        if let Some(file) = &self.listing_claims {
            let _ = file.write_all_at(&note, place_of_note(recipe));
        }
    }

    /// The right to make the manifest of `recipe`, if the folder can give one; or else the
    /// holder's pulse, which changes for as long as it works.
    pub fn claim_listing(&self, recipe: u64) -> Result<Option<Claim>, u64> {
        let Some(file) = &self.listing_claims else { return Ok(None) };
        Claim::take(file, recipe % CLAIMS..recipe % CLAIMS + 1).map(Some).ok_or_else(|| {
            let mut pulse = [0; 8];
            let _ = file.read_exact_at(&mut pulse, recipe % CLAIMS * 8);
            u64::from_le_bytes(pulse)
        })
    }

    pub fn pulse_listing(&self, recipe: u64) {
        if let Some(file) = &self.listing_claims {
            let _ = file.write_all_at(&unix_millis().to_le_bytes(), recipe % CLAIMS * 8);
        }
    }
}

fn place_of_note(recipe: u64) -> u64 {
    CLAIMS * 8 + recipe % CLAIMS * NOTE as u64
}
