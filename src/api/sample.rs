//! What a dataset serves.

use std::sync::Arc;

use bytes::Bytes;

use crate::Value;

/// The field of a sample that has only one.
const DATA: &str = "data";
static NOTHING: Bytes = Bytes::new();

/// A sample: its number, its key and its named fields.
#[derive(Debug, Clone, PartialEq)]
pub struct Sample {
    pub(crate) index: u64,
    pub(crate) key: String,
    pub(crate) fields: Fields,
    pub(crate) instead_of: Option<String>,
    /// In a mixture: its source's number and name.
    pub(crate) source: Option<Arc<(usize, String)>>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Fields {
    /// The commonest case, without an allocation.
    Data(Value),
    Named(Vec<(String, Value)>),
}

impl Sample {
    /// Its number in the dataset. A stand-in has its own, so its label is its own.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Its path below the dataset's root and, in a shard, `#` and its row or name.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The bytes of the field `data`: a file's content, a record, a line or an array's elements.
    /// Empty if there is no such field, as in a table.
    pub fn data(&self) -> &Bytes {
        match self.value(DATA) {
            Some(Value::Bytes(data) | Value::Array { data, .. }) => data,
            _ => &NOTHING,
        }
    }

    /// A field by its name.
    pub fn value(&self, name: &str) -> Option<&Value> {
        self.values().find_map(|(field, value)| (field == name).then_some(value))
    }

    /// Every field with its name, in order.
    pub fn values(&self) -> impl Iterator<Item = (&str, &Value)> {
        let (data, named) = match &self.fields {
            Fields::Data(value) => (Some((DATA, value)), &[][..]),
            Fields::Named(fields) => (None, &fields[..]),
        };
        data.into_iter().chain(named.iter().map(|(name, value)| (name.as_str(), value)))
    }

    /// A field as [`Value::to_bytes`] gives it. `image.bytes` reaches into the struct `image`.
    pub fn field(&self, name: &str) -> Option<Bytes> {
        fn inside<'a>(
            fields: impl IntoIterator<Item = (&'a str, &'a Value)>,
            path: &str,
        ) -> Option<&'a Value> {
            fields.into_iter().find_map(|(name, value)| match (path.strip_prefix(name)?, value) {
                ("", _) => Some(value),
                (rest, Value::Struct(fields)) => {
                    let fields: Vec<_> =
                        fields.iter().map(|(name, value)| (name.as_str(), value)).collect();
                    inside(fields, rest.strip_prefix('.')?)
                }
                _ => None,
            })
        }
        self.value(name).or_else(|| inside(self.values(), name)).map(Value::to_bytes)
    }

    /// Every field's name and bytes, in order.
    pub fn fields(&self) -> impl Iterator<Item = (&str, Bytes)> {
        self.values().map(|(name, value)| (name, value.to_bytes()))
    }

    /// The bytes in all its [`fields`](Self::fields).
    pub fn size(&self) -> u64 {
        self.values().map(|(_, value)| value.size() as u64).sum()
    }

    /// On a stand-in, the key of the late sample.
    pub fn instead_of(&self) -> Option<&str> {
        self.instead_of.as_deref()
    }

    /// In a [`Mix`](crate::Mix), the name of its source. Its index and key are that dataset's.
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref().map(|(_, name)| name.as_str())
    }

    /// The same as a number, in the order in which the sources were added.
    #[doc(hidden)]
    pub fn source_number(&self) -> Option<usize> {
        self.source.as_deref().map(|&(number, _)| number)
    }
}
