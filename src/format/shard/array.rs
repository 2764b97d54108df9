//! Rows of one size, and NumPy's `.npy`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Column, Layout, ShardBytes, ShardIndex, compression::Compression, cut_short, damaged,
    decode_detail, input::Input, limits, stale_index,
};
use crate::{
    Error, Result,
    format::{
        stored::{codec, value_codec::MAX_DEPTH},
        value::Value,
    },
    message::spelling::option,
};

pub(super) const NPY_MAGIC: &[u8] = b"\x93NUMPY";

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
pub(super) struct Row {
    pub(super) dtype: String,
    pub(super) shape: Vec<u64>,
}

impl Row {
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

pub(super) fn row(detail: &[u8], payload: Bytes) -> Result<Value> {
    decode_detail::<Row>(detail)?.filled(payload).ok_or_else(stale_index)
}

/// What must agree among the arrays of a dataset: the kind of number, and a row's shape.
pub(super) fn columns(detail: &[u8]) -> Option<Vec<Column>> {
    let Row { dtype, shape } = codec::decode(detail)?;
    let kind = match dtype.as_bytes().get(1) {
        Some(b'i' | b'u' | b'b') => "integers",
        Some(b'f') => "floats",
        _ => "other values",
    };
    Some(vec![Column { name: "data".into(), kind: Some(format!("{kind} of shape {shape:?}")) }])
}

/// What follows `key` in the header, which is a Python dictionary of three known entries.
fn entry<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    let after = |quote: char| header.split_once(&format!("{quote}{key}{quote}"));
    Some(after('\'').or_else(|| after('"'))?.1.trim_start().strip_prefix(':')?.trim_start())
}

fn shape(header: &str) -> Option<Vec<u64>> {
    let axes = entry(header, "shape")?.strip_prefix('(')?.split_once(')')?.0.trim();
    // Python 2 wrote long integers with an L.
    let axes =
        axes.split_terminator(',').map(|axis| axis.trim().trim_end_matches('L').parse().ok());
    axes.collect::<Option<Vec<_>>>().filter(|shape| shape.len() <= MAX_DEPTH)
}

/// How many rows there are, and of what.
fn parse_header(header: &str, at: u64) -> Result<(u64, Row)> {
    let malformed = || damaged(at, "its header does not describe an array");
    let as_files = option("format").choice("files");
    let refuse = |what, way_out: &str| Err(Error::invalid(format_args!("holds {what}; {way_out}")));
    let descr = entry(header, "descr").ok_or_else(malformed)?;
    if descr.starts_with('[') {
        return refuse("a structured array", "save each field as an array of its own");
    }
    let dtype = descr.split(['\'', '"']).nth(1).ok_or_else(malformed)?;
    if dtype.starts_with("|O") {
        return refuse("pickled Python objects", &format!("save numbers, or use {as_files}"));
    }
    let shape = shape(header).ok_or_else(malformed)?;
    let order = entry(header, "fortran_order").ok_or_else(malformed)?;
    if !order.starts_with("False") && !order.starts_with("True") {
        return Err(malformed());
    }
    if order.starts_with("True") && shape.iter().filter(|&&axis| axis > 1).count() > 1 {
        return refuse(
            "an array in Fortran order, whose rows are scattered",
            "save numpy.ascontiguousarray of it",
        );
    }
    let Some((&count, shape)) = shape.split_first() else {
        return refuse("a single value, not rows", &format!("use {as_files}"));
    };
    let row = Row { dtype: dtype.to_owned(), shape: shape.to_vec() };
    match row.bytes().ok_or_else(malformed)? {
        0 if count > 0 => refuse("rows of no bytes", "leave it out"),
        _ => Ok((count, row)),
    }
}

/// Reads the header of an array that fills the rest of `input`, and gives its number of rows.
pub(super) fn npy_header(input: &mut Input) -> Result<(u64, Row)> {
    let head = input.take(8)?;
    let width = match head.strip_prefix(NPY_MAGIC) {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some(_) => return Err(damaged(6, "its version of .npy is not 1.0, 2.0 or 3.0")),
        None if Compression::of(&head)?.is_some() => {
            return Err(Compression::or_not_a("a .npy file", &head));
        }
        None => {
            return Err(Error::corrupt(format_args!(
                "has no .npy header at byte 0; if it holds bare tokens, as Dolma's files do, give \
                 {} and {}",
                option("dtype"),
                option("sequence_length")
            )));
        }
    };
    let len = input.take(width)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    limits::HEADER.check(len, 8)?;
    let (count, row) = parse_header(&String::from_utf8_lossy(&input.take(len)?), 8 + width)?;
    let (start, stride) = (input.at(), row.bytes().unwrap_or_default());
    limits::SAMPLE.check(stride, start)?;
    let len = input.end().unwrap_or_default();
    match count.saturating_mul(stride).saturating_add(start) {
        end if end > len => Err(cut_short(len)),
        end if end < len => Err(damaged(end, "bytes follow the array's last row")),
        _ => Ok((count, row)),
    }
}

pub(super) fn index_npy(shard: &dyn ShardBytes) -> Result<ShardIndex> {
    let mut input = Input::hop(shard);
    let (count, row) = npy_header(&mut input)?;
    let (start, stride) = (input.at(), row.bytes().unwrap_or_default());
    Ok(match count {
        0 => ShardIndex::new(Layout::Ranges(Vec::new()), Vec::new()),
        _ => ShardIndex::new(Layout::Fixed { start, stride, count }, codec::encode(&row)),
    })
}
