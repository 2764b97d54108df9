//! Tensor columns, which store each row flat and its shape apart.

use arrow_array::{Array, cast::AsArray};
use arrow_schema::{DataType, Field};
use serde::Deserialize;

use super::child_fields;
use crate::format::{shard::dtype::dtype_named, stored::value_codec::MAX_DEPTH, value::Value};

pub(super) const BOOL8: &str = "arrow.bool8";
pub(super) const JSON: &str = "arrow.json";

/// What a tensor type says of every row.
#[derive(Default, Deserialize)]
pub(super) struct Form {
    /// As stored. `None` where each row has its own.
    pub(super) shape: Option<Vec<u64>>,
    /// For each axis of the tensor, the stored axis that it is.
    permutation: Option<Vec<usize>>,
}

impl Form {
    pub(super) fn of(field: &Field) -> Option<Self> {
        let metadata = field.extension_type_metadata().unwrap_or_default();
        match field.extension_type_name()? {
            "arrow.fixed_shape_tensor" => serde_json::from_str(metadata).ok(),
            "arrow.variable_shape_tensor" => {
                Some(serde_json::from_str(metadata).unwrap_or_default())
            }
            "ray.data.arrow_tensor" | "ray.data.arrow_tensor_v2" => {
                Some(Self { shape: Some(serde_json::from_str(metadata).ok()?), permutation: None })
            }
            "ray.data.arrow_variable_shaped_tensor" => Some(Self::default()),
            _ => None,
        }
    }

    /// The tensor's shape, and where each of its `len` elements is stored if that is not in turn.
    pub(super) fn arrange(
        &self,
        stored: Vec<u64>,
        len: usize,
    ) -> Option<(Vec<u64>, Option<Vec<usize>>)> {
        let size = stored.iter().try_fold(1u64, |size, &axis| size.checked_mul(axis))?;
        (size == len as u64 && stored.len() < MAX_DEPTH).then_some(())?;
        let Some(axes) = self.permutation.as_ref().filter(|axes| !axes.is_sorted()) else {
            return Some((stored, None));
        };
        if axes.len() != stored.len() || !(0..axes.len()).all(|axis| axes.contains(&axis)) {
            return None;
        }
        let shape = axes.iter().map(|&axis| stored[axis]).collect();
        if len == 0 {
            return Some((shape, None));
        }
        let mut places = vec![0];
        for &axis in axes {
            let stride = stored[axis + 1..].iter().product::<u64>() as usize;
            let along =
                |from: usize| (0..stored[axis] as usize).map(move |nth| from + nth * stride);
            places = places.into_iter().flat_map(along).collect();
        }
        Some((shape, Some(places)))
    }
}

/// Whether the field has a type that the first release gave as its storage.
pub(super) fn are_in(field: &Field, nested: bool) -> bool {
    let name = field.extension_type_name();
    Form::of(field).is_some()
        || name == Some(BOOL8)
        || nested && name == Some(JSON)
        || child_fields(field.data_type()).into_iter().any(|child| are_in(child, true))
}

/// The type string and the bytes of `items`, if NumPy can hold them.
pub(super) fn elements(items: &dyn Array) -> Option<(&'static str, Vec<u8>)> {
    let dtype = match items.data_type() {
        _ if items.null_count() > 0 => return None,
        DataType::Boolean => {
            return Some(("|b1", items.as_boolean().values().iter().map(u8::from).collect()));
        }
        // Arrow names its numbers as NumPy does, but for the case.
        other => dtype_named(&other.to_string().to_ascii_lowercase())?,
    };
    let (data, width) = (items.to_data(), items.data_type().primitive_width()?);
    let bytes = data.buffers().first()?.get(data.offset() * width..)?.get(..items.len() * width)?;
    Some((dtype, bytes.to_vec()))
}

/// Lists within lists, for what NumPy cannot hold.
pub(super) fn nest(items: &mut impl Iterator<Item = Value>, shape: &[u64]) -> Value {
    match shape.split_first() {
        None => items.next().unwrap_or(Value::Null),
        Some((&len, rest)) => Value::List((0..len).map(|_| nest(items, rest)).collect()),
    }
}
