//! Turns objects in any order into a manifest.

use super::{
    crc32c,
    manifest::{About, Entry, HEADER, MAGIC, Manifest, ROW, UNKNOWN_SIZE, VERSION},
    short,
};
use crate::{Error, Result};

/// Object stores stop at 1,024 bytes and Linux at 4,096.
const MAX_KEY: usize = 8192;

struct Row {
    size: u64,
    start: usize,
    key_len: u16,
    version_len: u16,
}

/// All text shares one buffer: a string for each of ten million objects would triple the memory.
#[derive(Default)]
pub(crate) struct ManifestBuilder {
    rows: Vec<Row>,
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
        self.rows.push(Row {
            size: size.unwrap_or(UNKNOWN_SIZE),
            start: self.text.len(),
            key_len: key.len() as u16,
            version_len: version.len() as u16,
        });
        self.text.extend(key.bytes().chain(version.bytes()));
        Ok(())
    }

    /// A key that was pushed twice is kept once.
    pub fn finish(self, mut about: About) -> Result<Manifest> {
        let Self { mut rows, text } = self;
        let key = |row: &Row| &text[row.start..][..row.key_len.into()];
        let key_and_version =
            |row: &Row| &text[row.start..][..usize::from(row.key_len + row.version_len)];
        rows.sort_unstable_by(|a, b| key(a).cmp(key(b)));
        rows.dedup_by(|a, b| key(a) == key(b));
        about.objects = rows.len() as u64;
        let about = serde_json::to_vec(&about).map_err(Error::invalid)?;

        let mut bytes = Vec::with_capacity(HEADER + about.len() + rows.len() * ROW + text.len());
        bytes.resize(HEADER, 0);
        bytes.extend(&about);
        let mut end = 0;
        let mut fingerprint = blake3::Hasher::new();
        for row in &rows {
            end += key_and_version(row).len() as u64;
            bytes.extend(row.size.to_le_bytes());
            bytes.extend((end << 16 | u64::from(row.key_len)).to_le_bytes());
            fingerprint.update(&row.key_len.to_le_bytes()).update(key(row));
        }
        rows.iter().for_each(|row| bytes.extend_from_slice(key_and_version(row)));

        let contents = short(&blake3::hash(&bytes[HEADER + about.len()..]));
        bytes[..8].copy_from_slice(MAGIC);
        bytes[8..12].copy_from_slice(&VERSION.to_le_bytes());
        bytes[16..48].copy_from_slice(fingerprint.finalize().as_bytes());
        bytes[48..56].copy_from_slice(&contents.to_le_bytes());
        bytes[56..64].copy_from_slice(&(about.len() as u64).to_le_bytes());
        let checksum = crc32c(&[&bytes[16..]]);
        bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
        Manifest::parse(bytes.into())
    }
}
