//! A dataset's objects, in the order of its samples, in a form that is read where it lies.

use std::{borrow::Cow, ops::Range, sync::OnceLock};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    is_intact,
    shard_map::{Extent, ShardMap},
};
use crate::{
    Error, Result,
    format::{
        array, first_where,
        folder::{Recognised, partitions::HiveColumn},
        shard::{Format, Reading},
        u32_at, u64_at,
    },
};

pub(crate) const MAGIC: &[u8; 8] = b"TAILCUTM";
/// Version 1 is this one with its objects always sorted, no excerpt and no spellings.
pub(super) const VERSION: u32 = 2;
/// Magic, version, checksum, fingerprint, the digest of the contents, and the length of `About`.
pub(crate) const HEADER: usize = 64;
pub(super) const ROW: usize = 16;
pub(super) const UNKNOWN_SIZE: u64 = u64::MAX;

/// What a manifest says of itself, as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct About {
    /// The path or URL that the keys are under.
    pub root: String,
    /// Whether this is everything under the root, and not a selection.
    pub complete: bool,
    /// Folder markers and litter.
    pub left_out: u64,
    pub listing_millis: u64,
    pub objects: u64,
    /// Whether the format was told from the objects, and not named by the user.
    #[serde(default)]
    pub detected: bool,
    /// `None` where each object is a sample.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shards: Option<Shards>,
    /// Whether the objects are as a key list had them: out of order, or with repeats. Their numbers
    /// then follow in the order of their keys.
    #[serde(default)]
    pub unsorted: bool,
    /// The key of the first shard, and a sum of some of its bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<(String, u64)>,
    /// Top folders that hold a folder marker or a system file, sorted. One with no sample shows
    /// only here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub marked_folders: Vec<String>,
    /// The length of the spellings, which come last.
    #[serde(default)]
    pub spellings: u64,
    /// `None` in the manifests of the first release, and of key lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recognised: Option<Recognised>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shards {
    #[serde(flatten)]
    pub reading: Reading,
    pub decoder: u32,
    pub samples: u64,
    /// Of all samples, which in blocks is an estimate.
    pub bytes: u64,
    /// Whether any shard is made of blocks.
    pub blocks: bool,
    /// Objects beside the shards, such as a README.
    pub passed_over: u64,
    /// The length of the objects' text, after which come a row and then a map for each shard.
    pub text: u64,
}

/// Where a sample is.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Spot<'a> {
    pub object: u64,
    pub entry: Entry<'a>,
    /// `None` if the sample is the whole object.
    pub map: Option<ShardMap<'a>>,
    pub row: u64,
}

impl<'a> Spot<'a> {
    pub fn key(&self) -> Cow<'a, str> {
        match self.map.map(|map| map.name(self.row)) {
            None => self.entry.key.into(),
            Some(Some(name)) => [self.entry.key, "#", name].concat().into(),
            Some(None) => format!("{}#{}", self.entry.key, self.row).into(),
        }
    }

    /// As stored, or for a sample in a block an estimate.
    pub fn size(&self) -> Option<u64> {
        let Some(map) = self.map else { return self.entry.size };
        Some(match map.extent(self.row)? {
            Extent::Bytes { range, .. } => range.end - range.start,
            Extent::Block { block, .. } => block.decoded_bytes / block.rows,
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Entry<'a> {
    pub key: &'a str,
    /// Unknown for a key list.
    pub size: Option<u64>,
    /// Empty if the object is taken as immutable.
    pub version: &'a str,
}

#[derive(Clone)]
pub(crate) struct Manifest {
    bytes: Bytes,
    rows: Range<usize>,
    /// Empty unless the objects are unsorted.
    by_key: Range<usize>,
    about: About,
    /// Adding the files' sizes up takes a look at every row.
    total_bytes: OnceLock<Option<u64>>,
}

fn size_in(row: &[u8]) -> Option<u64> {
    u64_at(row, 0).filter(|&size| size != UNKNOWN_SIZE)
}

impl Manifest {
    /// Checks `bytes`. The error says what is wrong, and leaves it to the caller to name the file.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        if !bytes.starts_with(MAGIC) {
            return Err(Error::corrupt("is not a tailcut manifest"));
        }
        let damaged = || Error::corrupt("is a damaged manifest; run \"tailcut index\" again");
        let version = u32_at(&bytes, 8).ok_or_else(damaged)?;
        if !(1..=VERSION).contains(&version) {
            return Err(Error::corrupt(format_args!(
                "is a manifest of version {version}, and this tailcut reads up to version {VERSION}; upgrade it or run \"tailcut index\" again"
            )));
        }
        let parts = || {
            if bytes.len() < HEADER || !is_intact(&bytes) {
                return None;
            }
            let start = HEADER.checked_add(usize::try_from(u64_at(&bytes, 56)?).ok()?)?;
            let about: About = serde_json::from_slice(bytes.get(HEADER..start)?).ok()?;
            let end = start.checked_add(usize::try_from(about.objects).ok()?.checked_mul(ROW)?)?;
            let spellings = bytes.len().checked_sub(usize::try_from(about.spellings).ok()?)?;
            let by_key =
                spellings.checked_sub(if about.unsorted { (end - start) / 2 } else { 0 })?;
            (end <= by_key).then_some((start..end, by_key..spellings, about))
        };
        let (rows, by_key, mut about) = parts().ok_or_else(damaged)?;
        if let Some((shards, recognised)) = about.shards.as_mut().zip(about.recognised.as_ref()) {
            shards.reading.partitions = recognised.partition_names();
        }
        Ok(Self { bytes, rows, by_key, about, total_bytes: OnceLock::new() })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn about(&self) -> &About {
        &self.about
    }

    /// Names the samples and their order, wherever they are stored.
    pub fn fingerprint(&self) -> blake3::Hash {
        blake3::Hash::from_bytes(array(&self.bytes, 16).unwrap_or_default())
    }

    /// Unlike the fingerprint, this changes when an object is overwritten.
    pub fn contents(&self) -> u64 {
        u64_at(&self.bytes, 48).unwrap_or_default()
    }

    /// A sum of some bytes of the first shard, if that is still the one which was read for it.
    pub fn excerpt(&self) -> Option<u64> {
        let (key, sum) = self.about.excerpt.as_ref()?;
        (self.entry(0)?.key == key).then_some(*sum)
    }

    /// How a web server is asked for the keys that were given as URLs, without any signature: a
    /// manifest that has each one's path and query in the place of its version.
    pub fn spellings(&self) -> Option<Self> {
        Self::parse(self.bytes.slice(self.by_key.end..)).ok()
    }

    /// All that lies between the description and the spellings.
    pub(super) fn body(&self) -> &[u8] {
        &self.bytes[self.rows.start..self.by_key.end]
    }

    /// Whether it is a key list of files, of which neither sizes nor versions are known.
    pub fn is_unversioned(&self) -> bool {
        self.entry(0).is_some_and(|entry| entry.size.is_none())
    }

    /// The number of samples.
    pub fn len(&self) -> u64 {
        self.about.shards.as_ref().map_or(self.objects(), |shards| shards.samples)
    }

    pub fn objects(&self) -> u64 {
        self.about.objects
    }

    pub fn reading(&self) -> Option<&Reading> {
        self.about.shards.as_ref().map(|shards| &shards.reading)
    }

    /// Those that the names of the shards' folders give.
    pub fn partitions(&self) -> &[HiveColumn] {
        self.about.recognised.as_ref().map_or(&[], |recognised| &recognised.partitions)
    }

    /// Whether its maps are those that this release's parsers make.
    pub fn is_current(&self) -> bool {
        self.about.shards.as_ref().is_none_or(|shards| shards.decoder == Reading::DECODER_VERSION)
    }

    pub fn format(&self) -> Format {
        self.reading().map_or(Format::Files, |reading| reading.format)
    }

    /// The bytes of all samples, unless this is a key list.
    pub fn total_bytes(&self) -> Option<u64> {
        let add = |sum: u64, row| Some(sum.saturating_add(size_in(row)?));
        *self.total_bytes.get_or_init(|| match &self.about.shards {
            Some(shards) => Some(shards.bytes),
            None => self.bytes[self.rows.clone()].chunks(ROW).try_fold(0, add),
        })
    }

    /// Whether its samples lie in blocks that are decoded whole.
    pub fn has_blocks(&self) -> bool {
        self.about.shards.as_ref().is_some_and(|shards| shards.blocks)
    }

    /// A sample's mean size, where the samples lie in shards.
    pub fn mean_in_shards(&self) -> Option<u64> {
        self.about.shards.as_ref().map(|shards| (shards.bytes / shards.samples.max(1)).max(1))
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        (0..self.objects()).filter_map(|object| self.entry(object))
    }

    /// A shard's first sample and its map.
    pub fn shard(&self, object: u64) -> Option<(u64, ShardMap<'_>)> {
        let (rows, maps) = self.directory().filter(|_| object < self.objects())?;
        let row = object as usize * ROW;
        let start = if object == 0 { 0 } else { u64_at(rows, row - 8)? };
        Some((
            u64_at(rows, row)?,
            ShardMap::parse(maps.get(start as usize..u64_at(rows, row + 8)? as usize)?)?,
        ))
    }

    fn directory(&self) -> Option<(&[u8], &[u8])> {
        self.bytes[self.rows.end..]
            .get(self.about.shards.as_ref()?.text as usize..)?
            .split_at_checked(self.rows.len())
    }

    /// The number of an object's first sample; past the last object, the number of samples.
    pub fn first_sample(&self, object: u64) -> u64 {
        match self.directory() {
            Some((rows, _)) => {
                u64_at(rows, object as usize * ROW).unwrap_or(u64::MAX).min(self.len())
            }
            None => object.min(self.len()),
        }
    }

    /// `None` past the end, or where the manifest makes no sense.
    pub fn spot(&self, index: u64) -> Option<Spot<'_>> {
        if self.about.shards.is_none() {
            return Some(Spot { object: index, entry: self.entry(index)?, map: None, row: 0 });
        }
        let object = first_where(self.objects(), |object| self.first_sample(object) > index)
            .checked_sub(1)?;
        let (first, map) = self.shard(object)?;
        let row = index.checked_sub(first).filter(|&row| row < map.rows && index < self.len())?;
        Some(Spot { object, entry: self.entry(object)?, map: Some(map), row })
    }

    /// [`Spot::size`], for which a file's key need not be read.
    pub fn sample_size(&self, index: u64) -> Option<u64> {
        match self.about.shards {
            Some(_) => self.spot(index)?.size(),
            None => size_in(&self.bytes[self.row_at(index)?..]),
        }
    }

    fn row_at(&self, object: u64) -> Option<usize> {
        Some(
            usize::try_from(object).ok().filter(|_| object < self.objects())? * ROW
                + self.rows.start,
        )
    }

    /// An object. `None` past the end, or where a row points outside the file.
    pub fn entry(&self, index: u64) -> Option<Entry<'_>> {
        let row = self.row_at(index)?;
        let place = u64_at(&self.bytes, row + 8)?;
        let start = if index == 0 { 0 } else { u64_at(&self.bytes, row - 8)? >> 16 };
        let text = self.bytes[self.rows.end..].get(start as usize..(place >> 16) as usize)?;
        let (key, version) = str::from_utf8(text).ok()?.split_at_checked(place as u16 as usize)?;
        Some(Entry { key, version, size: size_in(&self.bytes[row..]) })
    }

    /// Has the processor load these files' entries side by side, where reading them would have it
    /// wait for each in turn.
    pub fn preload(&self, indices: &[u64]) {
        let (rows, text) = (&self.bytes[self.rows.clone()], &self.bytes[self.rows.end..]);
        let last_byte = |&index: &u64| {
            let place =
                u64_at(rows, usize::try_from(index).ok()?.checked_mul(ROW)?.checked_add(8)?)?;
            text.get(((place >> 16) as usize).checked_sub(1)?)
        };
        if self.about.shards.is_none() {
            std::hint::black_box(
                indices.iter().filter_map(last_byte).fold(0, |all, byte| all ^ byte),
            );
        }
    }

    /// The first object with this key.
    pub fn find_object(&self, key: &str) -> Option<u64> {
        let object = self.nth_by_key(self.first_not_below(key))?;
        self.entry(object).filter(|entry| entry.key == key).map(|_| object)
    }

    /// The number of the first sample with this key. A zip member's own name will do, if only one
    /// archive has it.
    pub fn find(&self, key: &str) -> Option<u64> {
        if self.about.shards.is_none() {
            return self.find_object(key);
        }
        // The shard's name and the sample's may both hold a '#'.
        let found = key.match_indices('#').find_map(|(at, _)| {
            let (first, map) = self.shard(self.find_object(&key[..at])?)?;
            first.checked_add(map.find(&key[at + 1..])?)
        });
        found.or_else(|| {
            let mut members = self.members_named(key);
            members.next().filter(|_| members.next().is_none())
        })
    }

    /// The sample of this name in each zip archive that has one.
    pub fn members_named(&self, name: &str) -> impl Iterator<Item = u64> {
        let archives = if self.format() == Format::Zip { self.objects() } else { 0 };
        let shards = (0..archives).filter_map(|object| self.shard(object));
        shards.filter_map(|(first, map)| first.checked_add(map.find(name)?))
    }

    /// The name of the top folder that a sample lies in.
    pub fn folder_of(&self, index: u64) -> Option<&str> {
        Some(self.spot(index)?.entry.key.split_once('/')?.0)
    }

    /// The samples under the same top folder as `index`, if it lies in one and they are in a row.
    pub fn top_folder(&self, index: u64) -> Option<Range<u64>> {
        let folder = self.folder_of(index).filter(|_| !self.about.unsorted)?;
        let objects = self.starting_with(&format!("{folder}/"));
        Some(self.first_sample(objects.start)..self.first_sample(objects.end))
    }

    /// The objects of a listing whose keys start so.
    pub fn starting_with(&self, start: &str) -> Range<u64> {
        let is_past = |entry: Entry<'_>| entry.key >= start && !entry.key.starts_with(start);
        self.first_not_below(start)..first_where(self.objects(), |it| {
            self.entry(it).is_none_or(is_past)
        })
    }

    fn first_not_below(&self, key: &str) -> u64 {
        first_where(self.objects(), |nth| {
            let entry = self.nth_by_key(nth).and_then(|object| self.entry(object));
            entry.is_none_or(|entry| entry.key >= key)
        })
    }

    fn nth_by_key(&self, nth: u64) -> Option<u64> {
        match self.about.unsorted {
            true => u64_at(&self.bytes[self.by_key.clone()], nth as usize * 8),
            false => Some(nth),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::manifest_builder::ManifestBuilder, *};

    fn manifest(objects: &[(&str, Option<u64>, &str)]) -> Manifest {
        let mut builder = ManifestBuilder::default();
        for &(key, size, version) in objects {
            builder.push(Entry { key, size, version }).unwrap();
        }
        builder.finish(About { root: "s3://b/t".into(), ..About::default() }).unwrap()
    }

    #[test]
    fn objects_are_sorted_and_found_by_key() {
        let m = manifest(&[
            ("b/1", Some(3), "v"),
            ("a", None, ""),
            ("b/0", Some(0), "w"),
            ("a", None, ""),
            ("b0", None, ""),
        ]);
        let keys: Vec<_> = (0..m.len()).map(|i| m.entry(i).unwrap().key).collect();
        assert_eq!(keys, ["a", "b/0", "b/1", "b0"]);
        assert_eq!(m.entry(2), Some(Entry { key: "b/1", size: Some(3), version: "v" }));
        assert_eq!(
            (m.find("b/0"), m.find("b"), m.find("z"), m.entry(4)),
            (Some(1), None, None, None)
        );
        assert_eq!((m.top_folder(2), m.top_folder(0)), (Some(1..3), None));
    }

    #[test]
    fn a_key_list_keeps_its_order_and_a_sorted_one_is_as_a_listing() {
        let given = |keys: &[&str]| {
            let mut builder = ManifestBuilder::default();
            for &key in keys {
                builder.push(Entry { key, size: None, version: "" }).unwrap();
            }
            builder.finish(About { unsorted: true, ..About::default() }).unwrap()
        };
        let m = given(&["c/1", "a", "c/1", "b"]);
        assert!(m.entries().map(|entry| entry.key).eq(["c/1", "a", "c/1", "b"]));
        let found = ["a", "b", "c/1", "bb", "d"].map(|key| m.find(key));
        assert_eq!(found, [Some(1), Some(3), Some(0), None, None]);
        assert_eq!((m.folder_of(2), m.top_folder(2)), (Some("c"), None));

        let (sorted, listed) = (given(&["a", "b"]), manifest(&[("b", None, ""), ("a", None, "")]));
        assert_eq!(sorted.fingerprint(), listed.fingerprint());
        assert_eq!(sorted.contents(), listed.contents());
        for other in [given(&["b", "a"]), given(&["a", "b", "b"])] {
            assert_ne!(other.fingerprint(), sorted.fingerprint());
        }
    }

    #[test]
    fn a_copy_on_another_store_has_the_same_fingerprint() {
        let (here, there) = (manifest(&[("a", Some(1), "x")]), manifest(&[("a", Some(1), "y")]));
        assert_eq!(here.fingerprint(), there.fingerprint());
        assert_ne!(here.contents(), there.contents());
        assert_ne!(here.fingerprint(), manifest(&[("b", Some(1), "x")]).fingerprint());
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        let good = manifest(&[("a", Some(1), "x"), ("b", Some(2), "y")]).bytes().to_vec();
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 4;
            assert!(Manifest::parse(flipped.into()).is_err(), "flip at {at}");
            assert!(Manifest::parse(good[..at].to_vec().into()).is_err(), "cut at {at}");
        }
    }
}
