//! NumPy's `.npy`: a header, and rows of one size.

use bytes::Bytes;

use super::{
    Column, Format, Layout, ShardBytes, ShardIndex, check_end, compression::Compression, damaged,
    decode_detail, dtype::ArrayType, input::Input, limits, stale_index,
};
use crate::{
    Error, Result,
    format::{
        stored::{codec, value_codec::MAX_DEPTH},
        value::Value,
    },
    message::spelling::option,
};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

pub(super) fn row(detail: &[u8], payload: Bytes) -> Result<Value> {
    decode_detail::<ArrayType>(detail)?.filled(payload).ok_or_else(stale_index)
}

/// What must agree among the arrays of a dataset: the kind of number, and a row's shape.
pub(crate) fn columns_in(format: Format, detail: &[u8]) -> Option<Vec<Column>> {
    let ArrayType { dtype, shape } = (format == Format::Npy).then(|| codec::decode(detail))??;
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
fn parse_header(header: &str, at: u64) -> Result<(u64, ArrayType)> {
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
    let row = ArrayType { dtype: dtype.to_owned(), shape: shape.to_vec() };
    match row.bytes().ok_or_else(malformed)? {
        0 if count > 0 => refuse("rows of no bytes", "leave it out"),
        _ => Ok((count, row)),
    }
}

/// Reads the header of an array that fills the rest of `input`, and gives its number of rows.
pub(super) fn header(input: &mut Input) -> Result<(u64, ArrayType)> {
    let head = input.take(8)?;
    let width = match head.strip_prefix(MAGIC) {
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
    let end = count.saturating_mul(stride).saturating_add(start);
    check_end(end, input.end().unwrap_or_default(), "the array's last row").map(|()| (count, row))
}

pub(super) fn index(shard: &dyn ShardBytes) -> Result<ShardIndex> {
    let mut input = Input::hop(shard);
    let (count, row) = header(&mut input)?;
    let (start, stride) = (input.at(), row.bytes().unwrap_or_default());
    Ok(match count {
        0 => ShardIndex::empty(Format::Npy),
        _ => ShardIndex::new(Layout::Fixed { start, stride, count }, codec::encode(&row)),
    })
}
