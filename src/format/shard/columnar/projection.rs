//! A shard's schema, and which of its columns to read.

use std::collections::HashMap;

use arrow_schema::{DataType, Field, SchemaRef};

use super::tensors;
use crate::{
    Error, Result,
    format::shard::{Column, Reading, ShardIndex},
    message::spelling::option,
};

pub(super) struct Projection {
    pub(super) schema: SchemaRef,
    /// The chosen columns' positions in the schema, rising.
    pub(super) stored: Vec<usize>,
    /// Their positions in a decoded batch, in the order to give them.
    pub(super) order: Vec<usize>,
    /// What their names and tags add to each payload, roughly.
    pub(super) row_overhead: u64,
}

impl Projection {
    pub(super) fn new(schema: SchemaRef, reading: &Reading) -> Result<Self> {
        let names: Vec<_> = schema.fields().iter().map(|field| field.name()).collect();
        let chosen = reading.choose(&names)?;
        let mut counts: HashMap<&String, u32> = HashMap::new();
        names.iter().for_each(|name| *counts.entry(name).or_default() += 1);
        if let Some(name) = chosen.iter().map(|&at| names[at]).find(|name| counts[name] > 1) {
            return Err(Error::invalid(format_args!(
                "has several columns named {name:?}; rename them, or pick the others with {}",
                option("columns")
            )));
        }
        let row_overhead = chosen.iter().map(|&at| names[at].len() as u64 + 3).sum();
        let mut stored = chosen.clone();
        stored.sort_unstable();
        let order = chosen.iter().map(|at| stored.partition_point(|other| other < at)).collect();
        Ok(Self { schema, stored, order, row_overhead })
    }

    pub(super) fn is_all(&self) -> bool {
        self.stored.len() == self.schema.fields().len()
    }

    /// `index` with what the chosen columns say of it.
    pub(super) fn describe(&self, index: ShardIndex) -> ShardIndex {
        let fields = || self.stored.iter().map(|&column| self.schema.field(column));
        let column = |field: &Field| Column {
            name: field.name().clone(),
            kind: kind(field.data_type()).map(Into::into),
        };
        ShardIndex {
            columns: Some(fields().map(column).collect()),
            revised: index.revised || fields().any(|field| tensors::are_in(field, false)),
            ..index
        }
    }
}

/// Types of one kind give values that a program takes alike.
fn kind(data_type: &DataType) -> Option<&'static str> {
    use DataType::*;
    Some(match data_type {
        Null | Union(..) => return None,
        Dictionary(_, values) => return kind(values),
        RunEndEncoded(_, values) => return kind(values.data_type()),
        Utf8 | LargeUtf8 | Utf8View => "text",
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "bytes",
        Struct(_) => "structs",
        other if other.is_nested() => "lists",
        other if other.is_temporal() => "times",
        _ => "numbers",
    })
}
