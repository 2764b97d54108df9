//! Hive's partition columns, which a table keeps in the names of its folders: `label=cat/`.

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::names;
use crate::{Format, Value};

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";
/// Far more levels than any table has.
const MOST: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HiveColumn {
    pub name: String,
    /// All its values are whole numbers. Otherwise all are text.
    integers: bool,
}

/// Names and values, as they are spelled.
pub(super) fn in_key(key: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = names::split(key).0.split('/').filter_map(|part| part.split_once('='));
    pairs.filter(|(name, _)| !name.is_empty())
}

/// The folder of the table, if `root` is that of one of its partitions.
pub(crate) fn table_above(root: &str) -> Option<&str> {
    fn above(folder: &str) -> Option<&str> {
        let (above, name) = folder.trim_end_matches('/').rsplit_once('/')?;
        name.contains('=').then_some(above)
    }
    std::iter::successors(above(root), |folder| above(folder)).last()
}

fn decoded(text: &str) -> std::borrow::Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

pub(super) fn of<'a>(format: Format, keys: impl Iterator<Item = &'a str>) -> Vec<HiveColumn> {
    let mut all: Vec<HiveColumn> = Vec::new();
    if !format.is_text() && !matches!(format, Format::Parquet | Format::Arrow) {
        return all;
    }
    for (name, value) in keys.flat_map(in_key) {
        let (name, integers) = (decoded(name), value == NULL || value.parse::<i64>().is_ok());
        match all.iter().position(|known| known.name == name) {
            Some(known) => all[known].integers &= integers,
            None if all.len() < MOST => all.push(HiveColumn { name: name.into_owned(), integers }),
            None => {}
        }
    }
    all
}

/// Adds to a sample's fields those that its shard's key gives. The shard's own come first.
pub(crate) fn add(
    partitions: &[HiveColumn],
    columns: Option<&[String]>,
    key: &str,
    fields: &mut Vec<(String, Value)>,
) {
    for HiveColumn { name, integers } in partitions {
        if fields.iter().all(|(own, _)| own != name) {
            let value = match in_key(key).filter(|(own, _)| decoded(own) == *name).last() {
                None | Some((_, NULL)) => Value::Null,
                Some((_, digits)) if *integers => digits.parse().map_or(Value::Null, Value::Int),
                Some((_, text)) => Value::Text(decoded(text).into_owned()),
            };
            fields.push((name.clone(), value));
        }
    }
    if let Some(columns) = columns {
        fields.retain(|(name, _)| columns.contains(name));
        fields.sort_by_key(|(name, _)| columns.iter().position(|column| column == name));
    }
}
