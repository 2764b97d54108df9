//! Turns objects into a manifest. They are sorted, unless its `About` says that they are not to be.

use blake3::{Hash, Hasher};

use super::{
    codec,
    manifest::{About, Entry, HEADER, MAGIC, Manifest, ROW, Shards, UNKNOWN_SIZE, VERSION},
    shard_map::ShardMap,
    write_preamble,
};
use crate::{
    Error, Result,
    format::{folder::Recognised, shard::Reading, short},
};

/// Object stores stop at 1,024 bytes and Linux at 4,096.
const MAX_KEY: usize = 8192;

const MAX_SAMPLES: u64 = 1 << 48;

struct ObjectRow {
    size: u64,
    start: usize,
    key_len: u16,
    version_len: u16,
}

/// All text shares one buffer: a string for each of ten million objects would triple the memory.
#[derive(Default)]
pub(crate) struct ManifestBuilder {
    rows: Vec<ObjectRow>,
    text: Vec<u8>,
}

impl ManifestBuilder {
    pub fn push(&mut self, Entry { key, size, version }: Entry<'_>) -> Result<()> {
        if key.len() > MAX_KEY || version.len() > MAX_KEY {
            let start: String = key.chars().take(60).collect();
            return Err(Error::invalid(format_args!(
                "the key or version of \"{start}…\" is over {MAX_KEY} bytes long"
            )));
        }
        self.rows.push(ObjectRow {
            size: size.unwrap_or(UNKNOWN_SIZE),
            start: self.text.len(),
            key_len: key.len() as u16,
            version_len: version.len() as u16,
        });
        self.text.extend(key.bytes().chain(version.bytes()));
        Ok(())
    }

    /// The manifest of these shards, each with its encoded map.
    pub fn of_shards(
        mut shards: Vec<(Entry<'_>, Vec<u8>)>,
        about: About,
        reading: &Reading,
        passed_over: u64,
    ) -> Result<Manifest> {
        if !about.unsorted {
            shards.sort_unstable_by_key(|(entry, _)| entry.key);
        }
        let mut builder = Self::default();
        let mut all = Shards {
            reading: reading.clone(),
            decoder: Reading::DECODER_VERSION,
            samples: 0,
            bytes: 0,
            blocks: false,
            passed_over,
            text: 0,
        };
        let (mut directory, mut end) = (Vec::new(), 0);
        for (entry, encoded) in &shards {
            let map = ShardMap::parse(encoded).filter(|map| map.rows <= MAX_SAMPLES - all.samples);
            let map = map.ok_or_else(|| {
                Error::invalid(format_args!("{} takes {} past 2^48 samples", entry.key, about.root))
            })?;
            builder.push(*entry)?;
            end += encoded.len() as u64;
            directory.extend([all.samples, end].into_iter().flat_map(u64::to_le_bytes));
            all.samples += map.rows;
            all.bytes = all.bytes.saturating_add(map.bytes);
            all.blocks |= map.has_blocks();
        }
        all.text = builder.text.len() as u64;
        let maps: Vec<&[u8]> = shards.iter().map(|(_, map)| &map[..]).collect();
        builder.assemble(About { shards: Some(all), ..about }, &directory, &maps)
    }

    pub fn finish(self, about: About) -> Result<Manifest> {
        self.assemble(About { shards: None, ..about }, &[], &[])
    }

    fn assemble(self, mut about: About, directory: &[u8], maps: &[&[u8]]) -> Result<Manifest> {
        let Self { mut rows, text } = self;
        let key = |row: &ObjectRow| &text[row.start..][..row.key_len.into()];
        let key_and_version =
            |row: &ObjectRow| &text[row.start..][..usize::from(row.key_len + row.version_len)];
        about.unsorted &= !rows.is_sorted_by(|a, b| key(a) < key(b));
        let mut by_key = Vec::new();
        if about.unsorted {
            by_key.extend(0..rows.len() as u64);
            by_key.sort_unstable_by_key(|&object| (key(&rows[object as usize]), object));
        } else {
            rows.sort_unstable_by(|a, b| key(a).cmp(key(b)));
            rows.dedup_by(|a, b| key(a) == key(b));
        }
        (about.objects, about.spellings) = (rows.len() as u64, 0);
        let (shards, about) =
            (about.shards.clone(), serde_json::to_vec(&about).map_err(Error::invalid)?);

        let body = rows.len() * ROW + text.len() + by_key.len() * 8;
        let mut bytes = Vec::with_capacity(HEADER + about.len() + body);
        bytes.resize(HEADER, 0);
        bytes.extend(&about);
        let mut end = 0;
        let mut fingerprint = Hasher::new();
        for row in &rows {
            end += key_and_version(row).len() as u64;
            bytes.extend(row.size.to_le_bytes());
            bytes.extend((end << 16 | u64::from(row.key_len)).to_le_bytes());
            fingerprint.update(&row.key_len.to_le_bytes()).update(key(row));
        }
        rows.iter().for_each(|row| bytes.extend_from_slice(key_and_version(row)));

        bytes.extend(directory);
        for &map in maps {
            bytes.extend(map);
            fingerprint.update(ShardMap::parse(map).map_or(&[], |map| map.names));
        }

        let mut contents = Hasher::new();
        contents.update(&bytes[HEADER + about.len()..]);
        if let Some(Shards { reading, decoder, samples, .. }) = shards {
            // Where each shard starts, but not where its map does, which depends on the columns.
            directory.chunks(ROW).for_each(|row| _ = fingerprint.update(&row[..8]));
            fingerprint.update(&samples.to_le_bytes());
            reading.stride.inspect(|stride| _ = fingerprint.update(&stride.to_le_bytes()));
            contents.update(&codec::encode(&(reading, decoder)));
        }
        bytes.extend(by_key.into_iter().flat_map(u64::to_le_bytes));
        seal(bytes, fingerprint.finalize(), short(&contents.finalize()), about.len())
    }
}

impl Manifest {
    /// The same samples with these [`spellings`](Self::spellings).
    pub fn with_spellings(self, spellings: Option<&Self>) -> Result<Self> {
        let Some(spellings) = spellings.map(Self::bytes) else { return Ok(self) };
        if self.bytes().ends_with(spellings) {
            return Ok(self);
        }
        self.with(About { spellings: spellings.len() as u64, ..self.about().clone() }, spellings)
    }

    /// The same samples, with what was recognised of their folder.
    pub fn with_recognised(&self, recognised: Recognised) -> Result<Self> {
        self.with(About { recognised: Some(recognised), spellings: 0, ..self.about().clone() }, &[])
    }

    fn with(&self, about: About, spellings: &[u8]) -> Result<Self> {
        let about = serde_json::to_vec(&about).map_err(Error::invalid)?;
        let bytes = [&[0; HEADER], &about[..], self.body(), spellings].concat();
        seal(bytes, self.fingerprint(), self.contents(), about.len())
    }
}

/// Fills in the header that `bytes` has room for.
fn seal(
    mut bytes: Vec<u8>,
    fingerprint: Hash,
    contents: u64,
    about_len: usize,
) -> Result<Manifest> {
    let numbers = [contents, about_len as u64].map(u64::to_le_bytes);
    bytes[16..HEADER].copy_from_slice(&[fingerprint.as_bytes(), numbers.as_flattened()].concat());
    write_preamble(&mut bytes, MAGIC, VERSION);
    Manifest::parse(bytes.into())
}
