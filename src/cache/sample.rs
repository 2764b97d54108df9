//! What a dataset serves.

use bytes::Bytes;

/// The one field of a sample that is a file.
const DATA: &str = "data";

/// A sample: its number, its key and its named fields.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sample {
    pub(crate) index: u64,
    pub(crate) key: String,
    pub(crate) data: Bytes,
    pub(crate) instead_of: Option<String>,
}

impl Sample {
    /// Its number in the dataset. A stand-in has its own, so its label is its own.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Its path below the dataset's root.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The field `data`: the file's content.
    pub fn data(&self) -> &Bytes {
        &self.data
    }

    /// A field by its name.
    pub fn field(&self, name: &str) -> Option<&Bytes> {
        self.fields().find_map(|(field, bytes)| (field == name).then_some(bytes))
    }

    /// Every field with its name, in order.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Bytes)> {
        std::iter::once((DATA, &self.data))
    }

    /// The bytes in all its fields.
    pub fn size(&self) -> u64 {
        self.fields().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    /// On a stand-in, the key of the late sample.
    pub fn instead_of(&self) -> Option<&str> {
        self.instead_of.as_deref()
    }
}
