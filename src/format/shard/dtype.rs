//! The types of arrays, as NumPy spells them.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::format::{stored::value_codec::MAX_DEPTH, value::Value};

/// NumPy's names for numbers, and their little-endian type strings.
pub(super) const NUMBERS: [(&str, &str); 11] = [
    ("uint8", "|u1"),
    ("int8", "|i1"),
    ("uint16", "<u2"),
    ("int16", "<i2"),
    ("uint32", "<u4"),
    ("int32", "<i4"),
    ("uint64", "<u8"),
    ("int64", "<i8"),
    ("float16", "<f2"),
    ("float32", "<f4"),
    ("float64", "<f8"),
];

pub(super) fn dtype_named(name: &str) -> Option<&'static str> {
    NUMBERS.iter().find(|(known, _)| *known == name).map(|(_, dtype)| *dtype)
}

pub(super) fn name_of(dtype: &str) -> &str {
    NUMBERS.iter().find(|(_, known)| *known == dtype).map_or(dtype, |(name, _)| name)
}

pub(super) fn is_a_number(dtype: &str) -> bool {
    element_size(dtype).is_some() && dtype[1..].starts_with(['i', 'u', 'f'])
}

/// The bytes in one element of a type string such as `<f4`, `<U10` or `<M8[ns]`.
pub(super) fn element_size(dtype: &str) -> Option<u64> {
    let (kind, rest) = dtype.strip_prefix(['<', '>', '|', '='])?.split_at_checked(1)?;
    let digits = match (kind, rest.split_once('[')) {
        ("M" | "m", Some((digits, unit))) => unit
            .strip_suffix(']')?
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric())
            .then_some(digits)?,
        _ => rest,
    };
    match (kind, digits.parse::<u64>().ok()?) {
        ("U", characters) => characters.checked_mul(4),
        ("S" | "V", size)
        | ("b", size @ 1)
        | ("i" | "u", size @ (1 | 2 | 4 | 8))
        | ("f", size @ (2 | 4 | 8 | 12 | 16))
        | ("c", size @ (8 | 16 | 24 | 32))
        | ("M" | "m", size @ 8) => Some(size),
        _ => None,
    }
}

/// The type and shape of a sample.
#[derive(Serialize, Deserialize)]
pub(super) struct ArrayType {
    pub(super) dtype: String,
    pub(super) shape: Vec<u64>,
}

impl ArrayType {
    pub(super) fn bytes(&self) -> Option<u64> {
        self.shape
            .iter()
            .try_fold(element_size(&self.dtype)?, |bytes, &axis| bytes.checked_mul(axis))
    }

    /// The array, if `data` has the size that it should.
    pub(super) fn filled(self, data: Bytes) -> Option<Value> {
        (self.shape.len() <= MAX_DEPTH && self.bytes()? == data.len() as u64)
            .then_some(Value::Array { dtype: self.dtype, shape: self.shape, data })
    }
}
